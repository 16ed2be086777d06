"""The plain tunnel of `serve`: after the gate's yes, check the first bytes, then only move them."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from egressguard.gate.gate import Gate
from egressguard.gate.passage import Caller, Content, Objection, Passage, Refusal
from egressguard.gate.poller import READ, WRITE, Socket
from egressguard.policy.reasons import Reason
from egressguard.proxy.closing import Farewell, reset
from egressguard.proxy.head import too_slow
from egressguard.proxy.hello_retry import RetryWatch
from egressguard.proxy.opening import Opening, allows_raw_bytes
from egressguard.proxy.splice import Mover

_READ_SIZE = 16 * 1024


@dataclass(frozen=True, slots=True)
class Plumbing:
    """What all connections of a listener share. The addon takes over whatever needs HTTP or decryption."""

    gate: Gate
    mover: Mover
    carry_connection: Callable[[Socket, Caller, bytes], None]
    carry_tunnel: Callable[[Socket, Socket, Passage, bytes], None]
    # What was read from recent CONNECT heads. A client sends the same few over and over.
    heads: dict[bytes, Passage] = field(default_factory=dict)


class _Side:
    """One socket, and the bytes on their way into it."""

    __slots__ = ("broken", "bulk", "reading", "sock", "unsent", "watched", "writing")

    def __init__(self, sock: Socket, reading: bool) -> None:
        self.sock = sock
        self.unsent = b""
        self.reading = reading
        self.writing = True
        self.broken = False
        # Its last read was a large one. For small ones, a plain copy is cheaper than splice.
        self.bulk = False
        self.watched = -1


class Tunnel:
    __slots__ = (
        "_client",
        "_closed",
        "_gate",
        "_opening",
        "_origin",
        "_passage",
        "_plumbing",
        "_retry",
        "deadline",
    )

    def __init__(self, plumbing: Plumbing, passage: Passage, client: Socket, origin: Socket) -> None:
        self._plumbing = plumbing
        self._gate = gate = plumbing.gate
        self._passage = passage
        # On a TLS or HTTP entry the origin is not heard until the client has shown what it speaks.
        patient = allows_raw_bytes(passage)
        self._client = _Side(client, True)
        self._origin = _Side(origin, patient)
        self._opening: Opening | None = Opening(gate, passage)
        self._retry: RetryWatch | None = None
        self._closed = False
        self.deadline = time.monotonic() + (gate.limits.idle_timeout if patient else gate.limits.head_timeout)
        passage.carrier = self
        gate.poller.timed.add(self)

    def start(self, early: bytes) -> None:
        """`early` is what the client sent without waiting for our answer."""
        try:
            if early:
                self._inspect(early)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _ready(self, upward: bool, events: int) -> None:
        source, sink = (self._client, self._origin) if upward else (self._origin, self._client)
        try:
            if source.unsent and events != READ:
                self._send(source, b"")
            # Back-pressure: nothing is read while the other side has not taken the last of it.
            if source.reading and not sink.unsent and events != WRITE:
                try:
                    self._read(source, sink, upward)
                except BlockingIOError:
                    pass
                except OSError:
                    self._finish(sink, cut=True)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _read(self, source: _Side, sink: _Side, upward: bool) -> None:
        passage, retry = self._passage, self._retry
        if sink.broken:
            # Blocked in its own sending, the source might never read what is still on its way to it.
            source.reading = bool(source.sock.recv(_READ_SIZE))
            return
        if upward and self._opening:
            self._inspect(source.sock.recv(_READ_SIZE))
            return
        if source.bulk and not retry and not (upward and passage.meter):
            size, unsent = self._plumbing.mover.move(source.sock, sink.sock)
            if upward:
                passage.bytes_up += size
            else:
                passage.bytes_down += size
            if unsent:
                self._send(sink, unsent)
        else:
            size = len(data := source.sock.recv(_READ_SIZE))
            if upward and data:
                self._send_up(retry.from_client(data) if retry else data)
            elif data:
                if retry:
                    retry.from_origin(data)
                passage.bytes_down += size
                self._send(sink, data)
            if retry and retry.over:
                self._retry = None
        source.bulk = size >= _READ_SIZE
        if not size:
            self._ended(source, sink)
        elif retry and retry.holding:
            self.deadline = min(self.deadline, time.monotonic() + self._gate.limits.head_timeout)
        elif not (self._opening and self._opening.data):
            self.deadline = time.monotonic() + self._gate.limits.idle_timeout

    def _inspect(self, data: bytes) -> None:
        opening, limits = self._opening, self._gate.limits
        assert opening
        content = opening.feed(data)
        if content is Content.UNKNOWN:
            if data:
                self.deadline = min(self.deadline, time.monotonic() + limits.head_timeout)
                return
            if not allows_raw_bytes(self._passage):
                self._finish(self._client)
                return
            self._passage.content = Content.RAW
        elif content is Content.HTTP or content is Content.DECRYPTED:
            self._hand_over(opening.data)
            return
        self._send_up(opening.data)
        self._opening, self._retry = None, opening.retry
        self._origin.reading = self._client.writing
        holding = opening.retry and opening.retry.holding
        self.deadline = time.monotonic() + (limits.head_timeout if holding else limits.idle_timeout)
        if not data:
            self._ended(self._client, self._origin)

    def _send_up(self, data: bytes) -> None:
        meter = self._passage.meter
        allowed = meter.take(len(data)) if meter else len(data)
        self._passage.bytes_up += allowed
        self._send(self._origin, data[:allowed])
        if allowed < len(data):
            raise Objection(Reason.UPLOAD_LIMIT_EXCEEDED)

    def _send(self, side: _Side, data: bytes) -> None:
        before = len(side.unsent)
        data = side.unsent + data
        other = self._origin if side is self._client else self._client
        try:
            side.unsent = data[side.sock.send(data) :] if data else b""
        except BlockingIOError:
            side.unsent = data
        except OSError:
            # It hears no more, but what it said before that is still to be passed on.
            side.unsent, side.writing, side.broken = b"", False, True
        if before or side.unsent:
            self._plumbing.mover.held += len(side.unsent) - before
            if len(side.unsent) < before:
                self.deadline = time.monotonic() + self._gate.limits.idle_timeout
                if not side.unsent and not other.reading and not self._opening:
                    self._ended(other, side)

    def _ended(self, source: _Side, sink: _Side) -> None:
        """Half-close: the other direction carries on."""
        source.reading = False
        if source.broken and sink.writing:
            self._finish(sink, cut=True)
        elif sink.writing and not sink.unsent:
            sink.writing = False
            if source.writing:
                try:
                    sink.sock.shutdown(socket.SHUT_WR)
                except OSError:
                    return

    def _watch(self) -> None:
        if self._closed:
            return
        client, origin = self._client, self._origin
        if not client.writing and not origin.writing:
            survivor = None if client.broken == origin.broken else client if origin.broken else origin
            self._finish(survivor, cut=True)
            return
        wanted = (READ if client.reading and not origin.unsent else 0) | (WRITE if client.unsent else 0)
        if wanted != client.watched:
            client.watched = wanted
            self._gate.poller.watch(client.sock.fileno(), wanted, partial(self._ready, True))
        wanted = (READ if origin.reading and not client.unsent else 0) | (WRITE if origin.unsent else 0)
        if wanted != origin.watched:
            origin.watched = wanted
            self._gate.poller.watch(origin.sock.fileno(), wanted, partial(self._ready, False))

    def _release(self) -> None:
        self._closed = True
        self._gate.poller.timed.discard(self)
        if self._client.unsent or self._origin.unsent:
            self._plumbing.mover.held -= len(self._client.unsent) + len(self._origin.unsent)

    def _hand_over(self, data: bytes) -> None:
        self._plumbing.carry_tunnel(self._client.sock, self._origin.sock, self._passage, data)
        self._release()

    def _finish(self, survivor: _Side | None, last_bytes: bytes = b"", *, cut: bool = False) -> None:
        """Close both sides. `survivor` still gets what was on its way to it."""
        gate, caller = self._gate, self._passage.caller
        self._release()
        gate.close(self._passage)
        for side in (self._client, self._origin):
            if side is not survivor:
                gate.poller.close_socket(side.sock)
        if survivor:
            Farewell(gate, survivor.sock, survivor.unsent + last_bytes, caller, cut=cut)
        else:
            gate.seats.leave(caller)

    def _fail(self, error: Exception) -> None:
        self.refused(self._passage, self._gate.refuse(self._passage, error))

    def opened(self, passage: Passage, origin: Socket | None) -> None:
        raise AssertionError("a tunnel is made only once it is open")

    def refused(self, passage: Passage, refusal: Refusal) -> None:
        if self._opening and not passage.bytes_down and not self._closed:
            self._finish(self._client, self._opening.answer(refusal))
        else:
            self.abort()

    def expire(self) -> None:
        awaited = self._opening and (self._opening.data or not allows_raw_bytes(self._passage))
        if awaited or (self._retry and self._retry.holding):
            self._fail(too_slow())
        elif self._client.unsent or self._origin.unsent:
            self.abort()
        else:
            self._finish(None)

    def abort(self) -> None:
        if not self._closed:
            for side in (self._client, self._origin):
                reset(self._gate.poller, side.sock)
            self._finish(None)
