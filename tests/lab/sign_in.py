"""An OAuth server in the lab, with the endpoints that Claude Code and Codex use around a sign-in.

A refresh token works once. Its second use ends the whole sign-in, as it does at servers that rotate tokens.

    claude auth login           # then type CODE at its prompt
    codex login --device-auth   # the user approves at once
"""

import json
import secrets
import threading
import time
from base64 import urlsafe_b64encode
from dataclasses import dataclass
from urllib.parse import parse_qsl

# What the user copies from the browser. Claude Code wants a code and a state.
CODE = "lab-code#lab-state"
EMAIL = "ada@example.com"
# In every real token, so that one search finds any of them.
REAL = "lab-real-token"
ACCOUNT = "11111111-2222-4333-8444-555555555555"
_SCOPE = "user:profile user:inference user:sessions:claude_code user:mcp_servers"


@dataclass
class Session:
    # None once it has expired.
    access: str | None
    refresh: str
    is_openai: bool
    ended: bool = False


class SignInServer:
    """`events` lists what happened: sign-in, refresh, sign-out, reuse, and lasting key."""

    def __init__(self, origin, lifetime=3600, plan="plus"):
        self.lifetime = lifetime
        self.plan = plan
        self.events = []
        self.sessions = []
        # The fields of each request for tokens.
        self.asked = []
        # Called when a refresh has arrived, before it is looked at.
        self.before_refresh = lambda: None
        self._origin = origin
        self._by_token = {}
        self._lock = threading.Lock()
        origin.routes |= {
            "/v1/oauth/token": self._token,
            "/v1/oauth/token/revoke": self._revoke,
            "/oauth/token": self._token,
            "/oauth/revoke": self._revoke,
            "/api/accounts/deviceauth/usercode": self._user_code,
            "/api/accounts/deviceauth/token": self._device_approved,
            "/api/oauth/claude_cli/create_api_key": self._lasting_key,
            "/api/oauth/profile": lambda handler: _reply(handler, _CLAUDE_PROFILE),
            "/api/oauth/claude_cli/roles": lambda handler: _reply(handler, {"organization_role": "admin"}),
            "/backend-api/wham/accounts/check": self._accounts,
            "/backend-api/wham/config/bundle": lambda handler: _reply(handler, {}),
            "/backend-api/codex/models": lambda handler: _reply(handler, {"models": []}),
            "/whoami": lambda handler: _reply(handler, {"session": self._session_of(handler)}),
        }
        self.protect("/api/oauth/", "/backend-api/", "/whoami")

    def protect(self, *prefixes):
        """The origin's routes under these paths answer 401 to any but a live access token."""
        for path, route in list(self._origin.routes.items()):
            if path.startswith(prefixes):
                self._origin.routes[path] = self._protected(route)

    def protect_models(self):
        """Call it after making the `ModelServer`. A ChatGPT sign-in uses another path than a key does."""
        self._origin.routes["/backend-api/codex/responses"] = self._origin.routes["/v1/responses"]
        self.protect("/v1/messages", "/v1/responses", "/backend-api/codex/responses")

    def expire(self):
        """Every access token that exists stops working."""
        for session in self.sessions:
            session.access = None

    def _protected(self, route):
        def checked(handler):
            if self._session_of(handler) is not None:
                return route(handler)
            b"".join(handler.body())
            error = {"type": "authentication_error", "code": "token_expired", "message": "The token expired."}
            return _reply(handler, {"type": "error", "error": error}, 401)

        return checked

    def _session_of(self, handler):
        """Its number."""
        token = handler.headers.get("Authorization", "").partition(" ")[2]
        live = (n for n, each in enumerate(self.sessions) if each.access == token and not each.ended)
        return next(live, None)

    def _token(self, handler):
        self.asked.append(fields := _fields(handler))
        if fields.get("grant_type") == "refresh_token":
            self.before_refresh()
        with self._lock:
            answer = self._grant(fields, is_openai=handler.path.startswith("/oauth/"))
        _reply(handler, answer or {"error": "invalid_grant"}, 200 if answer else 400)

    def _grant(self, fields, is_openai):
        grant = fields.get("grant_type")
        if grant == "authorization_code" and fields.get("code") == CODE.partition("#")[0]:
            self.sessions.append(Session(None, "", is_openai))
            self.events.append("sign-in")
            return self._issue(self.sessions[-1])
        if fields.get("subject_token") in self._by_token:
            self.events.append("lasting key")
            return {"access_token": f"{REAL}-lasting-key"}
        session = self._by_token.get(fields.get("refresh_token"))
        if grant != "refresh_token" or not session or session.ended:
            return None
        if fields["refresh_token"] != session.refresh:
            session.ended = True
            self.events.append("reuse")
            return None
        self.events.append("refresh")
        return self._issue(session)

    def _issue(self, session):
        session.access, session.refresh = (f"{REAL}-{secrets.token_urlsafe(24)}" for _ in range(2))
        answer = {"access_token": session.access, "refresh_token": session.refresh}
        if session.is_openai:
            answer["id_token"] = self._id_token()
        self._by_token |= dict.fromkeys(answer.values(), session)
        answer |= {"token_type": "Bearer", "expires_in": self.lifetime, "scope": _SCOPE}
        return answer | {"account": {"uuid": ACCOUNT, "email_address": EMAIL}, "organization": _ORGANIZATION}

    def _id_token(self):
        account = {"chatgpt_account_id": ACCOUNT, "chatgpt_user_id": "user", "chatgpt_plan_type": self.plan}
        claims = {"email": EMAIL, "exp": int(time.time()) + 3600, "https://api.openai.com/auth": account}
        parts = (urlsafe_b64encode(json.dumps(each).encode()) for each in ({"alg": "RS256"}, claims))
        return ".".join([*(part.decode().rstrip("=") for part in parts), f"{REAL}-{secrets.token_hex(8)}"])

    def _revoke(self, handler):
        if session := self._by_token.get(_fields(handler).get("token")):
            session.ended = True
            self.events.append("sign-out")
        _reply(handler, {})

    def _user_code(self, handler):
        _fields(handler)
        _reply(handler, {"device_auth_id": "device", "user_code": "LAB-CODE", "interval": "0"})

    def _device_approved(self, handler):
        _fields(handler)
        code = CODE.partition("#")[0]
        _reply(handler, {"authorization_code": code, "code_challenge": "challenge", "code_verifier": "proof"})

    def _lasting_key(self, handler):
        b"".join(handler.body())
        self.events.append("lasting key")
        _reply(handler, {"raw_key": f"{REAL}-lasting-key"})

    def _accounts(self, handler):
        account = {"id": ACCOUNT, "name": "Ada", "plan_type": self.plan, "structure": "personal"}
        account |= {"workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"}
        _reply(handler, {"accounts": [account], "account_ordering": [ACCOUNT], "default_account_id": ACCOUNT})


_ORGANIZATION = {"uuid": ACCOUNT, "name": "Lab", "organization_type": "claude_max"}
_CLAUDE_PROFILE = {"account": {"uuid": ACCOUNT, "email": EMAIL}, "organization": _ORGANIZATION}


def _fields(handler):
    text = b"".join(handler.body()).decode()
    return json.loads(text) if "json" in handler.headers.get("Content-Type", "") else dict(parse_qsl(text))


def _reply(handler, document, status=200):
    handler.reply(json.dumps(document).encode(), status, {"Content-Type": "application/json"})
