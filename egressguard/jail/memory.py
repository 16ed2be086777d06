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


def folder_sizes(folders: Sequence[Path]) -> dict[Path, int]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shares = {folder: _SHARES[folder] for folder in folders if folder in _SHARES}
    others = [folder for folder in folders if folder not in shares]
    shares |= {folder: (_ALL_TOGETHER - sum(shares.values())) / len(others) for folder in others}
    return {folder: int(memory * share) for folder, share in shares.items()}


def resize(folder: Path, size: int) -> None:
    """Call it in the jail's mount namespace. Raises JailError."""
    try:
        kernel.reconfigure(folder, size=size, nr_inodes=size // _BYTES_FOR_EACH_FILE)
    except OSError as error:
        raise JailError(f"cannot limit the size of the jail's in-memory folders: {error.strerror}.") from None
