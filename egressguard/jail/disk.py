"""Stopping the jail before it fills a disk.

This catches accidents. It is no defence against an attack, since one call can take all of the free space.
"""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.jail import JailError

_RESERVE = 2 * 10**9
# A disk is looked at again by the time that it could be full, if it took this many bytes a second.
_FASTEST = 4 * 10**9
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


def _free(handle: int) -> int:
    status = os.fstatvfs(handle)
    return status.f_bavail * status.f_frsize


class DiskWatch:
    """Watches the file systems that hold `places`."""

    def __init__(self, places: Iterable[Path], cleanup: ExitStack) -> None:
        self._disks: dict[int, tuple[Path, int, int]] = {}
        # When `check` next has work to do, by `time.monotonic`.
        self.due = 0.0
        for place in places:
            with suppress(OSError):
                if (device := place.stat().st_dev) not in self._disks:
                    # A descriptor still leads to the same disk after the jail has renamed a folder.
                    cleanup.callback(os.close, handle := os.open(place, os.O_PATH))
                    # On a disk that is nearly full already, a run may still use most of what is left.
                    reserve = min(_RESERVE, _free(handle) // 4)
                    self._disks[device] = (place.resolve(), handle, reserve)

    def check(self) -> None:
        """Raises JailError if a disk is nearly full."""
        if time.monotonic() < self.due:
            return
        pause = _LONGEST_PAUSE
        for place, handle, reserve in self._disks.values():
            with suppress(OSError):
                if (free := _free(handle)) < reserve:
                    raise JailError(
                        f"the command was stopped, because the disk that holds {place} is nearly full: "
                        f"{free // 10**6} MB are left. Free some space before you run it again."
                    )
                pause = min(pause, (free - reserve) / _FASTEST)
        self.due = time.monotonic() + max(pause, _SHORTEST_PAUSE)
