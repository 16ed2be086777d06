"""Names to addresses: the hosts file, then DNS behind a bounded cache."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.resolver

from egressguard.config.settings import Endpoint
from egressguard.config.sockets import socket_address
from egressguard.policy.hosts import Address, Host, Hostname

HOSTS_FILE = Path("/etc/hosts")
RESOLV_CONF = Path("/etc/resolv.conf")
MOST_CACHED = 4096
# The most descriptors that the resolver holds, for the guard's budget.
MOST_SOCKETS = 32
MOST_IN_FLIGHT = 256
# So that a flood of names under one wildcard leaves room for the other entries.
MOST_IN_FLIGHT_FOR_ONE_ENTRY = 128
SHORTEST_TTL = 1
LONGEST_TTL = 300
FIRST_TRY = 2.0
_MOST_ADDRESSES_OF_A_FAMILY = 16
# How long to wait for the other family once one has answered. Many networks have only IPv4.
_PATIENCE = {"AAAA": 0.25, "A": 1.0}


class LookupFailed(Exception):
    """The message is fixed text, fit for a client to see. `lasting` says that a retry cannot help."""

    def __init__(self, message: str, *, timed_out: bool = False, lasting: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.lasting = lasting


class Resolver:
    def __init__(self, servers: Sequence[Endpoint], timeout: float, observe: Callable[[float], None]) -> None:
        self._servers = servers
        self._timeout = timeout
        self._observe = observe
        self._files: dict[Path, bytes] = {}
        self._hosts: dict[str, tuple[Address, ...]] = {}
        self._dns = dns.asyncresolver.Resolver(configure=False)
        # No addresses: the name does not exist.
        self._cache: dict[str, tuple[float, tuple[Address, ...]]] = {}
        self._in_flight: dict[str, asyncio.Task[Sequence[Address]]] = {}
        self._shares: Counter[str] = Counter()
        self.refresh()

    def refresh(self) -> None:
        """Follow the system's files, which change when a laptop changes network."""
        if self._changed(HOSTS_FILE):
            self._hosts = read_hosts_file(self._files[HOSTS_FILE].decode(errors="replace"))
        if self._changed(RESOLV_CONF):
            self._dns = dns.asyncresolver.Resolver(configure=False)
            if self._servers:
                self._dns.nameservers = [
                    dns.nameserver.Do53Nameserver(str(ip), port) for ip, port in self._servers
                ]
            else:
                with suppress(dns.exception.DNSException, ValueError):
                    self._dns.read_resolv_conf(str(RESOLV_CONF))

    def _changed(self, path: Path) -> bool:
        before = self._files.get(path)
        try:
            self._files[path] = path.read_bytes()
        except OSError:
            self._files.setdefault(path, b"")
        return self._files[path] != before

    def known(self, name: Hostname) -> Sequence[Address] | None:
        """The answer, if it needs no query. Raises LookupFailed."""
        if addresses := self._hosts.get(name):
            return addresses
        expires, addresses = self._cache.get(name, (0.0, ()))
        if expires <= time.monotonic():
            return None
        if not addresses:
            raise LookupFailed("the name has no address", lasting=True)
        return addresses

    def still_answers(self, name: Host, answer: Sequence[Address]) -> bool:
        """Whether `answer`, which `known` once gave, is the very one that it would give now."""
        try:
            return isinstance(name, str) and self.known(name) is answer
        except LookupFailed:
            return False

    def look_up(self, name: Hostname, entry: str, client: str = "") -> asyncio.Future[Sequence[Address]]:
        """A query that all who ask for the name share, so never cancel it. Raises LookupFailed."""
        if name in self._in_flight:
            return self._in_flight[name]
        entry = f"{client} {entry}"
        if len(self._in_flight) >= MOST_IN_FLIGHT or self._shares[entry] >= MOST_IN_FLIGHT_FOR_ONE_ENTRY:
            raise LookupFailed("too many look-ups are under way")

        def finished(_: object) -> None:
            del self._in_flight[name]
            self._shares[entry] -= 1
            if not self._shares[entry]:
                del self._shares[entry]

        task = self._in_flight[name] = asyncio.create_task(self._resolve(name))
        self._shares[entry] += 1
        task.add_done_callback(finished)
        return task

    async def _resolve(self, name: Hostname) -> Sequence[Address]:
        started = time.monotonic()
        absolute = dns.name.Name((*name.encode().split(b"."), b""))
        queries = {asyncio.create_task(self._ask(absolute, kind)): kind for kind in ("AAAA", "A")}
        answers: dict[str, tuple[list[Address], float] | LookupFailed] = {}
        waiting, patience = set(queries), self._timeout
        try:
            while waiting:
                done, waiting = await asyncio.wait(
                    waiting, timeout=patience, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    break
                patience = self._timeout - (time.monotonic() - started)
                for query in done:
                    answer = answers[queries[query]] = query.result()
                    if waiting and isinstance(answer, tuple) and answer[0]:
                        patience = min(patience, _PATIENCE[queries[next(iter(waiting))]])
        finally:
            for query in queries:
                query.cancel()
            self._observe(time.monotonic() - started)
        timed_out = LookupFailed("DNS did not answer within dns_timeout", timed_out=True)
        return self._conclude(name, [answers.get(kind, timed_out) for kind in ("AAAA", "A")])

    def _conclude(
        self, name: Hostname, answers: list[tuple[list[Address], float] | LookupFailed]
    ) -> Sequence[Address]:
        failures = [answer for answer in answers if isinstance(answer, LookupFailed)]
        found = [answer for answer in answers if isinstance(answer, tuple) and answer[0]]
        if failures and not found:
            raise failures[0]
        # The families take turns (RFC 8305), so that one dead family costs one delay.
        turns = zip_longest(*(family for family, _ in found))
        addresses = tuple(dict.fromkeys(each for turn in turns for each in turn if each is not None))
        ttl = SHORTEST_TTL if failures or not found else min(ttl for _, ttl in found)
        self._cache.pop(name, None)
        if len(self._cache) >= MOST_CACHED:
            del self._cache[next(iter(self._cache))]
        self._cache[name] = (time.monotonic() + max(SHORTEST_TTL, min(ttl, LONGEST_TTL)), addresses)
        if not addresses:
            raise LookupFailed("the name has no address", lasting=True)
        return addresses

    async def _ask(self, name: dns.name.Name, kind: str) -> tuple[list[Address], float] | LookupFailed:
        try:
            answer = await self._ask_in_rounds(name, kind)
        except dns.resolver.NXDOMAIN:
            return [], 0
        except dns.exception.Timeout:
            return LookupFailed("DNS did not answer within dns_timeout", timed_out=True)
        except (dns.exception.DNSException, OSError):
            if not self._dns.nameservers:
                return LookupFailed("no DNS server is set", lasting=True)
            return LookupFailed("the DNS server failed")
        records = list(answer.rrset or ())[:_MOST_ADDRESSES_OF_A_FAMILY]
        return [socket_address(record.address) for record in records], answer.chaining_result.minimum_ttl

    async def _ask_in_rounds(self, name: dns.name.Name, kind: str) -> dns.resolver.Answer:
        """Short tries pass over a dead server. They grow, because an answer after its try is lost."""
        client = copy.copy(self._dns)
        client.timeout = min(FIRST_TRY, self._timeout / 2)
        while True:
            client.lifetime = client.timeout * len(client.nameservers)
            try:
                return await client.resolve(name, kind, search=False, raise_on_no_answer=False)
            except dns.exception.Timeout:
                if client.timeout >= self._timeout:
                    raise
                client.timeout *= 2


def read_hosts_file(text: str) -> dict[str, tuple[Address, ...]]:
    hosts: dict[str, tuple[Address, ...]] = {}
    for line in text.splitlines():
        with suppress(ValueError):
            first, *names = line.partition("#")[0].lower().split()
            address = socket_address(first)
            for name in (name.removesuffix(".") for name in names):
                if address not in hosts.get(name, ()):
                    hosts[name] = (*hosts.get(name, ()), address)
    return hosts
