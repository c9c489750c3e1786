"""How many steps a run has, when it is given in epochs or in minutes."""

import bisect
import math

from openllm.data.corpus import Corpus
from openllm.data.stream import Batches
from openllm.messages import UserError, tell
from openllm.settings import Settings
from openllm.training.timing import Estimate

EXACT_EPOCH_BLOCKS = 20


def steps_per_pass(corpus: Corpus, batches: Batches, most_blocks: int) -> float | None:
    """Steps in which as much new text is drawn as there is; None if the size is not known."""
    counts = [stream.sequences_per_pass(most_blocks) for stream in batches.streams[: len(corpus.sources["data"])]]
    if None in counts:
        return None
    return sum(filter(None, counts)) / (1 - corpus.batching.replay_fraction) / corpus.batching.sequences


def passes_over_data(steps: int, corpus: Corpus, batches: Batches) -> float | None:
    per_pass = steps_per_pass(corpus, batches, most_blocks=1)
    return steps / per_pass if per_pass else None


def with_epochs_as_steps(settings: Settings, corpus: Corpus, batches: Batches) -> Settings:
    if not settings.epochs:
        return settings
    if (per_pass := steps_per_pass(corpus, batches, EXACT_EPOCH_BLOCKS)) is None:
        raise UserError("--epochs needs the data's size, and a stream has none. Use --steps, or --max-documents.")
    return with_steps(settings, math.ceil(settings.epochs * per_pass))


def with_minutes_as_steps(estimate: Estimate) -> Settings:
    settings = estimate.settings
    if not settings.minutes:
        return settings
    candidates = range(1, int(60 * settings.minutes / estimate.timing.step) + 2)
    return with_steps(
        settings, max(1, bisect.bisect_right(candidates, 60 * settings.minutes, key=estimate.seconds_for))
    )


def with_steps(settings: Settings, steps: int) -> Settings:
    tell("That comes to {steps:,} {steps:step|steps}.", steps=steps)
    return settings.deriving(steps=steps, epochs=None, minutes=None)
