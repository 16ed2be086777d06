"""A run's workspace: choosing it, and showing it to the jail. `conclusion` deals with its work afterwards."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.jail import JailError, own_code
from egressguard.jail.layout import Placement
from egressguard.jail.options import Options
from egressguard.jail.own_files import OwnFiles
from egressguard.jail.paths import holds_home, real
from egressguard.jail.streams import say
from egressguard.jail.view import View
from egressguard.workspace import HISTORY_INSIDE, Conflict, files
from egressguard.workspace.discarding import prune
from egressguard.workspace.folders import Workspace, Workspaces
from egressguard.workspace.migration import migrate
from egressguard.workspace.starting import Request, choices, choose, prepare


def choose_workspace(workspaces: Workspaces, options: Options, project: Path, name: str) -> Workspace:
    if project.is_relative_to(workspaces.state):
        raise JailError(
            f"{project} lies in the state folder, which the jail must not see. Choose another --state."
        )
    migrate(workspaces, lambda each, folder: each == name or folder.is_relative_to(project), holds_home, say)
    list(prune(workspaces, only_disposable_in=project))
    fresh = options.fresh or options.apply or options.only_verifies
    return choose(workspaces, project, name, say, named=bool(options.name), fresh=fresh)


def _within(project: Path, paths: Iterable[Path]) -> list[str]:
    return [str(path.relative_to(project)) for path in paths if project in path.parents]


def open_workspace(
    workspace: Workspace, options: Options, view: View, own: OwnFiles, cleanup: ExitStack
) -> Workspace:
    """Fills it or brings it up to date, and adds it to the view. Returns the workspace that the run gets."""
    project = workspace.project
    excluded = set(_within(project, (*own.kept_from_workspace(), *view.asked_places())))
    included = [real(view.work / os.path.expanduser(each)) for each in options.include]
    for path in included:
        if project not in path.parents or not path.exists():
            raise JailError(f"--include {path}: there is nothing of that name in {project}. See --mount.")
        if files.is_within(_within(project, [path])[0], excluded):
            raise JailError(
                f"--include {path}: it is hidden, mounted or the guard's own, and is never copied."
            )
    # So that `egressguard` works inside, if it is installed in an ignored folder of the project.
    included += map(real, () if options.image else own_code.prefixes())
    request = Request(
        excluded,
        _within(project, included),
        insist=bool(options.name) and workspace.record.waiting,
        with_dependency_folders=not options.image,
    )
    if project != view.work:
        say(f"the workspace is a copy of all of {project}.")
    try:
        prepare(workspace, request, say)
    except Conflict as conflict:
        if workspace.record.waiting:
            raise JailError(choices(workspace, conflict)) from None
        # Its work is on a branch already, so nothing is lost by starting anew.
        name = workspace.name
        workspace.rename(f"{name[:57]}-{os.urandom(3).hex()}")
        workspace = workspace.all.create(name, project)
        cleanup.callback(close_workspace, workspace)
        prepare(workspace, request, say)
    with suppress(OSError):
        files.make_folder(workspace.copy / view.work.relative_to(project))
    view.placed[project] = Placement(workspace.copy, writable=view.copy_is_writable)
    view.placed[Path(HISTORY_INSIDE)] = Placement(workspace.folder / "history", writable=False)
    for folder in workspace.record.overlays:
        source = workspace.overlay(folder)
        view.placed[project / folder] = Placement(source, writable=view.copy_is_writable, overlay=True)
    return workspace


def close_workspace(workspace: Workspace) -> None:
    """One whose first copy failed holds nothing."""
    with suppress(OSError):
        if not workspace.record.base:
            workspace.remove()
    workspace.release()
