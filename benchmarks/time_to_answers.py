"""How long it takes to reach a quiz score from written questions and their documents: we, and TRL's `SFTTrainer`.

    python -m benchmarks.time_to_answers FOLDER QUESTIONS.jsonl QUIZ [--epochs 3] [--rate 3e-4] [any flag of train]

Both train every weight with no anchor, for that many epochs at that rate, hold none of the data out, and keep the last
step. Our time is the whole command's, with its verdict. Theirs is from loading the base to saving the model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from benchmarks.answering import outcomes, tally
from openllm.commands.models.quiz import questions_in

BATCH_SIZE = 8
LIKE_THEIRS = ["--study", "off", "--anchor", 0, "--schedule", "linear", "--eval-every", 10_000]
LIKE_THEIRS += ["--eval-data", Path(__file__).with_name("conversations.jsonl"), "--eval-tokens", 1000]


def ours(options, folder, flags):
    flags = ["--base", options.base, "--data", options.folder, options.questions, *LIKE_THEIRS, *flags]
    flags += ["--epochs", options.epochs, "--learning-rate", options.rate, "--output", folder]
    subprocess.run([sys.executable, "-m", "openllm", "train", *map(str, flags)], stdout=subprocess.DEVNULL, check=True)
    return folder / "model"


def examples(options, tokenizer):
    """Tokenized here, since one dataset of theirs cannot hold both conversations and text."""
    for question in questions_in([options.questions]):
        turns = [{"role": "user", "content": question.text}, {"role": "assistant", "content": question.answers[0]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(turns)["input_ids"]
        yield {"input_ids": ids, "completion_mask": [int(at >= len(prompt)) for at in range(len(ids))]}
    for path in sorted(options.folder.iterdir()):
        title, *paragraphs = path.read_text().strip().split("\n\n")
        for ids in tokenizer([f"{title}\n\n{it}" for it in paragraphs])["input_ids"]:
            yield {"input_ids": ids, "completion_mask": [1] * len(ids)}


def theirs(options, folder, _):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.base)
    settings = {"per_device_train_batch_size": BATCH_SIZE, "train_sampling_strategy": "group_by_length"}
    settings |= {"num_train_epochs": options.epochs, "learning_rate": options.rate, "optim": "adamw_torch_fused"}
    settings |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": True, "completion_only_loss": True}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.base, dtype=torch.float32),
        args=trl.SFTConfig(str(folder), **settings),
        train_dataset=datasets.Dataset.from_list(list(examples(options, tokenizer))),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    return folder


def main():
    trainers = {"ours": ours, "theirs": theirs}
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions")
    parser.add_argument("quiz")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--only", nargs="+", choices=trainers, default=list(trainers))
    options, flags = parser.parse_known_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            model = trainers[name](options, Path(folder, "run"), flags)
            seconds = round(time.monotonic() - started)
            replies = outcomes(str(model), {"quiz": questions_in([options.quiz])})["quiz"]
        print(json.dumps({"trainer": name, "seconds": seconds, **tally(replies)}), flush=True)


if __name__ == "__main__":
    main()
