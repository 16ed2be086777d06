"""Passing connections from outside to a server on the sandbox's loopback."""

from __future__ import annotations

import os
import socket
import stat
from contextlib import suppress
from functools import partial

from egressguard.guest.relay.links import Pipe, reset_on_close
from egressguard.guest.relay.loop import End, Loop

_CONNECT_SECONDS = 2


def publish(loop: Loop, listener: socket.socket, port: int) -> None:
    loop.serve(listener, partial(_pass_in, loop, port))


def listen_at(path: str) -> socket.socket:
    """Listens on a Unix socket that its owner and group can use. Raises OSError."""
    with suppress(FileNotFoundError):
        # An earlier relay may have left it. Any other kind of file is kept, and makes `bind` fail.
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o660)
    listener.listen(4096)
    return listener


def _pass_in(loop: Loop, port: int, client: socket.socket) -> None:
    """A server that was told `localhost` may listen on either address. Loopback answers at once."""
    for address in ("127.0.0.1", "::1"):
        with suppress(OSError):
            server = socket.create_connection((address, port), _CONNECT_SECONDS)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Pipe(loop, End(client), End(server)).copy()
            return
    reset_on_close(client)
    client.close()
