"""Naming, creating and opening up repos."""

import re

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from openllm.hub.client import TOKEN_CURE, HubError, call, url_of, whoami
from openllm.hub.download import REPO_ID
from openllm.messages import Message, UsageError, UserError

BLANK_REPO = {".gitattributes", "README.md"}


def check_name(name: str) -> None:
    try:
        validate_repo_id(name)
        valid = re.fullmatch(REPO_ID, name, re.ASCII) is not None
    except HFValidationError:
        valid = False
    if not valid:
        raise UsageError(
            "{name!r} is not a repo name. Use OWNER/NAME, in letters, digits and single - _ or .", name=name
        )


def check_token(push_to: str, token: str | None = None) -> str:
    """The user's name, if their token could write to `push_to`."""
    if push_to != "auto":
        check_name(push_to)
    user = whoami(token)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("The token is read-only, so nothing can be uploaded. {token_cure}", token_cure=TOKEN_CURE)
    return user["name"]


def check_owner(push_to: str, token: str | None = None) -> None:
    """What can be known of the right to make a repo, without making it."""
    if push_to == "auto":
        return
    check_name(push_to)
    user, owner = whoami(token), push_to.partition("/")[0]
    own = [user["name"], *(org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") != "read")]
    if owner.lower() not in map(str.lower, own):
        raise UserError(
            "You cannot write to the repos of {owner}. Begin the name with one of: {own}.", owner=owner, own=own
        )


def create(repo_id: str, public: bool, kind: str = "model") -> None:
    action = Message("get write access to {repo_id}", repo_id=repo_id)
    call(action, lambda: HfApi().create_repo(repo_id, private=not public, repo_type=kind, exist_ok=True))
    call(action, lambda: HfApi().auth_check(repo_id, repo_type=kind, write=True))


def is_private(repo_id: str, token: str | None = None, kind: str = "model") -> bool:
    info = call(
        Message("look at {repo_id}", repo_id=repo_id), lambda: HfApi(token=token).repo_info(repo_id, repo_type=kind)
    )
    return bool(info.private)


def files_in(
    repo_id: str, revision: str = "main", token: str | None = None, patience: float = 1, kind: str = "model"
) -> dict[str, RepoFile]:
    """Empty if the repo or the branch is missing."""

    def fetch() -> dict[str, RepoFile]:
        tree = HfApi(token=token).list_repo_tree(repo_id, recursive=True, revision=revision, repo_type=kind)
        return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    try:
        return call(Message("look at {repo_id}", repo_id=repo_id), fetch, patience)
    except HubError as error:
        if error.not_found:
            return {}
        raise


def make_public(repo_id: str) -> None:
    action = Message("make {repo_id} public", repo_id=repo_id)
    try:
        call(action, lambda: HfApi().update_repo_settings(repo_id, private=False))
    except HubError as error:
        if error.status != 403:
            raise
        # A sign-in does not ask for the scope manage-repos, which could also delete any of the user's repos.
        raise UserError(
            "The model is on the Hub, but is still private: this token may not change a repo's settings. Make it "
            "public at {url}/settings",
            url=url_of(repo_id),
        ) from None
