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
_SECONDS_BETWEEN_LOOKS = 1


def _free(handle: int) -> int:
    status = os.fstatvfs(handle)
    return status.f_bavail * status.f_frsize


class DiskWatch:
    """Watches the file systems that hold `places`."""

    def __init__(self, places: Iterable[Path], cleanup: ExitStack) -> None:
        self._disks: dict[int, tuple[Path, int, int]] = {}
        self._due = 0.0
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
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        for place, handle, reserve in self._disks.values():
            with suppress(OSError):
                if (free := _free(handle)) < reserve:
                    raise JailError(
                        f"the command was stopped, because the disk that holds {place} is nearly full: "
                        f"{free // 10**6} MB are left. Free some space before you run it again."
                    )
