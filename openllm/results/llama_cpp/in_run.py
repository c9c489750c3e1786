"""`--also-gguf`: refusing before step 1, and the file in a run's model folder. Only it needs the `gguf` package."""

import math
import tempfile
from pathlib import Path

from openllm.hub.model_files import locate
from openllm.messages import UserError, warn
from openllm.models.interface import LanguageModel
from openllm.results.export import stays_adapter
from openllm.results.llama_cpp.families import architecture_of
from openllm.results.llama_cpp.refusal import UnsupportedError
from openllm.results.result import GgufState
from openllm.results.stored.merging import check_mergeable
from openllm.results.stored.model import open_model
from openllm.results.usage import GGUF_FILE, MODELFILE
from openllm.settings import Settings
from openllm.tokenizers.pieces import PieceTokenizer


def rehearse_gguf(base: LanguageModel | None, settings: Settings) -> None:
    """A new model has no base, and can always be written."""
    if not settings.also_gguf:
        return
    from openllm.results.llama_cpp.files import differences_of

    if base is None:
        return
    with tempfile.TemporaryDirectory() as draft:
        base.save(Path(draft), steps=0, with_weights=False)
        try:
            if base.origin.is_stored_quantized:
                open_model(locate(base.origin.name))  # which refuses it, by its own name
            if settings.adapter and stays_adapter(base, settings):
                check_mergeable(locate(settings.adapter[-1]))
            differences = differences_of(open_model(locate(draft)))
        except UserError as error:
            raise UserError("Drop --also-gguf to train this base. {error}", error=error) from None
    for difference in differences:
        warn(difference)


def gguf_bytes(model: LanguageModel) -> int:
    # A 4-bit weight holds two numbers in each byte, and keeps its true shape apart.
    shapes = [(getattr(weight, "quant_state", None) or weight).shape for weight in model.parameters()]
    untied = model.embedding().weight.numel() if isinstance(model.tokenizer, PieceTokenizer) else 0
    return 2 * (sum(map(math.prod, shapes)) + untied)


def add_gguf(folder: Path, settings: Settings) -> GgufState:
    """Write the file into a finished model's folder, if it was asked for. Returns what the card may promise."""
    try:
        model = open_model(locate(str(folder)))
        architecture_of(model.config)
        if not settings.also_gguf:
            return "exportable"
        from openllm.results.llama_cpp.files import write_whole

        text, _ = write_whole(model, folder / GGUF_FILE, "f16")  # the rehearsal told of the differences
        (folder / MODELFILE).write_bytes(text)
        return "included"
    except UserError as error:  # such as an adapter's base that has moved since step 1; the model must not be lost too
        if settings.also_gguf:
            warn("The model has no GGUF file. {error}", error=error)
        return "unsupported" if isinstance(error, UnsupportedError) else "exportable"
