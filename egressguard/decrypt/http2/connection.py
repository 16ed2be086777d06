"""An HTTP/2 connection to the client or to the origin. It hands each frame to its stream.

Its own window is never the limit, so only the windows of the streams hold a peer back.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Final

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from egressguard.core.net.pacing import pacer_of
from egressguard.core.net.quota import Share
from egressguard.core.net.tasks import Signal
from egressguard.core.wire.attempt import invalid
from egressguard.decrypt.http2.bounded_h2 import BoundedH2Connection
from egressguard.decrypt.http2.frames import Flood, FrameReader
from egressguard.decrypt.http2.stream import MOST_STREAMS, Http2Stream, StreamReset
from egressguard.decrypt.tls import TlsStream

_CONNECTION_WINDOW: Final = 2**30
# Past this, a peer that makes us write without reading the answers is no longer read either.
_MOST_UNSENT: Final = 256 * 1024


class Http2Connection:
    def __init__(self, stream: TlsStream, head_size: int, windows: Share, *, to_origin: bool) -> None:
        self.stream = stream
        self.windows = windows
        self.to_origin = to_origin
        self.head_size = head_size
        self.streams: dict[int, Http2Stream] = {}
        # Why it can take no new streams.
        self.closed: Exception | None = None
        self._went_away = False
        self._flush_due: asyncio.Handle | None = None
        self.h2 = BoundedH2Connection(client_side=to_origin)
        settings = {
            SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: head_size,
        }
        self.h2.local_settings = Settings(to_origin, settings | {SettingCodes.ENABLE_PUSH: 0})
        # A head that is too large must still be decoded, or the headers of later streams could not be.
        # So only one of twice that size ends the connection.
        self.h2.decoder.max_header_list_size = 2 * head_size
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()
        self._room_for_streams = Signal()
        self.frames = FrameReader(2 * head_size, time.monotonic, from_client=not to_origin)

    async def run(self, on_request: Callable[[Http2Stream], None], on_goaway: Callable[[], None]) -> None:
        """Reads until the peer closes. Raises Disconnected, or Refusal if the peer breaks the protocol."""
        pacer = pacer_of(self.stream.raw.account)
        while data := await self.stream.read():
            try:
                for frame in self.frames.feed(data):
                    await pacer.wait()
                    began = time.perf_counter()
                    self._receive(frame, on_request, on_goaway)
                    pacer.spent += time.perf_counter() - began
            except Flood:
                self.go_away(ErrorCodes.ENHANCE_YOUR_CALM)
                raise invalid("it sent a flood of HTTP/2 control frames") from None
            del data
            if self.h2.inbound_flow_control_window < _CONNECTION_WINDOW // 2:
                self.h2.increment_flow_control_window(_CONNECTION_WINDOW // 2)
            self.flush()
            if len(self.stream.raw.unsent) > _MOST_UNSENT:
                await self.stream.drain()

    def _receive(
        self, frame: bytes, on_request: Callable[[Http2Stream], None], on_goaway: Callable[[], None]
    ) -> None:
        newest = self.h2.highest_inbound_stream_id
        try:
            received = self.h2.receive_data(frame)
        except ProtocolError as error:
            self.flush()
            raise invalid(f"it breaks the HTTP/2 protocol: {type(error).__name__}") from None
        request = None
        if self.h2.highest_inbound_stream_id > newest:
            request = Http2Stream(self)
            request.id = self.h2.highest_inbound_stream_id
            self.streams[request.id] = request
        for event in received:
            if stream := self.streams.get(getattr(event, "stream_id", 0)):
                stream.handle(event)
            elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                self._room_for_streams.notify()
                for stream in self.streams.values():
                    stream.changed.notify()
            elif isinstance(event, events.ConnectionTerminated) and self.to_origin:
                self.close(StreamReset(ErrorCodes.REFUSED_STREAM), event.last_stream_id or 0)
                on_goaway()
        if request:
            on_request(request)

    async def open(self, stream: Http2Stream) -> None:
        """Give a stream its number, once the origin has room. Its head must be sent with no wait between."""
        while not self.closed and len(self.streams) >= self.h2.remote_settings.max_concurrent_streams:
            await self._room_for_streams.wait()
        if self.closed:
            raise self.closed
        stream.id = self.h2.get_next_available_stream_id()
        self.streams[stream.id] = stream

    def forget(self, stream: Http2Stream) -> None:
        self.streams.pop(stream.id, None)
        self._room_for_streams.notify()

    def flush_soon(self) -> None:
        """The small frames of all streams in one turn of the loop then share a TLS record and a packet."""
        if not self._flush_due:
            self._flush_due = asyncio.get_running_loop().call_soon(self.flush)

    def drop_unflushed(self) -> None:
        self.h2.clear_outbound_data_buffer()

    def flush(self) -> None:
        self._flush_due = None
        if data := self.h2.data_to_send():
            self.stream.write(data)

    def go_away(self, code: int = ErrorCodes.NO_ERROR) -> None:
        """Tell the client to open no more streams. Written by hand, as h2 would stop the open ones too."""
        if not self._went_away:
            self._went_away = True
            self.flush()
            self.stream.write(GoAwayFrame(0, self.h2.highest_inbound_stream_id, code).serialize())

    def close(self, error: Exception, after: int = 0) -> None:
        """Fail the streams with numbers above `after`, and any that are still to come."""
        self.closed = self.closed or error
        self._room_for_streams.notify()
        for stream in list(self.streams.values()):
            if stream.id > after:
                stream.fail(error)
