"""Studying by whitened steps on the MLPs' output matrices."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from openllm.models.methods import editing
from openllm.pipeline.baseline import score_base
from openllm.pipeline.setup import set_up
from openllm.training.optimizers import whitened
from tests.support import fixtures
from tests.support.commands import metrics, train_twice
from tests.support.phases import prepared_with
from tests.support.runs import stop_at

pytestmark = pytest.mark.usefixtures("brief_samples")
RATE = 1e-3


def test_a_step_is_adam_in_the_coordinates_that_whiten_the_bases_own_text(chat_base, documents):
    values = {"teacher": "none", "steps": 2, "precision": "fp32", "weight_decay": 0, "clip": 0}
    setup = set_up(prepared := prepared_with(base=str(chat_base), data=[str(documents)], **values))
    texts = np.random.default_rng(0).integers(3, 30, (12, 40)).tolist()
    pool = [[[30 + at], ids] for at, ids in enumerate(texts)]  # no two begin alike, since such tokens are read once
    score_base(prepared, setup, {"anchor.json": json.dumps({"pool": pool}).encode()}, has_scorecard=True)

    plain, seen = fixtures.plain_model(chat_base), []
    plain.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    with torch.no_grad():
        for given, scored in pool:
            plain(torch.tensor([[*given, *scored][:-1]]))
    features = torch.cat(seen).double().numpy()
    covariance = features.T @ features
    damped = covariance / np.quantile(covariance.diagonal(), 0.5, method="lower")
    factor = np.linalg.cholesky(damped + editing.DAMPING * np.eye(len(damped)))

    optimizer = setup.trainer.optimizer
    weight = next(iter(optimizer.weights.values()))
    start = weight.detach().clone()
    # The same layer, with a matrix that reads whitened features.
    white = torch.nn.Parameter(start.double() @ torch.tensor(factor))
    adam, unwhiten = torch.optim.Adam([white], RATE), torch.tensor(np.linalg.inv(factor))
    target = torch.randn(start.shape, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        (loss := (weight - target).pow(4).sum()).backward()
        optimizer.step(RATE, loss.detach())
        adam.zero_grad()
        (white @ unwhiten - target).pow(4).sum().backward()
        adam.step()
    expected = white.detach() @ unwhiten - start
    assert (weight.detach() - start - expected).norm() < 0.02 * expected.norm()


def moved(base, run):
    before, after = (load_file(f"{it}/model.safetensors") for it in (base, f"{run}/model"))
    return {name for name in before if not torch.equal(before[name], after[name])}, set(before)


def test_only_output_matrices_train_and_a_kill_changes_nothing(cli, chat_base, documents, monkeypatch):
    flags = ("--base", chat_base, "--data", documents, "--teacher", "none", "--steps", 4, "--save-every", 2)
    train_twice(cli, monkeypatch, 3, *flags)
    changed, names = moved(chat_base, "run")
    assert changed == {name for name in names if "down_proj" in name}


def test_the_model_holds_a_part_of_the_change_that_training_makes(cli, chat_base, documents, monkeypatch):
    flags = ("--base", chat_base, "--data", documents, "--teacher", "none", "--steps", 3)
    cli("train", *flags, "--output", "run")
    kept = whitened.KEPT_SHARE
    monkeypatch.setattr(whitened, "KEPT_SHARE", 1)
    cli("train", *flags, "--output", "whole")
    base, ours, whole = (load_file(f"{it}/model.safetensors") for it in (chat_base, "run/model", "whole/model"))
    for name in base:
        expected = kept * (whole[name] - base[name])
        assert (ours[name] - base[name] - expected).norm() <= 0.02 * expected.norm()
    assert kept < 1 and any(not torch.equal(ours[name], base[name]) for name in base)


def test_another_optimizer_trains_every_weight(cli, chat_base, documents):
    flags = ("--base", chat_base, "--data", documents, "--teacher", "none", "--steps", 2)
    cli("train", *flags, "--optimizer", "adamw", "--output", "run")
    changed, names = moved(chat_base, "run")
    assert changed == names


def test_two_processes_take_the_same_steps_as_one(cli, chat_base, documents, monkeypatch):
    flags = ("--base", chat_base, "--data", documents, "--teacher", "none", "--steps", 4, "--batch-size", 2)
    stop_at(cli, monkeypatch, 1, "train", *flags, "--accumulation", 1, "--output", "run")
    shutil.copytree("run", "alone")
    cli("resume", "alone")
    two = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    process = cli.spawn("resume", "run", launcher=two, GLOO_SOCKET_IFNAME="lo")
    assert process.wait() == 0, process.log.read_text()
    ours, theirs = ([it["loss"] for it in metrics(run) if "loss" in it] for run in ("run", "alone"))
    assert ours == pytest.approx(theirs, abs=1e-3)
