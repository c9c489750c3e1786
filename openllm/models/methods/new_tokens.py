"""Giving a base the embeddings of tokens that were added to its vocabulary."""

import sentencepiece
import torch

from openllm.messages import UserError
from openllm.models.native.gpt_model import NativeGpt
from openllm.tokenizers.pieces import SPACE, ModelProto, PieceTokenizer


def adopt_tokenizer(model: NativeGpt, extended: PieceTokenizer) -> None:
    """Each new piece's embedding starts as the mean of the tokens that used to spell it."""
    assert isinstance(model.tokenizer, PieceTokenizer)
    proto = ModelProto.FromString(model.tokenizer.model)
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    speller = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    weight = model.embedding().weight.detach()
    if len(weight) != model.tokenizer.size:
        raise UserError("--add-tokens needs a base whose tokenizer and embedding are the same size. Drop the flag.")
    pieces = extended.processor.id_to_piece(list(range(len(weight), extended.size)))
    rows = [weight[speller.encode(piece.replace(SPACE, " "))].mean(0, keepdim=True) for piece in pieces]
    model.append_embeddings(torch.cat([weight[:0], *rows]))
    model.tokenizer = extended
    model.origin.added_tokens, model.origin.takes_adapters = len(rows), False
