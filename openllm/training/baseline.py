"""All that must be had from the base before its weights change. A resumed run asks the base again."""

import itertools
import math
from typing import NamedTuple

from openllm.data.stream import Position
from openllm.data.windows import Window, rows_of, windows_in
from openllm.models.load import load_base
from openllm.objectives.interface import Ahead
from openllm.results.probes import Answers, Probes
from openllm.results.recall import Recall
from openllm.system import machine
from openllm.training.assembly import assemble
from openllm.training.prepare import Prepared
from openllm.training.timing import recall_tokens


class Baseline(NamedTuple):
    probes: Probes | None
    answers: Answers | None

    def figures(self) -> dict[str, float]:
        return (
            {"base_recall": self.answers.scores["recall"].mean}
            if self.answers and "recall" in self.answers.scores
            else {}
        )


def meet_base(prepared: Prepared, is_resumed: bool) -> Baseline:
    settings, model, evaluator = prepared.settings, prepared.learner.model, prepared.evaluator
    base = model
    if settings.rope_scaling != "none" and not settings.is_as_first_release:
        # Scaled but not yet trained, the model is worse than its base, and no measure of what that knew.
        unscaled = settings.but(rope_scaling="none", parallel="ddp")
        base = assemble(load_base(unscaled, model.device), unscaled, prepared.kept).place(model.device)
        base.precision = model.precision
    if prepared.writer:
        prepared.writer.model = base
        evaluator.add_own_text(prepared.writer, prepared.kept, may_sample=not is_resumed)
    if (settings.add_tokens or base is not model) and not is_resumed:
        untouched = (
            load_base(settings.but(rope_scaling="none", parallel="ddp")).place(model.device)
            if settings.add_tokens
            else base
        )
        evaluator.score_untouched_base(untouched)
    prepared.learner.objective.look_ahead(
        Ahead(prepared.batches, prepared.corpus.batching, settings.steps, evaluator.held_out, prepared.kept)
    )
    if prepared.writer:
        prepared.writer.model = model
    if not evaluator.objective.keeps_language:
        return Baseline(None, None)
    recall = None
    if evaluator.objective.teaches_text and model.decoder_start is None:
        most_tokens = recall_tokens(settings.steps, prepared.corpus.batching)
        recall = Recall(first_windows(prepared), model.tokenizer, most_tokens)
    is_chat_model = prepared.writer is not None and prepared.writer.is_chat_model
    probes = Probes(evaluator.held_out, recall, is_chat_model, prepared.learner.passes)
    answers = probes.ask(base)
    del base
    machine.release_freed_memory()
    return Baseline(probes, answers)


def first_windows(prepared: Prepared) -> list[Window]:
    """Of the new text that the run is sure to train on, from each source in turn."""
    batches, drawn = prepared.batches, prepared.settings.steps * prepared.corpus.batching.sequences
    sources = list(zip(batches.streams, batches.weights, strict=True))[: len(prepared.corpus.sources["data"])]
    packs = (stream.block_at(Position()).packs[: math.ceil(drawn * share)] for stream, share in sources)
    return windows_in(rows_of(filter(None, itertools.chain(*itertools.zip_longest(*packs)))))
