"""A socket that coroutines read and write.

Nothing is read ahead, and a writer waits until the kernel has taken its bytes. So a slow reader at one end
slows the sender at the other, and the guard holds one read's worth in between.
"""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final, Protocol

from egressguard.core.net.closing import reset, stop_sending
from egressguard.core.net.poller import READ, WRITE, Poller, Socket
from egressguard.core.net.quota import Share

SMALL_READ: Final = 16 * 1024
LARGE_READ: Final = 128 * 1024


class Disconnected(Exception):
    """The connection is broken or given up. Nobody is to be told, and there is nothing to record."""


class Idle(Disconnected):
    """No byte has moved either way for `idle_timeout`."""


class ByteCounts(Protocol):
    bytes_up: int
    bytes_down: int


class ByteStream(ABC):
    """What HTTP/1 is read from and written to: a `Stream`, or TLS over one."""

    @property
    @abstractmethod
    def raw(self) -> "Stream":
        """The stream that has the socket."""

    @property
    @abstractmethod
    def has_unread(self) -> bool: ...

    @abstractmethod
    def unread(self, data: bytes) -> None: ...

    @abstractmethod
    async def read(self, deadline: float = math.inf, most: int = LARGE_READ) -> bytes: ...

    @abstractmethod
    def read_now(self, most: int = LARGE_READ) -> bytes | None: ...

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def drain(self) -> None: ...

    @abstractmethod
    def write_eof(self) -> None: ...

    @abstractmethod
    def notify_close(self) -> None:
        """Tell the peer that all has been sent, if the protocol has a message for that."""


class Stream(ByteStream):
    def __init__(self, poller: Poller, sock: Socket, idle_timeout: float) -> None:
        self.sock = sock
        self.unsent = b""
        # The other end of the same conversation. Neither is idle while one of them moves bytes.
        self.partner: Stream | None = None
        # Where unsent bytes are counted. Once that share is used up, reads are small.
        self.buffers: Share | None = None
        # The account of the client, once that is identified.
        self.account: str | None = None
        # Where the bytes that move are counted. Only an origin's stream has this.
        self.counts: ByteCounts | None = None
        # Called when something arrives while nobody is reading.
        self.on_input: Callable[[], None] | None = None
        self.at_eof = False
        self.write_failed = False
        # The TLS on this stream ended without close_notify, so its data may be incomplete.
        self.truncated = False
        self._poller = poller
        self._idle_timeout = idle_timeout
        self._moved = time.monotonic()
        self._unread = b""
        self._reader: asyncio.Future[None] | None = None
        self._read_deadline = math.inf
        self._writers: list[asyncio.Future[None]] = []
        self._watching = False
        self._shut_when_sent = False
        self._closed = False
        self.deadline = self._moved + idle_timeout
        poller.timed.add(self)

    @property
    def raw(self) -> "Stream":
        return self

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def unread(self, data: bytes) -> None:
        """Put back what was read too early."""
        self._unread = data + self._unread

    async def read(self, deadline: float = math.inf, most: int = LARGE_READ) -> bytes:
        """The next bytes, which are empty at the end. Raises Disconnected, or TimeoutError at `deadline`."""
        data = self.read_now(most) if self._unread or self._closed else None
        # Waiting before each read, even when data is ready, gives other connections their turn.
        while data is None:
            self._reader = reader = self._poller.loop.create_future()
            self._read_deadline, self.deadline = deadline, min(deadline, self.deadline)
            self.watch()
            await reader
            data = self.read_now(most)
        return data

    def read_now(self, most: int = LARGE_READ) -> bytes | None:
        """As `read`, or None if that would have to wait."""
        if data := self._unread:
            self._unread = b""
            return data
        try:
            data = self.sock.recv(most if self.buffers and self.buffers.has_room(most) else SMALL_READ)
        except BlockingIOError:
            return None
        except OSError:
            raise Disconnected from None
        self._moved, self.at_eof = time.monotonic(), not data
        if self.counts:
            self.counts.bytes_down += len(data)
        return data

    def write(self, data: bytes) -> None:
        """Call `drain` before writing more: a failure shows there."""
        if self.counts:
            self.counts.bytes_up += len(data)
        self._send(self.unsent + data)

    async def drain(self) -> None:
        """Wait until the kernel has taken all that was written. Raises Disconnected."""
        while self.unsent:
            self._writers.append(writer := self._poller.loop.create_future())
            await writer
        if self.write_failed or self._closed:
            raise Disconnected

    def write_eof(self) -> None:
        self._shut_when_sent = True
        self._send(self.unsent)

    def notify_close(self) -> None:
        """Only TLS has such a message."""

    def _send(self, data: bytes) -> None:
        before = len(self.unsent)
        try:
            self.unsent = data[self.sock.send(data) :] if data else b""
            self._moved = time.monotonic()
        except BlockingIOError:
            self.unsent = data
        except OSError:
            self.unsent, self.write_failed = b"", True
        if self._shut_when_sent and not self.unsent:
            stop_sending(self.sock)
        if before or self.unsent:
            if self.buffers:
                self.buffers.add(len(self.unsent) - before)
            if not self.unsent:
                self._wake_writers(None)
            self._update_watch()

    def watch(self) -> None:
        """Have the poller report input: to a waiting `read`, or else to `on_input`."""
        if not self._watching:
            self._watching = True
            self._update_watch()

    def _update_watch(self) -> None:
        if not self._closed:
            events = (READ if self._watching else 0) | (WRITE if self.unsent else 0)
            self._poller.watch(self.sock.fileno(), events, self._ready)

    def _ready(self, events: int) -> None:
        if self.unsent and events != READ:
            self._send(self.unsent)
        if events == WRITE:
            return
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
        elif self.on_input:
            self.on_input()
        else:
            # The watch is dropped only now, because changing it after each read costs two system calls.
            self._watching = False
            self._update_watch()

    def _wake_writers(self, error: type[Exception] | None) -> None:
        while self._writers:
            _wake(self._writers.pop(0), error)

    def expire(self) -> None:
        """End the waits whose time is up, and set `deadline` to when the next one could be."""
        now, reading = time.monotonic(), self._reader and not self._reader.done()
        self.deadline = max(self._moved, (self.partner or self)._moved) + self._idle_timeout
        if reading and self._read_deadline < math.inf:
            self.deadline = min(self.deadline, self._read_deadline)
            if now >= self._read_deadline:
                _wake(self._reader, TimeoutError)
        elif now >= self.deadline:
            _wake(self._reader, Idle)
            self._wake_writers(Idle)

    def detach(self) -> tuple[Socket, bytes]:
        """Give up the socket, with the bytes that are still to be sent. The new owner must watch it."""
        unsent, self.unsent, self._closed = self.unsent, b"", True
        if self.buffers:
            self.buffers.add(-len(unsent))
        self._poller.timed.discard(self)
        _wake(self._reader, Disconnected)
        self._wake_writers(Disconnected)
        # Without these references, the stream is freed at once and not by the garbage collector.
        self.partner = self.on_input = None
        return self.sock, unsent

    def close(self) -> None:
        if not self._closed:
            self._poller.close_socket(self.detach()[0])

    def abort(self) -> None:
        if not self._closed:
            reset(self._poller, self.detach()[0])


def _wake(waiter: asyncio.Future[None] | None, error: type[Exception] | None) -> None:
    if waiter is None or waiter.done():
        return
    if error:
        waiter.set_exception(error)
    else:
        waiter.set_result(None)
