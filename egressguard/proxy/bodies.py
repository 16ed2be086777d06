"""Bodies as they stream past. Chunks are decoded and encoded again, so that only one reading exists."""

import h11

from egressguard.proxy.head import CHUNKED, UNTIL_CLOSE, assemble, invalid, too_large

# h11 decodes chunks only behind a head.
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nHost: -\r\nTransfer-Encoding: chunked\r\n\r\n"


class Body:
    """A body of known size, or one that ends with the connection."""

    def __init__(self, size: int) -> None:
        self._left = size
        self.ends_at_close = size == UNTIL_CLOSE
        self.done = size == 0
        # Part of a chunk line or trailer is waiting for its end.
        self.mid_line = False
        # What followed the body.
        self.rest = b""

    def feed(self, data: bytes) -> bytes:
        """The bytes to pass on. Raises Objection."""
        if self.ends_at_close:
            return data
        if len(data) > self._left:
            data, self.rest = data[: self._left], data[self._left :]
        self._left -= len(data)
        self.done = self._left == 0
        return data


class _ChunkedBody(Body):
    def __init__(self, line_limit: int, dropped_trailers: frozenset[bytes]) -> None:
        super().__init__(CHUNKED)
        self._line_limit = line_limit
        self._dropped = dropped_trailers
        self._decoder = h11.Connection(h11.SERVER, line_limit)
        self._decoder.receive_data(_CHUNKED_HEAD)
        self._decoder.next_event()

    def feed(self, data: bytes) -> bytes:
        if not data:
            return b""
        self._decoder.receive_data(data)
        pieces = []
        try:
            while isinstance(event := self._decoder.next_event(), h11.Data):
                pieces.append(event.data)
        except h11.ProtocolError as error:
            raise too_large() if error.error_status_hint == 431 else invalid("a chunk is malformed") from None
        payload = b"".join(pieces)
        output = b"%x\r\n%b\r\n" % (len(payload), payload) if payload else b""
        unread = self._decoder.trailing_data[0]
        if isinstance(event, h11.EndOfMessage):
            self.done, self.mid_line, self.rest = True, False, unread
            return output + self._last_chunk(event)
        self.mid_line = bool(unread)
        return output

    def _last_chunk(self, end: h11.EndOfMessage) -> bytes:
        kept = [
            pair
            for pair in end.headers.raw_items()
            if pair[0].lower().replace(b"_", b"-") not in self._dropped
        ]
        last = assemble(b"0", kept)
        if len(last) > self._line_limit:
            raise too_large()
        return last


def body_reader(size: int, line_limit: int, dropped_trailers: frozenset[bytes] = frozenset()) -> Body:
    return _ChunkedBody(line_limit, dropped_trailers) if size == CHUNKED else Body(size)
