"""File operations that follow no link in any part of a path, even while a jail swaps folders for links.

Paths are absolute. Each function raises OSError.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from errno import EFBIG, EINVAL, ENAMETOOLONG
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

type Status = os.stat_result

ABSENT = (FileNotFoundError, NotADirectoryError)
_LARGEST_READ = 16 * 1024 * 1024
_MOST_LINKS = 40
_WORTH_SHARING = 4096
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
            error.filename = str(path)
            del error.filename2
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


def has_content(found: Status | None) -> bool:
    """Git stores only plain files and links."""
    return is_plain(found) or is_link(found)


def is_link(found: Status | None) -> bool:
    return bool(found and stat.S_ISLNK(found.st_mode))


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


def make_folder(path: Path) -> None:
    with reach(path / "-", make=True):
        pass


def write(path: Path, content: bytes, *, flush: bool = False) -> None:
    """The file is replaced whole, so that nothing is written through a link or a hard link."""
    with reach(path, make=True) as here:
        fresh = here.with_name(_UNFINISHED)
        fresh.unlink(missing_ok=True)
        try:
            with fresh.open("xb") as file:
                file.write(content)
                if flush:
                    file.flush()
                    os.fsync(file.fileno())
            fresh.replace(here)
        finally:
            fresh.unlink(missing_ok=True)


def copy(source: str, target: str) -> None:
    """Copies a file or link with its mode and time. The caller has checked the folders of both paths."""
    found = os.lstat(source)
    if is_link(found):
        os.symlink(os.readlink(source), target)
        return
    # Python's file objects would double the time that a project's first copy takes.
    original = os.open(source, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        file = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, found.st_mode & 0o777)
        try:
            if found.st_size < _WORTH_SHARING or not _share_blocks(original, file):
                while os.sendfile(file, original, None, 1024**3):
                    pass
            os.utime(file, ns=(found.st_atime_ns, found.st_mtime_ns))
        finally:
            os.close(file)
    finally:
        os.close(original)


def _share_blocks(original: int, file: int) -> bool:
    """Btrfs and XFS can, and the copy then takes no room."""
    with suppress(OSError):
        fcntl.ioctl(file, fcntl.FICLONE, original)
        return True
    return False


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


def remove_tree(root: Path) -> None:
    """Removes whatever is at `root`, even if the jail took away our rights to it."""
    if is_folder(status(root)):
        set_mode(root, 0o700)
        for name, found in walk(root):
            if is_folder(found) and found.st_mode & 0o700 != 0o700:
                set_mode(root / name, 0o700)
        with reach(root) as here:
            try:
                shutil.rmtree(here)
            except RecursionError:
                raise OSError(ENAMETOOLONG, "Its folders are nested too deeply", str(root)) from None
    else:
        remove(root)


def parents(name: str) -> Iterator[str]:
    """The folders above a relative path, nearest first: `a/b` and `a` for `a/b/c`."""
    while name := name.rpartition("/")[0]:
        yield name


def is_within(name: str, places: Container[str]) -> bool:
    return name in places or any(parent in places for parent in parents(name))


@lru_cache(maxsize=1024)
def path_named(name: str) -> Path:
    """A jail's plan passes the same few folders hundreds of times, and a new path is slow to make and use."""
    return Path(name)


def way_to(path: Path) -> list[Path]:
    """Every folder, link and file that the kernel passes to reach `path`, each under its real parent."""
    steps, here, ahead, links = [], "", list(reversed(path.parts[1:])), 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            here = here.rpartition("/")[0]
            continue
        steps.append(path_named(step := f"{here}/{name}"))
        if not os.path.islink(step):
            here = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            break
        target = steps[-1].readlink()
        if target.is_absolute():
            here = ""
        ahead += reversed(target.parts[target.is_absolute() :])
    return steps
