"""Drives mitmproxy layers over a client's socket and the one origin socket that the gate gave it.

It stands in for mitmproxy's own connection handler, which dials by name, buffers without bound while a hook
runs, stalls both directions when one is stalled, and leaves a connection open when a layer raises.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mitmproxy.connection import Client, Server
from mitmproxy.options import Options
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import Layer

from egressguard.gate.gate import Gate
from egressguard.gate.passage import Caller, Passage, Refusal
from egressguard.gate.poller import READ, WRITE, Socket
from egressguard.mitm.wire import Wire
from egressguard.proxy.closing import Farewell, reset
from egressguard.proxy.refusals import http_refusal

logger = logging.getLogger(__name__)

_READ_SIZE = 128 * 1024
# A read full of one-byte chunks is slow to decode, and all others wait meanwhile.
_CHUNKED_READ_SIZE = 48 * 1024
# A peer that does not read can still make us write to it, as with TLS key updates.
_MOST_UNSENT = 512 * 1024


@dataclass
class Opened(events.Event):
    """The gate's yes. The origin is now `context.server`."""


@dataclass
class Refused(events.Event):
    """The last event. A layer sends the refusal if the client can still be told."""

    refusal: Refusal


@dataclass
class Expired(events.Event):
    """The deadline has passed. A layer raises an Objection, or the session ends quietly."""


class Session:
    def __init__(self, gate: Gate, options: Options, sock: Socket, caller: Caller) -> None:
        self.gate = gate
        self.caller = caller
        self.context = Context(
            Client(peername=(caller.peer, 0), sockname=(caller.source.listener, 0)), options
        )
        self.tunnel: Passage | None = None
        # The request that is being read or served.
        self.request: Passage | None = None
        # While set, the client's bytes wait in the kernel.
        self.holding_client = False
        self.holding_origin = False
        self.origin_may_send_chunks = False
        self.tls_was_cut = False
        # End with a reset, as the origin did.
        self.cutting = False
        self.deadline = 0.0
        self._deadline_is_fixed = False
        self._client = Wire(sock, self.context.client)
        self._origin: Wire | None = None
        self._layer: Layer | None = None
        self._events: deque[events.Event] = deque()
        self._running = False
        self._ending = False
        self._spoken = False

    def start(self, make_layer: Callable[[], Layer], data: bytes) -> None:
        self.gate.poller.timed.add(self)
        self.expect_within(self.gate.limits.head_timeout)
        try:
            self._layer = make_layer()
        except Exception as error:
            self._fail(error)
        self._events.append(events.Start())
        if data:
            self._events.append(events.DataReceived(self.context.client, data))
        self._run()

    def expect_within(self, seconds: float) -> None:
        """Set a deadline that dripping bytes does not move. One that is already set stays."""
        if not self._deadline_is_fixed:
            self._deadline_is_fixed = True
            self.deadline = time.monotonic() + seconds

    def relax(self) -> None:
        """Go back to the idle limit."""
        self._deadline_is_fixed = False
        self._moved()

    def _moved(self) -> None:
        if not self._deadline_is_fixed:
            self.deadline = time.monotonic() + self.gate.limits.idle_timeout

    def end_request(self) -> None:
        if self.request:
            self.gate.close(self.request)
            self.request = None

    def attach_origin(self, sock: Socket) -> None:
        self.drop_origin()
        self.context.server = Server(address=None)
        self._origin = Wire(sock, self.context.server)

    def drop_origin(self) -> None:
        if self._origin:
            self.gate.poller.close_socket(self._origin.sock)
            self._origin = None

    @property
    def origin_was_reset(self) -> bool:
        return self._origin is not None and self._origin.broken

    def opened(self, passage: Passage, origin: Socket | None) -> None:
        if origin:
            self.attach_origin(origin)
        self._events.append(Opened())
        self._run()

    def refused(self, passage: Passage, refusal: Refusal) -> None:
        self._events.appendleft(Refused(refusal))
        self._run()

    def expire(self) -> None:
        if self._deadline_is_fixed and self._origin and self._origin.unsent:
            # It is we who are not reading, because the origin is slow.
            self.relax()
            return
        if self._client.unsent:
            self.abort()
            return
        self._events.append(Expired())
        self._run()

    def _ready(self, wire: Wire, _events: int) -> None:
        if wire.flush():
            self._moved()
        if self._wants_to_read(wire):
            wary = wire is self._client or self.origin_may_send_chunks
            try:
                data = wire.sock.recv(_CHUNKED_READ_SIZE if wary else _READ_SIZE)
            except BlockingIOError:
                data = None
            except OSError:
                data, wire.broken = b"", True
            if data:
                self._moved()
                if wire is self._origin and (counted := self.tunnel or self.request):
                    counted.bytes_down += len(data)
                self._events.append(events.DataReceived(wire.connection, data))
            elif data is not None:
                wire.reading = False
                self._events.append(events.ConnectionClosed(wire.connection))
        self._run()

    def _wants_to_read(self, wire: Wire) -> bool:
        held, other = (
            (self.holding_client, self._origin)
            if wire is self._client
            else (self.holding_origin, self._client)
        )
        return wire.reading and not held and not (other and other.unsent) and len(wire.unsent) < _MOST_UNSENT

    def _run(self) -> None:
        """Layers call the gate, and the gate may answer at once, so events queue rather than nest."""
        if self._running or not self._layer:
            return
        self._running = True
        try:
            while self._events and self._layer and not self._ending:
                event = self._events.popleft()
                if isinstance(event, Refused):
                    self._deliver_refusal(event)
                    continue
                try:
                    self._deliver(event)
                    self._ending |= isinstance(event, Expired)
                except Exception as error:
                    self._fail(error)
            self._settle()
        except Exception:
            logger.exception("internal error: a connection was cut")
            self.abort()
        finally:
            self._running = False

    def _deliver(self, event: events.Event) -> None:
        assert self._layer
        for command in self._layer.handle_event(event):
            if self._ending:
                continue
            if isinstance(command, commands.SendData):
                self._send(command)
            elif isinstance(command, commands.CloseConnection):
                self._close(command)
            elif isinstance(command, commands.StartHook):
                # mitmproxy's TLS layer announces handshakes. No other addon is to see or change this traffic.
                self._events.appendleft(events.HookCompleted(command))
            else:
                # Above all, OpenConnection: only the gate dials.
                raise TypeError(f"a layer asked for {type(command).__name__}")

    def _wire(self, command: commands.ConnectionCommand) -> Wire | None:
        return next(
            (w for w in (self._client, self._origin) if w and w.connection is command.connection), None
        )

    def _send(self, command: commands.SendData) -> None:
        wire = self._wire(command)
        if not wire or wire.shut or wire.broken:
            return
        wire.unsent += command.data
        if wire is self._client:
            self._spoken = True
        elif counted := self.tunnel or self.request:
            counted.bytes_up += len(command.data)

    def _close(self, command: commands.CloseConnection) -> None:
        wire = self._wire(command)
        if wire and isinstance(command, commands.CloseTcpConnection) and command.half_close:
            wire.shut = True
        elif wire is self._client:
            self._ending = True
        elif wire:
            self.drop_origin()

    def _fail(self, error: Exception) -> None:
        passage = self.request or self.tunnel or Passage(self.caller)
        self._deliver_refusal(Refused(self.gate.refuse(passage, error)))

    def _deliver_refusal(self, event: Refused) -> None:
        # Not a byte more goes upstream, whatever the layers do.
        if self._origin:
            reset(self.gate.poller, self._origin.sock)
            self._origin = None
        try:
            self._deliver(event)
        except Exception:
            if not self._spoken and not self.tunnel:
                self._client.unsent += http_refusal(event.refusal)
                self._ending = True
        if self._ending:
            self._finish()
        else:
            self.abort()

    def _settle(self) -> None:
        """Write what the layers produced, and wait for what they want next."""
        if not self._layer:
            return
        client, origin = self._client, self._origin
        if not self._ending:
            client.flush()
        if client.broken:
            self._finish_after_client_reset()
            return
        if origin:
            origin.flush()
            if origin.broken and not origin.reading and not self._ending:
                self._ending = self.cutting = True
        if self._ending:
            self._finish()
            return
        for wire in (client, origin):
            if wire:
                wanted = (READ if self._wants_to_read(wire) else 0) | (WRITE if wire.unsent else 0)
                self.gate.poller.watch(wire.sock.fileno(), wanted, partial(self._ready, wire))

    def _release(self) -> None:
        self.gate.poller.timed.discard(self)
        self._layer = None
        self.context.layers.clear()
        self._events.clear()
        self.end_request()
        if self.tunnel:
            self.gate.close(self.tunnel)

    def _finish_after_client_reset(self) -> None:
        if not (origin := self._origin):
            self.abort()
            return
        self._release()
        self.gate.poller.close_socket(self._client.sock)
        Farewell(self.gate, origin.sock, bytes(origin.unsent), self.caller, cut=True)

    def _finish(self) -> None:
        self._release()
        # After a clean end of both directions, the origin is owed the last of the client's bytes.
        if (origin := self._origin) and origin.unsent and origin.shut and not self._client.unsent:
            self.gate.poller.close_socket(self._client.sock)
            Farewell(self.gate, origin.sock, bytes(origin.unsent), self.caller)
            return
        self.drop_origin()
        Farewell(self.gate, self._client.sock, bytes(self._client.unsent), self.caller, cut=self.cutting)

    def abort(self) -> None:
        """Reset both sides, so that neither takes a cut stream for a whole one."""
        self._release()
        for wire in (self._client, self._origin):
            if wire:
                reset(self.gate.poller, wire.sock)
        self._origin = None
        self.gate.seats.leave(self.caller)
