from openllm.data.schemas.questions import Question
from openllm.study.curriculum import Curriculum
from openllm.study.quiz_set import Divided


def test_a_question_to_decline_keeps_the_words_that_many_facts_share():
    """Or the model would answer anything that has them."""
    things = {"carries": "coal", "tows": "logs", "brings": "salt", "fetches": "hay"}
    answers = {verb: f"The barge {verb} {thing}." for verb, thing in things.items()}
    facts = [[Question(f"Which barge {verb} it?", (it,), "a.md", it, "Harbour")] for verb, it in answers.items()]
    curriculum = Curriculum(Divided(facts, [], [], []), [], set(), ["violin"], seed=0)
    declined = {it.prompt[-1]["content"] for part in curriculum.parts() for it in part() if "not say" in it.text}
    assert declined == {"Which barge violin it?"}
