"""Finding what waits in a workspace: changed files, commits, and the ignored files that stay behind."""

import hashlib
import os
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from egressguard.workspace import STAGING, WorkspaceError, files
from egressguard.workspace.commits import HEADS, STASHES, TAGS, Commits, history_of, receive, revisions
from egressguard.workspace.folders import Workspace
from egressguard.workspace.git import GitError, Runner, split
from egressguard.workspace.ignoring import ignored_among, is_always_ignored, only_ignores_more
from egressguard.workspace.project import list_project
from egressguard.workspace.trees import (
    EXECUTABLE,
    LINK,
    PLAIN,
    SUBMODULE,
    differences,
    entries,
    git_can_store,
)

if TYPE_CHECKING:
    from egressguard.workspace.marks import Marks

IGNORED = "it is an ignored file"
EXCLUDED = "the run was not given it"
IN_THE_WAY = "it would replace an ignored file or folder of yours"
_LARGEST_NEW_FILE = 1024**3
# In characters, each of which may take four of the 4,096 bytes that a path can have.
_LONGEST_PATH = 900
_MOST_NEW_REPOSITORIES = 100
_ATTEMPTS = 3


class Change(NamedTuple):
    path: str
    # Entries, as `record` describes them.
    old: str
    new: str
    # The path that the file had before, if it was renamed.
    source: str | None = None
    # Why it is applied only when it is named.
    mark: str | None = None
    # Where it leads, if it is a link.
    target: str | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.source, self.path) if self.source else (self.path,)


@dataclass(slots=True)
class _Contents:
    paths: set[str] = field(default_factory=set)
    oversized: set[str] = field(default_factory=set)
    # The prefix of each folder that holds a `.git`.
    prefixes: list[str] = field(default_factory=list)
    # The paths that git cannot store.
    refused: list[str] = field(default_factory=list)


def _list_contents(root: Path, excluded: Collection[str]) -> _Contents:
    contents = _Contents()

    def is_skipped(path: str) -> bool:
        if path == ".git" or path.endswith("/.git"):
            contents.prefixes.append(path.removesuffix(".git"))
            return True
        if len(path) > _LONGEST_PATH:
            contents.refused.append(path[:100] + "...")
            return True
        return path in excluded

    # The jail can take away our right to read what it wrote.
    if (top := files.status(root)) and top.st_mode & 0o700 != 0o700:
        files.set_mode(root, 0o700)
    for path, found in files.walk(root, is_skipped):
        needed = 0o500 if files.is_folder(found) else 0o400
        if found.st_mode & needed != needed:
            files.set_mode(root / path, found.st_mode & 0o777 | needed)
        if not files.has_content(found):
            continue
        if not git_can_store(path, is_link=files.is_link(found)):
            contents.refused.append(path)
        else:
            contents.paths.add(path)
            if found.st_size > _LARGEST_NEW_FILE:
                contents.oversized.add(path)
    return contents


class Work:
    """The workspace as it is now. The caller holds its lock. Raises WorkspaceError or OSError.

    `users_files` are compared even if they were ignored when the run began.
    """

    def __init__(self, workspace: Workspace, users_files: Collection[str] = ()) -> None:
        self.workspace, self._record, self._store = workspace, workspace.record, workspace.store
        if not self._record.base:
            raise WorkspaceError(f"the run {workspace.name} has not finished copying the project.")
        self.base = entries(self._store.git, self._record.base)
        self.excluded = {*self._record.excluded, STAGING}
        self.notes: list[str] = []
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._take_snapshot(users_files)
                break
            except (GitError, FileNotFoundError, PermissionError) as error:
                if workspace.in_use() and "Permission denied" in str(error):
                    # An image's user owns the workspace until then.
                    raise WorkspaceError(f"try again when the run has ended: {error}") from None
                # A run that is still going may remove a file just as it is read.
                if not attempts_left or not workspace.in_use():
                    raise

    def _take_snapshot(self, users_files: Collection[str]) -> None:
        copy, known = self.workspace.copy, self._record.repositories
        contents = _list_contents(copy, self.excluded)
        made = {prefix for prefix in contents.prefixes if prefix not in known}
        # A second working tree holds the whole project again. Its commits arrive with the repository's.
        worktrees = {each for each in made if each and b"/worktrees/" in self._read(f"{each}.git")}
        made = {each for each in made - worktrees if git_can_store(each, is_link=False)}
        self._lists = dict.fromkeys(made, "") | self._record.ignore_lists
        made -= self._ignored_among(made - {""})
        if len(made) > _MOST_NEW_REPOSITORIES:
            raise WorkspaceError(f"the run made more than {_MOST_NEW_REPOSITORIES} repositories in {copy}.")
        new = contents.paths.difference(self.base, users_files)
        self.ignored = self._ignored_among(new) | (new & contents.oversized)
        self.ignored.update(path for path in new if path.startswith(tuple(worktrees)))
        paths, prefixes = contents.paths - self.ignored, sorted({*known, *made})
        # The files and the commits go to separate repositories, and each mostly waits for its sandboxes.
        with ThreadPoolExecutor(1) as pool:
            snapshot = pool.submit(self._store.snapshot, copy, paths, self._store.folder / "copy-index")
            self.repositories = {prefix: receive(self.workspace, prefix) for prefix in prefixes}
        self.tree = snapshot.result()
        self.notes = [
            f"git cannot store the name {each}, so it stays in {copy}." for each in contents.refused[:5]
        ]
        self.notes += (
            f"{each} is a second working tree. Its branch arrives, but not its uncommitted changes."
            for each in sorted(worktrees)[:5]
        )

    def _read(self, path: str) -> bytes:
        with suppress(OSError):
            return files.read(self.workspace.copy / path)
        return b""

    def _ignored_by_user(self, paths: Iterable[str]) -> set[str]:
        """The rules from the start of the run count, so the jail gains nothing by emptying a .gitignore."""
        return ignored_among(self._store, paths, self._record.ignore_lists, self._record.ignore_files.get)

    def _ignored_among(self, paths: set[str]) -> set[str]:
        """The jail can add rules, as when it starts a project or makes a virtual environment."""
        ignored = self._ignored_by_user(paths)
        rest = paths - ignored
        return ignored | ignored_among(
            self._store, rest, self._lists, lambda path: os.fsdecode(self._read(path))
        )

    @cached_property
    def marks(self) -> "Marks":
        # The start of a run judges no change, and is quicker without this code.
        from egressguard.workspace.marks import Marks

        project = self.workspace.project
        links = [path for path, entry in self.base.items() if entry.startswith(LINK)]
        return Marks(
            self.workspace, links + [each for each in self._record.ignored if (project / each).is_symlink()]
        )

    @cached_property
    def _users_ignored(self) -> set[str]:
        """What the jail must not get of the user's files as they are now. A folder ends with a slash."""
        workspace, excluded = self.workspace, self._record.excluded
        if not workspace.project.is_dir():
            return set()
        listing = list_project(workspace.git, workspace.project, excluded, self._store.folder)
        return {*listing.ignored, *excluded}

    def holds_ignored(self, prefix: str) -> bool:
        """Whether a file in this folder of the user's stays out of a workspace only by an ignore rule."""
        below = (path for path in self._users_ignored if path.startswith(prefix))
        return any(not is_always_ignored(path) and path not in self.excluded for path in below)

    def _in_the_way(self, paths: Collection[str]) -> Iterator[str]:
        """Git removes an ignored file without asking, even to put a file in the place of its folder."""
        ignored = self._users_ignored - self._record.shared_ignored.keys() if paths else set()
        places = {path.rstrip("/") for path in ignored}
        above = {parent for path in ignored for parent in files.parents(path)}
        for path in paths:
            is_there = files.is_within(path, places) and files.status(self.workspace.project / path)
            if path in above or files.is_within(path, ignored) or is_there:
                yield path

    def judge(self, git: Runner, path: str, old: str, new: str) -> Change:
        """The change with its mark. `git` is a repository that holds the content."""
        mark = self.marks.of_path(path)
        target = git("cat-file", "blob", new.split()[1])[:4096] if new.startswith(LINK) else None
        if target is not None:
            mark = mark or self.marks.of_link(path, target)
        elif new.startswith(EXECUTABLE):
            mark = mark or self.marks.of_program(path)
        if not mark and os.path.basename(path) == ".gitignore":
            # Each is judged alone, since any of the others may be held back. Git reads no rules from a link.
            texts = (
                git("cat-file", "blob", each.split()[1]) if each.startswith(PLAIN) else ""
                for each in (old, new)
            )
            if not only_ignores_more(*texts) and self.holds_ignored(path.removesuffix(".gitignore")):
                mark = "it drops or reverses a rule, so the next run could see your ignored files"
        return Change(path, old, new, None, mark, target)

    @cached_property
    def changes(self) -> list[Change]:
        """In the order of their paths."""
        git, changes = self._store.git, []
        for each in differences(git, self._record.base, self.tree, renames=True):
            if each.source:
                gone = self.judge(git, each.source, each.old, "")
                come = self.judge(git, each.path, "", each.new)
                # As one change, naming the harmless side of a rename would apply the marked side too.
                renamed = come._replace(old=each.old, source=each.source)
                changes += [gone, come] if gone.mark or come.mark else [renamed]
            elif not each.new.startswith(SUBMODULE):
                changes.append(self.judge(git, each.path, each.old, each.new))
        # An .envrc counts as ignored, but a user who asked for one must be able to see it.
        shown = [path for path in self.ignored if os.path.basename(path) == ".envrc"]
        shown = [path for path in shown if not self._ignored_among({path.removesuffix(".envrc") + "-"})]
        return sorted(changes + self.ignored_changes(shown), key=lambda change: change.path)

    @cached_property
    def in_overlays(self) -> dict[str, str]:
        """The files that the jail wrote in dependency folders, each with that folder."""
        return {
            f"{folder}/{path}": folder
            for folder in self._record.overlays
            for path in _list_contents(self.workspace.overlay(folder) / "upper", ()).paths
            if not files.is_within(f"{folder}/{path}", self.excluded)
        }

    def ignored_changes(self, paths: Iterable[str]) -> list[Change]:
        """Reads these ignored files, which no snapshot holds."""
        workspace, paths = self.workspace, set(paths)
        new = self._store.read(workspace.copy, paths & self.ignored)
        old = dict(self._record.shared_ignored)
        for folder in {self.in_overlays[path] for path in paths - self.ignored}:
            inner = [
                path.removeprefix(f"{folder}/") for path in paths if self.in_overlays.get(path) == folder
            ]
            written = self._store.read(workspace.overlay(folder) / "upper", inner)
            new |= {f"{folder}/{path}": entry for path, entry in written.items()}
        # The jail began with the user's version of a dependency, unless the user has changed it since.
        statuses = {
            path: files.status(workspace.project / path) for path in paths - self.ignored - old.keys()
        }
        unchanged = [
            path
            for path, found in statuses.items()
            if found and files.has_content(found) and found.st_ctime < self._record.began
        ]
        old |= self._store.read(workspace.project, unchanged)
        changed = {path: entry for path, entry in new.items() if entry != old.get(path)}
        return [
            self.judge(self._store.git, path, old.get(path, ""), entry) for path, entry in changed.items()
        ]

    def left_behind(self) -> int:
        """How many ignored files the jail has written."""
        listed = {change.path for change in self.changes}
        return len((self.ignored | self.in_overlays.keys()) - listed - self._record.shared_ignored.keys())

    def committed(self, prefix: str, git: Runner, old: str, new: str) -> dict[str, str | None]:
        """Each path that the commits after `old` change, with any reason not to write it unasked."""
        if not new or old == new:
            return {}
        # A change that a later commit takes back counts too, since a rebase or a push would carry it.
        options = ("-z", "--format=", "--name-only", "--no-renames", "--root", "-c", "--stdin")
        touched = split(git("log", *options, given=revisions([new], filter(None, [old]))))
        marks = {prefix + path: self.marks.of_path(prefix + path) for path in touched if path}
        written = []
        for each in differences(git, old, new):
            path = prefix + each.path
            marks[path] = self.judge(git, path, each.old, each.new).mark
            is_known_submodule = each.new.startswith(SUBMODULE) and f"{path}/" in self._record.repositories
            if each.new and not is_known_submodule:
                written.append(path)
        for path in self._ignored_by_user(marks.keys() - self.base.keys()) | (marks.keys() & self.ignored):
            marks[path] = marks[path] or IGNORED
        marks |= dict.fromkeys(self._in_the_way(written), IN_THE_WAY)
        return marks | {path: EXCLUDED for path in marks if files.is_within(path, self.excluded)}

    def committed_on_head(self, commits: Commits) -> dict[str, str | None]:
        history = history_of(self.workspace, commits.prefix)
        return self.committed(commits.prefix, history, commits.began.commit, commits.now.commit)

    def lost_worktrees(self) -> list[str]:
        """The working trees that the jail added in its temporary folders."""
        found = []
        for prefix in self._record.repositories:
            with suppress(OSError):
                for name in files.listing(self.workspace.copy / prefix / ".git/worktrees"):
                    tree = Path(
                        os.fsdecode(self._read(f"{prefix}.git/worktrees/{name}/gitdir")[:1000])
                    ).parent
                    if tree.is_absolute() and not tree.is_relative_to(self.workspace.project):
                        found.append(str(tree))
        return found

    @property
    def is_empty(self) -> bool:
        if any(each.waiting for each in self.repositories.values()) or self.tree != self._record.base:
            return False
        return not (self.ignored and self.changes)

    @property
    def fingerprint(self) -> str:
        states = [(each.now.commit, each.changed(HEADS, STASHES)) for each in self.repositories.values()]
        return hashlib.sha256(ascii((self.tree, states)).encode()).hexdigest()

    def note_whether_waiting(self) -> None:
        """Saves the record. Work that has been delivered as a branch no longer exists here alone."""
        self._record.waiting = not self.is_empty and self.fingerprint != self._record.delivered_work
        self.workspace.save()

    def note_end_of_run(self) -> None:
        has_tags = any(each.changed(TAGS) for each in self.repositories.values())
        self._record.holds_more = bool(self.left_behind() or self.notes or has_tags)
        self._record.used = time.time()
        self.note_whether_waiting()
