"""A decrypted tunnel that speaks HTTP/2 on both sides. Each stream is an exchange of its own.

The two connections have separate stream numbers and header tables. No frame is passed on as it came.
"""

import asyncio
import logging
from collections.abc import Callable
from copy import copy

from h2.errors import ErrorCodes

from egressguard.core.grant import Transfer
from egressguard.core.net.stream import Disconnected, Idle
from egressguard.core.net.tasks import Interrupter, drop_tracebacks, start
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import BODILESS_METHODS
from egressguard.core.proxy.channel import Body, Flows
from egressguard.core.proxy.context import Context
from egressguard.core.proxy.exchange import Exchange
from egressguard.core.wire import refusals
from egressguard.core.wire.attempt import Attempt, RecordedRefusal, Refusal, Unused, invalid
from egressguard.core.wire.messages import UNKNOWN_SIZE, RequestHead, ResponseHead
from egressguard.decrypt.decryption import HTTP2
from egressguard.decrypt.http2 import heads as http2
from egressguard.decrypt.http2.connection import Http2Connection
from egressguard.decrypt.http2.stream import Http2Stream, StreamReset
from egressguard.decrypt.resources import Resources
from egressguard.decrypt.tls import TlsStream

logger = logging.getLogger(__name__)


class Http2Session:
    def __init__(
        self,
        context: Context,
        resources: Resources,
        client: TlsStream,
        origin: TlsStream | None,
        blank: Attempt,
        flows: Flows | None,
        tunnel: Transfer,
    ) -> None:
        """`blank` is copied for each stream. Without an `origin`, its deferred refusal says why."""
        self._context = context
        self._blank = blank
        self._flows = flows
        self._tunnel = tunnel
        self._share = resources.streams.share(tunnel.grant.account)
        windows, head_size = resources.windows.share(tunnel.grant.account), context.limits.head_size
        self._client = Http2Connection(client, head_size, windows, to_origin=False)
        self._origin = Http2Connection(origin, head_size, windows, to_origin=True) if origin else None
        self._tasks: set[asyncio.Task[None]] = set()
        self._interrupter = Interrupter()
        self._draining = False

    async def run(self) -> None:
        """Raises Disconnected, or Refusal for a fault of the whole connection."""
        reader = start(self._read_origin(self._origin)) if self._origin else None
        self._context.sessions.add(self)
        try:
            with self._interrupter:
                try:
                    await self._client.run(self._accept, lambda: None)
                except Disconnected as error:
                    if self._client.stream.heard or isinstance(error, Idle):
                        raise
            if not self._client.stream.heard:
                raise Unused
        finally:
            self._context.sessions.discard(self)
            # Nothing more may be sent on either side, though the tasks end only in the next turn of the loop.
            self._client.flush()
            for connection in filter(None, (self._client, self._origin)):
                connection.drop_unflushed()
                connection.close(Disconnected())
            for task in filter(None, (reader, *self._tasks)):
                task.cancel()

    async def _read_origin(self, origin: Http2Connection) -> None:
        await _read_until_closed(origin, self._pass_on_goaway)
        self._draining = True
        asyncio.get_running_loop().call_soon(self._end_if_drained)

    def wind_down(self, urgent: bool) -> None:
        """Some clients give up their open streams at a GOAWAY, so it waits for a moment with none."""
        if urgent or (self._client.stream.heard and not self._tasks):
            self._pass_on_goaway()

    def _pass_on_goaway(self) -> None:
        """The origin takes no more streams, so the client is sent to a new connection for them."""
        if not self._draining:
            self._draining = True
            self._client.go_away()
            asyncio.get_running_loop().call_soon(self._end_if_drained)

    def _end_if_drained(self) -> None:
        if self._draining and not self._tasks:
            self._client.go_away()
            self._interrupter.interrupt(Disconnected())

    def _accept(self, stream: Http2Stream) -> None:
        if self._draining:
            stream.close(ErrorCodes.REFUSED_STREAM)
            return
        self._tasks.add(task := start(self._serve(stream)))
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._interrupter.interrupt(error)
        self._end_if_drained()

    async def _serve(self, stream: Http2Stream) -> None:
        attempt = self._blank.nested(decrypted=True)
        attempt.http_version, attempt.stream = "2", stream.id
        if self._blank.deferred_refusal:
            # An exception that is raised again and again would keep every request in its traceback.
            attempt.deferred_refusal = copy(self._blank.deferred_refusal)
        client, head, code = _ClientStream(stream), None, int(ErrorCodes.INTERNAL_ERROR)
        counted = self._share.take(1)
        interrupter = Interrupter()
        refusal: RecordedRefusal | None = None
        try:
            if stream.error:
                raise stream.error
            with interrupter:
                stream.on_error = interrupter.interrupt
                try:
                    head = http2.read_request_head(*stream.heads.pop())
                    if not counted:
                        raise Refusal(Reason.TOO_MANY_CONNECTIONS, "this client has too many HTTP/2 streams")
                    if head.method == "CONNECT":
                        raise Refusal(Reason.PROTOCOL_NOT_ALLOWED, "CONNECT is not allowed inside a tunnel")
                    await self._settle_empty_body(stream, head)
                    await Exchange(
                        self._context, attempt, client, self._connect, self._tunnel, self._flows
                    ).run(head)
                except Disconnected:
                    raise
                except Exception as error:
                    refusal = self._record(attempt, error)
                    drop_tracebacks(error)
                if refusal:
                    await client.refuse(refusal, head)
        except Disconnected as end:
            code = end.code if isinstance(end, StreamReset) else ErrorCodes.CANCEL
            drop_tracebacks(end)
        except Refusal as fault:
            # The client broke the protocol, and its stream has been reset.
            if not refusal:
                self._record(attempt, fault)
            drop_tracebacks(fault)
        except asyncio.CancelledError as cancelled:
            drop_tracebacks(cancelled)
            raise
        finally:
            self._share.add(-counted)
            stream.close(code)

    async def _settle_empty_body(self, stream: Http2Stream, head: RequestHead) -> None:
        """Some clients end every request with an empty DATA frame. That is not judged as a body."""
        if not head.open_ended or b"expect" in head.fields:
            return
        lengths = head.fields.get(b"content-length")
        if lengths == [b"0"] or (lengths is None and head.method in BODILESS_METHODS):
            head.open_ended = not await stream.turns_out_empty(self._context.limits.head_timeout)
            if lengths and stream.ready:
                raise invalid("its body is longer than its Content-Length")

    def _record(self, attempt: Attempt, error: Exception) -> RecordedRefusal:
        refusal = self._context.gate.refuse(attempt, error, self._tunnel.grant.verdict)
        if self._flows and refusal is not error:
            self._flows(attempt, None).end(refusal)
        return refusal

    async def _connect(self, transfer: Transfer) -> "_OriginStream":
        if not self._origin:
            raise RuntimeError("the tunnel has no origin connection")
        if transfer.grant.request.approved:
            return await self._connect_again(self._origin, transfer)
        return _OriginStream(Http2Stream(self._origin))

    async def _connect_again(self, old: Http2Connection, transfer: Transfer) -> "_OriginStream":
        """An origin may close an idle connection sooner than a person answers, so this one gets its own."""
        stream = await self._context.dial_again(transfer, old.stream.raw)
        secured = await self._context.decrypter.to_origin(stream, transfer, [HTTP2])
        if not isinstance(secured, TlsStream) or secured.protocol != HTTP2:
            stream.close()
            raise Refusal(Reason.CONNECT_FAILURE, "the origin no longer speaks HTTP/2")
        origin = Http2Connection(secured, old.head_size, old.windows, to_origin=True)
        reader = start(_read_until_closed(origin, lambda: None))
        reader.add_done_callback(lambda _: stream.close())
        return _OriginStream(Http2Stream(origin), reader)


async def _read_until_closed(origin: Http2Connection, on_goaway: Callable[[], None]) -> None:
    failure = Refusal(Reason.CONNECT_FAILURE, "the origin closed before its response was complete")
    try:
        await origin.run(lambda stream: stream.close(ErrorCodes.REFUSED_STREAM), on_goaway)
    except Idle:
        failure = Refusal(Reason.CONNECT_FAILURE, "nothing moved within idle_timeout", 504)
    except Refusal as refusal:
        failure = refusals.unreadable_response(refusal.detail)
    except Disconnected:
        pass
    except Exception:
        logger.exception("internal error: a connection was cut")
    origin.close(failure)


class _ClientStream:
    def __init__(self, stream: Http2Stream) -> None:
        self._stream = stream
        self._responding = False

    def body(self, size: int) -> Body:
        self._stream.size = size
        return self._stream

    async def send(self, head: ResponseHead, body: Body) -> None:
        self._responding |= head.status >= 200
        await self._stream.send(head, body)

    def when_closed(self, callback: Callable[[bool], None]) -> None:
        """A reset ends the stream's task, so there is nothing to watch for."""

    async def refuse(self, refusal: RecordedRefusal, request: RequestHead | None) -> None:
        """Once a response has begun, only gRPC has a way to say why. Others get a reset."""
        if request and request.is_grpc and not self._stream.finished:
            head = [] if self._responding else [(b":status", b"200"), (b"content-type", b"application/grpc")]
            self._stream.send_fields(head + http2.lower_case(refusals.grpc_trailers(refusal)), end=True)
        elif not self._responding:
            response, text = refusals.response(refusal)
            await self._stream.send(response, Body(text))


class _OriginStream:
    verified = True

    def __init__(self, stream: Http2Stream, reader: asyncio.Task[None] | None = None) -> None:
        """A stream with a connection of its own also ends that connection's `reader`."""
        self._stream = stream
        self._reader = reader

    async def send(self, head: RequestHead | None, body: Body) -> None:
        if head is None:
            raise RuntimeError("HTTP/2 has no upgrades")
        try:
            await self._stream.send(head, body)
        except (Disconnected, Refusal) as error:
            # The origin's own failure is for `receive` to report, after any answer that came before it.
            connection = self._stream.connection
            if error is connection.closed:
                self._stream.fail(error)
            elif error is not self._stream.error and not connection.stream.raw.write_failed:
                raise

    async def receive(self, method: str) -> tuple[ResponseHead, Body]:
        stream = self._stream
        while not stream.heads:
            if stream.peer_ended:
                raise refusals.unreadable_response("it ended without a final status")
            await stream.wait()
        fields, ended = stream.heads.pop(0)
        try:
            head = http2.read_response_head(fields)
            size = head.declared_size()
        except Refusal as refusal:
            raise refusals.unreadable_response(refusal.detail) from None
        if ended and size and not head.has_no_body(method):
            raise refusals.unreadable_response("its body is shorter than its Content-Length")
        if ended or head.has_no_body(method):
            return head, Body()
        # Trailers may follow even an empty body.
        stream.size = size or UNKNOWN_SIZE
        return head, stream

    def when_closed(self, callback: Callable[[], object]) -> None:
        """In HTTP/2 a whole response ends the exchange."""
        callback()

    def half_close(self) -> None:
        """Only an HTTP/1 client can half-close."""

    def release(self) -> None:
        self._stream.close(ErrorCodes.CANCEL)
        if self._reader:
            self._reader.cancel()
