"""What a Space does by itself: go on with its owner's run after a restart, and pause once the work is done."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from openllm.hub import space
from openllm.hub.client import HubError, whoami
from openllm.messages import Message, UserError, sentences, warn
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
            warning = Message("The Space is still billing; pause it yourself. {error}", error=error)
            run.update_status(warnings=[*status.get("warnings", []), warning])


def outlook(caller: Caller, settings: Settings) -> Message:
    """What the machine will do without being asked, for the page to say before Start."""
    said = [after_a_restart(caller, settings)]
    if machine.in_space() and not machine.on_paid_hardware():
        said.append(
            Message("On free hardware it sleeps after 48 hours without a visitor, and restarts at the next visit.")
        )
    if machine.on_paid_hardware() and not os.environ.get("HF_TOKEN"):
        said.append(
            Message("With no HF_TOKEN secret it may be unable to pause itself, and it bills until it is paused.")
        )
    return sentences(*said)


def after_a_restart(caller: Caller, settings: Settings) -> Message:
    if not machine.in_space():
        return Message("The run goes on if you close this page. If the machine restarts, come back and click Resume.")
    if reason := why_it_cannot_resume(settings):
        return Message("If the Space restarts, this run cannot resume, because {reason}.", reason=reason)
    if not caller.is_owner:
        reason = Message("only the owner's runs do")
    elif identify(os.environ.get("HF_TOKEN")).name != caller.name:
        reason = Message("the Space has no HF_TOKEN secret of yours")
    else:
        return Message("If the Space restarts, this run resumes by itself from the Hub.")
    return Message(
        "If the Space restarts, this run will not resume by itself, because {reason}. Sign in again and click Resume.",
        reason=reason,
    )


def why_it_cannot_resume(settings: Settings) -> Message | None:
    if not settings.push_to:
        return Message("it is not published to the Hub and the disk is wiped")
    if os.path.isabs(settings.base):
        return Message("its base is only on this disk. Publish that model first, and use its repo as the base")
    if any(map(os.path.isabs, settings.data)) and not settings.backup_data:
        return Message("the uploaded text is not kept in a private dataset")
    return None
