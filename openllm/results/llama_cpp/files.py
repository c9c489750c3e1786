"""Putting a GGUF file and its Modelfile in place, whole or not at all, and over nothing of the user's."""

import os
import uuid
from pathlib import Path

from openllm.messages import Message, UserError, warn
from openllm.results.llama_cpp.families import architecture_of
from openllm.results.llama_cpp.modelfile import modelfile
from openllm.results.llama_cpp.prompting import prompting_of
from openllm.results.llama_cpp.writer import write_gguf
from openllm.results.stored.model import StoredModel
from openllm.results.usage import MODELFILE

REPLACEABLE = b"# The next export to this folder replaces this file, unless you remove this line.\n"


def differences_of(model: StoredModel) -> list[Message]:
    """What llama.cpp will do otherwise than we do, if the model is not refused. It reads no weights."""
    return architecture_of(model.config).differences + prompting_of(model).vocabulary.differences


def write_whole(model: StoredModel, path: Path, dtype: str) -> tuple[bytes, list[Message]]:
    """Returns the Modelfile's text, and the differences."""
    architecture, prompting = architecture_of(model.config), prompting_of(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        write_gguf(draft, model, architecture, prompting, dtype)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    text = modelfile(path.name, prompting, architecture.context)
    return text.encode(), architecture.differences + prompting.vocabulary.differences


def is_free(path: Path, replaceable_start: bytes) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(len(replaceable_start)) in (b"", replaceable_start)


def export_gguf(model: StoredModel, path: Path, dtype: str) -> Path:
    """Returns where the Modelfile is."""
    if path.name == MODELFILE or not path.name.isprintable() or not is_free(path, b"GGUF"):
        raise UserError(
            "{path} cannot be the GGUF file: only an earlier one is replaced. Give --output a new file's name, such as "
            "model.gguf.",
            path=path,
        )
    places = [path.with_name(MODELFILE), path.with_name(f"{path.name}.{MODELFILE}")]
    if (place := next((place for place in places if is_free(place, REPLACEABLE)), None)) is None:
        raise UserError("{paths} are yours, and would be replaced. Choose another --output.", paths=places)
    text, differences = write_whole(model, path, dtype)
    place.write_bytes(REPLACEABLE + text)
    if place != places[0]:
        warn("{kept} is left as it is, and this file's Modelfile is {place}.", kept=places[0], place=place.name)
    for difference in differences:
        warn(difference)
    return place
