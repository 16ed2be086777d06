"""HTTP/1's chunked coding. Chunks are decoded and encoded again, so that only one reading of them exists."""

import re
from typing import Final

from egressguard.core.wire.attempt import invalid, too_large
from egressguard.core.wire.http1 import assemble, read_fields, read_origin_fields
from egressguard.core.wire.messages import VALUE, Headers

_SIZE: Final = rb"([0-9A-Fa-f]{1,16})[ \t]*+(?:;%b)?" % VALUE
# A chunk's first line, and the line end after its data. An origin may end its lines with a bare LF.
_STRICT: Final = re.compile(_SIZE + rb"\r\n"), re.compile(rb"\r\n")
_LENIENT: Final = re.compile(_SIZE + rb"\r?\n"), re.compile(rb"\r?\n")
_TRAILERS_END: Final = re.compile(rb"^\r?\n|\n\r?\n")


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def last_chunk(trailers: Headers) -> bytes:
    return assemble(b"0", trailers)


class ChunkDecoder:
    def __init__(self, line_limit: int, *, from_origin: bool = False) -> None:
        self._line_limit = line_limit
        self._size_line, self._data_end = _LENIENT if from_origin else _STRICT
        self._read_fields = read_origin_fields if from_origin else read_fields
        self._unread = b""
        # None between chunks. At 0, the line end that closes the chunk is still to come.
        self._in_chunk: int | None = None
        self._in_trailers = False
        self.done = False
        self.trailers: Headers = []
        # What followed the body.
        self.rest = b""

    @property
    def mid_line(self) -> bool:
        """Part of a size line or of the trailers is waiting for its end."""
        return bool(self._unread)

    def feed(self, data: bytes) -> bytes:
        """The payload that `data` holds. Raises Refusal."""
        pieces: list[bytes] = []
        searched = len(self._unread) if self._in_trailers else 0
        in_line = self._unread and self._in_chunk is None and b"\n" not in data
        data = self._unread + data
        # Matching a line from its start for each byte of it would take quadratic time.
        if in_line and len(data) < self._line_limit:
            self._unread = data
            return b""
        self._unread = data[self._read_chunks(data, pieces) :]
        if self._in_trailers:
            self._read_trailers(searched)
        return b"".join(pieces)

    def _read_chunks(self, data: bytes, pieces: list[bytes]) -> int:
        """Returns the position up to which it has read."""
        at = 0
        while at < len(data) and not self._in_trailers:
            if self._in_chunk:
                pieces.append(piece := data[at : at + self._in_chunk])
                self._in_chunk -= len(piece)
                at += len(piece)
            elif self._in_chunk == 0:
                if not (end := self._data_end.match(data, at)):
                    if data[at:] == b"\r":
                        break
                    raise invalid("a chunk is malformed")
                self._in_chunk = None
                at = end.end()
            elif line := self._size_line.match(data, at, at + self._line_limit):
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

    def _read_trailers(self, searched: int) -> None:
        if end := _TRAILERS_END.search(self._unread, max(0, searched - 2), self._line_limit):
            self.trailers = self._read_fields(self._unread[: end.end()])
            self.done, self.rest, self._unread = True, self._unread[end.end() :], b""
        elif len(self._unread) >= self._line_limit:
            raise too_large()
