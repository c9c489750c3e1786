"""The run that teaches a model the corrections that the user made in the playground."""

from openllm.evaluation.grading import tokens_of
from openllm.evaluation.report import Answered
from openllm.messages import Message, UserError, sentences
from openllm.settings import Settings
from openllm.settings.flags import DATA_SETTINGS
from openllm.study.corrections import correction
from openllm.system import machine
from openllm.web import names
from openllm.web.form.fields import ALREADY_IN_A_MODEL
from openllm.web.form.questions import as_lines, check_reads_questions, unused_name
from openllm.web.state import Correction
from openllm.web.views.run import RunView

# An update's length follows from what is new, and nobody has said yet where its model is to go.
OF_THE_EARLIER_RUN = (
    "steps",
    "epochs",
    "minutes",
    "warmup_steps",
    "push_to",
    "public",
    "overwrite",
    "backup_data",
    "output",
)


def is_same_question(first: str, second: str) -> bool:
    return tokens_of(first) == tokens_of(second)


class Update:
    def __init__(self, view: RunView) -> None:
        self.view, self.visit = view, view.visit
        self.corrections = self.visit.state.corrections.get(view.name, [])

    def without(self, question: str) -> list[dict[str, str]]:
        return [it.model_dump() for it in self.corrections if not is_same_question(it.question, question)]

    def correction_of(self, question: str) -> Correction | None:
        return next((it for it in self.corrections if is_same_question(it.question, question)), None)

    @property
    def corrected_in_quiz(self) -> list[Answered]:
        """A question of the user's quiz is never trained on, so a corrected one must leave it."""
        replies = self.view.result.replies if self.view.result and self.view.settings.quiz else []
        return [it for it in replies if self.correction_of(it.question)]

    def sentence(self) -> Message:
        count = len(self.corrected_in_quiz)
        return sentences(
            Message(
                "Trains this model further on {data} and these corrections, as a new run; the model stays here, and "
                "is not uploaded.",
                data=names.of_data(self.view.settings.data),
            ),
            count and Message("{count:,} corrected {count:question leaves|questions leave} the quiz.", count=count),
            machine.on_paid_hardware() and Message("The Space bills until you pause it, and a pause wipes its disk."),
            self.view.status.get("flavor") and Message("It runs on this machine, and not on a rented one."),
        )

    def settings(self) -> Settings:
        view, uploads, caller = self.view, self.visit.actions.uploads, self.visit.caller
        if not (self.corrections and view.result and view.has_studied):
            raise UserError("Correct a reply first.")
        defaults = {name: Settings.model_fields[name].default for name in (*ALREADY_IN_A_MODEL, *OF_THE_EARLIER_RUN)}
        pinned = view.settings.model_dump(include=set(DATA_SETTINGS))
        values = {name: value for name, value in view.asked.differences().items() if name not in defaults}
        settings = Settings().but(**values | pinned | {"base": str(view.run.model), "study": "on"})
        check_reads_questions(settings)
        rows = (correction(it.question, it.answer).as_row() for it in self.corrections)
        file = uploads.add(caller, unused_name("corrections", settings), as_lines(rows))
        settings = settings.but(data=[*settings.data, str(file)])
        if left_out := self.corrected_in_quiz:
            kept = [it for it in view.result.replies if it not in left_out]
            quiz = as_lines(it.model_dump(include={"question", "answer", "source", "passage"}) for it in kept)
            settings = settings.but(quiz=[str(uploads.add(caller, "quiz.jsonl", quiz))] if kept else [])
        return settings
