"""Reading the server name from a TLS ClientHello, with the same result however the bytes are split."""

from typing import Final

from egressguard.core.policy.reasons import Reason
from egressguard.core.wire.attempt import Refusal

HANDSHAKE: Final = 0x16
_CLIENT_HELLO: Final = 1
_LONGEST_RECORD: Final = 16 * 1024
_SERVER_NAME: Final = 0
_HOST_NAME: Final = 0
_ALPN: Final = 16


def _uint16(data: bytes, at: int) -> int:
    return data[at] * 256 + data[at + 1]


def _malformed() -> Refusal:
    return Refusal(Reason.PROTOCOL_NOT_ALLOWED, "the TLS ClientHello is malformed")


def _too_large() -> Refusal:
    return Refusal(Reason.INVALID_REQUEST, "the TLS ClientHello is larger than head_size", 431)


class HelloReader:
    __slots__ = ("_limit", "_message", "alpn", "position")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._message = b""
        # The end of the records read so far.
        self.position = 0
        # The body of the ALPN extension, once the hello is whole.
        self.alpn = b""

    def read(self, stream: bytes | bytearray) -> list[bytes] | None:
        """Given all bytes so far, every name in the hello, or None if more are needed. Raises Refusal."""
        available = len(stream)
        while (start := self.position + 5) <= available:
            head = bytes(stream[self.position : start])
            length = _uint16(head, 3)
            if head[0] != HANDSHAKE or head[1] != 3 or not 0 < length <= _LONGEST_RECORD:
                raise _malformed()
            if (end := start + length) > self._limit:
                raise _too_large()
            if available < end:
                return None
            message = self._message = self._message + stream[start:end]
            self.position = end
            if message[0] != _CLIENT_HELLO:
                raise _malformed()
            if (held := len(message)) >= 4:
                size = 4 + int.from_bytes(message[1:4])
                if held == size:
                    names, self.alpn = _read_extensions(message, size)
                    return names
                if size > self._limit:
                    raise _too_large()
                # A second message hidden behind the hello would reach the server unread.
                if held > size:
                    raise _malformed()
        return None

    def fingerprint(self) -> bytes:
        """Tells TLS libraries apart, once the hello is whole. Chromium's first cipher suite is random."""
        at = 39 + self._message[38]
        return self._message[at + 4 : at + 2 + _uint16(self._message, at)] + self.alpn


def offered_protocols(alpn: bytes) -> list[bytes]:
    protocols, at = [], 2
    while at < len(alpn):
        protocols.append(alpn[at + 1 : at + 1 + alpn[at]])
        at += 1 + alpn[at]
    return protocols


def _read_extensions(hello: bytes, size: int) -> tuple[list[bytes], bytes]:
    names: list[bytes] = []
    alpn = b""
    try:
        # Past the header, version and random; then the session id, cipher suites and compression methods.
        at = 39 + hello[38]
        at += 2 + _uint16(hello, at)
        at += 1 + hello[at]
        if at == size:
            return names, alpn
        at += 2
        if at + _uint16(hello, at - 2) != size:
            raise _malformed()
        while at < size:
            kind, length = _uint16(hello, at), _uint16(hello, at + 2)
            at += 4 + length
            if kind == _SERVER_NAME:
                _read_name_list(hello, at - length, at, names)
            elif kind == _ALPN:
                alpn = hello[at - length : at]
    except IndexError:
        raise _malformed() from None
    if at != size:
        raise _malformed()
    return names, alpn


def _read_name_list(hello: bytes, start: int, end: int, names: list[bytes]) -> None:
    at = start + 2
    if at >= end or at + _uint16(hello, start) != end:
        raise _malformed()
    while at < end:
        kind, length = hello[at], _uint16(hello, at + 1)
        at += 3 + length
        if kind != _HOST_NAME or at > end:
            raise _malformed()
        names.append(hello[at - length : at])
