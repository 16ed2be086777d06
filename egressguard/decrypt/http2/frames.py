"""Cutting HTTP/2 input into frames, so that each is bounded, counted and handled on its own.

h2 would buffer a frame of any declared size before it refused it, and handles all that it is given at once.
"""

from collections.abc import Callable, Iterator
from typing import Final

from egressguard.core.wire.attempt import invalid, too_large

_PREFACE_SIZE: Final = 24
_HEADER_SIZE: Final = 9
_LARGEST_FRAME: Final = 16 * 1024
_DATA, _HEADERS, _PRIORITY, _RESET, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 2, 3, 8, 9
_END_STREAM: Final = 1
# Control frames (resets, pings, settings, window updates, empty data): so many at once, and each second.
_BURST, _EACH_SECOND = 1000, 200
# A reset counts several times, because it wastes a request at the origin too.
_RESET_COST: Final = 4


class Flood(Exception):
    """Far more control frames than the traffic calls for, as in a rapid reset."""


class FrameReader:
    def __init__(self, largest_block: int, clock: Callable[[], float], *, from_client: bool) -> None:
        self._largest_block = largest_block
        self._clock = clock
        self._from_client = from_client
        self._awaits_preface = from_client
        self._unread = b""
        self._header_block = 0
        self._allowance, self._refilled = float(_BURST), clock()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The frames that are now whole. Raises Refusal or Flood."""
        data, at = self._unread + data, 0
        if self._awaits_preface and len(data) >= _PREFACE_SIZE:
            self._awaits_preface, at = False, _PREFACE_SIZE
            yield data[:at]
        while not self._awaits_preface and len(data) - at >= _HEADER_SIZE:
            size = int.from_bytes(data[at : at + 3])
            if size > _LARGEST_FRAME:
                raise invalid("an HTTP/2 frame is too large")
            if (end := at + _HEADER_SIZE + size) > len(data):
                break
            kind = data[at + 3]
            self._count(kind, data[at + 4], size)
            # These two change nothing here, and h2 would end the whole connection at a faulty one.
            if kind != _PRIORITY and (kind != _WINDOW_UPDATE or any(data[at + _HEADER_SIZE : end])):
                yield data[at:end]
            at = end
        self._unread = data[at:]

    def earn(self, frames: float) -> None:
        """Honest clients answer data with window updates and pings, so traffic earns room for those."""
        self._allowance = min(_BURST, self._allowance + frames)

    def count_stream_error(self) -> None:
        """Raises Flood. Otherwise a client could flood an origin with resets by making us send them."""
        self._spend(_RESET_COST)

    def _count(self, kind: int, flags: int, size: int) -> None:
        if kind in (_HEADERS, _CONTINUATION):
            self._header_block = size + (self._header_block if kind == _CONTINUATION else 0)
            if self._header_block > self._largest_block:
                raise too_large()
        elif kind == _DATA and (size or flags & _END_STREAM):
            self.earn(1)
        else:
            self._spend(_RESET_COST if kind == _RESET else 1)

    def _spend(self, cost: int) -> None:
        if self._from_client:
            now = self._clock()
            self.earn((now - self._refilled) * _EACH_SECOND)
            self._allowance -= cost
            self._refilled = now
            if self._allowance < 0:
                raise Flood
