"""Reading the server name from a TLS ClientHello, with one verdict however the bytes are cut."""

import struct

from egressguard.gate.passage import Objection
from egressguard.policy.reasons import Reason

HANDSHAKE = 0x16
_CLIENT_HELLO = 1
_LONGEST_RECORD = 16 * 1024
_SERVER_NAME = _HOST_NAME = 0
_RECORD_HEAD = struct.Struct("!BBxH").unpack_from
_EXTENSION_HEAD = struct.Struct("!HH").unpack_from
_NAME_HEAD = struct.Struct("!BH").unpack_from


def _malformed() -> Objection:
    return Objection(Reason.PROTOCOL_NOT_ALLOWED, "the TLS ClientHello is malformed")


def _too_large() -> Objection:
    return Objection(Reason.INVALID_REQUEST, "the TLS ClientHello is larger than head_size", 431)


class HelloReader:
    __slots__ = ("_limit", "_message", "position")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._message = b""
        # The end of the records read so far.
        self.position = 0

    def read(self, stream: bytes | bytearray) -> list[bytes] | None:
        """Given all bytes so far, every name in the hello, or None if more are needed. Raises Objection."""
        available = len(stream)
        while (start := self.position + 5) <= available:
            kind, major, length = _RECORD_HEAD(stream, self.position)
            if kind != HANDSHAKE or major != 3 or not 0 < length <= _LONGEST_RECORD:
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
                    return _server_names(message, size)
                if size > self._limit:
                    raise _too_large()
                # A second message hidden behind the hello would reach the server unread.
                if held > size:
                    raise _malformed()
        return None


def _server_names(hello: bytes, size: int) -> list[bytes]:
    names: list[bytes] = []
    try:
        # Past the header, version and random; then the session id, cipher suites and compression methods.
        at = 39 + hello[38]
        at += 2 + hello[at] * 256 + hello[at + 1]
        at += 1 + hello[at]
        if at == size:
            return names
        at += 2
        if at + hello[at - 2] * 256 + hello[at - 1] != size:
            raise _malformed()
        while at < size:
            kind, length = _EXTENSION_HEAD(hello, at)
            at += 4 + length
            if kind == _SERVER_NAME:
                _read_name_list(hello, at - length, at, names)
    except (IndexError, struct.error):
        raise _malformed() from None
    if at != size:
        raise _malformed()
    return names


def _read_name_list(hello: bytes, start: int, end: int, names: list[bytes]) -> None:
    at = start + 2
    if at >= end or at + hello[start] * 256 + hello[start + 1] != end:
        raise _malformed()
    while at < end:
        kind, length = _NAME_HEAD(hello, at)
        at += 3 + length
        if kind != _HOST_NAME or at > end:
            raise _malformed()
        names.append(hello[at - length : at])
