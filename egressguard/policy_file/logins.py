"""Reading `logins`, in a policy or a profile."""

import re

from egressguard.core.policy.hosts import authority, read_authority
from egressguard.core.policy.logins import Login, Service, Url
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node
from egressguard.policy_file.fields import Reader

_KEYS = ("token_url", "revoke_url", "hosts")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
# Every server reads such a path in the same way.
_URL = re.compile(r"https://([^/?#@]+)((?:/\.?[\w~:@=,-][\w~:@=,.-]*)*/?)", re.ASCII | re.IGNORECASE)
_HOST = re.compile(r"(?:https://)?([^/*]+)/?", re.IGNORECASE)


def read_logins(reader: Reader, node: Node) -> list[Login]:
    logins: dict[Url, Login] = {}
    for name, each in reader.mapping(node, "`logins`", None).items():
        if not _NAME.fullmatch(name):
            fix = "Use letters, digits, dots, hyphens and underscores"
            reader.complain(each, f"{quoted(name)} cannot be a login's name", fix)
        elif login := _read_login(reader, name, each):
            first = logins.setdefault(login.token_url, login)
            if first is not login:
                message = f"the logins {first.name} and {name} have the same `token_url`"
                reader.complain(each, message, "Merge their `hosts` into one login")
    return list(logins.values())


def login_fields(login: Login) -> dict[str, object]:
    """The login as a policy would write it."""
    urls = {"token_url": login.token_url, "revoke_url": login.revoke_url}
    hosts = sorted(authority(host, None if port == 443 else port) for host, port in login.hosts)
    return {**{key: str(url) for key, url in urls.items() if url}, "hosts": hosts}


def _read_login(reader: Reader, name: str, node: Node) -> Login | None:
    before = reader.complaints
    fields = reader.mapping(node, f"the login {quoted(name)}", _KEYS)
    if not {"token_url", "hosts"} <= fields.keys() and reader.complaints == before:
        reader.complain(node, f"the login {quoted(name)} needs `token_url` and `hosts`", "Give both")
    token_url = reader.value(fields.get("token_url"), _read_url)
    revoke_url = reader.value(fields.get("revoke_url"), _read_url)
    hosts = reader.some(fields, "hosts", _read_service)
    if not (token_url and hosts):
        return None
    if revoke_url == token_url:
        reader.complain(node, "`revoke_url` is the same as `token_url`", "Correct it, or remove it")
    return Login(name, reader.place(node), token_url, revoke_url, tuple(dict.fromkeys(hosts)))


def _read_url(text: str) -> Url:
    # The text is not repeated, because a URL's query or login may hold a secret.
    if not (parts := _URL.fullmatch(text)):
        fix = "Write it like https://auth.example.com/oauth/token"
        raise BadValue("this must be an https URL with a plain path, and without a query", fix)
    return Url(*_read_service(parts[1]), parts[2] or "/")


def _read_service(text: str) -> Service:
    if not (parts := _HOST.fullmatch(text)):
        fix = "Name each host that may get the token, like api.example.com or api.example.com:8443"
        raise BadValue(f"{quoted(text)} is not one host", fix)
    host, port = read_authority(parts[1])
    return host, port or 443
