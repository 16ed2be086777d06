"""A body in a flow: held for other addons if it is short and prompt, or else passed on as it arrives."""

import asyncio
import time
from contextlib import suppress

from mitmproxy import ctx, http
from mitmproxy.utils import human

from egressguard.core.net.quota import Share
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.messages import UNKNOWN_SIZE, Head, checked_headers
from egressguard.decrypt.bodies import header_text
from egressguard.mitm import heap
from egressguard.mitm.messages import fields
from egressguard.mitm.withholding import Withheld

_MOST_HELD = 1024 * 1024
_SMALL = 32 * 1024
# A sender that stalls for this long may be waiting for an answer to what it has sent so far.
_PATIENCE_SECONDS = 1.0
_EVENT_STREAMS = (b"text/event-stream", b"application/x-ndjson")


class FlowBody(Body):
    """Passes `body` on, and leaves a copy in `message` unless it is too long or holds a secret."""

    def __init__(self, body: Body, message: http.Message, share: Share, withheld: Withheld | None) -> None:
        super().__init__()
        self.size = body.size
        self._body = body
        self._message = message
        self._share = share
        self._withheld = withheld
        self._limit = human.parse_size(ctx.options.stream_large_bodies or str(_MOST_HELD)) or 0
        # None once the body has proved too long, or to hold a secret.
        self._copy: list[bytes] | None = [] if body.size <= self._limit else None
        self._counted = 0
        # The whole body as it came, if it was held.
        self._held: bytes | None = None

    async def hold(self, head: Head) -> bool:
        """Try to get the whole body into the message before any of it is passed on."""
        streams = head.is_grpc or head.media_type in _EVENT_STREAMS or b"expect" in head.fields
        if self.size and (self._message.stream or streams):
            return False
        pieces = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS) as timeout:
                while self._copy is not None and (data := await self._read_and_copy()):
                    pieces.append(data)
                    # With no size declared, a steady trickle may be a stream that somebody is waiting on.
                    if self.size > 0:
                        timeout.reschedule(asyncio.get_running_loop().time() + _PATIENCE_SECONDS)
                if self._copy is not None:
                    self._held = self._message.raw_content
        self._data = self._held or b"".join(pieces)
        return self._held is not None

    def edited(self) -> Body | None:
        """What to send in this body's place, if an addon changed it. Raises Refusal."""
        content, trailers = self._message.raw_content, checked_headers(fields(self._message.trailers))
        if content is not None and (content != self._held or trailers != self.trailers):
            body = Body(content)
            if trailers:
                body.size, body.trailers = UNKNOWN_SIZE, trailers
            return body
        if callable(self._message.stream) and self.size and self._held is None:
            return _Transformed(self, self._message)
        return None

    @property
    def ready(self) -> bool:
        return bool(self._data) or self._body.ready

    async def read(self) -> bytes:
        return await super().read() or (b"" if self._held is not None else await self._read_and_copy())

    async def _read_and_copy(self) -> bytes:
        data = await self._body.read()
        if not data:
            self.trailers, self._message.timestamp_end = self._body.trailers, time.time()
            # The quota counts a body once, so it is kept once.
            self._copy = None if self._copy is None else [b"".join(self._copy)]
            if await self._may_show():
                self._message.trailers = http.Headers(self.trailers) if self.trailers else None
            else:
                self._copy = None
            self._message.raw_content = None if self._copy is None else self._copy[0]
        elif self._copy is not None:
            if self._counted + len(data) <= self._limit and self._share.take(len(data)):
                self._counted += len(data)
                self._copy.append(data)
            else:
                self._copy = None
        return data

    async def _may_show(self) -> bool:
        if not self._withheld:
            return True
        if self._withheld.holds_secret(header_text(self.trailers)):
            return False
        # The header that names the body's coding may itself be withheld.
        head = Head("1.1", fields(self._withheld.restored(self._message).headers))
        return not self._copy or await self._withheld.may_show(head, self._copy[0])

    def release(self) -> None:
        if self._counted > _SMALL:
            heap.trim_soon()
        self._share.add(-self._counted)
        self._counted, self._copy = 0, None


class _Transformed(Body):
    """With the function that an addon set as `stream`. As in mitmproxy, its last call has no bytes."""

    def __init__(self, body: Body, message: http.Message) -> None:
        super().__init__()
        self.size = min(body.size, UNKNOWN_SIZE)
        self._body: Body | None = body
        self._transform = message.stream

    async def read(self) -> bytes:
        output = b""
        while not output and self._body and callable(self._transform):
            if not (data := await self._body.read()):
                self.trailers, self._body = self._body.trailers, None
            result = self._transform(data)
            output = result if isinstance(result, bytes) else b"".join(result)
        return output
