"""Who is asking, and what they may do."""

import os
import re
from dataclasses import dataclass, field

from huggingface_hub import get_token

from openllm.hub.client import whoami
from openllm.messages import UserError
from openllm.runs.folder import Run
from openllm.system import machine

SIGN_IN = "Sign in with Hugging Face first. From a script, use Client(space, oauth_token=...)."
OWN_TRAINER = "A trainer of your own is free on your own machine. On a paid plan, you can duplicate this Space."


@dataclass(frozen=True)
class Caller:
    name: str | None = None
    token: str | None = field(default=None, repr=False)
    is_owner: bool = False
    may_start: bool = False
    refusal: str = SIGN_IN

    def check_may_start(self) -> None:
        if not self.may_start:
            raise UserError(self.refusal)

    def may_see(self, run: Run) -> bool:
        return self.is_owner or (self.name is not None and self.name == run.record().starter)

    def check_may_see(self, run: Run) -> None:
        if not self.may_see(run):
            raise UserError(
                "Only the user who started this run, or the Space's owner, may do that. Sign in as one of them."
            )


def identify(token: str | None) -> Caller:
    """Outside a Space, whoever reaches the page is its owner: they are on this machine, or have the password."""
    if not machine.in_space():
        return Caller(token=get_token(), is_owner=True, may_start=True)
    if not token:
        return Caller()
    try:
        user = whoami(token)  # a token that a script sends has not been checked by anyone yet
    except UserError as error:
        return Caller(refusal=str(error))
    owner = (os.environ.get("SPACE_AUTHOR_NAME") or os.environ["SPACE_ID"].split("/")[0]).lower()
    administers = [org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") == "admin"]
    is_owner = owner in map(str.lower, [user["name"], *administers])
    allowed = re.split(r"[\s,]+", os.environ.get("OPENLLM_ALLOWED_USERS", "").lower())
    may_start = is_owner or "*" in allowed or user["name"].lower() in allowed
    refusal = f"Only {owner} and the users they name may start runs here. {OWN_TRAINER}"
    return Caller(user["name"], token, is_owner, may_start, refusal)
