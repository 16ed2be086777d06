"""One HTTP/2 stream: the heads and the body that arrive on it, and the message that we send.

Its data is acknowledged only once it has been written onward. So a stream whose reader stalls stops at its
window, while its siblings go on.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import StreamClosedError

from egressguard.core.net.stream import LARGE_READ, Disconnected
from egressguard.core.net.tasks import Signal
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.attempt import Refusal, invalid, too_large
from egressguard.core.wire.messages import UNKNOWN_SIZE, Headers, RequestHead, ResponseHead, cleaned_headers
from egressguard.core.wire.refusals import unreadable_response
from egressguard.decrypt.http2 import heads as http2

if TYPE_CHECKING:
    from egressguard.decrypt.http2.connection import Http2Connection

MOST_STREAMS: Final = 100
_FIRST_WINDOW: Final = 65535
_LARGEST_WINDOW: Final = 4 * 1024 * 1024
_SMALL_PIECE: Final = 4096
# What HTTP/2 adds for each header, when it counts the size of a head.
_HEADER_OVERHEAD: Final = 32
# What a client may send in answer to one frame of ours: two window updates, a ping and a reset.
_ANSWERS_TO_A_FRAME: Final = 4


class StreamReset(Disconnected):
    def __init__(self, code: int) -> None:
        self.code = code


class Http2Stream(Body):
    """Reading it gives the body that the peer sends."""

    def __init__(self, connection: "Http2Connection") -> None:
        super().__init__()
        self.id = 0
        self.size = UNKNOWN_SIZE
        # Header blocks that have not been taken yet, each with whether it ended the stream.
        self.heads: list[tuple[Headers, bool]] = []
        self.error: Exception | None = None
        self.on_error: Callable[[Exception], object] | None = None
        self.changed = Signal()
        self.connection = connection
        # One buffer would be copied whole as it grew and shrank, which doubles what a full window takes.
        self._received: deque[bytes] = deque()
        self._body_size = 0
        self._raw_trailers: Headers = []
        self.peer_ended = False
        # We have sent all of our message.
        self.finished = False
        self._window = _FIRST_WINDOW
        # Bytes passed on and not yet acknowledged, and bytes passed on since the window last grew.
        self._unacknowledged = self._since_growth = 0

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._keep(event.data)
            self._unacknowledged += event.flow_controlled_length - len(event.data)
        elif isinstance(event, events.StreamEnded):
            # Trailers that were refused must not count as the end of a whole message.
            self.peer_ended = not self.error
        elif isinstance(event, events.StreamReset):
            if event.remote_reset:
                self.fail(StreamReset(event.error_code))
            elif event.error_code == ErrorCodes.REFUSED_STREAM:
                self._fail_for(invalid(f"it is past the limit of {MOST_STREAMS} streams at once"))
            else:
                self._fail_for(invalid("it breaks the HTTP/2 protocol"))
        elif (fields := getattr(event, "headers", None)) is not None:
            self._keep_fields([(name, value) for name, value in fields], event)
        self.changed.notify()

    def _keep_fields(self, fields: Headers, event: events.Event) -> None:
        if (
            sum([len(name) + len(value) + _HEADER_OVERHEAD for name, value in fields])
            > self.connection.head_size
        ):
            self._reset_for(too_large())
        elif len(self.heads) > MOST_STREAMS:
            self._reset_for(invalid("it sent too many interim responses"))
        elif isinstance(event, events.TrailersReceived):
            self._raw_trailers = fields
        else:
            self.heads.append((fields, bool(getattr(event, "stream_ended", None))))

    def _reset_for(self, fault: Refusal) -> None:
        # If the faulty frame has ended the stream on both sides, there is nothing left to reset.
        with suppress(StreamClosedError):
            self.connection.h2.reset_stream(self.id, ErrorCodes.PROTOCOL_ERROR)
        self._fail_for(fault)

    def _fail_for(self, fault: Refusal) -> None:
        """The stream has been reset for the peer's error. Raises Flood if a client makes too many."""
        self.fail(self._blame(fault))
        self.connection.frames.count_stream_error()

    def _blame(self, fault: Refusal) -> Refusal:
        return unreadable_response(fault.detail) if self.connection.to_origin else fault

    def _keep(self, data: bytes) -> None:
        """Small frames are joined, since each piece costs far more than a byte."""
        if self._received and len(self._received[-1]) < _SMALL_PIECE:
            self._received[-1] += data
        elif data:
            self._received.append(data)

    def fail(self, error: Exception) -> None:
        if not self.error:
            self.error = error
            self.changed.notify()
            if self.on_error:
                self.on_error(error)

    async def wait(self) -> None:
        """Wait for the next event on this stream. Raises once the stream has failed."""
        if self.error:
            raise self.error
        await self.changed.wait()

    @property
    def ready(self) -> bool:
        return bool(self._received)

    @property
    def exhausted(self) -> bool:
        """The whole body has been read and has the right length, and no trailers follow."""
        nothing_left = self.peer_ended and not self._received and not self._raw_trailers
        return nothing_left and self.size in (self._body_size, UNKNOWN_SIZE)

    async def turns_out_empty(self, seconds: float) -> bool:
        """Whether the peer ends the stream within that time, with neither data nor trailers."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._received and not self.peer_ended:
                    await self.wait()
        return self.peer_ended and not self._received and not self._raw_trailers

    async def read(self) -> bytes:
        # The caller is back for more, so the last piece has been written onward.
        self._acknowledge()
        while not self._received and not self.peer_ended:
            await self.wait()
            self._acknowledge()
        pieces, size = [], 0
        while self._received and size < LARGE_READ:
            pieces.append(self._received.popleft())
            size += len(pieces[-1])
        data = b"".join(pieces)
        self._unacknowledged += len(data)
        self._body_size += len(data)
        # Behind an HTTP/1 hop, a body of the wrong length would run into the next request.
        if 0 <= self.size < self._body_size:
            raise self._blame(invalid("its body is longer than its Content-Length"))
        if not data:
            if self._body_size < self.size:
                raise self._blame(invalid("its body is shorter than its Content-Length"))
            read_fields = cleaned_headers if self.connection.to_origin else http2.read_request_fields
            self.trailers = read_fields(self._raw_trailers)
        return data

    def _acknowledge(self) -> None:
        if self._unacknowledged < self._window // 4 or self.peer_ended or self.error:
            return
        increment, self._unacknowledged = self._unacknowledged, 0
        # A small window is slow over a long round trip, so it doubles while data keeps moving.
        self._since_growth += increment
        growing = self._since_growth >= self._window and 2 * self._window <= _LARGEST_WINDOW
        if growing and self.connection.windows.take(self._window):
            increment, self._window, self._since_growth = increment + self._window, 2 * self._window, 0
        self.connection.h2.increment_flow_control_window(increment, self.id)
        self.connection.flush()

    async def send(self, head: RequestHead | ResponseHead, body: Body) -> None:
        connection = self.connection
        await connection.stream.drain()
        if not self.id:
            await connection.open(self)
        final = isinstance(head, RequestHead) or head.status >= 200
        self.send_fields(http2.write_head(head), end=final and body.size == 0)
        if body.size == 0:
            return
        while data := await body.read():
            # A body that is passed straight on can end with its last piece, which saves a frame.
            await self._send_data(data, end=isinstance(body, Http2Stream) and body.exhausted)
            if self.finished:
                return
        self.send_fields(http2.lower_case(body.trailers), end=True)

    def send_fields(self, fields: Headers, *, end: bool) -> None:
        if self.error:
            raise self.error
        if fields:
            self.connection.h2.send_headers(self.id, fields, end_stream=end)
        else:
            self.connection.h2.end_stream(self.id)
        self.connection.frames.earn(_ANSWERS_TO_A_FRAME)
        self.finished = end
        self.connection.flush_soon()

    async def _send_data(self, data: bytes, *, end: bool) -> None:
        h2, at = self.connection.h2, 0
        while at < len(data):
            await self.connection.stream.drain()
            if self.error:
                raise self.error
            while at < len(data) and (room := h2.local_flow_control_window(self.id)) > 0:
                size = min(len(data) - at, room, h2.max_outbound_frame_size)
                piece, at = data[at : at + size], at + size
                last = end and at == len(data)
                h2.send_data(self.id, piece, end_stream=last)
                self.connection.frames.earn(_ANSWERS_TO_A_FRAME)
                self.finished = last
            # Large pieces go at once, so that `drain` holds back the next one.
            if len(data) < _SMALL_PIECE:
                self.connection.flush_soon()
            else:
                self.connection.flush()
            if at < len(data):
                await self.wait()

    def close(self, code: int) -> None:
        """Reset it with `code`, unless both sides have ended it."""
        connection = self.connection
        if self.id and not self.error and not (self.finished and self.peer_ended):
            connection.h2.reset_stream(
                self.id, ErrorCodes.NO_ERROR if self.finished and not connection.to_origin else code
            )
            connection.flush()
        self.on_error = None
        self.fail(StreamReset(code))
        connection.windows.add(_FIRST_WINDOW - self._window)
        self._window = _FIRST_WINDOW
        connection.forget(self)
