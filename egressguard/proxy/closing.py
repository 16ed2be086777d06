"""Ending a connection so that its last bytes arrive, or so that none do."""

import socket
import struct
import time
from contextlib import suppress

from egressguard.gate.gate import Gate
from egressguard.gate.passage import Caller
from egressguard.gate.poller import READ, WRITE, Poller, Socket

_LINGER_SECONDS = 2.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_DISCARDED = bytearray(256 * 1024)


def reset(poller: Poller, sock: Socket) -> None:
    """Drops what the kernel still holds, and tells the peer that the stream was cut, not finished."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    poller.close_socket(sock)


class Farewell:
    """Sends the last bytes, then discards input for a moment.

    Closing a socket that has unread input resets it, and the reset can destroy a refusal before the client,
    still busy sending its body, has read it.
    """

    __slots__ = ("_caller", "_cut", "_gate", "_sock", "_unsent", "deadline")

    def __init__(
        self, gate: Gate, sock: Socket, last_bytes: bytes, caller: Caller | None, *, cut: bool = False
    ) -> None:
        """With `cut`, the last bytes are followed by a reset, as they were on the other side."""
        self._cut = cut
        self._gate = gate
        self._sock = sock
        self._unsent: bytes | None = last_bytes
        self._caller = caller
        self.deadline = time.monotonic() + gate.limits.idle_timeout
        gate.poller.timed.add(self)
        self._ready(WRITE)

    def _ready(self, events: int) -> None:
        sock = self._sock
        try:
            if self._unsent is None and self._cut:
                reset(self._gate.poller, sock)
                self.abort()
                return
            if self._unsent is None:
                if not sock.recv_into(_DISCARDED):
                    self.abort()
                return
            if self._unsent:
                self._unsent = self._unsent[sock.send(self._unsent) :]
            if not self._unsent:
                self._unsent = None
                if self._cut:
                    # The socket will next be writable when the kernel has sent all that it holds.
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1)
                else:
                    sock.shutdown(socket.SHUT_WR)
                    self.deadline = time.monotonic() + _LINGER_SECONDS
        except BlockingIOError:
            pass
        except OSError:
            self.abort()
            return
        draining = self._unsent is None and not self._cut
        self._gate.poller.watch(sock.fileno(), READ if draining else WRITE, self._ready)

    def expire(self) -> None:
        self.abort()

    def abort(self) -> None:
        self._gate.poller.timed.discard(self)
        self._gate.poller.close_socket(self._sock)
        if self._caller:
            self._gate.seats.leave(self._caller)
