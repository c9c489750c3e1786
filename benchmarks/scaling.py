"""Time to the first step and peak memory, at some size of data and at ten times that."""

import argparse
import gzip
import html
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import corpora

SHAPES = {
    "one-line.txt": ("", lambda text: " ".join(text.split()) + " "),
    "rows.jsonl": ("", lambda text: json.dumps({"text": text}) + "\n"),
    "rows.csv": ("text\n", lambda text: '"' + text.replace('"', '""') + '"\n'),
}
FILE_KINDS = [
    (".md", "\n\n".join),
    (".txt", "\n".join),
    (".txt.gz", "\n".join),
    (".py", lambda texts: "".join(f"def f{at}():\n    return {text!r}\n" for at, text in enumerate(texts))),
    (".html", lambda texts: "".join(f"<div><p>{html.escape(text)}</p></div>" for text in texts)),
    (".ipynb", lambda texts: json.dumps({"cells": [{"cell_type": "markdown", "source": text} for text in texts]})),
    (".jsonl", lambda texts: "".join(map(SHAPES["rows.jsonl"][1], texts))),
    (".csv", lambda texts: "text\n" + "".join(map(SHAPES["rows.csv"][1], texts))),
    (".js", lambda texts: "".join(f"var a{at}={{b:{at}}};" for at in range(300))),
    (".bin", "\0".join),
]


def write(path: Path, passages: list[str], size: int) -> None:
    header, render = SHAPES[path.name]
    with path.open("w") as file:
        size -= file.write(header)
        for number, text in enumerate(itertools.cycle(passages)):
            if (size := size - file.write(render(f"{number}. {text}"))) <= 0:
                return


def write_folder(root: Path, passages: list[str], count: int) -> None:
    """Files of some 5 kB each, fifty to a folder: a tenth of each kind."""
    texts = itertools.cycle(passages)
    for number in range(count):
        paragraphs, size = [], 0
        while size < 5000:
            paragraphs.append(f"{number}. {next(texts)}")
            size += len(paragraphs[-1])
        suffix, render = FILE_KINDS[number % len(FILE_KINDS)]
        path = root / str(number // 50) / f"{number}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        content = render(paragraphs).encode()
        path.write_bytes(gzip.compress(content, 1) if suffix.endswith(".gz") else content)


def first_step(base: str, data: Path, run: Path) -> tuple[float, int]:
    command = [
        sys.executable,
        "-m",
        "openllm",
        "train",
        "--base",
        base,
        "--data",
        data,
        "--steps",
        "5",
        "--output",
        run,
    ]
    started, metrics = time.perf_counter(), run / "metrics.jsonl"
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while process.poll() is None and not (metrics.exists() and '"tokens"' in metrics.read_text()):
        time.sleep(0.02)
    return time.perf_counter() - started, json.loads(process.communicate()[0])["peak_memory_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", required=True)
    parser.add_argument("--text", type=Path, required=True, help="passages between blank lines")
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, "folder"], default=[*SHAPES, "folder"])
    options = parser.parse_args()
    passages = corpora.paragraphs(options.text.read_text())
    for name, times in itertools.product(options.shapes, (1, 10)):
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, name)
            if name == "folder":
                write_folder(data, passages, 2000 * times)
            else:
                write(data, passages, 30 * times * 10**6)
            seconds, memory = first_step(options.base, data, Path(folder, "run"))
        size = f"{2000 * times:,} files" if name == "folder" else f"{30 * times} MB"
        print(f"{name:13} {size:>12}: first step after {seconds:.1f} s, peak {memory / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
