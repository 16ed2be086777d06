"""Readiness callbacks and deadlines for raw sockets, nested in the asyncio loop.

One epoll of our own costs a fraction of asyncio's transports for each connection, in time and in memory.
"""

import asyncio
import logging
import math
import select
import selectors
import socket
import time
from collections.abc import Callable
from typing import Final, Protocol

logger = logging.getLogger(__name__)

# The values of epoll. Any other bit means an error or a hang-up, which a read or write will then report.
READ: Final = 0x1
WRITE: Final = 0x4
_SWEEP_SECONDS: Final = 0.25
# Sockets handled in one turn of the loop. A short turn keeps timers and reloads on time under load.
_BATCH: Final = 64

# The type beneath `socket.socket`, which is several times cheaper to make and close.
Socket = socket.SocketType


class Timed(Protocol):
    """Owns a socket. `expire` is called while `deadline` has passed, and `abort` at shutdown."""

    # On the monotonic clock.
    deadline: float

    def expire(self) -> None: ...

    def abort(self) -> None: ...


class _Wait:
    def __init__(self, over: asyncio.Future[None], deadline: float) -> None:
        self.over = over
        self.deadline = deadline

    def end(self, _events: int) -> None:
        if not self.over.done():
            self.over.set_result(None)

    def expire(self) -> None:
        if not self.over.done():
            self.over.set_exception(TimeoutError)

    def abort(self) -> None:
        self.over.cancel()


class _Portable:
    """What we use of epoll, where there is only kqueue."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def fileno(self) -> int:
        return self._selector.fileno()

    def register(self, fd: int, events: int) -> None:
        reading = selectors.EVENT_READ if events & READ else 0
        self._selector.register(fd, reading | (selectors.EVENT_WRITE if events & WRITE else 0))

    def modify(self, fd: int, events: int) -> None:
        self.unregister(fd)
        self.register(fd, events)

    def unregister(self, fd: int) -> None:
        self._selector.unregister(fd)

    def poll(self, timeout: float, _most: int) -> list[tuple[int, int]]:
        return [
            (
                key.fd,
                (READ if ready & selectors.EVENT_READ else 0)
                | (WRITE if ready & selectors.EVENT_WRITE else 0),
            )
            for key, ready in self._selector.select(timeout)
        ]

    def close(self) -> None:
        self._selector.close()


class Poller:
    """A handler may be called when nothing is ready, as after a descriptor's number is used again."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.timed: set[Timed] = set()
        self._epoll = select.epoll() if hasattr(select, "epoll") else _Portable()
        self._closing_unregisters = not isinstance(self._epoll, _Portable)
        # The keys of both are descriptors.
        self._handlers: list[Callable[[int], None] | None] = []
        self._events: list[int] = []
        self._pause_at = math.inf
        self.loop.add_reader(self._epoll.fileno(), self._dispatch)
        self._sweeper = self.loop.call_later(_SWEEP_SECONDS, self._sweep)

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        if not events:
            self.unwatch(fd)
            return
        if not (before := self._watched(fd)):
            self._epoll.register(fd, events)
        elif before != events:
            self._epoll.modify(fd, events)
        while len(self._events) <= fd:
            self._events.append(0)
            self._handlers.append(None)
        self._events[fd], self._handlers[fd] = events, handler

    def _watched(self, fd: int) -> int:
        """A socket that is closed has the number -1."""
        return self._events[fd] if 0 <= fd < len(self._events) else 0

    def unwatch(self, fd: int, *, closing: bool = False) -> None:
        if self._watched(fd):
            self._events[fd], self._handlers[fd] = 0, None
            if not (closing and self._closing_unregisters):
                self._epoll.unregister(fd)

    def close_socket(self, sock: Socket) -> None:
        self.unwatch(sock.fileno(), closing=True)
        try:  # noqa: SIM105 (`suppress` costs a microsecond)
            sock.close()
        except OSError:
            pass

    async def ready(self, fd: int, events: int, deadline: float = math.inf) -> None:
        """Wait for one event on a socket that nothing else watches. Raises TimeoutError."""
        wait = _Wait(self.loop.create_future(), deadline)
        self.watch(fd, events, wait.end)
        self.timed.add(wait)
        try:
            await wait.over
        finally:
            self.timed.discard(wait)
            self.unwatch(fd)

    def run_until(self, moment: float) -> None:
        """Serve no socket after that time on the monotonic clock, until a later call moves the time."""
        self._pause_at = moment
        self.loop.add_reader(self._epoll.fileno(), self._dispatch)

    @property
    def paused(self) -> bool:
        return time.monotonic() >= self._pause_at

    def _dispatch(self) -> None:
        if self.paused:
            self.loop.remove_reader(self._epoll.fileno())
            return
        for fd, events in self._epoll.poll(0, _BATCH):
            if handler := self._handlers[fd]:
                try:
                    handler(events)
                except Exception:
                    # If it stayed watched, the handler would fail in a loop. Its deadline will close it.
                    logger.exception("a socket's handler failed")
                    self.unwatch(fd)

    def _sweep(self) -> None:
        self._sweeper = self.loop.call_later(_SWEEP_SECONDS, self._sweep)
        now = time.monotonic()
        for late in [each for each in self.timed if each.deadline <= now]:
            try:
                if late in self.timed:
                    late.expire()
            except Exception:
                logger.exception("a deadline's handler failed")
                self.timed.discard(late)
                late.abort()

    def close(self) -> None:
        """Cut every connection that is still open."""
        while self.timed:
            self.timed.pop().abort()
        self._sweeper.cancel()
        self.loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
