"""A trained model, loaded to be scored or spoken with."""

from collections.abc import Iterator

from openllm.data import images
from openllm.data.batching.tokens import Turn
from openllm.inference.sampling import Sampling, continuation
from openllm.messages import UserError
from openllm.models.interface import LanguageModel
from openllm.models.load import load_base
from openllm.models.methods.assembly import assemble
from openllm.models.methods.choice import apply_method, fold_in_adapters, trained_weights
from openllm.models.suitability import check_chat_template, check_takes_images
from openllm.models.tensor_files import load_weights
from openllm.runs import checkpoint
from openllm.runs.folder import Run
from openllm.settings import Settings
from openllm.system.device import choose_device

USUAL_TEMPERATURE = 0.7


def load_for_use(settings: Settings) -> LanguageModel:
    device = choose_device(settings.device)
    model = load_base(settings, device, for_use=True)
    check_takes_images(model, settings)
    if settings.adapter:
        fold_in_adapters(model, settings)
        apply_method(model, settings)
    check_chat_template(model.tokenizer, settings)
    return model.place(device)


def load_latest(run: Run, device_name: str) -> LanguageModel:
    """As the run's latest checkpoint has it. The run may be in progress, so nothing in its folder is touched."""
    settings = run.settings().but(trust_remote_code=False, precision="fp32", upcast_norms=False)
    device = choose_device(device_name)
    base = None if settings.is_new else load_base(settings, device)
    if not (saved := checkpoint.folders(run)):
        raise UserError("This run has no checkpoint yet. Try again once it has saved one.")
    model = assemble(base, settings, checkpoint.artifacts_in(saved[-1]))
    load_weights(trained_weights(model), saved[-1] / checkpoint.WEIGHTS)
    return model.place(device)


def usual_temperature(model: LanguageModel) -> float:
    """A model that has studied is asked for facts, and chance would only make it pick wrong ones."""
    return 0.0 if any("studied" in link for link in model.origin.chain) else USUAL_TEMPERATURE


def response(
    model: LanguageModel, settings: Settings, prompt: str | list[Turn], sampling: Sampling, image: str | None = None
) -> Iterator[str]:
    with model.showing([images.keep_file(image)] if image else ()):
        if image:
            prompt = with_one_image(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}])
        yield from continuation(model, model.encoder(settings).prompt_ids(prompt), sampling)


def with_one_image(turns: list[Turn]) -> list[Turn]:
    """A mark that the model wrote stands for nothing."""
    turns = [
        it | {"content": it["content"].replace(images.MARK, "")} if it["role"] == "assistant" else it for it in turns
    ]
    turns = images.with_marks(turns, 1)
    if sum(turn["content"].count(images.MARK) for turn in turns) != 1:
        raise UserError("There is one image, so write {mark} once at most.", mark=images.MARK)
    return turns
