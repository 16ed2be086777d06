"""The guard's end of its socket to `egressguard.Sandbox`: decisions go out, and restrictions come in.

A decision is sent before its request is answered, and does not pass through the log. So a sandbox cannot hide
one by flooding the log or by filling its disk. Each line that is sent is a record, or else the answer to a
restriction: a JSON string that is empty, or says why nothing was changed.
"""

import asyncio
import socket
from collections.abc import Collection
from contextlib import suppress

from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.model import Mode
from egressguard.core.policy.patterns import Pattern, show
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.signers import TokenHosts, read_token_host
from egressguard.log import record
from egressguard.policy_file.sorted_patterns import SortedPatterns
from egressguard.serve.encoding import decode, encode
from egressguard.serve.guard import Guard


class Harness:
    """Must be made inside the running loop, before the guard takes a connection."""

    def __init__(self, guard: Guard, handle: int) -> None:
        self._guard = guard
        # It blocks, so the guard waits for a harness that falls behind, and drops nothing.
        self._socket = socket.socket(fileno=handle)
        self._socket.set_inheritable(False)
        self._unfinished = b""
        self._earlier: list[list[Pattern]] = []
        self._task: asyncio.Task[None] | None = None
        guard.recorder.copy_to = lambda decision: self._send(record.encode(decision))
        asyncio.get_running_loop().add_reader(handle, self._hear)

    def _send(self, line: bytes) -> None:
        # If the harness has gone, its sandbox is about to end too.
        with suppress(ConnectionError):
            self._socket.sendall(line)

    def _hear(self) -> None:
        """The harness waits for each answer before it sends another line."""
        piece = b""
        with suppress(ConnectionError):
            piece = self._socket.recv(64 * 1024)
        self._unfinished += piece
        if not piece:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
        elif piece.endswith(b"\n"):
            line, self._unfinished = self._unfinished, b""
            self._task = asyncio.create_task(self._answer(decode(line, list[str])))

    async def _answer(self, hosts: list[str]) -> None:
        try:
            await self._restrict(hosts)
        except BadValue as error:
            self._send(encode(str(error)))
        else:
            self._send(encode(""))

    async def _restrict(self, hosts: list[str]) -> None:
        guard = self._guard
        patterns = [read_token_host(host)[0] for host in hosts]
        for reachable in (*self._earlier, *self._policy_bounds()):
            _require_overlap(patterns, reachable)
        self._earlier.append(patterns)
        # A request must pass every restriction, so a later one cannot give anything back.
        guard.gate.restrictions.append(TokenHosts(hosts))
        guard.recorder.write(record.event_record("restrict", allow=hosts))
        async with guard.applying:
            # As after a reload, this closes what is now forbidden, and releases what waits for an answer.
            await guard.traffic.adopt(guard.policy, lambda: None)

    def _policy_bounds(self) -> list[list[Pattern]]:
        """The policy's hosts, unless report mode or a person's answer can let others through."""
        policy = self._guard.policy
        if self._guard.asking or any(scope.mode is Mode.REPORT for scope in policy.scopes):
            return []
        return [[rule.pattern for rule in policy.rules]]


def _require_overlap(wanted: Collection[Pattern], reachable: Collection[Pattern]) -> None:
    """Only finds the caller's mistakes. A host that passes here is still judged by the policy."""
    above, below = HostIndex(dict.fromkeys(reachable, True)), SortedPatterns(reachable)
    for pattern in wanted:
        if not (pattern in reachable or above.wider_than(pattern) or below.under(pattern)):
            raise BadValue(
                f"the sandbox cannot reach {show(pattern)} now, and a restriction only takes hosts away",
                "Nothing was changed",
            )
