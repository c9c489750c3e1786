"""After the last step: the model folder, with its verdict and card."""

from pathlib import Path
from typing import Literal

import safetensors.torch
import torch

from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.models.methods.choice import trained_weights
from openllm.results import card, export
from openllm.results.result import Result, Sample, digests_of_model
from openllm.results.verdict import judge
from openllm.runs.checkpoint import Checkpoint
from openllm.runs.folder import Run
from openllm.system import machine
from openllm.system.storage import atomic_folder
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.training.assembly import assemble
from openllm.training.evaluator import SAMPLE_PROMPTS, samples
from openllm.training.prepare import Prepared


def model_to_export(prepared: Prepared) -> LanguageModel:
    """The model in memory, unless it is sharded, or held in fewer bits and about to be merged."""
    settings, model = prepared.settings, prepared.learner.model
    if not model.is_sharded and (export.stays_adapter(model, settings) or not export.needs_reloading(model)):
        return model
    whole = settings.but(quantize="none", precision="fp32")
    return assemble(None if settings.is_new else load_base(whole), whole, prepared.kept)


@torch.no_grad()
def load_trained(model: LanguageModel, path: Path) -> None:
    with safetensors.safe_open(path, "pt") as stored:
        for name, weight in trained_weights(model).items():
            weight.copy_(stored.get_tensor(name))


def export_best(run: Run, prepared: Prepared, saved: Checkpoint, warnings: list[str], is_final: bool) -> Result:
    settings, scorecard = prepared.settings, prepared.evaluator.scorecard
    assert scorecard.best
    prepared.learner.restart()  # drops the optimizer's state, so that the export never sets the peak
    machine.release_freed_memory()
    model = model_to_export(prepared)
    load_trained(model, saved.weights_of(scorecard.best.step))
    if model.adapter and not export.stays_adapter(model, settings):
        model.adapter.merge()
    layout: Literal["openllm", "transformers"] = (
        "openllm" if isinstance(model.tokenizer, PieceTokenizer) else "transformers"
    )
    before = dict(zip(SAMPLE_PROMPTS, scorecard.base_samples, strict=False))
    result = Result(
        step=scorecard.best.step,
        is_final=is_final,
        last_step=saved.step,
        total_steps=settings.steps,
        base_steps=model.origin.steps,
        family=model.origin.family,
        licence=model.origin.licence,
        layout="adapter" if model.adapter else layout,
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
        export.write_model(draft, model, result.base_steps + result.step)
        card.write_plot(draft, run.curves(), result.step)
        card.write_card(draft, result, settings)
        result.digests = digests_of_model(draft)
    result.save(run)
    return result
