"""Reopening a run, from its folder or from the Hub alone."""

import os
from pathlib import Path
from typing import Any

from openllm.hub import backup, repos
from openllm.hub.client import HubError
from openllm.hub.download import MODEL_NAME
from openllm.messages import Message, UsageError, UserError, tell, warn
from openllm.results.result import Result
from openllm.runs import branch, checkpoint, destination, hosting, lifecycle
from openllm.runs.folder import Record, Run
from openllm.settings import Settings, flag
from openllm.settings.flags import DATA_SETTINGS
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
        check_length(run, changes)
        is_lengthened = changes.get("steps", run.settings().steps) != run.settings().steps
        if repo_id or is_lengthened or not confirm_completed(run):
            work(run, lambda: reopen(run, repo_id, changes))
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


def reopen(run: Run, repo_id: str | None, changes: dict[str, Any]) -> tuple[Settings, Record]:
    """Of the changes, only the length is stored here. The others wait until the run has proved that they will do."""
    stored, record = run.settings(), run.record()
    if repo_id := repo_id or (stored.push_to if record.awaits_download else None):
        here = record
        stored, record = branch.download_run(repo_id, run)
        record.starter, record.space = here.starter, here.space
        stored = stored if stored.push_to == repo_id else stored.but(push_to=repo_id)
    stored = stored.but(trust_remote_code=False)  # stored settings never grant that
    settings = find_local_data(run, stored.but(**changes), record, from_hub=bool(repo_id))
    if repo_id and os.environ.get(hosting.HOSTED):
        hosting.confine(settings, models=[], data=[run.uploads])
        stored, record.local_data = settings, [name for _, name in hosting.names_in(settings) if os.path.isabs(name)]
    stays_in_repo = bool(settings.push_to) and settings.push_to == stored.push_to and record.resolved
    if settings.push_to and not stays_in_repo:
        destination.check(settings.push_to, record.run_id, settings.overwrite and not record.resolved)
    is_reachable = stays_in_repo and rejoin_repo(settings, record)
    if is_reachable and (steps := catch_up(run, str(settings.push_to))) and "steps" not in changes:
        settings = settings.but(steps=steps)
    check_length(run, changes)
    stored = stored if settings.steps == stored.steps else stored.but(steps=settings.steps)
    lifecycle.try_again(run, stored, record, tells_hub=is_reachable)
    return settings, record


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


def catch_up(run: Run, repo_id: str) -> int | None:
    """Fetch the Hub's checkpoint if it is later than the folder's. Returns the length that the run then has."""
    if branch.uploaded_step(repo_id) <= checkpoint.last_step(run):
        return None
    tell("{repo_id} has a later checkpoint than this folder, so the run goes on from that.", repo_id=repo_id)
    return branch.download_run(repo_id, run)[0].steps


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
    moved = {role: [places.get(name, name) for name in getattr(settings, role)] for role in DATA_SETTINGS}
    return settings.but(**moved)
