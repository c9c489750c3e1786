"""The texts that the benchmarks train on."""

import json
import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics


def paragraphs(text: str) -> list[str]:
    return [paragraph.strip() for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def python_manual() -> list[str]:
    return paragraphs("\n\n".join(topics.values()))


def split(texts: list[str]) -> tuple[list[str], list[str]]:
    """Distinct texts, as a training part and a held-out part of one in sixteen."""
    distinct = list(dict.fromkeys(texts))
    held_out = {text for text in distinct if zlib.crc32(text.encode()) % 16 == 0}
    return [text for text in distinct if text not in held_out], sorted(held_out)


def write_rows(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
