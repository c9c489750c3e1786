"""Reopening a run, from its folder or from the Hub alone."""

import os
from pathlib import Path
from typing import Any

from openllm.hub import backup, repos
from openllm.hub.client import HubError
from openllm.hub.download import MODEL_NAME
from openllm.messages import Message, UsageError, UserError, tell, warn
from openllm.messages.terminal import is_main_process
from openllm.results.result import Result
from openllm.runs import branch, checkpoint, destination, hosting, lifecycle
from openllm.runs.descent import check_model_may_change
from openllm.runs.folder import Record, Run
from openllm.settings import Settings, flag
from openllm.settings.flags import DATA_SETTINGS
from openllm.training.start import follow, work


def resume(name: str, output: str | None, changes: dict[str, Any]) -> Run | None:
    """Go on with a run folder, or with the run in a Hub repo."""
    if not is_main_process():
        return follow()
    if Run(name).exists() or os.path.exists(name) or not MODEL_NAME.fullmatch(name):
        run, repo_id = Run.existing(name), None
        if output and Run(output).path != run.path:
            raise UsageError("--output is for a run that comes from the Hub. A folder goes on where it is.")
    else:
        run, repo_id = folder_for_repo(name, output), name
    with run.locked():
        check_length(run, changes)
        stored = run.settings().model_dump(include={"steps", "push_to", "patience"})
        asks_for_more = any(changes.get(name) not in (None, value) for name, value in stored.items())
        if repo_id or asks_for_more or not confirm_completed(run):
            work(run, lambda attempt: reopen(attempt, repo_id, changes))
            return run
    message = Message("This run is complete. To lengthen it, give a larger --steps.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:  # only a failure makes torchrun end the other processes
        raise UserError(message)
    tell(message)
    return run


def confirm_completed(run: Run) -> bool:
    """Whether nothing is left to do. If so, the status and the Hub are told: a kill may have come before that."""
    if run.record().state != "completed" or not (result := Result.of(run)) or not result.has_every_step(run):
        return False
    if name := result.damaged_file(run):
        tell("The model's {name} is missing or damaged, so the model is written again.", name=name)
        return False
    shown = run.stored_status() or lifecycle.rebuilt_status(run)
    message = shown.get("message") if shown["status"] == "Completed" else None
    figures = lifecycle.rebuilt_status(run) | shown | result.figures() | {"eta_seconds": 0, "refusal": None}
    figures = {key: value for key, value in figures.items() if key not in ("status", "message")}
    figures["published"] = figures.get("published") or bool(run.settings().push_to) or None
    lifecycle.end(run, "completed", "Completed", message or result.verdict.headline, **figures)
    return True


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
        lifecycle.create(run, Settings(push_to=repo_id), Record(run_id=marker.run_id, awaits_download=True))
    return run


def check_length(run: Run, changes: dict[str, Any]) -> None:
    if changes.get("steps", done := checkpoint.last_step(run)) < done:
        raise UsageError(
            "--steps is the new total, and the run has done {done:,} already. Give at least that.", done=done
        )


def reopen(attempt: lifecycle.Attempt, repo_id: str | None, changes: dict[str, Any]) -> tuple[Settings, Record]:
    """Of the changes, only the length is stored here. The others wait until the run has proved that they will do."""
    run = attempt.run
    if repo_id := repo_id or (run.settings().push_to if run.record().awaits_download else None):
        if not run.record().resolved or branch.uploaded_step(repo_id) >= checkpoint.last_step(run):
            fetch_run(run, repo_id)
        changes = {"push_to": repo_id} | changes if run.settings().push_to != repo_id else changes
    stored, record = run.settings(), run.record()
    push_to = changes.get("push_to", stored.push_to)
    stays_in_repo = bool(push_to) and push_to == stored.push_to and record.resolved
    if push_to and not stays_in_repo:
        destination.check(push_to, record.run_id, stored.overwrite and not record.resolved)
    is_reachable = stays_in_repo and rejoin_repo(stored, record)
    if is_reachable:
        catch_up(run, str(push_to))
    # Stored settings never grant the right to run a repo's code.
    settings = find_local_data(run, run.settings().but(**{"trust_remote_code": False} | changes), record)
    check_length(run, {"steps": settings.steps})
    check_model_is_safe(run, settings)
    return settings, attempt.reopen(settings.steps, tells_hub=is_reachable)


def fetch_run(run: Run, repo_id: str) -> None:
    """Make the folder what the Hub has."""
    here = run.record()
    settings, record = branch.download_run(repo_id, run)
    record.starter, record.space = here.starter, here.space
    settings = settings if settings.push_to == repo_id else settings.but(push_to=repo_id)
    if os.environ.get(hosting.HOSTED):  # where a path from the Hub must never be opened
        settings = find_local_data(run, settings, record, trusts_paths=False)
        hosting.confine(settings, models=[], data=[run.uploads])
        record.local_data = [name for _, name in hosting.named_things(settings) if os.path.isabs(name)]
    run.save(settings, record)


def check_model_is_safe(run: Run, settings: Settings) -> None:
    if (result := Result.of(run)) is None:
        return
    if result.is_final and not checkpoint.folders(run):
        raise UserError(
            "This run's checkpoints are gone, so it would start over and replace its finished model. "
            "Go on in a new run, with this one as --base."
        )
    if settings.steps != result.last_step:  # else the same model is written again
        check_model_may_change(run)


def rejoin_repo(settings: Settings, record: Record) -> bool:
    """Prove again that the upload can succeed. Returns False if the Hub is down, which need not hold up the run."""
    repo_id = str(settings.push_to)
    try:
        repos.check_token(repo_id)
        if not destination.is_free(repo_id, record.run_id):
            raise UserError(
                "{repo_id} now holds another model. Resume with --push-to and another name, or none.", repo_id=repo_id
            )
        repos.create(repo_id, settings.public)
    except HubError as error:
        if not error.passing:
            raise
        warn("The run goes on, and will try the Hub again. {error}", error=error)
        return False
    return True


def catch_up(run: Run, repo_id: str) -> None:
    """Take the Hub's checkpoint, with the length and the state that go with it, if it is later than the folder's."""
    if branch.uploaded_step(repo_id) > checkpoint.last_step(run):
        tell("{repo_id} has a later checkpoint than this folder, so the run goes on from that.", repo_id=repo_id)
        settings, record = branch.download_run(repo_id, run)
        run.save(run.settings().but(steps=settings.steps), run.record().model_copy(update={"state": record.state}))


def find_local_data(run: Run, settings: Settings, record: Record, trusts_paths: bool = True) -> Settings:
    wanted = [(role, name) for role in DATA_SETTINGS for name in getattr(settings, role) if name in record.local_data]
    if not (missing := [(role, name) for role, name in wanted if not (trusts_paths and os.path.exists(name))]):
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
    moved = {role: [places.get(name, name) for name in getattr(settings, role)] for role in DATA_SETTINGS}
    return settings.but(**moved)
