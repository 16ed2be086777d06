"""A tunnel that the gate has granted. Callbacks drive it, so that an idle one costs no task.

1. The client's first bytes are held until `Opening` has checked them.
2. HTTP, and TLS that must be decrypted, go back to the connection, which serves their requests.
3. Anything else is moved as it comes, with `splice` where it is bulky. Nothing is read from one side while
   the other has not taken the last of it, and what goes to the origin is charged first.
4. When one side stops sending, the other is told, and that direction ends. A reset is passed on as a reset.
"""

import time
from typing import Protocol

from egressguard.core.grant import Transfer
from egressguard.core.net.closing import LingeringClose, reset, stop_sending
from egressguard.core.net.poller import READ, WRITE, Socket
from egressguard.core.net.quota import Share
from egressguard.core.net.splice import LARGE_STEP
from egressguard.core.net.stream import SMALL_READ
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import Content
from egressguard.core.proxy.context import Context
from egressguard.core.wire.attempt import RawBytes, RecordedRefusal, too_slow
from egressguard.core.wire.client_hello import HANDSHAKE
from egressguard.core.wire.hello_retry import HelloRetryCheck
from egressguard.core.wire.opening import Opening
from egressguard.core.wire.refusals import TLS_ALERT, http1_response


class Owner(Protocol):
    """The connection that a tunnel belongs to."""

    def serve_requests(
        self, client: Socket, origin: Socket, transfer: Transfer, opening: Opening, /
    ) -> None: ...

    def refuse(self, error: Exception) -> RecordedRefusal: ...

    def end_transfer(self) -> None: ...

    def release(self) -> None: ...


class _Side:
    """One socket, and the bytes on their way into it."""

    __slots__ = ("bulky", "reading", "sock", "uncharged", "unsent", "watched", "write_failed", "writing")

    def __init__(self, sock: Socket, reading: bool) -> None:
        self.sock = sock
        self.unsent = b""
        # Only for the origin: bytes that wait for a lease from the store.
        self.uncharged = b""
        self.reading = reading
        self.writing = True
        self.write_failed = False
        # The last read filled the buffer. Only then is splice cheaper than a plain copy.
        self.bulky = False
        self.watched = -1


class Tunnel:
    __slots__ = (
        "_account",
        "_client",
        "_closed",
        "_context",
        "_opening",
        "_origin",
        "_owner",
        "_retry",
        "_transfer",
        "deadline",
    )

    def __init__(
        self, context: Context, owner: Owner, transfer: Transfer, client: Socket, origin: Socket
    ) -> None:
        self._context = context
        self._owner = owner
        self._transfer = transfer
        self._account = transfer.grant.account
        self._client = _Side(client, True)
        # Unless raw bytes are allowed, the origin is not read until the client's protocol is known.
        self._origin = _Side(origin, transfer.grant.allows_raw_bytes)
        self._opening: Opening | None = None
        self._retry: HelloRetryCheck | None = None
        self._closed = False
        limits = context.limits
        self.deadline = time.monotonic() + (
            limits.idle_timeout if self._origin.reading else limits.head_timeout
        )
        transfer.on_revoke = self._fail
        context.poller.timed.add(self)

    @property
    def _buffers(self) -> Share:
        return self._context.buffers.share(self._account)

    def start(self, greeting: bytes, early: bytes) -> None:
        """`greeting` tells the client that the tunnel is open. `early` is what it sent without waiting."""
        try:
            self._opening = Opening(self._transfer.grant.request.host, self._context.limits.head_size)
            self._send(self._client, greeting)
            if early:
                self._check_opening(self._opening, early)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _client_ready(self, events: int) -> None:
        self._ready(self._client, self._origin, events)

    def _origin_ready(self, events: int) -> None:
        self._ready(self._origin, self._client, events)

    def _ready(self, source: _Side, sink: _Side, events: int) -> None:
        try:
            if source.unsent and events != READ:
                self._send(source, b"")
            if source.reading and not (sink.unsent or sink.uncharged) and events != WRITE:
                try:
                    self._read(source, sink)
                except BlockingIOError:
                    pass
                except OSError:
                    self._finish(sink, cut=True)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _read(self, source: _Side, sink: _Side) -> None:
        transfer, retry, upward = self._transfer, self._retry, source is self._client
        if sink.write_failed:
            # The bytes are dropped. If we left them unread, the source could block in its own sending and
            # never read what is still on its way to it.
            source.reading = bool(source.sock.recv(SMALL_READ))
            return
        if upward and self._opening:
            self._check_opening(self._opening, source.sock.recv(SMALL_READ))
            return
        must_see_bytes = retry or (upward and transfer.grant.limits_upload)
        if source.bulky and not must_see_bytes and self._buffers.has_room(LARGE_STEP):
            size, unsent = self._context.splicer.move(source.sock, sink.sock)
            transfer.bytes_up += size if upward else 0
            if unsent:
                self._send(sink, unsent)
        else:
            size = len(data := source.sock.recv(SMALL_READ))
            if upward and data:
                self._send_up(retry.from_client(data) if retry else data)
            elif data:
                if retry:
                    retry.from_origin(data)
                self._send(sink, data)
            if retry and retry.over:
                self._retry = None
        transfer.bytes_down += 0 if upward else size
        source.bulky = size >= SMALL_READ
        if not size:
            self._half_close(source, sink)
        elif retry and retry.holding:
            self.deadline = min(self.deadline, time.monotonic() + self._context.limits.head_timeout)
        elif not (self._opening and self._opening.data):
            self.deadline = time.monotonic() + self._context.limits.idle_timeout

    def _check_opening(self, opening: Opening, data: bytes) -> None:
        transfer, grant, limits = self._transfer, self._transfer.grant, self._context.limits
        content = opening.feed(data, grant.rule)
        if content is Content.UNKNOWN:
            if data:
                self.deadline = min(self.deadline, time.monotonic() + limits.head_timeout)
                return
            if not grant.allows_raw_bytes:
                self._finish(self._client)
                return
            content = Content.RAW
        elif content is Content.RAW:
            if not grant.allows_raw_bytes:
                raise RawBytes
            if not grant.rule:
                # Report mode let this destination through. Its entry would need `protocol: tcp`.
                verdict = grant.verdict.overruled(Decision.WOULD_DENY, Reason.PROTOCOL_NOT_ALLOWED)
                self._context.gate.record(grant.attempt, grant.client, verdict, RawBytes())
        transfer.content = content
        if content is Content.HTTP or content is Content.DECRYPTED:
            self._stop()
            self._owner.serve_requests(self._client.sock, self._origin.sock, transfer, opening)
            return
        self._send_up(opening.data)
        self._opening, self._retry = None, opening.retry
        self._origin.reading = self._client.writing
        holding = opening.retry and opening.retry.holding
        self.deadline = time.monotonic() + (limits.head_timeout if holding else limits.idle_timeout)
        if not data:
            self._half_close(self._client, self._origin)

    def _send_up(self, data: bytes) -> None:
        while data:
            fits = self._transfer.charge(len(data))
            if not isinstance(fits, int):
                self._origin.uncharged = data
                fits.add_done_callback(self._lease_came)
                return
            self._transfer.bytes_up += fits
            self._send(self._origin, data[:fits])
            data = data[fits:]

    def _lease_came(self, _renewal: object) -> None:
        if self._closed:
            return
        try:
            data, self._origin.uncharged = self._origin.uncharged, b""
            self._send_up(data)
            if not self._client.reading:
                self._half_close(self._client, self._origin)
            self._watch()
        except Exception as error:
            self._fail(error)

    def _send(self, side: _Side, data: bytes) -> None:
        before = len(side.unsent)
        data = side.unsent + data
        try:
            side.unsent = data[side.sock.send(data) :] if data else b""
        except BlockingIOError:
            side.unsent = data
        except OSError:
            # The write failed, but bytes that this side sent earlier may still be waiting to be read.
            side.unsent, side.writing, side.write_failed = b"", False, True
        if before or side.unsent:
            self._buffers.add(len(side.unsent) - before)
            if len(side.unsent) < before:
                self.deadline = time.monotonic() + self._context.limits.idle_timeout
                other = self._origin if side is self._client else self._client
                if not side.unsent and not other.reading and not self._opening:
                    self._half_close(other, side)

    def _half_close(self, source: _Side, sink: _Side) -> None:
        source.reading = False
        if source.write_failed and sink.writing:
            self._finish(sink, cut=True)
        elif sink.writing and not (sink.unsent or sink.uncharged):
            sink.writing = False
            if source.writing:
                stop_sending(sink.sock)

    def _watch(self) -> None:
        if self._closed:
            return
        client, origin = self._client, self._origin
        if not client.writing and not origin.writing:
            one_failed = client.write_failed != origin.write_failed
            self._finish((client if origin.write_failed else origin) if one_failed else None, cut=True)
            return
        backed_up = origin.unsent or origin.uncharged
        wanted = (READ if client.reading and not backed_up else 0) | (WRITE if client.unsent else 0)
        if wanted != client.watched:
            client.watched = wanted
            self._context.poller.watch(client.sock.fileno(), wanted, self._client_ready)
        wanted = (READ if origin.reading and not client.unsent else 0) | (WRITE if origin.unsent else 0)
        if wanted != origin.watched:
            origin.watched = wanted
            self._context.poller.watch(origin.sock.fileno(), wanted, self._origin_ready)

    def _stop(self) -> None:
        self._closed = True
        self._context.poller.timed.discard(self)
        self._buffers.add(-len(self._client.unsent) - len(self._origin.unsent))

    def _finish(self, survivor: _Side | None, last_bytes: bytes = b"", *, cut: bool = False) -> None:
        """Close both sides. `survivor` still gets what was on its way to it."""
        poller, idle_timeout = self._context.poller, self._context.limits.idle_timeout
        self._stop()
        self._owner.end_transfer()
        for side in (self._client, self._origin):
            if side is not survivor:
                poller.close_socket(side.sock)
        if survivor:
            unsent = survivor.unsent + last_bytes
            LingeringClose(poller, survivor.sock, unsent, idle_timeout, self._owner.release, cut=cut)
        else:
            self._owner.release()

    def _fail(self, error: Exception) -> None:
        refusal, rule = self._owner.refuse(error), self._transfer.grant.rule
        if self._closed or not self._opening or self._transfer.bytes_down:
            self.abort()
        elif self._opening.data.startswith(bytes([HANDSHAKE])):
            self._finish(self._client, TLS_ALERT)
        else:
            # In an unknown protocol, the client would take the text of our refusal for the origin's data.
            self._finish(self._client, b"" if rule and rule.raw_tcp else http1_response(refusal))

    def expire(self) -> None:
        awaited = self._opening and (self._opening.data or not self._transfer.grant.allows_raw_bytes)
        if awaited or (self._retry and self._retry.holding):
            self._fail(too_slow())
        elif self._client.unsent or self._origin.unsent:
            self.abort()
        else:
            self._finish(None)

    def abort(self) -> None:
        """Reset both sides, so that neither takes a cut stream for a whole one."""
        if not self._closed:
            for side in (self._client, self._origin):
                reset(self._context.poller, side.sock)
            self._finish(None)
