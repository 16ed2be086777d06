"""The check on a tunnel's first bytes, before any of them go upstream. Both carriers use it."""

from functools import partial

from egressguard.gate.gate import Gate
from egressguard.gate.passage import Content, Objection, Passage, Refusal
from egressguard.policy.hosts import read_host
from egressguard.policy.reasons import Reason
from egressguard.policy.text import quoted
from egressguard.proxy.client_hello import HANDSHAKE, HelloReader
from egressguard.proxy.head import invalid, starts_like_request, too_large
from egressguard.proxy.hello_retry import RetryWatch
from egressguard.proxy.refusals import http_refusal

# A fatal access_denied alert.
_TLS_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"


def allows_raw_bytes(passage: Passage) -> bool:
    """If so, the origin may speak first, and the client need not speak at all."""
    rule = passage.rule
    return rule.raw_tcp if rule else passage.reported


def _is_tcp_entry(passage: Passage) -> bool:
    return passage.rule is not None and passage.rule.raw_tcp


class Opening:
    __slots__ = ("_gate", "_hello", "_passage", "_skipped", "_tcp_entry", "data", "retry")

    def __init__(self, gate: Gate, passage: Passage) -> None:
        self._gate = gate
        self._passage = passage
        self._hello = HelloReader(gate.limits.head_size)
        self._skipped = 0
        self._tcp_entry = _is_tcp_entry(passage)
        # The client's bytes so far, to be passed on once they have been judged.
        self.data = b""
        # Set for TLS that is not decrypted. Every later byte, both ways, must pass it until it is over.
        self.retry: RetryWatch | None = None

    def feed(self, data: bytes) -> Content:
        """What the tunnel holds, or UNKNOWN if more is needed. No data means the end. Raises Objection."""
        passage = self._passage
        raw_allowed = allows_raw_bytes(passage)
        ended = not data
        if not self.data and not _is_tcp_entry(passage):
            # Some clients send a spare line end after CONNECT.
            trimmed = data.lstrip(b"\r\n")
            self._skipped += len(data) - len(trimmed)
            if self._skipped > self._gate.limits.head_size:
                raise too_large()
            data = trimmed
        self.data += data
        content = self._recognise(ended) if self.data else Content.UNKNOWN
        if content is Content.RAW:
            if not raw_allowed:
                raise Objection(Reason.PROTOCOL_NOT_ALLOWED, "the tunnel holds neither TLS nor HTTP/1")
            if not passage.rule:
                self._gate.note_raw_bytes(passage)
        passage.content = content
        return content

    def _recognise(self, ended: bool) -> Content:
        data, rule = self.data, self._passage.rule
        if data[0] == HANDSHAKE and (len(data) == 1 or data[1] == 3):
            names = self._hello.read(data)
            if names is not None:
                check_names(self._passage, names)
                if rule and rule.decrypts:
                    return Content.DECRYPTED
                self.retry = RetryWatch(partial(check_names, self._passage), self._gate.limits.head_size)
                if (end := self._hello.position) < len(data):
                    self.data = data[:end] + self.retry.from_client(data[end:])
                return Content.TLS if names or not _is_tcp_entry(self._passage) else Content.RAW
            if ended and len(data) > 1:
                raise invalid("the TLS ClientHello is incomplete")
        elif _is_tcp_entry(self._passage) or not starts_like_request(data) or data.startswith(b"PRI "):
            return Content.RAW
        elif b" " in data:
            return Content.HTTP
        return Content.RAW if ended else Content.UNKNOWN

    def answer(self, refusal: Refusal) -> bytes:
        """The refusal in the protocol that the client is most likely to understand."""
        if self.data and self.data[0] == HANDSHAKE:
            return _TLS_ALERT
        # In an unknown protocol, our text would pass for the origin's data.
        return b"" if self._tcp_entry else http_refusal(refusal)


def check_names(passage: Passage, names: list[bytes]) -> None:
    """Hosts that share an address are told apart by SNI, so a foreign one would reach another site."""
    assert passage.request
    host = passage.request.host
    if not names:
        if isinstance(host, str) and not _is_tcp_entry(passage):
            raise Objection(Reason.SNI_MISMATCH, "the ClientHello names no server")
        return
    if len(names) > 1:
        raise Objection(Reason.SNI_MISMATCH, "the ClientHello names several servers")
    try:
        text = names[0].decode("ascii")
        if text == host or read_host(text) == host:
            return
    except ValueError:
        pass
    raise Objection(Reason.SNI_MISMATCH, f"the ClientHello names {quoted(ascii(names[0])[2:-1])}")
