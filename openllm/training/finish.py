"""After the last step: the model folder, with its verdict and card."""

import os
from pathlib import Path
from typing import Any, Literal

from openllm.data.conversations import is_conversation
from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.models.methods.choice import trained_weights
from openllm.results import card, export
from openllm.results.changes import Change, compare
from openllm.results.llama_cpp.in_run import add_gguf
from openllm.results.result import Result, Sample, digests_of_model
from openllm.results.verdict import Evidence, judge
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Run
from openllm.settings import Settings
from openllm.system import cluster, machine
from openllm.system.storage import atomic_folder
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.training.assembly import assemble
from openllm.training.baseline import Baseline
from openllm.training.evaluator import Evaluator
from openllm.training.prepare import Prepared
from openllm.training.tensors import load_weights


def model_to_export(prepared: Prepared) -> LanguageModel:
    """The model in memory, unless it is sharded, or held in fewer bits and about to be merged."""
    settings, model = prepared.settings, prepared.learner.model
    is_merged = settings.method == "lora" and not export.stays_adapter(model, settings)
    if not model.is_sharded and not (is_merged and export.needs_reloading(model)):
        return model
    whole = settings.but(quantize="none", precision="fp32", upcast_norms=False)
    return assemble(None if settings.is_new else load_base(whole), whole, prepared.kept)


def export_best(
    run: Run, prepared: Prepared, baseline: Baseline, saved: Checkpoint, warnings: list[Any], is_final: bool
) -> Result:
    settings, scorecard = prepared.settings, prepared.evaluator.scorecard
    assert scorecard.best
    prepared.learner.restart()  # drops the optimizer's state, so that the export never sets the peak
    machine.release_freed_memory()
    with cluster.alone():  # the other processes have gone
        model = model_to_export(prepared)
        load_weights(trained_weights(model), saved.weights_of(scorecard.best.step))
    if model.adapter and not export.stays_adapter(model, settings):
        model.adapter.merge()
    layout: Literal["openllm", "transformers"] = (
        "openllm" if isinstance(model.tokenizer, PieceTokenizer) else "transformers"
    )
    probed, samples = ask_again(baseline, model)
    link = link_of(settings, scorecard.best.step)
    if settings.stage == "reward":
        link["reads_conversations"] = is_conversation(prepared.evaluator.held_out.passages[0])
    if "recited" in probed and probed["recited"].after > 0:
        link["recites"] = True
    model.origin.chain = [*model.origin.chain, link]
    recites = any(run.get("recites") for run in model.origin.chain)
    result = Result(
        step=scorecard.best.step,
        is_final=is_final,
        chain=model.origin.chain,
        takes_images=model.takes_images,
        is_reward_model=settings.stage == "reward",
        last_step=saved.step,
        total_steps=settings.steps,
        base_steps=model.origin.steps,
        family=model.origin.family,
        licence=model.origin.licence,
        layout="adapter" if model.adapter else layout,
        text_to_text=model.decoder_start is not None,
        added_tokens=model.origin.added_tokens,
        has_chat_template=model.tokenizer.has_chat_template,
        verdict=judge(evidence_of(prepared.evaluator, probed, recites), settings),
        samples=samples,
        measures={"model_eval_loss": scorecard.best.scores["eval_loss"].mean, **recall_figures(probed)},
        recites=recites,
        warnings=warnings,
        runs_own_code=any(name.endswith(".py") for name in model.origin.model_files),
    )
    with atomic_folder(run.model) as draft:
        export.write_model(draft, model, result.base_steps + result.step)
        result.gguf = "unsupported" if result.is_reward_model else add_gguf(draft, settings)
        card.write_plot(draft, run.curves(), result.step)
        card.write_card(draft, result, settings)
        result.digests = digests_of_model(draft)
    result.save(run)
    return result


def link_of(settings: Settings, step: int) -> dict[str, Any]:
    """A run, as those after it name it. Local names lose their folders."""
    base, *data = (Path(name).name if os.path.isabs(name) else name for name in (settings.base, *settings.data))
    return {"stage": settings.stage, "base": base, "data": data, "steps": step}


def ask_again(baseline: Baseline, model: LanguageModel) -> tuple[dict[str, Change], list[Sample]]:
    if not baseline.probes or not baseline.answers:
        return {}, []
    with cluster.alone():  # the other processes have gone
        before, after = baseline.answers, baseline.probes.ask(model)
    texts = zip(baseline.probes.prompts, before.samples, after.samples, strict=True)
    changes = {name: compare(score, after.scores[name], "share") for name, score in before.scores.items()}
    return changes, [Sample(prompt=prompt, before=was, after=now) for prompt, was, now in texts]


def recall_figures(probed: dict[str, Change]) -> dict[str, float]:
    return {"base_recall": probed["recall"].before, "recall": probed["recall"].after} if "recall" in probed else {}


def evidence_of(evaluator: Evaluator, probed: dict[str, Change], recites: bool) -> Evidence:
    scorecard, earlier = evaluator.scorecard, evaluator.earlier.get("retain_loss")
    assert scorecard.best
    return Evidence(
        evaluator.objective.gain(scorecard.before, scorecard.best.scores),
        scorecard,
        probed,
        recites=recites,
        is_text_to_text=evaluator.objective.model.decoder_start is not None,
        old_context=evaluator.objective.model.old_context,
        is_earlier_text_sampled=earlier is not None and earlier.is_sampled,
        is_held_out_text_trained_on=evaluator.held_out.is_in_training_text,
        is_held_out_text_limited=not evaluator.held_out.complete,
    )
