"""File operations that follow no link in any part of a path, even while a jail swaps folders for links.

Paths are absolute. Each function raises OSError.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from errno import EFBIG, EINVAL
from pathlib import Path
from typing import BinaryIO

type Status = os.stat_result

ABSENT = (FileNotFoundError, NotADirectoryError)
_LARGEST_READ = 512 * 1024 * 1024
# One name, so that the next attempt clears away what a crash left.
_UNFINISHED = ".egressguard-unfinished"


@contextmanager
def reach(path: Path, *, make: bool = False) -> Iterator[Path]:
    """A name for `path` that goes through its open folder. `make` creates the folders that are missing."""
    folder = os.open("/", os.O_PATH)
    try:
        for part in path.parts[1:-1]:
            if make and not os.access(part, os.F_OK, dir_fd=folder, follow_symlinks=False):
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=folder)
            inner = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(folder)
            folder = inner
        yield Path(f"/proc/self/fd/{folder}/{path.name}")
    except OSError as error:
        if not str(error.filename).startswith("/") or str(error.filename).startswith("/proc/"):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        os.close(folder)


def status(path: Path) -> Status | None:
    with suppress(*ABSENT), reach(path) as here:
        return here.lstat()
    return None


def is_folder(found: Status | None) -> bool:
    return bool(found and stat.S_ISDIR(found.st_mode))


def is_plain(found: Status | None) -> bool:
    return bool(found and stat.S_ISREG(found.st_mode))


def is_link(found: Status | None) -> bool:
    return bool(found and stat.S_ISLNK(found.st_mode))


def stamp(found: Status | None) -> str | None:
    """Differs after any change. Unlike the time of modification, no program can set it back."""
    return f"{found.st_ino} {found.st_ctime_ns} {found.st_size}" if found else None


@contextmanager
def opened(path: Path, flags: int = 0) -> Iterator[int]:
    with reach(path) as here:
        handle = os.open(here, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags)
    try:
        yield handle
    finally:
        os.close(handle)


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    with opened(path) as handle:
        if not is_plain(os.fstat(handle)):
            raise OSError(EINVAL, "Not a plain file", str(path))
        with open(handle, "rb", closefd=False) as file:
            yield file


def read(path: Path) -> bytes:
    """Empty unless it is a plain file."""
    if not is_plain(found := status(path)):
        return b""
    if found and found.st_size > _LARGEST_READ:
        raise OSError(EFBIG, os.strerror(EFBIG), str(path))
    with reading(path) as file:
        return file.read(_LARGEST_READ)


def link_target(path: Path) -> str:
    with reach(path) as here:
        return os.readlink(here)


def listing(folder: Path) -> dict[str, Status]:
    found = {}
    with suppress(*ABSENT), opened(folder, os.O_DIRECTORY) as handle:
        for name in os.listdir(handle):
            with suppress(FileNotFoundError):
                found[name] = os.lstat(name, dir_fd=handle)
    return found


def walk(root: Path, skip: Callable[[str], object] = lambda _: False) -> Iterator[tuple[str, Status]]:
    """Names below `root`, each folder before what it holds."""
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        for name, found in listing(root / prefix).items():
            if not skip(prefix + name):
                yield prefix + name, found
                if is_folder(found):
                    prefixes.append(f"{prefix}{name}/")


def set_mode(path: Path, mode: int) -> None:
    with opened(path, os.O_PATH) as handle:
        if not is_link(os.fstat(handle)):
            os.chmod(f"/proc/self/fd/{handle}", mode)


def open_up(root: Path) -> None:
    """The jail can take away our right to read what it wrote."""

    def fix(path: Path, found: Status | None) -> None:
        needed = 0o500 if is_folder(found) else 0o400
        if found and found.st_mode & needed != needed and (is_folder(found) or is_plain(found)):
            set_mode(path, stat.S_IMODE(found.st_mode) | needed)

    fix(root, status(root))
    for name, found in walk(root):
        # Spares most files the making of a path.
        if found.st_mode & 0o500 != 0o500 and (is_folder(found) or not found.st_mode & 0o400):
            fix(root / name, found)


def same_content(first: Path, second: Path) -> bool:
    with reading(first) as one, reading(second) as other:
        while (piece := one.read(1024 * 1024)) == other.read(1024 * 1024):
            if not piece:
                return True
    return False


def make_folder(path: Path) -> None:
    with reach(path / "-", make=True):
        pass


@contextmanager
def replacing(path: Path, *, lock: bool = False) -> Iterator[Path]:
    """Gives an empty file to fill, which then takes the place of `path`: no hard link is written through.

    With `lock` it is git's own lock file, and FileExistsError means that git is at work.
    """
    with reach(path, make=True) as here:
        fresh = here.with_name(f"{here.name}.lock" if lock else _UNFINISHED)
        if not lock:
            fresh.unlink(missing_ok=True)
        try:
            fresh.touch(exist_ok=False)
        except FileExistsError as error:
            error.strerror = f"{path.with_name(fresh.name)} is in the way. If no git is at work, delete it"
            raise
        try:
            yield fresh
            fresh.replace(here)
        except BaseException:
            fresh.unlink(missing_ok=True)
            raise


def fill(fresh: Path, source: Path | bytes, mode: int | None = None, *, flush: bool = False) -> None:
    """Keeps the time of a `source` file, by which make and git tell what is new."""
    with open(os.open(fresh, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        if isinstance(source, bytes):
            file.write(source)
        else:
            with reading(source) as original:
                shutil.copyfileobj(original, file)
                file.flush()
                times = os.fstat(original.fileno())
                os.utime(file.fileno(), ns=(times.st_atime_ns, times.st_mtime_ns))
        if mode is not None:
            os.chmod(file.fileno(), mode)
        if flush:
            file.flush()
            os.fsync(file.fileno())


def fill_like(fresh: Path, source: Path, found: Status, *, flush: bool = False) -> None:
    """As a link or a file, with its mode, but never set-user-ID."""
    if is_link(found):
        fresh.unlink()
        fresh.symlink_to(link_target(source))
    else:
        fill(fresh, source, found.st_mode & 0o777, flush=flush)


def write(path: Path, source: Path | bytes, *, lock: bool = False) -> None:
    with replacing(path, lock=lock) as fresh:
        fill(fresh, source)


def remove(path: Path) -> None:
    """A file, a link or an empty folder."""
    with suppress(*ABSENT), reach(path) as here:
        (os.rmdir if is_folder(here.lstat()) else os.unlink)(here)


def remove_empty(root: Path, folders: Iterable[Path]) -> None:
    """Up to the first that holds something."""
    with suppress(OSError):
        for folder in folders:
            with reach(root / folder) as here:
                here.rmdir()


@contextmanager
def temporary(parent: Path) -> Iterator[Path]:
    make_folder(folder := parent / os.urandom(8).hex())
    try:
        yield folder
    finally:
        remove_tree(folder)


def remove_tree(root: Path) -> None:
    paths = [root]
    for name, found in walk(root):
        paths.append(root / name)
        if is_folder(found) and found.st_mode & 0o700 != 0o700:
            set_mode(root / name, 0o700)
    for path in reversed(paths):
        remove(path)
