"""The repo that a run publishes to: its name, and the proof before step 1 that the upload can succeed."""

import itertools
import logging
import re
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from openllm.config import DEFAULT_DATA, Settings
from openllm.errors import UsageError, UserError
from openllm.hub import branch
from openllm.hub.client import TOKEN_CURE, HubError, call, url_of, whoami
from openllm.hub.download import DATASET_NAME, REPO_ID

log = logging.getLogger(__name__)
BLANK_REPO = {".gitattributes", "README.md"}


def check_name(name: str) -> None:
    try:
        validate_repo_id(name)
        valid = re.fullmatch(REPO_ID, name, re.ASCII) is not None
    except HFValidationError:
        valid = False
    if not valid:
        raise UsageError(f"{name!r} is not a repo name. Use OWNER/NAME, in letters, digits and single - _ or .")


def check_token(push_to: str) -> str:
    """The user's name, if their token could write to `push_to`."""
    if push_to != "auto":
        check_name(push_to)
    user = whoami()
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError(f"The token is read-only, so the model could not be uploaded. {TOKEN_CURE}")
    return user["name"]


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:30].strip("-")


def data_name(source: str) -> str:
    hub_name = None if Path(source).exists() else DATASET_NAME.fullmatch(source)
    if hub_name:
        return "" if hub_name["repo"] == DEFAULT_DATA else slug(hub_name["repo"].split("/")[1])
    return slug(Path(source).name.split(".")[0]) or "custom"


def automatic_name(family: str, base_steps: int, settings: Settings) -> str:
    thousands = f"{(base_steps + settings.steps) / 1000:.3f}".rstrip("0").rstrip(".")
    subject = next(filter(None, map(data_name, settings.data)), "")
    return "-".join(filter(None, (family, subject, f"extended-{thousands}k")))


def is_free(repo_id: str, run_id: str) -> bool:
    """Whether the repo is missing, blank, or this run's own."""
    try:
        files = call(f"look at {repo_id}", lambda: HfApi().list_repo_files(repo_id))
    except HubError as error:
        if error.not_found:
            return True
        raise
    marker = branch.read_marker(repo_id)
    if marker and marker.run_id == run_id:
        return True
    return set(files) <= BLANK_REPO and marker is None


def check(push_to: str, run_id: str, overwrite: bool) -> str:
    """The user's name, if the token and the name will do."""
    user = check_token(push_to)
    if push_to != "auto" and not overwrite and not is_free(push_to, run_id):
        raise UserError(f"{push_to} already holds another model. Choose another name, or pass --overwrite.")
    return user


def choose(push_to: str, name: str, run_id: str, overwrite: bool) -> str:
    """The repo to use, where `name` is what `auto` would like. Nothing is created."""
    user = check(push_to, run_id, overwrite)
    if push_to != "auto":
        return push_to
    wanted = f"{user}/{name}"
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    chosen = next(repo for repo in itertools.chain([wanted], numbered) if is_free(repo, run_id))
    if chosen != wanted:
        log.warning(f"Another run has the name {wanted}, so this one is {chosen}.")
    return chosen


def create(repo_id: str, public: bool, kind: str = "model") -> None:
    action = f"get write access to {repo_id}"
    call(action, lambda: HfApi().create_repo(repo_id, private=not public, repo_type=kind, exist_ok=True))
    call(action, lambda: HfApi().auth_check(repo_id, repo_type=kind, write=True))


def make_public(repo_id: str) -> None:
    if call(f"look at {repo_id}", lambda: HfApi().model_info(repo_id)).private:
        try:
            call(f"make {repo_id} public", lambda: HfApi().update_repo_settings(repo_id, private=False))
        except HubError as error:
            if error.status != 403:
                raise
            # A sign-in does not ask for the scope manage-repos, which could also delete any of the user's repos.
            raise UserError(
                "The model is on the Hub, but is still private: this token may not change a repo's settings. "
                f"Make it public at {url_of(repo_id)}/settings"
            ) from None
