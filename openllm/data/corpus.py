"""All the text of a run: what it trains on, what it replays, and the two sets that judge it."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from openllm.data.advice import tokenizer_warnings
from openllm.data.holdout import HoldOut, automatic_share, held_out, key_of, paragraphs_of, scattered
from openllm.data.passages import Passage
from openllm.data.reading.columns import Reading
from openllm.data.sources import Source, is_local, open_source
from openllm.data.stream import Batches, Stream
from openllm.data.testset import TestSet
from openllm.data.windows import Encoder, Tokenizer
from openllm.messages import Message, UserError, caveat, wording
from openllm.settings.asked import DATA_SETTINGS, Settings
from openllm.system.storage import read_json

GIVEN_SET_TOKENS = 100_000
JUDGED_CHARACTERS = 200_000
QUOTE_CHARACTERS = 24
SEARCHABLE_CHARACTERS = 50 * 10**6


def with_row_formats(settings: Settings) -> Settings:
    """The settings with the format file's content in place of its path, so that they stand alone."""
    if not settings.format_file:
        return settings
    return settings.but(row_formats=read_json(Path(settings.format_file)), format_file=None)


@dataclass(frozen=True)
class Corpus:
    sources: dict[str, list[Source]]  # by data setting; only weighted data has more than one

    @classmethod
    def open(cls, settings: Settings) -> "Corpus":
        given = settings.but(max_documents=None, dedupe=False)
        readings = {
            "data": Reading(settings),
            "eval_data": Reading(given),
            "replay_data": Reading(settings, earlier=True),
            "retain_data": Reading(given, earlier=True),
        }
        sources = {}
        for role in DATA_SETTINGS:
            names = getattr(settings, role)
            groups = [[name] for name in names] if role == "data" and settings.data_weights else [names]
            sources[role] = [open_source(group, readings[role]) for group in groups if group]
        return cls(sources)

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

    def check_unchanged(self, earlier: dict[str, list[tuple[str, str]]]) -> None:
        for role, files in self.fingerprints().items():
            for was, now in itertools.zip_longest(earlier[role], files, fillvalue=("", "")):
                if was[1] != now[1]:
                    added = now[0] and now[0] not in dict(earlier[role]) and len(files) > len(earlier[role])
                    if added:
                        change = Message("{name} is new", name=now[0])
                    else:
                        change = Message("{name} differs or is gone", name=was[0] or now[0])
                    raise UserError(
                        "The data has changed since the run began: {change}. Put it back as it was, or start anew.",
                        change=change,
                    )

    def share_of(self, source: Source, settings: Settings) -> float:
        is_replay = any(source is replay for replay in self.sources["replay_data"])
        if self.sources["retain_data" if is_replay else "eval_data"]:
            return 0
        return settings.eval_fraction or automatic_share(source.characters)

    def test_sets(self, settings: Settings, encoder: Encoder, budget: int) -> dict[str, TestSet]:
        """The held-out text under "new" and, if there is any, the earlier text under "earlier"."""
        sets = {}
        for name, given, cut_from in (("new", "eval_data", "data"), ("earlier", "retain_data", "replay_data")):
            if self.sources[given]:
                [source] = self.sources[given]
                sets[name] = TestSet.take(source.in_order(), encoder, True, settings.eval_tokens or GIVEN_SET_TOKENS)
                if not sets[name].complete:
                    count = sets[name].token_count
                    caveat(
                        "Only the first {count:,} tokens of {label} are scored; see --eval-tokens.",
                        count=count,
                        label=source.label,
                    )
            elif sources := self.sources[cut_from]:
                passages: list[Passage] = []
                weights = settings.data_weights if len(sources) > 1 else (1,)
                for source, weight in zip(sources, weights, strict=True):
                    most = (settings.eval_tokens or budget) * weight / sum(weights)
                    passages += TestSet.take(
                        held_out(source, self.share_of(source, settings)), encoder, False, most
                    ).passages
                sets[name] = TestSet.take(passages, encoder, False, float("inf"))
        return sets

    def batches(self, settings: Settings, encoder: Encoder, sets: dict[str, TestSet], sequences: int) -> Batches:
        keys = frozenset(
            key_of(unit)
            for it in sets.values()
            for passage in it.passages
            for unit in (passage, *paragraphs_of(passage))
        )
        replay = settings.replay_fraction or 0
        weights = settings.data_weights or (1,)
        shares = [(1 - replay) * weight / sum(weights) for weight in weights] + [replay] * bool(replay)
        streams = [
            Stream(source, HoldOut(self.share_of(source, settings), keys), replace(encoder), settings.seed)
            for source in self.trained_on[: len(shares)]
        ]
        return Batches(streams, shares, sequences)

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

    def report(self, settings: Settings, tokenizer: Tokenizer) -> None:
        """Warn of whatever text the model will not see as it is."""
        for warning in tokenizer_warnings(self.sample_text(JUDGED_CHARACTERS), tokenizer):
            caveat(warning)
        for source in itertools.chain(*self.sources.values()):
            if +source.skipped:
                so_far = " so far" if source.characters is None else ""
                caveat(
                    "Skipped{so_far} in {label}: {counts}.",
                    so_far=so_far,
                    label=source.label,
                    counts=wording.counts(+source.skipped),
                )
            if source.capped:
                caveat(
                    "Only the first {max_documents:,} documents of {label} are used, as asked.",
                    max_documents=settings.max_documents,
                    label=source.label,
                )
            if settings.dedupe and source.characters is None:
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
