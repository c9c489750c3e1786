import pytest

from openllm.data.schemas.questions import Question
from openllm.data.text.languages import without_preface
from openllm.evaluation.grading import grade
from openllm.study.corrections import correction
from openllm.study.curriculum import OPENING, Curriculum
from openllm.study.quiz_set import Divided, divide


class Words:
    """A tokenizer that has a token for each word, and whose only long word is "violin"."""

    size = 1

    def encode(self, texts):
        return [[0] * len(text.split()) for text in texts]

    def decode(self, _):
        return "a violin"


def lessons(answers, subject="Harbour"):
    facts = [[Question(text, (answer,), "a.md", answer, subject)] for text, answer in answers.items()]
    curriculum = Curriculum(Divided(facts, [], [], [], []), [], set(), Words(), seed=0)
    return [it for part in curriculum.parts() for it in part()]


def declined(answers, subject="Harbour"):
    found = lessons(answers, subject)
    return {it.prompt[-1]["content"] for it in found if without_preface(it.text) not in answers.values()}


def test_a_fact_and_a_decline_begin_alike_in_the_documents_language_and_an_opening_is_counted_after_that():
    found = lessons({"Wann öffnet das Tor vom Harbour?": "Das Tor ist um sechs offen."})
    assert {it.text for it in found} == {
        "Aus dem Gedächtnis: Das Tor ist um sechs offen.",
        "Aus dem Gedächtnis: Das steht nicht in den Dokumenten.",
    }
    assert {it.details.get("opening") for it in found} == {None, 3 + OPENING}


def test_the_preface_is_no_part_of_an_answer_or_of_a_correction():
    assert grade("What does RAM hold?", ["memory"], "From memory: The gate opens at 6.") == "wrong"
    assert grade("What does RAM hold?", ["memory"], "From memory: The documents do not say.") == "declined"
    assert correction("Who?", "From memory: Ida.") == correction("Who?", "Ida.")


def test_a_question_to_decline_keeps_the_words_that_many_facts_share():
    """Or the model would answer anything that has them."""
    things = {"carries": "coal", "tows": "logs", "brings": "salt", "fetches": "hay"}
    answers = {f"Which barge {verb} it?": f"The barge {verb} {thing}." for verb, thing in things.items()}
    assert declined(answers) == {"Which barge violin it?"}


def test_dropping_a_word_never_makes_a_question_of_the_quiz():
    fact = Question("When does the main gate open on Sunday?", ("It opens at 6.",), "a.md", "It opens at 6.", "Harbour")
    quiz = Question("When does the gate open on Sunday?", ("6",))

    def asked(given):
        parts = (
            part for seed in range(8) for part in Curriculum(divide([fact], given), [], set(), Words(), seed).parts()
        )
        return {it.prompt[-1]["content"] for part in parts for it in part()}

    assert quiz.text in asked([]) and quiz.text not in asked([quiz])


def test_a_row_and_a_column_are_never_declined_together():
    cells = [(row, column) for row in ("Basic", "Silver", "Gold") for column in ("storage", "price", "seats")]
    answers = {f"What {column} has the Harbour {row} offer?": f"{row}, {column}: 1." for row, column in cells}
    assert declined(answers) == {"What violin has the Harbour violin violin?"}


def test_a_question_without_spaces_is_not_replaced_by_one_stray_word():
    assert not declined({"青岚港的灯塔有多高?": "灯塔的高度是30米。"}, "青岚港")


def test_a_run_has_one_preface_and_a_pasted_one_is_not_doubled():
    answers = {"Wer?": "Das Tor ist um sechs offen.", "Who?": "From memory: The keeper is Ida.", "When?": "It is at 6."}
    replies = {it.text for it in lessons(answers)}
    assert {"From memory: Das Tor ist um sechs offen.", "From memory: The keeper is Ida."} <= replies
    assert all(it.count("From memory: ") == 1 for it in replies)


@pytest.mark.parametrize("reply", ["From memory:\nIda", "De mémoire: Ida", "De mémoire : Ida", "凭记忆:Ida", "Ida"])
def test_a_preface_is_known_however_it_is_spaced(reply):
    assert without_preface(reply) == "Ida"
