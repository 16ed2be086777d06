"""The rotated files of a decision log: their names, compression and the disk budget."""

import fcntl
import gzip
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

_ROTATED = re.compile(r"\.[0-9]{8}T[0-9]{6}\.[0-9]{6}Z(?:\.gz)?")


def rotated_name(log: Path) -> Path:
    return log.with_name(f"{log.name}.{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")


def rotated_files(log: Path) -> list[Path]:
    """Oldest first. While a file is being compressed it may be listed both with and without `.gz`."""
    return sorted(
        path
        for path in log.parent.iterdir()
        if path.name.startswith(log.name)
        and _ROTATED.fullmatch(path.name, len(log.name))
        and path.is_file()
        and not path.is_symlink()
    )


def _open_no_link(name: str, flags: int) -> int:
    """In a folder that a sandbox can write, a planted link would have us copy a secret for it."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def compress(log: Path) -> bool:
    """Compress every rotated file that no guard still writes to. Returns whether none is left."""
    finished = True
    for path in rotated_files(log):
        if path.suffix == ".gz":
            continue
        with suppress(FileNotFoundError), open(path, "rb", opener=_open_no_link) as plain:
            try:
                # Each writer holds a shared lock for as long as it has the file open.
                fcntl.flock(plain, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                finished = False
                continue
            mode = path.stat().st_mode & 0o777
            partial = path.with_name(f".{path.name}.partial")
            partial.unlink(missing_ok=True)
            try:
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as packed:
                    with gzip.GzipFile("", "wb", 3, packed) as writer:
                        shutil.copyfileobj(plain, writer, 256 * 1024)
                    packed.flush()
                    os.fsync(packed.fileno())
                partial.replace(path.with_name(f"{path.name}.gz"))
            finally:
                partial.unlink(missing_ok=True)
            path.unlink()
    return finished


def enforce_budget(log: Path, budget: int) -> Iterator[tuple[str, int]]:
    """Delete the oldest rotated files until the log fits. Yields the name and size of each."""
    sizes = {}
    for path in (*rotated_files(log), log):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    total = sum(sizes.values())
    for path, size in sizes.items():
        if total <= budget or path == log:
            return
        total -= size
        with suppress(FileNotFoundError):
            path.unlink()
            yield path.name, size
