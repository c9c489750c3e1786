"""Whether a studied model answers people's questions, declines what it has not read, and keeps what it knew.

    python -m benchmarks.answering FOLDER QUIZ [--documents 4] [--paragraphs 4] [--beside FILE] [any flag of train]

With --paragraphs, the model is given only that many of each document's, and is asked about the others too. A question
belongs to the paragraph that holds its answer and most of its words. No question here is shown to the run.
--beside gives the run a file's written questions on those paragraphs too.
"""

import argparse
import itertools
import json
import math
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from openllm import cli
from openllm.commands.models.load import load_model
from openllm.commands.models.quiz import questions_in
from openllm.data.text.languages import ENGLISH, keywords
from openllm.evaluation.grading import holds
from openllm.evaluation.quiz import graded, replies_of
from openllm.inference import sampling
from openllm.settings import Settings

GENERAL = Path(__file__).with_name("general-questions.csv")  # model-written


def paragraph_of(question, paragraphs):
    asked = keywords(question.text, ENGLISH)
    return max(paragraphs, key=lambda it: (holds(it, question.answers[0]), len(asked & keywords(it, ENGLISH))))


def divided(folder, questions, documents, paragraphs, copy):
    """Copies the part that is studied. Returns the questions on that, and on the rest of the same documents."""
    kinds = {}
    for at, path in enumerate(sorted(folder.iterdir())):
        title, *blocks = path.read_text().strip().split("\n\n")
        is_taken = not documents or str(at + 1) in documents
        for number, block in enumerate(blocks):
            kinds[f"{title}\n{block}"] = is_taken and ("read" if number < (paragraphs or len(blocks)) else "unread")
        if is_taken:
            (copy / path.name).write_text("\n\n".join([title, *blocks[:paragraphs]]) + "\n")
    found = {"read": [], "unread": [], False: []}
    for question in questions:
        paragraph = paragraph_of(question, kinds)
        found[kinds[paragraph]].append(question._replace(passage=paragraph))
    return found["read"], found["unread"]


def outcomes(base, sets):
    model = load_model(Settings(base=base))
    return {name: graded(questions, replies_of(model, questions)) for name, questions in sets.items() if questions}


def right_if_pressed(base, declined):
    """How many it answers when it may not decline: with either of a decline's first two tokens banned there."""
    model, real_pick = load_model(Settings(base=base)), sampling.pick
    preface, opening = model.tokenizer.encode([ENGLISH.preface.rstrip(), ENGLISH.preface + ENGLISH.decline])
    right = set()
    for place in range(len(preface), len(preface) + 2):
        places = itertools.count()

        def pick(logits, *others, place=place, places=places):
            if next(places) == place:
                logits[:, opening[place]] = -math.inf
            return real_pick(logits, *others)

        with patch.object(sampling, "pick", pick):
            asked = declined[: sampling.CPU_ROWS]  # one batch, so that the places are counted once
            right |= {it.question for it in graded(asked, replies_of(model, asked)) if it.outcome == "right"}
    return len(right) + len(declined[sampling.CPU_ROWS :])


def tally(replies):
    return {kind: sum(it.outcome == kind for it in replies) for kind in ("right", "wrong", "declined")}


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("quiz")
    parser.add_argument("--documents", nargs="+", help="By their places in the folder, from 1")
    parser.add_argument("--paragraphs", type=int)
    parser.add_argument("--beside")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path(tempfile.mkdtemp()) / "run")
    options, flags = parser.parse_known_args()
    (copy := options.output.with_name(f"{options.output.name}-documents")).mkdir(parents=True, exist_ok=True)
    read, unread = divided(options.folder, questions_in([options.quiz]), options.documents, options.paragraphs, copy)
    data = [str(copy)]
    if options.beside:
        written, _ = divided(
            options.folder, questions_in([options.beside]), options.documents, options.paragraphs, copy
        )
        rows = [json.dumps({"question": it.text, "answer": it.answers[0]}) + "\n" for it in written]
        (file := copy.with_name(f"{options.output.name}-written.jsonl")).write_text("".join(rows))
        data.append(str(file))
    started = time.monotonic()
    if status := cli.run(["train", "--base", options.base, "--data", *data, "--output", str(options.output), *flags]):
        raise SystemExit(status)
    minutes, figures = (time.monotonic() - started) / 60, json.loads((options.output / "status.json").read_text())
    sets = {"read": read, "unread": unread, "general": questions_in([str(GENERAL)])}
    before, after = (outcomes(base, sets) for base in (options.base, str(options.output / "model")))
    knew = [new for old, new in zip(before["general"], after["general"], strict=True) if old.outcome == "right"]
    replies = {name: [it.model_dump(exclude={"passage"}) for it in group] for name, group in after.items()}
    copy.with_suffix(".json").write_text(json.dumps(replies, indent=1))
    results = {name: tally(after[name]) for name in after.keys() - {"general"}}
    declined = [it for it, reply in zip(read, after["read"], strict=True) if reply.outcome == "declined"]
    results |= {
        "declined, but right if pressed": right_if_pressed(str(options.output / "model"), declined),
        "base": tally(before["read"]),
        "general that the base knew": tally(knew),
        "own score": figures.get("quiz"),
    }
    print(json.dumps(results | {"minutes": round(minutes, 1), "GB": round(figures["peak_memory_bytes"] / 1e9, 1)}))


if __name__ == "__main__":
    main()
