"""The supervisor's workers: starting them, replacing one that ends or hangs, and retiring the old ones."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from egressguard.gate.counts import ROWS, Row, Table
from egressguard.net.tasks import start
from egressguard.service.forking import fork_worker
from egressguard.service.link import Handlers, Link
from egressguard.service.worker import Assignment

logger = logging.getLogger(__name__)

# A worker that ends sooner than this is replaced after a pause, which doubles each time.
_STEADY_SECONDS = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


@dataclass(slots=True, eq=False)
class Member:
    pid: int
    row: int
    # From before a restart. It is not replaced.
    old: bool
    ready: bool = False
    started: float = field(default_factory=time.monotonic)
    # How long its predecessor's end was followed by no worker.
    pause: float = 0.0
    link: Link = field(init=False)
    # From its latest report.
    log_writable: bool = True
    transfers: int = 0


class Pool:
    def __init__(self, assignment: Assignment, table: Table, handlers: Callable[[Member], Handlers]) -> None:
        self.members: list[Member] = []
        # Whether the new workers have all served.
        self.all_ready = False
        self._failed = False
        self._changed = asyncio.Event()
        self.stopping = False
        self._assignment = assignment
        self._table = table
        self._handlers = handlers
        self._loop = asyncio.get_running_loop()

    @property
    def has_room_for_restart(self) -> bool:
        return len(self.members) + self._assignment.workers <= ROWS

    def start(self) -> None:
        for _ in range(self._assignment.workers):
            self._loop.call_soon(self._fork, 0.0)

    async def started(self) -> bool:
        """Whether all the workers came to serve at the first try."""
        await self.until(lambda: self.all_ready or self._failed)
        return self.all_ready

    async def until(self, done: Callable[[], bool]) -> None:
        """`done` is about which workers there are."""
        while not done():
            self._changed.clear()
            await self._changed.wait()

    def _fork(self, pause: float) -> None:
        if self.stopping:
            return
        row = min(set(range(ROWS)) - {member.row for member in self.members})
        self._use_rows(row)
        try:
            pid, sock = fork_worker(self._assignment, Row(self._table, row))
        except OSError as error:
            self._replace(f"a worker cannot be started ({error.strerror})", pause)
        else:
            self._join(Member(pid, row, old=False, pause=pause), sock)

    def _use_rows(self, *more: int) -> None:
        self._table.use_rows(max([-1, *more, *(member.row for member in self.members)]) + 1)

    def _join(self, member: Member, sock: socket.socket) -> None:
        handlers: Handlers = {"ready": partial(self._is_ready, member), **self._handlers(member)}
        member.link = Link(sock, handlers, partial(self._ended, member))
        self.members.append(member)

    def _is_ready(self, member: Member) -> None:
        member.ready = True
        if sum(each.ready and not each.old for each in self.members) == self._assignment.workers:
            self.all_ready = True
            self._changed.set()
            for old in (each for each in self.members if each.old):
                old.link.tell("retire")

    def _ended(self, member: Member) -> None:
        """Its link has closed. Its counts go only once its connections are surely gone too."""
        os.kill(member.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(member.pid, 0)[1])
        member.link.sock.close()
        self.members.remove(member)
        self._table.clear(member.row)
        self._use_rows()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        if not (member.old or self.stopping):
            steady = time.monotonic() - member.started >= _STEADY_SECONDS
            self._replace(f"worker {member.pid} ended ({how})", None if steady else member.pause)
        elif status:
            logger.error("worker %d ended (%s)", member.pid, how)
        self._changed.set()

    def _replace(self, cause: str, last_pause: float | None) -> None:
        pause = 0.0 if last_pause is None else min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, 2 * last_pause))
        logger.error("%s; another starts in %g s", cause, pause)
        self._loop.call_later(pause, self._fork, pause)
        self._failed = True
        self._changed.set()

    def tell(self, what: str, *arguments: object) -> None:
        for member in self.members:
            member.link.tell(what, *arguments)

    def call(self, what: str, *arguments: object) -> dict[asyncio.Task[None], Member]:
        """Each task ends with its worker's reply, or with the worker."""

        async def call(member: Member) -> None:
            with suppress(ConnectionError):
                await member.link.call(what, *arguments)

        return {start(call(member)): member for member in self.members}

    async def demand(self, seconds: int, what: str, *arguments: object) -> None:
        """Return once each worker has done it or is gone. One that takes too long is killed."""
        calls = self.call(what, *arguments)
        # In steps, so that the time for which Ctrl-Z stopped us all does not count.
        for _ in range(seconds):
            if not calls or not (await asyncio.wait(calls, timeout=1))[1]:
                return
        for member in [member for call, member in calls.items() if not call.done()]:
            logger.error("worker %d has not answered for %d s, so it is killed", member.pid, seconds)
            member.link.close()

    def kill(self) -> None:
        self.stopping = True
        for member in list(self.members):
            member.link.close()

    def save(self) -> Iterator[list[Any]]:
        return ([each.pid, each.row, each.link.sock.fileno(), *each.link.save()] for each in self.members)

    def restore(self, saved: list[list[Any]]) -> None:
        for pid, row, fd, *_ in saved:
            self._join(Member(pid, row, old=True, ready=True), socket.socket(fileno=fd))
        for member, (*_, unread, unsent) in zip(list(self.members), saved, strict=True):
            member.link.restore(unread, unsent)
