"""Which files release 1.0 read, and as what. Its runs resume on the text that they began with, so this is frozen."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from openllm.data.passages import Passage
from openllm.data.reading import archives
from openllm.data.reading.columns import Reading
from openllm.data.reading.documents import docx_text, pdf_text, read_prose
from openllm.data.reading.files import DataFile
from openllm.data.reading.limits import check_file_count
from openllm.data.reading.skipped import BINARY, IMAGES, SetAsideError
from openllm.data.reading.tables import read_table
from openllm.messages import UserError
from openllm.runs.folder import Run

CLUTTER = {".ds_store", "__macosx", ".git", "thumbs.db", "desktop.ini"}
COMPRESSED = (None, ".gz", ".zst", ".zstd")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".ico", ".svg")
UNREAD = (".rtf", ".doc", ".odt", ".xls", ".xlsx", ".ppt", ".pptx", ".epub", ".zip", ".tar", ".mp3", ".mp4")


def visible(names: Iterable[str], skipped: Counter[str]) -> list[str]:
    kept = []
    for name in sorted(names):
        parts = [part for part in name.lower().replace("\\", "/").split("/") if part not in (".", "..")]
        if any(part in CLUTTER or part.startswith(("._", "~$")) for part in parts):
            continue
        if any(part.startswith(".") for part in parts):
            skipped["hidden files"] += 1
        else:
            kept.append(name)
    return kept


def files_in(path: Path, skipped: Counter[str]) -> Iterator[DataFile]:
    """None of them counts as found, so one that cannot be read is an error."""
    names: list[str] = []
    for folder, subfolders, files in os.walk(path):
        runs = [name for name in subfolders if Run(Path(folder, name)).exists()]
        skipped.update(["run folders"] * len(runs))
        subfolders[:] = [name for name in subfolders if name.lower() not in CLUTTER and name not in runs]
        skipped.update("linked folders" for name in subfolders if Path(folder, name).is_symlink())
        names += (Path(folder, name).relative_to(path).as_posix() for name in files)
        check_file_count(path.name, len(names))
    for name in visible(names, skipped):
        if (path / name).is_file():
            yield from unzipped(DataFile.at(path / name, f"{path.name}/{name}"), skipped)
        else:
            skipped["broken links and special files"] += 1


def unzipped(file: DataFile, skipped: Counter[str]) -> Iterator[DataFile]:
    if file.suffix != ".zip" or file.compression not in COMPRESSED:
        yield file
        return
    with archives.opened(file) as members:
        for name in visible(members, skipped):
            if open_member := members[name]:
                yield DataFile(f"{file.name}/{name}", open_member, place=file.place, member=name)


def read_by_suffix(file: DataFile, reading: Reading, skipped: Counter[str]) -> Iterator[Passage]:
    settings, codec, suffix = reading.settings, reading.settings.codec, file.suffix
    if file.compression not in COMPRESSED:
        raise SetAsideError(BINARY)
    if suffix in TABLES:
        yield from read_table(file, suffix, reading, skipped)
        return
    if suffix in PICTURES:
        raise SetAsideError(IMAGES)
    if suffix == ".pdf":
        chunks = pdf_text(file, skipped)
    elif suffix == ".docx":
        chunks = docx_text(file)
    elif suffix in UNREAD or file.is_binary(codec):
        raise SetAsideError(BINARY)
    else:
        chunks = file.text(codec)
    for passage in read_prose(file, chunks, reading):
        if (settings.has_pairs or settings.row_formats) and not reading.earlier:
            raise UserError(
                "{name} is running text, but pairs and templates need a table. Remove it from the data.", name=file.name
            )
        yield passage
