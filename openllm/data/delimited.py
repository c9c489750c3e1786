"""CSV and TSV as people save them: any usual separator, and perhaps a title above the header."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from openllm.data import limits
from openllm.data.columns import Row, normalise
from openllm.errors import UserError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
SAMPLE_LINES = 200
HEADER_SEARCH_ROWS = 20
LONGEST_COLUMN_NAME = 40

csv.field_size_limit(limits.ROW_CHARACTERS)


class Layout(NamedTuple):
    delimiter: str
    header_row: int  # counting the rows that are not blank


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def find_layout(name: str, sample: list[str], wanted: set[str]) -> Layout:
    tables = {
        delimiter: [cells for cells in csv.reader(sample, delimiter=delimiter) if filled(cells)]
        for delimiter in NO_DELIMITER + DELIMITERS
    }
    # A column name that we expect settles both the separator and the header's place.
    named = [
        (-len(cells), at, order, delimiter)
        for order, (delimiter, rows) in enumerate(tables.items())
        for at, cells in enumerate(rows[:HEADER_SEARCH_ROWS])
        if wanted & set(map(normalise, cells)) and (at == 0 or looks_like_header(cells))
    ]
    if named:
        _, at, _, delimiter = min(named)
        return Layout(delimiter, at)
    regular = [layout for delimiter in DELIMITERS if (layout := regular_layout(delimiter, tables[delimiter]))]
    if regular:
        return max(regular, key=lambda layout: len(tables[layout.delimiter][layout.header_row]))
    rows = tables[NO_DELIMITER]
    if len(rows) > 1 and looks_like_header(rows[0]) and not (looks_like_header(rows[1]) and " " in rows[0][0].strip()):
        return Layout(NO_DELIMITER, 0)
    raise UserError(
        f"{name} has no clear header row. Put the column names, such as text, on the first line, "
        "or name the column with --text-column."
    )


def looks_like_header(cells: list[str]) -> bool:
    names = [cell.strip() for cell in cells]
    return not any(len(name) > LONGEST_COLUMN_NAME or name.isdigit() or name.endswith(("!", ".")) for name in names)


def regular_layout(delimiter: str, rows: list[list[str]]) -> Layout | None:
    """The layout, if this separator gives a header and then rows of the header's width."""
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0] if rows else 0
    for at, cells in enumerate(rows[:HEADER_SEARCH_ROWS]):
        # A title is padded to the width with empty cells; pandas leaves only the first name empty.
        if len(cells) == width > 1 and len(filled(cells)) + (not cells[0].strip()) > width // 2:
            steady = sum(len(row) == width for row in rows[at:]) >= 0.8 * len(rows[at:])
            return Layout(delimiter, at) if steady and looks_like_header(cells) else None
    return None


def quoting_of(sample: list[str], delimiter: str) -> Any:
    """Tab-separated files come both quoted, from spreadsheets, and raw, from scripts."""
    try:
        list(csv.reader(sample, delimiter=delimiter, strict=True))
    except csv.Error as error:
        if delimiter == "\t" and "expected after" in str(error):
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def delimited_rows(name: str, lines: Iterable[str], wanted: set[str], skipped: Counter[str]) -> Iterator[Row]:
    ended = (line + "\n" for line in lines)
    sample = list(itertools.islice(ended, SAMPLE_LINES))
    if not "".join(sample).strip():
        return
    line = 1
    try:
        delimiter, header_row = find_layout(name, sample, wanted)
        quoting = quoting_of(sample, delimiter)
        reader = csv.reader(itertools.chain(sample, ended), delimiter=delimiter, quoting=quoting, strict=True)
        header = next(itertools.islice(filter(filled, reader), header_row, None))
        skipped.update(["lines above a header"] * header_row)
        names = [cell if header.count(cell) == 1 else f"{cell} ({at + 1})" for at, cell in enumerate(header)]
        line = reader.line_num + 1
        for cells in reader:
            if len(cells) > len(header) and filled(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells under a header of {len(header)}")
            if cells == header:
                skipped["repeated headers"] += 1
            else:
                yield line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: the row cannot be read ({error}). "
            "Put text that holds a separator between double quotes, and double the quotes inside it."
        ) from None
