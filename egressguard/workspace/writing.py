"""Turning a folder from one tree into another, so that a full disk or a crash leaves no file half written.

`git read-tree -u` would overwrite ignored files, reset permissions, and delete each file before it writes the
new one. So git writes all new files into a staging folder, and they are then renamed into place.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from egressguard.workspace import STAGING, Conflict, WorkspaceError, files
from egressguard.workspace.trees import EXECUTABLE, LINK, Difference, Store, differences, some


def modes_of(root: Path, paths: Iterable[str]) -> dict[str, int]:
    statuses = ((path, files.status(root / path)) for path in paths)
    return {path: found.st_mode & 0o777 for path, found in statuses if found and files.is_plain(found)}


def write_tree(
    store: Store,
    root: Path,
    trees: tuple[str, str],
    modes: Mapping[str, int],
    *,
    on_ready: Callable[[], object] = lambda: None,
    resuming: bool = False,
) -> bool:
    """Calls `on_ready` just before the first change. Up to then, any error leaves the folder as it was.

    A file that is in neither tree raises Conflict. When `resuming`, it is left alone and the result is False.
    """
    changes, staging = differences(store.git, *trees), root / STAGING
    if not changes:
        on_ready()
        return True
    files.remove_tree(staging)
    try:
        staging.mkdir(mode=0o700)
        store.export({each.path: each.new for each in changes if each.new}, staging)
        for each in changes:
            if each.new and not each.new.startswith(LINK):
                _finish_file(staging / each.path, each, modes.get(each.path))
        present = [each.path for each in changes if files.has_content(files.status(root / each.path))]
        current = store.read(root, present)
        changes = [each for each in changes if current.get(each.path, "") != each.new]
        blocked = {each.path for each in changes if current.get(each.path, "") != each.old}
        deleted = {each.path for each in changes if not each.new} - blocked
        blocked.update(
            each.path for each in changes if not each.old and not _has_room(root, each.path, deleted)
        )
        if blocked and not resuming:
            raise Conflict(f"a file that the other side never had is in the way of {some(blocked)}", blocked)
        changes = [each for each in changes if each.path not in blocked]
        _check_writable(root, changes)
        on_ready()
        for path in deleted:
            files.remove(root / path)
            emptied = (Path(each) for each in files.parents(path) if root / each != Path.cwd())
            files.remove_empty(root, emptied)
        for each in changes:
            if each.new:
                _put_in_place(staging / each.path, root / each.path)
        return not blocked
    finally:
        files.remove_tree(staging)


def _finish_file(file: Path, change: Difference, mode: int | None) -> None:
    """Git knows only whether a file is executable, and a private file must stay private."""
    if change.old:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    if mode is not None:
        if bool(mode & 0o100) != change.new.startswith(EXECUTABLE):
            mode = mode & 0o666 if mode & 0o100 else mode | 0o100 | (mode & 0o044) >> 2
        file.chmod(mode)


def _has_room(root: Path, path: str, deleted: set[str]) -> bool:
    for parent in files.parents(path):
        if (found := files.status(root / parent)) and not files.is_folder(found):
            return parent in deleted
    if not files.is_folder(found := files.status(root / path)):
        return found is None
    return all(files.is_folder(each) or f"{path}/{name}" in deleted for name, each in files.walk(root / path))


def _check_writable(root: Path, changes: Iterable[Difference]) -> None:
    for folder in {(root / each.path).parent for each in changes}:
        nearest = next(each for each in (folder, *folder.parents) if files.is_folder(files.status(each)))
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise WorkspaceError(f"{nearest} cannot be written to, so nothing was changed.")


def _put_in_place(staged: Path, place: Path) -> None:
    if files.is_folder(files.status(place)):
        files.remove_tree(place)
    with files.reach(place, make=True) as here:
        if staged.lstat().st_dev != here.parent.stat().st_dev:
            # A rename cannot cross into another file system that is mounted within the project.
            staged = Path(shutil.move(staged, here.with_name(STAGING)))
        staged.replace(here)
