"""Names to addresses: the hosts file, then DNS behind a bounded cache.

A look-up needs room in its client's share (`shares`), asks the servers in turn (`servers`), and does so
over a small pool of sockets (`sockets`). `messages` and `replies` hold DNS's format, and `system` glibc's.
"""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from egressguard.core.policy.hosts import Address, Endpoint, Hostname
from egressguard.core.resolver.messages import Answer
from egressguard.core.resolver.servers import LookupFailed, Servers
from egressguard.core.resolver.shares import Shares
from egressguard.core.resolver.sockets import MOST_TCP, MOST_UDP, Pool
from egressguard.core.resolver.system import read_hosts_file, read_resolv_conf

__all__ = ["MOST_CACHED", "MOST_SOCKETS", "LookupFailed", "Resolver"]

HOSTS_FILE = Path("/etc/hosts")
RESOLV_CONF = Path("/etc/resolv.conf")
# The most descriptors that the resolver holds: its two pools, and one to read a file or look for a route.
MOST_SOCKETS: int = MOST_UDP + MOST_TCP + 1
MOST_CACHED = 4096
SHORTEST_TTL = 1
LONGEST_TTL = 300
_TOO_MANY = "too many look-ups are under way"

type _Lookup = asyncio.Future[Sequence[Address]]


class Resolver:
    def __init__(self, servers: Sequence[Endpoint], timeout: float, observe: Callable[[float], None]) -> None:
        self._chosen = tuple((str(address), port) for address, port in servers)
        self._timeout = timeout
        self._observe = observe
        self._files: dict[Path, bytes] = {}
        self._hosts: dict[str, tuple[Address, ...]] = {}
        self._udp, self._tcp = Pool.udp(timeout), Pool.tcp(timeout)
        # When each answer expires, and its addresses. A name that does not exist has none.
        self._cache: dict[str, tuple[float, tuple[Address, ...]]] = {}
        self._in_flight: dict[str, tuple[_Lookup, asyncio.Task[Sequence[Address]]]] = {}
        self._shares = Shares()
        self.refresh()

    def refresh(self) -> None:
        """Follow the system's files, which change when a laptop changes network."""
        if (text := self._changed(HOSTS_FILE)) is not None:
            self._hosts = read_hosts_file(text)
        if (text := self._changed(RESOLV_CONF)) is not None:
            config = read_resolv_conf(f"{text}\noptions {os.environ.get('RES_OPTIONS', '')}")
            self._servers = Servers(
                self._chosen or config.servers, config, self._timeout, self._udp, self._tcp
            )
            self._cache.clear()

    def _changed(self, path: Path) -> str | None:
        """The file's text, if it is new."""
        before = self._files.get(path)
        try:
            self._files[path] = path.read_bytes()
        except OSError:
            self._files.setdefault(path, b"")
        return None if self._files[path] == before else self._files[path].decode("utf-8-sig", "replace")

    def known(self, name: Hostname) -> Sequence[Address] | None:
        """The addresses, if that needs no query. They are empty for a name that is known to have none."""
        if addresses := self._hosts.get(name):
            return addresses
        expires, addresses = self._cache.get(name, (0.0, ()))
        return addresses if time.monotonic() < expires else None

    def look_up(self, name: Hostname, entry: str, client: str = "") -> _Lookup:
        """All who ask for the name share the future, so never cancel it. Raises LookupFailed."""
        if not self._shares.claim(name, entry, client, self._abandon) and name not in self._in_flight:
            raise LookupFailed(_TOO_MANY)
        if name not in self._in_flight:
            lookup: _Lookup = asyncio.get_running_loop().create_future()
            # Everyone who asked may have left by the time it fails, and asyncio would log that as a fault.
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())
            task = asyncio.create_task(self._ask(name, client))
            task.add_done_callback(partial(self._finish, name, lookup))
            self._in_flight[name] = lookup, task
        return self._in_flight[name][0]

    def _abandon(self, name: str) -> None:
        """Give up a look-up whose place another client needs."""
        lookup, task = self._in_flight.pop(name)
        task.cancel()
        if not lookup.cancelled():
            lookup.set_exception(LookupFailed(_TOO_MANY))

    def _finish(self, name: Hostname, lookup: _Lookup, task: asyncio.Task[Sequence[Address]]) -> None:
        error = None if task.cancelled() else task.exception()
        if name not in self._in_flight or self._in_flight[name][0] is not lookup:
            return
        del self._in_flight[name]
        self._shares.release(name)
        if task.cancelled() or lookup.cancelled():
            lookup.cancel()
        elif error:
            lookup.set_exception(error)
        else:
            lookup.set_result(task.result())

    async def _ask(self, name: Hostname, client: str) -> Sequence[Address]:
        started = time.monotonic()
        try:
            return self._conclude(name, await self._servers.ask(name, client))
        finally:
            self._observe(time.monotonic() - started)

    def _conclude(self, name: Hostname, answer: Answer) -> Sequence[Address]:
        self._cache.pop(name, None)
        if len(self._cache) >= MOST_CACHED:
            del self._cache[next(iter(self._cache))]
        ttl = max(SHORTEST_TTL, min(answer.ttl, LONGEST_TTL))
        self._cache[name] = (time.monotonic() + ttl, answer.addresses)
        if not answer.addresses:
            raise LookupFailed.no_address()
        return answer.addresses
