"""The GGUF file itself: what it says of the model, then the tensors, a block at a time."""

import math
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType
from torch import Tensor

from openllm.messages import UserError, tell
from openllm.results.llama_cpp import byte_rows
from openllm.results.llama_cpp.families import ROPE_FACTORS, Architecture, arranged
from openllm.results.llama_cpp.prompting import Prompting
from openllm.results.stored.model import StoredModel
from openllm.results.stored.weights import Weight, bytes_of, rounded

F32, F16, BF16, Q8_0 = (GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "Q8_0"))
TORCH_TYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
FILE_TYPES = {
    F32: LlamaFileType.ALL_F32,
    F16: LlamaFileType.MOSTLY_F16,
    BF16: LlamaFileType.MOSTLY_BF16,
    Q8_0: LlamaFileType.MOSTLY_Q8_0,
}
Q8_BLOCK = gguf.GGML_QUANT_SIZES[Q8_0][0]


def write_gguf(path: Path, model: StoredModel, architecture: Architecture, prompting: Prompting, dtype: str) -> None:
    weights, vocabulary = arranged(architecture, model.weights()), prompting.vocabulary
    rows, wanted = weights[architecture.embedding].shape[0], GGMLQuantizationType[dtype.upper()]
    if len(vocabulary.tokens) > rows:
        raise UserError(
            "The tokenizer has more tokens than {name} has embeddings. Use the model's own tokenizer.",
            name=model.files.name,
        )
    vocabulary.pad_to(rows)
    if vocabulary.missing_bytes():
        byte_rows.add_bytes(weights, prompting)
    types = {name: type_of(name, weight, wanted) for name, weight in weights.items()}
    if wanted == Q8_0 and (count := list(types.values()).count(F16)):
        tell(
            "{count} {count:matrix stays|matrices stay} in f16, since q8_0 needs rows that are a multiple of 32 long.",
            count=count,
        )

    writer = GGUFWriter(path, architecture.name)
    writer.add_name(model.lineage().get("family") or model.files.short_name)
    if isinstance(licence := model.licence().get("license"), str):
        writer.add_license(licence)
    writer.add_file_type(FILE_TYPES[wanted])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    describe_model(writer, architecture)
    describe_tokenizer(writer, prompting)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.name.upper()], architecture.layers)
    for name, weight in weights.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, types[name]))
        own_name = name if name == ROPE_FACTORS else names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert own_name, name
        writer.add_tensor_info(own_name, weight.shape, np.dtype(np.float32), size, types[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library takes only whole tensors, and an embedding can be half of a small model.
    with path.open("ab") as file:
        for name, weight in weights.items():
            writer.write_padding(file, file.tell())
            for block in weight.blocks():
                file.write(encoded(block, types[name], name))
        writer.write_padding(file, file.tell())


def type_of(name: str, weight: Weight, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(weight.shape) == 1 or name == "transformer.wpe.weight":  # llama.cpp keeps these in f32
        return F32
    return F16 if wanted == Q8_0 and weight.shape[-1] % Q8_BLOCK else wanted


def encoded(block: Tensor, kind: GGMLQuantizationType, name: str) -> memoryview:
    if kind == Q8_0:
        return gguf.quantize(block.float().contiguous().numpy(), kind).data
    return bytes_of(rounded(block, TORCH_TYPES[kind], name))


def describe_model(writer: GGUFWriter, architecture: Architecture) -> None:
    writer.add_block_count(architecture.layers)
    writer.add_embedding_length(architecture.width)
    writer.add_context_length(architecture.context)
    kinds = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}
    for key, value in architecture.options.items():
        writer.add_key_value(f"{architecture.name}.{key}", value, kinds[type(value)])


def describe_tokenizer(writer: GGUFWriter, prompting: Prompting) -> None:
    vocabulary = prompting.vocabulary
    writer.add_tokenizer_model("gpt2" if vocabulary.merges else "llama")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    writer.add_token_merges(vocabulary.merges or [])
    writer.add_token_scores(vocabulary.scores or [])
    writer.add_add_space_prefix(vocabulary.adds_space)
    writer.add_bos_token_id(prompting.bos)
    writer.add_add_bos_token(prompting.adds_bos)
    writer.add_add_eos_token(False)
    if prompting.unknown is not None:
        writer.add_unk_token_id(prompting.unknown)
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, prompting.stops, strict=False):
        add(token)
    if prompting.chat_template:
        writer.add_chat_template(prompting.chat_template)
