"""Keeping junk and secrets out of the text, unless the user has asked for the file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from openllm.data.passages import Passage, in_groups
from openllm.data.reading import credentials, junk, trimming
from openllm.data.reading.files import DataFile
from openllm.data.reading.selection import is_named_exactly, is_spelled_out
from openllm.data.reading.skipped import SECRETS, SetAsideError, Skipped
from openllm.messages import Message
from openllm.settings import DataSettings

JUDGED_CHARACTERS, SEARCHED_CHARACTERS = 10**6, 2**16


@dataclass(frozen=True)
class Screen:
    file: DataFile
    settings: DataSettings
    skipped: Skipped

    @property
    def own_name(self) -> str:
        return self.file.name.rpartition("/")[2]

    def check_name(self) -> None:
        self._object(junk.by_name(self.file.plain_name))

    def text(self, chunks: Iterator[str]) -> Iterator[str]:
        if self.settings.keep_junk:
            yield from chunks
            return
        if self.file.is_found:
            note = partial(self.skipped.note, name=self.file.name)
            chunks = trimming.without_embedded_files(chunks, note)
            if self.file.plain_name.startswith("changelog"):
                chunks = trimming.without_diff_statistics(chunks, note)
        start, size = [], 0
        for chunk in chunks:
            start.append(chunk)
            if (size := size + len(chunk)) >= JUDGED_CHARACTERS:
                break
        text = "".join(start)
        reason = junk.by_content(text, self.file.plain_name)
        if reason and not credentials.holds_secret(text):  # a key is encoded too, but is better named as a key
            self._object(reason)
        yield from itertools.chain(start, chunks)

    def rows(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        """A table's only column is taken for its text, but in a folder that is often a list of figures."""
        start = next(in_groups(passages, SEARCHED_CHARACTERS), [])
        if self.file.is_found:
            self._object(junk.by_windows("\n".join(it.text for it in start if it.prompt is None), junk.WRITTEN_SHARE))
        yield from itertools.chain(start, passages)

    def passages(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        """None is given out before it has been searched."""
        overlap = ""
        for group in in_groups(passages, SEARCHED_CHARACTERS):
            text = overlap + "".join(map(all_text_of, group))
            if credentials.holds_secret(text):
                is_asked_for = self.settings.keep_junk or is_named_exactly(self.own_name, self.settings.include)
                if self.file.is_found and not is_asked_for:
                    raise SetAsideError(SECRETS)
                self.skipped.doubt(SECRETS, self.file.name)
                yield from itertools.chain(group, passages)
                return
            overlap = text[-credentials.LONGEST :]
            yield from group

    def _object(self, reason: Message | None) -> None:
        if not reason or self.settings.keep_junk or is_spelled_out(self.own_name, self.settings.include):
            return
        if self.file.is_found:
            raise SetAsideError(reason)
        self.skipped.doubt(reason, self.file.name)


def all_text_of(passage: Passage) -> str:
    text = passage.text + "\n" if passage.ends else passage.text
    if passage.prompt is None and passage.details is None:
        return text
    return f"{passage.prompt} {passage.details} {text}".replace("\\n", "\n")
