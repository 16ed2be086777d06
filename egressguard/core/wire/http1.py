"""HTTP/1 heads as bytes.

Requests are read strictly, because an origin that reads one differently from us is a way round the policy.
Responses are read as curl and Squid read them, and are then written afresh.
"""

import re
from typing import Final

from egressguard.core.wire.attempt import invalid, too_large
from egressguard.core.wire.messages import (
    METHOD,
    NAME,
    VALUE,
    Headers,
    RequestHead,
    ResponseHead,
    cleaned_headers,
)

_END: Final = re.compile(rb"\n\r?\n")
_METHOD_SO_FAR: Final = re.compile(rb"%b(?: |\Z)" % METHOD)
_REQUEST_LINE: Final = re.compile(rb"(%b) ([^ \n]+) HTTP/(1\.[01])\r?\n" % METHOD)
_STATUS_LINE: Final = re.compile(rb"HTTP/(1\.[01])[ \t]+([1-9][0-9]{2})(?:[ \t](%b))?\r?\n" % VALUE)
_FIELD: Final = re.compile(rb"(%b):(%b)\r?\n" % (NAME, VALUE))
_FIELDS: Final = re.compile(rb"(?:%b)*+\r?\n" % _FIELD.pattern)
_LOOSE_FIELD: Final = re.compile(rb"^([^:\s]++)[ \t]*+:(.*+)$", re.MULTILINE)
_FOLD: Final = re.compile(rb"\r?\n[ \t]+")
_NO_REQUEST_LINE: Final = "it does not start with an HTTP/1 request line"
_NO_STATUS_LINE: Final = "it does not start with an HTTP/1 status line"


def starts_like_request(data: bytes | bytearray) -> bool:
    """Whether `data` is a method and a space, or could yet become one."""
    return _METHOD_SO_FAR.match(data) is not None


def _head_size(data: bytes | bytearray, start: int) -> int:
    end = _END.search(data, start)
    return end.end() if end else 0


class HeadBuffer:
    """Collects one head, in time linear in its size however it is cut."""

    __slots__ = ("_data", "_limit", "_line_checked", "_request", "_skipped", "rest")

    def __init__(self, limit: int, *, request: bool = True) -> None:
        self._limit = limit
        self._request = request
        self._data = bytearray()
        self._skipped = 0
        self._line_checked = False
        # What followed the head.
        self.rest = b""

    def __bool__(self) -> bool:
        return bool(self._data)

    def feed(self, data: bytes) -> bytes | None:
        """The head, once it is whole. Raises Refusal."""
        if not self._data:
            trimmed = data.lstrip(b"\r\n")
            self._skipped += len(data) - len(trimmed)
            data = trimmed
            # Most heads come whole, and then need no copy.
            if (size := _head_size(data, 0)) and self._skipped + size <= self._limit:
                self.rest = data[size:]
                return data[:size]
        searched = len(self._data)
        self._data += data
        size = _head_size(self._data, max(0, searched - 2))
        if self._skipped + (size or len(self._data)) > self._limit:
            raise too_large()
        if size:
            self.rest = bytes(self._data[size:])
            return bytes(self._data[:size])
        if self._data and not self._line_checked:
            self._line_checked = b"\n" in data
            self._check_start()
        return None

    def _check_start(self) -> None:
        """Another protocol never sends the blank line that we wait for, so it is refused at once."""
        if self._request:
            if not (_REQUEST_LINE if self._line_checked else _METHOD_SO_FAR).match(self._data):
                raise invalid(_NO_REQUEST_LINE)
        elif not (
            _STATUS_LINE.match(self._data) if self._line_checked else b"HTTP/1.".startswith(self._data[:7])
        ):
            raise invalid(_NO_STATUS_LINE)


def read_fields(lines: bytes, start: int = 0) -> Headers:
    """A client's header lines, up to and with the blank one. Raises Refusal."""
    if not _FIELDS.fullmatch(lines, start):
        raise invalid("a header line is malformed")
    return _split_fields(lines, start)


def _split_fields(lines: bytes, start: int) -> Headers:
    return [(name, value.strip(b" \t")) for name, value in _FIELD.findall(lines, start)]


def read_origin_fields(lines: bytes) -> Headers:
    """An origin's header lines. Folded lines are joined, and lines that are no header are dropped."""
    if _FIELDS.fullmatch(lines):
        return _split_fields(lines, 0)
    return cleaned_headers(_LOOSE_FIELD.findall(_FOLD.sub(b" ", lines)))


def read_request_head(head: bytes) -> RequestHead:
    line = _REQUEST_LINE.match(head)
    if not line:
        raise invalid(_NO_REQUEST_LINE)
    version = "1.1" if line[3] == b"1.1" else "1.0"
    return RequestHead(version, read_fields(head, line.end()), line[1].decode(), line[2])


def read_response_head(head: bytes) -> ResponseHead:
    line = _STATUS_LINE.match(head)
    if not line:
        raise invalid(_NO_STATUS_LINE)
    return ResponseHead(
        line[1].decode(), read_origin_fields(head[line.end() :]), int(line[2]), line[3] or b""
    )


def assemble(first_line: bytes, headers: Headers) -> bytes:
    parts = [first_line]
    for name, value in headers:
        parts.append(b"\r\n")
        parts.append(name)
        parts.append(b": ")
        parts.append(value)
    parts.append(b"\r\n\r\n")
    return b"".join(parts)


def write_request_head(head: RequestHead, chunked: bool) -> bytes:
    headers = [*head.headers]
    if chunked:
        headers.append((b"Transfer-Encoding", b"chunked"))
    headers += head.secret_headers
    version = b"1.0" if head.version == "1.0" else b"1.1"
    target = head.secret_target or head.target
    return assemble(b"%b %b HTTP/%b" % (head.method.encode(), target, version), headers)


def write_response_head(head: ResponseHead, *, chunked: bool = False, closing: bool = False) -> bytes:
    headers = [*head.headers]
    if chunked:
        headers.append((b"Transfer-Encoding", b"chunked"))
    if closing:
        headers.append((b"Connection", b"close"))
    return assemble(b"HTTP/1.1 %d %b" % (head.status, head.phrase), headers)
