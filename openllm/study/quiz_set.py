"""Holding out questions, not facts: every fact is learned, and some are then asked for in other words."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import xxhash

from openllm.data.passages import Passage
from openllm.data.schemas.questions import Question, question_in
from openllm.data.text.languages import LANGUAGES, keywords, language_of
from openllm.data.text.sentences import words_in
from openllm.study.answers import THING, Answer
from openllm.study.corrections import as_corrected, is_correction, is_removal
from openllm.study.rules import rule_question
from openllm.study.spelling import spelling_of, spellings_of, wording_of

MOST_HELD_OUT, MOST_HELD_OUT_UNANSWERED = 96, 24
FEWEST_STUDIED = 2  # questions that a fact keeps
MOST_ALIKE = 0.6  # the share of two questions' words that both have
MOST_COVERED = 0.5  # the share of a question's words that one passage may have, if it is to be declined
DECLINES = {it.decline for it in LANGUAGES}


class Divided(NamedTuple):
    facts: list[list[Question]]  # to study, by their answer
    unanswered: list[Question]  # to learn to decline
    held_out: list[Question]
    held_out_unanswered: list[Question]
    faq: list[Question]  # the user's, with their answers
    forbidden: Set[str] = frozenset()  # the spellings of the quiz and of the held-out questions


def asks_any_of(quiz: list[Question]) -> Callable[[Passage], bool]:
    """A test of whether a pair or a conversation does."""
    spellings, longest = set(map(spelling_of, quiz)), 2 * max(len(it.text) for it in quiz)

    def asks(passage: Passage) -> bool:
        prompt = passage.prompt or []
        texts = [prompt] if isinstance(prompt, str) else [it["content"] for it in prompt if it["role"] == "user"]
        texts += [wording_of(question)] if (question := question_in(passage)) else []
        return any(spelling_of(Question(it, ())) in spellings for it in texts if len(it) <= longest)

    return asks


def words_of(question: Question) -> set[str]:
    return set(words_in(wording_of(question).lower()))


def is_unlike(question: Question, others: list[set[str]]) -> bool:
    """`others` are the words of each."""
    ours = words_of(question)
    return all(len(ours & theirs) <= MOST_ALIKE * len(ours | theirs) for theirs in others)


def lot_of(question: Question) -> int:
    """By its text alone, so that an update holds out what the run before it did."""
    return xxhash.xxh3_64_intdigest(f"{question.text} {question.answers[0]}".encode())


def is_unanswered(question: Question) -> bool:
    return not (question.asked_for or is_correction(question)) and question.answers[0] in DECLINES


def least_alike(group: list[Question]) -> Question | None:
    """One of a fact's questions if it can spare one that is unlike the rest, and else a new one."""
    graded = sorted((it for it in group if it.asked_for and it.asked_for.lower() in it.answers[0].lower()), key=lot_of)
    candidates = itertools.chain(graded if len(group) > FEWEST_STUDIED else [], map(asked_anew, graded))
    unlike = (it for it in candidates if is_unlike(it, [words_of(other) for other in group if other is not it]))
    return next(unlike, None)


def asked_anew(question: Question) -> Question:
    answer, chance = Answer(question.asked_for, THING), random.Random(lot_of(question))
    text = rule_question(question.answers[0], answer, language_of(question.passage), chance)
    return question._replace(text=f"{question.subject}: {text}")


def without_answered(questions: list[Question], faq: list[Question]) -> list[Question]:
    """A question that was to be declined goes if any passage may answer it, or any of the user's answers."""
    passages: dict[str, set[int]] = {}  # by keyword
    for at, text in enumerate(dict.fromkeys(it.passage for it in questions + faq)):
        for word in keywords(text, language_of(text)):
            passages.setdefault(word, set()).add(at)

    def is_covered(question: Question) -> bool:
        language = language_of(question.passage)
        words = keywords(question.text, language) - keywords(question.subject, language)
        shared = Counter(at for word in words for at in passages.get(word, ()))
        return not words or max(shared.values(), default=0) > MOST_COVERED * len(words)

    return [it for it in questions if not (is_unanswered(it) and is_covered(it))]


def without_rivals(questions: list[Question], faq: Iterable[Question]) -> tuple[list[Question], list[Question]]:
    """Where both ask the same, the user's row replaces or removes a teacher's, and a correction replaces that row."""
    by_hand = (it for it in questions if not (it.asked_for or is_unanswered(it)))
    corrected = set[str]().union(*map(spellings_of, by_hand))
    rows = [(spelling, it) for it in faq if (spelling := spelling_of(it)) not in corrected]
    asked = {spelling for spelling, _ in rows}
    kept = [it for it in questions if not (asked and spelling_of(Question(it.text, ())) in asked)]
    removed_at = {spelling: at for at, (spelling, it) in enumerate(rows) if is_removal(it)}
    return kept, [it for at, (spelling, it) in enumerate(rows) if at > removed_at.get(spelling, -1)]


def divide(questions: Iterable[Question], quiz: Iterable[Question], faq: Iterable[Question] = ()) -> Divided:
    """A teacher's question is not studied if the user's quiz has it too."""
    forbidden = set(map(spelling_of, quiz))
    questions, faq = without_rivals(as_corrected(questions), faq)
    facts: dict[tuple[str, str], list[Question]] = {}
    unanswered: dict[str, Question] = {}
    for question in without_answered([it for it in questions if spelling_of(it) not in forbidden], faq):
        if is_unanswered(question):
            unanswered.setdefault(question.text, question)
        else:
            facts.setdefault((question.subject, question.answers[0]), []).append(question)
    held_out = sorted(filter(None, map(least_alike, facts.values())), key=lot_of)[:MOST_HELD_OUT]
    faq_words = list(map(words_of, faq))
    held_out = [it for it in held_out if is_unlike(it, faq_words)]
    declined = sorted(unanswered.values(), key=lot_of)
    count, texts = min(MOST_HELD_OUT_UNANSWERED, len(declined) // 4), {it.text for it in held_out}
    studied = [[it for it in group if it.text not in texts] or group for group in facts.values()]
    taught = {it.text for group in studied for it in group}
    held_out = [it for it in held_out if it.text not in taught]
    forbidden |= set(map(spelling_of, held_out))
    return Divided(studied, declined[count:], held_out, declined[:count], faq, forbidden)
