"""The rotated files of a decision log: their names, compression and the disk budget."""

import fcntl
import gzip
import os
import re
import shutil
import time
import zlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from egressguard.log import chain

_ROTATED = re.compile(r"\.[0-9]{8}T[0-9]{6}\.[0-9]{6}Z(?:\.gz)?")
_TIME = ".%Y%m%dT%H%M%S.%fZ"
# Within this time of a rotation, every writer that is running has let go of the file.
_LET_GO_SECONDS = 3


def rotated_name(log: Path) -> Path:
    """The name for the next rotated file. It sorts after the others, even if the clock was set back."""
    moment = datetime.now(UTC)
    for newest in rotated_files(log)[-1:]:
        with suppress(ValueError, OverflowError):
            before = datetime.strptime(newest.name[len(log.name) :].removesuffix(".gz"), _TIME)
            moment = max(moment, before.replace(tzinfo=UTC) + timedelta(microseconds=1))
    return log.with_name(log.name + moment.strftime(_TIME))


def move_aside(log: Path, inode: int, overdue: bool) -> bool:
    """Rename the log, if it is still that file. Returns False if another guard may be doing so.

    Two guards that raced could name their files in the wrong order. But any reader of the folder can hold
    its lock, so a file that is `overdue` is renamed regardless.
    """
    folder = os.open(log.parent, os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some network file systems cannot lock a folder.
            if isinstance(error, BlockingIOError) and not overdue:
                return False
        with suppress(FileNotFoundError):
            if log.stat().st_ino == inode:
                log.rename(rotated_name(log))
        return True
    finally:
        os.close(folder)


def rotated_files(log: Path) -> list[Path]:
    """The rotated files, oldest first.

    A file that is being compressed may be listed both with and without `.gz`.
    """
    return sorted(
        path
        for path in log.parent.iterdir()
        if path.name.startswith(log.name)
        and _ROTATED.fullmatch(path.name, len(log.name))
        and path.is_file()
        and not path.is_symlink()
    )


def open_no_link(name: str, flags: int) -> int:
    """An opener that follows no link.

    A sandbox could plant a link in the folder to have us copy a secret for it.
    """
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def try_lock(file: BinaryIO) -> bool:
    """Tries to lock a file exclusively.

    That fails while a writer has it open, because each writer holds a shared lock.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def compress(log: Path) -> bool:
    """Compress every rotated file that no guard still writes to. Returns whether none is left."""
    finished = True
    for path in rotated_files(log):
        if path.suffix == ".gz":
            continue
        with suppress(FileNotFoundError), open(path, "rb", opener=open_no_link) as plain:
            if not try_lock(plain):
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


def past_budget(
    log: Path, budget: int, rotate_at: int, compressing: bool
) -> list[tuple[Path, int, str | None]]:
    """The oldest rotated files, which must go for the log to fit. Each has its size and digest.

    Room is kept for the current file to grow to `rotate_at`. While `compressing` works, a file that was
    rotated a moment ago is about to shrink, so it is not counted yet and no later file is deleted.
    """
    total, sizes, waiting = rotate_at, {}, False
    with suppress(FileNotFoundError):
        total = max(total, log.stat().st_size)
    for path in rotated_files(log):
        with suppress(FileNotFoundError):
            status = path.stat()
            if compressing and path.suffix != ".gz" and abs(time.time() - status.st_mtime) < _LET_GO_SECONDS:
                waiting = True
                continue
            total += status.st_size
            if not waiting:
                sizes[path] = status.st_size
    excess = []
    for path, size in sizes.items():
        if total <= budget:
            break
        total -= size
        excess.append((path, size, _digest(path)))
    return excess


def _digest(path: Path) -> str | None:
    with suppress(OSError, EOFError, zlib.error), open(path, "rb", opener=open_no_link) as file:
        content = gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file
        return chain.file_digest(content.read(chain.FIRST_BYTES))
    return None
