"""A source: passages that can be read from any place, in any order of parts.

Local data is read through once into a spool on disk. That finds a broken line before step 1, gives the size and a
fingerprint, and makes every format as quick to shuffle and resume as any other.
"""

import heapq
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from openllm.data.filters.dedup import Deduplicator
from openllm.data.formats.conversion import cache
from openllm.data.formats.conversion.process import WORKER
from openllm.data.formats.kinds import Format
from openllm.data.formats.readers import SUPPORTED, format_of, read_file
from openllm.data.passages import Passage
from openllm.data.schemas.questions import Question, question_in
from openllm.data.schemas.reading import Reading
from openllm.data.skipped import JUNK, SECRETS, Skipped
from openllm.data.sources.files import DataFile, printable, set_aside_if_need_be
from openllm.data.sources.folders import Finder
from openllm.data.sources.hub_datasets import HubDataset, Part, Shard, find_dataset
from openllm.data.sources.progress import FileProgress
from openllm.data.sources.sample import SAMPLES, sample_file
from openllm.data.sources.spool import ReadFile, Spool
from openllm.hub.client import HubError
from openllm.hub.download import DATASET_NAME
from openllm.messages import Message, UserError, sentences

LARGEST_FILES = 20


@dataclass
class Source:
    """The text that one setting names."""

    names: list[str] = field(default_factory=list)  # absolute paths, and Hub names with their commits
    title: str = ""  # in place of names, for text that a run made
    shards: list[Shard] = field(default_factory=list)
    characters: int | None = None  # unknown for a stream
    skipped: Skipped = field(default_factory=Skipped)
    files: Sequence[ReadFile] = ()  # those that were read whole, and gave text
    documents: int = 0  # in those files
    spooled_bytes: int = 0
    capped: bool = False
    is_private: bool = False  # whether any of it is local, or from a private or gated repo
    sizes: Counter[str] = field(default_factory=Counter)  # the characters of the largest files
    # The first passage of each kind of file.
    examples: dict[tuple[str, Format, type], Passage] = field(default_factory=dict)

    @property
    def fingerprints(self) -> list[tuple[str, str]]:
        return [(file.name, file.digest) for file in self.files]

    @property
    def label(self) -> str:
        """A name for messages, which shows no folders."""
        names = [printable(Path(name).name) if is_local(name) else name.partition("@")[0] for name in self.names]
        return self.title or ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    @property
    def size_in_all(self) -> int | None:
        """In bytes, with the prompts, which `characters` leaves out. None for a stream."""
        return self.spooled_bytes if self.characters else None

    def with_parts(self, parts: list[Part]) -> "Source":
        """With other text in place of what was read, such as the questions on it."""
        characters = sum(len(passage.text) for part in parts for passage in part())
        return replace(self, shards=[lambda: parts], characters=characters, spooled_bytes=2 * characters)

    def without(self, is_left_out: Callable[[Passage], bool]) -> "Source":
        def sifted(shard: Shard) -> list[Part]:
            parts = shard()
            return [partial(lambda at: itertools.filterfalse(is_left_out, parts[at]()), at) for at in range(len(parts))]

        return replace(self, shards=[partial(sifted, shard) for shard in self.shards])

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
        raise UserError(sentences(missing if error.not_found else None, error)) from error


def without_repeats(shard: Shard, name: str, reading: Reading, skipped: Skipped) -> list[Part]:
    # A stream cannot remember all that it has seen and still resume from a small state, so each part stands alone.
    return [partial(lambda part: Deduplicator(reading, skipped).sift(name, part()), part) for part in shard()]


class SourceReader:
    """Fills a source, one name after another."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.source, self.spool = reading, Source(), Spool()
        self.skipped, self.source.files, self.characters = self.source.skipped, self.spool.files, 0
        self.deduplicator, self.finder = Deduplicator(reading, self.skipped), Finder(reading.settings, self.skipped)
        self.progress = FileProgress()

    def add(self, name: str, found: Path | HubDataset | DataFile) -> None:
        source = self.source
        if isinstance(found, Path):
            name, source.is_private = str(found), True
            for file in self.finder.files_in(found):
                self.add_file(file, name)
        elif isinstance(found, DataFile):
            self.add_file(found)
        else:
            name = found.name
            source.is_private |= found.snapshot.private
            self.add_dataset(found)
        source.names.append(name)

    def add_dataset(self, dataset: HubDataset) -> None:
        if dataset.size <= self.reading.settings.stream_above_mb * 1e6:
            for download in dataset.downloaded():
                for file in self.finder.files_of(download):
                    self.add_file(file)
            return
        if self.reading.settings.image_column and self.deduplicator.room == float("inf") and not self.reading.earlier:
            raise UserError(
                "{name} is large enough to be streamed, and images are checked before step 1. Give --max-documents, "
                "or raise --stream-above-mb.",
                name=dataset.snapshot.repo_id,
            )
        name, shards = dataset.snapshot.repo_id, dataset.shards(self.reading, self.skipped)
        if self.deduplicator.room < float("inf"):
            if read := self.add_passages(dataset.name, Source(shards=shards).in_order()):
                self.spool.note(read)
        else:
            self.source.shards += [partial(without_repeats, it, name, self.reading, self.skipped) for it in shards]

    def add_file(self, file: DataFile, root: str | None = None) -> None:
        """`root` is the local file or folder that the user named."""
        self.progress.advance(self.finder.count)
        counts = dict(self.skipped)

        def undo() -> None:
            self.deduplicator.rewind()
            self.skipped.rewind(counts, file.name)

        with set_aside_if_need_be(file, self.skipped, undo):
            parts = len(self.spool.parts)
            if read := self.add_passages(file.name, read_file(file, self.reading, self.skipped)):
                places = [(file.place, file.member), *file.companions] if file.place else []
                has_secrets = self.skipped[SECRETS] > counts.get(SECRETS, 0)
                self.spool.note(read._replace(root=root, places=places, has_secrets=has_secrets))
                first = next(self.spool.parts[parts]())
                self.source.examples.setdefault((file.suffix, format_of(file), type(first.prompt)), first)

    def add_passages(self, name: str, passages: Iterator[Passage]) -> ReadFile | None:
        read = self.spool.add(name, self.deduplicator.sift(name, passages))
        self.deduplicator.keep()
        if read:
            self.characters += read.characters
            self.source.documents += read.documents
            self.source.spooled_bytes += read.size
        return read


def open_source(names: Iterable[str], reading: Reading) -> Source:
    reader = SourceReader(reading)
    source, spool = reader.source, reader.spool
    with closing(reader.progress), closing(WORKER):
        for name, found in [(name, locate(name)) for name in names]:
            reader.add(name, found)
    cache.drop_stale()
    if reader.finder.count:
        reader.finder.selection.warn_of_idle_globs(source.label)
    source.characters = None if source.shards else reader.characters
    for file in heapq.nlargest(LARGEST_FILES, source.files, key=lambda file: file.characters):
        source.sizes[file.name] += file.characters
    source.capped = reader.deduplicator.room == 0
    if spool.parts:
        source.shards.insert(0, lambda: spool.parts)
    if not source.shards and reading.is_quiz:
        raise UserError("{label} has no row with both a question and an answer. Fill those in.", label=source.label)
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


def questions_of(quiz: Source) -> list[Question]:
    """All of a quiz, or an error: a score on a part of it would mislead."""
    questions = list(map(question_in, quiz.in_order() if quiz.characters else [Passage("")]))
    if None in questions:
        raise UserError("{label} is no quiz. Give a table with the columns question and answer.", label=quiz.label)
    return list(filter(None, questions))
