"""A person's changes, as rows beside those that a teacher wrote: a question removed, and a reply corrected."""

import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

from openllm.data.schemas.questions import Question
from openllm.data.text.languages import keywords, language_of, without_preface
from openllm.study.spelling import spelling_of, spellings_of

# As an answer. A deleted line would not do: the last one gone, its passage would be studied anew.
REMOVED = "-"
SUBJECT = "Corrections"


def removal(question: Question) -> Question:
    return question._replace(answers=(REMOVED,), asked_for="")


def is_removal(question: Question) -> bool:
    """A spreadsheet may have made the hyphen a dash."""
    return question.answers in ((REMOVED,), ("\N{EN DASH}",), ("\N{EM DASH}",))


def correction(text: str, answer: str) -> Question:
    """It is its own passage, so it is studied as a fact whatever the documents say."""
    answer = without_preface(answer)  # in case it was pasted from a reply
    return Question(text, (answer,), SUBJECT, f"{text}\n{answer}", SUBJECT)


def is_correction(question: Question) -> bool:
    return question.subject == SUBJECT and not question.asked_for and question.passage.startswith(question.text)


def as_corrected(questions: Iterable[Question]) -> list[Question]:
    """A removal takes out what stands before it. A correction replaces any other answer to its question."""
    kept: dict[tuple[str, str], dict[Question, None]] = {}  # by passage and text
    corrections: dict[str, Question] = {}
    for question in questions:
        if is_correction(question):
            corrections[spelling_of(question)] = question
        elif is_removal(question):
            kept.pop((question.passage, question.text), None)
        else:
            kept.setdefault((question.passage, question.text), {})[question] = None

    def is_replaced(question: Question) -> bool:
        return bool(corrections and spellings_of(question) & corrections.keys())

    return [*itertools.filterfalse(is_replaced, itertools.chain(*kept.values())), *corrections.values()]


def with_corrections(by_passage: dict[str, list[Question]]) -> dict[str, list[Question]]:
    """As an update inherits them: each correction joins the questions on the passage that it is likeliest about."""
    groups = {key: group for key, group in by_passage.items() if group and not is_correction(group[0])}
    corrections = as_corrected(filter(is_correction, itertools.chain(*by_passage.values())))
    spellings = cache(spellings_of)
    for corrected in corrections if groups else []:
        spelling = spelling_of(corrected)
        changes: dict[str, Any] = {"answers": corrected.answers, "asked_for": ""}
        asking = {it for group in groups.values() for it in group if spelling in spellings(it)}
        groups = {key: [it._replace(**changes) if it in asking else it for it in own] for key, own in groups.items()}
        if not asking:
            words = keywords(corrected.passage, language := language_of(corrected.passage))
            shared = {key: len(words & keywords(group[0].passage, language)) for key, group in groups.items()}
            nearest = groups[max(shared, key=shared.__getitem__)]
            nearest.append(nearest[0]._replace(text=corrected.text, **changes))
    return by_passage | groups
