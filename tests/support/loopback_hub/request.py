"""One request: who makes it, what they may do, and the reply."""

from __future__ import annotations

import json
import time
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlparse

if TYPE_CHECKING:
    from tests.support.loopback_hub.server import Hub


class Reply(Exception):  # noqa: N818
    """Raised by a route to answer the request."""

    def __init__(self, status: int, body: Any = b"", headers: dict[str, str] | None = None):
        self.status, self.headers = status, headers or {}
        self.body = body if isinstance(body, bytes) else json.dumps(body).encode()


def missing(kind: str, **headers: str) -> Reply:
    return Reply(404, {"error": f"{kind} not found"}, {"X-Error-Code": f"{kind}NotFound", **headers})


def refusal(status: int, message: str, **headers: Any) -> Reply:
    return Reply(status, {"error": message}, {"X-Error-Message": message, **headers})


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def log_message(self, *args: Any) -> None:
        pass

    def answer(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.query = dict(parse_qsl(urlparse(self.path).query))
        try:
            with self.server.lock:
                self.route(urlparse(self.path).path)
            raise Reply(400, {"error": f"the stand-in has no route {self.command} {self.path}"})
        except Reply as reply:
            self.server.log.append(f"{self.command} {self.path} {reply.status}")
            time.sleep(float(reply.headers.get("X-Delay", 0)))
            self.server.served_bytes += len(reply.body) * (self.command == "GET")
            if reply.status == 0:
                self.close_connection = True
                return
            self.send_response(reply.status)
            for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer  # noqa: N815

    def route(self, path: str) -> None:
        raise NotImplementedError

    def caller(self, required: bool = False) -> tuple[str, str]:
        """The token's kind, and its user."""
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        role, _, user = token.partition("-")
        if role == "oauth" and token in self.server.revoked:
            raise refusal(401, 'OAuth token has expired: "exp" claim timestamp check failed')
        is_known = role in ("read", "write") or (role == "oauth" and user in self.server.scopes)
        if is_known and user and token not in self.server.revoked:
            return role, user
        if token or required:
            raise refusal(401, "Invalid credentials in Authorization header")
        return "", ""

    def has_scope(self, *scopes: str) -> bool:
        """Only a sign-in's token is limited by scopes."""
        role, user = self.caller()
        return role != "oauth" or any(scope in self.server.scopes[user] for scope in scopes)

    def belongs_to(self, owner: str) -> bool:
        user = self.caller()[1]
        return user == owner or user in self.server.orgs.get(owner, {})

    def require_write(self, repo_id: str, scopes: tuple[str, ...] = ("write-repos", "manage-repos")) -> None:
        role, _ = self.caller(required=True)
        if role == "read" or not self.belongs_to(repo_id.split("/")[0]) or not self.has_scope(*scopes):
            raise refusal(403, f"This token may not write to {repo_id}")

    def require_management(self, repo_id: str) -> None:
        """The Hub's docs do not say which scope covers settings and deletion; this is the strictest reading."""
        self.require_write(repo_id, ("manage-repos",))
