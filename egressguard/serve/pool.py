"""The supervisor's workers: starting them, replacing one that ends or hangs, and retiring the old ones."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from egressguard.core.net.tasks import start
from egressguard.limits.counts import ROWS, Row, Table
from egressguard.serve.forking import fork_worker
from egressguard.serve.link import Link
from egressguard.serve.messages import (
    AdoptPolicy,
    CatchUp,
    Request,
    Result,
    Retire,
    SendReport,
    Serving,
    ToWorker,
)
from egressguard.serve.saved import SavedWorker
from egressguard.serve.worker import UNSUPERVISED, Assignment

logger = logging.getLogger(__name__)

# A worker that ends sooner than this is replaced after a pause, which doubles each time.
_STEADY_SECONDS = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
# A worker that dies takes at most this much of its counting with it.
_REPORT_SECONDS = 1
# Nobody waits for the report of a worker that has been silent for _LATE_SECONDS. After _SILENT_SECONDS, the
# worker is killed.
_LATE_SECONDS, _SILENT_SECONDS = 2, 30
# To adopt a policy, a worker gets _ADOPT_SECONDS, and one more second for every _ADOPT_BYTES of its text.
_ADOPT_SECONDS, _ADOPT_BYTES = 10, 50_000


@dataclass(slots=True, eq=False)
class Member:
    """The supervisor's record of one worker."""

    pid: int
    # Its row in the shared table of connections.
    row: int
    # A worker from before a restart is old. It is not replaced when it ends.
    old: bool
    ready: bool = False
    started: float = field(default_factory=time.monotonic)
    # The pause before this worker was started in place of one that had ended.
    pause: float = 0.0
    link: Link = field(init=False)
    # The last policy that it was sent, or started with. The lock is held until it has confirmed that.
    policy: AdoptPolicy | None = None
    adopting: asyncio.Lock = field(default_factory=asyncio.Lock)
    # From its latest report.
    log_writable: bool = True
    transfers: int = 0


# Handles what a worker asks of the supervisor itself.
type WorkerHandler = Callable[[Member, Request], Awaitable[Result]]


class Pool:
    def __init__(self, assignment: Assignment, table: Table, handler: WorkerHandler) -> None:
        self.members: list[Member] = []
        # True once all the workers of this supervisor have begun to serve.
        self.all_ready = False
        self._failed = False
        self._changed = asyncio.Event()
        self.stopping = False
        self._assignment = assignment
        self._table = table
        self._handler = handler
        self._policy: AdoptPolicy | None = None
        self._loop = asyncio.get_running_loop()
        self._heartbeat = self._loop.call_later(_REPORT_SECONDS, self._beat)

    @property
    def has_room_for_restart(self) -> bool:
        return len(self.members) + self._assignment.workers <= ROWS

    def start(self) -> None:
        for _ in range(self._assignment.workers):
            self._loop.call_soon(self._fork, 0.0)

    async def started(self) -> bool:
        """Whether all the workers began to serve at the first try."""
        await self.until(lambda: self.all_ready or self._failed)
        return self.all_ready

    async def until(self, done: Callable[[], bool]) -> None:
        """Waits until `done` is true. It is called again whenever a worker starts to serve or ends."""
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
        member.policy = self._policy
        member.link = Link(sock, partial(self._handle, member), partial(self._ended, member))
        self.members.append(member)

    async def _handle(self, member: Member, request: Request) -> Result:
        match request:
            case Serving():
                self._mark_ready(member)
            case CatchUp():
                await self._update(member)
            case _:
                return await self._handler(member, request)
        return None

    def _mark_ready(self, member: Member) -> None:
        member.ready = True
        if sum(each.ready and not each.old for each in self.members) == self._assignment.workers:
            self.all_ready = True
            self._changed.set()
            for old in (each for each in self.members if each.old):
                old.link.tell(Retire())

    def _ended(self, member: Member) -> None:
        """A worker's link has closed. It is killed first, so that no connection outlives its count."""
        os.kill(member.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(member.pid, 0)[1])
        member.link.sock.close()
        self.members.remove(member)
        self._table.clear(member.row)
        self._use_rows()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        if status == UNSUPERVISED and not (member.old or self.stopping):
            # A host may have been removed while we were stopped, and requests for it may be waiting.
            self._assignment.control.policy_file.when_current(partial(self._loop.call_soon, self._fork, 0.0))
            self._failed = True
        elif not (member.old or self.stopping):
            steady = time.monotonic() - member.started >= _STEADY_SECONDS
            self._replace(f"worker {member.pid} ended ({how})", None if steady else member.pause)
        elif status not in (0, UNSUPERVISED):
            logger.error("worker %d ended (%s)", member.pid, how)
        self._changed.set()

    def _replace(self, cause: str, last_pause: float | None) -> None:
        pause = 0.0 if last_pause is None else min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, 2 * last_pause))
        logger.error("%s; another starts in %g s", cause, pause)
        self._loop.call_later(pause, self._fork, pause)
        self._failed = True
        self._changed.set()

    def tell(self, request: ToWorker) -> None:
        for member in self.members:
            member.link.tell(request)

    def _beat(self) -> None:
        """Asking for a report also shows each worker that the supervisor is running."""
        self._heartbeat = self._loop.call_later(_REPORT_SECONDS, self._beat)
        for member in list(self.members):
            member.link.silent_seconds += _REPORT_SECONDS
            if member.link.silent_seconds > _SILENT_SECONDS:
                _kill_silent(member, _SILENT_SECONDS)
        self.tell(SendReport(with_open_bytes=False))

    async def collect_reports(self, with_open_bytes: bool) -> None:
        prompt = [each for each in self.members if each.link.silent_seconds <= _LATE_SECONDS]
        if calls := [start(_call(member, SendReport(with_open_bytes))) for member in prompt]:
            await asyncio.wait(calls, timeout=_LATE_SECONDS)

    def send_policy(self, policy: AdoptPolicy) -> list[asyncio.Task[None]]:
        """Each task ends once its worker has this policy or a later one, or is gone."""
        self._policy = policy
        return [start(self._update(member)) for member in self.members]

    async def _update(self, member: Member) -> None:
        """Each worker takes one policy at a time, and skips those that it was too slow for."""
        async with member.adopting:
            if not self._policy or member.policy is self._policy:
                return
            member.policy = self._policy
            call = start(_call(member, member.policy))
            seconds = _ADOPT_SECONDS + len(member.policy.content) // _ADOPT_BYTES
            # Wait a second at a time, so that the time for which Ctrl-Z stopped us all does not count.
            for _ in range(seconds):
                if (await asyncio.wait([call], timeout=1))[0]:
                    return
            _kill_silent(member, seconds)

    def kill(self) -> None:
        self.stopping = True
        self._heartbeat.cancel()
        for member in list(self.members):
            member.link.close()

    def save(self) -> list[SavedWorker]:
        return [SavedWorker(each.pid, each.row, each.link.save()) for each in self.members]

    def restore(self, workers: list[SavedWorker]) -> None:
        for saved in workers:
            self._join(
                Member(saved.pid, saved.row, old=True, ready=True), socket.socket(fileno=saved.link.fd)
            )
        # The links are restored once all workers have joined, because handling one worker's message may send
        # a message to all of them.
        for member, saved in zip(list(self.members), workers, strict=True):
            member.link.restore(saved.link)


async def _call(member: Member, request: ToWorker) -> None:
    """Returns with the worker's reply, or when the worker is gone."""
    with suppress(ConnectionError):
        await member.link.call(request)


def _kill_silent(member: Member, seconds: int) -> None:
    logger.error("worker %d has not answered for %d s, so it is killed", member.pid, seconds)
    member.link.close()
