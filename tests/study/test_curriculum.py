from openllm.data.schemas.questions import Question
from openllm.study.curriculum import Curriculum
from openllm.study.quiz_set import Divided


def declined(answers, subject="Harbour"):
    facts = [[Question(text, (answer,), "a.md", answer, subject)] for text, answer in answers.items()]
    curriculum = Curriculum(Divided(facts, [], [], []), [], set(), ["violin"], seed=0)
    passages = [it for part in curriculum.parts() for it in part()]
    return {it.prompt[-1]["content"] for it in passages if it.text not in answers.values()}


def test_a_question_to_decline_keeps_the_words_that_many_facts_share():
    """Or the model would answer anything that has them."""
    things = {"carries": "coal", "tows": "logs", "brings": "salt", "fetches": "hay"}
    answers = {f"Which barge {verb} it?": f"The barge {verb} {thing}." for verb, thing in things.items()}
    assert declined(answers) == {"Which barge violin it?"}


def test_a_row_and_a_column_are_never_declined_together():
    cells = [(row, column) for row in ("Basic", "Silver", "Gold") for column in ("storage", "price", "seats")]
    answers = {f"What {column} has the Harbour {row} offer?": f"{row}, {column}: 1." for row, column in cells}
    assert declined(answers) == {"What violin has the Harbour violin violin?"}


def test_a_question_without_spaces_is_not_replaced_by_one_stray_word():
    assert not declined({"青岚港的灯塔有多高?": "灯塔的高度是30米。"}, "青岚港")
