"""The check on a tunnel's first bytes, before any of them go to the origin."""

from functools import partial

from egressguard.core.policy.hosts import Host, read_host
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Content
from egressguard.core.policy.rules import Rule
from egressguard.core.policy.text import quoted
from egressguard.core.wire.attempt import Refusal, invalid, too_large
from egressguard.core.wire.client_hello import HANDSHAKE, HelloReader
from egressguard.core.wire.hello_retry import HelloRetryCheck
from egressguard.core.wire.http1 import starts_like_request


class Opening:
    __slots__ = ("_host", "_limit", "_skipped", "data", "hello", "retry")

    def __init__(self, host: Host, limit: int) -> None:
        self._host = host
        self._limit = limit
        self._skipped = 0
        self.hello = HelloReader(limit)
        # The client's bytes so far, to be passed on once they have been judged.
        self.data = b""
        # Set for TLS that is not decrypted. Every later byte, both ways, must pass it until it is over.
        self.retry: HelloRetryCheck | None = None

    def feed(self, data: bytes, rule: Rule | None) -> Content:
        """What the tunnel holds, or UNKNOWN if more is needed. No data means the end. Raises Refusal."""
        ended, tcp_entry = not data, bool(rule and rule.raw_tcp)
        if not self.data and not tcp_entry:
            # Some clients send a spare line end after CONNECT.
            trimmed = data.lstrip(b"\r\n")
            self._skipped += len(data) - len(trimmed)
            if self._skipped > self._limit:
                raise too_large()
            data = trimmed
        self.data = data = self.data + data
        if not data:
            return Content.UNKNOWN
        if data[0] == HANDSHAKE and (len(data) == 1 or data[1] == 3):
            if (names := self.hello.read(data)) is not None:
                return self._check_hello(names, tcp_entry, bool(rule and rule.decrypts))
            if ended and len(data) > 1:
                raise invalid("the TLS ClientHello is incomplete")
        elif tcp_entry or not starts_like_request(data) or data.startswith(b"PRI "):
            return Content.RAW
        elif b" " in data:
            return Content.HTTP
        return Content.RAW if ended else Content.UNKNOWN

    def _check_hello(self, names: list[bytes], tcp_entry: bool, decrypts: bool) -> Content:
        check = partial(check_server_name, self._host, tcp_entry)
        check(names)
        if decrypts:
            return Content.DECRYPTED
        self.retry = HelloRetryCheck(check, self._limit)
        if (end := self.hello.position) < len(self.data):
            self.data = self.data[:end] + self.retry.from_client(self.data[end:])
        return Content.TLS if names or not tcp_entry else Content.RAW


def check_server_name(host: Host, tcp_entry: bool, names: list[bytes]) -> None:
    """Hosts that share an address are told apart by SNI, so a foreign one would reach another site."""
    if not names:
        if isinstance(host, str) and not tcp_entry:
            raise Refusal(Reason.SNI_MISMATCH, "the ClientHello names no server")
        return
    if len(names) > 1:
        raise Refusal(Reason.SNI_MISMATCH, "the ClientHello names several servers")
    try:
        text = names[0].decode("ascii")
        if text == host or read_host(text) == host:
            return
    except ValueError:
        pass
    raise Refusal(Reason.SNI_MISMATCH, f"the ClientHello names {quoted(ascii(names[0])[2:-1])}")
