"""From the form and its text to the settings that Start would use, or the reason why there are none."""

from functools import cached_property

from openllm.commands.jobs.quote import Quote
from openllm.data.schemas.reading import check_has_columns
from openllm.evaluation.result import Result
from openllm.messages import Message, UserError
from openllm.settings import Settings
from openllm.study.documents import MOST_ON_CPU, MOST_ON_GPU
from openllm.web import names
from openllm.web.form.bases import Aim, Hardware, suggested_base, this_machine
from openllm.web.form.fields import (
    CHAT_BASES,
    PLAIN_BASES,
    applicable,
    has_own_text,
    picked_base,
    settings_of,
    suggestions,
)
from openllm.web.state import Form
from openllm.web.views.renting import Offer, can_rent
from openllm.web.views.setup.preview import Preview
from openllm.web.visit import Visit


class Choices:
    """With `waits`, for a click on Start, all that the settings depend on is awaited."""

    def __init__(self, visit: Visit, waits: bool = False) -> None:
        self.visit, self.preview = visit, Preview(visit)
        self.settings: Settings | None = None
        self.problem: Message | None = None
        self.has_own_text = has_own_text(visit.state.form)
        # Without a token there is nowhere to publish to.
        self.can_publish = visit.caller.token is not None
        form = visit.state.form
        self.offer = Offer(visit, form.flavor, form.max_cost, waits) if form.flavor and can_rent(visit) else None
        self.quote: Quote | None = None
        try:
            settings = self._checked(self.preview.read(waits), waits)
            studied = self.preview.characters if self.asks_aim and self.wish == "answer" else 0
            self.quote = self.offer.quote(settings, studied) if self.offer else None
            self.settings = settings
        except UserError as error:
            self.problem = visit.with_titles(error.message)

    def _checked(self, data: list[str], waits: bool) -> Settings:
        visit, preview = self.visit, self.preview
        settings = settings_of(self.form, data, self.suggested, self.shown, self.publishes)
        if self.form.quiz and self.has_own_text:
            settings = settings.but(quiz=[*settings.quiz, *visit.places_of(self.form.quiz)])
        if visit.caller.may_start:
            visit.check_is_here(settings)
            visit.actions.admit(visit.caller, settings)
            if settings.quiz:
                preview.read_quiz(settings, waits)
        if preview.error and self.has_own_text:
            raise UserError(preview.error)
        if preview.report:
            check_stage(settings, preview.stage)
        return settings

    @property
    def hardware(self) -> Hardware:
        flavor = self.offer.flavor if self.offer else None
        return Hardware(flavor.gpus > 0, flavor.memory_bytes) if flavor else this_machine()

    @cached_property
    def form(self) -> Form:
        """With the base that is suggested, unless the user has picked one."""
        form = self.visit.state.form
        if form.base or not self.preview.is_own_files:
            return form
        return form.model_copy(update={"base": suggested_base(self.wish, self.hardware).name})

    @property
    def base(self) -> str:
        return picked_base(self.form)

    @property
    def wish(self) -> Aim:
        """What the bases are suggested for. Conversations and preferences need one that can chat."""
        study = self.visit.state.form.values.get("study", "auto")
        writes = study == "off" or (study != "on" and self.is_too_much_to_study)
        return "write" if writes and self.preview.has_documents else "answer"

    @property
    def asks_aim(self) -> bool:
        return self.preview.is_own_files and self.preview.has_documents

    @property
    def is_too_much_to_study(self) -> bool:
        return self.preview.characters_to_study > (MOST_ON_GPU if self.hardware.has_gpu else MOST_ON_CPU)

    @cached_property
    def base_can_chat(self) -> bool | None:
        """None where only the run's own plan, which opens the base, can tell."""
        if self.base in (*CHAT_BASES, *PLAIN_BASES):
            return self.base in CHAT_BASES
        run = names.run_of_model(self.base) if self.base in self.visit.models else None
        return result.has_chat_template if run and (result := Result.of(run)) else None

    @property
    def may_study(self) -> bool:
        settings = self.settings
        if settings and settings.study != "auto":
            return settings.study == "on"
        is_open = settings is None or (settings.stage == "auto" and not settings.shapes_data)
        return self.asks_aim and is_open and self.wish == "answer" and self.base_can_chat is not False

    @property
    def publishes(self) -> bool:
        """The demo is not worth it. A Job has no other way to give its model back."""
        if self.offer:
            return True
        return self.can_publish and (self.base != "demo" if self.form.publish is None else self.form.publish)

    @cached_property
    def suggested(self) -> dict[str, object]:
        return suggestions(self.form, self.visit.actions.hosted)

    @cached_property
    def shown(self) -> list[str]:
        """The settings that apply. An aim that was chosen for some documents does not hold for other text."""
        names = applicable(self.form, self.suggested, self.preview.stage, self.publishes)
        can_study = self.has_own_text and self.form.source != "sample" and self.preview.has_documents
        idle = set() if can_study else {"study"}
        if idle or self.form.values.get("study") == "off":
            idle |= {"teacher", "teacher_model"}
        return [name for name in names if name not in idle]


def check_stage(settings: Settings, implied: str) -> None:
    check_has_columns(settings.stage, implied)
    if implied == "pretrain" and settings.stage == "sft" and settings.study != "on":
        raise UserError("This --stage needs conversations or pairs, and this is running text. Choose another.")
