"""Accounts, and signing in by OpenID Connect's code flow."""

import base64
import time
import uuid
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlencode

from tests.support.loopback_hub.request import Reply, Request, refusal

CLIENT_ID, CLIENT_SECRET = "id", "secret"
TOKEN_SECONDS = 30 * 24 * 3600
CONSENT_PAGE = b"""<!doctype html><title>Sign in</title><form method="post">
<label>Username <input name="user"></label> <button>Authorize</button> <button name="deny" value="1">Deny</button>
</form>"""


@cache
def signing_key() -> Any:
    from joserfc.jwk import ECKey  # comes with gradio[oauth], which the other routes do without

    return ECKey.generate_key("P-256", auto_kid=True)


class SignInRoutes(Request):
    def whoami(self) -> None:
        role, user = self.caller(required=True)
        orgs = [{"name": org, "roleInOrg": roles[user]} for org, roles in self.server.orgs.items() if user in roles]
        if not self.has_scope("read-memberships"):
            orgs = [{"name": org["name"]} for org in orgs]
        auth = {"type": "oauth"} if role == "oauth" else {"type": "access_token", "accessToken": {"role": role}}
        is_pro = user not in self.server.free_accounts
        raise Reply(200, {"type": "user", "name": user, "isPro": is_pro, "orgs": orgs, "auth": auth})

    def sign_in(self, path: str) -> None:
        url, form = self.server.url, dict(parse_qsl(self.body.decode()))
        if path == "/.well-known/openid-configuration":
            routes = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "jwks"}
            places = {name: f"{url}/oauth/{route}" for name, route in routes.items()}
            raise Reply(200, {"issuer": url, "id_token_signing_alg_values_supported": ["ES256"], **places})
        if path == "/oauth/jwks":
            raise Reply(200, {"keys": [signing_key().as_dict(private=False)]})
        if path == "/oauth/authorize":
            self.authorize(form)
        if path == "/oauth/token":
            self.give_token(form)

    def authorize(self, form: dict[str, str]) -> None:
        if self.command == "GET":
            raise Reply(200, CONSENT_PAGE, {"Content-Type": "text/html"})
        answer, back = {"error": "access_denied"}, self.query["redirect_uri"]
        if "deny" not in form:
            answer = {"code": uuid.uuid4().hex}
            self.server.grants[answer["code"]] = self.query | {"user": form["user"]}
        query = urlencode(answer | {"state": self.query["state"]})
        raise Reply(303, headers={"Location": f"{back}{'&' if '?' in back else '?'}{query}"})

    def give_token(self, form: dict[str, str]) -> None:
        from joserfc import jwt

        grant = self.server.grants.pop(form.get("code", ""), None)
        client = base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        if self.headers.get("Authorization") != f"Basic {client}":
            raise refusal(401, "invalid_client")
        if not grant or grant["redirect_uri"] != form.get("redirect_uri"):
            raise refusal(400, "invalid_grant")
        user, now = grant["user"], int(time.time())
        self.server.scopes[user] = grant["scope"].split()
        claims = {"iss": self.server.url, "aud": CLIENT_ID, "iat": now, "exp": now + 3600, "nonce": grant["nonce"]}
        claims |= {"sub": user, "name": user, "preferred_username": user, "profile": "", "picture": ""}
        identity = jwt.encode({"alg": "ES256", "kid": signing_key().kid}, claims, signing_key())
        token = {"access_token": f"oauth-{user}", "token_type": "bearer", "expires_in": TOKEN_SECONDS}
        raise Reply(200, token | {"scope": grant["scope"], "id_token": identity})
