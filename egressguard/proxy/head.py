"""HTTP/1 heads. Strict, because an origin that reads a request differently from us is a way round."""

import re
from dataclasses import dataclass

from egressguard.gate.passage import Objection
from egressguard.policy.reasons import Reason

type Headers = list[tuple[bytes, bytes]]

CHUNKED = -1
UNTIL_CLOSE = -2

_END = re.compile(rb"\n\r?\n")
_METHOD_SO_FAR = re.compile(rb"[A-Za-z_-]{1,32}(?: |\Z)")
_REQUEST_LINE = re.compile(rb"([A-Za-z_-]{1,32}) ([^ \n]+) HTTP/1\.([01])\r?\n")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9]{2})(?: ([^\x00-\x08\x0a-\x1f\x7f]*))?\r?\n")
_FIELD = re.compile(rb"([!#$%&'*+.^_`|~0-9A-Za-z-]++):([^\x00-\x08\x0a-\x1f\x7f]*+)\r?\n")
_FIELDS = re.compile(rb"(?:%b)*+\r?\n" % _FIELD.pattern)
_FOLD = re.compile(rb"\r?\n[ \t]+")
_FOLDING = bytes(ord(chr(byte).lower()) if bytes([byte]).isalnum() else ord("-") for byte in range(256))
_LENGTH = re.compile(rb"[0-9]{1,18}")


def invalid(detail: str, status: int = 400) -> Objection:
    return Objection(Reason.INVALID_REQUEST, detail, status)


def too_slow() -> Objection:
    return invalid("it was not complete within head_timeout", 408)


def too_large() -> Objection:
    return invalid("it is larger than head_size", 431)


def folded(name: bytes) -> bytes:
    """CGI, PHP and their heirs read the punctuation in a header's name alike."""
    return name.translate(_FOLDING)


def starts_like_request(data: bytes | bytearray) -> bool:
    """Whether `data` is a method and a space, or could yet become one."""
    return _METHOD_SO_FAR.match(data) is not None


class HeadBuffer:
    """Collects one head, in time linear in its size however it is cut."""

    __slots__ = ("_data", "_limit", "_line_checked", "_skipped", "rest")

    def __init__(self, limit: int, *, request: bool = True) -> None:
        self._limit = limit
        self._data = bytearray()
        self._skipped = 0
        self._line_checked = not request
        # What followed the head.
        self.rest = b""

    def __bool__(self) -> bool:
        return bool(self._data)

    def feed(self, data: bytes) -> bytes | None:
        """The head, once it is whole. Raises Objection."""
        if not self._data:
            trimmed = data.lstrip(b"\r\n")
            self._skipped += len(data) - len(trimmed)
            data = trimmed
        searched = len(self._data)
        self._data += data
        end = _END.search(self._data, max(0, searched - 2))
        if self._skipped + (end.end() if end else len(self._data)) > self._limit:
            raise too_large()
        if end:
            self.rest = bytes(self._data[end.end() :])
            return bytes(self._data[: end.end()])
        # Garbage has no blank line to wait for.
        if self._data and not self._line_checked:
            self._line_checked = b"\n" in data
            if not (_REQUEST_LINE if self._line_checked else _METHOD_SO_FAR).match(self._data):
                raise invalid("it does not start with an HTTP/1 request line")
        return None


@dataclass(slots=True)
class Head:
    http11: bool
    headers: Headers
    # Values by lower-case name.
    fields: dict[bytes, list[bytes]]

    def tokens(self, name: bytes) -> list[bytes]:
        """The members of a comma-separated header, in lower case."""
        if name not in self.fields:
            return []
        return [token.strip(b" \t") for token in b",".join(self.fields[name]).lower().split(b",")]

    @property
    def keeps_alive(self) -> bool:
        return self.http11 and b"close" not in self.tokens(b"connection")

    def declared_length(self) -> int | None:
        """A size, CHUNKED, or None if the head gives neither. Raises Objection where two readings exist."""
        lengths = self.fields.get(b"content-length")
        if b"transfer-encoding" in self.fields:
            if lengths or not self.http11 or self.tokens(b"transfer-encoding") != [b"chunked"]:
                raise invalid("its Transfer-Encoding is ambiguous")
            return CHUNKED
        if lengths is None:
            return None
        if len(lengths) > 1 or not _LENGTH.fullmatch(lengths[0]):
            raise invalid("its Content-Length is ambiguous")
        return int(lengths[0])


@dataclass(slots=True)
class RequestHead(Head):
    method: str
    target: bytes


@dataclass(slots=True)
class ResponseHead(Head):
    status: int
    phrase: bytes


def read_fields(head: bytes, start: int) -> tuple[Headers, dict[bytes, list[bytes]]]:
    if not _FIELDS.fullmatch(head, start):
        raise invalid("a header line is malformed")
    headers = [(name, value.strip(b" \t")) for name, value in _FIELD.findall(head, start)]
    fields: dict[bytes, list[bytes]] = {}
    for name, value in headers:
        fields.setdefault(name.lower(), []).append(value)
    return headers, fields


def read_request_head(head: bytes) -> RequestHead:
    line = _REQUEST_LINE.match(head)
    if not line:
        raise invalid("it does not start with an HTTP/1 request line")
    return RequestHead(line[3] == b"1", *read_fields(head, line.end()), line[1].decode(), line[2])


def read_response_head(head: bytes) -> ResponseHead:
    # Old servers fold long header lines, and a proxy may unfold them.
    head = _FOLD.sub(b" ", head)
    line = _STATUS_LINE.match(head)
    if not line:
        raise invalid("it does not start with an HTTP/1 status line")
    return ResponseHead(line[1] == b"1", *read_fields(head, line.end()), int(line[2]), line[3] or b"")


def assemble(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *(b"%b: %b" % header for header in headers), b"", b""])
