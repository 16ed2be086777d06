"""Turning the layers of release 0.2, in `runs/NAME` of the state folder, into workspaces.

A layer holds the upper folder of a kernel overlay, and a copy of each git folder without its objects. It is
only read until its workspace is complete, and is then kept inside that workspace.
"""

import fcntl
import json
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from egressguard.workspace import WorkspaceError, files
from egressguard.workspace.commits import STASHES, history_of
from egressguard.workspace.folders import Workspace, Workspaces
from egressguard.workspace.git_folder import borrow_history
from egressguard.workspace.project import UsersRepository, find_project
from egressguard.workspace.record import Repository
from egressguard.workspace.review import Work
from egressguard.workspace.starting import Request, Say, prepare
from egressguard.workspace.trees import SUBMODULE, differences, entries

_KEPT_AS = "layer-0.2"
# What a git folder holds of the run's work. Its settings and hooks are left behind.
_GIT_PARTS = ("HEAD", "index", "packed-refs", "refs", "reftable", "logs/refs/stash", "objects", "lfs/objects")


class _Agreed(Struct):
    refs: dict[str, str] = field(default_factory=dict)
    new: bool = False


class _Layer(Struct):
    """What we need of `run.json`."""

    version: int
    work: str
    # In nanoseconds.
    started: int = 0
    repositories: dict[str, _Agreed] = field(default_factory=dict)
    # Files and folders of which `copies` holds the jail's whole version.
    copied: list[str] = field(default_factory=list)


def migrate(
    workspaces: Workspaces, wanted: Callable[[str, Path], bool], holds_home: Callable[[Path], bool], say: Say
) -> None:
    """`wanted` is given each layer's name and folder. A layer that cannot be converted stays as it is."""
    runs = workspaces.state / "runs"
    for name in (each for each in files.listing(runs) if not each.startswith(".")):
        try:
            layer = msgspec.convert(json.loads((runs / name / "run.json").read_bytes()), _Layer)
            if layer.version == 1 and wanted(name, Path(layer.work)):
                project = find_project(Path(layer.work), workspaces.git_for, holds_home)
                _migrate_one(workspaces, runs / name, layer, project, say)
        except BlockingIOError:
            say(f"the run {name} is still going under release 0.2. Its work will be listed once it ends.")
        except (WorkspaceError, OSError, ValueError, msgspec.ValidationError) as error:
            say(f"the run {name} of release 0.2 cannot be opened ({error}). Its files stay in {runs / name}.")


def _migrate_one(workspaces: Workspaces, folder: Path, layer: _Layer, project: Path, say: Say) -> None:
    with ExitStack() as cleanup:
        cleanup.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Under a hidden name until it is complete, so that an attempt which was cut off is simply repeated.
        files.remove_tree(workspaces.folder / f".from-{folder.name}")
        workspace = workspaces.create(f".from-{folder.name}", project)
        cleanup.callback(workspace.release)
        prepare(workspace, Request(), lambda _: None)
        with workspace.locked():
            moved = _convert(workspace, folder, layer)
            workspace.record.used = layer.started / 1e9
            Work(workspace).note_whether_waiting()
            is_taken = folder.name in workspaces.names()
            workspace.rename(f"{folder.name[:57]}-{os.urandom(3).hex()}" if is_taken else folder.name)
            kept = folder.rename(workspace.folder / _KEPT_AS)
            for upper, dependency in moved.items():
                (kept / upper).replace(workspace.overlay(dependency) / "upper")
        say(
            f"the run {folder.name} of release 0.2 is now the workspace {workspace.name}. Git's hooks and "
            f"settings, and repositories outside {project}, are not taken over. They stay in {kept}/copies."
        )


def _convert(workspace: Workspace, folder: Path, layer: _Layer) -> dict[Path, str]:
    """Returns the folders of the layer that hold writes to a dependency folder, each with that folder."""
    project, copy, record, store = workspace.project, workspace.copy, workspace.record, workspace.store
    place = copy / Path(layer.work).relative_to(project)
    uppers = {Path("upper", os.path.relpath(copy / each, place)): each for each in record.overlays}
    moved = {
        upper: each
        for upper, each in uppers.items()
        if ".." not in upper.parts and files.is_folder(files.status(folder / upper))
    }
    _lay_over(folder / "upper", place, {folder / upper for upper in moved})
    for path in map(Path, layer.copied):
        if project in path.parents and ".git" not in path.relative_to(project).parts:
            _lay_over(folder / "copies" / path.relative_to("/"), copy / path.relative_to(project), set())

    committed: dict[str, str] = {}
    for prefix in list(record.repositories):
        yours, git_folder = UsersRepository(workspace.git, project / prefix), copy / prefix / ".git"
        # The two differ in a linked worktree, which has only its HEAD and index to itself.
        reals = (yours.git_folder, yours.common_folder)
        own, common = (folder / "copies" / each.relative_to("/") for each in reals)
        agreed = [layer.repositories[str(each)] for each in reals if str(each) in layer.repositories]
        if len(agreed) < len(reals) or agreed[1].new or not files.status(own / "HEAD"):
            continue
        for part in _GIT_PARTS:
            files.remove_tree(git_folder / part)
            _lay_over((own if part in ("HEAD", "index") else common) / part, git_folder / part, set())
        if files.status(common / "reftable"):
            files.write(
                git_folder / "config",
                files.read(git_folder / "config") + b"[extensions]\nrefstorage = reftable\n",
            )
        files.make_folder(git_folder / "refs")
        borrow_history(workspace, prefix, git_folder)
        record.repositories[prefix] = start = _start_of(agreed[1].refs | agreed[0].refs, yours)
        if start.commit:
            tree = entries(history_of(workspace, prefix), start.commit)
            committed |= {
                prefix + path: entry for path, entry in tree.items() if not entry.startswith(SUBMODULE)
            }

    # Release 0.2 kept no copy of what a run began with. For a file that the user has changed since, the
    # version in the run's first commit is the nearest. If there is none, both sides count as having added it.
    changed = (each.path for each in differences(store.git, record.base, Work(workspace).tree))
    statuses = {path: files.status(project / path) for path in changed}
    stale = [path for path, found in statuses.items() if not found or found.st_ctime_ns >= layer.started]
    record.base = store.patch(record.base, {path: committed.get(path, "") for path in stale})
    record.began = layer.started / 1e9
    return moved


def _start_of(agreed: dict[str, str], repository: UsersRepository) -> Repository:
    """Release 0.2 did not list the refs of a reftable, so for one the user's present refs must do."""
    head = agreed.get("HEAD", "")
    if not head or head.endswith("/.invalid"):
        return repository.state
    refs = {ref: each for ref, each in agreed.items() if ref != "HEAD" and not each.startswith("ref: ")}
    stashes = repository.git("rev-list", "--walk-reflogs", "refs/stash", accept=(0, 128)).split()
    refs |= {STASHES + each: each for each in stashes}
    branch = head.removeprefix("ref: ") if head.startswith("ref: ") else ""
    return Repository(branch, refs.get(branch, "") if branch else head, refs)


def _is_opaque(folder: Path) -> bool:
    """The kernel's mark for a folder that was deleted and made again."""
    with suppress(OSError), files.opened(folder) as handle:
        return os.getxattr(handle, "user.overlay.opaque") == b"y"
    return False


def _lay_over(source: Path, target: Path, skipped: set[Path]) -> None:
    """Does to `target` what the kernel's overlay would show. A device is its mark for a deleted name."""
    waiting = [(source, target)]
    while waiting:
        source, target = waiting.pop()
        if source in skipped or not (found := files.status(source)):
            continue
        if files.is_folder(found):
            files.set_mode(source, stat.S_IMODE(found.st_mode) | 0o700)
            if _is_opaque(source) or not files.is_folder(files.status(target)):
                files.remove_tree(target)
            files.make_folder(target)
            waiting += [(source / name, target / name) for name in files.listing(source)]
            continue
        files.remove_tree(target)
        if files.has_content(found):
            files.set_mode(source, stat.S_IMODE(found.st_mode) | 0o400)
            with files.reach(source) as original, files.reach(target, make=True) as here:
                files.copy(str(original), str(here))
