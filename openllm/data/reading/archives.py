"""Zip and tar archives. Their members are read in place, and never written out under their names."""

import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from openllm.data.reading.files import COMPRESSIONS, DataFile, damage_explained
from openllm.data.reading.limits import check_file_count, check_unpacked_size
from openllm.messages import UserError

ARCHIVES = (".zip", ".tar")
Members = dict[str, Callable[[], Any] | None]  # how to open each; a link or a device cannot be


def checked_zip(name: str, raw: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(raw)
    members = [member for member in archive.infolist() if not member.is_dir()]
    check_file_count(name, len(members))
    check_unpacked_size(name, sum(member.file_size for member in members))
    return archive


def zip_members(name: str, raw: IO[bytes]) -> Members:
    try:
        archive = checked_zip(name, raw)
    except zipfile.BadZipFile:
        raise UserError("{name} is not a whole zip archive. Make or download it again.", name=name) from None
    return {member.filename: partial(archive.open, member) for member in archive.infolist() if not member.is_dir()}


def tar_members(name: str, raw: IO[bytes]) -> Members:
    members: Members = {}
    archive, size = tarfile.TarFile(fileobj=raw), 0
    for count, member in enumerate(archive, 1):
        size += member.size
        check_file_count(name, count)
        check_unpacked_size(name, size)
        if not member.isdir():
            members[member.name] = partial(archive.extractfile, member) if member.isfile() else None
    # tarfile takes a damaged or missing header for the end, which would drop the rest in silence.
    raw.seek(archive.offset)
    if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise UserError("{name} is not a whole tar archive. Make or download it again.", name=name)
    return members


@contextmanager
def opened(file: DataFile) -> Iterator[Members]:
    with ExitStack() as stack:
        with damage_explained(file.name):
            file.check_expansion()
            raw = stack.enter_context(file.open_seekable())
            members = zip_members(file.name, raw) if file.suffix == ".zip" else tar_members(file.name, raw)
        yield members


def with_only(file: DataFile, wanted: Collection[str], copy: Path) -> Path:
    """An archive of the same kind with just these members: the file itself if it has no others, or else `copy`."""
    with opened(file) as members, ExitStack() as stack:
        if members.keys() == set(wanted):
            return Path(str(file.place))
        raw = stack.enter_context(copy.open("wb"))
        if file.compression:
            raw = stack.enter_context(COMPRESSIONS[file.compression](raw, "wb"))
        kept = {name: open_member for name, open_member in members.items() if open_member and name in wanted}
        (write_zip if file.suffix == ".zip" else write_tar)(raw, kept)
    return copy


def write_zip(raw: IO[bytes], members: dict[str, Callable[[], Any]]) -> None:
    with tempfile.TemporaryFile() as draft:  # zipfile goes back to each header, which a compressor cannot
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, open_member in members.items():
                with open_member() as content, archive.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(content, target)
        draft.seek(0)
        shutil.copyfileobj(draft, raw)


def write_tar(raw: IO[bytes], members: dict[str, Callable[[], Any]]) -> None:
    with tarfile.open(fileobj=raw, mode="w|") as archive:
        for name, open_member in members.items():
            with open_member() as content:
                header = tarfile.TarInfo(name)
                header.size = content.seek(0, os.SEEK_END)
                content.seek(0)
                archive.addfile(header, content)
