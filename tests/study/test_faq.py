"""The user's own questions beside their documents."""

from collections import Counter
from pathlib import Path

import pytest

from openllm.data.schemas.questions import Question
from openllm.messages.notices import heard_by
from openllm.pipeline import study
from openllm.study.corrections import correction, with_corrections
from openllm.study.curriculum import FAQ_ROUNDS, OTHER_EPOCHS
from openllm.study.documents import material_in
from openllm.study.quiz_set import divide
from openllm.study.spelling import wording_of
from tests.support.fixtures import write_rows
from tests.support.phases import prepared_with

GATE = "The gate opens at 6."
WRITTEN = Question("When does the gate open?", (GATE,), "a.md", GATE, "Harbour", "6")


def faq(text, answer):
    return material_in([Question(text, (answer,)).as_passage()]).faq


def answers(divided):
    return [it.answers[0] for group in (*divided.facts, divided.unanswered, divided.faq) for it in group]


@pytest.mark.usefixtures("hub")
def test_each_is_studied_with_the_users_answer_and_one_with_a_system_prompt_stays_as_it_is(chat_base, documents):
    rows = [
        {"question": "Who is the keeper of the lighthouse here?", "answer": "Oda."},
        {"question": "Where is the ferry now?", "answer": "We do not know."},
        {"question": "What is a beetle?", "answer": "INSECT", "system": "Shout."},
    ]
    data = [str(documents), str(write_rows(Path("faq.jsonl"), rows))]
    lessons = list(
        prepared_with(base=str(chat_base), data=data, teacher="none").inputs.corpus.sources["data"][0].in_order()
    )
    counts = Counter(it.text for it in lessons)
    assert counts["From memory: Oda."] == counts["From memory: We do not know."] == FAQ_ROUNDS
    assert counts["INSECT"] == OTHER_EPOCHS
    wordings = {it.prompt[-1]["content"] for it in lessons if it.text == "From memory: Oda."}
    assert all(set(rows[0]["question"].lower()[:-1].split()) <= set(it.lower().rstrip("?").split()) for it in wordings)
    assert rows[0]["question"] in wordings and len(wordings) > 2 and not any(it.startswith(":") for it in wordings)


def test_it_replaces_a_teachers_question_that_asks_the_same():
    assert answers(divide([WRITTEN], [], faq("when does the gate open", "At 7."))) == ["At 7."]


def test_it_leaves_a_teachers_question_that_names_a_subject():
    named = WRITTEN._replace(text=f"Harbour: {WRITTEN.text}")
    assert answers(divide([named], [], faq(WRITTEN.text, "At 7."))) == [GATE, "At 7."]


def test_no_question_like_it_is_held_out():
    [held_out] = divide([WRITTEN], []).held_out
    assert not divide([WRITTEN], [], faq(f"{wording_of(held_out)} exactly?", GATE)).held_out


def test_one_with_tools_is_a_conversation():
    row = Question("Which gate?", ("Two.",)).as_passage({"tools": [{"type": "function", "function": {"name": "f"}}]})
    assert material_in([row]).others == [row]


def test_what_it_answers_is_not_declined():
    declined = WRITTEN._replace(text="Has the Harbour a sauna?", answers=("The documents do not say.",), asked_for="")
    assert declined.answers[0] in answers(divide([WRITTEN, declined], []))
    assert answers(divide([WRITTEN, declined], [], faq("Where is the sauna?", "By the pier."))) == [
        GATE,
        "By the pier.",
    ]


@pytest.mark.parametrize("answer", ["At 8.", "We do not know yet."])
def test_a_correction_replaces_it_and_still_does_in_an_update(answer):
    corrected = correction(WRITTEN.text, answer)
    inherited = with_corrections({"gate": [WRITTEN], "correction": [corrected]})["gate"]
    for studied in ([WRITTEN, corrected], inherited):
        assert answers(divide(studied, [], faq(WRITTEN.text, "At 7."))) == [answer]


@pytest.mark.parametrize("dash", ["-", "\N{EN DASH}"])
def test_a_dash_as_its_answer_removes_the_question_wherever_it_stood_before(dash):
    other = WRITTEN._replace(text="At what hour can I come in?")
    rows = [row for answer in ("At 7.", dash, "At 8.") for row in faq(WRITTEN.text, answer)]
    assert divide([WRITTEN, other], [], rows[1:2]).facts == [[other]]
    assert divide([WRITTEN, other], [], rows).faq == rows[2:]


def test_a_correction_about_one_language_leaves_a_row_about_another():
    assert answers(divide([correction("Who made C++?", "Stroustrup.")], [], faq("Who made C?", "Ritchie."))) == [
        "Stroustrup.",
        "Ritchie.",
    ]


@pytest.mark.usefixtures("hub")
def test_the_run_counts_the_rows_that_it_studies_and_those_that_it_leaves_out(chat_base, documents, caplog):
    rows = [{"question": f"Who has berth {at}?", "answer": it} for at, it in enumerate(["Oda.", "-", "Ida."])]
    data = [str(documents), str(write_rows(Path("faq.jsonl"), rows))]
    with heard_by(caplog.handler):
        prepared_with(base=str(chat_base), data=data, teacher="none")
    assert "It also studies 2 rows" in caplog.text and "Left out: 1 row of yours" in caplog.text


@pytest.mark.usefixtures("hub")
def test_so_many_that_their_repeats_would_take_hours_turn_studying_off(chat_base, documents, monkeypatch):
    monkeypatch.setattr(study, "MOST_ON_CPU", 2 * sum(it.stat().st_size for it in documents.iterdir()))
    rows = [{"question": f"Who has berth {at}?", "answer": f"Boat {at}."} for at in range(study.MOST_ON_CPU // 20)]
    data = [str(documents), str(write_rows(Path("faq.jsonl"), rows))]
    assert prepared_with(base=str(chat_base), data=data[:1], teacher="none").plan.is_studying
    assert not prepared_with(base=str(chat_base), data=data).plan.is_studying
