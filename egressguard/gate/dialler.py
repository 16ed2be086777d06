"""Connecting to judged addresses, racing them as in RFC 8305. It never takes a name."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from ipaddress import IPv4Address

from egressguard.audit.record import address_text
from egressguard.gate.poller import WRITE, Poller, Socket
from egressguard.policy.hosts import Address

logger = logging.getLogger(__name__)

STAGGER_SECONDS = 0.25
_MOST_AT_ONCE = 4
_UNDER_WAY = (errno.EINPROGRESS, errno.EALREADY, errno.EINTR)
_CONNECTED = (0, errno.EISCONN)
_NONBLOCK = getattr(socket, "SOCK_NONBLOCK", 0)
_IPV4, _IPV6, _STREAM = int(socket.AF_INET), int(socket.AF_INET6), int(socket.SOCK_STREAM | _NONBLOCK)

type Outcome = Socket | Exception
type Cancel = Callable[[], object]
# Starts one attempt. Gives the outcome if there is one at once; else calls back later, unless cancelled.
type Attempt[T] = Callable[[T, int, Callable[[Outcome], None]], Outcome | Cancel]


class DirectRoute:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller

    def attempt(self, address: Address, port: int, done: Callable[[Outcome], None]) -> Outcome | Cancel:
        target = (address_text(address), port)
        try:
            sock = Socket(_IPV4 if type(address) is IPv4Address else _IPV6, _STREAM)
        except OSError as error:
            return error
        if not _NONBLOCK:
            sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = sock.connect_ex(target)
        if code == errno.EINPROGRESS:
            # To a near origin the handshake is often over already.
            code = sock.connect_ex(target)
        if code in _CONNECTED:
            return sock
        if code not in _UNDER_WAY:
            return self._failure(sock, code)
        self._poller.watch(sock.fileno(), WRITE, partial(self._ready, sock, target, done))
        return partial(self._poller.close_socket, sock)

    def _ready(
        self, sock: Socket, target: tuple[str, int], done: Callable[[Outcome], None], _events: int
    ) -> None:
        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or sock.connect_ex(target)
        if code not in _UNDER_WAY:
            self._poller.unwatch(sock.fileno())
            done(sock if code in _CONNECTED else self._failure(sock, code))

    def _failure(self, sock: Socket, code: int) -> OSError:
        self._poller.close_socket(sock)
        return OSError(code, os.strerror(code))


class Race[T]:
    """Calls `done` once, with the first socket that connects or with the last failure."""

    __slots__ = (
        "_attempt",
        "_done",
        "_failure",
        "_port",
        "_running",
        "_stagger",
        "_timeout",
        "_timer",
        "_waiting",
    )

    def __init__(
        self,
        attempt: Attempt[T],
        targets: Sequence[T],
        port: int,
        timeout: float,
        done: Callable[[T | None, Outcome], None],
    ) -> None:
        self._attempt = attempt
        self._waiting = list(targets)
        self._port = port
        self._timeout = timeout
        self._done = done
        self._running: dict[T, Cancel] = {}
        self._failure: Exception | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stagger: asyncio.TimerHandle | None = None

    def start_next(self) -> None:
        if self._stagger:
            self._stagger.cancel()
        while self._waiting and len(self._running) < _MOST_AT_ONCE:
            target = self._waiting.pop(0)
            try:
                result = self._attempt(target, self._port, partial(self._settled, target))
            except Exception as error:
                logger.exception("a dial failed")
                result = error
            if isinstance(result, Socket):
                self._finish(target, result)
                return
            if isinstance(result, Exception):
                self._failure = result
                continue
            self._running[target] = result
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(self._timeout, self._finish, None, TimeoutError())
            if self._waiting:
                self._stagger = loop.call_later(STAGGER_SECONDS, self._make_room)
            return
        if not self._running:
            self._finish(None, self._failure or OSError(errno.EHOSTUNREACH, "no address to dial"))

    def _make_room(self) -> None:
        """The first attempt keeps its chance, in case the path is only slow."""
        if len(self._running) >= _MOST_AT_ONCE:
            self._running.pop(list(self._running)[1])()
        self.start_next()

    def _settled(self, target: T, outcome: Outcome) -> None:
        del self._running[target]
        if isinstance(outcome, Exception):
            self._failure = outcome
            self.start_next()
        else:
            self._finish(target, outcome)

    def _finish(self, target: T | None, outcome: Outcome) -> None:
        self.cancel()
        self._done(target, outcome)

    def cancel(self) -> None:
        self._waiting.clear()
        if self._timer:
            self._timer.cancel()
        if self._stagger:
            self._stagger.cancel()
        while self._running:
            self._running.popitem()[1]()
