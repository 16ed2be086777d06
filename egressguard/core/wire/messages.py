"""The heads of HTTP requests and responses, the same in every HTTP version."""

import re
from typing import Final

from egressguard.core.wire.attempt import invalid

type Headers = list[tuple[bytes, bytes]]

# In place of a body's size: it marks its own end (chunks, or HTTP/2), or it ends with the connection.
UNKNOWN_SIZE: Final = -1
UNTIL_CLOSE: Final = -2

METHOD: Final = rb"[A-Za-z_-]{1,32}"
NAME: Final = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
VALUE: Final = rb"[^\x00-\x08\x0a-\x1f\x7f]*+"
_METHOD, _NAME, _VALUE = re.compile(METHOD), re.compile(NAME), re.compile(VALUE)
_CONTROLS_TO_SPACES: Final = bytes(
    32 if (byte < 32 and byte != 9) or byte == 127 else byte for byte in range(256)
)
_FOLDING: Final = bytes(
    ord(chr(byte).lower()) if bytes([byte]).isalnum() else ord("-") for byte in range(256)
)
# Compiled, `translate` is several times quicker than `lower`.
LOWER_CASE: Final = bytes(range(256)).lower()
_MESSAGE_STREAMS: Final = (
    b"application/grpc",
    b"application/connect+",
    b"application/vnd.amazon.eventstream",
)


def folded(name: bytes) -> bytes:
    """A header's name as CGI and PHP see it. To them `X_Api.Key` is `x-api-key`, so it must be to us."""
    return name.translate(_FOLDING)


class Head:
    def __init__(self, version: str, headers: Headers) -> None:
        # "1.0", "1.1" or "2"
        self.version = version
        self.headers = headers
        self._fields: dict[bytes, list[bytes]] | None = None

    @property
    def fields(self) -> dict[bytes, list[bytes]]:
        """Values by lower-case name."""
        if self._fields is None:
            self._fields = {}
            for name, value in self.headers:
                self._fields.setdefault(name.translate(LOWER_CASE), []).append(value)
        return self._fields

    def set_headers(self, headers: Headers) -> None:
        self.headers, self._fields = headers, None

    def tokens(self, name: bytes) -> list[bytes]:
        """The members of a comma-separated header, in lower case."""
        if not (values := self.fields.get(name)):
            return []
        return [token.strip(b" \t") for token in b",".join(values).translate(LOWER_CASE).split(b",")]

    @property
    def keeps_alive(self) -> bool:
        return self.version != "1.0" and b"close" not in self.tokens(b"connection")

    @property
    def media_type(self) -> bytes:
        return self.fields.get(b"content-type", [b""])[0].partition(b";")[0].strip().lower()

    @property
    def is_grpc(self) -> bool:
        return self.media_type.partition(b"+")[0] == b"application/grpc"

    @property
    def is_message_stream(self) -> bool:
        """Whether the body is a stream of binary messages. Waiting for more of one could stall it."""
        return self.media_type.startswith(_MESSAGE_STREAMS)

    @property
    def codings(self) -> list[str]:
        """Those of Content-Encoding, in the order in which they were applied."""
        listed = self.tokens(b"content-encoding")
        return [coding.decode("latin-1") for coding in listed if coding not in (b"", b"identity")]

    def drop(self, name: bytes) -> None:
        self.set_headers([header for header in self.headers if header[0].lower() != name])

    @property
    def is_websocket(self) -> bool:
        return self.tokens(b"upgrade") == [b"websocket"]


class RequestHead(Head):
    def __init__(
        self, version: str, headers: Headers, method: str, target: bytes, open_ended: bool = False
    ) -> None:
        super().__init__(version, headers)
        self.method = method
        self.target = target
        # A body may follow though no header announces one, as in HTTP/2.
        self.open_ended = open_ended
        # Credentials are kept out of `headers` and `target`, so that nothing shows them.
        self.secret_headers: Headers = []
        self.secret_target: bytes | None = None

    def with_target(self, target: bytes) -> "RequestHead":
        head = RequestHead(self.version, self.headers, self.method, target, self.open_ended)
        head._fields = self._fields
        return head

    def body_size(self) -> int:
        """A size, or UNKNOWN_SIZE. Raises Refusal where an origin could read it another way."""
        lengths = self.fields.get(b"content-length")
        if b"transfer-encoding" in self.fields:
            if lengths or self.version != "1.1" or self.tokens(b"transfer-encoding") != [b"chunked"]:
                raise invalid("its Transfer-Encoding is ambiguous")
            return UNKNOWN_SIZE
        if lengths is None:
            return UNKNOWN_SIZE if self.open_ended else 0
        return _length(lengths[0], len(lengths))


class ResponseHead(Head):
    def __init__(self, version: str, headers: Headers, status: int, phrase: bytes = b"") -> None:
        super().__init__(version, headers)
        self.status = status
        self.phrase = phrase

    def has_no_body(self, method: str) -> bool:
        return method == "HEAD" or self.status < 200 or self.status in (204, 304)

    def declared_size(self) -> int | None:
        """A size, UNKNOWN_SIZE, or None if the head gives neither. Raises Refusal if it is ambiguous.

        As in curl and Squid, chunking wins over a length, and a length may be repeated.
        """
        if codings := [each for each in self.tokens(b"transfer-encoding") if each not in (b"identity", b"")]:
            if set(codings) != {b"chunked"}:
                raise invalid("its Transfer-Encoding is not chunked")
            return UNKNOWN_SIZE
        lengths = self.tokens(b"content-length")
        return _length(lengths[0], len(set(lengths))) if lengths else None


def _length(value: bytes, count: int) -> int:
    if count > 1 or len(value) > 18 or not value.isdigit():
        raise invalid("its Content-Length is ambiguous")
    return int(value)


def checked_method(method: bytes) -> str:
    if not _METHOD.fullmatch(method):
        raise invalid("its method is malformed")
    return method.decode()


def checked_headers(headers: Headers) -> Headers:
    """For a request's headers that did not come as HTTP/1 lines. Raises Refusal."""
    if not all(_NAME.fullmatch(name) and _VALUE.fullmatch(value) for name, value in headers):
        raise invalid("a header is malformed")
    return [(name, value.strip(b" \t")) for name, value in headers]


def cleaned_headers(headers: Headers) -> Headers:
    """For a response's headers: a bad name costs only that header, and a control becomes a space."""
    return [
        (name, value.translate(_CONTROLS_TO_SPACES).strip(b" \t"))
        for name, value in headers
        if _NAME.fullmatch(name)
    ]
