"""Looking after the shared folders that have no overlay: while the jail runs, and when it has ended.

The keeper is a process that only waits. If `run` is killed, it does what `run` would have done at the end.
"""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from egressguard.sandbox.jail import kernel
from egressguard.sandbox.jail.plan import Plan
from egressguard.sandbox.layer.finishing import LiveSync, afterword, finish
from egressguard.sandbox.layer.store import Layer


@contextmanager
def kept(plan: Plan, first_process: int, notes: list[str]) -> Iterator[None]:
    """Forks, so no thread may be running. It ends the jail, and adds to `notes` what to tell the user."""
    with ExitStack() as cleanup:
        jail, run = kernel.hold_process(first_process), kernel.hold_process(os.getpid())
        if not (pid := os.fork()):
            _keep(plan, jail, run)
        cleanup.callback(os.waitpid, pid, 0)
        cleanup.callback(os.kill, pid, signal.SIGKILL)
        sync = LiveSync(plan.layer, notes)
        sync.start()
        try:
            yield
        finally:
            _end(jail)
            sync.stop()
            notes += plan.set_impostors_aside()
            # `afterword` tries again, and tells of a failure.
            with suppress(OSError):
                notes.extend(finish(plan.layer))


def _end(jail: int) -> None:
    """The kernel reports the end of a first process only when all others in its namespace have ended."""
    with suppress(ProcessLookupError):
        kernel.kill_held(jail)
    select.select([jail], [], [])


def _keep(plan: Plan, jail: int, run: int) -> NoReturn:
    try:
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        # Whoever reads the output of `run` must not wait for us.
        for handle in set(map(int, os.listdir("/proc/self/fd"))) - {jail, run, plan.layer.lock_handle}:
            with suppress(OSError):
                os.close(handle)
        select.select([run], [], [])
        _end(jail)
        list(plan.set_impostors_aside())
        list(afterword(Layer.load(plan.files.state, plan.layer.name)))
    finally:
        os._exit(0)
