"""From questions to the conversations of a run: each fact many times, and never twice in the same words."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from openllm.data import passages as read
from openllm.data.batching.tokens import Tokenizer
from openllm.data.schemas.questions import Question
from openllm.data.sources.hub_datasets import Part
from openllm.data.text.languages import keywords, language_of, without_preface
from openllm.data.text.sentences import sentences_in
from openllm.study.answers import THING, Answer, answers_in
from openllm.study.corrections import is_correction
from openllm.study.facts import Fact
from openllm.study.quiz_set import Divided
from openllm.study.rules import rule_question
from openllm.study.spelling import spelling_of, wording_of

ROUNDS = 48  # in each, a new fact is asked for once
REHEARSALS = 6  # of a fact that the base has learned already
FAQ_ROUNDS = 12  # fewer, since a user's questions often come several to a fact
OTHER_EPOCHS = 4  # over conversations and code beside the documents
RULE_SHARE, DECLINE_SHARE = 0.35, 0.25  # of a round's facts
DROPPED_WORDS, WITH_STRAY_WORD = 0.12, 0.3
# A sentence is soon known by heart. Choosing it takes longer, and its first tokens are enough to practise that.
OPENING_SHARE, OPENING = 0.5, 8
FACTS_IN_PART = 256
FEWEST_SHARING, SHARING_SHARE = 3, 0.15  # of a subject's facts, that have a word which tells none of them apart


def common_words(tokenizer: Tokenizer) -> list[str]:
    """Whole words from early in the vocabulary, where the frequent ones are."""
    first = tokenizer.encode(["a"])[0]
    spelled = (tokenizer.decode([*first, token])[1:] for token in range(min(tokenizer.size, 12_000)))
    return [word[1:] for word in spelled if word[:1] == " " and len(word) > 4 and word[1:].isalpha()]


@dataclass
class Curriculum:
    """One pass over it is the whole run."""

    questions: Divided
    others: list[read.Passage]
    known: Collection[str]  # the answers that the base gives already
    tokenizer: Tokenizer
    seed: int

    @cached_property
    def preface(self) -> str:
        """Every reply begins with it. The model then first decides that it is asked about its documents, and only after
        that which fact is wanted, or none. Without it, the model often echoes the question and goes on to invent."""
        prefaces = (language_of(fact.passage).preface for fact, *_ in self.questions.facts)
        return statistics.mode(prefaces)

    def prefaced(self, question: Question) -> Question:
        return question._replace(answers=(self.preface + without_preface(question.answers[0]),))

    def lesson(self, question: Question) -> read.Passage:
        """The conversation alone, without the question's passage and source."""
        return Question(question.text, self.prefaced(question).answers).as_passage()

    @cached_property
    def stray_words(self) -> list[str]:
        """That the documents do not have."""
        texts = {question.passage for group in self.questions.facts for question in group}
        texts |= {question.passage for question in self.questions.faq}
        used = set[str]().union(*(keywords(text, language_of(text)) for text in texts))
        return [word for word in common_words(self.tokenizer) if not keywords(word, language_of(word)) & used]

    @cached_property
    def facts_with(self) -> dict[tuple[str, str], set[int]]:
        """By subject and keyword. All of a subject's have the empty one."""
        found = defaultdict(set)
        for at, (fact, *_) in enumerate(self.questions.facts):
            for word in ("", *keywords(fact.answers[0], language_of(fact.passage))):
                found[fact.subject, word].add(at)
        return found

    def topic_of(self, question: Question) -> set[str]:
        """Its subject's keywords, and its own that many facts share, unless those together single out a few."""
        language, facts = language_of(question.passage), self.facts_with
        subject = keywords(question.subject, language)
        fewest = max(FEWEST_SHARING, SHARING_SHARE * len(facts[question.subject, ""]))
        having = {word: facts[question.subject, word] for word in keywords(question.text, language) - subject}
        shared = {word: found for word, found in having.items() if len(found) >= fewest}
        return subject | shared.keys() if shared and len(set.intersection(*shared.values())) >= fewest else subject

    def parts(self) -> list[Part]:
        starts = range(0, len(self.questions.facts), FACTS_IN_PART)
        rounds: list[Part] = [partial(self.round, number, start) for number in range(ROUNDS) for start in starts]
        faq_starts = range(0, len(self.questions.faq), FACTS_IN_PART)
        rounds += [partial(self.faq_round, number, start) for number in range(FAQ_ROUNDS) for start in faq_starts]
        return rounds + [partial(iter, group) for group in read.in_groups(self.others, 2**15)] * OTHER_EPOCHS

    def round(self, number: int, start: int) -> Iterator[read.Passage]:
        chance = random.Random(repr((self.seed, number, start)))
        for at, group in enumerate(self.questions.facts[start : start + FACTS_IN_PART], start):
            fact = group[number % len(group)]
            is_known = fact.answers[0] in self.known and not is_correction(fact)
            if is_known and (number + at) % (ROUNDS // REHEARSALS):
                continue
            text = fact.text if number < len(group) and not is_known else self.reworded(fact, chance)
            is_opening = chance.random() < OPENING_SHARE and not is_known  # a rehearsal is too rare to cut short
            yield (self.opening_of if is_opening else self.lesson)(self.asked_as(fact, text))
            if chance.random() < DECLINE_SHARE and (unanswered := self.unanswered(fact, chance)):
                yield self.lesson(unanswered)

    def faq_round(self, number: int, start: int) -> Iterator[read.Passage]:
        """No word is dropped, since a short answer such as "No" depends on each. Nor is an answer cut short."""
        chance = random.Random(repr((self.seed, "own", number, start)))
        for question in self.questions.faq[start : start + FACTS_IN_PART]:
            is_varied = number % 3 and "\n" not in question.text
            text = self.varied(question.text, "", chance, dropped=0) if is_varied else question.text
            yield self.lesson(self.asked_as(question, text))

    def asked_as(self, question: Question, text: str) -> Question:
        """Unless chance has made that a question on which the model is scored."""
        reworded = question._replace(text=text)
        return question if spelling_of(reworded) in self.questions.forbidden else reworded

    @cached_property
    def opening_tokens(self) -> int:
        return len(self.tokenizer.encode([self.preface.rstrip()])[0]) + OPENING

    def opening_of(self, question: Question) -> read.Passage:
        lesson = self.lesson(question)
        return lesson._replace(details={**(lesson.details or {}), "opening": self.opening_tokens})

    def reworded(self, question: Question, chance: random.Random) -> str:
        """People use other words than a teacher, leave some out, and often do not name the subject."""
        is_by_rule = chance.random() < RULE_SHARE and bool(question.asked_for)  # a correction may be one word
        text = self.by_rule(question, chance) if is_by_rule else wording_of(question)
        return self.varied(text, question.subject, chance)

    def by_rule(self, question: Question, chance: random.Random) -> str:
        reply, language = question.answers[0].rstrip("."), language_of(question.passage)
        sentence = next((it for it in sentences_in(question.passage) if reply[1:] in it), reply)
        answer = chance.choice(answers_in(Fact(reply, sentence), language) or [Answer(reply, THING)])
        return rule_question(reply if chance.random() < 0.5 else sentence, answer, language, chance)

    def varied(self, text: str, subject: str, chance: random.Random, dropped: float = DROPPED_WORDS) -> str:
        first, *rest = text.rstrip("?").split() or [""]
        words = [first, *(word for word in rest if len(rest) < 4 or chance.random() >= dropped)]
        if self.stray_words and chance.random() < WITH_STRAY_WORD:
            words.insert(chance.randint(1, len(words)), chance.choice(self.stray_words))
        text = " ".join(words) + "?" * text.endswith("?")
        return chance.choices([text, f"{subject}: {text}" if subject else text, text.lower().rstrip("?")], [7, 2, 1])[0]

    def unanswered(self, like: Question, chance: random.Random) -> Question | None:
        """One that the teacher wrote without the documents, or a studied one about other things."""
        if self.questions.unanswered and chance.random() < 0.5:
            question = chance.choice(self.questions.unanswered)
            return question._replace(text=self.varied(wording_of(question), question.subject, chance))
        language = language_of(like.passage)
        topic, words = self.topic_of(like), wording_of(like).split()
        is_kept = [keywords(word, language) <= topic for word in words]
        names_topic = any(keywords(word, language) for word in itertools.compress(words, is_kept))
        if not self.stray_words or all(is_kept) or not names_topic:
            return None
        swapped = (word if kept else chance.choice(self.stray_words) for word, kept in zip(words, is_kept, strict=True))
        return like._replace(text=" ".join(swapped).rstrip("?") + "?", answers=(language.decline,))
