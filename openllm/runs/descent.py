"""Which runs began from another run's files, and so need them to stay as they are."""

import os
from contextlib import suppress
from pathlib import Path

from openllm.messages import UserError
from openllm.runs import hosting
from openllm.runs.folder import Run
from openllm.settings import Settings


def parents_of(settings: Settings) -> set[Path]:
    paths = (Path(name) for _, name in hosting.named_things(settings) if os.path.isabs(name))
    in_runs = (folder for path in paths for folder in (path, *path.parents) if folder.name in ("model", "uploads"))
    return {folder.parent.resolve() for folder in in_runs if Run(folder.parent).exists()}


def introduce_to_parents(run: Run, settings: Settings) -> None:
    """So that a parent knows of a child outside the runs folder too."""
    for parent in map(Run, parents_of(settings) - {run.path}):
        with suppress(OSError):  # it may be read-only, or know already
            parent.children.mkdir(exist_ok=True)
            (parent.children / run.record().run_id).symlink_to(run.path)


def runs_that_need(run: Run) -> list[Run]:
    others = {other.path: other for other in (*Run.all(), *map(Run, run.children.glob("*")))}
    needing = []
    for other in filter(Run.exists, others.values()):
        with suppress(UserError):  # a run that cannot be read cannot be resumed either
            if other.path != run.path and run.path in parents_of(other.settings()):
                needing.append(other)
    return needing


def check_model_may_change(run: Run) -> None:
    for child in runs_that_need(run):
        is_adapter = (child.model / "adapter_config.json").exists()
        if child.record().resolved and (child.record().state != "completed" or is_adapter):
            raise UserError(
                "{child} began from this run's model, which resuming would replace. Finish or delete that run first, "
                "or go on in a new run with this one as --base.",
                child=child.name,
            )
