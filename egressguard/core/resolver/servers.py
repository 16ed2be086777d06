"""Asking the DNS servers for one name.

1. The first server is asked for both families. The next is asked too as soon as the one before has failed or
   has been quiet for FIRST_TRY, or at once if that one was silent the last time.
2. A query that was sent stays open and is repeated until the deadline, so a late or second reply counts.
3. The first addresses win. "No such name" waits for earlier servers, which may know a private zone.
"""

import asyncio
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest

from egressguard.core.policy.hosts import Address
from egressguard.core.resolver.messages import AAAA, A, Answer, is_truncated, question
from egressguard.core.resolver.sockets import Pool
from egressguard.core.resolver.system import ResolvConf, ServerAddress

FIRST_TRY = 0.75
# How long usable IPv4 addresses wait for the IPv6 ones. Some networks never answer that query.
_WAIT_FOR_IPV6 = 0.25
# Where glibc asks when resolv.conf names no server.
_DEFAULT_SERVER = ("127.0.0.1", 53)


class LookupFailed(Exception):
    """The message is fixed text, fit for a client to see. `lasting` says that a retry cannot help."""

    def __init__(self, message: str, *, timed_out: bool = False, lasting: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.lasting = lasting

    @classmethod
    def no_address(cls) -> "LookupFailed":
        return cls("the name has no address", lasting=True)


# An answer of None means that the server reported a failure.
type _Asking = asyncio.Task[Answer | None]


@dataclass(slots=True)
class _Server:
    address: ServerAddress
    replies: int = 0
    silent: bool = False
    # One query to a silent server outlives its look-up, so that we notice when the server is back.
    probe: _Asking | None = None


class Servers:
    def __init__(
        self, addresses: Sequence[ServerAddress], config: ResolvConf, timeout: float, udp: Pool, tcp: Pool
    ) -> None:
        self._none_set = not addresses
        self._servers = [_Server(address) for address in addresses or [_DEFAULT_SERVER]]
        self._config = config
        self._timeout = timeout
        self._first_try = min(FIRST_TRY, timeout / (len(self._servers) + 1))
        self._udp = udp
        self._tcp = tcp

    async def ask(self, name: str, client: str) -> Answer:
        """Raises LookupFailed."""
        now = asyncio.get_running_loop().time
        started = now()
        deadline = started + self._timeout
        replies_before = [server.replies for server in self._servers]
        asked: list[_Asking] = []
        try:
            for server in self._servers:
                asked.append(asyncio.create_task(self._ask_server(server, name, client, deadline)))
                turn_ends = now() + (0 if server.silent else self._first_try)
                await _wait(asked, lambda: _settled(asked) or asked[-1].done(), turn_ends)
                if _settled(asked):
                    break
            await _wait(asked, lambda: _settled(asked))
            if not _answers(asked):
                raise self._failure(timed_out=now() >= deadline)
            first = next((place for place, task in enumerate(asked) if _settled([task])), 0)
            earlier = asked[:first]
            all_silent = all(server.silent for server in self._servers[:first])
            until = started + (self._first_try if all_silent else first * self._config.timeout)
            await _wait(asked, lambda: _found(asked) or all(task.done() for task in earlier), until)
            answer = max(_answers(asked), key=lambda each: bool(each.addresses))
            for server, task, replies in zip(self._servers, earlier, replies_before, strict=False):
                if server.replies == replies:
                    server.silent = True
                    if not server.probe or server.probe.done():
                        server.probe = task
                        asked.remove(task)
            return answer
        finally:
            for task in asked:
                task.cancel()

    def _failure(self, timed_out: bool) -> LookupFailed:
        if self._none_set and not self._servers[0].replies:
            return LookupFailed("no DNS server is set", lasting=True)
        if timed_out:
            return LookupFailed("DNS did not answer within dns_timeout", timed_out=True)
        return LookupFailed("the DNS server failed")

    async def _ask_server(self, server: _Server, name: str, client: str, deadline: float) -> Answer | None:
        kinds = [A, AAAA] if self._config.ask_for_ipv6 else [A]
        queries = [asyncio.create_task(self._ask_family(server, name, kind, client)) for kind in kinds]
        now = asyncio.get_running_loop().time
        try:
            await _wait(queries, lambda: _found(queries), deadline)
            if ipv4 := [address for answer in _answers(queries[:1]) for address in answer.addresses]:
                await _wait(queries, lambda: False, min(deadline, now() + _WAIT_FOR_IPV6))
            # If no IPv4 address with a route has come, wait for the other family as long as glibc would. IPv6
            # alone is useless on most networks, and IPv4 alone on a few.
            if not all(query.done() for query in queries) and not any(map(_has_route, ipv4)):
                await _wait(queries, lambda: False, min(deadline, now() + 3 * self._config.timeout))
            answers = _answers(queries)
        finally:
            for query in queries:
                query.cancel()
        whole = len(answers) == len(queries)
        if not (found := [answer for answer in reversed(answers) if answer.addresses]):
            return Answer(final=any(answer.final for answer in answers)) if whole else None
        # IPv6 and IPv4 addresses alternate (RFC 8305), so a family that does not work delays only one try.
        turns = zip_longest(*(answer.addresses for answer in found))
        addresses = tuple(dict.fromkeys(each for turn in turns for each in turn if each is not None))
        return Answer(addresses, min(answer.ttl for answer in found) if whole else 0)

    async def _ask_family(self, server: _Server, name: str, kind: int, client: str) -> Answer | None:
        from egressguard.core.resolver.replies import read_reply

        query = question(name, kind, self._config.edns)
        for _ in range(self._config.attempts):
            try:
                if not self._config.use_tcp:
                    reply = await self._udp.exchange(server.address, query, client, self._waits())
                if self._config.use_tcp or is_truncated(reply):
                    reply = await self._tcp.exchange(server.address, query, client, repeat(None))
            except OSError:
                continue
            server.replies += 1
            server.silent = False
            if answer := read_reply(reply, kind):
                return answer
        return None

    def _waits(self) -> Iterator[float]:
        wait = self._first_try
        while True:
            yield wait
            wait = min(1.5 * wait, self._config.timeout)


def _answers(tasks: Sequence[_Asking]) -> list[Answer]:
    return [answer for task in tasks if task.done() and (answer := task.result())]


def _settled(tasks: Sequence[_Asking]) -> bool:
    return any(answer.final for answer in _answers(tasks))


def _found(tasks: Sequence[_Asking]) -> bool:
    return any(answer.addresses for answer in _answers(tasks))


async def _wait(tasks: Sequence[_Asking], enough: Callable[[], bool], until: float | None = None) -> None:
    """Return once `enough()` is true, every task is done, or the loop's clock has reached `until`."""
    while not enough() and (pending := [task for task in tasks if not task.done()]):
        timeout = None if until is None else until - asyncio.get_running_loop().time()
        if timeout is not None and timeout <= 0:
            return
        await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def _has_route(address: Address) -> bool:
    """Connecting a UDP socket only consults the routing table. Nothing is sent."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))
    except OSError:
        return False
    return True
