"""What a model may ask of a tokenizer, beyond what the data does."""

from pathlib import Path
from typing import Protocol

from openllm.data import windows


class Tokenizer(windows.Tokenizer, Protocol):
    size: int
    has_chat_template: bool

    def save(self, folder: Path, context: int) -> None:
        """Write it as others load it. Call this after the model's config.json is written."""
