"""Reopening a run, from its folder or from the Hub alone."""

import os
from pathlib import Path
from typing import Any

from openllm.hub import backup, repos
from openllm.hub.client import HubError
from openllm.hub.download import MODEL_NAME
from openllm.messages import Message, UsageError, UserError, tell, warn
from openllm.runs import branch, destination, hosting
from openllm.runs.folder import Record, Run
from openllm.settings.asked import DATA_SETTINGS, Settings, flag
from openllm.training.start import follow, is_main, work


def resume(name: str, output: str | None, changes: dict[str, Any]) -> Run | None:
    """Go on with a run folder, or with the run in a Hub repo."""
    if not is_main():
        return follow()
    if Run(name).exists() or os.path.exists(name) or not MODEL_NAME.fullmatch(name):
        run, repo_id = Run.existing(name), None
        if output and Run(output).path != run.path:
            raise UsageError("--output is for a run that comes from the Hub. A folder goes on where it is.")
    else:
        run, repo_id = folder_for_repo(name, output), name
    with run.locked():
        settings = run.settings()
        if not repo_id and run.record().state == "completed" and changes.get("steps", settings.steps) == settings.steps:
            message = Message("This run is complete. To lengthen it, give a larger --steps.")
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:  # only a failure makes torchrun end the other processes
                raise UserError(message)
            tell(message)
            return run
        check_length(run, changes)
        return work(run, settings, lambda: reopen(run, repo_id, changes))


def folder_for_repo(repo_id: str, output: str | None) -> Run:
    marker = branch.read_marker(repo_id)
    if marker is None:
        raise UserError(
            "{repo_id} is neither a run folder nor a repo with a run on its {branch} branch. Check the name; for a "
            "private repo, set HF_TOKEN to a token with access to it.",
            repo_id=repo_id,
            branch=branch.BRANCH,
        )
    run = Run(output) if output else Run.new()
    if not (run.exists() and run.record().run_id == marker.run_id):
        run.check_unused()
        run.save(Settings(push_to=repo_id), Record(run_id=marker.run_id, awaits_download=True))
    return run


def steps_on_disk(run: Run) -> int:
    return max((int(path.name.removeprefix("step-")) for path in run.checkpoints.glob("step-*")), default=0)


def check_length(run: Run, changes: dict[str, Any]) -> None:
    if changes.get("steps", done := steps_on_disk(run)) < done:
        raise UsageError(
            "--steps is the new total, and the run has done {done:,} already. Give at least that.", done=done
        )


def reopen(run: Run, repo_id: str | None, changes: dict[str, Any]) -> tuple[Settings, Record]:
    settings, record = run.settings(), run.record()
    if repo_id := repo_id or (settings.push_to if record.awaits_download else None):
        here = record
        settings, record = branch.download_run(repo_id, run)
        settings, record.starter, record.space = settings.but(push_to=repo_id), here.starter, here.space
    earlier_repo = settings.push_to
    settings = settings.but(**{"trust_remote_code": False} | changes)  # stored settings never grant that
    settings = find_local_data(run, settings, record, from_hub=bool(repo_id))
    if repo_id and os.environ.get(hosting.HOSTED):
        hosting.confine(settings, models=[], data=[run.uploads])
    record.state, record.fruitless_resumes = "unfinished", record.fruitless_resumes + 1
    if settings.push_to and record.resolved:
        settings = rejoin_repo(run, settings, record, is_new=settings.push_to != earlier_repo, changes=changes)
    check_length(run, changes)
    if earlier_repo and earlier_repo != settings.push_to and record.resolved:
        branch.mark(earlier_repo, record.run_id, "stopped")
    run.save(settings, record)
    return settings, record


def rejoin_repo(run: Run, settings: Settings, record: Record, is_new: bool, changes: dict[str, Any]) -> Settings:
    """Prove again that the upload can succeed. The marker is written before anything could crash, to count the try."""
    repo_id = str(settings.push_to)
    try:
        repos.check_name(repo_id)
        repos.check_token(repo_id)
        if not destination.is_free(repo_id, record.run_id):
            raise UserError(
                "{repo_id} now holds another model. Resume with --push-to and another name, or none.", repo_id=repo_id
            )
        repos.create(repo_id, settings.public)
        if not is_new and branch.read_marker(repo_id) and branch.uploaded_step(repo_id) > steps_on_disk(run):
            tell("{repo_id} has a later checkpoint than this folder, so the run goes on from that.", repo_id=repo_id)
            ahead, _ = branch.download_run(repo_id, run)
            settings = settings.but(steps=changes.get("steps", ahead.steps))
        branch.write_marker(repo_id, settings, record, claim=is_new)
    except HubError as error:
        if is_new or not error.passing:
            raise
        warn("The run goes on, and will try the Hub again. {error}", error=error)
    return settings


def find_local_data(run: Run, settings: Settings, record: Record, from_hub: bool) -> Settings:
    wanted = [(role, name) for role in DATA_SETTINGS for name in getattr(settings, role) if name in record.local_data]
    foreign = from_hub and os.environ.get(hosting.HOSTED)
    if not (missing := [(role, name) for role, name in wanted if foreign or not os.path.exists(name)]):
        return settings
    if not record.data_repo:
        names = ", ".join(Path(name).name for _, name in missing)
        flags = " and ".join(sorted({flag(role) for role, _ in missing}))
        raise UserError(
            "This run read local files that are not here: {names}. Resume it, and give them with {flags}.",
            names=names,
            flags=flags,
        )
    places = dict(zip(record.local_data, backup.download(record.data_repo, run.uploads), strict=False))
    record.local_data = list(places.values())
    moved = {role: [places.get(name, name) for name in getattr(settings, role)] for role in DATA_SETTINGS}
    return settings.but(**moved)
