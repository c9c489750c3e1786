"""All the text of a run: what it trains on, what it replays, and what it is judged on."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from openllm.data.advice import tokenizer_warnings
from openllm.data.encoder import Encoder
from openllm.data.holdout import HoldOut, automatic_share, scattered
from openllm.data.reading.columns import Reading
from openllm.data.report import file_warnings, skipped_notice
from openllm.data.responses import kind_of_passages
from openllm.data.sources import Source, is_local, open_source
from openllm.data.stream import Batches, Stream
from openllm.data.tokens import Tokenizer
from openllm.messages import UserError, caveat, warn
from openllm.settings import Batching, DataSettings
from openllm.settings.flags import DATA_SETTINGS
from openllm.system.storage import read_json

JUDGED_CHARACTERS = 200_000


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

    def kind(self) -> str:
        """The stage that the data implies."""
        looks = (
            itertools.islice(source.in_order(), None if source.characters else 1000) for source in self.sources["data"]
        )
        return kind_of_passages(itertools.chain(*looks))

    @cached_property
    def most_images(self) -> int:
        """In one passage of the data."""
        passages = (passage for source in self.sources["data"] if source.characters for passage in source.in_order())
        return max((len(passage.images) for passage in passages), default=0) if self.settings.image_column else 0

    def batches(self, encoder: Encoder, keys: frozenset[int]) -> Batches:
        """`keys` are those of the text that is held out."""
        replay = self.batching.replay_fraction
        weights = self.settings.data_weights or (1,)
        shares = [(1 - replay) * weight / sum(weights) for weight in weights]
        if replay:
            shares.append(replay)
        streams = [
            Stream(source, HoldOut(self.share_of(source), keys), encoder, self.settings.seed)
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
        for warning in tokenizer_warnings(
            self.sample_text(JUDGED_CHARACTERS), tokenizer, self.settings.special_tokens == "parse"
        ):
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


def no_pairs() -> UserError:
    return UserError(
        "This needs pairs or conversations, and the data is running text. Give a table, with a messages column or "
        "with --prompt-column and --response-column."
    )
