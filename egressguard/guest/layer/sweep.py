"""The repositories that the jail makes in the shared folders that have no overlay.

Git outside would obey their config and hooks. So while the run lasts, `disarm` blocks each. After it, `sweep`
moves each into the layer, as if it had been a private copy from the start, and only what may leave a private
copy comes back. The jail can make any step fail, as by filling the disk, so a failure must neither leave a
repository usable nor keep us from the next.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from errno import EEXIST, ELOOP
from pathlib import Path

from egressguard.guest.layer import blocking, files, overlay
from egressguard.guest.layer.finding import candidates, has_changed, is_new
from egressguard.guest.layer.git import pending
from egressguard.guest.layer.git.names import has_head, is_repository
from egressguard.guest.layer.git.private import Agreed, with_nested
from egressguard.guest.layer.marks import git_pointer
from egressguard.guest.layer.places import leads_to, way_to
from egressguard.guest.layer.store import Layer

# A folder that holds anything else is the user's, even if the jail has made it look like a repository.
_OF_A_BARE_REPOSITORY = {
    *("HEAD", "FETCH_HEAD", "ORIG_HEAD", "branches", "config", "description", "hooks", "info", "logs"),
    *("objects", "packed-refs", "refs", "reftable", "shallow"),
}


def _take(layer: Layer, path: Path) -> None:
    layer.save()
    copy = layer.copy_of(path)
    files.make_folder(copy.parent)
    _move(path, copy)


def _move(source: Path, target: Path) -> None:
    if files.status(target):
        raise OSError(EEXIST, os.strerror(EEXIST), str(target))
    _allow_changes_in(source.parent)
    _allow_changes_in(source)
    files.open_up(source)
    with files.reach(source) as here, files.reach(target) as there:
        try:
            shutil.move(here, there)
        except RecursionError:
            raise OSError(ELOOP, "its folders are nested too deeply") from None


def _allow_changes_in(folder: Path) -> None:
    found = files.status(folder)
    if found and files.is_folder(found) and found.st_mode & 0o700 != 0o700:
        with suppress(PermissionError):
            files.set_mode(folder, found.st_mode & 0o7777 | 0o700)


def _hold_back(layer: Layer, path: Path) -> Iterator[str]:
    layer.facts.copied.append(str(path))
    try:
        _take(layer, path)
    except OSError as error:
        layer.facts.copied.pop()
        yield _set_aside(path, f"could not be held back ({error})")


def _marker(path: Path) -> Path:
    """What git cannot find the repository without."""
    return path / "HEAD" if path.name != ".git" and files.is_folder(files.status(path)) else path


def _set_aside(path: Path, why: str) -> str:
    """Gives it a name under which neither git nor a shell finds it."""
    aside = f"{path.name}.refused-{os.urandom(4).hex()}"
    try:
        _allow_changes_in(path.parent)
        with files.reach(path) as here:
            here.rename(here.with_name(aside))
    except OSError as error:
        return f"{path} {why}, and cannot be renamed ({error.strerror}). Read it before you work there."
    return f"{path} {why}. It is now {aside}."


def _can_be_taken_whole(layer: Layer, folder: Path) -> bool:
    with suppress(OSError):
        if folder.name == ".git":
            files.open_up(folder)
        elif str(folder) in layer.facts.shared or not files.listing(folder).keys() <= _OF_A_BARE_REPOSITORY:
            return False
        return has_head(folder)
    return False


def disarm(layer: Layer, *, deep: bool) -> Iterator[str]:
    """While the jail runs. Unless `deep`, only at the top of each folder. Yields what to tell the user."""
    for path in _opened_hooks(layer):
        yield from _hold_back(layer, path)
    for path in candidates(layer, live=True, deep=deep):
        try:
            is_safe = _block(layer, path)
        except OSError as error:
            # The jail may be deleting it.
            is_safe = isinstance(error, files.ABSENT)
        if not is_safe:
            yield from _hold_back(layer, _marker(path))


def _block(layer: Layer, path: Path) -> bool:
    """Whether git outside, coming to `path`, now obeys nothing of the jail's."""
    found, folder = files.status(path), path
    if files.is_link(found):
        if path.name != ".git":
            return False
        folder = leads_to(path.parent, files.link_target(path))
    elif not files.is_folder(found):
        if not (pointed := git_pointer(path, path)):
            return True
        folder = pointed
    if any(map(folder.is_relative_to, layer.facts.repositories)):
        return True
    if layer.is_shared_folder(folder):
        if not is_repository(folder):
            return True
        if files.is_link(files.status(folder / "commondir")):
            return False
        # Git takes its config from the folder that this names, if there is one.
        folder = leads_to(folder, os.fsdecode(files.read(folder / "commondir")).rstrip("\r\n"))
    if not layer.is_shared_folder(folder):
        # A repository in the jail's own /tmp is not there for git outside.
        return not (os.path.exists(folder) or Path("/proc") in way_to(folder)) or not is_new(layer, path)
    if not blocking.is_blocked(folder, layer.folder) and (is_new(layer, path) or has_changed(layer, folder)):
        blocking.block(folder, layer.folder)
    return True


def _fill_submodule(layer: Layer, folder: Path) -> None:
    """With what the jail wrote to its private one, but for `.git`. What cannot move is held back."""
    copy = layer.copy_of(folder)
    with suppress(OSError):
        files.open_up(copy)
        for name in files.listing(copy).keys() - {".git"}:
            with suppress(OSError):
                _move(copy / name, folder / name)
        if has_head(copy / ".git") and not files.status(folder / ".git"):
            layer.facts.repositories[str(folder / ".git")] = Agreed(new=True)


def sweep(layer: Layer) -> Iterator[str]:
    """Yields what to tell the user."""
    submodules = list(map(Path, layer.facts.submodules))
    for folder in submodules:
        _fill_submodule(layer, folder)
    for path in layer.programs():
        is_open = layer.is_direct(path) and layer.is_shared_folder(path.parent)
        if is_open and os.path.lexists(path) and not os.path.isdir(path):
            yield _set_aside(path, "would have run in place of egressguard, outside the jail")
    pointers, trees = [], [folder for folder in submodules if files.status(layer.copy_of(folder / ".git"))]
    for path in candidates(layer, live=False):
        try:
            is_folder = files.is_folder(files.status(path))
            if (is_folder or path.name == ".git") and not is_new(layer, path):
                continue
            trees += [path.parent] * (path.name == ".git")
            if not is_folder:
                pointers.append(path)
            elif _can_be_taken_whole(layer, path):
                layer.facts.repositories[str(path)] = Agreed(new=True)
                _take(layer, path)
                yield f"{path} was made during the run. Only its history and plain settings are kept there."
            else:
                yield from _hold_back(layer, _marker(path))
                blocking.unblock(path)
        except OSError as error:
            yield _set_aside(_marker(path), f"could not be held back ({error})")
            # A copy may hold what is missing from a half-moved one, but must not give it a new HEAD.
            if os.path.lexists(path):
                layer.facts.repositories.pop(str(path), None)
    known: set[Path] = set()
    with suppress(OSError):
        files.open_up(layer.folder / "copies")
        for repository in layer.repositories():
            known.add(repository.real)
            if repository.agreed.new:
                blocking.unblock(repository.copy)
    suspects = [path for path in pointers if not _belongs_to(known, git_pointer(path, path))]
    suspects += _opened_hooks(layer)
    for folder in map(Path, layer.facts.moved.keys() - layer.facts.copied):
        if layer.facts.moved.keys().isdisjoint(map(str, folder.parents)) and _holds_work(layer, folder):
            layer.facts.copied.append(str(folder))
    for tree in trees:
        try:
            suspects += _new_hooks(layer, tree)
        except OSError:
            suspects.append(tree / ".git")
    for folder in submodules:
        copy = layer.copy_of(marker := folder / ".git")
        with suppress(OSError):
            if git_pointer(copy, marker) in known:
                _move(copy, marker)
        left = (folder / name for name in files.listing(copy.parent))
        layer.facts.copied += {str(path) for path in left if path not in known}.difference(layer.facts.copied)
    layer.facts.submodules = []
    for path in suspects:
        yield from _hold_back(layer, path)
    layer.facts.swept = True
    layer.save()


def _holds_work(layer: Layer, moved: Path) -> bool:
    """Whether the copy, with its submodules and worktrees, has anything that never came out."""
    copy = layer.copy_of(moved)
    with suppress(OSError):
        nested = (layer.repository(moved / each.relative_to(copy)) for each in with_nested(copy))
        return any(
            set(pending.history(each)) - {"the index"} or any(pending.other_files(each)) for each in nested
        )
    return True


def _belongs_to(known: set[Path], folder: Path | None) -> bool:
    """Also a worktree or submodule that the user, or another run, has added to one of them meanwhile."""
    if not folder or folder in known:
        return bool(folder)
    owner = next((each for each in folder.parents if each in known), None)
    return bool(owner and (folder.parent == owner / "worktrees" or folder in with_nested(owner)))


def _opened_hooks(layer: Layer) -> Iterator[Path]:
    """Those that were deleted outside. What is there now may be the jail's, or a link of the jail's."""
    for folder in map(Path, set(layer.facts.open_hooks)):
        path = next(filter(os.path.islink, way_to(folder)), folder)
        if layer.is_direct(path) and os.path.lexists(path):
            yield path


def _new_hooks(layer: Layer, tree: Path) -> Iterator[Path]:
    """A relative `core.hooksPath` or command applies in each working tree. The project's own may stay."""
    for hooks in layer.facts.source_names:
        folder = tree / hooks
        if links := [
            step for step in (folder, *folder.parents) if tree in step.parents and step.is_symlink()
        ]:
            yield links[-1]
        elif tree == layer.work and files.status(folder) and has_changed(layer, folder):
            yield folder
        else:
            for each in list(overlay.differences(layer.work / hooks, folder, whole=True, made=[])):
                if each.new and not files.is_folder(each.new):
                    yield each.copy
