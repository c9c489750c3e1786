"""`--on`, against Jobs that really run. Those that need not run are held, as while they wait for hardware."""

import io
import json
import signal
import zipfile
from pathlib import Path

import pytest

import openllm
from openllm.commands.jobs import follow, reports
from openllm.commands.jobs.checks import expected_seconds
from openllm.commands.jobs.quote import quote
from openllm.data.corpus import Corpus
from openllm.hub import jobs
from openllm.messages import Message
from openllm.runs import lifecycle, rental
from openllm.runs.folder import Run
from openllm.settings import Settings
from tests.support.commands import losses, read, status, wait_for
from tests.support.loopback_hub.request import Reply, refusal
from tests.support.loopback_hub.server import Handler
from tests.support.runs import REPO, TINY, all_ever_held, marker

ON = ("--on", "l4x1", "--output", "run")
L4 = jobs.Flavor("l4x1", "L4", 0.8, 1, 24 * 2**30)


@pytest.fixture
def flags(base, notes, alice, monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.2)
    return ["--base", base, "--data", notes, *TINY, "--anchor", 0]


def each_look(monkeypatch, event):
    def advance(*arguments, real=follow.advance, **options):
        real(*arguments, **options)
        event()

    monkeypatch.setattr(follow, "advance", advance)


def leave(cli, monkeypatch, *arguments, when=lambda: True):
    """As a laptop that shuts down."""
    with monkeypatch.context() as patch:
        each_look(patch, lambda: when() and signal.raise_signal(signal.SIGTERM))
        return cli(*arguments)


@pytest.fixture
def waiting(cli, flags, alice, monkeypatch):
    """A run whose Job waits for hardware, with nobody following it."""
    alice.holds_jobs = True
    leave(cli, monkeypatch, "train", *flags, *ON, "--yes")
    return alice.jobs[0]


def parcels(hub):
    return [name for kind, name in hub.repos if kind == "dataset" and name.startswith("alice/")]


def in_parcel(hub):
    [name] = parcels(hub)
    return hub.files(name, kind="dataset")


def has_sent_nothing(hub):
    return not hub.jobs and not any(line.startswith(("POST", "PUT")) for line in hub.log) and not Path("run").exists()


def test_a_job_that_dies_goes_on_within_the_limit_and_ends_as_a_run_here_would(cli, flags, alice, notes, monkeypatch):
    def answer(request, real=Handler.answer):
        is_first = len(alice.jobs) == 1 and not alice.jobs[0].finished_at
        is_checkpoint = request.path.endswith("/super-squash/checkpoints")  # which follows its upload
        if is_first and is_checkpoint:
            wait_for(lambda: json.loads(in_parcel(alice)["run/run.json"])["sequences_per_step"])
            alice.jobs[0].end("ERROR", "The node was lost", after_seconds=1790)
        real(request)

    monkeypatch.setattr(Handler, "do_POST", answer)
    done = cli("train", *flags, *ON, "--yes")
    assert "$0.80 an hour" in cli.err and "limit is $1.60" in cli.err and "The node was lost" in cli.err
    assert [job.spec["timeoutSeconds"] for job in alice.jobs] == [7200, 5400]
    assert [job.stage for job in alice.jobs] == ["ERROR", "COMPLETED"] and not parcels(alice)
    assert done["status"] == "Completed" and done["published"] and 0.4 < done["dollars"] <= done["max_cost"] == 1.6
    assert "Resuming from step" in Path("run/train.log").read_text()
    assert alice.repos["model", done["repo_id"]].private and marker(alice, done["repo_id"])["state"] == "completed"
    assert read("run/config.json")["data"] == [str(notes)]
    assert str(notes.parent).encode() not in all_ever_held(alice)
    assert not any("write-alice" in line or "before:" in line for job in alice.jobs for line in job.lines)

    cli("train", *flags, "--output", "here")
    assert losses("run") == losses("here")
    assert Path("run/model/model.safetensors").read_bytes() == Path("here/model/model.safetensors").read_bytes()
    assert cli("resume", "run")["status"] == "Completed" and len(alice.jobs) == 2
    assert "--yes" in cli.fails("resume", "run", "--steps", 8, code=2)
    assert "has done 6" in cli.fails("resume", "run", "--steps", 3, "--yes", code=2)
    assert cli("resume", "run", "--steps", 8, "--on", "here", "--push-to", "none")["current_step"] == 8
    assert "Resuming from step 6" in cli.err and len(alice.jobs) == 2


def test_a_job_outlives_its_follower_and_the_other_commands_work_on_it(cli, flags, alice, families, monkeypatch):
    base, endless = families("llama"), ["--steps", 10**8, "--save-every", 10**8, "--eval-every", 10**8]
    arguments = ["train", *flags, *endless, "--base", base, "--method", "lora", *ON, "--push-to", REPO, "--yes"]
    left = leave(cli, monkeypatch, *arguments, when=lambda: status("run").get("tokens_per_second"))
    assert left["status"] == "Training" and "tokens/s" in cli.err and "cost limit leaves" in cli.err
    assert rental.lacks_follower(Run("run")) and lifecycle.status(Run("run"))["status"] == "Training"
    assert "in progress" in cli.fails("delete", "run")
    assert "Stop it first" in cli.fails("resume", "run", "--steps", 5)
    assert "already holds a run" in cli.fails(*arguments)

    stopped = cli("stop", "run")
    assert stopped["status"] == "Stopped" and stopped["current_step"] >= left["current_step"]
    assert f"The model is in {Path('run/model').resolve()}." in stopped["message"]
    assert [job.stage for job in alice.jobs] == ["COMPLETED"] and not parcels(alice)
    assert read("run/model/adapter_config.json")["base_model_name_or_path"] == str(base)
    for more in ([], ["--checkpoint"]):
        monkeypatch.setattr("sys.stdin", io.StringIO("The value\n"))
        assert cli.text("chat", "--base", "run", "--max-new-tokens", 3, *more)
    assert cli("delete", "run")["left"] == []


def test_at_its_limit_a_job_stops_by_itself_and_removes_the_data_with_nobody_following(cli, flags, alice, monkeypatch):
    monkeypatch.setattr(follow, "working_seconds", lambda seconds: 0)
    monkeypatch.setenv("OPENLLM_RUNS_DIR", ".")
    leave(cli, monkeypatch, "train", *flags, *ON, "--yes", "--max-cost", 0.2)
    wait_for(lambda: alice.jobs[0].finished_at)
    repo = alice.repos["dataset", parcels(alice)[0]]
    assert alice.jobs[0].spec["timeoutSeconds"] == 900 and alice.jobs[0].stage == "COMPLETED"
    assert not any("inputs.zip" in repo.trees[sha] for sha in repo.history["main"])
    [listed] = cli("runs")
    assert listed["status"] == "Stopped" and "cost limit" in listed["message"] and not parcels(alice)
    assert "--yes" in cli.fails("resume", "run", code=2) and len(alice.jobs) == 1


def test_nothing_is_sent_or_rented_without_consent(cli, flags, alice, monkeypatch):
    assert "--yes" in cli.fails("train", *flags, *ON, code=2) and "limit is $1.60" in cli.err
    plan = cli("plan", *flags, *ON, "--max-cost", 4)
    assert plan.items() >= {"dollars_per_hour": 0.8, "max_cost": 4, "max_seconds": 5 * 3600}.items()
    with pytest.raises(openllm.UsageError, match="--yes"):
        openllm.train(base=flags[1], data=flags[3], on="l4x1")
    Path("spend.json").write_text('{"on": "l4x1", "yes": true}')
    assert "no setting" in cli.fails("train", *flags, "--config", "spend.json", code=2)
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("\nyes\n"))
    answers.isatty = lambda: True
    assert "Nothing was uploaded" in cli.fails("train", *flags, *ON) and "[y/N]" in cli.err
    assert has_sent_nothing(alice)
    alice.holds_jobs = True
    assert leave(cli, monkeypatch, "train", *flags, *ON)["status"] == "Preparing" and len(alice.jobs) == 1


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (["--on", "l5"], "l4x1 ($0.80)"),
        (["--on", "here"], "are for a Job"),
        (["--max-cost", 0.05], "at least 0.14"),
        (["--data", "missing.txt"], "no file or folder"),
        (["--base", "alice/missing"], "does not exist"),
        (["--seq-len", 10**5], "context"),
        (["--stage", "dpo"], "needs prompt, chosen"),
        (["--device", "cpu"], "does not suit"),
        (["--on", "t4-small", "--precision", "bf16"], "no bf16"),
        (["--teacher", "http://localhost:8080/v1"], "cannot reach"),
        (["--push-to", "lemms/openllm-small-extended-7k"], "holds another model"),
        (["--push-to", "alice/open", "--public"], "could not keep its checkpoints"),
        (["--push-to", "bob/model"], "bob"),
    ],
)
def test_what_would_fail_there_is_refused_here(cli, flags, alice, wrong, words):
    Path("blank").mkdir()
    alice.add("model", "alice/open", Path("blank"))
    assert cli.run("train", *flags, *ON, "--yes", *wrong) in (1, 2) and words in cli.err.splitlines()[-1]
    assert has_sent_nothing(alice)


def test_a_base_that_cannot_fit_is_refused(cli, flags, alice, monkeypatch):
    monkeypatch.setattr("openllm.commands.jobs.checks.weights_in", lambda files: 7 * 10**9)
    assert "--method lora" in cli("plan", *flags, *ON)["warnings"][0]
    monkeypatch.setattr("openllm.commands.jobs.checks.weights_in", lambda files: 70 * 10**9)
    assert "The base alone takes 140 GB" in cli.fails("plan", *flags, *ON)


def test_a_sign_in_needs_the_scope_for_jobs(cli, flags, alice, monkeypatch):
    alice.scopes["alice"] = ["write-repos", "contribute-repos"]
    monkeypatch.setenv("HF_TOKEN", "oauth-alice")
    assert "may not start Jobs" in cli.fails("train", *flags, *ON, "--yes") and has_sent_nothing(alice)
    alice.scopes["alice"].append("jobs")
    alice.holds_jobs = True
    leave(cli, monkeypatch, "train", *flags, *ON, "--yes")
    cli("stop", "run")
    repo = alice.repos["dataset", parcels(alice)[0]]  # which such a token may not delete
    assert [list(repo.trees[sha]) for sha in repo.history["main"]] == [[".gitattributes"]]


def test_only_what_the_run_reads_is_sent_and_the_token_is_a_secret(cli, flags, alice, notes_text, monkeypatch):
    Path("notes").mkdir()
    Path("notes/kept.md").write_text("\n\n".join(notes_text[:40]))
    Path("notes/diary.md").write_text("Not for the model.")
    Path("quiz.csv").write_text("question,answer\nWhich?,That\n")
    alice.holds_jobs = True
    more = ["--data", "notes", "--exclude", "diary.md", "--quiz", "quiz.csv"]
    leave(cli, monkeypatch, "train", *flags[:2], *TINY, *more, *ON, "--yes")
    files, [job] = in_parcel(alice), alice.jobs
    names = zipfile.ZipFile(io.BytesIO(files["inputs.zip"])).namelist()
    assert [name for name in names if not name.startswith("0/")] == ["1/notes/kept.md", "2/quiz.csv"]
    assert alice.repos["dataset", parcels(alice)[0]].private
    assert not any(str(Path.cwd()).encode() in content for content in files.values())
    package = zipfile.ZipFile(io.BytesIO(files["package.zip"]))
    assert package.read("openllm/__init__.py") == Path(openllm.__file__).read_bytes()
    assert job.spec.pop("secrets") == {"HF_TOKEN": "write-alice"} and "write-alice" not in json.dumps(job.spec)
    assert not any(b"write-alice" in path.read_bytes() for path in Path("run").iterdir() if path.is_file())


def test_data_is_not_sent_to_a_repo_that_comes_out_public(cli, flags, alice, monkeypatch):
    def create_repo(request, wanted, real=Handler.create_repo):
        real(request, wanted | {"private": False, "visibility": "public"})

    monkeypatch.setattr(Handler, "create_repo", create_repo)
    assert "is public" in cli.fails("train", *flags, *ON, "--yes")
    assert not alice.jobs and not alice.blobs and not parcels(alice) and status("run")["status"] == "Failed"


def test_without_credit_nothing_is_left_on_the_hub(cli, flags, alice):
    alice.without_credit.add("alice")
    for _ in range(2):  # the folder can be used again
        assert "asks for payment" in cli.fails("train", *flags, *ON, "--yes")
    assert not parcels(alice) and status("run")["status"] == "Failed"


def test_a_lost_reply_does_not_start_a_second_job(cli, flags, alice, monkeypatch):
    def start_job(*arguments, real=Handler.start_job):
        with pytest.raises(Reply):
            real(*arguments)
        raise refusal(504, "Gateway timeout")

    monkeypatch.setattr(Handler, "start_job", start_job)
    alice.holds_jobs = True
    assert leave(cli, monkeypatch, "train", *flags, *ON, "--yes")["job_url"].endswith(alice.jobs[0].id)
    assert len(alice.jobs) == 1


def test_ctrl_c_cancels_a_job_that_has_not_begun(cli, waiting, alice, monkeypatch):
    presses = [signal.SIGINT]
    each_look(monkeypatch, lambda: presses and signal.raise_signal(presses.pop()))
    stopped = cli("resume", "run")
    assert (stopped["status"], stopped["dollars"], waiting.stage) == ("Stopped", 0, "CANCELED") and not parcels(alice)


def test_a_second_ctrl_c_cancels_a_job_at_once(cli, waiting, alice, monkeypatch):
    waiting.stage, presses = "RUNNING", [signal.SIGINT] * 2
    each_look(monkeypatch, lambda: presses and signal.raise_signal(presses.pop()))
    assert cli.run("resume", "run") == 130
    assert waiting.stage == "CANCELED" and status("run")["status"] == "Stopped" and not parcels(alice)


def test_a_job_that_does_not_heed_a_stop_is_cancelled(cli, waiting, monkeypatch):
    waiting.stage = "RUNNING"
    monkeypatch.setattr(follow, "STOP_SECONDS", -1)
    assert cli("stop", "run")["status"] == "Stopped" and waiting.stage == "CANCELED"


@pytest.mark.parametrize(("stage", "seconds", "words"), [("CANCELED", 60, "cancelled"), ("ERROR", 7000, "cost limit")])
def test_no_job_follows_one_that_was_cancelled_or_used_up_the_limit(cli, waiting, alice, stage, seconds, words):
    waiting.end(stage, after_seconds=seconds)
    assert words in cli("resume", "run")["message"] and len(alice.jobs) == 1 and not parcels(alice)


def test_jobs_that_keep_dying_are_given_up_and_a_listing_starts_none(cli, waiting, alice, monkeypatch):
    monkeypatch.setenv("OPENLLM_RUNS_DIR", ".")
    waiting.end("ERROR", "No such image", after_seconds=30)
    assert cli("runs")[0]["status"] == "Interrupted" and len(alice.jobs) == 1
    each_look(monkeypatch, lambda: alice.jobs[-1].end("ERROR", "No such image", after_seconds=30))
    assert "No such image" in cli.fails("resume", "run")
    assert [job.spec["timeoutSeconds"] for job in alice.jobs] == [7200, 7140, 7080] and not parcels(alice)


def test_an_outage_or_another_account_does_not_lose_the_job(cli, waiting, alice, monkeypatch):
    monkeypatch.setenv("OPENLLM_HUB_PATIENCE_SECONDS", "0")
    alice.fail(f"/{waiting.id}", 503, times=2)
    assert leave(cli, monkeypatch, "resume", "run")["status"] == "Preparing" and "does not affect the Job" in cli.err
    monkeypatch.setenv("HF_TOKEN", "write-bob")
    assert "alice's" in cli.fails("stop", "run")
    assert rental.is_live(Run("run")) and len(alice.jobs) == 1 and parcels(alice)


def test_no_path_is_taken_from_the_parcel(cli, waiting, alice, notes):
    stored = json.loads(in_parcel(alice)["run/config.json"]) | {"data": ["/elsewhere"], "seed": 7}
    edited = in_parcel(alice) | {"run/config.json": json.dumps(stored).encode()}
    alice.repos["dataset", parcels(alice)[0]].commit("main", edited, "Edit")
    cli("stop", "run")
    assert read("run/config.json").items() >= {"data": [str(notes)], "seed": 7}.items()


def test_a_run_from_here_takes_its_checkpoint_to_a_job(cli, flags, alice, brief_samples):
    cli("train", *flags, "--output", "run")
    done = cli("resume", "run", "--steps", 8, "--on", "cpu-upgrade", "--yes")
    assert (done["status"], done["current_step"], done["published"]) == ("Completed", 8, True)
    assert "Resuming from step 6" in Path("run/train.log").read_text() and not parcels(alice)


def test_the_time_to_study_is_expected_for_documents_beside_rows_and_not_for_rows_alone(notes):
    Path("faq.csv").write_text("question,answer\nWho has berth 1?,Ida\n")

    def seconds(data, study):
        settings = Settings(data=[str(Path(it).resolve()) for it in data], study=study)
        return expected_seconds(settings, L4, Corpus.open(settings, 512), 10**8, 512, can_chat=True)

    assert seconds([notes, "faq.csv"], "auto") > seconds([notes, "faq.csv"], "off")
    assert seconds(["faq.csv"], "auto") == seconds(["faq.csv"], "off")


@pytest.mark.parametrize(
    ("settings", "expected", "max_cost", "minutes"),
    [({}, 0, 1.6, 120), ({}, 3 * 3600, 5.6, 420), ({}, 10**9, 19.2, 1440), ({"minutes": 24}, 0, 0.8, 60)],
)
def test_the_default_limit_follows_the_run(settings, expected, max_cost, minutes):
    offer = quote(Settings(**settings), L4, expected_seconds=expected)
    assert (offer.max_cost, offer.seconds) == (max_cost, 60 * minutes)
    assert quote(Settings(**settings), L4, offer.max_cost) == offer


def test_a_report_keeps_its_template_and_a_cut_one_is_passed_over():
    line = reports.as_line("status", {"message": Message("It is in {folder}.", folder="/job/run/model")}, "/job/run")
    message = reports.latest_in(["Installed", line, line[:-9]], "/home/run")["status"]["message"]
    assert (message, message.template) == ("It is in /home/run/model.", "It is in {folder}.")
