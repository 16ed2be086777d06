"""Reading the server name from a TLS ClientHello, with one verdict however the bytes are cut."""

from egressguard.gate.passage import Objection
from egressguard.policy.reasons import Reason

HANDSHAKE = 0x16
_CLIENT_HELLO = 1
_LONGEST_RECORD = 16 * 1024
_SERVER_NAME = 0


def _malformed() -> Objection:
    return Objection(Reason.PROTOCOL_NOT_ALLOWED, "the TLS ClientHello is malformed")


class HelloReader:
    __slots__ = ("_limit", "_message", "position")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._message = b""
        # The end of the records read so far.
        self.position = 0

    def read(self, stream: bytes | bytearray) -> list[bytes] | None:
        """Given all bytes so far, every name in the hello, or None if more are needed. Raises Objection."""
        while len(stream) >= self.position + 5:
            start = self.position + 5
            end = start + (stream[start - 2] << 8 | stream[start - 1])
            if (
                stream[start - 5] != HANDSHAKE
                or stream[start - 4] != 3
                or not 0 < end - start <= _LONGEST_RECORD
            ):
                raise _malformed()
            if end > self._limit:
                raise Objection(Reason.INVALID_REQUEST, "the TLS ClientHello is larger than head_size", 431)
            if len(stream) < end:
                return None
            message = self._message = self._message + stream[start:end]
            self.position = end
            if message[0] != _CLIENT_HELLO:
                raise _malformed()
            if len(message) >= 4:
                size = 4 + int.from_bytes(message[1:4])
                if size > self._limit:
                    raise Objection(
                        Reason.INVALID_REQUEST, "the TLS ClientHello is larger than head_size", 431
                    )
                # A second message hidden behind the hello would reach the server unread.
                if len(message) > size:
                    raise _malformed()
                if len(message) == size:
                    return _server_names(message)
        return None


def _server_names(hello: bytes) -> list[bytes]:
    size = len(hello)
    names: list[bytes] = []
    try:
        # Past the header, version and random; then the session id, cipher suites and compression methods.
        at = 38
        at += 1 + hello[at]
        at += 2 + (hello[at] << 8 | hello[at + 1])
        at += 1 + hello[at]
        if at == size:
            return names
        if at + 2 + (hello[at] << 8 | hello[at + 1]) != size:
            raise _malformed()
        at += 2
        while at < size:
            end = at + 4 + (hello[at + 2] << 8 | hello[at + 3])
            if hello[at] == hello[at + 1] == _SERVER_NAME:
                names += _name_list(hello[at + 4 : end])
            at = end
    except IndexError:
        raise _malformed() from None
    if at != size:
        raise _malformed()
    return names


def _name_list(extension: bytes) -> list[bytes]:
    names = []
    at = 2
    while at < len(extension):
        end = at + 3 + (extension[at + 1] << 8 | extension[at + 2])
        if extension[at] != 0:
            raise _malformed()
        names.append(extension[at + 3 : end])
        at = end
    if not names or at != len(extension) or int.from_bytes(extension[:2]) != at - 2:
        raise _malformed()
    return names
