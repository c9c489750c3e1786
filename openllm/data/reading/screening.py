"""Keeping junk and secrets out of the text, unless the user has asked for the file."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from openllm.data.passages import Passage, in_groups
from openllm.data.reading import credentials, junk
from openllm.data.reading.files import DataFile
from openllm.data.reading.selection import is_named_exactly, is_spelled_out
from openllm.data.reading.skipped import EMBEDDED, SECRETS, SetAsideError, Skipped
from openllm.messages import Message
from openllm.settings import DataSettings

JUDGED_CHARACTERS, SEARCHED_CHARACTERS = 10**6, 2**16
EMBEDDED_START = re.compile(r";base64,(?=[A-Za-z0-9+/]{200})")
EMBEDDED_START_CHARACTERS = 208
BASE64 = re.compile(r"[A-Za-z0-9+/=]*")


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

    def text(self, chunks: Iterable[str]) -> Iterator[str]:
        if self.settings.keep_junk:
            yield from chunks
            return
        chunks = self._without_embedded_files(chunks) if self.file.is_found else iter(chunks)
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

    def _without_embedded_files(self, chunks: Iterable[str]) -> Iterator[str]:
        """Markdown and CSS carry pictures as data URLs, which may be most of a file whose text is worth having."""
        rest, is_inside = "", False
        for chunk in chunks:
            rest += chunk
            while True:
                if is_inside:
                    rest = BASE64.sub("", rest, count=1)
                    is_inside = not rest
                if not (found := EMBEDDED_START.search(rest)):
                    break
                self.skipped.note(EMBEDDED, self.file.name)
                yield rest[: found.end()]
                rest, is_inside = rest[found.end() :], True
            yield rest[:-EMBEDDED_START_CHARACTERS]
            rest = rest[-EMBEDDED_START_CHARACTERS:]
        yield rest


def all_text_of(passage: Passage) -> str:
    text = passage.text + "\n" if passage.ends else passage.text
    if passage.prompt is None and passage.details is None:
        return text
    return f"{passage.prompt} {passage.details} {text}".replace("\\n", "\n")
