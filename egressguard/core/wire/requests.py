"""From a request's head to what the gate is asked. The destination never comes from the Host header."""

import binascii
import re
from typing import Final

from egressguard.core.policy.hosts import Host, authority, read_authority, split_authority
from egressguard.core.policy.patterns import SCHEME_PORTS
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Request, opens_git_push
from egressguard.core.wire.attempt import Attempt, Refusal, invalid
from egressguard.core.wire.messages import RequestHead, folded

_ABSOLUTE: Final = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_NOT_IN_A_TARGET: Final = re.compile(rb"[\x00-\x20\x7f#]")
_AFTER_AUTHORITY: Final = re.compile(r"[/?#].*", re.DOTALL)
_LONGEST_AUTHORITY: Final = 1024


def read_connect(attempt: Attempt, head: RequestHead) -> None:
    """Fill in `attempt`. Raises Refusal. A CONNECT's own Host header goes nowhere, so it is not read."""
    _read_caller(attempt, head)
    host, port = _read_destination(attempt, head.target)
    if port is None:
        raise invalid("CONNECT needs a port")
    attempt.request = request = Request(host, port)
    # An open tunnel keeps these, so equal strings are shared.
    attempt.method = request.method
    if isinstance(host, str) and attempt.asked == host:
        attempt.asked = host
    if attempt.in_tunnel:
        raise Refusal(Reason.PROTOCOL_NOT_ALLOWED, "CONNECT is not allowed inside a tunnel")


def read_request(attempt: Attempt, head: RequestHead) -> RequestHead:
    """Fill in `attempt` for any other method. Raises Refusal.

    Returns the head in the form that an origin expects: a path for its target, and a Host header.
    """
    _read_caller(attempt, head)
    request, target = _read_target(attempt, head)
    attempt.request, attempt.target = request, target
    request.method = head.method
    # Bytes that are not UTF-8, such as overlong dots, become U+FFFD, which no path pattern lets through.
    request.path = target.partition(b"?")[0].partition(b"#")[0].decode("utf-8", "replace")
    request.opens_git_push = opens_git_push(head.method, _text(target))
    if _NOT_IN_A_TARGET.search(target) or head.method.upper() == "CONNECT":
        raise invalid("its target is malformed")

    attempt.body_size = head.body_size()
    request.has_body = attempt.body_size != 0
    # An offer of cleartext HTTP/2 is never forwarded, so it does not count as an upgrade.
    request.upgrade = any(offer != b"h2c" for offer in head.tokens(b"upgrade"))
    request.header_names = frozenset([folded(name).decode() for name in head.fields])

    head, hosts = head.with_target(target), head.fields.get(b"host", [])
    if len(hosts) > 1 or (head.version != "1.0" and not hosts):
        attempt.deferred_refusal = invalid("it needs exactly one Host header")
    elif not hosts:
        port = None if request.port == (443 if request.secure else 80) else request.port
        head.set_headers([(b"Host", authority(request.host, port).encode()), *head.headers])
    elif not _is_destination(hosts[0], request):
        attempt.deferred_refusal = Refusal(Reason.HOST_MISMATCH)
    return head


def _read_target(attempt: Attempt, head: RequestHead) -> tuple[Request, bytes]:
    """The destination, and the path with its query."""
    target = head.target
    if absolute := _ABSOLUTE.fullmatch(target):
        target = absolute[3] if absolute[3].startswith(b"/") else b"/" + absolute[3]

    if attempt.in_tunnel and (tunnel := attempt.request):
        request = Request(tunnel.host, tunnel.port, secure=attempt.decrypted)
        if absolute and not _is_destination(absolute[2], request):
            attempt.deferred_refusal = Refusal(Reason.HOST_MISMATCH)
        elif not target.startswith(b"/") and (head.method, target) != ("OPTIONS", b"*"):
            raise invalid("its target is malformed")
        return request, target

    if not absolute:
        raise invalid("this is a proxy, so the target must be a full URL")
    scheme = absolute[1].decode().lower()
    host, port = _read_destination(attempt, absolute[2])
    if scheme not in SCHEME_PORTS:
        raise invalid("its scheme is not http or https")
    return Request(host, port or SCHEME_PORTS[scheme], secure=scheme in ("https", "wss")), target


def _read_destination(attempt: Attempt, written: bytes) -> tuple[Host, int | None]:
    text = _text(written)
    if "@" in text or "/" in text or "?" in text:
        # Neither a password nor a query may reach the log.
        without_login = text.partition("?")[0].rpartition("@")[2]
        attempt.asked = split_authority(_AFTER_AUTHORITY.sub("", without_login))[0]
        raise invalid("its target holds more than a host and a port")
    attempt.asked = split_authority(text)[0]
    try:
        if len(text) <= _LONGEST_AUTHORITY:
            return read_authority(text)
    except BadValue:
        pass
    raise invalid("its host or port is malformed")


def _is_destination(written: bytes, request: Request) -> bool:
    """Whether a Host header, or a URL inside a tunnel, names the request's destination."""
    try:
        # An origin would not map characters outside ASCII as we do, and might pick another site.
        host, port = read_authority(written[:_LONGEST_AUTHORITY].decode("ascii"))
    except ValueError:
        return False
    return host == request.host and port in (None, request.port)


def _read_caller(attempt: Attempt, head: RequestHead) -> None:
    attempt.method, attempt.http_version = head.method, head.version
    attempt.wants_json = any(b"json" in value.lower() for value in head.fields.get(b"accept", []))
    if not attempt.in_tunnel and (logins := head.fields.get(b"proxy-authorization")):
        attempt.token = _read_token(logins)


def _read_token(logins: list[bytes]) -> bytes | None:
    """The proxy password. A login that cannot be read counts as a wrong token, never as none."""
    scheme, _, value = logins[0].partition(b" ")
    if len(logins) == 1 and scheme.lower() == b"basic":
        try:
            return binascii.a2b_base64(value.strip(), strict_mode=True).partition(b":")[2] or None
        except binascii.Error:
            pass
    elif len(logins) == 1 and scheme.lower() == b"bearer" and value.strip():
        return value.strip()
    return b"\n"


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")
