"""From a request's head to what the gate is asked. The destination never comes from the Host header."""

import binascii
import re
from base64 import b64decode
from dataclasses import dataclass

from egressguard.gate.passage import Content, Objection, Passage
from egressguard.policy.decision import Request, opens_git_push
from egressguard.policy.hosts import Host, authority, read_authority, split_authority
from egressguard.policy.patterns import SCHEME_PORTS
from egressguard.policy.problems import BadValue
from egressguard.policy.reasons import Reason
from egressguard.proxy.head import RequestHead, folded, invalid

_ABSOLUTE = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_NOT_IN_A_TARGET = re.compile(rb"[\x00-\x20\x7f#]")
_AFTER_AUTHORITY = re.compile(r"[/?#].*", re.DOTALL)
_LONGEST_AUTHORITY = 1024


@dataclass(slots=True)
class Forward:
    """What the origin is to be sent, beside the head's own headers."""

    target: bytes
    host_header: bytes
    # A size, or CHUNKED.
    body: int


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _read_caller(passage: Passage, head: RequestHead) -> None:
    passage.method = head.method
    passage.wants_json = any(b"json" in value.lower() for value in head.fields.get(b"accept", ()))
    if passage.tunnel:
        passage.token, passage.client = passage.tunnel.token, passage.tunnel.client
    elif logins := head.fields.get(b"proxy-authorization"):
        passage.token = _read_token(logins)


def _read_token(logins: list[bytes]) -> bytes | None:
    """The proxy password. A login that cannot be read counts as a wrong token, never as none."""
    scheme, _, value = logins[0].partition(b" ")
    if len(logins) == 1 and scheme.lower() == b"basic":
        try:
            return b64decode(value.strip(), validate=True).partition(b":")[2] or None
        except binascii.Error:
            pass
    elif len(logins) == 1 and scheme.lower() == b"bearer" and value.strip():
        return value.strip()
    return b"\n"


def _read_destination(passage: Passage, written: bytes) -> tuple[Host, int | None]:
    text = _text(written)
    if "@" in text or "/" in text or "?" in text:
        # Neither a password nor a query may reach the log.
        passage.asked = split_authority(_AFTER_AUTHORITY.sub("", text.partition("?")[0].rpartition("@")[2]))[
            0
        ]
        raise invalid("its target holds more than a host and a port")
    passage.asked = split_authority(text)[0]
    try:
        if len(text) <= _LONGEST_AUTHORITY:
            return read_authority(text)
    except BadValue:
        pass
    raise invalid("its host or port is malformed")


def read_connect(passage: Passage, head: RequestHead) -> None:
    """Fill in `passage`. Raises Objection. A CONNECT's own Host header goes nowhere, so it is not read."""
    _read_caller(passage, head)
    host, port = _read_destination(passage, head.target)
    if port is None:
        raise invalid("CONNECT needs a port")
    passage.request = Request(host, port)
    if passage.tunnel:
        raise Objection(Reason.PROTOCOL_NOT_ALLOWED, "CONNECT is not allowed inside a tunnel")


def copy_connect(read: Passage, passage: Passage) -> Passage:
    """Fill in `passage` as `read_connect` filled in another from the same bytes."""
    passage.method, passage.asked, passage.request = read.method, read.asked, read.request
    passage.token, passage.wants_json = read.token, read.wants_json
    return passage


def read_http(passage: Passage, head: RequestHead) -> Forward:
    """Fill in `passage` for any other method. Raises Objection."""
    _read_caller(passage, head)
    request, target, written = _read_target(passage, head)
    passage.request = request
    request.method = head.method
    # Bytes that are not UTF-8, such as overlong dots, become U+FFFD, which no path pattern lets through.
    request.path = target.partition(b"?")[0].partition(b"#")[0].decode(errors="replace")
    request.opens_git_push = opens_git_push(head.method, _text(target))
    if _NOT_IN_A_TARGET.search(target) or head.method.upper() == "CONNECT":
        raise invalid("its target is malformed")

    body = head.declared_length() or 0
    request.has_body = body != 0
    # An offer of cleartext HTTP/2 is dropped on the way, so it asks for nothing.
    request.upgrade = any(offer != b"h2c" for offer in head.tokens(b"upgrade"))
    request.header_names = frozenset(folded(name).decode() for name in head.fields)

    hosts = head.fields.get(b"host", [])
    if len(hosts) > 1 or (head.http11 and not hosts):
        passage.objection = invalid("it needs exactly one Host header")
    elif hosts and not _names(request, hosts[0]):
        passage.objection = Objection(Reason.HOST_MISMATCH)
    return Forward(target, hosts[0] if hosts else written, body)


def _read_target(passage: Passage, head: RequestHead) -> tuple[Request, bytes, bytes]:
    """The request so far, its path and query, and its authority as a Host header would have it."""
    absolute = _ABSOLUTE.fullmatch(head.target)
    target = head.target
    if absolute:
        target = absolute[3] if absolute[3].startswith(b"/") else b"/" + absolute[3]

    if tunnel := passage.tunnel:
        assert tunnel.request
        passage.asked = tunnel.asked
        request = Request(
            tunnel.request.host, tunnel.request.port, secure=tunnel.content is Content.DECRYPTED
        )
        if absolute and not _names(request, absolute[2]):
            passage.objection = Objection(Reason.HOST_MISMATCH)
        elif not target.startswith(b"/") and (head.method, target) != ("OPTIONS", b"*"):
            raise invalid("its target is malformed")
        default_port = 443 if request.secure else 80
        return (
            request,
            target,
            authority(request.host, None if request.port == default_port else request.port).encode(),
        )

    if not absolute:
        raise invalid("this is a proxy, so the target must be a full URL")
    scheme = absolute[1].decode().lower()
    host, port = _read_destination(passage, absolute[2])
    if scheme not in SCHEME_PORTS:
        raise invalid("its scheme is not http")
    if scheme in ("https", "wss"):
        passage.objection = Objection(Reason.PROTOCOL_NOT_ALLOWED, "https must be asked for with CONNECT")
    return Request(host, port or SCHEME_PORTS[scheme]), target, authority(host, port).encode()


def _names(request: Request, written: bytes) -> bool:
    """Whether a Host header, or a URL inside a tunnel, names the request's destination."""
    try:
        # An origin would not map other characters as we do, and might pick another site.
        host, port = read_authority(written[:_LONGEST_AUTHORITY].decode("ascii"))
    except ValueError:
        return False
    return host == request.host and port in (None, request.port)
