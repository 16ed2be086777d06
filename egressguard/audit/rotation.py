"""The rotated files of a decision log: their names, compression and the disk budget."""

import fcntl
import gzip
import os
import re
import shutil
import zlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from egressguard.audit import chain

_ROTATED = re.compile(r"\.[0-9]{8}T[0-9]{6}\.[0-9]{6}Z(?:\.gz)?")
_TIME = ".%Y%m%dT%H%M%S.%fZ"


def rotated_name(log: Path) -> Path:
    """It sorts after the others, also if the clock was set back."""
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


def past_budget(log: Path, budget: int) -> list[tuple[Path, int, str | None]]:
    """The oldest rotated files, which must go for the log to fit. Each has its size and digest."""
    sizes = {}
    for path in (*rotated_files(log), log):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    total, excess = sum(sizes.values()), []
    for path, size in sizes.items():
        if total <= budget or path == log:
            break
        total -= size
        excess.append((path, size, _digest(path)))
    return excess


def _digest(path: Path) -> str | None:
    with suppress(OSError, EOFError, zlib.error), open(path, "rb", opener=_open_no_link) as file:
        content = gzip.GzipFile(fileobj=file) if path.suffix == ".gz" else file
        return chain.file_digest(content.read(chain.FIRST_BYTES))
    return None
