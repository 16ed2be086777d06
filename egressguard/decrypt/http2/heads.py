"""HTTP/2 header blocks, to and from heads.

h2 can check these itself, but then one bad block ends the whole connection. Here it costs only its stream.
"""

import re
from typing import Final

from egressguard.core.wire.attempt import invalid
from egressguard.core.wire.messages import (
    LOWER_CASE,
    Headers,
    RequestHead,
    ResponseHead,
    checked_headers,
    checked_method,
    cleaned_headers,
)

_REQUEST_PSEUDO: Final = frozenset({b":method", b":scheme", b":authority", b":path"})
# An origin that passes the request on as HTTP/1 could be made to read these as framing (RFC 9113, 8.2.2).
_HTTP1_ONLY: Final = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
)
_STATUS: Final = re.compile(rb"[1-9][0-9]{2}")


def read_request_fields(fields: Headers) -> Headers:
    """A request's ordinary headers, or its trailers. Raises Refusal."""
    if any(name != name.translate(LOWER_CASE) or name in _HTTP1_ONLY for name, _ in fields):
        raise invalid("a header is not allowed in HTTP/2")
    return checked_headers(fields)


def read_request_head(fields: Headers, ended: bool) -> RequestHead:
    """`:authority` becomes the Host header, so that it is judged like one. Raises Refusal."""
    count = next((at for at, (name, _) in enumerate(fields) if name not in _REQUEST_PSEUDO), len(fields))
    pseudo, headers = dict(fields[:count]), fields[count:]
    if len(pseudo) < count:
        raise invalid("a pseudo-header is repeated")
    if (authority := pseudo.get(b":authority")) is not None:
        headers = [(b"host", authority), *(each for each in headers if each != (b"host", authority))]
    method, path = checked_method(pseudo.get(b":method", b"")), pseudo.get(b":path", b"")
    if method != "CONNECT" and (pseudo.get(b":scheme") != b"https" or not path.startswith((b"/", b"*"))):
        raise invalid("it needs the scheme https and a path")
    head = RequestHead("2", read_request_fields(headers), method, path, open_ended=not ended)
    if ended and head.body_size():
        raise invalid("its body is shorter than its Content-Length")
    return head


def read_response_head(fields: Headers) -> ResponseHead:
    """Raises Refusal."""
    statuses = [value for name, value in fields if name == b":status"]
    if len(statuses) != 1 or not _STATUS.fullmatch(statuses[0]):
        raise invalid("its status is malformed")
    return ResponseHead("2", cleaned_headers(fields), int(statuses[0]))


def lower_case(headers: Headers) -> Headers:
    lowered = [(name.translate(LOWER_CASE), value) for name, value in headers]
    return [header for header in lowered if header[0] not in _HTTP1_ONLY]


def write_head(head: RequestHead | ResponseHead) -> Headers:
    if isinstance(head, ResponseHead):
        return [(b":status", b"%d" % head.status), *lower_case(head.headers)]
    return [
        (b":method", head.method.encode()),
        (b":scheme", b"https"),
        (b":authority", head.fields[b"host"][0]),
        (b":path", head.secret_target or head.target),
        *(each for each in lower_case(head.headers) if each[0] != b"host"),
        *((name.lower(), value) for name, value in head.secret_headers),
    ]
