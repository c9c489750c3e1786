"""All the text of a run: what it trains on, what it replays, and the two sets that judge it."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from openllm.data.advice import tokenizer_warnings
from openllm.data.holdout import HoldOut, automatic_share, held_out, key_of, paragraphs_of, scattered
from openllm.data.passages import Passage
from openllm.data.reading.columns import Reading
from openllm.data.report import file_warnings, skipped_notice
from openllm.data.sources import Source, is_local, open_source
from openllm.data.stream import Batches, Stream
from openllm.data.testset import TestSet
from openllm.data.windows import Encoder, Tokenizer
from openllm.messages import caveat, warn
from openllm.settings import Batching, DataSettings
from openllm.settings.flags import DATA_SETTINGS
from openllm.system.storage import read_json

GIVEN_SET_TOKENS = 100_000
JUDGED_CHARACTERS = 200_000
QUOTE_CHARACTERS = 24
SEARCHABLE_CHARACTERS = 50 * 10**6


AnyDataSettings = TypeVar("AnyDataSettings", bound=DataSettings)


def with_row_formats(settings: AnyDataSettings) -> AnyDataSettings:
    """The settings with the format file's content in place of its path, so that they stand alone."""
    if not settings.format_file:
        return settings
    return settings.but(row_formats=read_json(Path(settings.format_file)), format_file=None)


@dataclass(frozen=True)
class Corpus:
    settings: DataSettings
    batching: Batching
    sources: dict[str, list[Source]]  # by data setting; only weighted data has more than one

    @classmethod
    def open(cls, settings: DataSettings, batching: Batching) -> "Corpus":
        given = settings.but(max_documents=None, dedupe=False)
        readings = {
            "data": Reading(settings, batching.seq_len),
            "eval_data": Reading(given, batching.seq_len),
            "replay_data": Reading(settings, batching.seq_len, earlier=True),
            "retain_data": Reading(given, batching.seq_len, earlier=True),
        }
        sources = {}
        for role in DATA_SETTINGS:
            names = getattr(settings, role)
            groups = [[name] for name in names] if role == "data" and settings.data_weights else [names]
            sources[role] = [open_source(group, readings[role]) for group in groups if group]
        return cls(settings, batching, sources)

    @property
    def trained_on(self) -> list[Source]:
        return self.sources["data"] + self.sources["replay_data"]

    def pinned_names(self) -> dict[str, list[str]]:
        return {role: [name for source in group for name in source.names] for role, group in self.sources.items()}

    def local_paths(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.pinned_names().values() for name in names if is_local(name)))

    def fingerprints(self) -> dict[str, list[tuple[str, str]]]:
        return {
            role: [file for source in group for file in source.fingerprints] for role, group in self.sources.items()
        }

    def share_of(self, source: Source) -> float:
        is_replay = any(source is replay for replay in self.sources["replay_data"])
        if self.sources["retain_data" if is_replay else "eval_data"]:
            return 0
        return self.settings.eval_fraction or automatic_share(source.characters)

    def test_sets(self, encoder: Encoder, budget: int) -> dict[str, TestSet]:
        """The held-out text under "new" and, if there is any, the earlier text under "earlier"."""
        sets = {}
        for name, given, cut_from in (("new", "eval_data", "data"), ("earlier", "retain_data", "replay_data")):
            if self.sources[given]:
                [source] = self.sources[given]
                sets[name] = TestSet.take(
                    source.in_order(), encoder, True, self.settings.eval_tokens or GIVEN_SET_TOKENS
                )
                if not sets[name].complete:
                    count = sets[name].token_count
                    caveat(
                        "Only the first {count:,} tokens of {label} are scored; see --eval-tokens.",
                        count=count,
                        label=source.label,
                    )
            elif sources := self.sources[cut_from]:
                passages: list[Passage] = []
                weights = self.settings.data_weights if len(sources) > 1 else (1,)
                for source, weight in zip(sources, weights, strict=True):
                    most = (self.settings.eval_tokens or budget) * weight / sum(weights)
                    passages += TestSet.take(held_out(source, self.share_of(source)), encoder, False, most).passages
                sets[name] = TestSet.take(passages, encoder, False, float("inf"))
        return sets

    def batches(self, encoder: Encoder, sets: dict[str, TestSet]) -> Batches:
        keys = frozenset(
            key_of(unit)
            for it in sets.values()
            for passage in it.passages
            for unit in (passage, *paragraphs_of(passage))
        )
        replay = self.batching.replay_fraction
        weights = self.settings.data_weights or (1,)
        shares = [(1 - replay) * weight / sum(weights) for weight in weights]
        if replay:
            shares.append(replay)
        streams = [
            Stream(source, HoldOut(self.share_of(source), keys), replace(encoder), self.settings.seed)
            for source in self.trained_on[: len(shares)]
        ]
        return Batches(streams, shares, self.batching.sequences)

    def sample_text(self, characters: int) -> list[str]:
        """Text from all over the new data, to learn a vocabulary from or to judge one."""
        texts = []
        for source in self.sources["data"]:
            room = characters / len(self.sources["data"])
            for passage in scattered(source):
                texts += [passage.prompt, passage.text] if isinstance(passage.prompt, str) else [passage.text]
                if (room := room - len(passage.text)) <= 0:
                    break
        return texts

    def report(self, tokenizer: Tokenizer) -> None:
        """Warn of whatever text the model will not see as it is."""
        for warning in tokenizer_warnings(self.sample_text(JUDGED_CHARACTERS), tokenizer):
            caveat(warning)
        for source in itertools.chain(*self.sources.values()):
            if +source.skipped:
                caveat(skipped_notice(source))
            for warning in file_warnings(source, any(source is it for it in self.sources["data"])):
                warn(warning)
            if source.capped:
                caveat(
                    "Only the first {max_documents:,} documents of {label} are used, as asked.",
                    max_documents=self.settings.max_documents,
                    label=source.label,
                )
            if self.settings.dedupe and source.characters is None:
                caveat("{label} is streamed, so repeats are removed only within each part of it.", label=source.label)

    def may_quote_private_text(self, text: str) -> bool:
        """Whether a model's words might come from private data. Data too large to search counts as a yes."""
        words = " ".join(text.split())
        starts = range(0, max(1, len(words) - QUOTE_CHARACTERS + 1), 4)
        fragments = {words[start : start + QUOTE_CHARACTERS] for start in starts}
        for source in self.trained_on:
            if source.private and words:
                if source.characters is None or source.characters > SEARCHABLE_CHARACTERS:
                    return True
                everything = " ".join(" ".join(f"{it.prompt or ''} {it.text}".split()) for it in source.in_order())
                if any(fragment in everything for fragment in fragments):
                    return True
        return False
