"""Writing a policy file so that no reader sees half of it and no writer's change is lost."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES, EAGAIN, EPERM
from pathlib import Path

_LONGEST_WAIT = 60


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other editors out. The lock is on the folder, because the file itself is replaced."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not _try_lock(folder):
            if time.monotonic() > deadline:
                raise OSError(EAGAIN, "another program keeps its folder locked")
            time.sleep(0.02)
        yield
    finally:
        os.close(folder)


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def replace(path: Path, old: bytes, new: bytes) -> None:
    """Swap in `new` with the same owner, mode and attributes. `path` is not a link. Raises OSError."""
    if not os.access(path, os.W_OK):
        raise OSError(EACCES, "it is read-only")
    with _staged(path, new) as fresh:
        wanted, made = path.stat(), fresh.stat()
        if (wanted.st_uid, wanted.st_gid) != (made.st_uid, made.st_gid):
            try:
                os.chown(fresh, wanted.st_uid, wanted.st_gid)
            except PermissionError:
                raise OSError(EPERM, "its owner or group would change; run this as its owner") from None
        shutil.copystat(path, fresh)
        os.utime(fresh)
        # A text editor takes no lock.
        if path.read_bytes() != old:
            raise OSError(EAGAIN, "someone else has just saved it; try again")
        fresh.replace(path)


def create(path: Path, data: bytes) -> None:
    """Raises FileExistsError rather than overwrite anything, or follow a link."""
    with path.open("xb") as file:
        try:
            file.write(data)
            file.flush()
        except OSError:
            path.unlink()
            raise


@contextmanager
def _staged(path: Path, data: bytes) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".egressguard-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
