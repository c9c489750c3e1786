"""What a run's data holds for studying: documents, questions, and whatever else is trained on as it is."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from openllm.data import passages as read
from openllm.data.batching.conversations import whole_text
from openllm.data.schemas.questions import Question, question_in
from openllm.messages import caveat
from openllm.study.passages import Passage, passages_in

# Characters that `auto` studies. On two cores that takes many hours.
MOST_ON_CPU, MOST_ON_GPU = 300_000, 10**7
# These are studied whatever signs they have. In other files, many signs mean source code.
DOCUMENTS = (".md", ".rst", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".pptx", ".html", ".htm")
MARKUP = re.compile(r"```.*?```|`[^`\n]*`|\]\([^()\n]*\)|https?://\S+|\$[^$\n]+\$|\[\d+\]|[_=]{3,}", re.S)
CODE_SIGNS, MOST_CODE_SIGNS = re.compile(r"[_={}\[\]<>]|\w\(|;$", re.M), 0.012  # of a document's characters


class Material(NamedTuple):
    passages: list[Passage]  # of the documents, each once
    studied: list[Question]  # that name their passage, as those from `study` do
    faq: list[Question]  # the user's other questions, with their answers
    others: list[read.Passage]  # conversations and source code

    @property
    def unstudied(self) -> list[Passage]:
        done = {key_of(question) for question in self.studied}
        return [passage for passage in self.passages if passage.key not in done]

    @property
    def is_mostly_code(self) -> bool:
        code = sum(len(it.text) for it in self.others if it.prompt is None)
        return code > sum(len(it.text) for it in self.passages)


def passage_of(question: Question) -> Passage:
    return Passage(question.source, (question.subject,), question.passage)


def key_of(question: Question) -> str:
    return passage_of(question).key


def is_studied(row: read.Passage) -> bool:
    """Whether it is a question that names its passage."""
    return bool((question := question_in(row)) and question.passage and question.subject)


def has_documents(data: Iterable[read.Passage]) -> bool:
    return any(it.prompt is None or is_studied(it) for it in data)


def characters_to_study(data: Iterable[read.Passage]) -> int:
    """Rows beside the documents are repeated too. Those that `study` wrote only stand for their passages."""
    return sum(len(whole_text(it)) for it in data if not is_studied(it))


def is_prose(text: str) -> bool:
    prose = MARKUP.sub("", text)
    return len(CODE_SIGNS.findall(prose)) <= MOST_CODE_SIGNS * len(prose) + 2


def is_plain(row: read.Passage) -> bool:
    """A question with a system prompt, earlier turns or tools is a conversation."""
    return len(row.prompt or ()) == 1 and not (row.details or {}).get("options")


def whole_documents(data: Iterable[read.Passage], joins_parts: bool) -> Iterator[list[read.Passage]]:
    """Each as the pieces in which it was read. `joins_parts` undoes --split-on, which would lose the headings."""
    pieces: list[read.Passage] = []
    for piece in data:
        last = pieces[-1] if pieces else None
        is_same_file = last and joins_parts and last.path == piece.path and last.prompt is piece.prompt is None
        if last and last.ends and not is_same_file:
            yield pieces
            pieces = []
        pieces.append(piece)
    if pieces:
        yield pieces


def material_in(data: Iterable[read.Passage], joins_parts: bool = False) -> Material:
    passages, studied, faq, others = dict[str, Passage](), list[Question](), list[Question](), list[read.Passage]()
    for pieces in whole_documents(data, joins_parts):
        path, text = pieces[0].path or "", "".join(piece.text + "\n\n" * piece.ends for piece in pieces)
        if (question := question_in(pieces[0])) and is_studied(pieces[0]):
            studied.append(question)
        elif question and is_plain(pieces[0]):
            faq.append(Question(question.text, question.answers[:1], passage=f"{question.text}\n{question.answers[0]}"))
        elif pieces[0].prompt is None and (path.lower().endswith(DOCUMENTS) or is_prose(text)):
            for passage in passages_in(path, text):
                passages.setdefault(passage.key, passage)
        else:
            others += pieces
    files = {passage.source for passage in passages.values()}
    current = [it for it in studied if it.source not in files or key_of(it) in passages]
    if outdated := len(studied) - len(current):
        caveat(
            "Left out: {count:,} {count:question|questions} on passages that the documents no longer have.",
            count=outdated,
        )
    return Material(list(passages.values()), current, faq, others)
