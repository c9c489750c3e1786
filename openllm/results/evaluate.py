"""Scoring a model on text."""

import itertools
import json
import math
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openllm.data.conversations import scored_text
from openllm.data.corpus import no_pairs
from openllm.data.encoder import Encoder
from openllm.data.passages import Passage
from openllm.data.reading.columns import Reading
from openllm.data.sources import open_source
from openllm.data.testset import TestSet, in_portions
from openllm.data.windows import IGNORED, Rows
from openllm.messages import UserError, wording
from openllm.models.generate import Sampling, continuation
from openllm.models.interface import LanguageModel
from openllm.models.kernels.loss import CrossEntropy, TokenLoss
from openllm.models.passes import Passes
from openllm.results.scores import Score, Scores, perplexity
from openllm.settings import Settings
from openllm.settings.resolved import DEFAULT_SEQ_LEN


class Misses(TokenLoss):
    """Each token's cross-entropy, and beside it 1 if another token ranks first."""

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets

    def of(self, logits: Tensor, tokens: slice) -> Tensor:
        losses = CrossEntropy(self.targets).of(logits, tokens)
        return torch.stack([losses, logits.argmax(1) != self.targets[tokens]], 1)


def losses_and_misses(model: LanguageModel, rows: Rows) -> Tensor:
    return model.output().token_losses(model.states(rows), Misses(model.targets(rows)))


def by_passage(test_set: TestSet, values: np.ndarray) -> Score:
    counts = test_set.counts
    return Score(
        sums=np.bincount(np.repeat(np.arange(len(counts)), counts), values, len(counts)).tolist(),
        counts=counts,
        bytes=[len(scored_text(passage).encode()) for passage in test_set.passages],
        unknown_bytes=test_set.unknown_bytes,
    )


def loss_on(model: LanguageModel, test_set: TestSet, passes: Passes) -> Score:
    return by_passage(test_set, -np.concatenate(passes.measure(model, test_set.windows, model.log_probs)))


def held_out_losses(model: LanguageModel, test_set: TestSet, passes: Passes) -> Scores:
    """With `long_loss`, on the tokens beyond the old context, if the run lengthens that and there are any."""
    windows = test_set.windows
    losses = -np.concatenate(passes.measure(model, windows, model.log_probs))
    scores = {"eval_loss": by_passage(test_set, losses)}
    positions = np.concatenate([np.flatnonzero(window.targets != IGNORED) for window in windows])
    if model.old_context and (is_beyond := positions >= model.old_context).any():
        sums, counts = (np.array(by_passage(test_set, it).sums) for it in (losses * is_beyond, is_beyond))
        scores["long_loss"] = Score(sums=sums[counts > 0].tolist(), counts=counts[counts > 0].tolist())
    return scores


def evaluate(model: LanguageModel, settings: Settings, predictions: Path | None, max_new_tokens: int) -> dict[str, Any]:
    """The figures that the `evaluate` command prints, over all of `settings.data`."""
    source = open_source(settings.data, Reading(settings))
    has_pairs = any(passage.prompt is not None for passage in itertools.islice(source.in_order(), 1000))
    if (predictions or settings.has_pairs) and not has_pairs:
        raise no_pairs()
    if (
        predictions
        and predictions.exists()
        and any(predictions.resolve().is_relative_to(Path(it).resolve()) for it in source.names)
    ):
        raise UserError(
            "{predictions} is part of the data, and would be replaced. Choose another file.", predictions=predictions
        )
    encoder, passes = model.encoder(settings), Passes(DEFAULT_SEQ_LEN, settings.batch_size)
    totals: Counter[str] = Counter()
    sums: dict[str, float] = {"nats": 0, "lossless_bits": 0}
    complete = True
    for portion in in_portions(source.in_order(), encoder):
        if settings.eval_tokens and totals["tokens"] + portion.token_count > settings.eval_tokens:
            portion, complete = portion.encoded_by(encoder, max(1, settings.eval_tokens - totals["tokens"])), False
        measured = passes.measure(model, portion.windows, partial(losses_and_misses, model))
        losses, misses = np.concatenate(measured).T
        found = by_passage(portion, losses)
        sums["nats"] += sum(found.sums)
        sums["lossless_bits"] += sum(found.per_byte().sums)
        totals.update(tokens=len(losses), bytes=sum(found.bytes), first=int(len(misses) - misses.sum()))
        totals.update(documents=sum(passage.before is None for passage in portion.passages))
        if not complete:
            break
    if not totals["tokens"]:
        raise UserError(
            "There is no text in {label}. Skipped: {counts}.",
            label=source.label,
            counts=wording.counts(+source.skipped) or "nothing",
        )
    if not math.isfinite(loss := sums["nats"] / totals["tokens"]):
        raise UserError(
            "The loss of {base} is not a number, so its weights are broken. Choose another model.", base=settings.base
        )
    figures = {
        "loss": loss,
        "perplexity": perplexity(loss),
        "bits_per_byte": sums["nats"] / math.log(2) / totals["bytes"],
        "lossless_bits_per_byte": sums["lossless_bits"] / totals["bytes"],
        "documents": totals["documents"],
        "tokens": totals["tokens"],
        "complete": complete,
        "skipped": dict(+source.skipped),
    }
    if has_pairs:
        figures["token_accuracy"] = totals["first"] / totals["tokens"]
    if predictions:
        pairs = (passage for passage in source.in_order() if passage.prompt is not None)
        figures |= predict(
            model, list(itertools.islice(pairs, totals["documents"])), predictions, Sampling(max_new_tokens), encoder
        )
    return figures


class Words:
    """ROUGE's own tokenizer drops every letter outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        letters = (char if unicodedata.category(char)[0] in "LMN" else " " for char in text.lower())
        # Chinese and Japanese put no spaces between words, so there each character counts as one.
        return "".join(f" {char} " if unicodedata.east_asian_width(char) == "W" else char for char in letters).split()


def predict(
    model: LanguageModel, pairs: list[Passage], path: Path, sampling: Sampling, encoder: Encoder
) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer, exact, rouge = RougeScorer(["rougeL"], tokenizer=Words()), 0, 0.0
    with path.open("w", encoding="utf-8") as file:
        for pair in pairs:
            given = encoder.prompt_ids(pair.prompt or "", (pair.details or {}).get("options"))
            with model.showing(pair.images):
                prediction = "".join(continuation(model, given, sampling)).strip()
            exact += prediction == pair.text.strip()
            rouge += scorer.score(pair.text, prediction)["rougeL"].fmeasure
            row = {"prompt": pair.prompt, "response": pair.text, "prediction": prediction}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return {"exact_match": exact / len(pairs), "rouge_l": rouge / len(pairs)}
