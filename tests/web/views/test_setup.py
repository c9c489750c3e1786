"""What the form suggests for a user's own files, and the questions that it lets them correct."""

import json
from pathlib import Path

import pytest

from openllm.settings import Settings
from openllm.study import store
from openllm.study.corrections import as_corrected
from openllm.web.form.bases import Hardware, suggested_base
from openllm.web.form.controls import from_control
from openllm.web.views.setup import choices, review
from tests.web.visiting import Visitor

pytestmark = pytest.mark.usefixtures("hub")
CHAT, PLAIN = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
RULES = "Boats pay a fee of 40 crowns for each night.\n\nThe keeper of the lighthouse is called Oda.\n"


@pytest.fixture
def visitor(monkeypatch):
    monkeypatch.setenv("OPENLLM_AUTO_ESTIMATE", "0")
    monkeypatch.setattr(choices, "this_machine", lambda: Hardware(False, 16 * 10**9))
    return Visitor()


def test_the_aim_picks_the_base_and_holds_only_for_documents(visitor, monkeypatch):
    def shown():
        setup = visitor.setup()
        return setup.settings.base, setup.settings.study, setup.choices.asks_aim and setup.controls.aim

    assert visitor.setup().settings == Settings() and not visitor.setup().choices.asks_aim
    visitor.upload("rules.md", RULES)
    assert shown() == (CHAT, "auto", "on")
    assert (
        "135M-Instruct · about " in visitor.text() and "1.7B · needs 29.2 GB of memory · Apache 2.0" in visitor.text()
    )
    visitor.change({"form/base": "small"})
    assert shown() == ("small", "auto", "off")
    visitor.change({"form/values/study": "on"})
    assert shown() == ("small", "on", "on") and "This base cannot chat" in visitor.text()
    visitor.change({"form/base": None, "form/values/study": "off"})
    assert shown() == (PLAIN, "off", "off")
    with monkeypatch.context() as patched:
        patched.setattr(choices, "MOST_ON_CPU", 10)
        visitor.change({"form/values/study": None})
        assert shown() == (PLAIN, "auto", "off")

    visitor.change({"form/values/study": "on", "form/uploads": []})
    visitor.upload("pairs.jsonl", json.dumps({"prompt": "Is it?", "chosen": "Yes.", "rejected": "No."}))
    assert shown() == (CHAT, "auto", False)
    visitor.change({"form/source": "default"})
    assert visitor.setup().settings == Settings()


def test_a_teacher_is_left_out_when_the_aim_is_to_write(visitor):
    visitor.upload("rules.md", RULES)
    visitor.change({"form/values/teacher": "none", "unfolded/questions": True})
    assert visitor.setup().settings.teacher == "none" and "The questions that it will study" in visitor.text()
    visitor.change({"form/values/study": "off"})
    assert visitor.setup().settings.teacher == "auto" and "The questions that it will study" not in visitor.text()


def test_a_gpu_gets_the_largest_base_that_it_holds():
    names = [suggested_base("answer", Hardware(True, size * 10**9)).name.split("/")[1] for size in (2, 8, 15, 80)]
    assert names == ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "Qwen3-0.6B", "Qwen3-0.6B"]


def test_a_file_that_is_no_quiz_is_refused_before_start(visitor):
    visitor.upload("rules.md", RULES)
    visitor.change({"form/quiz": [visitor.put("more.md", RULES)]})
    assert "more.md is no quiz" in visitor.click("start")


def test_changed_questions_outlast_another_upload_and_never_lapse_in_silence(visitor, monkeypatch):
    def reviewed():
        visitor.setup().review.job.ended.wait()
        return visitor.setup().review

    visitor.upload("rules.md", RULES)
    visitor.change({"form/values/teacher": "none"})
    visitor.click("write_questions")
    fee, keeper = reviewed().facts
    visitor.change({f"form/edits/{fee.id}": "", f"form/edits/{keeper.id}": "The keeper is Bo."})
    visitor.upload("fuel.md", "Diesel is sold on Tuesday behind the old mill.")
    given = reviewed().for_run()
    rows = as_corrected(store.question_on(line) for line in Path(given.data[-1]).read_bytes().splitlines())
    assert {it.answers[0] for it in rows} == {"The keeper is Bo.", "Diesel is sold on Tuesday behind the old mill."}
    assert given.study == "on" and "are not used" not in visitor.text()

    monkeypatch.setattr(review.Review, "job", visitor.setup().review.job)  # spares a third command
    visitor.change({"form/uploads": visitor.form.uploads[1:]})
    visitor.setup()
    assert "are not used: 2." in visitor.text()


def test_the_sample_changes_no_expert_setting(visitor):
    visitor.change({"form/source": "sample"})
    assert visitor.setup().controls.changed_count == 0


@pytest.mark.parametrize(("typed", "meant"), [("0,001", "0.001"), ("1,5e-4", "1.5e-4"), ("1,000", "1,000")])
def test_a_decimal_comma_is_taken_where_it_can_be_nothing_else(typed, meant):
    assert from_control("learning_rate", typed) == meant


def test_the_questions_of_rows_beside_the_documents_count_toward_too_much_to_study(visitor, monkeypatch):
    monkeypatch.setattr(choices, "MOST_ON_CPU", 3 * len(RULES))
    visitor.upload("rules.md", RULES)
    assert visitor.setup().estimate.studies
    visitor.upload("faq.csv", "question,answer\n" + "".join(f"Which boat has berth {at}?,{at}\n" for at in range(20)))
    assert visitor.setup().preview.characters < choices.MOST_ON_CPU and not visitor.setup().estimate.studies


def test_a_file_that_outweighs_the_others_is_named_only_if_the_run_does_not_study(visitor):
    visitor.upload("rules.md", RULES)
    visitor.upload("faq.csv", "question,answer\nWho has berth 1?,Ida\n")
    assert visitor.setup().preview.report["warnings"] and "of the text, so the model" not in visitor.text()
    visitor.change({"form/values/study": "off"})
    assert "of the text, so the model" in visitor.text()
