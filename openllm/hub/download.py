"""Repos pinned to a commit, and their files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from openllm.hub.client import call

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
    sizes: dict[str, int]
    private: bool

    def download(self, names: Iterable[str], into: Path | None = None) -> Path:
        """Fetch these files, and return the folder that holds them."""
        folder = Path()
        for name in names:
            folder = self.download_file(name, into).parents[name.count("/")]
        return folder

    def download_file(self, name: str, into: Path | None = None) -> Path:
        def fetch() -> str:
            return HfApi().hf_hub_download(self.repo_id, name, repo_type=self.kind, revision=self.sha, local_dir=into)

        return Path(call(f"download {name} from {self.repo_id}", fetch))


# What this process has pinned it can load again with no network, as the export may have to.
pinned: dict[tuple[str, str | None, str], Snapshot] = {}


def pin(repo_id: str, revision: str | None, kind: str = "model") -> Snapshot:
    """Ask the Hub even when the files are cached: the cache may be stale, or another user's."""
    if (repo_id, revision, kind) in pinned:
        return pinned[repo_id, revision, kind]
    action = f"open the {kind} {repo_id}"
    info = call(action, lambda: HfApi().repo_info(repo_id, revision=revision, repo_type=kind, files_metadata=True))
    gated = bool(getattr(info, "gated", False))
    if gated:
        call(action, lambda: HfApi().auth_check(repo_id, repo_type=kind))
    sizes = {file.rfilename: file.size or 0 for file in getattr(info, "siblings", None) or []}
    snapshot = Snapshot(repo_id, kind, str(info.sha), sizes, private=bool(info.private) or gated)
    return pinned.setdefault((repo_id, snapshot.sha, kind), snapshot)
