"""Noticing a named pipe that a program outside opens in a shared folder while the run lasts.

Not every new pipe is hidden, since the jail makes its own. The kernel keeps no list of them as it does of
sockets, so the descriptors of the programs outside are looked through.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.jail.survey import walk
from egressguard.jail.view import View

# Where the kernel keeps a process that opens a pipe until the other end comes. It has no descriptor yet.
_WAITING = ("wait_for_partner", "fifo_open")


class PipeWatch:
    """`namespace` is the jail's mount namespace, by which its own processes are known."""

    def __init__(self, view: View, namespace: int, hide: Callable[[Path], object]) -> None:
        self._view, self._jail, self._hide = view, os.fstat(namespace), hide
        self._waiting: set[str] = set()

    def look(self) -> None:
        for path in map(Path, self._in_use_outside()):
            if self._view.visible(path) and not self._view.in_overlay(path):
                self._hide(path)

    def _in_use_outside(self) -> Iterator[str]:
        waiting, shared = set(), tuple(map(str, self._view.asked))
        for process in (f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):
                if os.path.samestat(os.stat(f"{process}/ns/mnt"), self._jail):
                    continue
                for handle in os.scandir(f"{process}/fd"):
                    with suppress(OSError):
                        if (name := os.readlink(handle)).startswith(shared) and _is_pipe(name):
                            yield name
                if Path(process, "wchan").read_text() in _WAITING:
                    waiting.add(process)
        # Nothing tells which pipe it waits for.
        if waiting - self._waiting:
            for entry in walk(self._view.asked):
                if not (entry.is_file(follow_symlinks=False) or entry.is_symlink()) and _is_pipe(entry.path):
                    yield entry.path
        self._waiting = waiting


def _is_pipe(name: str) -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.lstat(name).st_mode)
    return False
