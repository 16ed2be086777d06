"""The only code that connects to an origin or to the parent proxy. It takes nothing but a grant.

1. The targets are the grant's addresses, or its name where the parent resolves that.
2. They are raced as in RFC 8305: a new one starts every 250 ms, and the first to connect wins.
3. With a parent, each try connects to the parent and asks it for the target. A failure there never leads to
   a direct dial.
"""

import asyncio
import errno
import math
import os
import re
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address
from typing import Any, Final

from egressguard.core.features import Names
from egressguard.core.grant import Grant
from egressguard.core.net.poller import READ, WRITE, Poller, Socket
from egressguard.core.net.quota import Quota
from egressguard.core.net.tasks import start
from egressguard.core.policy.hosts import Address, Host, address_text, authority
from egressguard.core.policy.reasons import Reason
from egressguard.core.resolver import LookupFailed
from egressguard.core.settings import Parent
from egressguard.core.wire.attempt import ParentFailed, Refusal
from egressguard.core.wire.http1 import assemble
from egressguard.core.wire.refusals import parent_refusal

# Spare descriptors, for trying several of a name's addresses at once.
RACING_DIALS: Final = 24
_STAGGER_SECONDS: Final = 0.25
# How long an address is tried when there is no spare descriptor for trying the next one beside it.
_ALONE_SECONDS: Final = 1.5
_MOST_AT_ONCE: Final = 4
_UNDER_WAY: Final = (errno.EINPROGRESS, errno.EALREADY, errno.EINTR)
_LONGEST_REPLY: Final = 16 * 1024
_HEAD_ENDS: Final = (b"\r\n\r\n", b"\n\n")
_STATUS: Final = re.compile(rb"HTTP/1\.[01] ([0-9]{3})[ \r\n]")


def _failure(grant: Grant, detail: str | None, status: int | None = None) -> Refusal:
    kind = ParentFailed if grant.parent else Refusal
    return kind(Reason.CONNECT_FAILURE, detail, status)


class Dialer:
    def __init__(
        self, poller: Poller, resolver: Names, timeout: float, observe: Callable[[float], None]
    ) -> None:
        self._poller = poller
        self._resolver = resolver
        self._timeout = timeout
        self._observe = observe
        self._spare_sockets = Quota(RACING_DIALS)

    async def dial(self, grant: Grant) -> tuple[Socket, Sequence[Address]]:
        """A connected socket, and the address that it leads to if we know that. Raises Refusal."""
        began, port = time.monotonic(), grant.port
        target: Host
        try:
            if grant.parent:
                targets: Sequence[Host] = grant.addresses
                if grant.parent.resolves and not targets:
                    targets = (grant.host,)
                connect = partial(self._connect_through, grant.parent, grant)
                sock, target = await self._race(grant.account, connect, targets)
            elif len(grant.addresses) == 1:
                target = grant.addresses[0]
                sock = await self._connect(port, target, began + self._timeout)
            else:
                sock, target = await self._race(grant.account, partial(self._connect, port), grant.addresses)
        except TimeoutError:
            raise _failure(grant, "no answer within connect_timeout", 504) from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Refusal(Reason.TOO_MANY_CONNECTIONS, "the guard is out of file descriptors") from None
            raise _failure(grant, error.strerror) from None
        self._observe(time.monotonic() - began)
        return sock, grant.addresses if len(grant.addresses) < 2 or isinstance(target, str) else (target,)

    async def _race[T](
        self, client: str, connect: Callable[[T], Coroutine[Any, Any, Socket]], targets: Sequence[T]
    ) -> tuple[Socket, T]:
        """Raises the last failure. One try has the connection's own descriptor; more need spare ones."""
        deadline, waiting = time.monotonic() + self._timeout, list(targets)
        running: dict[asyncio.Task[Socket], T] = {}
        failure: BaseException = OSError(errno.EHOSTUNREACH, "no address to dial")
        share, spares = None, 0
        try:
            while waiting or running:
                if waiting:
                    target = waiting.pop(0)
                    running[start(connect(target))] = target
                if not any(task.done() for task in running):
                    patience = deadline - time.monotonic()
                    if waiting:
                        share = share or self._spare_sockets.share(client)
                        if spares < len(running) < _MOST_AT_ONCE and share.take(1):
                            spares += 1
                        patience = min(patience, _STAGGER_SECONDS if spares else _ALONE_SECONDS)
                    await asyncio.wait(running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in running if task.done()]:
                    target = running.pop(task)
                    if not (error := task.exception()):
                        return task.result(), target
                    failure = error
                if time.monotonic() >= deadline:
                    raise TimeoutError
                if waiting and len(running) > spares:
                    # The oldest try keeps its chance where it can, in case the path is only slow.
                    given_up = list(running)[min(1, spares)]
                    given_up.cancel()
                    await asyncio.wait([given_up])
                    del running[given_up]
            raise failure
        finally:
            for task in running:
                if not task.cancel() and not task.cancelled() and not task.exception():
                    task.result().close()
            if share:
                share.add(-spares)

    async def _connect(self, port: int, address: Address, deadline: float = math.inf) -> Socket:
        target = (address_text(address), port)
        sock = Socket(
            socket.AF_INET if isinstance(address, IPv4Address) else socket.AF_INET6, socket.SOCK_STREAM
        )
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (code := sock.connect_ex(target)) in _UNDER_WAY:
                # To a near origin the handshake is often over already, which saves a turn of the loop.
                code = sock.connect_ex(target)
            while code in _UNDER_WAY:
                await self._poller.ready(sock.fileno(), WRITE, deadline)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or sock.connect_ex(target)
            if code not in (0, errno.EISCONN):
                raise OSError(code, os.strerror(code))
        except BaseException:
            sock.close()
            raise
        return sock

    async def _connect_through(self, parent: Parent, grant: Grant, target: Host) -> Socket:
        # The operator named the parent, so its own address is not the policy's to judge.
        host = parent.host
        try:
            addresses = (
                self._resolver.known(host)
                or await asyncio.shield(self._resolver.look_up(host, "", "the upstream proxy"))
                if isinstance(host, str)
                else [host]
            )
            sock, _ = await self._race(grant.account, partial(self._connect, parent.port), addresses)
        except LookupFailed as failure:
            raise OSError(0, f"the upstream proxy was not found: {failure}") from None
        except OSError as error:
            raise OSError(error.errno, "the upstream proxy cannot be reached") from None
        try:
            if not grant.parent_takes_request:
                await self._ask_for_tunnel(sock, parent, authority(target, grant.port).encode())
        except BaseException:
            sock.close()
            raise
        return sock

    async def _ask_for_tunnel(self, sock: Socket, parent: Parent, target: bytes) -> None:
        # A head this short always fits in a new socket's buffer.
        sock.sendall(assemble(b"CONNECT %b HTTP/1.1" % target, [(b"Host", target), *parent.headers]))
        reply = bytearray()
        while not reply.endswith(_HEAD_ENDS):
            await self._poller.ready(sock.fileno(), READ)
            with suppress(BlockingIOError):
                # A byte at a time: what follows the head is the origin's, and must stay in the socket.
                while not reply.endswith(_HEAD_ENDS):
                    byte = sock.recv(1)
                    if not byte or len(reply) > _LONGEST_REPLY:
                        raise OSError(0, "the upstream proxy gave no valid answer")
                    reply += byte
        status = int(match[1]) if (match := _STATUS.match(reply)) else None
        if status is None or not 200 <= status < 300:
            raise parent_refusal(status)
