"""What a Space does by itself: go on with its owner's run after a restart, and pause once the work is done."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from openllm.hub import space
from openllm.hub.client import HubError, whoami
from openllm.messages import UserError, warn
from openllm.runs import lifecycle, search
from openllm.runs.folder import READY, Record, Run
from openllm.settings import Settings
from openllm.system import machine
from openllm.web.access import Caller, identify

MOST_FRUITLESS_RESUMES = 3
OUTAGE_TRIES, OUTAGE_PAUSE_SECONDS = 60, 30


def goes_on_by_itself(marker: Record, owner: Caller) -> bool:
    # A run that began elsewhere may still be going there.
    began_here = marker.space == os.environ["SPACE_ID"] and marker.starter == owner.name
    has_data = marker.data_repo is not None or not marker.local_data
    return (
        began_here and has_data and marker.state == "unfinished" and marker.fruitless_resumes < MOST_FRUITLESS_RESUMES
    )


def resume_owners_run(resume: Callable[[Caller, str], None]) -> None:
    token = os.environ.get("HF_TOKEN")
    for _ in range(OUTAGE_TRIES if token else 0):
        try:
            whoami(token)
            owner = identify(token)
            runs = search.unfinished_runs(str(token)) if owner.is_owner else ()
            if repo_id := next((repo_id for repo_id, marker in runs if goes_on_by_itself(marker, owner)), None):
                resume(owner, repo_id)
            return
        except UserError as error:
            warn("No run was resumed. {error}", error=error)
            if not (isinstance(error, HubError) and error.passing):
                return
        time.sleep(OUTAGE_PAUSE_SECONDS)


def keep_telling_hub(run: Run, tell_hub: Callable[[], object]) -> None:
    """Until the Hub knows that a run has ended, a restart would resume it."""
    for _ in range(OUTAGE_TRIES):
        if not run.exists() or (record := run.record()).state == "unfinished" or not record.untold_repos:
            return
        with suppress(UserError):
            tell_hub()
        time.sleep(OUTAGE_PAUSE_SECONDS if run.exists() and run.record().untold_repos else 0)


def is_only_on_this_disk(run: Run) -> bool:
    status = lifecycle.status(run)
    has_hub_copy = status.get("published") or (status.get("repo_id") and status["status"] != "Failed")
    return run.model.is_dir() and not has_hub_copy


def pause_if_done(run: Run, token: str | None) -> None:
    status, token = READY | run.stored_status(), os.environ.get("HF_TOKEN") or token
    is_done = status["status"] == "Completed" and status.get("published")
    if is_done and token and machine.on_paid_hardware() and os.environ.get("OPENLLM_AUTO_PAUSE") != "0":
        try:
            if any(map(is_only_on_this_disk, Run.all())):
                raise UserError("A pause would wipe an earlier model that is not on the Hub; see History.")
            space.pause(os.environ["SPACE_ID"], token)
        except UserError as error:
            warning = f"The Space is still billing; pause it yourself. {error}"
            run.update_status(warnings=[*status.get("warnings", []), warning])


def outlook(caller: Caller, settings: Settings, uploads: bool) -> str:
    """What the machine will do without being asked, for the page to say before Start."""
    sentences = [after_a_restart(caller, settings, uploads)]
    if machine.in_space() and not machine.on_paid_hardware():
        sentences.append("On free hardware it sleeps after 48 hours without a visitor, and restarts at the next visit.")
    if machine.on_paid_hardware() and not os.environ.get("HF_TOKEN"):
        sentences.append("With no HF_TOKEN secret it may be unable to pause itself, and it bills until it is paused.")
    return " ".join(sentences)


def after_a_restart(caller: Caller, settings: Settings, uploads: bool) -> str:
    if not machine.in_space():
        return "If this machine restarts, the run will not go on by itself: open this page and click Resume."
    lost = "If the Space restarts, this run cannot resume, because "
    if not settings.push_to:
        return lost + "it is not published to the Hub and the disk is wiped."
    if os.path.isabs(settings.base):
        return lost + "its base is only on this disk. Publish that model first, and use its repo as the base."
    if (uploads or any(map(os.path.isabs, settings.data))) and not settings.backup_data:
        return lost + "the uploaded text is not kept in a private dataset."
    manual = "If the Space restarts, this run will not resume by itself, because {}. Sign in again and click Resume."
    if not caller.is_owner:
        return manual.format("only the owner's runs do")
    if identify(os.environ.get("HF_TOKEN")).name != caller.name:
        return manual.format("the Space has no HF_TOKEN secret of yours")
    return "If the Space restarts, this run resumes by itself from the Hub."
