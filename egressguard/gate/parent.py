"""Reaching an origin through an upstream proxy. There is no fall-back to a direct dial."""

import asyncio
import re
import socket
from collections.abc import Callable

from egressguard.config.settings import Parent
from egressguard.gate.dialler import Cancel, DirectRoute, Outcome, Race
from egressguard.gate.resolver import LookupFailed, Resolver
from egressguard.policy.hosts import Host, authority

_LONGEST_REPLY = 16 * 1024
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})[ \r\n]")


class ParentRoute:
    def __init__(self, parent: Parent, direct: DirectRoute, resolver: Resolver, timeout: float) -> None:
        self._parent = parent
        self._direct = direct
        self._resolver = resolver
        self._timeout = timeout

    def attempt(self, target: Host, port: int, done: Callable[[Outcome], None]) -> Cancel:
        wanted = True

        def finished(task: asyncio.Task[socket.socket]) -> None:
            if task.cancelled():
                return
            error = task.exception()
            if wanted:
                done(error if isinstance(error, Exception) else task.result())
            elif not error:
                task.result().close()

        def cancel() -> None:
            nonlocal wanted
            wanted = False
            task.cancel()

        task = asyncio.create_task(self._tunnel(authority(target, port).encode()))
        task.add_done_callback(finished)
        return cancel

    async def _tunnel(self, target: bytes) -> socket.socket:
        loop = asyncio.get_running_loop()
        sock = await self._connect()
        try:
            login = self._parent.authorization
            lines = [b"CONNECT %b HTTP/1.1" % target, b"Host: " + target]
            lines += [b"Proxy-Authorization: " + login] if login else []
            await loop.sock_sendall(sock, b"\r\n".join(lines) + b"\r\n\r\n")
            reply = bytearray()
            while not reply.endswith((b"\r\n\r\n", b"\n\n")):
                # A byte at a time: what follows the head is the origin's, and must stay in the socket.
                byte = await loop.sock_recv(sock, 1)
                if not byte or len(reply) > _LONGEST_REPLY:
                    raise OSError(0, "the upstream proxy gave no valid answer")
                reply += byte
            status = _STATUS.match(reply)
            if not status or not status[1].startswith(b"2"):
                raise OSError(
                    0, f"the upstream proxy answered {status[1].decode() if status else 'nonsense'}"
                )
        except BaseException:
            sock.close()
            raise
        return sock

    async def _connect(self) -> socket.socket:
        """The operator named the parent, so its address is not the policy's to judge."""
        host = self._parent.host
        try:
            addresses = (
                self._resolver.known(host)
                or await asyncio.shield(self._resolver.look_up(host, "upstream proxy"))
                if isinstance(host, str)
                else [host]
            )
        except LookupFailed as failure:
            raise OSError(0, f"the upstream proxy was not found: {failure}") from None
        connected: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def done(_address: object, outcome: Outcome) -> None:
            if not connected.done():
                connected.set_result(outcome)

        race = Race(self._direct.attempt, addresses, self._parent.port, self._timeout, done)
        try:
            race.start_next()
            outcome = await connected
        finally:
            race.cancel()
        if isinstance(outcome, Exception):
            raise OSError(getattr(outcome, "errno", 0), "the upstream proxy cannot be reached")
        sock = socket.socket(fileno=outcome.detach())
        sock.setblocking(False)
        return sock
