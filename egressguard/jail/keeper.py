"""Looking after the shared folders that have no overlay: while the jail runs, and when it has ended.

The keeper is a process that only waits. If `run` is killed, it does what `run` would have done at the end.
"""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from egressguard.guest.layer import files
from egressguard.guest.layer.finishing import afterword, finish, sync_live
from egressguard.guest.layer.store import Layer
from egressguard.guest.layer.sweep import disarm
from egressguard.jail import kernel
from egressguard.jail.repeating import repeating


class _Originals:
    """What the search skips, as a mount keeps it from the jail. Deleting it outside takes the mount away."""

    def __init__(self, layer: Layer) -> None:
        paths = set(map(Path, (*layer.facts.markers, *layer.facts.repositories, *layer.facts.hooks)))
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        # A pattern for --hide can match thousands of folders. The jail has its own limit by now.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # Held open, so that no new folder can get the same inode number.
        self.handles = {
            path: kernel.open_path(path)
            for path in paths.union(map(Path, layer.facts.closed))
            if paths.isdisjoint(path.parents) and layer.is_direct(path) and files.status(path)
        }

    def check(self, layer: Layer) -> None:
        for path, handle in list(self.handles.items()):
            with suppress(OSError):
                if not ((now := files.status(path)) and os.path.samestat(now, os.fstat(handle))):
                    del self.handles[path]
                    layer.forget(path)


@contextmanager
def kept(layer: Layer, first_process: int, notes: list[str]) -> Iterator[None]:
    """Forks, so no thread may be running. It ends the jail, and adds to `notes` what to tell the user."""
    jail, run = kernel.hold_process(first_process), kernel.hold_process(os.getpid())
    originals = _Originals(layer)
    if not (pid := os.fork()):
        _keep(layer, originals, jail, run)

    def sync() -> None:
        originals.check(layer)
        notes.extend(sync_live(layer))

    jobs = (
        lambda: notes.extend(disarm(layer, deep=False)),
        sync,
        lambda: notes.extend(disarm(layer, deep=True)),
    )
    try:
        with repeating(*jobs, share=0.05):
            yield
    finally:
        _end(jail)
        originals.check(layer)
        # `afterword` tries again, and tells of a failure.
        with suppress(OSError):
            notes.extend(finish(layer))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _end(jail: int) -> None:
    """The kernel reports the end of a first process only when all others in its namespace have ended."""
    kernel.kill_held(jail)
    kernel.wait_for_end(jail)


def _keep(layer: Layer, originals: _Originals, jail: int, run: int) -> NoReturn:
    try:
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        # Whoever reads the output of `run` must not wait for us.
        kernel.close_all_but([jail, run, layer.lock_handle, *originals.handles.values()])
        kernel.wait_for_end(run)
        _end(jail)
        layer = Layer.load(layer.state, layer.name)
        if not layer.facts.swept:
            originals.check(layer)
        list(afterword(layer))
    finally:
        os._exit(0)
