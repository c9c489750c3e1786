"""What a click does to the form, without a browser."""

import json
import shutil
from pathlib import Path

import pytest

from openllm.runs.folder import Run
from tests.web.visiting import Visitor

pytestmark = pytest.mark.usefixtures("hub")


def load(visitor, values):
    return visitor.click("load_settings", upload=visitor.put("theirs.json", json.dumps(values)))


def test_a_settings_file_decides_neither_where_the_documents_go_nor_the_model():
    visitor = Visitor()
    theirs = {"teacher": "http://127.0.0.1:9/v1", "push_to": "bob/model", "public": True, "seed": 7}
    visitor.change({"form/publish": False})
    notice, form = load(visitor, theirs), visitor.form
    assert (form.publish, form.repo, form.values["seed"]) == (False, "", "7") and "Reset: " in notice
    assert form.values.get("teacher", "auto") == "auto" and not form.values.get("public")
    visitor.change({"form/values/teacher": theirs["teacher"]})
    load(visitor, theirs)
    assert visitor.form.values["teacher"] == theirs["teacher"]


def test_a_settings_file_changes_only_what_it_names_and_takes_no_upload_for_a_path():
    Path("docs").mkdir()
    visitor = Visitor()
    visitor.upload("notes.txt", "Some words.")
    visitor.change({"form/base": "demo", "form/values/seed": "3", "form/values/clip": "2"})
    before = visitor.form
    load(visitor, {"epochs": 2, "clip": 1})
    assert visitor.form == before.model_copy(update={"length": "epochs", "values": {"seed": "3", "epochs": "2"}})

    assert "upload docs, quiz.csv." in load(visitor, {"data": ["docs"], "quiz": ["quiz.csv"]})
    assert (visitor.form.source, visitor.form.uploads, visitor.form.values["quiz"]) == ("upload", before.uploads, "")
    visitor.upload("docs", "Other words.")
    assert load(visitor, {"data": ["docs"]}) == "Loaded theirs.json."
    assert [Path(it).name for it in visitor.form.uploads] == ["docs"]


def test_continuing_drops_the_stage_and_a_deleted_run_cannot_be_started_from(cli, job, brief_samples):
    cli("train", *job, "--steps", 1, "--output", "runs/first")
    visitor = Visitor()
    visitor.upload("notes.txt", "Some words.")
    visitor.change({"form/values/stage": "dpo"})
    assert "needs a table with the columns" in visitor.click("start")
    assert "Reset: “Stage”" in visitor.click("go_on", run="first")
    assert visitor.setup().settings.base == str(Run("runs/first").model)
    shutil.rmtree("runs/first")
    assert "“Base model” is from a run that is not here any more" in visitor.click("start") and not Run.all()


def test_taking_a_runs_settings_keeps_the_files_and_the_edits_on_the_form(cli, job, brief_samples):
    cli("train", *job, "--steps", 1, "--output", "runs/first")
    visitor = Visitor()
    visitor.upload("notes.txt", "Some words.")
    visitor.change({"form/edits/abc": "Other words."})
    before = visitor.form
    visitor.click("reuse", run="first")
    assert (visitor.form.uploads, visitor.form.edits) == (before.uploads, {"abc": "Other words."})
    assert visitor.form.values["steps"] == "1"


def test_a_repo_of_someone_else_is_not_promised(alice):
    alice.orgs |= {"acme": {"alice": "write"}, "library": {"alice": "read"}}
    visitor = Visitor()
    for owner in ("bob", "library"):
        visitor.change({"form/repo": f"{owner}/model"})
        assert f"cannot write to the repos of {owner}. Begin the name with one of: alice, acme." in visitor.click(
            "start"
        )
        assert "the model goes to" not in visitor.text()
    assert not Run.all()
