"""The facts of a passage: its sentences, list items and table cells, each short enough to be a reply."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from openllm.data.text.sentences import clauses_of, sentences_in, words_in
from openllm.study.passages import COLONS, ITEM, TABLE_RULE, Passage

LONGEST_REPLY, LONGEST_LEAD_IN, BARE_ITEM = 40, 12, 2  # words
FIELD = re.compile(r"[^:]{1,40}: .+")
INLINE_MARKUP = re.compile(
    r"!?\[([^\]]*)\]\([^)]*\)|\*\*(.+?)\*\*|(?<![\w*])\*(\w[^*]*)\*(?![\w*])|^ *> ?|\[\d+\]", re.M
)


class Fact(NamedTuple):
    text: str  # in the document's own words
    sentence: str  # that it is a part of
    value: str | None = None  # of a table's cell, which is what to ask for


def facts_in(passage: Passage) -> list[Fact]:
    """All of the passage is in one of them."""
    facts, lead_in = list[Fact](), ""
    for block in re.split(r"\n\n(?=(?:[^`]*```[^`]*```)*[^`]*$)|\n\n(?= *```)", passage.text):
        if block.lstrip().startswith("```"):
            lines = [line.strip() for line in block.strip().strip("`").splitlines()[1:] if line.strip()]
            facts += from_list(lead_in, lines)
            continue
        block = INLINE_MARKUP.sub(lambda found: next(filter(None, found.groups()), ""), block)
        prose, *items = re.split(rf"(?m)^{ITEM.pattern}", block)
        if rule := TABLE_RULE.search(block):
            *above, header = block[: rule.start()].strip().split("\n")
            facts += [*from_prose("\n".join(above)), *from_table(header, block[rule.end() :])]
        elif len(lines := block.splitlines()) > 1 and all(map(FIELD.fullmatch, lines)) and not items:
            facts += from_form(lines)
        else:
            facts += from_prose(prose)
            lead_in = facts[-1].text if facts and prose.rstrip().endswith(COLONS) else lead_in
            needs_heading = not lead_in and any(0 < len(words_in(item)) <= BARE_ITEM for item in items)
            facts += from_list(f"{passage.headings[-1]}:" if needs_heading else lead_in, items)
    facts = [fact for fact in dict.fromkeys(facts) if words_in(fact.text)]
    return [fact for fact in facts if len(words_in(fact.text)) > 1 and not fact.text.endswith(COLONS)] or facts


def from_prose(text: str, lead_in: str = "") -> Iterator[Fact]:
    room = max(LONGEST_LEAD_IN, LONGEST_REPLY - len(words_in(lead_in)))
    for sentence in sentences_in(text):
        for clause in clauses_of(sentence, room):
            yield Fact(f"{lead_in} {clause}".strip(), f"{lead_in} {sentence}".strip())


def from_list(lead_in: str, items: list[str]) -> Iterator[Fact]:
    """A short list is one fact, so that a question about it has all of it for an answer."""
    lead_in = clauses_of(lead_in, LONGEST_LEAD_IN)[-1]
    whole = f"{lead_in} {'; '.join(' '.join(item.split()).rstrip('.;,') for item in items)}".strip()
    if lead_in and items and len(words_in(whole)) <= LONGEST_REPLY:
        yield Fact(whole, whole)
        return
    for item in items:
        yield from from_prose(item, lead_in)


def cells_of(row: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", row.strip().removeprefix("|").removesuffix("|"))]


def from_table(header: str, rows: str) -> Iterator[Fact]:
    """Each cell, named by its column and by the first cell of its row."""
    first, *columns = cells_of(header)
    for name, *values in map(cells_of, rows.strip().splitlines()):
        if not any(values):
            yield from from_prose(f"{first}: {name}")
        for column, value in zip(columns, values, strict=False):
            yield from from_cell(f"{first} {name}".strip(), column, value)


def from_form(lines: list[str]) -> Iterator[Fact]:
    """Lines such as "Name: Oda". The first names the others."""
    yield from from_prose(lines[0])
    for column, _, value in (line.partition(": ") for line in lines[1:]):
        yield from from_cell(lines[0].replace(": ", " ", 1), column, value)


def from_cell(row: str, column: str, value: str) -> Iterator[Fact]:
    label = ", ".join(filter(None, (clauses_of(row, LONGEST_LEAD_IN)[0], column))) + ":"
    facts = list(from_prose(value, clauses_of(label, LONGEST_LEAD_IN + 4)[-1]))
    yield from [facts[0]._replace(value=value)] if len(facts) == 1 else facts
