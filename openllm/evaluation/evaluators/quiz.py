"""Whether the model answers questions, with no passage in the prompt."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from openllm.data.schemas.questions import Question
from openllm.data.splits.validation import FEWEST_TO_DIVIDE, validation_count
from openllm.data.text.languages import without_preface
from openllm.evaluation.evaluators.interface import Evaluator, Materials, Quizzes
from openllm.evaluation.grading import tokens_of
from openllm.evaluation.quiz import graded, replies_of
from openllm.evaluation.report import Answered, Finding, Graded, Measure, Report
from openllm.evaluation.scores import Score, Scores
from openllm.evaluation.statistics import compare, wilson_interval
from openllm.messages import Message
from openllm.models.interface import LanguageModel

UPDATE_TOLERANCE = 0.05
COMPARED_WORDS = 24  # of a correction, which may be longer than a quiz's reply


def aside(name: str, before: Score, after: Score) -> Message:
    count, right, base = len(after.sums), round(sum(after.sums)), round(sum(before.sums))
    if name == "declined_unknown":
        return Message(
            "Of {count:,} that the documents do not answer, it declines {right:,}; the base {base:,}.",
            count=count,
            right=right,
            base=base,
        )
    if name == "corrected_quiz":
        return Message(
            "Of {count:,} that you corrected, and it studied, it answers {right:,} as you did; the base {base:,}.",
            count=count,
            right=right,
            base=base,
        )
    kind = Message("the facts that are new since the base") if name == "changed_quiz" else Message("the documents")
    return Message(
        "Of {count:,} held-out questions on {kind}, it answers {right:,}; the base {base:,}.",
        count=count,
        kind=kind,
        right=right,
        base=base,
    )


def as_update(whole: Measure, before: Score, after: Score) -> list[Measure]:
    """An update is for the facts that changed, which are too few to move the whole score. That must only not fall."""
    changed = {"name": "changed_quiz", "title": Message("New facts"), "change": compare(before, after, "share")}
    return [
        whole.model_copy(update=changed | {"subject": Message("at the facts that changed")}),
        whole.model_copy(update={"subject": None, "lead": None, "tolerance": UPDATE_TOLERANCE}),
    ]


def reported(quizzes: Quizzes) -> dict[str, Sequence[Question]]:
    """The first held-out questions choose the step, so the verdict is on the rest."""
    own = quizzes.held_out[validation_count(len(quizzes.held_out)) :] or quizzes.held_out
    sets = {"quiz": quizzes.given, "own_quiz": own} if quizzes.given else {"quiz": own}
    unanswered = [it._replace(answers=()) for it in quizzes.unanswered]  # else a decline would be the right answer
    return sets | {"changed_quiz": quizzes.changed, "corrected_quiz": quizzes.corrected, "declined_unknown": unanswered}


def ask(model: LanguageModel, sets: dict[str, Sequence[Question]], memory: dict[Any, Any]) -> dict[str, list[Graded]]:
    """Each set in batches of its own, so that its score is what the `quiz` command gives.

    The base, and most often the last step, are wanted by both evaluators, so the latest weights' replies are kept.
    """
    weights = [it.detach().sum().item() for it in model.parameters() if it.requires_grad and not model.is_sharded]
    if not weights or memory.get("weights") != weights:
        memory.update(weights=weights, replies={})
    for name, questions in sets.items():
        if questions and name not in memory["replies"]:
            memory["replies"][name] = graded(questions, replies_of(model, questions))
    return {name: memory["replies"][name] for name, questions in sets.items() if questions}


def is_as_wanted(name: str, reply: Graded) -> bool:
    if name == "corrected_quiz":  # a reply that merely holds a short correction, such as "No", may say the opposite
        wanted = tokens_of(str(reply.answer))[:COMPARED_WORDS]
        return tokens_of(without_preface(reply.reply))[: len(wanted)] == wanted
    return reply.outcome == ("declined" if name == "declined_unknown" else "right")


def as_scores(replies: dict[str, list[Graded]]) -> Scores:
    return {name: Score.of_each(is_as_wanted(name, it) for it in group) for name, group in replies.items()}


class Quiz(Evaluator):
    """On the user's own questions, or else on held-out ones."""

    name, title, meaning = "quiz", Message("Quiz"), Message("Share of the questions that it answers rightly")
    is_stored = False  # the verdict shows the replies, and no checkpoint may hold them

    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        self.replies: list[list[Graded]] = []  # the base's, and then the model's

    def applies(self) -> bool:
        return bool(self.materials.quizzes.count)

    def scores(self, model: LanguageModel) -> Scores:
        replies = ask(model, reported(self.materials.quizzes), self.materials.memory)
        self.replies.append(replies[self.name])
        return as_scores(replies)

    def report(self, before: Scores, after: Scores) -> Report:
        change, counts = (
            compare(before[self.name], after[self.name], "share"),
            Counter(it.outcome for it in self.replies[-1]),
        )
        low, high = wilson_interval(counts["right"], change.items)
        lead = Message(
            "It answers {right:,} of {count:,} {count:question|questions} ({share:.0%}, likely between {low:.0%} and "
            "{high:.0%}); the base answered {base:,}.",
            right=counts["right"],
            count=change.items,
            share=change.after,
            low=low,
            high=high,
            base=round(sum(before[self.name].sums)),
        )
        tally = Message(
            "On {quiz}, {right:,} {right:reply is|replies are} right, {wrong:,} wrong and {declined:,} declined. The "
            "score went {figures}.",
            quiz=Message("your quiz")
            if self.materials.quizzes.given
            else Message("held-out questions on the documents"),
            figures=change.figures(),
            right=counts["right"],
            wrong=counts["wrong"],
            declined=counts["declined"],
        )
        asides = [
            aside(name, before[name], after[name])
            for name in reported(self.materials.quizzes)
            if name != self.name and name in after
        ]
        subject = Message("at answering")
        measure = Measure(
            name=self.name, title=self.title, meaning=self.meaning, change=change, subject=subject, lead=lead
        )
        measures = [measure]
        if "changed_quiz" in after and not self.materials.quizzes.given:
            measures = as_update(measure, before["changed_quiz"], after["changed_quiz"])
        answered = [Answered.of(*pair) for pair in zip(self.replies[0], self.replies[-1], strict=True)]
        return Report(measures, [Finding(kind="measure", message=it) for it in (tally, *asides)], answered)


class QuizProgress(Evaluator):
    """The same score as the run goes. The user's quiz chooses nothing: held-out questions choose the step."""

    name, is_periodic = "quiz", True

    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        held_out = materials.quizzes.held_out
        validation = held_out[: min(validation_count(len(held_out)), FEWEST_TO_DIVIDE - 1)]
        self.sets = {"quiz": reported(materials.quizzes)["quiz"], "_validation_quiz": validation}

    def applies(self) -> bool:
        return bool(self.materials.quizzes.count)

    def scores(self, model: LanguageModel) -> Scores:
        return as_scores(ask(model, self.sets, self.materials.memory)) if self.sets else {}

    def report(self, before: Scores, after: Scores) -> Report:
        return Report([], [])

    def cost(self, scores: Scores, base: Scores) -> float:
        return -scores["_validation_quiz"].mean if "_validation_quiz" in scores else 0

    def brief(self, tokens: int) -> Self:
        """Early in a run it answers nothing yet, so only the losses tell."""
        brief = copy(self)
        brief.sets = {}
        return brief
