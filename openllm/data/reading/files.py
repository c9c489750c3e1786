"""Finding the files in a path, and turning their bytes into text. Archives are read in place, never unpacked."""

import gzip
import io
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import webencodings

from openllm.data.reading import limits
from openllm.messages import Message, UserError, wording
from openllm.runs.folder import Run

CHUNK_BYTES = 2**18
CLUTTER = {".ds_store", "__macosx", ".git", "thumbs.db", "desktop.ini"}


def open_zstd(raw: Any) -> Any:
    import pyzstd

    return pyzstd.open(raw)


DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": open_zstd, ".zstd": open_zstd}


@dataclass(frozen=True)
class DataFile:
    name: str
    open_raw: Callable[[], IO[bytes]]

    @classmethod
    def at(cls, path: Path, name: str) -> "DataFile":
        return cls(name, lambda: path.open("rb"))

    @property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self.name.lower()).suffix
        return suffix if suffix in DECOMPRESSORS else None

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name.lower().removesuffix(self.compression or "")).suffix

    def chunks(self) -> Iterator[bytes]:
        with self.open_raw() as raw:
            if not self.compression:
                yield from iter(partial(raw.read, CHUNK_BYTES), b"")
                return
            unpacked = 0
            for chunk in iter(partial(DECOMPRESSORS[self.compression](raw).read, CHUNK_BYTES), b""):
                unpacked += len(chunk)
                check_unpacked_size(self.name, unpacked)
                yield chunk

    def open_seekable(self) -> IO[bytes]:
        return io.BytesIO(b"".join(self.chunks())) if self.compression else self.open_raw()

    def text(self, codec: Any) -> Iterator[str]:
        """The content in chunks, with every kind of line end as a newline."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        cure = Message("Name its encoding with --encoding, such as windows-1252 or utf-16, or save it as UTF-8.")
        try:
            for chunk in webencodings.iter_decode(self.chunks(), codec, errors="strict")[0]:
                if "\0" in chunk:
                    raise UserError(
                        "{name} has zero bytes, so it is damaged or not {encoding} text. {cure}",
                        name=self.name,
                        encoding=codec.name,
                        cure=cure,
                    )
                yield newlines.decode(chunk)
        except UnicodeDecodeError as error:
            raise UserError(
                "{name} has bytes that are not {encoding}. {cure}", name=self.name, encoding=error.encoding, cure=cure
            ) from None
        yield newlines.decode("", final=True)

    def lines(self, codec: Any) -> Iterator[str]:
        rest, count = "", 0
        for chunk in self.text(codec):
            *finished, unfinished = chunk.split("\n")
            if finished:
                finished[0], rest = rest + finished[0], ""
                check_row_size(f"{self.name}, line {count + 1}", len(finished[0]))
            count, rest = count + len(finished), rest + unfinished
            yield from finished
            check_row_size(f"{self.name}, line {count + 1}", len(rest))
        if rest:
            yield rest


def check_row_size(where: str, characters: int) -> None:
    if characters > limits.ROW_CHARACTERS:
        raise UserError(
            "{where}: the row is over the limit of {row_characters:,} characters. Save it as several rows of JSON "
            "Lines, or as a .txt file, which has no such limit.",
            where=where,
            row_characters=limits.ROW_CHARACTERS,
        )


def check_unpacked_size(name: str, size: int) -> None:
    if size > limits.UNPACKED_BYTES:
        limit = wording.size(limits.UNPACKED_BYTES)
        raise UserError(
            "{name} unpacks to more than the limit of {limit}. Split it, or unpack it yourself.", name=name, limit=limit
        )


def check_file_count(name: str, count: int) -> None:
    if count > limits.FILES:
        raise UserError(
            "{name} holds more than the limit of {files:,} files. Join them into JSON Lines.",
            name=name,
            files=limits.FILES,
        )


def visible(names: Iterable[str], skipped: Counter[str]) -> list[str]:
    """The names worth reading, in an order that does not depend on the file system."""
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
    if not path.is_dir():
        yield from unzipped(DataFile.at(path, path.name), skipped)
        return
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
    """A zip archive's members, which can be opened while this iterator lives; any other file as it is."""
    if file.suffix != ".zip":
        yield file
        return
    with file.open_seekable() as raw:
        try:
            archive = zipfile.ZipFile(raw)
        except zipfile.BadZipFile:
            raise UserError("{name} is not a whole zip archive. Make or download it again.", name=file.name) from None
        members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
        check_file_count(file.name, len(members))
        check_unpacked_size(file.name, sum(member.file_size for member in members.values()))
        for name in visible(members, skipped):
            yield DataFile(f"{file.name}/{name}", partial(archive.open, members[name]))
