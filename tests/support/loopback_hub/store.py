"""What the Hub holds: repos, and the storage that they use."""

import hashlib
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tests.support.loopback_hub.request import missing, refusal

LFS_ABOVE_BYTES = 100_000
LFS_SUFFIXES = (".parquet", ".bin", ".pt", ".safetensors", ".model")
FREED_AFTER_SECONDS = 36 * 3600
STORAGE_FULL = "Private repository storage limit reached, please upgrade your plan"
Files = dict[str, bytes]


def is_large(path: str, size: int) -> bool:
    return size > LFS_ABOVE_BYTES or path.endswith(LFS_SUFFIXES)


@dataclass
class Repo:
    private: bool = False
    protected: bool = False  # a private Space whose app anyone can open
    gated: bool = False
    modified: float = 0
    space: dict[str, Any] = field(default_factory=lambda: {"variables": {}, "secrets": {}})
    trees: dict[str, Files] = field(default_factory=dict)
    history: dict[str, list[str]] = field(default_factory=dict)  # branch -> commits, newest first
    titles: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    def commit(self, branch: str, files: Files, title: str) -> str:
        sha = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.trees[sha], self.titles[sha] = files, title
        self.history.setdefault(branch, []).insert(0, sha)
        if branch == "main":  # whether another branch counts is not documented
            self.modified = time.time()
        return sha

    def sha(self, revision: str) -> str:
        if revision in self.history:
            return self.history[revision][0]
        if revision in self.tags or revision in self.trees:
            return self.tags.get(revision, revision)
        raise missing("Revision")


class Storage:
    """Each owner's large files. One that is replaced counts until 36 hours after a squash has dropped it."""

    def __init__(self) -> None:
        self.quota_bytes = float("inf")
        self.sizes: dict[str, dict[bytes, int]] = defaultdict(dict)  # by owner and digest
        self.freed_at: dict[bytes, float] = {}
        self.now = time.time

    @staticmethod
    def large_files(trees: list[Files]) -> dict[bytes, int]:
        contents = {data for files in trees for name, data in files.items() if is_large(name, len(data))}
        return {hashlib.sha256(data).digest(): len(data) for data in contents}

    def counted(self, owner: str) -> dict[bytes, int]:
        now = self.now()
        return {digest: size for digest, size in self.sizes[owner].items() if self.freed_at.get(digest, now) >= now}

    def is_full(self, owner: str) -> bool:
        return sum(self.counted(owner).values()) >= self.quota_bytes

    def take(self, owner: str, files: Files) -> None:
        added, counted = self.large_files([files]), self.counted(owner)
        if added.keys() - counted.keys() and sum((counted | added).values()) > self.quota_bytes:
            raise refusal(400, STORAGE_FULL)
        self.sizes[owner] = counted | added
        self.freed_at = {digest: time for digest, time in self.freed_at.items() if digest not in added}

    def squash(self, repo: Repo, branch: str) -> str:
        dropped = [repo.trees[sha] for sha in repo.history.pop(branch)]
        sha = repo.commit(branch, dropped[0], "Squash")
        kept = [repo.trees[it] for commits in repo.history.values() for it in commits]
        for digest in self.large_files(dropped).keys() - self.large_files(kept).keys():
            self.freed_at[digest] = self.now() + FREED_AFTER_SECONDS
        return sha
