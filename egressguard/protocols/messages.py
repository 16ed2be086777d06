"""The heads of HTTP requests and responses, the same in every HTTP version."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from egressguard.protocols.attempt import invalid

type Headers = list[tuple[bytes, bytes]]

# In place of a body's size: it marks its own end (chunks, or HTTP/2), or it ends with the connection.
UNKNOWN_SIZE = -1
UNTIL_CLOSE = -2

METHOD = rb"[A-Za-z_-]{1,32}"
NAME = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
VALUE = rb"[^\x00-\x08\x0a-\x1f\x7f]*+"
_METHOD, _NAME, _VALUE = re.compile(METHOD), re.compile(NAME), re.compile(VALUE)
_CONTROLS_TO_SPACES = bytes(32 if (byte < 32 and byte != 9) or byte == 127 else byte for byte in range(256))
_FOLDING = bytes(ord(chr(byte).lower()) if bytes([byte]).isalnum() else ord("-") for byte in range(256))
_LENGTH = re.compile(rb"[0-9]{1,18}")


def folded(name: bytes) -> bytes:
    """A header's name as CGI and PHP see it. To them `X_Api.Key` is `x-api-key`, so it must be to us."""
    return name.translate(_FOLDING)


@dataclass
class Head:
    # "1.0", "1.1" or "2"
    version: str
    headers: Headers

    @cached_property
    def fields(self) -> dict[bytes, list[bytes]]:
        """Values by lower-case name."""
        fields: dict[bytes, list[bytes]] = {}
        for name, value in self.headers:
            fields.setdefault(name.lower(), []).append(value)
        return fields

    def tokens(self, name: bytes) -> list[bytes]:
        """The members of a comma-separated header, in lower case."""
        if name not in self.fields:
            return []
        return [token.strip(b" \t") for token in b",".join(self.fields[name]).lower().split(b",")]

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
    def is_websocket(self) -> bool:
        return self.tokens(b"upgrade") == [b"websocket"]


@dataclass
class RequestHead(Head):
    method: str
    target: bytes
    # A body may follow though no header announces one, as in HTTP/2.
    open_ended: bool = False
    # The name and value of the injected header. It is kept out of `headers`, so that nothing shows it.
    credential: tuple[bytes, bytes] | None = field(default=None, repr=False)

    def body_size(self) -> int:
        """A size, or UNKNOWN_SIZE. Raises Refusal where an origin could read it another way."""
        lengths = self.fields.get(b"content-length")
        if b"transfer-encoding" in self.fields:
            if lengths or self.version != "1.1" or self.tokens(b"transfer-encoding") != [b"chunked"]:
                raise invalid("its Transfer-Encoding is ambiguous")
            return UNKNOWN_SIZE
        if lengths is None:
            return UNKNOWN_SIZE if self.open_ended else 0
        if len(lengths) > 1 or not _LENGTH.fullmatch(lengths[0]):
            raise invalid("its Content-Length is ambiguous")
        return int(lengths[0])


@dataclass
class ResponseHead(Head):
    status: int
    phrase: bytes = b""

    def has_no_body(self, method: str) -> bool:
        return method == "HEAD" or self.status < 200 or self.status in (204, 304)

    def declared_size(self) -> int | None:
        """A size, UNKNOWN_SIZE, or None if the head gives neither. Raises Refusal if it is ambiguous.

        As in curl and Squid, chunking wins over a length, and a length may be repeated.
        """
        if codings := set(self.tokens(b"transfer-encoding")) - {b"identity", b""}:
            if codings != {b"chunked"}:
                raise invalid("its Transfer-Encoding is not chunked")
            return UNKNOWN_SIZE
        if not (lengths := set(self.tokens(b"content-length"))):
            return None
        if len(lengths) > 1 or not _LENGTH.fullmatch(length := lengths.pop()):
            raise invalid("its Content-Length is ambiguous")
        return int(length)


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
