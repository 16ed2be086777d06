"""The plain tunnel of `serve`: after the gate's yes, check the first bytes, then only move them."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from egressguard.gate.gate import Gate
from egressguard.gate.passage import Caller, Content, Objection, Passage, Refusal
from egressguard.gate.poller import READ, WRITE, Socket
from egressguard.policy.reasons import Reason
from egressguard.proxy.closing import Farewell, reset
from egressguard.proxy.head import too_slow
from egressguard.proxy.opening import Opening, allows_raw_bytes
from egressguard.proxy.splice import Mover

_READ_SIZE = 32 * 1024


@dataclass(frozen=True, slots=True)
class Plumbing:
    """What all connections of a listener share. The addon takes over whatever needs HTTP or decryption."""

    gate: Gate
    mover: Mover
    carry_connection: Callable[[Socket, Caller, bytes], None]
    carry_tunnel: Callable[[Socket, Socket, Passage, bytes], None]


class _Side:
    """One socket, and the bytes on their way into it."""

    __slots__ = ("reading", "sock", "unsent", "writing")

    def __init__(self, sock: Socket) -> None:
        self.sock = sock
        self.unsent = b""
        self.reading = True
        self.writing = True


class Tunnel:
    __slots__ = ("_client", "_closed", "_gate", "_opening", "_origin", "_passage", "_plumbing", "deadline")

    def __init__(self, plumbing: Plumbing, passage: Passage, client: Socket, origin: Socket) -> None:
        self._plumbing = plumbing
        self._gate = gate = plumbing.gate
        self._passage = passage
        self._client = _Side(client)
        self._origin = _Side(origin)
        self._opening: Opening | None = Opening(gate, passage)
        self._closed = False
        # On a TLS or HTTP entry the origin is not heard until the client has shown what it speaks.
        self._origin.reading = patient = allows_raw_bytes(passage)
        self.deadline = time.monotonic() + (gate.limits.idle_timeout if patient else gate.limits.head_timeout)
        passage.carrier = self
        gate.poller.timed.add(self)

    def start(self, greeting: bytes, early: bytes) -> None:
        try:
            self._send(self._client, greeting)
            if early:
                self._inspect(early)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _client_ready(self, events: int) -> None:
        self._ready(self._client, self._origin, events)

    def _origin_ready(self, events: int) -> None:
        self._ready(self._origin, self._client, events)

    def _ready(self, side: _Side, other: _Side, events: int) -> None:
        try:
            if side.unsent and events != READ:
                self._send(side, b"")
            # Back-pressure: nothing is read while the other side has not taken the last of it.
            if side.reading and not other.unsent and events != WRITE:
                try:
                    self._read(side, other)
                except BlockingIOError:
                    pass
                except OSError:
                    self._finish(other)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _read(self, source: _Side, sink: _Side) -> None:
        passage = self._passage
        upward = source is self._client
        if upward and self._opening:
            self._inspect(source.sock.recv(_READ_SIZE))
            return
        if upward and passage.meter:
            size = len(data := source.sock.recv(_READ_SIZE))
            self._send_up(data)
        else:
            size, unsent = self._plumbing.mover.move(source.sock, sink.sock)
            if upward:
                passage.bytes_up += size
            else:
                passage.bytes_down += size
            if unsent:
                self._send(sink, unsent)
        if not size:
            self._ended(source, sink)
        elif not (self._opening and self._opening.data):
            self.deadline = time.monotonic() + self._gate.limits.idle_timeout

    def _inspect(self, data: bytes) -> None:
        opening, limits = self._opening, self._gate.limits
        assert opening
        content = opening.feed(data)
        if content is Content.HTTP or content is Content.DECRYPTED:
            self._hand_over(bytes(opening.data))
            return
        if content is Content.UNKNOWN and data:
            self.deadline = min(self.deadline, time.monotonic() + limits.head_timeout)
            return
        if content is Content.UNKNOWN and not allows_raw_bytes(self._passage):
            self._finish(self._client)
            return
        if content is Content.UNKNOWN:
            self._passage.content = Content.RAW
        self._send_up(bytes(opening.data))
        self._opening = None
        self._origin.reading = self._client.writing
        self.deadline = time.monotonic() + limits.idle_timeout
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
        other = self._origin if side is self._client else self._client
        before = len(side.unsent)
        data = side.unsent + data
        try:
            side.unsent = data[side.sock.send(data) :] if data else b""
        except BlockingIOError:
            side.unsent = data
        except OSError:
            # It hears no more, but what it said before that is still to be passed on.
            side.unsent, side.writing, other.reading = b"", False, False
        self._plumbing.mover.held += len(side.unsent) - before
        if len(side.unsent) < before:
            self.deadline = time.monotonic() + self._gate.limits.idle_timeout
            if not side.unsent and not other.reading and not self._opening:
                self._ended(other, side)

    def _ended(self, source: _Side, sink: _Side) -> None:
        """Half-close: the other direction carries on."""
        source.reading = False
        if sink.writing and not sink.unsent:
            sink.writing = False
            if source.writing:
                try:
                    sink.sock.shutdown(socket.SHUT_WR)
                except OSError:
                    return

    def _watch(self) -> None:
        if self._closed:
            return
        client, origin, watch = self._client, self._origin, self._gate.poller.watch
        if not client.writing and not origin.writing:
            self._finish(None)
            return
        wanted = (READ if client.reading and not origin.unsent else 0) | (WRITE if client.unsent else 0)
        watch(client.sock.fileno(), wanted, self._client_ready)
        wanted = (READ if origin.reading and not client.unsent else 0) | (WRITE if origin.unsent else 0)
        watch(origin.sock.fileno(), wanted, self._origin_ready)

    def _release(self) -> None:
        self._closed = True
        self._gate.poller.timed.discard(self)
        self._plumbing.mover.held -= len(self._client.unsent) + len(self._origin.unsent)

    def _hand_over(self, data: bytes) -> None:
        self._plumbing.carry_tunnel(self._client.sock, self._origin.sock, self._passage, data)
        self._release()

    def _finish(self, survivor: _Side | None, last_bytes: bytes = b"") -> None:
        """Close both sides. `survivor` still gets what was on its way to it."""
        gate, caller = self._gate, self._passage.caller
        self._release()
        gate.close(self._passage)
        for side in (self._client, self._origin):
            if side is not survivor:
                gate.poller.close_socket(side.sock)
        if survivor:
            Farewell(gate, survivor.sock, survivor.unsent + last_bytes, caller)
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
        if self._opening and (self._opening.data or not allows_raw_bytes(self._passage)):
            self._fail(too_slow())
        else:
            self._finish(None)

    def abort(self) -> None:
        if not self._closed:
            for side in (self._client, self._origin):
                reset(self._gate.poller, side.sock)
            self._finish(None)
