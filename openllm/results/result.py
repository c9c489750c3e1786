"""result.json: all that the card, the page and the summary say about a run's model."""

from typing import Literal

from pydantic import BaseModel

from openllm.results.verdict import Verdict
from openllm.runs.folder import Run
from openllm.system.storage import read_versioned, write_versioned


class Sample(BaseModel):
    prompt: str
    before: str | None
    after: str
    may_be_private: bool


class Result(BaseModel):
    step: int  # of this run, from which the weights come
    is_final: bool  # false if the run was stopped
    base_steps: int
    family: str
    licence: dict[str, str | list[str]]
    layout: Literal["openllm", "transformers", "adapter"]
    text_to_text: bool
    added_tokens: int
    verdict: Verdict
    samples: list[Sample]
    warnings: list[str]
    runs_own_code: bool = False

    @classmethod
    def of(cls, run: Run) -> "Result | None":
        return cls(**read_versioned(run.result_path)) if run.result_path.exists() and run.model.is_dir() else None

    def save(self, run: Run) -> None:
        write_versioned(run.result_path, self.model_dump(mode="json"))

    def snippet(self, location: str) -> str:
        """Python that loads the model from a repo or a folder, and continues a prompt."""
        task = "Seq2SeqLM" if self.text_to_text else "CausalLM"
        library, loader = (
            ("peft", f"AutoPeftModelFor{task}") if self.layout == "adapter" else ("transformers", f"AutoModelFor{task}")
        )
        trust = ", trust_remote_code=True" if self.runs_own_code else ""
        return (
            f"from {library} import {loader}\n"
            "from transformers import AutoTokenizer\n\n"
            f"name = {location!r}\n"
            f'model = {loader}.from_pretrained(name, dtype="float32"{trust})\n'
            f"tokenizer = AutoTokenizer.from_pretrained(name{trust})\n"
            'output = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=30)\n'
            "print(tokenizer.decode(output[0], skip_special_tokens=True))\n"
        )

    def summary(self) -> str:
        lines = [str(self.verdict)]
        for sample in self.samples:
            versions = {"before": sample.before, "after": sample.after}
            lines += [f"  {when:>6}: {sample.prompt + text!r}" for when, text in versions.items() if text is not None]
        return "\n".join(lines)
