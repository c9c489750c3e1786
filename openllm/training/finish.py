"""After the last step: the model folder, with its verdict and card."""

from typing import Any, Literal

from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.results import card, export
from openllm.results.result import Result, Sample
from openllm.results.verdict import judge
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Run
from openllm.system import machine
from openllm.system.storage import atomic_folder
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.training.evaluator import SAMPLE_PROMPTS, samples
from openllm.training.prepare import Prepared, assemble


def model_to_export(prepared: Prepared) -> tuple[LanguageModel, Any]:
    """The model in memory, unless it is sharded, or held in fewer bits and about to be merged."""
    settings, model = prepared.settings, prepared.learner.model
    if not prepared.learner.sharded and (export.stays_adapter(model, settings) or not export.needs_reloading(model)):
        return model, prepared.adapter
    whole = settings.but(quantize="none", precision="fp32")
    return assemble(None if settings.is_new else load_base(whole), whole, prepared.learned_tokenizer)


def export_best(run: Run, prepared: Prepared, saved: Checkpoint, warnings: list[str], is_final: bool) -> Result:
    settings, scorecard = prepared.settings, prepared.evaluator.scorecard
    assert scorecard.best
    prepared.learner.restart()  # drops the optimizer's state, so that the export never sets the peak
    machine.release_freed_memory()
    model, adapter = model_to_export(prepared)
    export.load_trained(model, saved.weights_of(scorecard.best.step))
    if adapter and not export.stays_adapter(model, settings):
        adapter.merge_and_unload()
        adapter = None
    layout: Literal["openllm", "transformers"] = (
        "openllm" if isinstance(model.tokenizer, PieceTokenizer) else "transformers"
    )
    before = dict(zip(SAMPLE_PROMPTS, scorecard.base_samples, strict=False))
    result = Result(
        step=scorecard.best.step,
        is_final=is_final,
        base_steps=model.origin.steps,
        family=model.origin.family,
        licence=model.origin.licence,
        layout="adapter" if adapter else layout,
        text_to_text=model.decoder_start is not None,
        added_tokens=model.origin.added_tokens,
        verdict=judge(scorecard, settings),
        samples=[
            Sample(
                prompt=prompt,
                before=before.get(prompt),
                after=text,
                may_be_private=prepared.corpus.may_quote_private_text(text),
            )
            for prompt, text in zip(SAMPLE_PROMPTS, samples(model), strict=True)
        ],
        warnings=warnings,
        runs_own_code=any(name.endswith(".py") for name in model.origin.model_files),
    )
    with atomic_folder(run.model) as draft:
        export.write_model(draft, model, adapter, result.base_steps + result.step)
        card.write_plot(draft, run.curves(), result.step)
        card.write_card(draft, result, settings)
    result.save(run)
    return result
