"""Starting and waking a task, stopping one with an error of our choice, and freeing what an error holds."""

import asyncio
from collections.abc import Coroutine
from types import TracebackType
from typing import Any


def start[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run the coroutine at once, up to its first wait. If it never waits, it costs no turn of the loop."""
    return asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)


def drop_tracebacks(error: BaseException | None) -> None:
    """Call this once an error has been dealt with.

    A traceback's frames often refer back to the error. That cycle would keep their buffers and bodies, which
    no quota counts any longer, until the garbage collector came by.
    """
    while error:
        error.__traceback__ = None
        error = error.__context__


class Signal:
    """Wakes the tasks that are waiting. Unlike the slower `asyncio.Event`, it does not stay set."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    async def wait(self) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class Interrupter:
    """Like `asyncio.timeout`, but the `with` block ends when `interrupt` is called, with the error given."""

    __slots__ = ("_error", "_task")

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._error: BaseException | None = None

    def __enter__(self) -> None:
        self._task, self._error = asyncio.current_task(), None

    def interrupt(self, error: BaseException) -> None:
        """Call it from a callback or another task. The first error counts."""
        if self._task and not self._error:
            self._error = error
            self._task.cancel()

    def watch(self, task: asyncio.Task[Any]) -> None:
        """Interrupt if that task fails."""
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.interrupt(error)

    def __exit__(
        self, kind: type[BaseException] | None, _error: BaseException | None, _trace: TracebackType | None
    ) -> None:
        task, error, self._task, self._error = self._task, self._error, None, None
        if task and error and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise error from None
