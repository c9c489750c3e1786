"""Text to score a model on, kept in order so that each passage's loss can be told apart."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from openllm.data.passages import Passage
from openllm.data.windows import Encoder, Tokens, Window


@dataclass(frozen=True)
class TestSet:
    __test__ = False

    passages: list[Passage]
    tokens: list[Tokens]
    windows: list[Window]
    unknown_bytes: list[int]
    # Whether pieces of a document follow each other, and so share windows as the whole document would.
    contiguous: bool
    complete: bool = True

    @classmethod
    def take(cls, passages: Iterable[Passage], encoder: Encoder, contiguous: bool, most_tokens: float) -> "TestSet":
        """The first passages, up to the one that reaches `most_tokens`."""
        kept: list[Passage] = []
        tokens: list[Tokens] = []
        count, complete = 0, True
        for passage in passages:
            if count >= most_tokens:
                complete = False
                break
            kept.append(passage)
            tokens += encoder.tokens([passage])
            count += len(tokens[-1].scored)
        documents: list[Tokens] = []
        for passage, piece in zip(kept, tokens, strict=True):
            if contiguous and documents and passage.before is not None:
                documents[-1].scored.extend(piece.scored)
            else:
                documents.append(Tokens(piece.given, list(piece.scored)))
        windows = [window for document in documents for window in encoder.windows(document)]
        unknown = [encoder.tokenizer.unknown_bytes(passage.text) for passage in kept]
        return cls(kept, tokens, windows, unknown, contiguous, complete)

    def encoded_by(self, encoder: Encoder, most_tokens: float = float("inf")) -> "TestSet":
        return self.take(self.passages, encoder, self.contiguous, most_tokens)

    def first(self, most_tokens: int) -> "TestSet":
        """A smaller set for quick comparisons, in which each window counts as a passage."""
        sizes = itertools.accumulate((window.scored for window in self.windows), initial=0)
        windows = [window for window, before in zip(self.windows, sizes, strict=False) if before < most_tokens]
        tokens = [Tokens([], [0] * window.scored) for window in windows]
        return TestSet([Passage("")] * len(windows), tokens, windows, [0] * len(windows), contiguous=False)

    @property
    def token_count(self) -> int:
        return sum(len(tokens.scored) for tokens in self.tokens)


def in_portions(passages: Iterator[Passage], encoder: Encoder, characters: int = 2**20) -> Iterator[TestSet]:
    """All of a source as test sets of bounded size, which end with a document unless that is itself larger."""

    def portion() -> Iterator[Passage]:
        size = 0
        for passage in passages:
            yield passage
            size += len(passage.text)
            if size > (1 if passage.ends else 4) * characters:
                return

    portions = (TestSet.take(portion(), encoder, True, float("inf")) for _ in itertools.count())
    return itertools.takewhile(lambda test_set: test_set.passages, portions)
