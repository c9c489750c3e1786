"""Whatever happens to a run, its folder, its status and the Hub agree."""

import errno
import json
import random
import shutil
import signal
from pathlib import Path

import pytest

from openllm.runs import branch, checkpoint, folder, lifecycle
from openllm.runs.folder import Run
from openllm.training import job as phases
from openllm.training.learner import Learner
from openllm.web import caretaker
from tests.support import fixtures
from tests.support.commands import Killed, die_at, losses, metrics, read, status

REPO = "alice/model"
TINY = ("--batch-size", 1, "--accumulation", 1, "--seq-len", 16, "--eval-tokens", 100, "--learning-rate", 3e-3)
TINY += ("--steps", 6, "--save-every", 2, "--eval-every", 3, "--max-documents", 60)


def marker(hub, repo_id=REPO):
    repo = hub.repos.get(("model", repo_id))
    files = hub.files(repo_id, "checkpoints") if repo and "checkpoints" in repo.history else {}
    return json.loads(files.get("run.json", "{}"))


def published(hub, repo_id=REPO):
    return hub.files(repo_id).get("model.safetensors") if ("model", repo_id) in hub.repos else None


def before_step(monkeypatch, number, event):
    def step(learner, *arguments, real=Learner.step):
        if learner.steps_done == number:
            event()
        return real(learner, *arguments)

    monkeypatch.setattr(Learner, "step", step)


def stop_at(cli, monkeypatch, step, *arguments):
    with monkeypatch.context() as patch:
        before_step(patch, step - 1, lambda: signal.raise_signal(signal.SIGINT))
        return cli(*arguments)


@pytest.fixture
def flags(base, notes, alice, monkeypatch):
    """Uploads are made in the run's own thread here, so that a kill ends them too."""
    monkeypatch.setattr(branch.Uploader, "offer", lambda uploader, path: uploader._send(path, last_chance=True))
    monkeypatch.setattr("openllm.results.card.write_plot", lambda *_: None)  # which takes most of such a run's time
    return ["--base", base, "--data", notes, *TINY]


class World:
    """One run under random events, beside what must be true of it."""

    def __init__(self, cli, hub, flags, monkeypatch, seed):
        self.cli, self.hub, self.flags, self.monkeypatch, self.chance = (
            cli,
            hub,
            flags,
            monkeypatch,
            random.Random(seed),
        )
        self.run, self.good_models, self.rivals_model, self.was_ended = Run("run"), {None}, None, False

    def command(self, *arguments, fault=None):
        """Returns the exit status, or None after a kill."""
        fault = fault or self.chance.choice(["none", "none", "kill", "kill", "stop", "refusal"])
        calls_left = self.chance.randrange(45)

        def mortal(real):
            def call(*arguments, **options):
                nonlocal calls_left
                if (calls_left := calls_left - 1) < 0:
                    raise Killed
                return real(*arguments, **options)

            return call

        def exporting(run, *arguments, real=phases.export_best):
            result = real(run, *arguments)
            self.good_models.add((run.model / "model.safetensors").read_bytes())
            return result

        with self.monkeypatch.context() as patch:
            patch.setattr(phases, "export_best", exporting)
            if fault == "kill":
                for owner, name in ((Learner, "step"), (Run, "save_record"), (Path, "rename"), (branch, "commit")):
                    patch.setattr(owner, name, mortal(mortal(getattr(owner, name))))
            if fault == "stop":
                before_step(patch, self.chance.randrange(9), lambda: signal.raise_signal(signal.SIGINT))
            if fault == "refusal":
                self.hub.fail(self.chance.choice(["/commit/main", "/objects/batch", "/commit/"]), 403, 99)
            try:
                return self.cli.run(*arguments)
            except Killed:
                return None
            finally:
                self.hub.faults.clear()

    def go_on(self, *changes):
        self.was_ended = False
        if self.run.exists():
            code = self.command("resume", "run", *changes)
        elif marker(self.hub) and not self.rivals_model:
            code = self.command("resume", REPO, "--output", "run", *changes)
        else:
            shutil.rmtree("run", ignore_errors=True)
            code = self.command("train", *self.flags, "--push-to", REPO, "--output", "run")
        self.was_ended = code == 0

    def lengthen(self):
        self.go_on("--steps", (self.run.settings().steps if self.run.exists() else 9) % 100 + 3)

    def end(self, command):
        if self.run.exists():
            code = self.command(command, "run", fault=self.chance.choice(["none", "none", "kill"]))
            self.was_ended |= code == 0

    def wipe(self):
        if self.run.exists() and self.run.record().untold_repos:
            self.was_ended = False  # the user was warned that the Hub does not know
        shutil.rmtree("run", ignore_errors=True)

    def damage(self):
        for path in Path("run").glob(self.chance.choice(["model/model.safetensors", "status.json"])):
            path.write_bytes(path.read_bytes()[:-40])

    def lose_the_repo(self):
        if self.chance.random() < 0.3:
            self.cli("train", *self.flags, "--seed", 1, "--push-to", REPO, "--overwrite")
            self.rivals_model = published(self.hub)

    def check(self):
        assert published(self.hub) in ({self.rivals_model} if self.rivals_model else self.good_models)
        owes_hub = self.run.exists() and self.run.record().untold_repos
        if self.was_ended and not owes_hub:
            assert marker(self.hub).get("state") != "unfinished"
        if not self.run.exists():
            return
        shown, record = lifecycle.status(self.run), self.run.record()
        assert shown["status"] not in folder.ACTIVE
        if shown["status"] == "Completed":
            steps = [line["step"] for line in metrics("run") if "loss" in line]
            assert steps == list(range(1, self.run.settings().steps + 1)) and record.state == "completed"
            if not self.rivals_model:
                assert published(self.hub) and (owes_hub or marker(self.hub)["state"] == "completed")


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_events_leaves_a_true_run(cli, alice, flags, monkeypatch, seed):
    world = World(cli, alice, flags, monkeypatch, seed)
    events = {"go on": world.go_on, "lengthen": world.lengthen, "wipe": world.wipe, "damage": world.damage}
    events |= {name: lambda name=name: world.end(name) for name in ("stop", "publish", "delete")}
    events |= {"go on again": world.go_on, "rival": world.lose_the_repo}
    history = []
    for name in ["go on", *world.chance.choices(list(events), k=24)]:
        events[name]()
        history.append((name, status_if_readable()))
        print(history)
        world.check()
    if world.run.exists() and not world.rivals_model and world.run.record().resolved:
        assert world.command("resume", "run", fault="none") == 0, cli.err
        assert status("run")["status"] == "Completed" and marker(alice)["state"] == "completed"
        assert published(alice) == Path("run/model/model.safetensors").read_bytes()
        world.check()


def status_if_readable():
    return Run("run").stored_status().get("status")


def test_a_lengthened_run_that_was_killed_is_published_as_stopped_and_goes_on(cli, flags, monkeypatch):
    cli("train", *flags, "--output", "run")
    die_at(cli, monkeypatch, 11, "resume", "run", "--steps", 20)
    assert cli("publish", "run", "--push-to", REPO)["status"] == "Stopped"
    assert cli("resume", "run")["current_step"] == 20


@pytest.mark.parametrize("last_call", ["set_state", "tell_hub"])
def test_a_kill_just_after_the_upload_is_mended_by_resume(cli, alice, flags, monkeypatch, last_call):
    def die_once_published(*arguments, real=getattr(lifecycle, last_call)):  # noqa: B008
        if published(alice):
            raise Killed
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(lifecycle, last_call, die_once_published)
        cli.run("train", *flags, "--push-to", REPO, "--output", "run")
    assert lifecycle.status(Run("run"))["status"] == "Interrupted" and marker(alice)["state"] == "unfinished"
    done = cli("resume", "run")
    assert (done["status"], done["published"], marker(alice)["state"]) == ("Completed", True, "completed")


def test_a_local_base_that_changed_is_refused(cli, flags, base, families, monkeypatch):
    shutil.copytree(base, "mine")
    die_at(cli, monkeypatch, 3, "train", *flags, "--base", "mine", "--output", "run")
    Path("mine/README.md").write_text("A card changes nothing.")
    with Path("mine/tokenizer.model").open("ab") as file:
        file.write(b"\x12\x00")
    assert "--base has changed since the run began: tokenizer.model" in cli.fails("resume", "run")
    assert cli("resume", "run", "--base", base)["status"] == "Completed"


def test_a_damaged_model_or_checkpoint_never_replaces_a_good_one(cli, alice, flags):
    cli("train", *flags, "--push-to", REPO, "--output", "run")
    good, checkpoints = published(alice), alice.files(REPO, "checkpoints")
    Path("run/model/model.safetensors").write_bytes(good[:1000])
    assert "model.safetensors is missing or damaged" in cli.fails("publish", "run") and published(alice) == good
    assert cli("resume", "run")["status"] == "Completed" and Path("run/model/model.safetensors").read_bytes() == good
    Path("run/checkpoints/step-00000006/weights.safetensors").write_bytes(b"short")
    cli("publish", "run")
    name = "step-00000006/weights.safetensors"
    assert "but not its checkpoint" in cli.err and alice.files(REPO, "checkpoints")[name] == checkpoints[name]


def test_a_run_whose_repo_was_taken_keeps_its_model_to_itself(cli, alice, flags, monkeypatch):
    def take_the_repo():
        assert cli.spawn("train", *flags, "--seed", 1, "--push-to", REPO, "--overwrite", "--output", "b").wait() == 0

    before_step(monkeypatch, 3, take_the_repo)
    assert "Another run has taken" in cli.fails("train", *flags, "--push-to", REPO, "--output", "a")
    assert published(alice) == Path("b/model/model.safetensors").read_bytes()
    assert marker(alice)["run_id"] == read("b/run.json")["run_id"] and Path("a/model/model.safetensors").exists()


@pytest.mark.parametrize("way", ["stop", "delete"])
def test_an_interrupted_run_can_be_ended_and_the_hub_is_told_in_the_end(cli, alice, flags, monkeypatch, way):
    die_at(cli, monkeypatch, 3, "train", *flags, "--push-to", REPO, "--output", "run")
    Run("run").save_record(Run("run").record().model_copy(update={"space": "alice/trainer"}))
    alice.fail("/commit/", 403, 2)
    assert cli.run(way, "run") == (way == "delete") and marker(alice)["state"] == "unfinished"
    monkeypatch.setattr(caretaker, "OUTAGE_PAUSE_SECONDS", 0)
    caretaker.keep_telling_hub(Run("run"), lambda: cli.run(way, "run"))
    assert marker(alice)["state"] == "stopped" and marker(alice)["is_dismissed"] == (way == "delete")
    assert status("run").get("status") == {"stop": "Stopped", "delete": None}[way]


def test_a_run_that_another_began_from_is_not_deleted(cli, flags):
    cli("train", *flags, "--output", "parent")
    cli("train", *flags, "--base", "parent", "--output", "child")
    assert "child began from this run" in cli.fails("delete", "parent")
    cli("delete", "child")
    cli("delete", "parent")
    assert not list(Path().glob("*parent*"))


def test_a_stopped_runs_automatic_name_counts_its_models_steps(cli, alice, flags, monkeypatch):
    first = stop_at(cli, monkeypatch, 3, "train", *flags, "--push-to", "auto", "--output", "run")["repo_id"]
    early = cli("publish", "run")["repo_id"]
    assert first.endswith("-7.006k") and early.endswith("-7.003k") and marker(alice, first)["is_dismissed"]
    weights = published(alice, early)
    assert cli("resume", "run")["repo_id"] == first and published(alice, early) == weights != published(alice, first)


def test_a_refused_resume_changes_nothing(cli, alice, flags, tmp_path):
    cli("train", *flags, "--push-to", REPO, "--output", "run")

    def everything():
        shown = {key: value for key, value in status("run").items() if key != "refusal"}
        return shown, read("run/config.json"), read("run/run.json"), alice.files(REPO, "checkpoints")["config.json"]

    before = everything()
    fixtures.write_rows(tmp_path / "wrong.jsonl", fixtures.manual_paragraphs()[500:560])
    assert "--data has changed" in cli.fails("resume", "run", "--steps", 9, "--data", "wrong.jsonl")
    assert everything() == before and marker(alice)["state"] == "completed" and "--data" in status("run")["refusal"]
    assert "refusal" not in cli("resume", "run", "--steps", 9)


def test_a_second_folder_of_a_run_never_sets_it_back(cli, alice, flags, monkeypatch, tmp_path):
    fixtures.write_rows(tmp_path / "wrong.jsonl", fixtures.manual_paragraphs()[500:560])
    cli("train", *flags, "--push-to", REPO, "--output", "behind")
    cli.fails("resume", REPO, "--output", "refused", "--steps", 99, "--data", "wrong.jsonl")
    assert marker(alice)["state"] == "completed"
    assert "already holds a run" in cli.fails("train", *flags, "--push-to", REPO, "--output", "refused")
    cli("resume", REPO, "--steps", 12, "--output", "ahead")
    latest = published(alice)
    for _ in range(2):
        assert "gone on elsewhere" in cli.fails("publish", "behind") and published(alice) == latest
        cli.fails("resume", "behind", "--steps", 9, code=2)
    assert cli("resume", "behind").items() >= {"status": "Completed", "current_step": 12, "total_steps": 12}.items()
    stop_at(cli, monkeypatch, 14, "resume", "ahead", "--steps", 20, "--push-to", "none")
    assert cli("resume", REPO, "--output", "ahead")["current_step"] == 20 and published(alice) != latest


def test_a_model_is_not_replaced_from_step_0_or_under_a_run_that_needs_it(cli, flags, monkeypatch):
    cli("train", *flags, "--output", "parent")
    stop_at(cli, monkeypatch, 3, "train", *flags, "--base", "parent", "--output", "far/child")
    assert "child began from this run's model" in cli.fails("resume", "parent", "--steps", 9)
    assert cli("resume", "far/child")["status"] == "Completed"
    assert cli("resume", "parent", "--push-to", REPO)["published"]
    shutil.rmtree("parent/checkpoints")
    assert "checkpoints are gone" in cli.fails("resume", "parent", "--steps", 9, "--push-to", "none")


def test_deleting_a_run_leaves_the_users_own_files(cli, flags):
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("Mine.")
    cli("train", *flags, "--report-to", "tensorboard", "--output", "mine")
    cli("delete", "mine")
    assert [path.name for path in Path("mine").iterdir()] == ["thesis.txt"]


def test_a_lost_status_is_rebuilt_and_a_stray_folder_is_ignored(cli, flags, monkeypatch):
    cli("train", *flags, "--output", "unbroken")
    die_at(cli, monkeypatch, 5, "train", *flags, "--output", "run")
    Path("run/status.json").write_text("")
    shutil.copytree("run/checkpoints/step-00000002", "run/checkpoints/step-00000008 copy")
    assert lifecycle.status(Run("run")).items() >= {"status": "Interrupted", "current_step": 4}.items()
    cli("resume", "run")
    assert losses("run") == losses("unbroken") and Path("run/checkpoints/step-00000008 copy").exists()


def test_a_full_disk_leaves_a_true_status_and_no_stray_files(cli, flags, monkeypatch):
    def write_bytes(path, content, real=Path.write_bytes):
        if Path("run/checkpoints/step-00000002").exists() and Path("run/.reserve").exists():
            real(path, content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert "disk is full" in cli.fails("train", *flags, "--output", "run")
    assert status("run")["status"] == "Failed" and {path.name for path in Path("run").rglob(".*")} <= {".lock"}


def test_what_was_derived_is_derived_again(cli, flags):
    cli("train", *flags[:4], *TINY[:10], "--max-documents", 60, "--epochs", 0.2, "--output", "first")
    stored = read("first/config.json")
    assert stored["warmup_steps"] == stored["steps"] // 10 > 2
    shorter = cli("train", "--config", "first/config.json", "--steps", 20)
    assert read(f"{shorter['output']}/config.json")["warmup_steps"] == 2
    assert cli("train", "--config", "first/config.json", "--batch-size", 2)["total_steps"] < 0.6 * stored["steps"]
    Path("edited.json").write_text(json.dumps(stored | {"steps": 5, "warmup_steps": 1, "output": "edited"}))
    assert (
        cli("train", "--config", "edited.json")["total_steps"] == 5 and read("edited/config.json")["warmup_steps"] == 1
    )


@pytest.mark.parametrize("name", ["config.json", "run.json", "result.json", "checkpoints/step-00000006/state.json"])
def test_each_newer_format_is_refused_by_name(cli, flags, name):
    cli("train", *flags, "--output", "run")
    Path("run", name).write_text(json.dumps(read(Path("run", name)) | {"format_version": 99}))
    last = Path("run/checkpoints/step-00000006")
    (last / "digests.json").write_text(json.dumps(checkpoint.digests_in(last)))
    message = cli.fails("resume", "run", *([] if name == "result.json" else ["--steps", 9]))
    assert Path(name).name in message and "format version 99" in message and "Upgrade" in message
