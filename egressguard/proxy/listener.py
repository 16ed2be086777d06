"""The sockets that `serve` listens on: TCP, IPv6 and Unix."""

import errno
import logging
import os
import socket
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from egressguard.config.settings import Endpoint, StartError, read_endpoint
from egressguard.config.sockets import BACKLOG, bound_endpoint, listen_tcp
from egressguard.gate.passage import Objection
from egressguard.gate.poller import READ, Socket
from egressguard.policy.file.schema import NAME
from egressguard.policy.hosts import authority
from egressguard.policy.problems import BadValue
from egressguard.policy.reasons import Reason
from egressguard.policy.text import quoted
from egressguard.proxy.arrival import Arrival
from egressguard.proxy.doorman import Doorman, caller_at
from egressguard.proxy.tunnel import Plumbing

logger = logging.getLogger(__name__)

DEFAULT_LISTEN = "127.0.0.1:3128"
# A flood of new connections must leave turns for the open ones.
_ACCEPTS_AT_ONCE = 16
_PAUSE_SECONDS = 0.1
_STREAM = int(socket.SOCK_STREAM)


@dataclass(frozen=True, slots=True)
class ListenSpec:
    name: str | None
    place: Endpoint | Path


def read_listen(text: str) -> ListenSpec:
    """`[NAME=]HOST:PORT` or `[NAME=]unix:PATH`."""
    name, place = None, text
    if "=" in text and not text.startswith("unix:"):
        name, _, place = text.partition("=")
        if not NAME.fullmatch(name):
            raise BadValue(f"{quoted(name)} cannot be a listener's name", "Use letters, digits and hyphens")
    if place == "unix:":
        raise BadValue("unix: needs a path", "Write it like unix:/run/egressguard/proxy.sock")
    return ListenSpec(name, Path(place[5:]) if place.startswith("unix:") else read_endpoint(place))


class Listener:
    """Raises StartError if it cannot listen."""

    def __init__(self, spec: ListenSpec, socket_mode: int) -> None:
        self.endpoint: Endpoint | None = None
        self._file: tuple[Path, int] | None = None
        if isinstance(spec.place, Path):
            self._sock = _listen_unix(spec.place, socket_mode)
            self._file = (spec.place, spec.place.stat().st_ino)
            self.place = f"unix:{spec.place}"
        else:
            self._sock = listen_tcp(spec.place, "--listen")
            self.endpoint = bound_endpoint(self._sock)
            self.place = authority(*self.endpoint)
        self.name = spec.name or self.place
        self._family = int(self._sock.family)
        self._plumbing: Plumbing | None = None
        # Given up for a moment when descriptors run out, so that a client is refused instead of left hanging.
        self._spare: int | None = None

    def start(self, plumbing: Plumbing) -> None:
        self._plumbing = plumbing
        self._doorman = Doorman(plumbing.gate)
        self._resume()

    def _resume(self) -> None:
        if self._plumbing:
            with suppress(OSError):
                self._spare = self._spare or os.open(os.devnull, os.O_RDONLY)
            self._plumbing.gate.poller.watch(self._sock.fileno(), READ, self._accept)

    def _next(self) -> tuple[Socket, object]:
        # `accept()` wraps this in a `socket.socket`, which triples its cost.
        fd, peer = self._sock._accept()  # type: ignore[attr-defined]
        sock = Socket(self._family, _STREAM, 0, fd)
        sock.setblocking(False)
        return sock, peer

    def _accept(self, _events: int) -> None:
        assert self._plumbing
        # An accept that finds nothing is dear, and with little else to do the next turn comes at once.
        for _ in range(min(_ACCEPTS_AT_ONCE, 1 + self._plumbing.gate.poller.batch_size // 4)):
            try:
                sock, peer = self._next()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._out_of_resources(error)
                return
            try:
                caller = caller_at(self.name, peer)
                if self._doorman.let_in(sock, caller):
                    Arrival(self._plumbing, sock, caller).read()
            except Exception:
                logger.exception("internal error: a connection was dropped")
                self._plumbing.gate.poller.close_socket(sock)

    def _out_of_resources(self, error: OSError) -> None:
        assert self._plumbing
        poller = self._plumbing.gate.poller
        if self._spare is not None and error.errno in (errno.EMFILE, errno.ENFILE):
            os.close(self._spare)
            self._spare = None
            objection = Objection(Reason.TOO_MANY_CONNECTIONS, "the guard is out of file descriptors")
            with suppress(OSError):
                for _ in range(4 * _ACCEPTS_AT_ONCE):
                    sock, peer = self._next()
                    self._doorman.turn_away(sock, caller_at(self.name, peer), objection, linger=False)
            with suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)
        # The listener stays readable, so without a pause this would be a busy loop.
        poller.unwatch(self._sock.fileno())
        poller.loop.call_later(_PAUSE_SECONDS, self._resume)

    def close(self) -> None:
        if self._plumbing:
            self._plumbing.gate.poller.unwatch(self._sock.fileno())
            self._plumbing = None
        if self._file:
            path, inode = self._file
            self._file = None
            with suppress(OSError):
                if path.stat().st_ino == inode:
                    path.unlink()
        self._sock.close()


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
    """Left by a guard that was killed. A live guard's socket, or any other file, is not ours to remove."""
    if not os.path.lexists(path) or not stat.S_ISSOCK(path.lstat().st_mode):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED
