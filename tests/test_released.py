"""The two promises: what was stored with a release opens in this one, and what was written against it still runs.

tests/frozen/1.0.0 was made by that release's own code, and is never made again.
"""

import argparse
import inspect
import json
import shutil
from pathlib import Path

import pytest

import openllm
from openllm.cli.parser import make_parser
from openllm.data.windows import rows_of
from openllm.runs import lifecycle
from openllm.runs.folder import Record, Run
from openllm.settings import make_settings
from openllm.training.prepare import prepare
from tests.support import fixtures
from tests.support.commands import losses, read

FROZEN = Path(__file__).parent / "frozen/1.0.0"
ORIGIN = "/tmp/openllm-frozen"  # where the frozen files lay when they were made
EXPECTED, INTERFACE = read(FROZEN / "expected.json"), read(FROZEN / "interface.json")
INTERRUPTED = ["full", "lora", "folder", "chat"]


@pytest.fixture
def frozen(tmp_path):
    """The release's files in the current folder, as if they had been made there."""
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("runs/*/*.json"), tmp_path / "settings.json"]:
        path.write_text(path.read_text().replace(ORIGIN, str(tmp_path)))


def assert_as_released(run, name):
    """Processors round differently, so the figures agree closely and not to the bit."""
    tolerance = 5e-3 if name == "folder" else 1e-4  # that run is in fp16
    for line, released in zip(losses(run), EXPECTED["runs"][name]["metrics"], strict=True):
        assert {key: line[key] for key in released} == pytest.approx(released, rel=tolerance)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes_to_the_released_losses(cli, frozen, name):
    assert lifecycle.status(Run(f"runs/{name}"))["status"] == "Interrupted"
    assert cli("resume", f"runs/{name}")["status"] == "Completed" and "Resuming from step 8" in cli.err
    assert_as_released(f"runs/{name}", name)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_stored_settings_give_the_released_batches_and_fingerprints(frozen, name):
    prepared = prepare(make_settings(read(f"runs/{name}/config.json")), Record())
    steps = [rows_of(prepared.batches.next_step().packs) for _ in range(2)]
    batches = [[[window.inputs.tolist() for window in sequence] for sequence in step] for step in steps]
    assert batches == EXPECTED["runs"][name]["batches"]
    assert json.loads(json.dumps(prepared.corpus.fingerprints())) == EXPECTED["runs"][name]["fingerprints"]


def test_a_checkpoints_branch_resumes_to_the_released_losses(cli, frozen, alice):
    for kind, folder, repo_id in (
        ("model", "base", "lemms/openllm-small-extended-7k"),
        ("dataset", "dataset", "lemms/openllm-training-data"),
    ):
        alice.add(kind, repo_id, Path(folder))
        alice.repos[kind, repo_id].trees[EXPECTED["commits"][repo_id]] = alice.files(repo_id, kind=kind)
    alice.add("model", "alice/unfinished", Path("branch"))
    repo = alice.repos["model", "alice/unfinished"]
    repo.commit("checkpoints", alice.files("alice/unfinished"), "Checkpoint")
    repo.commit("main", {}, "Nothing yet")
    assert cli("resume", "alice/unfinished", "--output", "run")["published"] and "Resuming from step 8" in cli.err
    assert_as_released("run", "uploaded")


def test_a_finished_run_is_published_continued_and_lengthened(cli, frozen, alice):
    weights = Path("runs/finished/model/model.safetensors").read_bytes()
    verdict = read("runs/finished/result.json")["verdict"]
    done = cli("publish", "runs/finished")
    assert (done["status"], done["repo_id"]) == ("Completed", "alice/openllm-small-notes-extended-7.004k")
    published = alice.files(done["repo_id"])
    assert published["model.safetensors"] == weights and verdict["headline"].encode() in published["README.md"]
    child = cli("train", "--base", done["repo_id"], "--data", "notes.jsonl", "--steps", 1, "--learning-rate", 1e-3)
    assert child["base_eval_loss"] == pytest.approx(verdict["new"]["after"], abs=1e-4)
    cli("resume", "runs/finished", "--steps", 8)
    assert_as_released("runs/finished", "finished")


def test_a_published_model_scores_as_in_plain_transformers(cli, frozen):
    texts = [json.loads(line)["text"] for line in Path("notes.jsonl").read_text().splitlines()]
    found = cli("evaluate", "--base", "runs/finished/model", "--data", "notes.jsonl")["loss"]
    assert found == pytest.approx(fixtures.plain_loss(Path("runs/finished/model"), texts), abs=1e-4)


def test_a_saved_settings_file_gives_the_released_run(cli, frozen):
    assert_as_released(cli("train", "--config", "settings.json")["output"], "settings")


def test_the_page_lists_the_stored_runs(frozen):
    from openllm.web.access import Caller
    from openllm.web.actions import Actions

    actions = Actions(hosted=False)
    listed = {run.name: actions.launcher.status(run)["status"] for run in actions.runs(Caller(is_owner=True))}
    assert listed == dict.fromkeys(INTERRUPTED, "Interrupted") | {"finished": "Completed"}


def test_every_released_command_and_flag_is_still_there():
    [commands] = (action.choices for action in make_parser()._actions if action.choices)
    for command, released in INTERFACE["commands"].items():
        actions = {word: it for it in commands[command]._actions for word in it.option_strings or [it.metavar]}
        for word, was in released.items():
            now = actions[word]
            default = None if now.default == argparse.SUPPRESS else now.default
            # A flag may come to take several values, unless it could then swallow a positional argument.
            may_widen = was["nargs"] is None and all(it.option_strings for it in actions.values())
            assert now.nargs == was["nargs"] or (may_widen and now.nargs == "+"), (command, word)
            assert default == was["default"], (command, word)
            assert set(now.choices or ()) >= set(was["choices"] or ()), (command, word)
        assert not [word for word, it in actions.items() if it.required and word not in released]


def test_every_released_setting_is_still_taken_with_its_meaning():
    stored = make_settings(INTERFACE["settings"] | {"format_version": 1})
    assert stored.model_dump(mode="json").items() >= INTERFACE["settings"].items()


def test_every_released_route_is_still_there():
    from openllm.web.actions import Actions
    from openllm.web.page import build_page

    routes = build_page(Actions(hosted=False)).get_api_info()["named_endpoints"]
    for name, released in INTERFACE["routes"].items():
        assert [[it["parameter_name"], it["parameter_default"]] for it in routes[name]["parameters"]] == released


def test_every_released_python_name_is_still_there():
    for name, released in INTERFACE["python"].items():
        assert list(inspect.signature(getattr(openllm, name)).parameters)[: len(released)] == released
    model = openllm.GPTModel(openllm.GPTConfig(vocab_size=10, n_layer=1, n_head=1, n_embd=4, block_size=8))
    assert model.get_num_params() - model.get_num_params(non_embedding=True) == (10 + 8) * 4
    assert {"transformer.wte.weight", "transformer.h.0.attn.c_attn.weight", "lm_head.weight"} <= set(model.state_dict())
