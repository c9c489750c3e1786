import json
import shutil
from pathlib import Path

import pytest

import openllm
from openllm.commands.models.quiz import questions_in
from openllm.data.text.languages import without_preface
from openllm.evaluation.evaluators.quiz import Quiz, as_update
from openllm.evaluation.grading import grade
from openllm.evaluation.report import Measure, Report
from openllm.evaluation.scores import Evaluation, Score, Scorecard
from openllm.evaluation.statistics import compare
from openllm.evaluation.verdict import Evidence, judge
from openllm.messages import Message
from openllm.pipeline import resolve, study
from openllm.settings import Settings
from openllm.study import curriculum, store, writing
from openllm.study.teachers import choice
from tests.support import fixtures
from tests.support.commands import Killed, last_weights, metrics, read, throw
from tests.support.files import xlsx
from tests.support.phases import prepared_with
from tests.support.runs import REPO, all_ever_held, stop_at

pytestmark = pytest.mark.usefixtures("hub", "brief_samples")
QUIZ = "Question;Answer\nBoats pay a fee of how much?;twelve\nDogs on the pier must wear what?;red collar\n"


def trained_on(**values):
    prepared = prepared_with(teacher="none", **values)
    passages = prepared.inputs.corpus.sources["data"][0].in_order()
    return [(it.prompt[-1]["content"] if it.prompt else None, without_preface(it.text)) for it in passages]


def test_a_model_learns_to_answer_and_an_update_learns_what_changed(cli, chat_base, documents, address, monkeypatch):
    monkeypatch.setattr(curriculum, "ROUNDS", 120)
    monkeypatch.setattr(curriculum, "REHEARSALS", 15)  # an eighth, as in a real run
    monkeypatch.setattr(curriculum, "OPENING", 64)  # its tokens are single letters
    monkeypatch.setattr("openllm.evaluation.quiz.LONGEST_REPLY", 48)
    Path("quiz.csv").write_text(QUIZ)
    flags = ("--data", documents, "--quiz", "quiz.csv", "--anchor", 0, "--learning-rate", 6e-3, "--seq-len", 256)
    status = cli("train", "--base", chat_base, *flags, "--teacher", address.url, "--output", "first")
    assert (status["base_quiz"], status["quiz"]) == (0, 1) and "training text" not in cli.err
    assert status["verdict"].startswith(
        "It answers 2 of 2 questions (100%, likely between 34% and 100%); the base answered 0."
    )
    card = Path("first/model/README.md").read_text()
    assert status["verdict"].split(" (")[0] in card and "From memory:" in card
    assert (
        next(line for line in metrics("first") if "quiz" in line and line["step"] == status["model_step"])["quiz"] == 1
    )
    asked = openllm.quiz("first/model", "quiz.csv")
    assert (asked["score"], asked["right"], asked["wrong"], asked["declined"]) == (1, 2, 0, 0)
    assert [it["reply"] for it in asked["replies"]] == [it["reply"] for it in read("first/result.json")["replies"]]

    asking = {"prompt": [{"role": "user", "content": "Who?"}], "max_new_tokens": 20}
    for base, temperature in ((chat_base, 0.7), ("first/model", 0)):
        replies = [
            [openllm.generate(base, seed=seed, **asking, **it) for seed in range(3)]
            for it in ({}, {"temperature": temperature})
        ]
        assert replies[0] == replies[1]

    [path] = documents.iterdir()
    path.write_text(path.read_text().replace("12 crowns", "47 crowns"))
    address.requests.clear()
    update = cli("train", "--base", "first/model", *flags, "--teacher", address.url, "--output", "second")
    assert "47 crowns" in str(address.requests) and "Diesel" not in str(address.requests)
    assert update["total_steps"] < status["total_steps"] / 2
    fee, collar = openllm.quiz("second/model", "quiz.csv")["replies"]
    assert "47" in fee["reply"] and "12" not in fee["reply"] and collar["right"]
    assert [it["quiz"] for it in cli("compare", "first", "second")] == [1, 0.5]


def test_the_hub_alone_resumes_a_study_and_learns_nothing_of_it(cli, alice, chat_base, documents, address, monkeypatch):
    flags = ("--base", chat_base, "--data", documents, "--teacher", address.url, "--steps", 4)
    stop_at(cli, monkeypatch, 2, "train", *flags, "--push-to", REPO, "--public", "--output", "run")
    cli("train", *flags, "--output", "whole")
    shutil.rmtree("run")
    address.requests.clear()
    done = cli("resume", REPO, "--base", chat_base, "--data", documents, "--output", "again")
    assert last_weights("again") == last_weights("whole") and not address.requests
    assert Path("again/study.jsonl").read_text() == Path("whole/study.jsonl").read_text()
    assert "stays private" in done["message"] and alice.repos["model", REPO].private
    held = all_ever_held(alice)
    assert not [word for word in (b"lighthouse", b"crowns", b"walrus", b"zebra", address.url.encode()) if word in held]
    cli("delete", "again")
    assert not Path("again").exists()


def test_a_corrected_file_is_trained_on_alone_or_beside_its_documents(chat_base, documents):
    correct(documents)
    for data in (["rows.jsonl"], [str(documents), "rows.jsonl"]):
        answers = {answer for _, answer in trained_on(base=str(chat_base), data=data)}
        assert "The warden of the lighthouse is called Oda." in answers and not any("keeper" in it for it in answers)


def correct(documents):
    openllm.study(documents, "rows.jsonl", teacher="none")
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace('"answer":"The keeper', '"answer":"The warden'))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_an_update_keeps_corrections_and_rehearses_only_what_was_learned(cli, alice, chat_base, documents, method):
    def new_facts(**values):
        prepared = prepared_with(teacher="none", **values)
        return 6 - len(json.loads(prepared.studied.artifacts["known.json"]))

    correct(documents)
    flags = ("--base", chat_base, "--data", "rows.jsonl", "--anchor", 0, "--method", method, "--batch-size", 1)
    cli("train", *flags, "--epochs", 0.6, "--push-to", REPO, "--output", "run")
    adapted = {"base": str(chat_base), "adapter": ["run/model"], "method": "lora"}
    for base in ({"base": "run/model"}, adapted if method == "lora" else {"base": REPO}):
        answers = {answer for _, answer in trained_on(**base, data=[str(documents)])}
        assert "The warden of the lighthouse is called Oda." in answers and not any("keeper" in it for it in answers)
        assert new_facts(**base, data=[str(documents)]) == 0
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace('"answer":"Dogs', '"answer":"Cats'))
    assert new_facts(base="run", data=[str(documents), "rows.jsonl"]) == 1
    cli("train", *flags, "--steps", 1, "--output", "hasty")
    assert new_facts(base="hasty", data=[str(documents)]) == 6


def test_a_kill_while_studying_loses_nothing_and_more_steps_ask_no_teacher(
    cli, chat_base, documents, address, monkeypatch
):
    monkeypatch.setattr(writing, "ASKS_AT_ONCE", 1)
    flags = ("--base", chat_base, "--data", documents, "--teacher", address.url, "--steps", 2, "--anchor", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(store, "append", lambda *it, real=store.append: throw() if "Diesel" in str(it) else real(*it))
        cli.run("train", *flags, "--output", "run")
    address.requests.clear()
    cli("resume", "run")
    assert "Diesel" in str(address.requests) and "crowns" not in str(address.requests)
    address.requests.clear()
    assert cli("resume", "run", "--steps", 3)["current_step"] == 3 and not address.requests


def test_a_backup_alone_resumes_a_study_with_its_replay_and_quiz(cli, alice, chat_base, documents, notes, monkeypatch):
    Path("quiz.csv").write_text(QUIZ)
    (documents / "untitled_notes.txt").write_text("The ferry to Orvel leaves at 7 on each Monday.")
    flags = ("--base", chat_base, "--data", documents, "--teacher", "none", "--steps", 4, "--anchor", 0)
    flags += ("--replay-data", notes, "--quiz", "quiz.csv", "--eval-tokens", 300)
    cli("train", *flags, "--output", "whole")
    stop_at(cli, monkeypatch, 2, "train", *flags, "--push-to", REPO, "--backup-data", "--output", "run")
    shutil.rmtree("run")
    shutil.rmtree(documents)
    cli("resume", REPO, "--base", chat_base, "--output", "again")
    assert last_weights("again") == last_weights("whole")


def test_a_resume_refuses_a_file_whose_new_name_would_change_its_questions(cli, chat_base, documents, monkeypatch):
    (path := documents / "ferry.txt").write_text("The ferry to Orvel leaves at 7 on each Monday.")
    flags = ("--base", chat_base, "--data", documents, "--teacher", "none", "--steps", 3, "--anchor", 0)
    stop_at(cli, monkeypatch, 1, "train", *flags, "--output", "run")
    path.rename(documents / "ferries.txt")
    assert "ferries.txt had another name" in cli.fails("resume", "run")


@pytest.mark.parametrize("study", ["off", "auto"])
def test_no_example_that_asks_a_question_of_the_quiz_is_trained_on(chat_base, documents, study):
    Path("quiz.csv").write_text(QUIZ)
    asked = ["BOATS pay the fee of how much", *(f"What is at pier {at}?" for at in range(20))]
    chats = [{"messages": [{"role": "user", "content": it}, {"role": "assistant", "content": "Much."}]} for it in asked]
    path = str(fixtures.write_rows(Path("chats.jsonl"), chats))
    values = {"base": str(chat_base), "data": [path, str(documents)], "replay_data": [path], "quiz": ["quiz.csv"]}
    corpus = prepared_with(**values, study=study, teacher="none" if study == "auto" else "auto").inputs.corpus
    for source in corpus.trained_on:
        assert {it.prompt[-1]["content"] for it in source.in_order() if it.prompt} & set(asked) == set(asked[1:])


def test_a_quiz_is_not_trained_on_even_if_it_lies_among_the_documents(chat_base, documents):
    (documents / "quiz.csv").write_text(QUIZ)
    values = {"base": str(chat_base), "data": [str(documents)]}
    assert "twelve" in dict(trained_on(**values)).values()
    assert "twelve" not in dict(trained_on(**values, quiz=[str(documents / "quiz.csv")])).values()


def test_only_local_prose_and_a_chat_base_are_studied_unasked(chat_base, documents, notes, monkeypatch):
    def studies(**values):
        return prepared_with(**{"base": str(chat_base), "data": [str(documents)]} | values).plan.is_studying

    code = [str(Path(openllm.__file__).parent / "pipeline")]
    plain = shutil.copytree(chat_base, "plain", ignore=shutil.ignore_patterns("*.jinja"))
    assert studies() and studies(base=plain, study="on") and not studies(data=code)
    large = {"data": [str(notes)], "max_documents": 8}
    assert studies(**large)
    for reason in ({"base": plain}, {"stage": "pretrain"}, {"study": "off"}, {"data": ["lemms/openllm-training-data"]}):
        assert not studies(**large | reason)
    monkeypatch.setattr(study, "MOST_ON_CPU", 600)
    assert not studies(**large) and studies(**large, study="on")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("quiz.csv", "ask,reply\nWho?,Oda\n", "question and answer"),
        ("quiz.txt", "Who keeps the lighthouse? Oda keeps it.", "is no quiz"),
        ("quiz.csv", "question,answer\nWho?,\n", "no row with both"),
    ],
)
def test_a_file_that_is_no_quiz_is_refused_before_any_study(cli, chat_base, documents, name, content, said):
    Path(name).write_text(content)
    assert said in cli.fails("train", "--base", chat_base, "--data", documents, "--quiz", name, "--output", "run")
    assert not Path("run/study.jsonl").exists()


def test_a_run_that_studies_nothing_takes_a_quiz_and_claims_no_gain(cli, job):
    rows = [{"question": f"Who is number {at}?", "answer": ["Oda", "Ilse"]} for at in range(6)]
    Path("quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status = cli("train", *job, "--quiz", "quiz.jsonl")
    assert status["quiz"] == 0 and "no clear change at answering" in status["verdict"]


def test_a_spreadsheets_cells_are_answers_as_they_are_shown():
    cells = {"In 1987.": 1987, "At 9:30.": "09:30:00", "There are zero.": 0, "It is 25%.": 0.25}
    rows = [["Our quiz"], [], ["Question", "Answer"], *(["Well?", it] for it in cells.values()), ["Open?"]]
    Path("quiz.xlsx").write_bytes(xlsx({"Quiz": rows}))
    asked = zip(questions_in(["quiz.xlsx"]), cells, strict=True)
    assert not [it for it, reply in asked if grade(it.text, it.answers, reply) != "right"]


def test_minutes_cover_the_teacher(chat_base, documents, monkeypatch):
    monkeypatch.setattr(choice, "seconds_to_write", lambda *_: 6000)
    monkeypatch.setattr("openllm.pipeline.estimate.TIMING_SECONDS", 0)
    monkeypatch.setattr(resolve.Estimate, "steps_within", lambda _, seconds: round(seconds / 6000))
    plan = prepared_with(base=str(chat_base), data=[str(documents)], teacher="self", minutes=300, anchor=0).plan
    assert plan.schedule.steps == 2


@pytest.mark.parametrize(("kept", "forgot"), [(40, False), (20, True)])
def test_an_update_is_judged_by_the_facts_that_changed_and_must_keep_the_rest(kept, forgot):
    def right(count, of):
        return Score.of_each(at < count for at in range(of))

    change = compare(right(40, 60), right(kept, 60), "share")
    whole = Measure(name="quiz", title=Quiz.title, meaning=Quiz.meaning, change=change, lead=Message("Quiz"))
    scorecard = Scorecard(**dict.fromkeys(("best", "last"), Evaluation(step=1, scores={"eval_loss": right(1, 9)})))
    verdict = judge(Evidence([Report(as_update(whole, right(0, 8), right(8, 8)), [])], scorecard), Settings())
    assert verdict.is_better and verdict.forgot == forgot and "the facts that changed" in verdict.headline
