"""Bounding the jail's in-memory folders. By default the kernel lets each tmpfs take half of the memory."""

import os
from collections.abc import Sequence
from pathlib import Path

from egressguard.jail import JailError, kernel

# As parts of the machine's memory. The root holds /tmp and the home folder, and /dev holds /dev/shm.
_SHARES = {Path("/"): 1 / 4, Path("/dev"): 1 / 16}
_ALL_TOGETHER = 1 / 3
# An empty file takes about 1 KB of the kernel's memory, which the size of a tmpfs does not count.
_BYTES_FOR_EACH_FILE = 8192


def _sizes(folders: Sequence[Path]) -> dict[Path, int]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shares = {folder: _SHARES[folder] for folder in folders if folder in _SHARES}
    others = [folder for folder in folders if folder not in shares]
    shares |= {folder: (_ALL_TOGETHER - sum(shares.values())) / len(others) for folder in others}
    return {folder: int(memory * share) for folder, share in shares.items()}


def bound_folders(folders: Sequence[Path], namespace: int) -> None:
    """Resizes each tmpfs in the jail's mount namespace, before the command starts. Raises JailError.

    Bubblewrap cannot give a size to the root or to /dev. A child does the work, because a process that has
    entered the jail's namespaces cannot leave them.
    """
    sizes = _sizes(folders)
    if not (child := os.fork()):
        status = 255
        try:
            kernel.enter(namespace, os.CLONE_NEWNS)
            for folder, size in sizes.items():
                kernel.reconfigure(folder, size=size, nr_inodes=size // _BYTES_FOR_EACH_FILE)
            status = 0
        except OSError as error:
            status = error.errno or status
        finally:
            os._exit(status)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise JailError(f"cannot limit the size of the jail's in-memory folders: {os.strerror(status)}.")
