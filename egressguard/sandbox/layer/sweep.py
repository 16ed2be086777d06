"""After a run: taking in the repositories that the jail made in the shared folders that have no overlay.

Git outside would obey their config and hooks. So each moves into the layer, as if it had been a private copy
from the start, and only what may leave a private copy comes back. The jail can make any step fail, as by
filling the disk, so a failure must neither leave a repository usable nor keep us from the next.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from errno import ELOOP
from pathlib import Path

from egressguard.sandbox.layer import files, git_files, overlay
from egressguard.sandbox.layer.marks import git_pointer
from egressguard.sandbox.layer.private_git import Agreed
from egressguard.sandbox.layer.store import Layer

# A folder that holds anything else is the user's, even if the jail has made it look like a repository.
_OF_A_BARE_REPOSITORY = {
    *("HEAD", "FETCH_HEAD", "ORIG_HEAD", "branches", "config", "description", "hooks", "info", "logs"),
    *("objects", "packed-refs", "refs", "reftable", "shallow"),
}


def _candidates(layer: Layer) -> Iterator[Path]:
    """Each `.git`, and each folder that git would take for a repository."""
    facts = layer.facts
    skipped = {*facts.closed, *facts.markers, *facts.repositories, *facts.copied}
    folders = [folder for folder in facts.direct if folder not in skipped and os.path.isdir(folder)]
    skipped.update(facts.shared)
    while folders:
        folder = folders.pop()
        with suppress(OSError):
            if not os.access(folder, os.R_OK | os.X_OK):
                # Or the jail could close a folder to hide a repository from us, and not from git.
                files.set_mode(Path(folder), os.lstat(folder).st_mode & 0o7777 | 0o500)
            with os.scandir(folder) as scan:
                entries = list(scan)
            for entry in entries:
                if entry.path in skipped:
                    continue
                if entry.name == ".git":
                    yield Path(entry.path)
                elif entry.name == "HEAD" and git_files.is_repository(Path(folder)):
                    yield Path(folder)
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def _is_new(layer: Layer, path: Path) -> bool:
    """The search at the start has a limit, and may have missed one of the user's."""
    with suppress(OSError):
        found = (files.status(path), *(each for _, each in files.walk(path)))
        return any(each and each.st_ctime_ns >= layer.facts.started for each in found)
    return True


def _take(layer: Layer, path: Path) -> None:
    layer.save()
    copy = layer.copy_of(path)
    files.make_folder(copy.parent)
    _allow_changes_in(path.parent)
    _allow_changes_in(path)
    files.open_up(path)
    with files.reach(path) as here:
        try:
            shutil.move(here, copy)
        except RecursionError:
            raise OSError(ELOOP, "its folders are nested too deeply") from None


def _allow_changes_in(folder: Path) -> None:
    found = files.status(folder)
    if found and files.is_folder(found) and found.st_mode & 0o700 != 0o700:
        with suppress(PermissionError):
            files.set_mode(folder, found.st_mode & 0o7777 | 0o700)


def _hold_back(layer: Layer, path: Path) -> None:
    layer.facts.copied.append(str(path))
    try:
        _take(layer, path)
    except OSError:
        layer.facts.copied.remove(str(path))
        raise


def _set_aside(path: Path, error: OSError) -> str:
    """What cannot move into the layer gets a name under which git does not find it."""
    aside = f"{path.name}.refused-{os.urandom(4).hex()}"
    try:
        _allow_changes_in(path.parent)
        with files.reach(path) as here:
            here.rename(here.with_name(aside))
    except OSError:
        return f"{path} could not be made safe ({error}). Read its config and hooks before you use git there."
    return f"{path} could not be held back ({error}). It is now {aside}."


def _can_be_taken_whole(layer: Layer, folder: Path) -> bool:
    with suppress(OSError):
        if folder.name == ".git":
            files.open_up(folder)
        elif str(folder) in layer.facts.shared or not files.listing(folder).keys() <= _OF_A_BARE_REPOSITORY:
            return False
        return git_files.has_head(folder)
    return False


def sweep(layer: Layer) -> Iterator[str]:
    """Yields what to tell the user."""
    pointers, trees = [], []
    for path in _candidates(layer):
        if not _is_new(layer, path):
            continue
        # Without this, git sees no repository.
        marker = path if path.name == ".git" else path / "HEAD"
        if path.name == ".git":
            trees.append(path.parent)
        try:
            if not files.is_folder(files.status(path)):
                pointers.append(path)
            elif _can_be_taken_whole(layer, path):
                layer.facts.repositories[str(path)] = Agreed(new=True)
                _take(layer, path)
                yield f"{path} was made during the run. Only its history and plain settings are kept there."
            else:
                _hold_back(layer, marker)
        except OSError as error:
            layer.facts.repositories.pop(str(path), None)
            yield _set_aside(marker, error)
    known: set[Path] = set()
    with suppress(OSError):
        files.open_up(layer.folder / "copies")
        known.update(repository.real for repository in layer.repositories())
    suspects = [path for path in pointers if git_pointer(path, path) not in known]
    for tree in trees:
        try:
            suspects += _new_hooks(layer, tree)
        except OSError:
            suspects.append(tree / ".git")
    for path in suspects:
        try:
            _hold_back(layer, path)
        except OSError as error:
            yield _set_aside(path, error)
    layer.facts.swept = True
    layer.save()


def _new_hooks(layer: Layer, tree: Path) -> Iterator[Path]:
    """A relative `core.hooksPath` applies in each working tree. The project's own hooks may stay."""
    for hooks in layer.facts.hook_paths:
        folder = tree / hooks
        if links := [
            step for step in (folder, *folder.parents) if tree in step.parents and step.is_symlink()
        ]:
            yield links[-1]
        elif tree == layer.work and files.status(folder) and _is_new(layer, folder):
            yield folder
        else:
            for each in list(overlay.differences(layer.work / hooks, folder, whole=True, made=[])):
                if each.new and not files.is_folder(each.new):
                    yield each.copy
