"""Runs' models scored on the same text, and which of their differences are real."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, cast

from openllm.data.corpus import Corpus
from openllm.data.judging import hold_out
from openllm.data.passages import Passage
from openllm.data.testset import TestSet
from openllm.messages import Message, UserError, tell, warn
from openllm.models import own_text
from openllm.models.interface import LanguageModel
from openllm.models.passes import Passes
from openllm.results.changes import Unit, compare
from openllm.results.evaluate import loss_on
from openllm.results.scores import Evaluation, Score, Scorecard, Scores
from openllm.runs import checkpoint, lifecycle
from openllm.runs.folder import Run
from openllm.settings import Batching, Settings
from openllm.settings.resolved import DEFAULT_SEQ_LEN
from openllm.training.evaluator import OWN_TEXT_FILE, sampled_set
from openllm.training.use import load_for_use

STAGE_MEASURES = {"dpo": "accuracy", "kto": "accuracy", "reward": "accuracy", "ppo": "reward"}


def compare_runs(runs: list[Run], given: dict[str, Any]) -> list[dict[str, Any]]:
    """Each entry has its difference from the best, with half of its 95% interval as the margin."""
    for run in runs:
        lifecycle.check(run, "use", {"status": "Ready"})
    settings = scoring_settings(runs[0], given)
    others = [] if "data" in given else [run.name for run in runs if text_of(run) != text_of(runs[0])]
    if others:
        warn(
            "{others} held out other text than {first}, and may have trained on what is scored. Give fresh --data.",
            others=others,
            first=runs[0].name,
        )
    is_own_test = not (others or given.keys() - {"device"}) and len(set(map(conditions_of, runs))) == 1
    measure = STAGE_MEASURES.get(settings.stage) if is_own_test and all(map(checkpoint.folders, runs)) else None
    entries: list[dict[str, Any]] = [{"run": str(run.path), "loss": None, "retain_loss": None} for run in runs]
    if not (measure and settings.stage == "reward"):  # whose models predict no text
        for name, scores in losses_of(runs, settings, given).items():
            rank(entries, name, scores, "loss")
    if measure:
        rank(
            entries,
            measure,
            [best_scores(run)[f"eval_{measure}"] for run in runs],
            "share" if measure == "accuracy" else "reward",
        )
    for run, entry in zip(runs, entries, strict=True):
        tell(in_words(run.name, entry, measure or "loss"))
    return entries


def losses_of(runs: list[Run], settings: Settings, given: dict[str, Any]) -> dict[str, list[Score]]:
    sets: dict[str, TestSet] = {}
    scores = defaultdict(list)
    for run in runs:
        tell("Scoring {name}.", name=run.name)
        model = load_for_use(Settings(base=str(run.model), device=given.get("device", "auto")))
        sets = sets or common_text(runs[0], model, settings, is_runs_own="data" not in given)
        for name, test_set in sets.items():
            scores[name].append(loss_on(model, for_model(test_set, model, settings), Passes(DEFAULT_SEQ_LEN, 2)))
        del model
    return scores


def best_scores(run: Run) -> Scores:
    """As the run measured them, since they need its base or its reward model."""
    state = checkpoint.CHECKPOINT.read(checkpoint.folders(run)[-1] / checkpoint.STATE)
    scorecard = Scorecard(**state["evaluator"]["scorecard"])
    return cast(Evaluation, scorecard.best or scorecard.base).scores


def rank(entries: list[dict[str, Any]], name: str, scores: list[Score], unit: Unit) -> None:
    has_one_tokenizer, prefix = len({tuple(it.counts) for it in scores}) == 1, "retain_" * (name == "retain_loss")
    choose = min if unit == "loss" else max
    best = choose(scores, key=lambda score: (score if has_one_tokenizer else score.per_byte()).mean)
    for entry, score in zip(entries, scores, strict=True):
        change = compare(best, score, unit)
        entry |= {name: score.mean, f"{prefix}above_best": abs(change.difference), f"{prefix}margin": change.margin}
        entry |= {f"{prefix}unit": change.unit, f"{prefix}is_really_worse": change.direction == "worse"}


def in_words(name: str, entry: dict[str, Any], measure: str) -> Message:
    figure = {
        "loss": Message("a loss of {value:.3f}", value=entry[measure]),
        "accuracy": Message("an accuracy of {value:.0%}", value=entry[measure]),
        "reward": Message("a reward of {value:.3f}", value=entry[measure]),
    }[measure]
    if entry["above_best"] == 0:
        return Message("{name} is the best, at {figure}.", name=name, figure=figure)
    if entry["is_really_worse"]:
        return Message("{name} is really worse than the best, at {figure}.", name=name, figure=figure)
    return Message("{name} cannot be told from the best, at {figure}.", name=name, figure=figure)


def text_of(run: Run) -> tuple[Any, ...]:
    settings, prints = run.settings(), run.record().fingerprints
    digests = [[digest for _, digest in prints.get(role, [])] for role in ("data", "eval_data")]
    return digests, settings.eval_fraction, settings.seq_len


def conditions_of(run: Run) -> tuple[Any, ...]:
    """Beside its text, what a stage's own measure depends on."""
    settings = run.settings()
    return settings.stage, settings.reward_model, settings.eval_tokens, settings.base, settings.tokenizer


def scoring_settings(run: Run, given: dict[str, Any]) -> Settings:
    settings = run.settings().but(**{name: it for name, it in given.items() if name != "data"})
    if "data" not in given:
        return settings
    fresh = {"data": given["data"], "eval_data": given["data"], "data_weights": ()}
    return settings.but(**fresh, stage="auto", max_documents=None, replay_fraction=None)


def common_text(run: Run, model: LanguageModel, settings: Settings, is_runs_own: bool) -> dict[str, TestSet]:
    """Forgetting is scored on the run's earlier text, or else on what its base wrote."""
    corpus = Corpus.open(settings, Batching(settings.seq_len or DEFAULT_SEQ_LEN, run.record().sequences_per_step))
    if is_runs_own and [digest for _, digest in corpus.fingerprints()["data"]] != text_of(run)[0][0]:
        raise UserError(
            "The data has changed since {name} was trained. Put it back, or give fresh text as --data; for a new "
            "sweep, give another --output.",
            name=run.name,
        )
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
