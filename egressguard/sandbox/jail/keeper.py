"""Looking after the shared folders that have no overlay: while the jail runs, and when it has ended.

The keeper is a process that only waits. If `run` is killed, it does what `run` would have done at the end.
"""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from egressguard.sandbox.jail import kernel
from egressguard.sandbox.jail.repeating import repeating
from egressguard.sandbox.layer.finishing import afterword, finish, sync_live
from egressguard.sandbox.layer.store import Layer
from egressguard.sandbox.layer.sweep import disarm


@contextmanager
def kept(layer: Layer, first_process: int, notes: list[str]) -> Iterator[None]:
    """Forks, so no thread may be running. It ends the jail, and adds to `notes` what to tell the user."""
    jail, run = kernel.hold_process(first_process), kernel.hold_process(os.getpid())
    if not (pid := os.fork()):
        _keep(layer, jail, run)
    jobs = (
        lambda: notes.extend(disarm(layer, deep=False)),
        lambda: notes.extend(sync_live(layer)),
        lambda: notes.extend(disarm(layer, deep=True)),
    )
    try:
        with repeating(*jobs, share=0.05):
            yield
    finally:
        _end(jail)
        # `afterword` tries again, and tells of a failure.
        with suppress(OSError):
            notes.extend(finish(layer))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _end(jail: int) -> None:
    """The kernel reports the end of a first process only when all others in its namespace have ended."""
    with suppress(ProcessLookupError):
        kernel.kill_held(jail)
    select.select([jail], [], [])


def _keep(layer: Layer, jail: int, run: int) -> NoReturn:
    try:
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        # Whoever reads the output of `run` must not wait for us.
        for handle in set(map(int, os.listdir("/proc/self/fd"))) - {jail, run, layer.lock_handle}:
            with suppress(OSError):
                os.close(handle)
        select.select([run], [], [])
        _end(jail)
        list(afterword(Layer.load(layer.state, layer.name)))
    finally:
        os._exit(0)
