"""The routes for repos and their files."""

import base64
import hashlib
import json
import re
import time
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs

from tests.support.loopback_hub.request import Reply, Request, missing, refusal
from tests.support.loopback_hub.store import STORAGE_FULL, Files, Repo, is_large


def blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def upload_plan(path: str, size: int) -> dict[str, Any]:
    return {"path": path, "shouldIgnore": False, "uploadMode": "lfs" if is_large(path, size) else "regular"}


class RepoRoutes(Request):
    def repo(self, kind: str, repo_id: str) -> Repo:
        repo = self.server.repos.get((kind, repo_id))
        if repo is None or (repo.private and not self.belongs_to(repo_id.split("/")[0])):
            raise missing("Repo")
        return repo

    def repo_url(self, kind: str, repo_id: str) -> str:
        return f"{self.server.url}/{'' if kind == 'model' else kind + 's/'}{repo_id}"

    def list_repos(self, kind: str) -> None:
        """One author's, the last to change first."""
        listed, author = [], self.query["author"]
        for (repo_kind, repo_id), repo in sorted(self.server.repos.items(), key=lambda it: -it[1].modified):
            if (repo_kind, repo_id.split("/")[0]) == (kind, author) and (self.belongs_to(author) or not repo.private):
                modified = datetime.fromtimestamp(repo.modified, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
                siblings = [{"rfilename": name} for name in repo.trees[repo.sha("main")]]
                extras = {"lastModified": modified, "siblings": siblings}
                listed.append({"id": repo_id} | {key: extras[key] for key in extras if f"expand={key}" in self.path})
        self.reply_with_page(listed)

    def reply_with_page(self, entries: list[dict[str, Any]]) -> None:
        start = int(self.query.get("cursor", 0))
        end, headers = start + self.server.page_size, {}
        if end < len(entries):
            path, _, query = re.sub(r"&cursor=\d+", "", self.path).partition("?")
            headers["Link"] = f'<{self.server.url}{path}?{query}&cursor={end}>; rel="next"'
        raise Reply(200, entries[start:end], headers)

    def create_repo(self, request: dict[str, Any]) -> None:
        kind = request.get("type") or "model"
        repo_id = f"{request.get('organization') or self.caller(required=True)[1]}/{request['name']}"
        self.require_write(repo_id, ("contribute-repos", "manage-repos"))
        if kind == "space" and repo_id.split("/")[0] in self.server.free_accounts:
            raise refusal(402, "Gradio and Docker Spaces require a paid plan")
        if (kind, repo_id) in self.server.repos:
            raise Reply(409, {"error": "Repo exists", "url": self.repo_url(kind, repo_id)})
        repo = Repo(private=bool(request.get("private")) or request.get("visibility") == "private")
        repo.commit("main", {".gitattributes": b"*.safetensors filter=lfs\n"}, "initial commit")
        self.server.repos[kind, repo_id] = repo
        raise Reply(200, {"url": self.repo_url(kind, repo_id)})

    def delete_repo(self, request: dict[str, Any]) -> None:
        kind, repo_id = request.get("type") or "model", f"{request['organization']}/{request['name']}"
        self.repo(kind, repo_id)
        self.require_management(repo_id)
        del self.server.repos[kind, repo_id]
        raise Reply(200, {})

    def repo_api(self, kind: str, repo_id: str, action: str, revision: str, folder: str) -> None:
        repo, owner, storage = self.repo(kind, repo_id), repo_id.split("/")[0], self.server.storage
        if action in ("variables", "secrets", "hardware", "pause"):
            self.configure_space(repo_id, repo, action)
        if action == "settings":
            self.require_management(repo_id)
            request = json.loads(self.body)
            repo.private = request.get("private", request.get("visibility") != "public")
            repo.protected = request.get("visibility") == "protected"
            raise Reply(200, {})
        if action == "auth-check":
            self.require_access(repo, repo_id)
        writes = action in ("preupload", "commit", "branch", "tag", "super-squash", "xet-write-token")
        if writes or (action, revision) == ("auth-check", "write"):
            self.require_write(repo_id)
        if action == "auth-check":
            raise Reply(200, {})
        if action == "xet-write-token":
            if storage.is_full(owner):
                raise refusal(403, STORAGE_FULL)
            raise Reply(200, {"casUrl": f"{self.server.url}/_xet", "exp": int(time.time()) + 900, "accessToken": "xet"})
        if action in ("branch", "tag"):
            self.change_ref(repo, action, revision)
        if action == "refs":
            heads = {"branches": {b: repo.sha(b) for b in repo.history}, "tags": repo.tags, "converts": {}}
            raise Reply(200, {
                group: [{"name": name, "ref": name, "targetCommit": sha} for name, sha in refs.items()]
                for group, refs in heads.items()
            })  # fmt: skip
        sha = repo.sha(revision or "main")
        files = repo.trees[sha]
        if action in ("", "revision"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            flags = {"private": repo.private, "gated": repo.gated and "manual"}
            if kind == "space":
                flags["visibility"] = "protected" if repo.protected else "private" if repo.private else "public"
            # Cut off without a sign, unlike a tree, which has pages.
            raise Reply(200, {"id": repo_id, "sha": sha, "siblings": siblings[: self.server.page_size], **flags})
        if action in ("tree", "paths-info"):
            self.list_files(files, action, folder)
        if action == "commits":
            blank = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            commits = repo.history.get(revision, [sha])
            raise Reply(200, [{"id": c, "title": repo.titles[c], **blank} for c in commits])
        if action == "preupload":
            raise Reply(200, {"files": [upload_plan(f["path"], f["size"]) for f in json.loads(self.body)["files"]]})
        if action == "commit":
            files, title = self.apply_commit(dict(files), sha)
            if repo.private:
                storage.take(owner, files)
            sha = repo.commit(revision, files, title)
            raise Reply(200, {"commitOid": sha, "commitUrl": f"{self.repo_url(kind, repo_id)}/commit/{sha}"})
        if action == "super-squash":
            raise Reply(200, {"commitId": storage.squash(repo, revision)})

    def require_access(self, repo: Repo, repo_id: str) -> None:
        if repo.gated and self.caller()[1] != repo_id.split("/")[0]:
            raise Reply(403, {"error": "Access is restricted"}, {"X-Error-Code": "GatedRepo"})

    def configure_space(self, repo_id: str, repo: Repo, action: str) -> None:
        self.require_management(repo_id)
        request = json.loads(self.body or b"{}")
        if self.command == "GET":
            raise Reply(200, {key: {"value": value} for key, value in repo.space[action].items()})
        if action in ("variables", "secrets"):
            repo.space[action][request["key"]] = request["value"]
            raise Reply(200, {})
        repo.space[action] = request.get("flavor", True)
        raise Reply(200, {"stage": "RUNNING", "hardware": {}})

    def change_ref(self, repo: Repo, action: str, name: str) -> None:
        refs: dict[str, Any] = repo.history if action == "branch" else repo.tags
        if self.command == "DELETE":
            if refs.pop(name, None) is None:
                raise missing("Revision")
            raise Reply(200, {})
        request = json.loads(self.body or b"{}")
        if action == "branch":
            value: Any = [repo.sha(request.get("startingPoint", "main"))]
        else:
            name, value = request["tag"], repo.sha(name)
        if name in refs:
            raise Reply(409, {"error": "Reference already exists"})
        refs[name] = value
        raise Reply(200, {})

    def apply_commit(self, files: Files, head: str) -> tuple[Files, str]:
        header, *changes = map(json.loads, self.body.splitlines())
        if not head.startswith(header["value"].get("parentCommit", head)):
            raise Reply(412, {"error": "The branch has moved"})
        for change in changes:
            key, value = change["key"], change["value"]
            path = value["path"]
            if key == "file":
                files[path] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[path] = self.server.blobs[value["oid"]]
            else:
                gone = [n for n in files if n == path or n.startswith(path.rstrip("/") + "/")]
                if not gone:
                    raise missing("Entry")
                for name in gone:
                    del files[name]
        return files, header["value"]["summary"]

    def list_files(self, files: Files, action: str, folder: str) -> None:
        entries = {n: {"type": "file", "path": n, "size": len(d), "oid": blob_id(d)} for n, d in files.items()}
        for parent in {str(p) for name in files for p in PurePosixPath(name).parents[:-1]}:
            entries[parent] = {"type": "directory", "path": parent, "oid": "0" * 40}
        if action == "paths-info":
            raise Reply(200, [entries[p] for p in parse_qs(self.body.decode())["paths"] if p in entries])
        if folder and entries.get(folder, {}).get("type") != "directory":
            raise missing("Entry")
        recursive = "recursive=true" in self.path.lower()
        prefix = f"{folder}/" if folder else ""
        below = (n for n in entries if n.startswith(prefix))
        self.reply_with_page([entries[n] for n in sorted(below) if recursive or "/" not in n[len(prefix) :]])

    def download(self, kind: str, repo_id: str, revision: str, name: str) -> None:
        repo = self.repo(kind, repo_id)
        self.require_access(repo, repo_id)
        headers = {"X-Repo-Commit": repo.sha(revision)}
        content = repo.trees[repo.sha(revision)].get(name)
        if content is None:
            raise missing("Entry", **headers)
        headers["ETag"] = f'"{blob_id(content)}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            raise Reply(206, content[first : last + 1], headers)
        raise Reply(200, content, headers)
