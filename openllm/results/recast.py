"""A model as a plain `transformers` folder, with its weights in another type."""

import json
import math
from pathlib import Path

import torch
from huggingface_hub import metadata_save

from openllm.hub.model_files import LINEAGE, LINEAGE_FILE, MODEL_FILES, PROCESSOR_FILES, TOKENIZER_FILES
from openllm.models import companions
from openllm.models.native import layouts
from openllm.results.stored.model import EMBEDDINGS, StoredModel
from openllm.results.stored.weights import Weights, bytes_of, rounded
from openllm.system.storage import atomic_folder, check_is_empty, write_files, write_json

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# As safetensors names them. Whole numbers, such as masks, keep their type.
TYPE_NAMES = {dtype: name.upper() for name, dtype in DTYPES.items()} | {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_folder(model: StoredModel, output: Path, dtype: str) -> None:
    check_is_empty(output)
    with atomic_folder(output) as draft:
        write_companions(draft, model)
        weights = model.weights()
        write_safetensors(draft / "model.safetensors", weights, DTYPES[dtype])
        changes: dict[str, object] = {"dtype": str(DTYPES[dtype]).removeprefix("torch.")}
        for name in weights.keys() & EMBEDDINGS:
            if model.files != model.base:  # an adapter's embedding may have more rows than its base's
                changes["vocab_size"] = weights[name].shape[0]
        companions.amend_config(draft, changes)


def write_companions(folder: Path, model: StoredModel) -> None:
    if model.is_openllm_layout:
        tokenizer, context = model.pieces(), model.config["n_positions"]
        assert tokenizer
        write_json(folder / "config.json", model.config | layouts.special_ids(tokenizer))
        write_json(folder / "generation_config.json", layouts.generation_config(tokenizer, context))
        tokenizer.save(folder, context)
    else:
        write_files(folder, model.base.contents(*MODEL_FILES, *(["*.py"] if "auto_map" in model.config else [])))
        write_files(folder, model.files.contents(PROCESSOR_FILES))  # an adapter's may differ from its base's
        has_code = "auto_map" in model.tokenizer_files.json("tokenizer_config.json")
        write_files(folder, model.tokenizer_files.contents(*TOKENIZER_FILES, *(["*.py"] if has_code else [])))
    write_files(folder, model.base.licence_files() | model.files.licence_files())
    if lineage := model.lineage():
        LINEAGE.write(folder / LINEAGE_FILE, lineage)
    # The card is not copied, since it tells how to load other files than these.
    if licence := model.licence():
        metadata_save(folder / "README.md", licence)


def write_safetensors(path: Path, weights: Weights, dtype: torch.dtype) -> None:
    """The library writes only tensors that are all in memory. The format is a JSON header, then each one's bytes."""
    types = {name: dtype if weight.dtype.is_floating_point else weight.dtype for name, weight in weights.items()}
    names = sorted(weights, key=lambda name: -types[name].itemsize)  # which keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + math.prod(weights[name].shape) * types[name].itemsize
        header[name] = {"dtype": TYPE_NAMES[types[name]], "shape": weights[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for block in weights[name].blocks():
                file.write(bytes_of(rounded(block, types[name], name)))
