"""The model as it is at step 0: the base, with what the run adds to it, on its device."""

import torch

from openllm.data.corpus import Corpus
from openllm.messages import UserError
from openllm.models.interface import LanguageModel
from openllm.models.load import new_model
from openllm.models.methods.choice import add_embedding_noise, apply_method
from openllm.models.methods.new_tokens import adopt_tokenizer
from openllm.models.native.gpt_model import NativeGpt
from openllm.objectives.interface import objective_of
from openllm.settings import Batching, ModelSettings, Settings
from openllm.system import cluster
from openllm.system.device import choose_dtype
from openllm.system.storage import Files
from openllm.tokenizers import vocabulary
from openllm.tokenizers.pieces import PieceTokenizer

LEARNED_TOKENIZER = "tokenizer.model"
COMPILE_FROM_OPERATIONS = 1e17  # about five minutes of an H100; on a shorter run, compiling costs more than it saves
COMPILE_FROM_MINUTES = 5


def learn_tokenizer(base: LanguageModel | None, corpus: Corpus, settings: ModelSettings) -> dict[str, bytes]:
    """Its file, if the run has a tokenizer of its own."""
    if base and not settings.add_tokens:
        return {}
    texts = corpus.sample_text(vocabulary.SAMPLE_CHARACTERS)
    if base is None:
        return {LEARNED_TOKENIZER: vocabulary.new_tokenizer(texts, settings.vocab_size).model}
    if not isinstance(base.tokenizer, PieceTokenizer):
        raise UserError(
            "--add-tokens extends the SentencePiece tokenizer of an OpenLLM base only. Drop it for this base."
        )
    return {LEARNED_TOKENIZER: vocabulary.extended_tokenizer(base.tokenizer, texts, settings.add_tokens).model}


def assemble(base: LanguageModel | None, settings: Settings, kept: Files) -> LanguageModel:
    model = base or new_model(settings, PieceTokenizer(kept[LEARNED_TOKENIZER]))
    if settings.add_tokens and isinstance(base, NativeGpt):
        adopt_tokenizer(base, PieceTokenizer(kept[LEARNED_TOKENIZER]))
    apply_method(model, settings)
    objective_of(settings.stage).add_heads(model)
    return model


def set_up_for_training(model: LanguageModel, settings: ModelSettings, device: torch.device, seq_len: int) -> None:
    model.precision = choose_dtype(settings.precision, device)
    if settings.gradient_checkpointing:
        model.recompute_activations()
    if settings.neftune_alpha:
        add_embedding_noise(model, settings.neftune_alpha, seq_len)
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
