"""The one reader: any supported file, as passages. Each heavy library is imported when its format turns up."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from openllm.data.passages import Passage, from_running_text
from openllm.data.reading.cells import normalise
from openllm.data.reading.columns import NotATableOfTextError, Reading, Row, from_rows
from openllm.data.reading.delimited import delimited_rows
from openllm.data.reading.dialogues import CONVERSATION_COLUMNS
from openllm.data.reading.files import DataFile, check_row_size
from openllm.messages import Message, UserError, first_line

JSON_LINES = (".jsonl", ".ndjson")
SURELY_TEXT = (".txt", ".text", ".md", ".markdown", ".rst")
IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".ico", ".svg")
OTHER_DOCUMENTS = (".rtf", ".doc", ".odt", ".xls", ".xlsx", ".ppt", ".pptx", ".epub", ".zip", ".tar", ".mp3", ".mp4")
SUPPORTED = Message("text, Markdown, source code, JSON Lines, JSON, CSV, TSV, Parquet, PDF and DOCX")


def read_file(file: DataFile, reading: Reading, skipped: Counter[str]) -> Iterator[Passage]:
    try:
        yield from read_by_suffix(file, reading, skipped)
    except NotATableOfTextError:
        if "/" not in file.name:
            raise
        skipped["tables and JSON files without a column of text"] += 1
    except (UserError, MemoryError, ImportError):
        raise
    except Exception as error:  # each format's library has its own ways to say that a file is damaged
        raise UserError(
            "{name} cannot be read ({reason}). Save it again, or remove it.", name=file.name, reason=first_line(error)
        ) from error


def read_by_suffix(file: DataFile, reading: Reading, skipped: Counter[str]) -> Iterator[Passage]:
    codec, suffix = reading.settings.codec, file.suffix
    if suffix in JSON_LINES:
        yield from from_rows(file.name, "line", json_lines_rows(file.name, file.lines(codec)), reading, skipped)
    elif suffix == ".json":
        yield from from_rows(
            file.name, "row", json_rows(file.name, file.text(codec), reading.columns), reading, skipped
        )
    elif suffix in (".csv", ".tsv"):
        rows = delimited_rows(file.name, file.lines(codec), reading.columns, skipped)
        yield from from_rows(file.name, "line", rows, reading, skipped)
    elif suffix == ".parquet":
        yield from from_rows(file.name, "row", parquet_rows(file, reading), reading, skipped)
    elif suffix in IMAGES:
        skipped["images"] += 1
    elif suffix == ".pdf":
        yield from read_prose(file, pdf_text(file, skipped), reading, skipped, "PDFs without text (scanned?)")
    elif suffix == ".docx":
        yield from read_prose(file, docx_text(file), reading, skipped)
    elif suffix in OTHER_DOCUMENTS or (suffix not in SURELY_TEXT and is_binary(file, codec)):
        skipped[f"{suffix or 'binary'} files"] += 1
    else:
        yield from read_prose(file, file.text(codec), reading, skipped)


def is_binary(file: DataFile, codec: Any) -> bool:
    start = next(file.chunks(), b"")
    return (
        b"\0" in start
        and not start.startswith((b"\xff\xfe", b"\xfe\xff"))
        and not codec.codec_info.name.startswith("utf-16")
    )


def read_prose(
    file: DataFile, chunks: Iterable[str], reading: Reading, skipped: Counter[str], if_empty: str = "empty files"
) -> Iterator[Passage]:
    settings, empty = reading.settings, True
    for passage in from_running_text(file.name, chunks, settings.split_on, reading.passage_size):
        if (settings.has_pairs or settings.row_formats) and not reading.earlier:
            raise UserError(
                "{name} is running text, but pairs and templates need a table. Remove it from the data.", name=file.name
            )
        empty = False
        yield passage
    skipped.update([if_empty] * empty)


def as_row(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


def json_lines_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            try:  # Python writes NaN, which JSON lacks
                value = orjson.loads(orjson.dumps(json.loads(line))) if line.strip() else {}
            except (ValueError, TypeError):
                problem = Message("this is not valid JSON ({msg})", msg=error.msg)
                raise UserError(
                    "{name}, line {number}: {problem}. Correct or remove the line.",
                    name=name,
                    number=number,
                    problem=problem,
                ) from None
        yield number, as_row(value)


def json_rows(name: str, chunks: Iterator[str], wanted: set[str]) -> Iterator[Row]:
    """A list of rows, an object around one such list, or objects one after another."""
    import ijson

    line, unparsed = 1, 0
    leading = next((chunk for chunk in chunks if chunk.strip()), "")

    def feed() -> Iterator[bytes]:
        nonlocal line, unparsed
        for chunk in itertools.chain([leading], chunks):
            for piece in chunk.encode().splitlines(keepends=True):  # line by line, to know where a fault lies
                unparsed += len(piece)
                check_row_size(f"{name}, line {line}", unparsed)
                yield piece
                line += piece.endswith(b"\n")

    prefix = "item" if leading.lstrip().startswith("[") else ""
    numbers = itertools.count(1)
    try:
        for value in ijson.items(ijson.from_iter(feed()), prefix, multiple_values=True) if leading else ():
            unparsed = 0
            for row in [value] if prefix else unwrapped(as_row(value), wanted):
                yield next(numbers), as_row(row)
    except ijson.JSONError as error:
        raise UserError(
            "{name}, line {line}: this is not valid JSON ({reason}). Correct it.",
            name=name,
            line=line,
            reason=first_line(error),
        ) from None


def unwrapped(value: dict[str, Any], wanted: set[str]) -> list[Any]:
    lists = [
        key for key, inner in value.items() if isinstance(inner, list) and key not in wanted & set(CONVERSATION_COLUMNS)
    ]
    is_row = any(normalise(key) in wanted and isinstance(inner, str) for key, inner in value.items())
    if len(lists) != 1 or is_row:
        return [value]
    holds_rows = len(value) == 1 or all(isinstance(row, dict) for row in value[lists[0]])
    return value[lists[0]] if holds_rows else [value]


def parquet_rows(file: DataFile, reading: Reading, row_group: int | None = None) -> Iterator[Row]:
    import pyarrow.parquet

    with file.open_seekable() as raw:
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        names, settings = table.schema_arrow.names, reading.settings
        # Other columns may be large, and are needed only to be listed or guessed from.
        named = [name for name in names if normalise(name) == normalise(settings.text_column)]
        columns = named if named and not (settings.has_pairs or settings.row_formats) else None
        groups = None if row_group is None else [row_group]
        batches = table.iter_batches(batch_size=128, row_groups=groups, columns=columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def pdf_text(file: DataFile, skipped: Counter[str]) -> Iterator[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    with file.open_seekable() as raw:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(raw).pages]
    if any(pages):
        skipped.update("PDF pages without text" for page in pages if not page)
    yield "\n\n".join(filter(None, pages)).encode(errors="replace").decode()  # extraction can leave half a surrogate


def docx_text(file: DataFile) -> Iterator[str]:
    """Every paragraph of the body: python-docx's own list leaves out tracked insertions, forms and inner tables."""
    import docx

    with file.open_seekable() as raw:
        body = docx.Document(raw).element.body
    for paragraph in body.xpath(".//w:p[not(ancestor::*[local-name()='Fallback'])]"):  # a fallback repeats a text box
        runs = paragraph.xpath(".//w:r[not(ancestor::w:del or ancestor::w:moveFrom)]")
        text = "".join(run.text for run in runs if next(run.iterancestors(paragraph.tag)) is paragraph)
        if text.strip():
            yield text + "\n\n"
