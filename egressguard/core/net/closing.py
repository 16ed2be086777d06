"""Closing a connection so that its last bytes arrive, or resetting it so that they are dropped."""

import fcntl
import socket
import struct
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from egressguard.core.net.poller import READ, WRITE, Poller, Socket

_LINGER_SECONDS: Final = 2.0
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)
_DISCARDED: Final = bytearray(256 * 1024)


def reset(poller: Poller, sock: Socket) -> None:
    """Drops what the kernel still holds, and tells the peer that the stream was cut, not finished."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    poller.close_socket(sock)


def stop_sending(sock: Socket) -> None:
    try:  # noqa: SIM105 (`suppress` is not compiled)
        sock.shutdown(socket.SHUT_WR)
    except OSError:
        pass


def _undelivered(sock: Socket) -> bool:
    """Whether the kernel still holds bytes that a reset would drop."""
    with suppress(OSError):
        return sock.family != socket.AF_UNIX and any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False


class LingeringClose:
    """Delivers the last bytes, discarding input meanwhile, and then closes.

    Closing a socket that has unread input resets it, and the reset can destroy a refusal or the end of a
    download before the peer, still busy sending, has read it.
    """

    __slots__ = ("_closed", "_cut", "_give_up_at", "_poller", "_reading", "_sock", "_unsent", "deadline")

    def __init__(
        self,
        poller: Poller,
        sock: Socket,
        last_bytes: bytes,
        timeout: float,
        closed: Callable[[], None],
        *,
        cut: bool = False,
    ) -> None:
        """With `cut`, a reset follows the last bytes, because the other side ended with a reset."""
        self._poller = poller
        self._sock = sock
        self._closed = closed
        self._cut = cut
        # The last bytes. It is None once the kernel has taken them all.
        self._unsent: bytes | None = last_bytes
        self._reading = True
        self.deadline = self._give_up_at = time.monotonic() + timeout
        poller.timed.add(self)
        self._ready(WRITE)

    def _ready(self, events: int) -> None:
        try:
            if self._reading and events != WRITE:
                self._reading = self._sock.recv_into(_DISCARDED) > 0
            if self._unsent is not None:
                self._write(self._unsent)
        except BlockingIOError:
            pass
        except OSError:
            self.abort()
            return
        if self._unsent is None and (not _undelivered(self._sock) if self._cut else not self._reading):
            self.abort()
            return
        wanted = (READ if self._reading else 0) | (0 if self._unsent is None else WRITE)
        self._poller.watch(self._sock.fileno(), wanted, self._ready)

    def _write(self, data: bytes) -> None:
        self._unsent = (data and data[self._sock.send(data) :]) or None
        if self._unsent is None:
            self.deadline = time.monotonic() + (0 if self._cut else _LINGER_SECONDS)
            if not self._cut:
                self._sock.shutdown(socket.SHUT_WR)

    def expire(self) -> None:
        """While bytes are undelivered, the deadline stays in the past, so the poller calls this again."""
        if time.monotonic() >= self._give_up_at:
            self._cut = True
        elif _undelivered(self._sock):
            return
        self.abort()

    def abort(self) -> None:
        poller = self._poller
        poller.timed.discard(self)
        if self._cut:
            reset(poller, self._sock)
        else:
            poller.close_socket(self._sock)
        self._closed()
