"""Build: the model as it is at step 0, on its device."""

from datetime import datetime

import torch

from openllm.data.advice import keeps_line_breaks, unknown_share
from openllm.export import model_folder
from openllm.export.gguf.in_run import rehearse_gguf
from openllm.messages import UserError, tell
from openllm.models.configs import is_sharding, weight_dtype
from openllm.models.device_checks import check_kernels, give_up_fp16, overflows_fp16
from openllm.models.interface import LanguageModel
from openllm.models.kernels.lookup import add_gradient_by_rows
from openllm.models.methods import editing
from openllm.models.methods.assembly import EXTENDED_DEFINITION, LEARNED_TOKENIZER, assemble
from openllm.models.suitability import check_chat_template
from openllm.pipeline import resources
from openllm.pipeline.ingest import Inputs
from openllm.settings import Settings
from openllm.system import cluster
from openllm.system.device import choose_dtype
from openllm.tokenizers import extension, vocabulary
from openllm.tokenizers.auto import AutoTokenizer
from openllm.tokenizers.pieces import PieceTokenizer
from openllm.training.objectives.interface import objective_of

JUDGED_CHARACTERS = 10**6
# Below these shares of the text, new tokens would be seen too seldom to be learned.
FEWEST_UNKNOWN, FEWEST_LINE_BREAKS = 0.002, 0.0005


def build(inputs: Inputs, artifacts: dict[str, bytes], date: datetime) -> LanguageModel:
    """The base with the run's tokens, layers or adapter. A tokenizer that it learns goes into `artifacts`."""
    settings, base = inputs.settings, inputs.base
    if not artifacts:
        artifacts |= cluster.from_main(lambda: learn_tokenizer(inputs))
    if base:
        adds_tokens = bool(artifacts.keys() & {LEARNED_TOKENIZER, EXTENDED_DEFINITION})
        cluster.from_main(lambda: model_folder.rehearse(base, settings, adds_tokens))
    model = assemble(base, settings, artifacts)
    objective_of(inputs.stage).add_heads(model)
    if edits(inputs, model):
        editing.train_by_editing(model)
    check_chat_template(model.tokenizer, settings)
    if isinstance(model.tokenizer, AutoTokenizer):
        model.tokenizer.date = date
    cluster.from_main(lambda: rehearse_gguf(model if base else None, settings))
    if inputs.corpus.most_images:
        model.expect_images(inputs.corpus.most_images)
    is_open = inputs.is_studying and settings.precision == "auto"  # its recipe was tuned in bf16
    model.precision = choose_dtype("fastest" if is_open else settings.precision, inputs.device)
    if settings.gradient_checkpointing:
        model.recompute_activations()
    distribute(model, settings, inputs)
    if any(cluster.from_all(overflows_fp16(model))):  # a sharded base, for one, has not been tried yet
        give_up_fp16(settings)
        model.overflows_fp16 = True
    check_kernels(model)
    return model


def edits(inputs: Inputs, model: LanguageModel) -> bool:
    """Unless the user has said what is to train, or how. It needs the anchor's text, and the base as it is."""
    settings = inputs.settings
    is_open = (settings.method, settings.optimizer, settings.parallel) == ("full", "auto", "ddp")
    changes_base = model.origin.added_tokens or settings.add_layers or settings.rope_scaling != "none"
    can_anchor = settings.anchor != 0 and model.decoder_start is None and model.output().fuses
    return inputs.is_studying and is_open and can_anchor and not changes_base and bool(editing.editable(model))


def distribute(model: LanguageModel, settings: Settings, inputs: Inputs) -> None:
    if settings.parallel == "fsdp" and (model.reads_windows_apart or model.image_numbers):
        raise UserError("--parallel fsdp takes neither images nor, on this base, dynamic RoPE scaling. Use ddp.")
    if settings.parallel == "fsdp" and not model.packs:
        raise UserError("--parallel fsdp needs a base whose documents can be packed, and this one pads. Use ddp.")
    if is_sharding(settings):
        shard(model, settings, inputs.device, is_on_gpu=inputs.device.type != "cpu")
    elif cluster.size() > 1:
        model.place(inputs.device).replicate(skips_weights=settings.optimizer == "badam")
    elif model.place(inputs.device).device.type == "cpu":
        add_gradient_by_rows(model.embedding())


def shard(model: LanguageModel, settings: Settings, device: torch.device, is_on_gpu: bool) -> None:
    """GPUs wait for what travels between them, so there the weights go in bf16, and the gradients once in a step."""
    model.is_held_in_bf16 = is_on_gpu and model.precision == torch.bfloat16
    cluster.shard(model, model.layers(), device, weight_dtype(settings, device), model.is_held_in_bf16)
    model.reduces_once = is_on_gpu and resources.has_room_for_whole_gradients(model)


def learn_tokenizer(inputs: Inputs) -> dict[str, bytes]:
    """Its file, if the run has a tokenizer of its own."""
    base, asked = inputs.base, inputs.settings.add_tokens
    if base and not (needs_tokens(inputs, base) if asked == "auto" else asked):
        return {}
    texts = inputs.corpus.sample_text(vocabulary.SAMPLE_CHARACTERS)
    if base is None:
        return {LEARNED_TOKENIZER: vocabulary.new_tokenizer(texts, inputs.settings.vocab_size).model}
    tokenizer = base.tokenizer
    if isinstance(tokenizer, AutoTokenizer):
        count = (
            len(extension.missing_characters(tokenizer.inner.backend_tokenizer, texts)) if asked == "auto" else asked
        )
        learned = {EXTENDED_DEFINITION: extension.extended_definition(tokenizer, texts, count)}
    else:
        assert isinstance(tokenizer, PieceTokenizer)
        count = len(vocabulary.lost_characters(tokenizer, texts)) if asked == "auto" else asked
        learned = {LEARNED_TOKENIZER: vocabulary.extended_tokenizer(tokenizer, texts, count).model}
    if asked == "auto":
        tell(
            "The tokenizer would lose line breaks or characters of this text, so it gets {count:,} new "
            "{count:token|tokens}.",
            count=count,
        )
    return learned if count else {}


def needs_tokens(inputs: Inputs, base: LanguageModel) -> bool:
    """Where they cannot be added, the run warns of what is lost."""
    tokenizer, settings = base.tokenizer, inputs.settings
    is_fixed = settings.quantize != "none" or base.origin.is_stored_quantized or bool(settings.adapter)
    if (
        is_fixed
        or inputs.is_openllms_own_job
        or (isinstance(tokenizer, AutoTokenizer) and not extension.can_extend(tokenizer))
    ):
        return False
    texts = inputs.corpus.sample_text(JUDGED_CHARACTERS)
    line_breaks = sum(text.strip().count("\n") for text in texts) / max(1, sum(map(len, texts)))
    loses_lines = isinstance(tokenizer, PieceTokenizer) and not keeps_line_breaks(tokenizer)
    return (loses_lines and line_breaks > FEWEST_LINE_BREAKS) or unknown_share(texts, tokenizer) > FEWEST_UNKNOWN
