"""Carrying out a planned apply, finishing one that was cut off, and undoing one."""

import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from egressguard.workspace import Conflict, files
from egressguard.workspace.commits import send
from egressguard.workspace.folders import Workspace
from egressguard.workspace.git import GitError, joined, split
from egressguard.workspace.project import UsersRepository, has_repository, list_project
from egressguard.workspace.record import Move, Operation
from egressguard.workspace.trees import differences, empty_tree, set_entries, some
from egressguard.workspace.writing import modes_of, write_tree


def users_repository(workspace: Workspace, prefix: str) -> UsersRepository | None:
    tree = workspace.project / prefix
    is_there = files.is_folder(files.status(tree)) and has_repository(tree)
    return UsersRepository(workspace.git, tree) if is_there else None


def users_tree(workspace: Workspace, ignored_too: Iterable[str] = ()) -> str:
    """A snapshot of the user's files as they are now."""
    project, store = workspace.project, workspace.store
    paths = set(list_project(workspace.git, project, workspace.record.excluded, store.folder).files)
    paths.update(path for path in ignored_too if files.has_content(files.status(project / path)))
    return store.snapshot(project, paths, store.folder / "project-index")


def checked_out_branches(repository: UsersRepository) -> set[str]:
    lines = split(repository.git("worktree", "list", "--porcelain", "-z"))
    return {line.removeprefix("branch ") for line in lines if line.startswith("branch ")}


def staged_in_the_way(repository: UsersRepository, old: str, new: str) -> dict[str, str]:
    """The user's staged entries for files that differ between two commits. Raises Conflict."""
    git = repository.git
    coming = {each.path: each.new for each in differences(git, old, new)}
    fields = split(git("diff-index", "--cached", "-z", "--no-renames", old or empty_tree(git)))
    staged = {}
    for header, path in zip(fields[::2], fields[1::2], strict=True):
        _, mode, _, name, _ = header.split()
        if path in coming:
            staged[path] = f"{mode} {name}" if int(mode) else ""
    if at_risk := {path for path, entry in staged.items() if entry not in ("", coming[path])}:
        at_risk &= set(split(git("diff", "--name-only", "-z", "--no-renames", "--diff-filter=MTD")))
    if at_risk:
        raise Conflict(f"you have staged a version of {some(at_risk)} that exists nowhere else", at_risk)
    return staged


def update_refs(repository: UsersRepository, moves: Iterable[Move], *, dry_run: bool = False) -> None:
    """All or none, and only if each ref is still where the move expects it."""
    nothing = "0" * len(empty_tree(repository.git))
    fields = [
        field for each in moves for field in (f"update {each.ref}", each.new or nothing, each.old or nothing)
    ]
    given = joined(["start", *fields, "prepare", "abort" if dry_run else "commit"])
    repository.git("update-ref", "-m", "egressguard changes", "--no-deref", "-z", "--stdin", given=given)


def _position(repository: UsersRepository, move: Move) -> str | None:
    state = repository.state
    if move.checked_out:
        return state.commit if (state.branch or "HEAD") == move.ref else None
    return state.refs.get(move.ref, "")


def _check_moves(workspace: Workspace, operation: Operation) -> None:
    for prefix in {each.prefix for each in operation.moves}:
        if repository := users_repository(workspace, prefix):
            moves = [each for each in operation.moves if each.prefix == prefix]
            if (lock := repository.git_folder / "index.lock").exists():
                raise GitError(f"git is at work in your repository. If it is not, delete {lock}")
            if not operation.is_undo:
                send(workspace, prefix, (each.new for each in moves), repository)
            update_refs(repository, moves, dry_run=True)


def _create_repository(workspace: Workspace, prefix: str, head: str) -> None:
    """Nothing of the jail's git folder is used, so the new one has none of its settings or hooks."""
    files.make_folder(tree := workspace.project / prefix)
    history = UsersRepository(workspace.git, workspace.history(prefix))
    git = workspace.git.of_user(tree)
    git("init", "--quiet", f"--object-format={history.object_format}")
    if shallow := files.read(workspace.history(prefix) / "shallow"):
        files.write(tree / ".git/shallow", shallow)
    if head.startswith("refs/"):
        git("symbolic-ref", "HEAD", head)
    else:
        send(workspace, prefix, [head], UsersRepository(workspace.git, tree))
        git("update-ref", "--no-deref", "HEAD", head)
        git("read-tree", head)


def _move_refs(workspace: Workspace, operation: Operation, prefix: str) -> bool:
    """Whether all of this repository's refs are now where they should be."""
    if not (repository := users_repository(workspace, prefix)):
        return False
    moves = [
        each for each in operation.moves if each.prefix == prefix and _position(repository, each) != each.new
    ]
    if any(_position(repository, each) != each.old for each in moves):
        return False
    git = repository.git
    if prefix in operation.created and not operation.is_undo:
        send(workspace, prefix, (each.new for each in moves), repository)
    for move in (each for each in moves if each.checked_out):
        old = {each.path: each.old for each in differences(git, move.old, move.new)}
        # Without this, git would refuse to replace what the user had staged.
        set_entries(git, {path: old[path] for path in move.staged if path in old})
        git("read-tree", "-m", "-i", move.old or empty_tree(git), move.new or empty_tree(git))
        if operation.is_undo:
            set_entries(git, move.staged)
    update_refs(repository, moves)
    return True


def perform(workspace: Workspace, operation: Operation, *, resuming: bool = False) -> bool:
    """Returns whether all of it was done. Files go first, so a crash leaves them as uncommitted edits."""
    record = workspace.record

    def write_down() -> None:
        record.unfinished = operation
        workspace.save()

    if not resuming:
        _check_moves(workspace, operation)
    trees, modes = (operation.before, operation.after), operation.modes_after
    done = write_tree(
        workspace.store, workspace.project, trees, modes, on_ready=write_down, resuming=resuming
    )
    if done:
        for prefix, head in () if operation.is_undo else operation.created.items():
            _create_repository(workspace, prefix, head)
        for prefix in sorted({each.prefix for each in operation.moves}):
            done &= _move_refs(workspace, operation, prefix)
    if done:
        _note_done(workspace, operation)
    # After an apply that stopped short, all of the work still waits, and merging it again is harmless.
    record.unfinished, record.acted, record.waiting = None, time.time(), True
    record.applied = None if operation.is_undo else operation
    workspace.save()
    return done


def _note_done(workspace: Workspace, operation: Operation) -> None:
    record = workspace.record
    record.base = workspace.store.patch(record.base, {path: new for path, (_, new) in operation.base.items()})
    record.shared_ignored |= {path: new for path, (_, new) in operation.shared_ignored.items()}
    record.shared_ignored = {path: entry for path, entry in record.shared_ignored.items() if entry}
    for prefix, (_, new) in operation.repositories.items():
        if new:
            record.repositories[prefix] = new
        else:
            record.repositories.pop(prefix, None)
    # A branch may now be the only copy of its work, so it is the user's, and no later run moves it.
    record.delivered, record.delivered_work = {}, ""
    for prefix in operation.created if operation.is_undo else ():
        if (tree := workspace.project / prefix).joinpath(".git").is_dir():
            # It is kept, since the user may have added settings or hooks.
            shutil.move(tree / ".git", tempfile.mkdtemp(prefix="undone-", dir=workspace.folder))
            files.remove_empty(workspace.project, map(Path, files.parents(prefix)))


def finish_unfinished(workspace: Workspace) -> list[str]:
    """Returns what to tell the user."""
    if not (operation := workspace.record.unfinished):
        return []
    what = "--undo" if operation.is_undo else "--apply"
    if perform(workspace, operation, resuming=True):
        return [f"an earlier {what} was cut off, and has now been finished."]
    return [f"an earlier {what} was cut off. What you have changed since then was left as it is."]


def _reversed_move(workspace: Workspace, move: Move, created: bool) -> Move | None:
    repository = users_repository(workspace, move.prefix)
    if (
        not repository
        or repository.state.refs.get(move.ref, repository.state.commit * (move.ref == "HEAD")) == move.old
    ):
        return None
    is_in_use = not move.checked_out and move.ref in checked_out_branches(repository)
    if _position(repository, move) != move.new or is_in_use:
        raise Conflict(f"{move.ref.removeprefix('refs/heads/')} has been moved or switched since the apply")
    staged = {}
    if move.checked_out and not created:
        before = {each.path: each.new for each in differences(repository.git, move.new, move.old)}
        staged = {
            path: before[path] for path in staged_in_the_way(repository, move.new, move.old)
        } | move.staged
    return Move(move.prefix, move.ref, move.new, move.old, move.checked_out, staged)


def undo_apply(workspace: Workspace, applied: Operation) -> int:
    """Returns the number of files that changed. Raises Conflict, and has then changed nothing."""
    store = workspace.store
    for prefix in applied.created:
        repository = users_repository(workspace, prefix)
        ours = {applied.created[prefix], *(each.new for each in applied.moves)}
        if repository and not repository.state.tips() <= ours:
            raise Conflict(f"you have committed in {repository.tree} since the apply")
    moves = [_reversed_move(workspace, each, each.prefix in applied.created) for each in applied.moves]
    paths = [each.path for each in differences(store.git, applied.after, applied.before)]
    # An applied .gitignore changes which files a snapshot holds, and those must not count as edits.
    now = users_tree(workspace, paths)
    merged = store.merge(applied.after, now, applied.before)
    changed = [each.path for each in differences(store.git, now, merged)]
    operation = Operation(
        before=now,
        after=merged,
        modes_after=modes_of(workspace.project, changed) | applied.modes_before,
        moves=list(filter(None, moves)),
        created=applied.created,
        base={path: (new, old) for path, (old, new) in applied.base.items()},
        shared_ignored={path: (new, old) for path, (old, new) in applied.shared_ignored.items()},
        repositories={prefix: (new, old) for prefix, (old, new) in applied.repositories.items()},
        is_undo=True,
    )
    perform(workspace, operation)
    return len(changed)
