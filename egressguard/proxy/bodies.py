"""Bodies as they stream past. Chunks are decoded and encoded again, so that only one reading exists."""

import re

from egressguard.proxy.head import CHUNKED, UNTIL_CLOSE, assemble, folded, invalid, read_fields, too_large

_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*+(?:;[^\x00-\x08\x0a-\x1f\x7f]*+)?\r\n")
_TRAILERS_END = re.compile(rb"^\r?\n|\n\r?\n")


class Body:
    """A body of known size, or one that ends with the connection."""

    def __init__(self, size: int) -> None:
        self._left = size
        self.chunked = size == CHUNKED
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
        self._unread = b""
        # None between chunks. At 0, the line end that closes the chunk is still to come.
        self._in_chunk: int | None = None
        self._in_trailers = False

    def feed(self, data: bytes) -> bytes:
        pieces: list[bytes] = []
        searched = len(self._unread) if self._in_trailers else 0
        in_line = self._unread and self._in_chunk is None and b"\n" not in data
        data = self._unread + data
        # A dripped line is not matched again from its start for each byte.
        if in_line and len(data) < self._line_limit:
            self._unread = data
            return b""
        self._unread = data[self._read_chunks(data, pieces) :]
        payload = b"".join(pieces)
        output = b"%x\r\n%b\r\n" % (len(payload), payload) if payload else b""
        if self._in_trailers:
            output += self._read_trailers(searched)
        self.mid_line = bool(self._unread)
        return output

    def _read_chunks(self, data: bytes, pieces: list[bytes]) -> int:
        """Returns how far it got."""
        at = 0
        while at < len(data) and not self._in_trailers:
            if self._in_chunk:
                pieces.append(piece := data[at : at + self._in_chunk])
                self._in_chunk -= len(piece)
                at += len(piece)
            elif self._in_chunk == 0:
                if not data.startswith(b"\r\n", at):
                    if data[at:] == b"\r":
                        break
                    raise invalid("a chunk is malformed")
                self._in_chunk = None
                at += 2
            elif line := _CHUNK_LINE.match(data, at, at + self._line_limit):
                self._in_chunk = int(line[1], 16)
                self._in_trailers = self._in_chunk == 0
                at = line.end()
            elif data.find(b"\n", at, at + self._line_limit) >= 0:
                raise invalid("a chunk is malformed")
            elif len(data) - at >= self._line_limit:
                raise too_large()
            else:
                break
        return at

    def _read_trailers(self, searched: int) -> bytes:
        end = _TRAILERS_END.search(self._unread, max(0, searched - 2), self._line_limit)
        if not end:
            if len(self._unread) >= self._line_limit:
                raise too_large()
            return b""
        trailers, _ = read_fields(self._unread[: end.end()], 0)
        self.done, self.rest, self._unread = True, self._unread[end.end() :], b""
        return assemble(b"0", [pair for pair in trailers if folded(pair[0]) not in self._dropped])


def body_reader(size: int, line_limit: int, dropped_trailers: frozenset[bytes] = frozenset()) -> Body:
    return _ChunkedBody(line_limit, dropped_trailers) if size == CHUNKED else Body(size)
