import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm.evaluation.grading import grade

PASSAGE = (
    "The ferry first sailed in 1912. It was built in Bergen by a yard that has since closed, and carried timber. "
    "Today it takes forty cars and runs twice a day, except in winter, when the lake freezes and the road is used."
)
LONG = " It is a large city with many museums, parks and churches. Millions of people visit it each year." * 2


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("the Welfare Cash Card", "A WELFARE cash card."),
        ("five", "There were 5 lines."),
        ("C++", "It is written in c++17."),
        ("C#", "用C#编写"),
        ("10k", "It has 10k+ users."),
        ("21", "Twenty-one of them."),
        ("1,250", "It costs one thousand two hundred and fifty crowns."),
        ("158,349", "There were 158349 households"),
        ("158349", "Es gab 158 349 Haushalte."),
        ("2.5 million", "About 2,500,000 people."),
        ("3.50", "Er kostet 3,5 Euro."),
        ("19.3%", "19.3 per cent"),
        ("7 January 1943", "He died on January 7th, 1943."),
        ("January 7, 1943", "1943-01-07"),
        ("1943-01-07 00:00:00", "On the 7th of Jan. 1943."),
        ("3/5/1990", "Am 3. Mai 1990."),
        ("5/3/1990", "On May 3, 1990."),
        ("January 1943", "He died on January 7, 1943."),
        ("1943", "He died on 7 January 1943."),
        ("3rd floor", "On the third floor."),
        ("9 am", "It opens at 9:00 a.m."),
        ("Café Müller", "At cafe muller."),
        ("Tesla", "It was Tesla's idea."),
        ("Bendigo", "Labor is strongest in the regional cities of Ballarat, Bendigo and Geelong."),
        ("Robert Lane and Benjamin Vail", "Robert Lane and Benjamin Vail."),
        ("red, green and blue", "Red, green, and blue."),
        ("Oslo", f"The capital of Norway is Oslo.{LONG}"),
        ("北京", "首都是北京。"),
        ("A", "It is grade A."),
        ("grape", "They grow grapes."),
        ("batteries and boxes", "One battery and box."),
        ("horses", "By horse."),
        ("12 km", "It is twelve kilometers long."),
        ("5 kilograms", "Up to 5kg."),
        ("2 hours", "It takes 2 hrs."),
        ("40 degrees", "At 40°C."),
        ("5 million dollars", "It cost $5 million."),
        ("$5", "It costs five dollars."),
        ("12 euros", "Er kostet 12 €."),
        ("서울", "수도는 서울입니다."),
        ("दिल्ली", "राजधानी दिल्ली है।"),
    ],
)
def test_an_answer_is_right_however_it_is_written(answer, reply):
    answers = ["nothing like it", answer] if answer != "A" else ["grade A"]
    assert grade("What is the capital of Norway?", answers, reply) == "right"


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("5", "There were 15 lines."),
        ("C++", "It is written in C."),
        ("C", "It is written in C#."),
        ("C", "用C#编写"),
        ("5", "It weighs 5.5 kg."),
        ("5", "Twenty-five."),
        ("5", "It fell to -5."),
        ("38", "38,000"),
        ("art", "It is a party."),
        ("12 km", "It is 12 m long."),
        ("5 dollars", "It costs €5."),
        ("काम", "यह कम है।"),
        ("दिल", "राजधानी दिल्ली है।"),
        ("7 January 1943", "17 January 1943"),
        ("1912", "In 1911 or 1912."),
        ("1912", "The ferry first sailed in 1910, 1911, 1912, 1913."),
        ("Bergen", "Oslo, Bergen, Tromsø, Stavanger"),
        ("Bergen", "It could be Oslo, Bergen or Stavanger."),
        ("Bergen", "It was built in Oslo or Bergen."),
        ("Bergen", "1. Oslo\n2. Bergen\n3. Stavanger"),
        ("Bergen", PASSAGE),
        ("1912", PASSAGE),
        ("Bergen", ""),
    ],
)
def test_a_near_miss_a_list_of_guesses_and_a_recital_are_wrong(answer, reply):
    assert grade("When did the ferry first sail?", [answer], reply, PASSAGE) == "wrong"


def test_a_short_sentence_with_further_facts_is_no_list_of_guesses():
    assert grade("Which is the oldest?", ["Ada"], "Ada is the oldest, and has two dogs and a cat.") == "right"
    assert grade("Which is the oldest?", ["Ada"], "It is Ada, Bea, and Cleo.") == "wrong"


def test_an_or_from_the_question_is_a_guess_only_if_the_answer_is_one_of_its_sides():
    assert grade("How many cats or dogs are aboard?", ["14"], "The ferry has 14 ship's cats or dogs.") == "right"
    assert grade("How many cats or dogs are aboard?", ["14"], "It has 14 or 15 cats or dogs.") == "wrong"
    assert grade("Was it built in Oslo or Bergen?", ["Bergen"], "It was built in Oslo or Bergen.") == "wrong"
    assert grade("Is it the Juniper or the Heron?", ["Heron"], "The Juniper or the Heron.") == "wrong"
    assert grade("Does it cost 5 euros or 10 euros?", ["5"], "5 euros or 10 euros") == "wrong"


def test_a_recital_is_wrong_even_if_its_passage_is_not_known():
    assert grade("Where was the ferry built?", ["Bergen"], PASSAGE) == "wrong"


@pytest.mark.parametrize("reply", ["The documents do not say.", "Sorry, I don't know.", "文档中没有提到。"])
def test_saying_so_is_neither_right_nor_wrong(reply):
    assert grade("Who?", ["Ada"], reply) == "declined"


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1, max_size=30).filter(lambda text: text.strip() and "\n" not in text))
def test_any_answer_is_right_for_itself(answer):
    assert grade("What?", [answer], answer) == "right"
