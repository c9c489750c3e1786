"""Time to the first step and peak memory, at some size of data and at ten times that."""

import argparse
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


def write(path: Path, passages: list[str], size: int) -> None:
    header, render = SHAPES[path.name]
    with path.open("w") as file:
        size -= file.write(header)
        for number, text in enumerate(itertools.cycle(passages)):
            if (size := size - file.write(render(f"{number}. {text}"))) <= 0:
                return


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
    options = parser.parse_args()
    passages = corpora.paragraphs(options.text.read_text())
    for name, megabytes in itertools.product(SHAPES, (30, 300)):
        with tempfile.TemporaryDirectory() as folder:
            write(data := Path(folder, name), passages, megabytes * 10**6)
            seconds, memory = first_step(options.base, data, Path(folder, "run"))
        print(f"{name:13} {megabytes:4} MB: first step after {seconds:.1f} s, peak {memory / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
