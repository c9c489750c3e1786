"""Runs' models scored on the same text, and which of their differences are real."""

import math
from dataclasses import replace
from typing import Any, cast

from openllm.data.corpus import Corpus
from openllm.data.judging import hold_out
from openllm.data.passages import Passage
from openllm.data.testset import TestSet
from openllm.messages import Message, tell, warn
from openllm.models import own_text
from openllm.models.interface import LanguageModel
from openllm.models.passes import Passes
from openllm.results.changes import compare
from openllm.results.evaluate import loss_on
from openllm.results.scores import Score
from openllm.runs import checkpoint, lifecycle
from openllm.runs.folder import Run
from openllm.settings import Batching, Settings
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.training.evaluator import OWN_TEXT_FILE, sampled_set
from openllm.training.use import load_for_use


def compare_runs(runs: list[Run], given: dict[str, Any]) -> list[dict[str, Any]]:
    """Each entry has its difference from the best, with half of its 95% interval as the margin."""
    for run in runs:
        lifecycle.check(run, "use", {"status": "Ready"})
    settings, scores = runs[0].settings(), []
    sets: dict[str, TestSet] = {}
    if "data" not in given:
        warn_of_other_data(runs)
    for run in runs:
        tell("Scoring {name}.", name=run.name)
        model = load_for_use(Settings(base=str(run.model), device=given.get("device", "auto")))
        sets = sets or common_text(runs[0], model, given)
        passes = Passes(DEFAULT_SEQ_LEN, 2)
        scores.append({name: loss_on(model, for_model(it, model, settings), passes) for name, it in sets.items()})
        del model
    entries: list[dict[str, Any]] = [{"run": str(run.path), "loss": None, "retain_loss": None} for run in runs]
    for name, prefix in (("loss", ""), ("retain_loss", "retain_")):
        own = [found[name] for found in scores if name in found]
        has_one_tokenizer = len({tuple(score.counts) for score in own}) == 1
        best = min(own, key=lambda score: (score if has_one_tokenizer else score.per_byte()).mean, default=None)
        for entry, score in zip(entries, own, strict=False):
            change = compare(cast(Score, best), score)
            entry |= {name: score.mean, f"{prefix}above_best": change.difference, f"{prefix}margin": change.margin}
            entry |= {f"{prefix}unit": change.unit, f"{prefix}is_really_worse": change.direction == "worse"}
    for run, entry in zip(runs, entries, strict=True):
        tell(in_words(run.name, entry))
    return entries


def in_words(name: str, entry: dict[str, Any]) -> Message:
    if entry["above_best"] == 0:
        return Message("{name} is the best, at a loss of {loss:.3f}.", name=name, loss=entry["loss"])
    if entry["is_really_worse"]:
        return Message("{name} is really worse than the best, at a loss of {loss:.3f}.", name=name, loss=entry["loss"])
    return Message("{name} cannot be told from the best, at a loss of {loss:.3f}.", name=name, loss=entry["loss"])


def warn_of_other_data(runs: list[Run]) -> None:
    def text_of(run: Run) -> tuple[Any, ...]:
        settings, prints = run.settings(), run.record().fingerprints
        digests = [[digest for _, digest in prints.get(role, [])] for role in ("data", "eval_data")]
        return digests, settings.eval_fraction, settings.seq_len

    if others := [run.name for run in runs if text_of(run) != text_of(runs[0])]:
        warn(
            "{others} held out other text than {first}, and may have trained on what is scored. Give fresh --data.",
            others=others,
            first=runs[0].name,
        )


def common_text(run: Run, model: LanguageModel, given: dict[str, Any]) -> dict[str, TestSet]:
    """Forgetting is scored on the run's earlier text, or else on what its base wrote."""
    settings = run.settings()
    if "data" in given:
        settings = settings.but(
            stage="auto", **{"eval_data" if name == "data" else name: it for name, it in given.items()}
        )
        settings = settings.but(data=settings.eval_data, data_weights=(), max_documents=None, replay_fraction=None)
    corpus = Corpus.open(settings, Batching(settings.seq_len or DEFAULT_SEQ_LEN, run.record().sequences_per_step))
    held_out = hold_out(corpus, model.encoder(settings), model.encoder(settings), settings.eval_every)
    kept = checkpoint.kept_files(checkpoint.folders(run)[-1]) if checkpoint.folders(run) else {}
    samples = own_text.from_file(kept.get(OWN_TEXT_FILE, b"{}")).get("retain_loss")
    earlier = held_out.earlier or (sampled_set(samples, model) if samples else None)
    return {"loss": held_out.new} | ({"retain_loss": earlier} if earlier else {})


def for_model(test_set: TestSet, model: LanguageModel, settings: Settings) -> TestSet:
    writer = test_set.encoder.tokenizer
    if not test_set.is_sampled:
        return test_set.encoded_by(model.encoder(settings))
    passages = [Passage(writer.decode(tokens.scored) or " ") for tokens in test_set.tokens]
    if writer.size == model.tokenizer.size:
        return replace(test_set, passages=passages)
    return TestSet.take(passages, model.encoder(), False, math.inf)
