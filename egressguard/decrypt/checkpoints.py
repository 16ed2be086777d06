"""How code that decodes, parses, searches or filters a message lets itself be paused and stopped.

That code is ordinary and synchronous. In a guard it runs as a job of `decrypt/work.py`, which can pause it
or end it at each `checkpoint`. So every loop whose length the sender of a message chooses needs a checkpoint.
Outside a job, these functions do nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Protocol


class Job(Protocol):
    def checkpoint(self) -> None: ...

    def parsing(self, size: int) -> AbstractContextManager[None]: ...


current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)


def checkpoint() -> None:
    if job := current_job.get():
        job.checkpoint()


def with_checkpoints[T](items: Iterable[T]) -> Iterator[T]:
    for item in items:
        checkpoint()
        yield item


def parsing(size: int) -> AbstractContextManager[None]:
    """Wait for room to hold a document of `size` bytes in parsed form, which can take forty times as much."""
    job = current_job.get()
    return job.parsing(size) if job else nullcontext()
