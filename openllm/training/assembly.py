"""The model as it is at step 0: the base, with what the run adds to it, on its device."""

import torch

from openllm.data.corpus import Corpus
from openllm.messages import UserError
from openllm.models.interface import LanguageModel
from openllm.models.load import new_model
from openllm.models.methods.choice import add_embedding_noise, apply_method, fold_in_adapters
from openllm.models.methods.new_tokens import adopt_tokenizer
from openllm.objectives.interface import objective_of
from openllm.settings import Batching, ModelSettings, Settings
from openllm.system import cluster
from openllm.system.device import choose_dtype
from openllm.system.storage import Files
from openllm.tokenizers import extension, vocabulary
from openllm.tokenizers.auto import AutoTokenizer
from openllm.tokenizers.pieces import PieceTokenizer

LEARNED_TOKENIZER, EXTENDED_DEFINITION = "tokenizer.model", "tokenizer.json"
SHIFTED_GROUPS = 4  # in a sequence
COMPILE_FROM_OPERATIONS = 1e17  # about five minutes of an H100; on a shorter run, compiling costs more than it saves
COMPILE_FROM_MINUTES = 5


def learn_tokenizer(base: LanguageModel | None, corpus: Corpus, settings: ModelSettings) -> dict[str, bytes]:
    """Its file, if the run has a tokenizer of its own."""
    if base and not settings.add_tokens:
        return {}
    texts = corpus.sample_text(vocabulary.SAMPLE_CHARACTERS)
    if base is None:
        return {LEARNED_TOKENIZER: vocabulary.new_tokenizer(texts, settings.vocab_size).model}
    if isinstance(base.tokenizer, AutoTokenizer):
        return {EXTENDED_DEFINITION: extension.extended_definition(base.tokenizer, texts, settings.add_tokens)}
    assert isinstance(base.tokenizer, PieceTokenizer)
    return {LEARNED_TOKENIZER: vocabulary.extended_tokenizer(base.tokenizer, texts, settings.add_tokens).model}


def assemble(base: LanguageModel | None, settings: Settings, kept: Files) -> LanguageModel:
    model = base or new_model(settings, PieceTokenizer(kept[LEARNED_TOKENIZER]))
    fold_in_adapters(model, settings)
    if settings.add_tokens and isinstance(model.tokenizer, AutoTokenizer):
        adopt_tokenizer(model, *extension.with_definition(model.tokenizer, kept[EXTENDED_DEFINITION]))
    elif settings.add_tokens and isinstance(model.tokenizer, PieceTokenizer):
        extended = PieceTokenizer(kept[LEARNED_TOKENIZER])
        adopt_tokenizer(model, extended, vocabulary.spellings(model.tokenizer, extended))
    apply_method(model, settings)
    if settings.precision == "pure-bf16":
        hold_in_bf16(model, settings.upcast_norms)
    objective_of(settings.stage).add_heads(model)
    return model


def hold_in_bf16(model: LanguageModel, keeps_norms: bool) -> None:
    """Buffers stay as they are, since rotary frequencies would not survive it."""
    for module in model.modules():
        dtype = torch.float32 if keeps_norms and "Norm" in type(module).__name__ else torch.bfloat16
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)
    model.is_held_in_bf16 = True


def set_up_for_training(model: LanguageModel, settings: ModelSettings, device: torch.device, seq_len: int) -> None:
    model.precision = choose_dtype(settings.precision, device)
    if settings.gradient_checkpointing:
        model.recompute_activations()
    if settings.shift_attention:
        model.shift_attention(seq_len // SHIFTED_GROUPS)
    if settings.neftune_alpha:
        add_embedding_noise(model, settings.neftune_alpha, seq_len)
    if settings.parallel == "fsdp" and (model.reads_windows_apart or model.image_numbers):
        raise UserError("--parallel fsdp takes neither images nor, on this base, dynamic RoPE scaling. Use ddp.")
    if settings.parallel == "fsdp" and not model.packs:
        raise UserError("--parallel fsdp needs a base whose documents can be packed, and this one pads. Use ddp.")


def compile_if_it_pays(model: LanguageModel, settings: Settings, batching: Batching) -> None:
    operations = 6 * sum(weight.numel() for weight in model.parameters()) * settings.steps * batching.tokens
    if settings.minutes:
        pays = settings.minutes > COMPILE_FROM_MINUTES
    else:
        pays = operations > COMPILE_FROM_OPERATIONS * cluster.size()
    if settings.compile == "on" or (settings.compile == "auto" and model.device.type == "cuda" and pays):
        model.compile_layers()
