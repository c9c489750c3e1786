"""Whether a tokenizer suits some text, and how long a run that text can bear."""

import re

from openllm.data.tokens import Tokenizer
from openllm.messages import Message, caveat
from openllm.settings import Settings
from openllm.settings.resolved import DEFAULT_SEQ_LEN

MUCH_UNKNOWN = 0.02
GOOD_PASSES, MANY_PASSES = 3, 5
LAYOUT = re.compile(r"\n[ \t]+\S|\n[#*>|-]|\t|(?:\n[^\n]{1,60}){4}\n")  # indents, Markdown, or a run of short lines
CHARACTERS_PER_TOKEN = 4
FEWEST_STEPS, MOST_STEPS = 100, 10_000


def tokenizer_warnings(texts: list[str], tokenizer: Tokenizer, parses_markers: bool = False) -> list[Message]:
    warnings = []
    written = next((marker for marker in tokenizer.markers if any(marker in text for text in texts)), None)
    if written and not parses_markers:
        warnings.append(
            Message(
                "The text holds {marker}, which is spelled in pieces like any other text. If it is meant as the "
                "special token, use --special-tokens parse.",
                marker=written,
            )
        )
    size = sum(len(text.encode()) for text in texts)
    if (lost := sum(map(tokenizer.unknown_bytes, texts)) / max(size, 1)) > MUCH_UNKNOWN:
        warnings.append(
            Message(
                "{lost:.0%} of the text becomes <unk>, which the model can neither read nor write. "
                "Use --add-tokens, or a base that covers this script.",
                lost=lost,
            )
        )
    keeps_lines = "\n" in tokenizer.decode(tokenizer.encode(["a\nb"])[0])
    if not keeps_lines and sum(len(text) for text in texts if LAYOUT.search(text)) > size / 10:
        warnings.append(
            Message(
                "This tokenizer turns line breaks and tabs into spaces, so the layout of code, Markdown or verse is "
                "lost. HuggingFaceTB/SmolLM2-135M, distilbert/distilgpt2 and scratch keep it."
            )
        )
    return warnings


def warn_of_passes(passes: float) -> None:
    if passes > MANY_PASSES:
        cure = Message("Use fewer steps, or more text.")
        caveat(
            "The run passes over the data {passes:,} times or more, so the model may learn it by heart. {cure}",
            passes=int(passes),
            cure=cure,
        )


def suggest(tokens: float, settings: Settings) -> dict[str, int]:
    """A run of a few passes over that many tokens. Small data gets smaller steps before it gets fewer."""
    sequences = GOOD_PASSES * tokens / (settings.seq_len or DEFAULT_SEQ_LEN) / (1 - (settings.replay_fraction or 0))
    per_step = max(1, min(16 if settings.preset == "plain" else settings.batch_size, int(sequences / FEWEST_STEPS)))
    batch_size = min(4, per_step)
    accumulation = per_step // batch_size
    steps = max(10, min(MOST_STEPS, int(round(sequences / (batch_size * accumulation), -1))))
    return {"steps": steps, "batch_size": batch_size, "accumulation": accumulation}
