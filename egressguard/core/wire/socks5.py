"""The SOCKS5 handshake (RFC 1928 and 1929), for CONNECT only."""

from collections.abc import Generator
from ipaddress import ip_address

from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import Request
from egressguard.core.wire.attempt import Attempt, Refusal, invalid

VERSION = 5
_NO_LOGIN, _PASSWORD = 0, 2
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4
_FAILURE, _NOT_ALLOWED, _UNREACHABLE, _UNKNOWN_COMMAND, _UNKNOWN_ADDRESS_TYPE = 1, 2, 4, 7, 8


def _reply(code: int) -> bytes:
    """The bound address is left at zero: the client is to learn nothing of the network outside."""
    return bytes([VERSION, code, 0, _IPV4, 0, 0, 0, 0, 0, 0])


SUCCEEDED = _reply(0)


class SocksHandshake:
    """Fills in an attempt from the client's bytes, however they are cut."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._steps = self._read_handshake()
        self._needed = next(self._steps)
        self._output = b""
        # What a refusal looks like at this stage, where it is not a plain reply.
        self._rejection: bytes | None = bytes([VERSION, 0xFF])
        self.done = False
        # Bytes not yet used; once done, the start of the tunnel.
        self.rest = b""

    def feed(self, data: bytes) -> bytes:
        """What to answer. Raises Refusal."""
        self.rest += data
        while not self.done and len(self.rest) >= self._needed:
            field, self.rest = self.rest[: self._needed], self.rest[self._needed :]
            try:
                self._needed = self._steps.send(field)
            except StopIteration:
                self.done = True
        output, self._output = self._output, b""
        return output

    def answer(self, refusal: Refusal) -> bytes:
        if refusal.reason.decision is Decision.ERROR:
            code = _UNREACHABLE
        else:
            code = _FAILURE if refusal.status == 503 else _NOT_ALLOWED
        return self._output + (self._rejection or _reply(code))

    def _read_handshake(self) -> Generator[int, bytes]:
        """Yields how many bytes it needs next."""
        _, count = yield 2
        methods = yield count
        # A client that offers both a password and no login is asked for the password, which is its token.
        if _PASSWORD in methods:
            self._output += bytes([VERSION, _PASSWORD])
            yield from self._read_login()
        elif _NO_LOGIN in methods:
            self._output += bytes([VERSION, _NO_LOGIN])
        else:
            raise invalid("SOCKS5 needs no login, or a user name and password")
        self._rejection = None
        yield from self._read_request()

    def _read_login(self) -> Generator[int, bytes]:
        self._rejection = b"\x01\x01"
        version, length = yield 2
        if version != 1:
            raise invalid("the SOCKS5 login is malformed")
        user_and_length = yield length + 1
        self._attempt.token = (yield user_and_length[-1]) or None
        # The gate judges the token with the destination, so that the refusal is logged with it.
        self._output += b"\x01\x00"

    def _read_request(self) -> Generator[int, bytes]:
        attempt = self._attempt
        version, command, _, kind = yield 4
        if version != VERSION:
            raise invalid("the SOCKS5 request is malformed")
        if kind == _NAME:
            (length,) = yield 1
            attempt.asked = (yield length).decode(errors="backslashreplace")
        elif kind in (_IPV4, _IPV6):
            attempt.asked = str(ip_address((yield 4 if kind == _IPV4 else 16)))
        else:
            self._rejection = _reply(_UNKNOWN_ADDRESS_TYPE)
            raise invalid("the SOCKS5 address type is unknown")
        port = int.from_bytes((yield 2))
        if command != _CONNECT:
            self._rejection = _reply(_UNKNOWN_COMMAND)
            raise Refusal(Reason.PROTOCOL_NOT_ALLOWED, "SOCKS5 BIND and UDP are not served")
        attempt.method = "CONNECT"
        try:
            host = read_host(attempt.asked)
        except BadValue:
            raise invalid("its host is malformed") from None
        if not port:
            raise invalid("its port is 0")
        attempt.request = Request(host, port)
