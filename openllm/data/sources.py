"""A source: passages that can be read from any place, in any order of parts.

Local data is read through once into a spool on disk. That finds a broken line before step 1, gives the size and a
fingerprint, and makes every format as quick to shuffle and resume as any other.
"""

import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import orjson
import xxhash

from openllm.data.passages import Passage
from openllm.data.reading import limits
from openllm.data.reading.columns import Reading
from openllm.data.reading.files import DataFile, files_in
from openllm.data.reading.formats import SUPPORTED, read_file
from openllm.data.reading.remote import HubDataset, Part, Shard, find_dataset
from openllm.data.reading.sample import SAMPLES, sample_file
from openllm.hub.client import HubError
from openllm.hub.download import DATASET_NAME
from openllm.messages import Message, UserError, sentences, wording

PART_CHARACTERS = 2**15


@dataclass
class Source:
    names: list[str] = field(default_factory=list)  # absolute paths, and Hub names with their commits
    shards: list[Shard] = field(default_factory=list)
    characters: int | None = None  # unknown for a stream
    private: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    fingerprints: list[tuple[str, str]] = field(default_factory=list)
    capped: bool = False

    @property
    def label(self) -> str:
        """A name for messages, which shows no folders."""
        names = [Path(name).name if is_local(name) else name.partition("@")[0] for name in self.names]
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    def in_order(self) -> Iterator[Passage]:
        return (passage for shard in self.shards for part in shard() for passage in part())


def is_local(name: str) -> bool:
    """For a name that has been resolved."""
    return os.path.isabs(name)


def locate(name: str) -> Path | HubDataset | DataFile:
    if os.path.exists(path := Path(name).expanduser()):
        return Path(os.path.abspath(path))
    if name in SAMPLES:
        return sample_file(name)
    missing = Message("There is no file or folder {name}.", name=name)
    if not (hub_name := DATASET_NAME.fullmatch(name)) or (os.path.isdir(path.parent) and path.suffix):
        raise UserError("{missing} Check the path, or name a Hub dataset as OWNER/NAME.", missing=missing)
    try:
        return find_dataset(hub_name)
    except HubError as error:
        raise UserError(sentences(missing if error.not_found else None, error)) from None


class Spool:
    """Passages in a file with no name, which the system removes however the process ends."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the source)
        weakref.finalize(self, self.file.close)
        self.parts: list[Part] = []
        self.characters = 0

    def add(self, passages: Iterable[Passage]) -> str | None:
        """Returns a digest of the passages, if there were any."""
        digest, group, size, parts_before = xxhash.xxh3_64(), [], 0, len(self.parts)
        for passage in passages:
            group.append(passage)
            size += len(passage.text)
            if size >= PART_CHARACTERS:
                digest.update(self._write(group, size))
                group, size = [], 0
        if group:
            digest.update(self._write(group, size))
        self.file.flush()
        return digest.hexdigest() if len(self.parts) > parts_before else None

    def _write(self, group: list[Passage], characters: int) -> bytes:
        """Returns what the fingerprint covers."""
        content = orjson.dumps(list(map(tuple, group)))
        self.parts.append(partial(self._read, self.file.tell(), len(content)))
        self.file.write(content)
        self.characters += characters
        return orjson.dumps([passage.identity for passage in group])

    def _read(self, offset: int, size: int) -> Iterator[Passage]:
        return map(Passage._make, orjson.loads(os.pread(self.file.fileno(), size, offset)))


class Sieve:
    """Applies --dedupe and --max-documents."""

    def __init__(self, reading: Reading, skipped: Counter[str]) -> None:
        self.dedupe, self.skipped = reading.settings.dedupe, skipped
        self.room = float("inf") if reading.earlier else reading.settings.max_documents or float("inf")
        self.seen: set[int] = set()

    def sift(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        return self._sift(passages) if self.dedupe or self.room < float("inf") else passages

    def _sift(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        while self.room > 0 and (pieces := next_document(passages)):
            if self.dedupe and pieces[0].before is None and pieces[-1].ends:
                if (digest := hash(tuple(map(digest_of, pieces)))) in self.seen:
                    self.skipped["repeats"] += 1
                    continue
                self.seen.add(digest)
            self.room -= pieces[-1].ends
            yield from pieces


def next_document(passages: Iterator[Passage]) -> list[Passage]:
    """Its pieces, or as many of them as are as long as a row may be."""
    pieces, size = [], 0
    for passage in passages:
        pieces.append(passage)
        if passage.ends or (size := size + len(passage.text)) > limits.ROW_CHARACTERS:
            break
    return pieces


def digest_of(passage: Passage) -> int:
    return xxhash.xxh3_64_intdigest(orjson.dumps(passage.identity))


def without_repeats(shard: Shard, reading: Reading, skipped: Counter[str]) -> list[Part]:
    # A stream cannot remember all that it has seen and still resume from a small state, so each part stands alone.
    return [partial(lambda part: Sieve(reading, skipped).sift(part()), part) for part in shard()]


def open_source(names: Iterable[str], reading: Reading) -> Source:
    source, spool = Source(), Spool()
    sieve, skipped = Sieve(reading, source.skipped), source.skipped

    def keep(name: str, passages: Iterator[Passage]) -> None:
        if digest := spool.add(sieve.sift(passages)):
            source.fingerprints.append((name, digest))

    for name, found in [(name, locate(name)) for name in names]:
        files: Iterable[DataFile] = ()
        if isinstance(found, Path):
            name, files, source.private = str(found), files_in(found, skipped), True
        elif isinstance(found, DataFile):
            files = [found]
        else:
            name, source.private = found.name, source.private or found.snapshot.private
            if found.size <= reading.settings.stream_above_mb * 1e6:
                files = found.downloaded(skipped)
            elif sieve.room < float("inf"):
                keep(name, Source(shards=found.shards(reading, skipped)).in_order())
            else:
                source.shards += [
                    partial(without_repeats, it, reading, skipped) for it in found.shards(reading, skipped)
                ]
        source.names.append(name)
        for file in files:
            keep(file.name, read_file(file, reading, skipped))
    source.characters = None if source.shards else spool.characters
    source.capped = sieve.room == 0
    if spool.parts:
        source.shards.insert(0, lambda: spool.parts)
    if not source.shards:
        passed_over = f" Skipped: {wording.counts(skipped)}." if skipped else ""
        raise UserError(
            "There is no text in {label}.{passed_over} The formats read are {supported}.",
            label=source.label,
            passed_over=passed_over,
            supported=SUPPORTED,
        )
    return source
