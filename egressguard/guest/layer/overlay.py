"""Reading the kernel's overlay format: where the jail's version of a folder differs from the real one."""

import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from egressguard.guest.layer import files
from egressguard.guest.layer.files import Status, is_folder
from egressguard.guest.layer.git.names import has_head

if TYPE_CHECKING:
    import sqlite3


class Difference(NamedTuple):
    real: Path
    copy: Path
    # None where there is nothing.
    old: Status | None
    new: Status | None


def _is_opaque(folder: Path) -> bool:
    """The kernel's mark for a folder that was deleted and made again."""
    with files.opened(folder) as handle:
        return (
            "user.overlay.opaque" in os.listxattr(handle)
            and os.getxattr(handle, "user.overlay.opaque") == b"y"
        )


def differs(real: Path, copy: Path, old: Status | None, new: Status | None) -> bool:
    if not old or not new:
        return old is not new
    if stat.S_IFMT(old.st_mode) != stat.S_IFMT(new.st_mode) or (old.st_mode ^ new.st_mode) & 0o777:
        return True
    if files.is_link(new):
        return files.link_target(real) != files.link_target(copy)
    with suppress(PermissionError):
        return files.is_plain(new) and (old.st_size != new.st_size or not files.same_content(real, copy))
    return True


def differences(real: Path, copy: Path, *, whole: bool, made: list[Path]) -> Iterator[Difference]:
    """Looks only at what `copy` holds or deletes. If it is `whole`, all that it lacks is deleted.

    Each new git folder is added to `made`, and not entered.
    """
    waiting = [(real, copy, files.status(copy), whole)]
    while waiting:
        real, copy, new, whole = waiting.pop()
        old = files.status(real)
        if new and not (is_folder(new) or files.is_plain(new) or files.is_link(new)):
            # A device is the kernel's mark for a deleted name. A socket or a named pipe has no content.
            new = None
        if real.name == ".git" and is_folder(new) and has_head(copy):
            made.append(real)
            continue
        if differs(real, copy, old, new):
            yield Difference(real, copy, old, new)
        inner = files.listing(copy) if is_folder(new) else {}
        whole = whole or not is_folder(new) or _is_opaque(copy)
        names = {*inner, *(files.listing(real) if whole and is_folder(old) else ())}
        waiting += [(real / name, copy / name, inner.get(name), whole) for name in names]


class Folder(NamedTuple):
    inode: int
    mode: int
    names: frozenset[str]


@contextmanager
def _connect(file: Path) -> Iterator["sqlite3.Connection"]:
    # A run without an overlay starts sooner without it.
    import sqlite3

    try:
        with closing(sqlite3.connect(file)) as database:
            yield database
    except sqlite3.Error as error:
        raise OSError(f"{file}: {error}") from None


def record_start(work: Path, file: Path) -> None:
    """A file's own times show that it was changed, but not that it was deleted, or moved with its folder."""
    links: list[tuple[bytes]] = []

    def rows() -> Iterator[tuple[bytes, str, int, bytes]]:
        folders = [os.fsencode(work)]
        while folders:
            folder = folders.pop()
            with suppress(OSError), os.scandir(folder) as scan:
                entries, found = list(scan), os.lstat(folder)
                folders += [
                    each.path
                    for each in entries
                    if each.is_dir(follow_symlinks=False) and each.name != b".git"
                ]
                # Package managers make thousands, and none is marked.
                if b"/node_modules" not in folder:
                    links.extend([(each.path,) for each in entries if each.is_symlink()])
                yield folder, str(found.st_ino), found.st_mode, b"/".join([each.name for each in entries])

    with _connect(file) as database, database:
        database.execute("CREATE TABLE folders (path BLOB PRIMARY KEY, inode TEXT, mode INTEGER, names BLOB)")
        database.executemany("INSERT INTO folders VALUES (?, ?, ?, ?)", rows())
        database.execute("CREATE TABLE links (path BLOB)")
        database.executemany("INSERT INTO links VALUES (?)", links)


class Start:
    """The folders as `record_start` found them. A database, so that a look-up does not read them all."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.folder = cache(self._folder)

    def _rows(self, query: str, *values: bytes) -> list[Any]:
        if not self._file.exists():
            return []
        with _connect(self._file) as database:
            return database.execute(query, values).fetchall()

    def links(self) -> list[Path]:
        return [Path(os.fsdecode(row[0])) for row in self._rows("SELECT path FROM links")]

    def _folder(self, path: Path) -> Folder | None:
        row = next(
            iter(self._rows("SELECT inode, mode, names FROM folders WHERE path = ?", bytes(path))), None
        )
        return Folder(int(row[0]), row[1], frozenset(os.fsdecode(row[2]).split("/"))) if row else None
