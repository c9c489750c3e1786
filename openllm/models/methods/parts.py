"""Finding a model's parts by the names that users give."""

import numpy as np
from torch import nn

from openllm.data.windows import Window
from openllm.messages import UserError
from openllm.models.interface import LanguageModel
from openllm.settings.asked import named


def last(name: str) -> str:
    return name.rpartition(".")[2]


def is_named(name: str, *endings: str) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def named_modules(model: LanguageModel, wanted: tuple[str, ...], setting: str) -> list[nn.Module]:
    modules = {name: it for name, it in model.network.named_modules() if name and list(it.parameters())}
    found = []
    for target in wanted:
        if not (matches := [module for name, module in modules.items() if is_named(name, target)]):
            raise UserError(
                "The base has no module {target!r}. Choose {flag} from {names}.",
                target=target,
                flag=named(setting),
                names=", ".join(sorted({last(name) for name in modules if not last(name).isdigit()})),
            )
        found += matches
    return found


def probe_window(model: LanguageModel) -> Window:
    """A few tokens, to see what the model does."""
    ids = np.arange(5, 13)
    return Window(ids, ids, None if model.decoder_start is None else ids)
