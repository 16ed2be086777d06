"""A new connection to `serve`, until it is a tunnel, is refused, or is handed to the addon."""

import time

from egressguard.gate.passage import Caller, Passage, Refusal
from egressguard.gate.poller import READ, Socket
from egressguard.proxy import socks
from egressguard.proxy.closing import Farewell
from egressguard.proxy.head import HeadBuffer, invalid, read_request_head, too_slow
from egressguard.proxy.refusals import ESTABLISHED, http_refusal
from egressguard.proxy.requests import copy_connect, read_connect
from egressguard.proxy.tunnel import Plumbing, Tunnel

_READ_SIZE = 16 * 1024
_MOST_HEADS = 512
_LONGEST_KEPT_HEAD = 2048


class Arrival:
    __slots__ = ("_gate", "_head", "_passage", "_plumbing", "_sock", "_socks", "deadline")

    def __init__(self, plumbing: Plumbing, sock: Socket, caller: Caller) -> None:
        self._plumbing = plumbing
        self._gate = gate = plumbing.gate
        self._sock = sock
        self._passage = Passage(caller)
        self._head: HeadBuffer | None = None
        self._socks: socks.SocksHandshake | None = None
        self.deadline = time.monotonic() + gate.limits.head_timeout
        gate.poller.timed.add(self)

    def read(self, _events: int = READ) -> None:
        try:
            try:
                data = self._sock.recv(_READ_SIZE)
            except BlockingIOError:
                self._wait()
                return
            except OSError:
                data = b""
            if data:
                self._take(data)
            elif self._head or self._socks:
                raise invalid("the client closed before it was complete")
            else:
                # A health check, or a connection opened in case it is needed.
                self.abort()
        except Exception as error:
            self._fail(error)

    def _wait(self) -> None:
        self._gate.poller.watch(self._sock.fileno(), READ, self.read)

    def _take(self, data: bytes) -> None:
        if self._head is None and self._socks is None:
            if earlier := self._plumbing.heads.get(data):
                copy_connect(earlier, self._passage)
                self._admit()
                return
            if data[0] == socks.VERSION:
                self._socks = socks.SocksHandshake(self._passage)
            else:
                self._head = HeadBuffer(self._gate.limits.head_size)
        if self._socks:
            if answer := self._socks.feed(data):
                self._say(answer)
            if self._socks.done:
                self._admit()
                return
        elif self._head is not None and (head := self._head.feed(data)):
            self._take_head(head, self._head.rest)
            return
        self._wait()

    def _take_head(self, head: bytes, rest: bytes) -> None:
        passage, heads = self._passage, self._plumbing.heads
        if not head.startswith(b"CONNECT "):
            self._plumbing.carry_connection(self._sock, passage.caller, head + rest)
            self._gate.poller.timed.discard(self)
            return
        read_connect(passage, read_request_head(head))
        if len(head) <= _LONGEST_KEPT_HEAD:
            if len(heads) >= _MOST_HEADS:
                heads.clear()
            heads[head] = copy_connect(passage, Passage(passage.caller))
        self._admit()

    def _say(self, answer: bytes) -> None:
        """A few bytes always fit in a new socket. If the client is gone, the next read will tell."""
        try:
            self._sock.send(answer)
        except OSError:
            return

    def _admit(self) -> None:
        gate = self._gate
        gate.admit(self._passage, self)
        if self in gate.poller.timed:
            # The gate has its own deadlines. Until it answers, the client's bytes wait in the kernel.
            self.deadline += gate.limits.dns_timeout + gate.limits.connect_timeout + gate.limits.head_timeout
            gate.poller.unwatch(self._sock.fileno())

    def opened(self, passage: Passage, origin: Socket | None) -> None:
        assert origin
        self._say(socks.SUCCEEDED if self._socks else ESTABLISHED)
        reader = self._socks or self._head
        tunnel = Tunnel(self._plumbing, passage, self._sock, origin)
        self._gate.poller.timed.discard(self)
        tunnel.start(b"" if reader is None else reader.rest)

    def _fail(self, error: Exception) -> None:
        self.refused(self._passage, self._gate.refuse(self._passage, error))

    def refused(self, passage: Passage, refusal: Refusal) -> None:
        answer = self._socks.answer(refusal) if self._socks else http_refusal(refusal)
        self._gate.poller.timed.discard(self)
        self._gate.close(passage)
        Farewell(self._gate, self._sock, answer, passage.caller)

    def expire(self) -> None:
        self._fail(too_slow())

    def abort(self) -> None:
        self._gate.poller.timed.discard(self)
        self._gate.close(self._passage)
        self._gate.poller.close_socket(self._sock)
        self._gate.seats.leave(self._passage.caller)
