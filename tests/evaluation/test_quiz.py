from openllm.data.schemas.questions import Question
from openllm.evaluation.evaluators.interface import Quizzes
from openllm.evaluation.evaluators.quiz import as_scores, reported
from openllm.evaluation.quiz import graded

DECLINE = "The documents do not say."


def test_declining_counts_only_where_the_documents_have_no_answer():
    quizzes = Quizzes([Question("Who keeps it?", ("Oda",))] * 2, unanswered=[Question("Who built it?", (DECLINE,))] * 2)
    replies = {name: graded(it, [DECLINE, "Oda does."]) for name, it in reported(quizzes).items() if it}
    assert {name: it.sums for name, it in as_scores(replies).items()} == {"quiz": [0, 1], "declined_unknown": [1, 0]}


def test_a_reply_that_only_holds_a_correction_does_not_follow_it():
    asked = [Question("Is there a fee?", ("No.",))] * 2
    replies = graded(asked, ["Yes, and there is no refund.", "No, there is none."])
    assert as_scores({"corrected_quiz": replies})["corrected_quiz"].sums == [0, 1]
