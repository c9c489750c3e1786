import json
import shutil
from pathlib import Path

import pytest

import openllm
from openllm.study import curriculum, store
from openllm.study.corrections import correction, removal
from tests.study.test_runs import trained_on
from tests.support.commands import last_weights
from tests.support.runs import REPO, stop_at

pytestmark = pytest.mark.usefixtures("hub", "brief_samples")


def written(documents):
    openllm.study(documents, "rows.jsonl", teacher="none")
    return [question for group in store.read(Path("rows.jsonl")).values() for question in group]


def save(name, questions):
    Path(name).write_text("".join(json.dumps(it.as_row()) + "\n" for it in questions))


def test_a_passage_whose_questions_were_removed_is_not_studied_nor_in_an_update(cli, chat_base, documents):
    save("changes.jsonl", [removal(it) for it in written(documents) if "Diesel" in it.passage])
    for data in (["changes.jsonl"], ["rows.jsonl", "changes.jsonl"]):
        answers = {answer for _, answer in trained_on(base=str(chat_base), data=[str(documents), *data])}
        assert "Dogs on the pier must wear a red collar." in answers
        assert not [it for it in answers if "Diesel" in it or "spill" in it or it == "-"]
    flags = ("--data", documents, "rows.jsonl", "changes.jsonl", "--teacher", "none", "--anchor", 0, "--steps", 1)
    status = cli("train", "--base", chat_base, *flags, "--output", "run")
    assert "of the text" not in str(status.get("warnings"))
    assert not [it for _, it in trained_on(base="run/model", data=[str(documents)]) if "Diesel" in it]


def test_the_last_correction_of_a_question_is_its_only_answer_and_is_studied_in_full(chat_base, documents):
    asked = next(it.text for it in written(documents) if "Oda" in it.answers[0])
    save("changes.jsonl", [correction(asked, "Bo"), correction(asked, "Ida"), correction("Why?", "I do not know.")])
    pairs = trained_on(base=str(chat_base), data=[str(documents), "changes.jsonl"])
    answers = [answer for _, answer in pairs]
    assert (answers.count("Bo"), answers.count("Ida")) == (0, curriculum.ROUNDS)
    assert answers.count("I do not know.") == curriculum.ROUNDS and (asked, "Ida") in pairs
    assert all(len(question.split()) > 2 for question, answer in pairs if answer == "Ida")


def test_the_verdict_says_whether_a_correction_took(cli, chat_base, documents):
    save("changes.jsonl", [correction("Who sells the fish?", "Ida")])
    flags = ("--data", documents, "changes.jsonl", "--teacher", "none", "--anchor", 0, "--steps", 1)
    status = cli("train", "--base", chat_base, *flags, "--output", "run")
    assert status["corrected_quiz"] == 0 and "Of 1 that you corrected, and it studied, it answers 0" in cli.err


def test_an_update_on_the_documents_alone_keeps_the_corrections(cli, chat_base, documents):
    asked = next(it.text for it in written(documents) if "Oda" in it.answers[0])
    save("changes.jsonl", [correction(asked, "Ida"), correction("When is diesel for sale?", "On Friday.")])
    flags = ("--data", documents, "changes.jsonl", "--teacher", "none", "--anchor", 0, "--steps", 1)
    cli("train", "--base", chat_base, *flags, "--output", "run")
    pairs = trained_on(base="run/model", data=[str(documents)])
    assert {(asked, "Ida"), ("When is diesel for sale?", "On Friday.")} <= set(pairs)
    assert {answer for question, answer in pairs if question == asked} <= {"Ida"}


def test_a_corrected_run_resumes_from_the_hub_alone(cli, alice, chat_base, documents, monkeypatch):
    asked = next(it.text for it in written(documents) if "Oda" in it.answers[0])
    save("changes.jsonl", [correction(asked, "Ida"), correction("When is diesel for sale?", "On Friday.")])
    inputs = ("--base", chat_base, "--data", documents, "changes.jsonl")
    flags = (*inputs, "--teacher", "none", "--anchor", 0, "--steps", 3)
    cli("train", *flags, "--output", "whole")
    stop_at(cli, monkeypatch, 1, "train", *flags, "--push-to", REPO, "--output", "run")
    shutil.rmtree("run")
    cli("resume", REPO, *inputs, "--output", "again")
    assert last_weights("again") == last_weights("whole")
