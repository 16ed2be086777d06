"""Dropping work, taking that or an apply back, and removing workspaces that are no longer needed."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.workspace import WorkspaceError
from egressguard.workspace.folders import UNDO_SECONDS, Workspace, Workspaces
from egressguard.workspace.operation import finish_unfinished, undo_apply


def discard(workspace: Workspace) -> None:
    """The caller has claimed and locked it."""
    workspace.record.discarded, workspace.record.acted = True, time.time()
    workspace.save()
    workspace.move_to_trash()


def undo(workspace: Workspace) -> list[str]:
    """The caller has claimed and locked it. Returns what to tell the user. Raises Conflict."""
    record = workspace.record
    was_undoing = bool(record.unfinished and record.unfinished.is_undo)
    notes = [] if record.discarded else finish_unfinished(workspace)
    if was_undoing and notes:
        return notes
    if not workspace.can_undo():
        raise WorkspaceError(
            f"the run {workspace.name} has no apply or discard of the last seven days to undo."
        )
    if record.applied and not record.discarded:
        count = undo_apply(workspace, record.applied)
        notes.append(f"Took back the last apply. Files of yours that this changed: {count:,}.")
    record.discarded, record.used, record.acted = False, time.time(), time.time()
    workspace.save()
    if workspace.in_trash:
        is_taken = workspace.name in workspace.all.names()
        workspace.rename(f"{workspace.name[:57]}-{os.urandom(3).hex()}" if is_taken else workspace.name)
    return [*notes, f"The work of the run {workspace.name} is waiting again. See: {workspace.command()}"]


def last_acted_on(workspaces: list[Workspace]) -> Workspace | None:
    acted = (each for each in workspaces if each.record.acted or each.record.unfinished)
    return max(acted, key=lambda each: (bool(each.record.unfinished), each.record.acted), default=None)


def prune(workspaces: Workspaces, *, only_disposable_in: Path | None = None) -> Iterator[Workspace]:
    """Removes and yields each workspace with nothing waiting. One that --undo needs goes to the trash."""
    everything = workspaces.listed(with_trash=True)
    for workspace in everything:
        if workspace.in_trash or workspace.record.waiting or workspace.record.unfinished:
            continue
        neighbours = [each for each in everything if each.project == workspace.project]
        is_needed = workspace.can_undo() and workspace is last_acted_on(neighbours)
        if only_disposable_in and not _can_go_unasked(workspace, only_disposable_in, is_needed):
            continue
        with suppress(FileNotFoundError), workspaces.choosing():
            if workspace.try_claim():
                with workspace.locked():
                    # Another run may have used it since it was listed.
                    if is_idle := not workspace.record.waiting:
                        workspace.move_to_trash() if is_needed else workspace.remove()
                workspace.release()
                if is_idle:
                    yield workspace


def _can_go_unasked(workspace: Workspace, project: Path, is_needed: bool) -> bool:
    """Each call of a script makes a workspace, and they would fill the disk."""
    record = workspace.record
    if not record.disposable:
        return False
    is_old = time.time() - max(record.used, record.acted) > UNDO_SECONDS
    return is_old or (workspace.project == project and not record.holds_more and not is_needed)
