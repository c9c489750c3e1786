"""Writing a passage's questions: a teacher's where they pass the check, and by rule where they do not."""

import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from openllm.data.batching.tokens import Turn
from openllm.data.schemas.questions import Question
from openllm.data.text.languages import Language, keywords, language_of
from openllm.data.text.sentences import words_in
from openllm.evaluation.grading import holds
from openllm.study import prompts
from openllm.study.answers import THING, Answer, answers_in
from openllm.study.facts import Fact, facts_in
from openllm.study.passages import Passage
from openllm.study.rules import rule_question
from openllm.study.teachers.interface import Teacher

ASKS, FEWEST_QUESTIONS = 7, 3  # for each fact
UNANSWERED_ASKS = 2  # for each fact
ASKS_AT_ONCE, GPU_ASKS_AT_ONCE = 120, 960  # or the few more that finish a passage
MOST_WORDS = 30
QUESTION = re.compile(r"[^\n?？؟]{4,}[?？؟]")  # noqa: RUF001
ABOUT_THE_PROMPT = re.compile(
    rf"\b(?:text|passage|sentence|topic|answer|question|mentioned)\b|{'|'.join(prompts.OF_EXAMPLES)}", re.IGNORECASE
)
# What people ask of any subject. A teacher that has no text would else write the same few questions.
DETAILS = (
    "born founded died married cost built price population size height name leader school law war award record rival "
    "owner colour language religion tax budget building river station company team book film invention death father "
    "money rule limit deadline number percentage century city country origin nickname replaced closed opened sold "
    "moved elected banned designed reason result first largest oldest office staff parking insurance holiday address"
)


class Ask(NamedTuple):
    passage: Passage
    language: Language
    fact: Fact | None  # None for a question that the documents should not answer
    answer: Answer  # or the word that such a question is to have

    @property
    def prompt(self) -> list[Turn]:
        if self.fact is None:
            return prompts.for_unanswered(self.passage.subject, self.answer.text, self.language)
        return prompts.for_answer(self.passage.subject, self.fact.sentence, self.answer.text, self.language)

    def as_question(self, text: str) -> Question:
        """It names its subject."""
        source, subject = self.passage.source, self.passage.subject
        if not keywords(text, self.language) & keywords(self.passage.headings[0], self.language):
            text = f"{subject}: {text}"
        if self.fact is None:
            return Question(text, (self.language.decline,), source, self.passage.text, subject)
        return Question(text, (as_reply(self.fact.text),), source, self.passage.text, subject, self.answer.text)


def as_reply(fact: str) -> str:
    """A clause becomes a sentence."""
    fact = re.sub(r"^(?:and|but) |(?<=\.):[\d,–]+$", "", fact).rstrip(" ,;")  # the second is a page reference  # noqa: RUF001
    opening = fact[0].upper() if fact.split()[0].isalpha() and fact.split()[0].islower() else fact[0]
    return opening + fact[1:] + "." * (fact[-1].isascii() and fact.rstrip("\"')")[-1:] not in ".!?")


def asks_of(passage: Passage) -> Iterator[Ask]:
    language, chance = language_of(passage.text), random.Random(passage.key)
    for fact in facts_in(passage):
        answers = answers_in(fact, language) or [Answer(fact.text, THING)]
        yield from (Ask(passage, language, fact, it) for it in itertools.islice(itertools.cycle(answers), ASKS))
        for word in chance.sample(DETAILS.split(), UNANSWERED_ASKS):
            yield Ask(passage, language, None, Answer(word, THING))


def mentions(text: str, stems: set[str]) -> bool:
    """Any of them, also inside a word. Outside English, the last letter of a short word is often its ending."""
    return any((stem if stem.isascii() or len(stem) < 4 else stem[:-1]) in text.lower() for stem in stems)


def checked(ask: Ask, reply: str) -> str | None:
    """The reply's question, if it asks for the answer in words that the passage bears out."""
    if not (found := QUESTION.search(reply)):
        return None
    text = re.sub(r"^(?:\W|Question:)*(?<![\"'¿])", "", found[0]).strip()
    is_about_prompt = any(it.lower() not in ask.passage.content.lower() for it in ABOUT_THE_PROMPT.findall(text))
    if is_about_prompt or not 2 < len(words_in(text)) <= MOST_WORDS:
        return None
    asked, subject = (keywords(it, ask.language) for it in (text, ask.passage.subject))
    if ask.fact is None:  # declining one that names no subject would teach it to decline general questions
        return text if mentions(text, subject) else None
    # A teacher sees a clause's whole sentence, and often asks about another part of that.
    is_clause = ask.fact.text != ask.fact.sentence
    of_fact = (asked - subject if is_clause else asked) & keywords(ask.fact.text, ask.language)
    is_grounded = len(asked & keywords(ask.passage.content, ask.language)) >= len(asked) / 3
    return text if of_fact and is_grounded and not holds(text, ask.answer.text) else None


def questions_from(asks: list[Ask], replies: Sequence[str], tally: Counter[str]) -> list[Question]:
    """Of one passage. Every fact gets some."""
    written: dict[Fact | None, dict[str, Question]] = {ask.fact: {} for ask in asks}
    for ask, reply in zip(asks, replies, strict=True):
        if text := checked(ask, reply):
            written[ask.fact].setdefault(text.lower(), ask.as_question(text))
    tally.update("taught" if group else "by rule" for fact, group in written.items() if fact)
    chance = random.Random(asks[0].passage.key)
    for ask in asks:
        if ask.fact and len(written[ask.fact]) < FEWEST_QUESTIONS:
            text = rule_question(ask.fact.sentence, ask.answer, ask.language, chance)
            written[ask.fact].setdefault(text.lower(), ask.as_question(text))
    return [question for group in written.values() for question in group.values()]


def write(
    passages: Sequence[Passage], teacher: Teacher, tally: Counter[str], is_on_gpu: bool = False
) -> Iterator[list[Question]]:
    """Each passage's questions, as soon as it is finished. `tally` counts the facts by who wrote for them."""
    waiting: list[list[Ask]] = []
    for at, passage in enumerate(passages, 1):
        waiting.append(list(asks_of(passage)))
        if at == len(passages) or sum(map(len, waiting)) >= (GPU_ASKS_AT_ONCE if is_on_gpu else ASKS_AT_ONCE):
            replies = iter(teacher.replies([ask.prompt for asks in waiting for ask in asks]))
            for asks in waiting:
                yield questions_from(asks, list(itertools.islice(replies, len(asks))), tally) if asks else []
            waiting = []
