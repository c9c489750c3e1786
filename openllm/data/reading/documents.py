"""The text of PDF, DOCX, notebooks and subtitles."""

import html
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from openllm.data.passages import BLANK_LINE, Passage, from_running_text
from openllm.data.reading import limits
from openllm.data.reading.archives import checked_zip
from openllm.data.reading.columns import Reading
from openllm.data.reading.files import DataFile
from openllm.data.reading.limits import check_row_size, check_unpacked_size
from openllm.data.reading.skipped import EMPTY, SCANNED, SetAsideError
from openllm.data.reading.tables import json_values
from openllm.messages import UserError

SUBTITLES = {".srt": "srt", ".vtt": "vtt", ".ass": "ass", ".ssa": "ssa"}  # with pysubs2's name for each
VTT_TIME = re.compile(r"<[\d:.]+>")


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
        parts = checked_zip(file.name, raw).infolist()
        markup = sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels")))
        check_unpacked_size(file.name, markup, limits.MARKUP_BYTES)
        body = docx.Document(raw).element.body
    for paragraph in body.xpath(".//w:p[not(ancestor::*[local-name()='Fallback'])]"):  # a fallback repeats a text box
        runs = paragraph.xpath(".//w:r[not(ancestor::w:del or ancestor::w:moveFrom)]")
        text = "".join(run.text for run in runs if next(run.iterancestors(paragraph.tag)) is paragraph)
        if text.strip():
            yield text + "\n\n"


def notebook_text(file: DataFile, codec: Any) -> Iterator[str]:
    """What was typed, as Markdown. The outputs are a program's, and mostly tables and pictures."""
    for cell in json_values(file.name, file.text(codec), "cells.item"):
        source = "".join(cell.get("source") or "").strip("\n")
        if source.strip():
            yield f"```\n{source}\n```\n\n" if cell.get("cell_type") == "code" else f"{source}\n\n"


def subtitle_text(file: DataFile, codec: Any) -> Iterator[str]:
    """A line for each cue."""
    import pysubs2

    content = ""
    for chunk in file.text(codec):
        content += chunk
        check_row_size(file.name, len(content))
    if file.suffix == ".vtt":  # pysubs2 takes comments and the names of cues for speech
        blocks = [block for block in BLANK_LINE.split(content) if "-->" in block]
        content = "\n\n".join(block[block.rfind("\n", 0, block.index("-->")) + 1 :] for block in blocks)
    cues = pysubs2.SSAFile.from_string(content, format_=SUBTITLES[file.suffix])
    if content.strip() and not cues:
        raise UserError("{name} has no timed lines. If it is plain text, rename it to .txt.", name=file.name)
    for cue in cues:
        if cue.is_text and (words := VTT_TIME.sub("", cue.plaintext).split()):
            yield html.unescape(" ".join(words)) + "\n"


def read_prose(file: DataFile, chunks: Iterable[str], reading: Reading) -> Iterator[Passage]:
    passages = from_running_text(file.name, chunks, reading.settings.split_on, reading.passage_size)
    if (first := next(passages, None)) is None:
        raise SetAsideError(SCANNED if file.suffix == ".pdf" else EMPTY)
    yield first
    yield from passages
