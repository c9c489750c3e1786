"""Spreadsheets. Each sheet is a table, read as its CSV would be."""

import csv
import importlib
import io
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import orjson

from openllm.data.passages import Passage
from openllm.data.reading import limits
from openllm.data.reading.archives import checked_zip
from openllm.data.reading.columns import Reading, from_rows
from openllm.data.reading.delimited import delimited_rows
from openllm.data.reading.files import DataFile
from openllm.data.reading.limits import LimitError, check_unpacked_size
from openllm.data.reading.skipped import HIDDEN_SHEETS, UNUSABLE_SHEETS, Skipped
from openllm.messages import UserError, wording

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
OUT_OF_MEMORY = ("memory allocation", "MemoryError", "Cell limit")


@contextmanager
def converted(file: DataFile) -> Iterator[IO[bytes]]:
    """What `workbook.py` prints for this file."""
    importlib.import_module("python_calamine")  # here, its absence is explained
    with file.open_seekable() as raw, tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as lines:
        if zipfile.is_zipfile(raw):
            unpacked = sum(part.file_size for part in checked_zip(file.name, raw).infolist())
            check_unpacked_size(file.name, unpacked, limits.SHEET_MEMORY)
        raw.seek(0)
        shutil.copyfileobj(raw, given)
        given.seek(0)
        command = [sys.executable, "-P", str(Path(__file__).with_name("workbook.py")), str(limits.SHEET_MEMORY)]
        done = subprocess.run(command, stdin=given, stdout=lines, stderr=subprocess.PIPE)
        complaint = done.stderr.decode(errors="replace").strip()
        if done.returncode and any(sign in complaint for sign in OUT_OF_MEMORY):
            raise LimitError(
                "{name} needs more than the limit of {limit} of memory. Clear any stray cells far from the table, or "
                "save it as CSV.",
                name=file.name,
                limit=wording.size(limits.SHEET_MEMORY),
            )
        if done.returncode:
            raise ValueError(complaint.rpartition("\n")[2].partition(": ")[2])
        lines.seek(0)
        yield lines


def as_csv(rows: Iterable[bytes]) -> Iterator[str]:
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(orjson.loads(row))
        yield from re.split(r"\r\n?|\n", line.getvalue())[:-1]


def read_sheets(file: DataFile, reading: Reading, skipped: Skipped) -> Iterator[Passage]:
    """A sheet of figures or notes beside the table is usual, so only a workbook with no table at all is refused."""
    refusals, has_text = [], False
    with converted(file) as lines:
        for is_heading, group in itertools.groupby(lines, lambda line: line.startswith(b"{")):
            if is_heading:
                for sheet in map(orjson.loads, group):
                    name = f"{file.name}/{sheet['name']}"
                    if sheet["hidden"]:
                        skipped.note(HIDDEN_SHEETS, name)
                continue
            rows = delimited_rows(name, as_csv(group), reading.columns, skipped)
            passages = from_rows(name, "row", rows, reading, skipped, file)
            try:
                first = list(itertools.islice(passages, 1))
            except UserError as refusal:
                refusals.append((name, refusal))
                continue
            has_text = has_text or bool(first)
            yield from itertools.chain(first, passages)
    if refusals and not has_text:
        raise refusals[0][1]
    for name, error in refusals:
        skipped.note(UNUSABLE_SHEETS, name, error.message)
