"""When two questions are the same one, however each is written."""

from openllm.data.schemas.questions import Question
from openllm.evaluation.grading import tokens_of


def wording_of(question: Question) -> str:
    return question.text.removeprefix(f"{question.subject}: ")


def spelling_of(question: Question) -> str:
    """The same for two that differ only in case, punctuation or the subject before them."""
    return " ".join(tokens_of(wording_of(question)))


def spellings_of(question: Question) -> set[str]:
    """With its subject before it, and without."""
    return {spelling_of(question), spelling_of(Question(question.text, ()))}
