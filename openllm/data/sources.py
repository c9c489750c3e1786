"""A source: passages that can be read from any place, in any order of parts.

Local data is read through once into a spool on disk. That finds a broken line before step 1, gives the size and a
fingerprint, and makes every format as quick to shuffle and resume as any other.
"""

import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from openllm.data.passages import Passage
from openllm.data.reading import archives
from openllm.data.reading.columns import Reading
from openllm.data.reading.files import DataFile, printable, set_aside_if_need_be
from openllm.data.reading.folders import Finder
from openllm.data.reading.formats import SUPPORTED, read_file
from openllm.data.reading.progress import FileProgress
from openllm.data.reading.remote import HubDataset, Part, Shard, find_dataset
from openllm.data.reading.sample import SAMPLES, sample_file
from openllm.data.reading.skipped import JUNK, Skipped
from openllm.data.repeats import Sieve
from openllm.data.spool import Spool
from openllm.hub.client import HubError
from openllm.hub.download import DATASET_NAME
from openllm.messages import Message, UserError, sentences


@dataclass
class Source:
    names: list[str] = field(default_factory=list)  # absolute paths, and Hub names with their commits
    shards: list[Shard] = field(default_factory=list)
    characters: int | None = None  # unknown for a stream
    private: bool = False
    skipped: Skipped = field(default_factory=Skipped)
    fingerprints: list[tuple[str, str]] = field(default_factory=list)
    capped: bool = False
    sizes: Counter[str] = field(default_factory=Counter)  # each file's characters
    # For each local name, the files on disk that gave text, and which members if they are archives.
    used: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """A name for messages, which shows no folders."""
        names = [printable(Path(name).name) if is_local(name) else name.partition("@")[0] for name in self.names]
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


def without_repeats(shard: Shard, name: str, reading: Reading, skipped: Skipped) -> list[Part]:
    # A stream cannot remember all that it has seen and still resume from a small state, so each part stands alone.
    return [partial(lambda part: Sieve(reading, skipped).sift(name, part()), part) for part in shard()]


class Gathering:
    """Fills a source, one name after another."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.source, self.spool = reading, Source(), Spool()
        self.skipped = self.source.skipped
        self.sieve, self.finder = Sieve(reading, self.skipped), Finder(reading.settings, self.skipped)
        self.progress = FileProgress()

    def add(self, name: str, found: Path | HubDataset | DataFile) -> None:
        source = self.source
        if isinstance(found, Path):
            name, source.private = str(found), True
            used = source.used.setdefault(name, {})
            for file in self.finder.files_in(found):
                if self.add_file(file) and file.place:
                    for place, member in [(file.place, file.member), *file.companions]:
                        used.setdefault(place, []).extend([member] if member else [])
        elif isinstance(found, DataFile):
            self.add_file(found)
        else:
            name, source.private = found.name, source.private or found.snapshot.private
            self.add_dataset(found)
        source.names.append(name)

    def add_dataset(self, dataset: HubDataset) -> None:
        if dataset.size <= self.reading.settings.stream_above_mb * 1e6:
            for download in dataset.downloaded():
                for file in self.finder.files_of(download):
                    self.add_file(file)
            return
        if self.reading.settings.image_column and self.sieve.room == float("inf") and not self.reading.earlier:
            raise UserError(
                "{name} is large enough to be streamed, and images are checked before step 1. Give --max-documents, "
                "or raise --stream-above-mb.",
                name=dataset.snapshot.repo_id,
            )
        name, shards = dataset.snapshot.repo_id, dataset.shards(self.reading, self.skipped)
        if self.sieve.room < float("inf"):
            self.add_passages(dataset.name, Source(shards=shards).in_order())
        else:
            self.source.shards += [partial(without_repeats, it, name, self.reading, self.skipped) for it in shards]

    def add_file(self, file: DataFile) -> bool:
        """Returns whether any of it is kept."""
        self.progress.advance(self.finder.count)
        counts = dict(self.skipped)

        def undo() -> None:
            self.sieve.rewind()
            self.skipped.rewind(counts, file.name)

        with set_aside_if_need_be(file, self.skipped, undo):
            return self.add_passages(file.name, read_file(file, self.reading, self.skipped))
        return False

    def add_passages(self, name: str, passages: Iterator[Passage]) -> bool:
        added = self.spool.add(name, self.sieve.sift(name, passages))
        self.sieve.keep()
        if added:
            digest, characters = added
            self.source.fingerprints.append((name, digest))
            self.source.sizes[name] += characters
        return bool(added)


def open_source(names: Iterable[str], reading: Reading) -> Source:
    gathering = Gathering(reading)
    source, spool = gathering.source, gathering.spool
    with closing(gathering.progress):
        for name, found in [(name, locate(name)) for name in names]:
            gathering.add(name, found)
    if gathering.finder.count:
        gathering.finder.selection.warn_of_idle_globs(source.label)
    source.characters = None if source.shards else source.sizes.total()
    source.capped = gathering.sieve.room == 0
    if spool.parts:
        source.shards.insert(0, lambda: spool.parts)
    if not source.shards:
        raise UserError(no_text_in(source))
    return source


def no_text_in(source: Source) -> Message:
    skipped = source.skipped
    is_overrulable = any(reason in skipped for reason in JUNK)
    return sentences(
        Message("There is no text in {label}.", label=source.label),
        Message("Skipped: {counts}.", counts=skipped.summary()) if +skipped else None,
        *skipped.problems[:1],
        Message("--keep-junk reads what was set aside as junk.") if is_overrulable else None,
        Message("The formats read are {supported}.", supported=SUPPORTED),
    )


def files_to_keep(sources: Iterable[Source], name: str, scratch: Path) -> dict[str, Path]:
    """What a copy of a local file or folder needs to read the same, by the path within it: the files that gave text.

    An archive with other members is packed again, in `scratch`.
    """
    used: dict[str, set[str]] = {name: set()} if os.path.isfile(name) else {}
    for source in sources:
        for place, members in source.used.get(name, {}).items():
            used.setdefault(place, set()).update(members)
    if os.path.isfile(name) and len(used) > 1:
        raise UserError("To back up the images of {name}, give its folder as --data.", name=os.path.basename(name))
    files = {}
    for place, wanted in used.items():
        file, path = DataFile.at(place, os.path.basename(place)), Path(place)
        if wanted:
            path = archives.with_only(file, wanted, scratch / uuid.uuid4().hex)
        files[printable(place.removeprefix(name).lstrip("/"))] = path
    return files
