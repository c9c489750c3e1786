"""The `demo` base: a tiny model, trained on the spot from text that comes with Python, and kept for next time."""

from filelock import FileLock

from openllm.hub.model_files import demo_folder
from openllm.messages import UserError, tell
from openllm.results.export import write_model
from openllm.runs.folder import Record
from openllm.settings import ModelSettings, Settings
from openllm.system import cluster
from openllm.system.storage import atomic_folder
from openllm.training.pacer import schedule_of
from openllm.training.prepare import prepare

BASE = Settings(
    base="scratch",
    data=("sample-earlier",),
    vocab_size=2000,
    width=64,
    depth=2,
    heads=2,
    context=128,
    steps=400,
    batch_size=8,
    accumulation=1,
    learning_rate=5e-3,
    schedule="wsd",
    as_release="1.0",  # the runs of that release on this base must find the same tokenizer
)


def make_base_if_named(settings: ModelSettings) -> None:
    if settings.base != "demo":
        return
    folder = demo_folder()
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return
        if cluster.size() > 1:
            raise UserError("The demo base is made by a single process. Run `openllm-space demo` once first.")
        tell("Making the tiny demo base from the docstrings of Python's library.")
        prepared = prepare(BASE, Record())
        schedule = schedule_of(prepared.settings)
        for step in range(BASE.steps):
            prepared.learner.step(prepared.batches.next_step(), schedule.rate_after(step))
        prepared.learner.model.network.config.model_name = "gpt-demo"
        with atomic_folder(folder) as draft:
            write_model(draft, prepared.learner.model, BASE.steps)
