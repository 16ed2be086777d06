"""Finding tokens and stand-ins in OAuth's messages. No error here repeats any of a message."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlencode

from egressguard.core.policy.secrets import SHORTEST
from egressguard.decrypt.logins.store import ACCESS, IDENTITY, REFRESH, STAND_IN, SignIn
from egressguard.decrypt.operations.documents import read_json
from egressguard.decrypt.operations.reader import Unreadable

JSON, FORM = b"application/json", b"application/x-www-form-urlencoded"
_KINDS = (ACCESS, REFRESH, IDENTITY)
_NAME_OF_A_SECRET = re.compile(r"(?:token|secret|key)s?$", re.IGNORECASE)
_TOKEN = re.compile(r"[\x20-\x7e]{1,16384}")
_JWT = re.compile(r"([\w-]+\.[\w-]+\.)([\w=-]*)", re.ASCII)
_FIELD_NAME = re.compile(r"[a-z][a-z0-9_]*")
# An error may quote the header, and a token that is decoded or cut off there cannot be masked. So the
# sandbox may neither name a scheme that a server decodes, nor put much before the token.
_SCHEME = re.compile(r"(?:bearer|token|oauth|basic) ", re.IGNORECASE)
_LONGEST_USER = 64
_MOST_FIELDS = 200


@dataclass(slots=True)
class Document:
    """A JSON object or a form."""

    fields: list[tuple[str, Any]]
    is_json: bool

    def get(self, name: str) -> Any:
        return dict(self.fields).get(name)

    def written_with(self, values: dict[str, str]) -> bytes:
        """These come first, so that no other field can move a token to where an error's quotation is cut."""
        fields = [*values.items(), *(each for each in self.fields if each[0] not in values)]
        if not self.is_json:
            return urlencode(fields).encode()
        # A server that takes every body for a form must find no field in it.
        return json.dumps(dict(fields)).replace("&", r"\u0026").encode()


def read_document(data: bytes, *, is_json: bool) -> Document:
    """Raises Unreadable."""
    with suppress(ValueError, RecursionError, Unreadable):
        if not is_json:
            text = data.decode().strip()
            return Document(parse_qsl(text, True, True, errors="strict", max_num_fields=_MOST_FIELDS), False)
        if isinstance(members := read_json(data.removeprefix(b"\xef\xbb\xbf")), dict):
            return Document(list(members.items()), True)
    raise Unreadable("it is neither a JSON object nor a form")


def stand_in_fields(request: Document, names: tuple[str, ...]) -> dict[str, re.Match[str]]:
    """Those of the named fields that are a stand-in and nothing else."""
    found = ((name, STAND_IN.fullmatch(str(request.get(name)))) for name in names)
    return {name: stand_in for name, stand_in in found if stand_in}


def is_plain_refresh(request: Document) -> bool:
    """Whether every server reads it as a refresh of the one token that it names.

    Its answer replaces the stored tokens. If the server could read it as another grant, a sandbox could put
    an account of its own choice behind a stand-in that other sandboxes use.
    """
    if not all(_FIELD_NAME.fullmatch(name) for name, _ in request.fields):
        return False
    names = [name.replace("_", "") for name, _ in request.fields]
    named_once = names.count("granttype") == names.count("refreshtoken") == 1
    return named_once and request.get("grant_type") == REFRESH and not any("code" in name for name in names)


def tokens_in(answer: Document, status: int) -> dict[str, str]:
    """Raises Unreadable if the answer may hold a token that is not returned."""
    is_whole = status in (200, 201)
    if (status >= 400 and answer.is_json) or (answer.get("error") and (is_whole or status >= 400)):
        # An error may repeat the request, so the sandbox could have chosen what looks like a token in it.
        return {}
    tokens = {kind: token for kind in _KINDS if (token := answer.get(kind))}
    if not (tokens and is_whole):
        raise Unreadable("it is neither a grant of tokens nor an error")
    if not all(isinstance(token, str) and _TOKEN.fullmatch(token) for token in tokens.values()):
        raise Unreadable("a token is not one line of ASCII text")
    return tokens


def secrets_in(answer: Document) -> Iterator[bytes]:
    """Every value, at any depth, that its name marks as a secret. Those that get no stand-in are masked."""
    waiting = list(answer.fields)
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += ((name, item) for item in value)
        elif isinstance(value, str) and len(value) >= SHORTEST and _NAME_OF_A_SECRET.search(name):
            yield value.encode(errors="replace")


def lifetime_in(answer: Document) -> float | None:
    text = str(answer.get("expires_in"))
    return float(text) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text) else None


def stand_in_for(sign_in: SignIn, kind: str) -> str:
    """Clients read the claims of an ID token, so it loses only the signature that makes it worth anything."""
    jwt = _JWT.fullmatch(sign_in.tokens[kind]) if kind == IDENTITY else None
    return (jwt[1] if jwt else "") + sign_in.stand_in(kind)


def secrets_of(sign_in: SignIn) -> set[bytes]:
    """What to mask. An ID token with no signature is no secret, and is the start of its own stand-in."""
    tokens = (*sign_in.tokens.items(), *sign_in.previous.items())
    return {token.encode() for kind, token in tokens if kind != IDENTITY or not token.endswith(".")}


def with_real_token(authorization: str, token_for: Callable[[str], str | None]) -> str | None:
    """The header's value with the token that `token_for` gives for the sign-in whose stand-in it holds.

    The stand-in follows a scheme such as Bearer, or is the password of HTTP Basic, as git sends it.
    """
    before = scheme[0] if (scheme := _SCHEME.match(authorization)) else ""
    user, rest = None, authorization[len(before) :]
    if before.lower() == "basic ":
        try:
            user, _, rest = b64decode(rest, validate=True).decode().partition(":")
        except ValueError:
            return None
        if len(user) > _LONGEST_USER:
            return None
    stand_in = STAND_IN.fullmatch(rest)
    if not (stand_in and stand_in[2] == ACCESS and (token := token_for(stand_in[1]))):
        return None
    return before + (token if user is None else b64encode(f"{user}:{token}".encode()).decode())
