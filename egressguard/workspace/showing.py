"""Work as a list, a diff or JSON. The jail chose the names and lines, so each must pass through `safe`."""

import os
from collections.abc import Iterable, Iterator, Sequence

from egressguard.core.policy.text import printable
from egressguard.workspace import Conflict
from egressguard.workspace.applying import Outcome
from egressguard.workspace.commits import HEADS, STASHES, TAGS, Commits, history_of
from egressguard.workspace.folders import Workspace
from egressguard.workspace.naming import Named, spelled
from egressguard.workspace.operation import users_tree
from egressguard.workspace.review import Change, Work
from egressguard.workspace.trees import LINK, differences, empty_tree

_MOST_COMMITS = 50
# A script still runs with a few NULs in it, although git calls it binary.
_MOST_NULS, _LARGEST_FORCED = 8, 2 * 1024 * 1024


def safe(line: str) -> str:
    """Nothing in it can act on a terminal or start a new line. The tabs of a diff stay."""
    return "\t".join(map(printable, line.split("\t")))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summary(work: Work) -> str:
    """Such as "2 commits and 3 changes"."""
    commits = sum(len(each.log) for each in work.repositories.values())
    parts = [counted(commits, "commit")] if commits else []
    if not commits and any(each.waiting for each in work.repositories.values()):
        parts.append("a change of git's branches")
    if work.changes or not parts:
        parts.append(counted(len(work.changes), "change"))
    return " and ".join(parts)


def _status(change: Change) -> str:
    return (
        "renamed" if change.source else "added" if not change.old else "modified" if change.new else "deleted"
    )


def line(change: Change) -> str:
    text = f"{change.source} -> {change.path}" if change.source else change.path
    if change.target is not None:
        text += f" -> {change.target}"
    return f"{'!' if change.mark else ' '} {_status(change):<8}  {text}" + (
        f"  ({change.mark})" if change.mark else ""
    )


def _commit_lines(commits: Commits) -> Iterator[str]:
    where = f" in {commits.prefix}" if commits.prefix else ""
    if commits.problem:
        yield f"! commits   {commits.path}  (they cannot be read: {commits.problem})"
    for name, subject in reversed(commits.log[:_MOST_COMMITS]):
        yield f"  commit    {name[:7]} {subject}{where and f'  ({where[1:]})'}"
    if len(commits.log) > _MOST_COMMITS:
        yield f"  and {counted(len(commits.log) - _MOST_COMMITS, 'earlier commit')}{where}"
    for ref in commits.changed(HEADS):
        if ref != commits.began.branch:
            yield f"  branch    {ref.removeprefix(HEADS)}{where}"
    for ref in commits.changed(TAGS):
        yield f"! tag       {ref.removeprefix(TAGS)}{where}  (it arrives only when named)"


def contents(work: Work, words: Sequence[str] = ()) -> Iterator[str]:
    named = Named(work, words)
    for commits in work.repositories.values():
        if named.covers(commits.path):
            yield from _commit_lines(commits)
    yield from map(line, named.changes())


def listing(work: Work, words: Sequence[str]) -> Iterator[str]:
    workspace = work.workspace
    running = " (still running)" if workspace.in_use() else ""
    yield f"Run {workspace.name}{running} in {workspace.project}: {summary(work)}"
    yield from contents(work, words)
    if count := work.left_behind():
        yield f"Ignored files that stay in the workspace unless you name them: {count:,}."
    yield from (f"Note: {note}" for note in work.notes)
    if any(change.mark for change in work.changes):
        yield "What is marked with ! is applied only if you name it after --apply."
    if not work.is_empty:
        ways = "--branch" if running else "--apply or --branch"
        yield f"Next: read the work with --diff, then take it with {ways}."


def as_json(work: Work, words: Sequence[str]) -> dict[str, object]:
    workspace, store = work.workspace, work.workspace.store
    yours = users_tree(workspace) if work.changes and workspace.project.is_dir() else workspace.record.base
    changed_outside = {each.path: each.new for each in differences(store.git, workspace.record.base, yours)}
    rows = []

    def add(path: str, status: str, kind: str, **more: object) -> None:
        usual = {"target": None, "detail": None, "mark": None, "clash": False, "renamed_from": None}
        rows.append({"path": path, "status": status, "kind": kind, **usual, **more})

    for commits in (each for each in work.repositories.values() if each.waiting):
        marked = sorted(path for path, why in work.committed_on_head(commits).items() if why)
        mark = commits.problem or (f"it holds {marked[0]}" if marked else None)
        detail = ", ".join(commits.changed(HEADS, STASHES)) or "HEAD"
        add(commits.path, "modified" if commits.start else "added", "git", detail=detail, mark=mark)
    # Programs that read this know a rename as a deletion and an addition.
    for change in Named(work, words).changes():
        kind = "link" if (change.new or change.old).startswith(LINK) else "file"
        if change.source:
            add(
                change.source,
                "deleted",
                kind,
                mark=change.mark,
                clash=bool(changed_outside.get(change.source)),
            )
        clash = changed_outside.get(change.path, change.new) != change.new
        status = "added" if change.source else _status(change)
        add(
            change.path,
            status,
            kind,
            target=change.target,
            mark=change.mark,
            clash=clash,
            renamed_from=change.source,
        )
    log = [
        {"repository": each.path, "id": name, "message": subject}
        for each in work.repositories.values()
        for name, subject in reversed(each.log)
    ]
    return {
        "run": workspace.name,
        "folder": str(workspace.project),
        "changes": sorted(rows, key=lambda row: str(row["path"])),
        "commits": log,
        "ignored": work.left_behind(),
    }


def diff(work: Work, words: Sequence[str]) -> Iterator[str]:
    """Naming a `.git` shows each of its new commits with its own diff."""
    named, store = Named(work, words), work.workspace.store
    for commits in work.repositories.values():
        if commits.path in named.paths and commits.log:
            given = "".join(f"{name}\n" for name, _ in reversed(commits.log))
            options = ("--no-walk=unsorted", "--patch", "--cc", "--root", "--stdin")
            yield from history_of(work.workspace, commits.prefix)("log", *options, given=given).split("\n")[
                :-1
            ]
    changes = named.changes()
    yield from (f"# {line(change)}" for change in changes if change.mark)
    nothing = empty_tree(store.git)
    old = store.patch(nothing, {each.paths[0]: each.old for each in changes if each.old})
    new = store.patch(nothing, {each.path: each.new for each in changes if each.new})
    yield from store.git("diff-tree", "-r", "--patch", "-M", old, new).split("\n")[:-1]
    counts = store.git("diff-tree", "-r", "-z", "--numstat", "--no-renames", old, new).split("\0")
    binary = {each.removeprefix("-\t-\t") for each in counts if each.startswith("-\t-\t")}
    for change in (each for each in changes if each.path in binary and each.new):
        name = change.new.split()[1]
        is_small = int(store.git("cat-file", "-s", name)) < _LARGEST_FORCED
        if is_small and store.git("cat-file", "blob", name).count("\0") <= _MOST_NULS:
            as_text = ("-r", "--patch", "--text", old, new, "--", f":(literal){change.path}")
            yield from store.git("diff-tree", *as_text).split("\n")[:-1]


def _apply_command(workspace: Workspace, paths: Iterable[str]) -> str:
    return workspace.command("--apply", *spelled(workspace.project, paths))


def report(workspace: Workspace, outcome: Outcome) -> Iterator[str]:
    if outcome.applied:
        yield f"Applied {counted(len(outcome.applied), 'change')} to {workspace.project}."
    elif not outcome.notes:
        # The notes tell of each tag, branch and commit that has arrived.
        yield f"Nothing was applied to {workspace.project}."
    yield from outcome.notes
    if outcome.can_undo and not outcome.held and not outcome.held_commits and not outcome.as_branch:
        yield "For seven days, --undo takes this back."
    for path, why in outcome.failed.items():
        yield f"Could not apply {path}: {why}. The work stays in {workspace.copy}."
    needed = {path: why for each in outcome.held_commits.values() for path, why in each.items()}
    if held := [change for change in outcome.held if change.path not in needed]:
        yield "These are applied only when you name them:"
        yield from map(line, held)
        command = _apply_command(workspace, (each.path for each in held))
        yield f"Read them with --diff. To take them: {command}"
    if needed:
        yield "The run's commits wait, because git would write these without asking:"
        yield from (f"! {path}  ({why})" for path, why in sorted(needed.items()))
        yield f"Read them with --diff. To take the commits: {_apply_command(workspace, sorted(needed))}"


def conflict_report(workspace: Workspace, conflict: Conflict) -> Iterator[str]:
    yield f"Nothing was changed, because {conflict}."
    if any(os.path.exists(workspace.project / prefix / ".git") for prefix in workspace.record.repositories):
        yield f"To get the work as a branch and merge it yourself: {workspace.command('--branch')}"
    else:
        yield f"The run's files are in {workspace.copy}. To take only some, name them after --apply."


def failure_report(workspace: Workspace, error: Exception) -> str:
    state = "The apply stopped part way" if workspace.record.unfinished else "The work could not be applied"
    return f"{state}: {str(error).rstrip('.')}. Nothing is lost. Once that is fixed, run the apply again."


def outcome_as_json(
    workspace: Workspace, outcome: Outcome, conflict: Conflict | None = None
) -> dict[str, object]:
    return {
        "run": workspace.name,
        "applied": [*outcome.taken_commits, *(path for each in outcome.applied for path in each.paths)],
        "held": [*outcome.held_commits, *(path for each in outcome.held for path in each.paths)],
        "clashes": sorted(conflict.paths) if conflict else [],
        "failed": [{"path": path, "error": why} for path, why in outcome.failed.items()],
        "notes": list(conflict_report(workspace, conflict)) if conflict else outcome.notes,
    }
