"""Whether an update gives the new facts and keeps the others, and how long it takes.

    python -m benchmarks.updating RUN [any flag of train]

RUN has studied examples/handbook. Five of the handbook's facts change, and its quiz is asked before and after.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.answering import outcomes, tally
from openllm import cli
from openllm.commands.models.quiz import questions_in

EXAMPLES = Path(__file__).parents[1] / "examples"
CHANGES = {  # the old words and the new, by the quiz's answer
    "24 knots": ("24 knots", "31 knots"),
    "Harrowgate": ("Harrowgate", "Stonemere"),
    "9 crowns": ("9 crowns", "13 crowns"),
    "Tuesday": ("Tuesday", "Monday"),
    "800": ("800 crowns", "950 crowns"),
}


def changed_handbook(folder):
    folder.mkdir()
    for path in (EXAMPLES / "handbook").iterdir():
        text = path.read_text()
        for old, new in CHANGES.values():
            text = text.replace(old, new)
        (folder / path.name).write_text(text)
    return folder


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("run", type=Path)
    options, flags = parser.parse_known_args()
    quiz = questions_in([str(EXAMPLES / "handbook-quiz.csv")])
    sets = {
        "changed": [it._replace(answers=CHANGES[it.answers[0]][1:]) for it in quiz if it.answers[0] in CHANGES],
        "others": [it for it in quiz if it.answers[0] not in CHANGES],
    }
    with tempfile.TemporaryDirectory() as name:
        base, data, run = options.run / "model", changed_handbook(Path(name, "handbook")), Path(name, "run")
        started = time.monotonic()
        if status := cli.run(["train", "--base", str(base), "--data", str(data), "--output", str(run), *flags]):
            raise SystemExit(status)
        results = {"minutes": round((time.monotonic() - started) / 60, 1)}
        for when, model in {"before": base, "after": run / "model"}.items():
            results[when] = {kind: tally(replies) for kind, replies in outcomes(str(model), sets).items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
