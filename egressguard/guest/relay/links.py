"""Passing each client's bytes to the guard and back, on a connection of its own."""

from __future__ import annotations

import errno
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from egressguard.guest.relay.loop import READ, WRITE, End, Loop
from egressguard.guest.relay.text import escaped, explain, joined

PIECE = 256 * 1024
# A guard that restarts within this many seconds fails no new connection.
PATIENCE = 2.0
# Firecracker's vsock does not pass on a half-close, so the guard never learns that a program has left, and
# the device has only 1,023 slots. Over vsock we therefore limit how many half-closed links are kept, and how
# long each may stay silent.
_MOST_HALF_CLOSED, _HALF_CLOSED_SECONDS = 64, 10.0


class Relay(Loop):
    """`guard` is a Unix socket's path, a vsock port of the host, or an IP address and a port."""

    def __init__(self, guard: str | int | tuple[str, int]) -> None:
        super().__init__()
        self.address: str | tuple[int | str, int]
        if isinstance(guard, int):
            self.family, self.address = socket.AF_VSOCK, (socket.VMADDR_CID_HOST, guard)
            self.name = f"vsock port {guard}"
        elif isinstance(guard, tuple):
            self.family, self.address = socket.AF_INET6 if ":" in guard[0] else socket.AF_INET, guard
            self.name = joined(*guard)
        else:
            self.family, self.address, self.name = socket.AF_UNIX, guard, guard
        # Gives a header line with the sandbox's token, or nothing.
        self.login: Callable[[], str] = lambda: ""
        # Whether a client that speaks to the proxy itself gets that token too, in place of its own.
        self.replaces_logins = False
        self.passes_half_close = not isinstance(guard, int)
        # When each half-closed link last carried bytes, with the longest silent first.
        self.half_closed: dict[Link, float] = {}

    def pass_on(self, client: socket.socket) -> None:
        """Passes on all of a client's bytes unread."""
        Link(self, client).dial()

    def note_half_closed(self, link: Link) -> None:
        if self._expire not in self.later:
            self.later.append(self._expire)
        self.half_closed.pop(link, None)
        self.half_closed[link] = time.monotonic()
        if len(self.half_closed) > _MOST_HALF_CLOSED:
            next(iter(self.half_closed)).reset()

    def _expire(self) -> None:
        for link, heard in list(self.half_closed.items()):
            if time.monotonic() - heard > _HALF_CLOSED_SECONDS:
                link.reset()
        if self.half_closed and self._expire not in self.later:
            self.later.append(self._expire)


def reset_on_close(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Pipe:
    """Copies both ways between two sockets. One is not read while the other has bytes waiting to be sent."""

    def __init__(self, loop: Loop, client: End, server: End) -> None:
        self.loop, self.client, self.server = loop, client, server

    def copy(self) -> None:
        client, server = self.client, self.server
        if server.ended and client.ended:
            self.close()
        elif server.ended and server.unwritable:
            self.loop.close(server)
            self.linger()
        else:
            for end, other in ((client, server), (server, client)):
                reading = 0 if end.ended or other.owed else READ
                self.loop.watch(end, reading | (WRITE if end.owed else 0), self._ready)

    def close(self) -> None:
        self.loop.close(self.server)
        self.loop.close(self.client)

    def reset(self) -> None:
        """Resets the connection, so that half of a download does not look complete."""
        reset_on_close(self.client.sock)
        self.close()

    def linger(self) -> None:
        """Drains the input before closing.

        Closing with unread input sends a reset, and a program that is still uploading would miss the answer.
        """

        def discard(end: End, _events: int) -> None:
            with suppress(OSError):
                if end.sock.recv(PIECE):
                    return
            self.close()

        def expire() -> None:
            if self.client.events and time.monotonic() < deadline:
                self.loop.later.append(expire)
            else:
                self.close()

        deadline = time.monotonic() + PATIENCE
        self.loop.watch(self.client, READ, discard)
        expire()

    def _ready(self, end: End, events: int) -> None:
        other = self.server if end is self.client else self.client
        try:
            if events & WRITE:
                self._write(end)
            if events & READ:
                with suppress(BlockingIOError):
                    other.owed = end.sock.recv(PIECE)
                    end.ended = not other.owed
                    self._write(other)
        except OSError:
            self.reset()
        else:
            self.copy()

    def _write(self, end: End) -> None:
        try:
            if not end.owed:
                end.sock.shutdown(socket.SHUT_WR)
            else:
                end.owed = end.owed[end.sock.send(end.owed) :]
        except BlockingIOError:
            pass
        except OSError:
            if end is self.client:
                raise
            # The server may have stopped reading because it has answered. That must still arrive.
            end.unwritable, end.owed = True, b""


class Link(Pipe):
    """A pipe whose server is the guard."""

    def __init__(self, relay: Relay, client: socket.socket) -> None:
        end = End(client)
        # Until the guard is connected, the program's end stands in for both ends.
        super().__init__(relay, end, end)
        self._relay = relay
        self._deadline = time.monotonic() + PATIENCE

    def dial(self) -> None:
        try:
            self.server = End(socket.socket(self._relay.family))
            if self._relay.family in (socket.AF_INET, socket.AF_INET6):
                self.server.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.server.sock.connect(self._relay.address)
        except OSError as error:
            self._dialled(error)
        else:
            self._dialled(None)

    def _dialled(self, error: OSError | None) -> None:
        if error is None:
            self.connected()
        elif error.errno == errno.EINPROGRESS:
            self.loop.watch(self.server, WRITE, self._writable)
        else:
            self.drop_guard()
            if time.monotonic() < self._deadline:
                self.loop.later.append(self.dial)
            else:
                self.refuse(_unavailable(self._relay.name, error))

    def _writable(self, end: End, _events: int) -> None:
        self.loop.watch(end, 0, self._writable)
        code = end.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        self._dialled(OSError(code, os.strerror(code)) if code else None)

    def receive(self, most: int) -> bytes | None:
        """Reads from the program.

        Returns None if there is nothing yet, or if the connection broke, which ends the link.
        """
        try:
            return self.client.sock.recv(most)
        except BlockingIOError:
            pass
        except OSError:
            self.reset()
        return None

    def drop_guard(self) -> None:
        if self.server is not self.client:
            self.loop.close(self.server)
        self.server = self.client

    def connected(self) -> None:
        self.copy()

    def copy(self) -> None:
        super().copy()
        if self.client.ended and not self.server.ended and not self._relay.passes_half_close:
            self._relay.note_half_closed(self)

    def close(self) -> None:
        self._relay.half_closed.pop(self, None)
        super().close()

    def refuse(self, answer: bytes) -> None:
        with suppress(OSError):
            self.client.sock.send(answer)
            self.client.sock.shutdown(socket.SHUT_WR)
        self.linger()


def _unavailable(guard: str, error: OSError) -> bytes:
    summary = escaped(f"guard_unavailable: cannot reach {guard} ({explain(error)})")
    body = f"{summary}\nThe egress guard is down. This is not a refusal by policy: try again later.\n"
    return (
        f"HTTP/1.1 503 {summary}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"Retry-After: 1\r\nConnection: close\r\n\r\n{body}"
    ).encode()
