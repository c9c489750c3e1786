"""How a source is to be read: the settings, and what its role in the run changes."""

from dataclasses import dataclass

from openllm.data.schemas import dialogues, questions
from openllm.data.schemas.cells import normalise
from openllm.messages import UserError
from openllm.settings import DataSettings
from openllm.settings.resolved import DEFAULT_SEQ_LEN

STAGE_COLUMNS = {
    "dpo": "prompt, chosen, rejected",
    "reward": "prompt, chosen, rejected",
    "kto": "prompt, completion, label",
    "ppo": "prompt",
}


def check_has_columns(stage: str, implied: str) -> None:
    """`implied` is the stage that the data is for."""
    if implied in ("pretrain", "sft") and stage in STAGE_COLUMNS:
        raise UserError(
            "--stage {stage} needs a table with the columns {needed}.", stage=stage, needed=STAGE_COLUMNS[stage]
        )


@dataclass(frozen=True)
class Reading:
    settings: DataSettings
    seq_len: int = DEFAULT_SEQ_LEN
    # Earlier material need not have the new data's columns: without them, it is read as plain text.
    earlier: bool = False
    is_quiz: bool = False

    @property
    def stage(self) -> str:
        return "auto" if self.earlier else self.settings.stage

    @property
    def passage_size(self) -> int:
        # Twice this stays whole, and 16 characters a token is more than text reaches: what fits is never cut.
        return 8 * self.seq_len

    @property
    def columns(self) -> set[str]:
        """The names by which a header can be recognised."""
        settings = self.settings
        templated = (name for key in settings.row_formats for name in key.split(","))
        named = [settings.text_column, settings.prompt_column, settings.response_column, *templated]
        named.append(settings.image_column)
        if settings.chat_template:
            named += dialogues.CONVERSATION_COLUMNS
        if self.stage in STAGE_COLUMNS:
            named += ["prompt", "chosen", "completion"]
        if self.earlier:
            named.append("text")
        named += questions.QUESTION_COLUMNS
        return {normalise(name) for name in named if name}
