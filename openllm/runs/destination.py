"""The repo that a run publishes to: its name, and the proof before step 1 that the upload can succeed."""

import itertools
import re
from pathlib import Path

from huggingface_hub import HfApi

from openllm.hub import repos
from openllm.hub.client import HubError, call
from openllm.hub.download import DATASET_NAME
from openllm.messages import Message, UserError, warn
from openllm.runs import branch
from openllm.settings import DEFAULT_DATA, DataSettings


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:30].strip("-")


def data_name(source: str) -> str:
    hub_name = None if Path(source).exists() else DATASET_NAME.fullmatch(source)
    if hub_name:
        return "" if hub_name["repo"] == DEFAULT_DATA else slug(hub_name["repo"].split("/")[1])
    return slug(Path(source).name.split(".")[0]) or "custom"


def automatic_name(family: str, steps: int, settings: DataSettings) -> str:
    """`steps` counts the base's too."""
    thousands = f"{steps / 1000:.3f}".rstrip("0").rstrip(".")
    subject = next(filter(None, map(data_name, settings.data)), "")
    return "-".join(filter(None, (family, subject, f"extended-{thousands}k")))


def is_free(repo_id: str, run_id: str, token: str | None = None) -> bool:
    """Whether the repo is missing, blank, or this run's own."""
    try:
        files = call(Message("look at {repo_id}", repo_id=repo_id), lambda: HfApi(token=token).list_repo_files(repo_id))
    except HubError as error:
        if error.not_found:
            return True
        raise
    marker = branch.read_marker(repo_id, token)
    if marker and marker.run_id == run_id:
        return True
    return set(files) <= repos.BLANK_REPO and marker is None


def check(push_to: str, run_id: str, overwrite: bool, token: str | None = None) -> str:
    """The user's name, if the token and the name will do."""
    user = repos.check_token(push_to, token)
    if push_to != "auto" and not overwrite and not is_free(push_to, run_id, token):
        raise UserError(
            "{push_to} already holds another model. Choose another name, or pass --overwrite.", push_to=push_to
        )
    return user


def choose(push_to: str, name: str, run_id: str, overwrite: bool, token: str | None = None) -> str:
    """The repo to use, where `name` is what `auto` would like. Nothing is created."""
    user = check(push_to, run_id, overwrite, token)
    if push_to != "auto":
        return push_to
    wanted = f"{user}/{name}"
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    chosen = next(repo for repo in itertools.chain([wanted], numbered) if is_free(repo, run_id, token))
    if chosen != wanted:
        warn("Another run has the name {wanted}, so this one is {chosen}.", wanted=wanted, chosen=chosen)
    return chosen
