"""Continue the pretraining of a language model. The names in `__all__` are the public Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from openllm.models.native.gpt import GPTConfig, GPTModel, create_model

__version__ = "1.1.0"
__all__ = ["GPTConfig", "GPTModel", "create_model"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the page and the light commands start without torch.
    if name in __all__:
        return getattr(importlib.import_module("openllm.models.native.gpt"), name)
    raise AttributeError(f"module 'openllm' has no attribute {name!r}")
