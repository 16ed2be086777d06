"""HTTP/1 towards the client and towards the origin: one exchange at a time on a stream."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from egressguard.core.net.pacing import Pacer, pacer_of
from egressguard.core.net.stream import ByteStream, Disconnected, Idle, Stream
from egressguard.core.policy.reasons import Reason
from egressguard.core.proxy.channel import Body
from egressguard.core.settings import Limits, Parent
from egressguard.core.wire import chunked, http1
from egressguard.core.wire.attempt import Refusal, invalid, too_slow
from egressguard.core.wire.messages import UNKNOWN_SIZE, UNTIL_CLOSE, RequestHead, ResponseHead
from egressguard.core.wire.refusals import parent_refusal, unreadable_response

# A read that is full of one-byte chunks is slow to decode, and all other connections wait meanwhile.
_CHUNKED_READ = 32 * 1024


async def read_request_head(stream: ByteStream, limits: Limits, deadline: float) -> RequestHead | None:
    """None if the client closes instead. Once a head has begun, it must be whole within head_timeout."""
    buffer = http1.HeadBuffer(limits.head_size)
    try:
        while data := await stream.read(deadline):
            if head := buffer.feed(data):
                stream.unread(buffer.rest)
                return http1.read_request_head(head)
            # A spare line end after a body starts no request. Dripping bytes does not move the deadline.
            if buffer:
                deadline = min(deadline, time.monotonic() + limits.head_timeout)
    except TimeoutError:
        raise too_slow() from None
    except Disconnected as error:
        # A reset is a close like any other here.
        if isinstance(error, Idle):
            raise
    if buffer:
        raise invalid("the client closed before it was complete")
    return None


class _Body(Body):
    """A body as it comes from a stream. What follows it is left there."""

    def __init__(self, stream: ByteStream, size: int, limits: Limits, *, from_origin: bool) -> None:
        super().__init__()
        self.size = self._left = size
        self.done = size == 0
        self._stream = stream
        self._from_origin = from_origin
        self._pacer: Pacer | None = None
        self._line_timeout = math.inf if from_origin else limits.head_timeout
        self._chunks = (
            chunked.ChunkDecoder(limits.head_size, from_origin=from_origin) if size == UNKNOWN_SIZE else None
        )

    @property
    def ready(self) -> bool:
        return self._left > 0 and self._stream.has_unread

    async def read(self) -> bytes:
        if self.done:
            return b""
        try:
            return await (self._read_chunks(self._chunks) if self._chunks else self._read_plain())
        except Refusal as refusal:
            if self._from_origin:
                raise unreadable_response(refusal.detail) from None
            raise
        except Disconnected as error:
            if self._from_origin and not isinstance(error, Idle):
                raise Refusal(
                    Reason.CONNECT_FAILURE, "the origin closed in the middle of its response"
                ) from None
            raise

    async def _read_plain(self) -> bytes:
        data = await self._stream.read()
        if self.size == UNTIL_CLOSE:
            self.done = not data
            return data
        if not data:
            raise Disconnected
        if len(data) > self._left:
            self._stream.unread(data[self._left :])
            data = data[: self._left]
        self._left -= len(data)
        self.done = self._left == 0
        return data

    async def _read_chunks(self, chunks: chunked.ChunkDecoder) -> bytes:
        deadline, payload = math.inf, b""
        pacer = self._pacer = pacer_of(self._stream.raw.account)
        while not (payload or chunks.done):
            await pacer.wait()
            deadline = min(deadline, time.monotonic() + self._line_timeout) if chunks.mid_line else math.inf
            try:
                data = await self._stream.read(deadline, _CHUNKED_READ)
            except TimeoutError:
                raise too_slow() from None
            if not data:
                raise Disconnected
            began = time.perf_counter()
            payload = chunks.feed(data)
            pacer.spent += time.perf_counter() - began
        if chunks.done:
            self._stream.unread(chunks.rest)
            self.done, self.trailers = True, chunks.trailers
        return payload


def _framed(data: bytes, body: Body) -> bytes:
    return chunked.chunk(data) if body.size == UNKNOWN_SIZE else data


async def _send(stream: ByteStream, head: bytes, body: Body) -> None:
    stream.write(head + _framed(await body.read(), body) if body.ready else head)
    await stream.drain()
    while data := await body.read():
        stream.write(_framed(data, body))
        # The stream keeps what is still unsent. Keeping `data` too would double that.
        data = b""
        await stream.drain()
    if body.size == UNKNOWN_SIZE:
        stream.write(chunked.last_chunk(body.trailers))
        await stream.drain()


class _NextInput:
    """Calls back once with the next bytes, left unread. They are empty at the end, and None at a reset."""

    def __init__(self, stream: ByteStream, callback: Callable[[bytes | None], object]) -> None:
        self._stream = stream
        self._callback = callback
        stream.raw.on_input = self
        stream.raw.watch()
        # The socket will not report what has been read from it already.
        if stream.has_unread:
            asyncio.get_running_loop().call_soon(self)

    def __call__(self) -> None:
        stream = self._stream
        if stream.raw.on_input is not self:
            return
        try:
            if (data := stream.read_now()) is None:
                return
            stream.unread(data)
        except (Disconnected, Refusal):
            data = None
        stream.raw.on_input = None
        self._callback(data)


def _tell_of_close(callback: Callable[[bool], None], data: bytes | None) -> None:
    # Bytes that come instead are the next request, which waits its turn.
    if not data:
        callback(data is not None)


def _tell_of_input(callback: Callable[[], object], _data: bytes | None) -> None:
    callback()


class Http1Client:
    def __init__(
        self, stream: ByteStream, request: RequestHead, limits: Limits, tunnel: "Http1Origin | None"
    ) -> None:
        """Inside a tunnel, `tunnel` is the connection to the origin. The client's ends when that does."""
        self._tunnel = tunnel
        self._stream = stream
        self._limits = limits
        self._body: _Body | None = None
        self.keeps_alive = request.keeps_alive
        # Once a response has begun, a refusal can only be a reset.
        self.responding = False

    def body(self, size: int) -> Body:
        self._stream.raw.on_input = None
        self._body = _Body(self._stream, size, self._limits, from_origin=False)
        return self._body

    async def send(self, head: ResponseHead, body: Body) -> None:
        final = head.status >= 200
        if final or head.status == 101:
            self.responding = True
            whole = self._body is not None and self._body.done and body.size != UNTIL_CLOSE
            self.keeps_alive &= whole and (self._tunnel is None or self._tunnel.keeps_alive)
        in_chunks, closing = body.size == UNKNOWN_SIZE, final and not self.keeps_alive
        await _send(self._stream, http1.write_response_head(head, chunked=in_chunks, closing=closing), body)

    def when_closed(self, callback: Callable[[bool], None]) -> None:
        _NextInput(self._stream, partial(_tell_of_close, callback))


class Http1Origin:
    def __init__(
        self, stream: ByteStream, limits: Limits, parent: Parent | None = None, authority: str = ""
    ) -> None:
        """With `parent`, the stream leads to that proxy. It is asked for URLs at the judged `authority`."""
        self._url = b"http://" + authority.encode()
        self.stream = stream
        self.verified = not isinstance(stream, Stream)
        # Whether it can take another request, as far as is known so far.
        self.keeps_alive = True
        self._limits = limits
        self._parent = parent
        self._requests = 0
        self._sent = self._heard = False
        self._body: _Body | None = None

    async def send(self, head: RequestHead | None, body: Body) -> None:
        data = b""
        if head:
            self._requests += 1
            self._sent, self._heard, self._body, self.stream.raw.on_input = False, False, None, None
            self.keeps_alive &= head.keeps_alive
            if self._parent:
                head.target = self._url + head.target
                head.headers += self._parent.headers
            data = http1.write_request_head(head, body.size == UNKNOWN_SIZE)
        try:
            await _send(self.stream, data, body)
            self._sent = True
        except Disconnected:
            if not self.stream.raw.write_failed:
                raise

    async def receive(self, method: str) -> tuple[ResponseHead, Body]:
        try:
            response = await self._read_head()
            size = response.declared_size() if response else None
        except Refusal as refusal:
            raise unreadable_response(refusal.detail) from None
        if not response:
            if self._requests > 1 and not self._heard:
                # The origin closed an idle connection just as we used it. If we just close, clients retry.
                raise Disconnected
            raise Refusal(Reason.CONNECT_FAILURE, "the origin closed without a response")
        if self._parent and response.status == 407:
            raise parent_refusal(407)
        # With both a length and chunks, we cannot be sure where the origin thinks that the response ends.
        if size == UNKNOWN_SIZE and b"content-length" in response.fields:
            self.keeps_alive = False
        if response.status != 101 and response.has_no_body(method):
            size = 0
        elif size is None or response.status == 101:
            size = UNTIL_CLOSE
        self.keeps_alive &= response.keeps_alive and size != UNTIL_CLOSE
        self._body = _Body(self.stream, size, self._limits, from_origin=True)
        return response, self._body

    async def _read_head(self) -> ResponseHead | None:
        buffer = http1.HeadBuffer(self._limits.head_size, request=False)
        try:
            while data := await self.stream.read():
                self._heard = True
                if head := buffer.feed(data):
                    self.stream.unread(buffer.rest)
                    return http1.read_response_head(head)
        except Disconnected as error:
            if isinstance(error, Idle):
                raise
        return None

    def when_closed(self, callback: Callable[[], object]) -> None:
        """Bytes that no request asked for count as a close: they must not answer the next request."""
        _NextInput(self.stream, partial(_tell_of_input, callback))

    def half_close(self) -> None:
        self.keeps_alive = False
        self.stream.write_eof()

    def release(self) -> None:
        if not (self._sent and self._body and self._body.done):
            self.keeps_alive = False
            self.stream.raw.abort()
        elif self.stream.has_unread:
            self.keeps_alive = False
