"""Repos pinned to a commit, and their files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from openllm.hub.client import HubError, call
from openllm.messages import Message, UserError
from openllm.system.formats import Format

REPO_ID = r"\w[\w.-]*/\w[\w.-]*"
MODEL_NAME = re.compile(rf"(?P<repo>{REPO_ID})(@(?P<revision>\w[\w./-]*))?", re.ASCII)
DATASET_NAME = re.compile(
    rf"(?P<repo>{REPO_ID})(:(?P<config>[\w.-]*)(:(?P<split>[\w.-]+))?)?(@(?P<revision>\w[\w./-]*))?", re.ASCII
)


@dataclass(frozen=True)
class Snapshot:
    repo_id: str
    kind: str
    sha: str
    private: bool

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self.sizes_under("")

    def sizes_under(self, folder: str) -> dict[str, int]:
        """From the tree, which comes in pages. The list in a repo's info is cut off when it is long."""

        def fetch() -> dict[str, int]:
            tree = HfApi().list_repo_tree(self.repo_id, folder, recursive=True, revision=self.sha, repo_type=self.kind)
            return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}

        return call(Message("list the files of {repo_id}", repo_id=self.repo_id), fetch)

    def download(self, names: Iterable[str], into: Path | None = None) -> Path:
        """Fetch these files, and return the folder that holds them."""
        folder = Path()
        for name in names:
            folder = self.download_file(name, into).parents[name.count("/")]
        return folder

    def download_file(self, name: str, into: Path | None = None) -> Path:
        def fetch() -> str:
            return HfApi().hf_hub_download(self.repo_id, name, repo_type=self.kind, revision=self.sha, local_dir=into)

        return Path(call(Message("download {name} from {repo_id}", name=name, repo_id=self.repo_id), fetch))


# What this process has pinned it can load again with no network, as the export may have to.
pinned: dict[tuple[str, str | None, str], Snapshot] = {}


def pin(repo_id: str, revision: str | None, kind: str = "model") -> Snapshot:
    """Ask the Hub even when the files are cached: the cache may be stale, or another user's."""
    if (repo_id, revision, kind) in pinned:
        return pinned[repo_id, revision, kind]
    action = Message("open the {kind} {repo_id}", kind=kind, repo_id=repo_id)
    info = call(action, lambda: HfApi().repo_info(repo_id, revision=revision, repo_type=kind))
    gated = bool(getattr(info, "gated", False))
    if gated:
        call(action, lambda: HfApi().auth_check(repo_id, repo_type=kind))
    snapshot = Snapshot(repo_id, kind, str(info.sha), private=bool(info.private) or gated)
    return pinned.setdefault((repo_id, snapshot.sha, kind), snapshot)


def peek(
    repo_id: str, branch: str, name: str, form: Format, token: str | None = None, patience: float = 1
) -> dict[str, Any] | None:
    """One of our small JSON files as it is now, or None if it is not there.

    The library's download takes several calls, and falls back on a stale cached copy without a word.
    """

    def fetch() -> Any:
        response = get_session().get(hf_hub_url(repo_id, name, revision=branch), headers=build_hf_headers(token=token))
        hf_raise_for_status(response)
        return response

    try:
        content = call(Message("read {name} in {repo_id}", name=name, repo_id=repo_id), fetch, patience).json()
    except HubError as error:
        if error.not_found:
            return None
        raise
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UserError(
            "{name} on the branch {branch} of {repo_id} is not a JSON object. Restore or delete it.",
            name=name,
            branch=branch,
            repo_id=repo_id,
        )
    return form.upgraded(content, f"{repo_id}/{name}")
