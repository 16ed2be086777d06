"""A small event loop. asyncio takes longer to import than the jail takes to start."""

from __future__ import annotations

import resource
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_TICK = 0.05


def _ignore(_end: End, _events: int) -> None:
    pass


class End:
    """A socket, and the bytes that it has not yet taken."""

    __slots__ = ("ended", "events", "owed", "ready", "sock", "unwritable")

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.owed = b""
        self.events = 0
        self.ready: Callable[[End, int], None] = _ignore
        self.ended = self.unwritable = False


class Loop:
    def __init__(self) -> None:
        # Each of these is called once, at the next tick.
        self.later: list[Callable[[], None]] = []
        self._selector = selectors.DefaultSelector()

    def watch(self, end: End, events: int, ready: Callable[[End, int], None]) -> None:
        if events and events != end.events:
            (self._selector.modify if end.events else self._selector.register)(end.sock, events, end)
        elif end.events and not events:
            self._selector.unregister(end.sock)
        end.events, end.ready = events, ready

    def close(self, end: End) -> None:
        if end.events:
            self._selector.unregister(end.sock)
        end.events = 0
        # The callback refers to the end's owner. Break that cycle, so that both are freed at once.
        end.ready = _ignore
        end.sock.close()

    def serve(self, listener: socket.socket, handle: Callable[[socket.socket], object]) -> None:
        def listen() -> None:
            self.watch(end, READ, accept)

        def accept(_end: End, _events: int) -> None:
            try:
                # Accept only while there is a descriptor for the other side too.
                with listener.dup():
                    client, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self.watch(end, 0, accept)
                self.later.append(listen)
                return
            with suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handle(client)

        end = End(listener)
        listen()

    def run(self) -> None:
        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        due = 0.0
        while True:
            for key, events in self._selector.select(_TICK if self.later else None):
                end = key.data
                # An earlier event of this round may have closed or paused it.
                if events & end.events:
                    end.ready(end, events & end.events)
            if self.later and time.monotonic() >= due:
                jobs, self.later, due = self.later, [], time.monotonic() + _TICK
                for job in jobs:
                    job()


def listen_on(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096)
