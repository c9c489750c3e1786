import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.support import fixtures, tiny_models
from tests.support.commands import curve, status, wait_for_step


def processes(count):
    return ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}")


@pytest.mark.parametrize(("first", "then", "method"), [("ddp", "fsdp", "full"), ("fsdp", "ddp", "lora")])
def test_both_engines_match_one_process_through_stops_and_other_numbers_of_processes(
    cli, job, notes_text, families, tmp_path, first, then, method
):
    fixtures.write_rows(tmp_path / "held.jsonl", notes_text[:20])
    flags = [
        *job,
        "--steps",
        150,
        "--eval-every",
        50,
        "--learning-rate",
        1e-3,
        "--eval-data",
        "held.jsonl",
        "--method",
        method,
    ]
    flags += ["--base", families("llama")] * (method == "lora")
    cli("train", *flags, "--accumulation", 4, "--output", "alone")
    step = 0
    for count, arguments in (
        (2, ["train", *flags, "--parallel", first, "--output", "run"]),
        (2, ["resume", "run", "--parallel", then, "--batch-size", 3]),
    ):
        process = cli.spawn(*arguments, launcher=processes(count), GLOO_SOCKET_IFNAME="lo")
        wait_for_step("run", step + 8)
        done = cli("stop", "run")
        assert process.wait() == 0 and done["status"] == "Stopped", process.log.read_text()
        assert process.log.read_text().count('"status"') == 1
        assert fixtures.plain_loss(Path("run/model").resolve(), notes_text[:20]) == pytest.approx(
            done["eval_loss"], abs=1e-4
        )
        step = done["current_step"]
        shards = list(Path(f"run/checkpoints/step-{step:08d}").glob("optimizer*"))
        assert len(shards) == (2 if "fsdp" in arguments else 1)
    cli("resume", "run")
    assert status("run")["status"] == "Completed" and curve("run") == pytest.approx(curve("alone"), abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        ["--stage", "dpo", "--parallel", "fsdp"],
        ["--stage", "kto", "--optimizer", "badam"],
        ["--stage", "reward", "--method", "lora"],
        ["--anchor", 1, "--parallel", "fsdp"],
    ],
)
def test_every_objective_gives_one_curve_in_one_process_and_in_two(cli, notes_text, flags):
    rows = [
        {"prompt": text[:30], "chosen": " yes", "rejected": " no", "completion": text[30:50], "label": at % 2}
        for at, text in enumerate(notes_text[:80])
    ]
    data = fixtures.write_rows(Path("rows.jsonl"), rows if "--stage" in flags else notes_text[:80])
    base = tiny_models.save_model("llama", dtype=torch.bfloat16)
    flags = [
        "train",
        "--base",
        base,
        "--data",
        data,
        "--steps",
        4,
        "--eval-every",
        2,
        "--seq-len",
        64,
        "--batch-size",
        2,
        "--learning-rate",
        1e-3,
        *flags,
    ]
    cli(*flags, "--accumulation", 2, "--output", "alone")
    process = cli.spawn(*flags, "--accumulation", 1, "--output", "run", launcher=processes(2), GLOO_SOCKET_IFNAME="lo")
    assert process.wait() == 0, process.log.read_text()
    assert curve("run") == pytest.approx(curve("alone"), abs=1e-3)


AS_ON_GPUS = """
import json, sys, torch
from openllm import cli
from openllm.pipeline import build
from openllm.training.trainer import Trainer

shard, gradients, seen = build.shard, Trainer._gradients, []
build.shard = lambda *arguments, is_on_gpu: shard(*arguments, is_on_gpu=True)
build.choose_dtype = lambda *_: torch.bfloat16


class Collectives(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "reduce_scatter" in str(func) or "_allgather_base" in str(func):
            seen.append(f"{'reduce' if 'reduce' in str(func) else 'gather'} {args[0].dtype}")
        return func(*args, **kwargs or {})


def watched(*arguments):
    with Collectives():
        return gradients(*arguments)


Trainer._gradients = watched
code = cli.run(sys.argv[1:])
print("SEEN", json.dumps(seen))
sys.exit(code)
"""


def test_shards_on_gpus_travel_in_bf16_and_their_gradients_once_a_step(cli, job):
    flags = ["train", *job, "--steps", 2, "--batch-size", 1, "--eval-tokens", 100, "--precision", "fp32"]
    cli(*flags, "--accumulation", 6, "--output", "alone")
    Path("as_on_gpus.py").write_text(AS_ON_GPUS)
    command = [sys.executable, *processes(2), "as_on_gpus.py", *flags, "--accumulation", 3, "--parallel", "fsdp"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run([*map(str, command), "--output", "run"], capture_output=True, text=True, env=environment)
    assert ended.returncode == 0, ended.stderr
    seen = Counter(json.loads(re.search(r"SEEN (\[.*?\])", ended.stdout)[1]))
    assert seen.keys() == {"gather torch.bfloat16", "reduce torch.float32"}
    assert seen["reduce torch.float32"] == 2 * 3  # steps, times two layers and the root
    assert curve("run") == pytest.approx(curve("alone"), abs=0.02)
