"""The sockets that `serve` listens on: TCP, IPv6 and Unix."""

import errno
import logging
import os
import socket
import stat
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from egressguard.config.settings import StartError, read_endpoint
from egressguard.config.sockets import BACKLOG, bound_endpoint, listen_tcp
from egressguard.core.net.poller import READ, Socket
from egressguard.core.policy.hosts import Endpoint, authority, socket_address
from egressguard.core.policy.identity import Source
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.text import quoted
from egressguard.core.proxy.connection import Connection
from egressguard.core.proxy.context import Context
from egressguard.core.wire.attempt import Attempt, Caller, Refusal
from egressguard.core.wire.refusals import http1_response
from egressguard.policy_file.clients import NAME
from egressguard.serve.local_user import OwnUserCheck
from egressguard.serve.turns import Turns

logger = logging.getLogger(__name__)

# A flood of new connections must leave turns for the open ones.
_ACCEPTS_AT_ONCE = 16
_PAUSE_SECONDS = 0.1
_STREAM = int(socket.SOCK_STREAM)


@dataclass(frozen=True, slots=True)
class ListenSpec:
    name: str | None
    # A socket here must be a Unix socket that already listens. The gate would not learn that the address of
    # an inherited TCP socket is its own.
    place: Endpoint | Path | socket.socket
    # False for a default address. Only the guard's own user and root may use a credential there.
    chosen: bool = True


def read_listen(text: str, *, chosen: bool = True) -> ListenSpec:
    """`[NAME=]HOST:PORT` or `[NAME=]unix:PATH`. Raises BadValue."""
    name, place = None, text
    if "=" in text and not text.startswith("unix:"):
        name, _, place = text.partition("=")
        if not NAME.fullmatch(name):
            raise BadValue(f"{quoted(name)} cannot be a listener's name", "Use letters, digits and hyphens")
    if place == "unix:":
        raise BadValue("unix: needs a path", "Write it like unix:/run/egressguard/proxy.sock")
    return ListenSpec(name, Path(place[5:]) if place.startswith("unix:") else read_endpoint(place), chosen)


@lru_cache(maxsize=1024)
def _source(listener: str, host: str) -> tuple[Source, str]:
    address = socket_address(host)
    return Source(listener, address), authority(address)


def caller_at(listener: str, peer: object) -> Caller:
    """`peer` is what `accept` gave: a tuple for TCP, and nothing of use for a Unix socket."""
    if isinstance(peer, tuple):
        source, shown = _source(listener, peer[0])
        return Caller(source, f"{shown}:{peer[1]}")
    return Caller(Source(listener, None), listener if listener.startswith("unix:") else f"unix:{listener}")


class Listener:
    """Raises StartError if it cannot listen. After a restart, `fd` and `inode` are the old listener's."""

    def __init__(self, spec: ListenSpec, socket_mode: int, fd: int | None = None, inode: int = 0) -> None:
        self.endpoint: Endpoint | None = None
        self._file: tuple[Path, int] | None = None
        inherited = None if fd is None else socket.socket(fileno=fd)
        if isinstance(spec.place, socket.socket):
            self._sock = spec.place
            self.place = f"unix:{spec.place.getsockname()}"
        elif isinstance(spec.place, Path):
            self._sock = inherited or _listen_unix(spec.place, socket_mode)
            self._file = (spec.place, inode if inherited else spec.place.stat().st_ino)
            self.place = f"unix:{spec.place}"
        else:
            self._sock = inherited or listen_tcp(spec.place, "--listen")
            self.endpoint = bound_endpoint(self._sock)
            self.place = authority(*self.endpoint)
        self._sock.setblocking(False)
        self._turns: Turns | None = None
        self.name = spec.name or self.place
        self._family = int(self._sock.family)
        self._default_address = None if spec.chosen else self._sock.getsockname()
        self._context: Context | None = None
        # Given up for a moment when descriptors run out, so that a client is refused instead of left hanging.
        self._spare: int | None = None

    def fileno(self) -> int:
        return self._sock.fileno()

    def inode(self) -> int:
        """The inode of a Unix socket's file, or else 0."""
        return self._file[1] if self._file else 0

    def start(self, context: Context, shared: bool = False) -> None:
        """`shared`: other workers accept from the socket too."""
        self._context = context
        if shared:
            self._turns = Turns(self._sock.fileno(), partial(self._accept, context, READ))
        self._resume()

    def _resume(self) -> None:
        if self._context:
            with suppress(OSError):
                self._spare = self._spare or os.open(os.devnull, os.O_RDONLY)
            if self._turns:
                self._turns.watch()
            else:
                self._context.poller.watch(self._sock.fileno(), READ, partial(self._accept, self._context))

    def _pause(self, context: Context) -> None:
        if self._turns:
            self._turns.unwatch()
        else:
            context.poller.unwatch(self._sock.fileno())

    def _next(self) -> tuple[Socket, Caller]:
        # `accept()` wraps this in a `socket.socket`, which triples its cost.
        fd, peer = self._sock._accept()  # type: ignore[attr-defined]
        sock = Socket(self._family, _STREAM, 0, fd)
        sock.setblocking(False)
        caller = caller_at(self.name, peer)
        if self._default_address:
            caller.may_use_credentials = OwnUserCheck(peer, self._default_address)
        return sock, caller

    def _accept(self, context: Context, _events: int) -> None:
        if context.poller.paused:
            self._pause_briefly(context)
            return
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, caller = self._next()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._out_of_resources(context, error)
                return
            try:
                Connection(context, caller).start(sock)
            except Exception:
                logger.exception("internal error: a connection was dropped")
                context.poller.close_socket(sock)

    def _out_of_resources(self, context: Context, error: OSError) -> None:
        """Descriptors are budgeted, so this happens only if the limit was lowered or the system is full."""
        if self._spare is not None and error.errno in (errno.EMFILE, errno.ENFILE):
            os.close(self._spare)
            self._spare = None
            refusal = Refusal(Reason.TOO_MANY_CONNECTIONS, "the guard is out of file descriptors")
            with suppress(OSError):
                for _ in range(4 * _ACCEPTS_AT_ONCE):
                    sock, caller = self._next()
                    with closing(sock), suppress(OSError):
                        sock.send(http1_response(context.gate.refuse(Attempt(caller), refusal)))
                        # Closing with input unread would reset the connection, and destroy the refusal.
                        sock.recv(context.limits.head_size)
            with suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)
        self._pause_briefly(context)

    def _pause_briefly(self, context: Context) -> None:
        """The listener stays readable, so without a pause there would be a busy loop."""
        self._pause(context)
        context.poller.loop.call_later(_PAUSE_SECONDS, self._resume)

    def accept_waiting(self) -> None:
        """Called before a worker stops, since a waiting connection may have woken only this worker."""
        if self._context:
            self._accept(self._context, READ)

    def stop(self) -> None:
        """Closes our copy of the socket. It goes on listening while another process holds it."""
        if self._context:
            self._pause(self._context)
            self._context = None
        self._sock.close()

    def close(self) -> None:
        if self._file:
            path, inode = self._file
            self._file = None
            with suppress(OSError):
                if path.stat().st_ino == inode:
                    path.unlink()
        self.stop()


def _listen_unix(path: Path, mode: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if _is_stale_socket(path):
            path.unlink()
        listener.bind(str(path))
        path.chmod(mode)
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        cause = error.strerror or str(error)
        raise StartError(
            f"cannot listen on unix:{path}: {cause}. Choose another path with --listen."
        ) from None
    listener.setblocking(False)
    return listener


def _is_stale_socket(path: Path) -> bool:
    """Whether a guard that was killed left it. A live socket, or any other file, is not ours to remove."""
    if not os.path.lexists(path) or not stat.S_ISSOCK(path.lstat().st_mode):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED
