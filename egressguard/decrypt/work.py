"""The one bound on the processor time and the memory that looking into a message may take.

All decompressing, parsing, searching and filtering of a message runs through the `Work` of that message.

- It runs in turns of about a millisecond, and all of a client's messages share one turn in each round.
- Its processor time is added up, and it is ended with a refusal past the limit `work_time`.
- It is ended as soon as nobody wants its result.
- Only a few documents are in parsed form at once.

A job is a greenlet, so that it can pause inside a library's parser. No other thread is involved.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from greenlet import getcurrent, greenlet

from egressguard.core.net.pacing import TURN_SECONDS, Pacer
from egressguard.core.net.tasks import drop_tracebacks, start
from egressguard.decrypt.checkpoints import current_job

# A message earns another `work_time` for each megabyte that arrives, so a stream may be of any length.
_BYTES_THAT_EARN = 1_000_000
# Each piece has a cost of its own, however short it is.
_BYTES_FOR_A_PIECE = 100
# One job may take this many times `work_time`, whatever its message has earned, since others may wait for it.
_LONGEST_JOB = 5
_CHECK_SECONDS = 0.02
_LARGE_DOCUMENT = 1024 * 1024


class ParserSlots:
    """Bounds the memory of parsed documents. Clients get a slot in the order in which they asked."""

    def __init__(self) -> None:
        self.small = asyncio.Semaphore(4)
        self.large = asyncio.Semaphore(1)


class Work:
    """The work on one request or one response. It runs one job at a time."""

    def __init__(
        self,
        work_time: float,
        pacer: Pacer,
        slots: ParserSlots,
        too_much: Callable[[], Exception],
        check: Callable[["Work"], None] | None,
    ) -> None:
        """`too_much` makes the error for the bound. `check` raises if the work is no longer wanted."""
        self.pacer = pacer
        self.slots = slots
        # Seconds of processor time.
        self.spent = 0.0
        self.allowed = work_time
        self._work_time = work_time
        self._too_much = too_much
        self._check = check
        self._check_at = time.monotonic() + _CHECK_SECONDS
        self._task: asyncio.Task[Any] | None = None

    def earn(self, size: int) -> None:
        """A piece of the message has arrived. `size` is as it was sent, never as it is decoded."""
        self.allowed += self._work_time * (size + _BYTES_FOR_A_PIECE) / _BYTES_THAT_EARN

    async def run[T](self, function: Callable[[], T]) -> T:
        """If the caller is cancelled, the job goes on until `finish` or `close`."""
        task = self._task = start(self._run(_Job(self, function)))
        await self.finish()
        result: T = task.result()
        return result

    async def finish(self) -> None:
        """Wait for the job that is under way, if there is one, and raise what it raised."""
        if task := self._task:
            if not task.done():
                await asyncio.wait([task])
            self._task = None
            task.result()

    def close(self) -> None:
        task, self._task = self._task, None
        if task and not task.cancel() and not task.cancelled():
            drop_tracebacks(task.exception())

    async def _run(self, job: "_Job") -> Any:
        most = self.spent + _LONGEST_JOB * self._work_time
        try:
            while not job.greenlet.dead:
                await job.wait_for_slots()
                # Other clients may be waiting for its slot, so a job that has one does not queue behind its
                # own client's other jobs. A client has only one such job.
                pacer = self.pacer.of_parser() if job.has_slot else self.pacer
                await pacer.wait()
                if self._check and time.monotonic() >= self._check_at:
                    self._check(self)
                    self._check_at = time.monotonic() + _CHECK_SECONDS
                if self.spent > min(self.allowed, most):
                    raise self._too_much()
                # The thread's own clock, so that a busy machine does not make a message look expensive.
                began = time.thread_time()
                try:
                    job.take_turn()
                finally:
                    spent = time.thread_time() - began
                    self.spent += spent
                    pacer.spent += spent
            return job.result
        finally:
            job.end()


class _Job:
    def __init__(self, work: Work, function: Callable[[], object]) -> None:
        self.result: object = None
        self.greenlet = greenlet(self._main)
        self._work = work
        self._function = function
        self._loop = getcurrent()
        self._turn_ends = 0.0
        self._wanted: list[asyncio.Semaphore] = []
        self._held: list[asyncio.Semaphore] = []

    def _main(self) -> None:
        # Each greenlet has context variables of its own.
        current_job.set(self)
        try:
            self.result = self._function()
        finally:
            current_job.set(None)

    @property
    def has_slot(self) -> bool:
        return bool(self._held)

    def take_turn(self) -> None:
        self._turn_ends = time.perf_counter() + TURN_SECONDS
        self.greenlet.switch()

    def checkpoint(self) -> None:
        if time.perf_counter() > self._turn_ends:
            self._loop.switch()

    @contextmanager
    def parsing(self, size: int) -> Iterator[None]:
        """A client asks for one slot at a time, so its many requests never queue ahead of another's."""
        slots = self._work.slots
        self._wanted = [self._work.pacer.parser, slots.large if size > _LARGE_DOCUMENT else slots.small]
        try:
            self._loop.switch()
            yield
        finally:
            while self._held:
                self._held.pop().release()

    async def wait_for_slots(self) -> None:
        while self._wanted:
            await self._wanted[0].acquire()
            self._held.append(self._wanted.pop(0))

    def end(self) -> None:
        """Unwind a job that is still paused, which frees what it holds."""
        if not self.greenlet.dead:
            self.greenlet.throw()
