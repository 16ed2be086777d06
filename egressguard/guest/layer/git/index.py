"""What the jail changed in git's index, entry by entry."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from errno import EINVAL
from pathlib import Path

from egressguard.guest.layer.git.command import Git

# Git checks a path when it enters the index, but not when it writes a file from there.
_ESCAPING_PATH = re.compile(rb"(?:^|/)(?:\.{0,2}|\.git)(?:/|\Z)", re.IGNORECASE)
_SUBMODULE = 0o160000


def _path_of(entry: bytes) -> bytes:
    return entry.partition(b"\t")[2]


def name_of(entry: bytes) -> str:
    return os.fsdecode(_path_of(entry))


def unwanted(git: Git, repository: Path, entries: set[bytes], by_name: Callable[[str], object]) -> set[bytes]:
    """Those that `by_name` picks, unless the user's HEAD has the same there already."""
    if found := {each for each in entries if by_name(name_of(each))}:
        with suppress(OSError):
            found -= git.committed(repository)
    return found


def submodules(entries: set[bytes]) -> set[bytes]:
    """As git does, by the type alone: the jail can set any other bit of the mode."""
    return {_path_of(each) for each in entries if int(each.partition(b" ")[0], 8) & 0o170000 == _SUBMODULE}


class Update:
    """From the index `old` to `new`, for the real `repository`. Raises OSError if `new` must not leave."""

    def __init__(self, git: Git, repository: Path, old: Path, new: Path, objects: Path | None = None) -> None:
        self._git, self._repository, self._file = git, repository, new
        self._old, self._new = git.staged(repository, old), git.staged(repository, new, objects)
        if any(_ESCAPING_PATH.search(_path_of(entry)) for entry in self._new - self._old):
            raise OSError(EINVAL, "the jail's index names a path outside the working tree")

    def adds_submodules(self) -> bool:
        return bool(submodules(self._new) - submodules(self._old))

    def added(self) -> set[bytes]:
        return self._new - self._old

    def removed(self) -> set[bytes]:
        """With the mode 0, which removes an entry."""
        kept = set(map(_path_of, self.added()))
        return {
            b"0 " + each.partition(b" ")[2] for each in self._old - self._new if _path_of(each) not in kept
        }

    def forget_trees(self) -> None:
        """An index remembers a tree for each folder, which git commits without looking at the entries.

        Git forgets it when told to remove a name there, even one that is absent.
        """
        absent, times = os.urandom(8).hex().encode(), self._file.stat()
        folders = {b"", *(os.path.dirname(_path_of(entry)) for entry in self._new)}
        # The file is ours alone, so a lock on it is from an attempt that was killed.
        Path(f"{self._file}.lock").unlink(missing_ok=True)
        self._git.unstage(self._repository, self._file, (os.path.join(each, absent) for each in folders))
        # By this time git tells which files may have changed just after they were staged.
        os.utime(self._file, ns=(times.st_atime_ns, times.st_mtime_ns))

    def merge(self) -> None:
        """Into a real index that has changed too. The entries that changed there stay."""
        outside = self._git.staged(self._repository, self._repository / "index")
        touched = {_path_of(entry) for entry in self._old ^ outside}
        # The mode 0 removes an entry.
        removals = [b"0 " + entry.partition(b" ")[2] for entry in self._old - self._new]
        lines = [
            line for line in (*removals, *sorted(self._new - self._old)) if _path_of(line) not in touched
        ]
        if lines:
            self._git.stage(self._repository, lines)
