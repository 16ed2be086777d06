"""Snapshots of folders, as trees in a repository that the jail never sees, and git's merge of them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from egressguard.core.policy.text import printable
from egressguard.workspace import Conflict
from egressguard.workspace.git import Git, Runner, joined, split

LINK, EXECUTABLE, SUBMODULE = "120000", "100755", "160000"
# How the mode of a file begins, whether it is executable or not.
PLAIN = "100"
# Bytes stay as they are, and a .gitattributes of the jail's can neither run a filter nor hide a diff.
_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !eol !diff !merge\n"
_SETTINGS = "[core]\ncompression = 1\nquotePath = false\n[user]\nname = egressguard\nemail = none\n"
_MOST_NAMED = 10
# Names that some file system takes for .git, and links that it takes for .gitmodules. Git refuses both.
_LIKE_GIT = re.compile(r"(?:^|[/\\])(?:\.git|git~1)[. ]*(?:[:/\\]|\Z)", re.IGNORECASE)
_LIKE_GITMODULES = re.compile(r"(?:^|[/\\])(?:\.gitmodules|\w{0,6}~\d+)[. ]*(?:[:/\\]|\Z)", re.IGNORECASE)


class Difference(NamedTuple):
    path: str
    # Entries, as `record` describes them.
    old: str
    new: str
    # The path that the file had before, if it was renamed.
    source: str | None = None


def git_can_store(path: str, *, is_link: bool) -> bool:
    is_like_git = "git" in path.lower() and _LIKE_GIT.search(path)
    return not (is_like_git or (is_link and _LIKE_GITMODULES.search(path)))


def some(names: Collection[str]) -> str:
    """A short list of names for a message. A line break in a name could forge a line of our advice."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return printable(", ".join(sorted(names)[:_MOST_NAMED])) + more


def empty_tree(git: Runner) -> str:
    return git.line("hash-object", "-t", "tree", "--stdin")


def differences(git: Runner, old: str, new: str, *, renames: bool = False) -> list[Difference]:
    """Between two trees or commits. An id of "" stands for no files at all."""
    if old == new:
        return []
    ends = (each or empty_tree(git) for each in (old, new))
    fields = iter(split(git("diff-tree", "-r", "-z", "-M" if renames else "--no-renames", *ends)))
    found = []
    for header in fields:
        old_mode, new_mode, old_id, new_id, status = header[1:].split()
        source = next(fields) if status.startswith("R") else None
        sides = ((old_mode, old_id), (new_mode, new_id))
        before, after = (f"{mode} {name}" if int(mode) else "" for mode, name in sides)
        found.append(Difference(next(fields), before, after, source))
    return found


def entries(git: Runner, tree: str) -> dict[str, str]:
    lines = (line.partition("\t") for line in split(git("ls-tree", "-r", "-z", tree)))
    return {path: f"{head[:6]} {head.rpartition(' ')[2]}" for head, _, path in lines}


def set_entries(git: Runner, changed: Mapping[str, str]) -> None:
    """Changes the index that `git` uses. Removals go first, so a file and a folder can change places."""
    if changed:
        removal = f"0 {'0' * len(empty_tree(git))}"
        ordered = sorted(changed.items(), key=lambda pair: bool(pair[1]))
        lines = (f"{entry or removal}\t{path}" for path, entry in ordered)
        git("update-index", "-z", "--index-info", given=joined(lines))


class Store:
    """The caller holds the workspace's lock. Each method raises GitError or OSError."""

    def __init__(self, git: Git, workspace: Path) -> None:
        self._programs, self._workspace = git, workspace
        self.folder = workspace / "store"
        self.git = git.own(self.folder)

    def create(self, object_format: str, borrowed: Path | None) -> None:
        """With the project's own objects `borrowed`, a file that is committed takes no more room here."""
        self._programs.create(self.folder, object_format)
        (self.folder / "info").mkdir(exist_ok=True)
        (self.folder / "info/attributes").write_text(_ATTRIBUTES)
        with (self.folder / "config").open("a") as config:
            config.write(_SETTINGS)
        if borrowed:
            objects = self.folder / "objects"
            (objects / "info/alternates").write_text(os.path.relpath(borrowed / "objects", objects) + "\n")

    @contextmanager
    def scratch_index(self) -> Iterator[Path]:
        index = self.folder / f"scratch-{os.urandom(4).hex()}"
        try:
            yield index
        finally:
            index.unlink(missing_ok=True)

    def _reader(self, root: Path, *, trusted: bool) -> Runner:
        if trusted or not root.is_relative_to(self._workspace):
            return replace(self.git, folder=root).using(GIT_WORK_TREE=root)
        # A running jail can swap a folder for a link after git has looked at it. Here that leads nowhere.
        history = self._workspace / "history"
        mounts = ["--ro-bind", root, root, "--ro-bind", history, history, "--bind", self.folder, self.folder]
        confined = self._programs.confined(mounts, root, self._workspace)
        return confined.using(GIT_DIR=self.folder, GIT_WORK_TREE=root)

    def snapshot(self, root: Path, paths: Collection[str], index: Path, *, trusted: bool = False) -> str:
        """The tree of exactly these files. With the same `index` as before, only changed files are read."""
        # We hold the workspace's lock, so only a crash can have left this.
        index.with_name(f"{index.name}.lock").unlink(missing_ok=True)
        if not paths:
            # With nothing to read, no sandbox is needed.
            index.unlink(missing_ok=True)
            return self.git.line("mktree")
        git = self._reader(root, trusted=trusted).using(GIT_INDEX_FILE=index)
        before = split(self.git.using(GIT_INDEX_FILE=index)("ls-files", "-z")) if index.exists() else ()
        if gone := set(before).difference(paths):
            git("update-index", "--force-remove", "-z", "--stdin", given=joined(gone))
        git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=joined(sorted(paths)))
        return git.line("write-tree")

    def read(self, root: Path, paths: Collection[str]) -> dict[str, str]:
        """Stores these files, and returns their entries."""
        if not paths:
            return {}
        with self.scratch_index() as index:
            return entries(self.git, self.snapshot(root, paths, index))

    def patch(self, tree: str, changed: Mapping[str, str]) -> str:
        if not changed:
            return tree
        with self.scratch_index() as index:
            git = self.git.using(GIT_INDEX_FILE=index)
            git("read-tree", tree)
            set_entries(git, changed)
            return git.line("write-tree")

    def export(self, wanted: Mapping[str, str], folder: Path) -> None:
        """Writes these entries into an empty folder."""
        with self.scratch_index() as index:
            git = self.git.using(GIT_INDEX_FILE=index, GIT_WORK_TREE=folder)
            set_entries(git, wanted)
            git("checkout-index", "--all")

    def merge(self, base: str, ours: str, theirs: str) -> str:
        """Raises Conflict."""
        if base in (ours, theirs) or ours == theirs:
            return theirs if base == ours else ours
        # Before git 2.40, merge-tree finds its base only through commits.
        parent = self.git.line("commit-tree", "-m", "base", base)
        sides = (self.git.line("commit-tree", "-m", "side", "-p", parent, tree) for tree in (ours, theirs))
        command = ("merge-tree", "--write-tree", "--name-only", "-z", *sides)
        tree, *rest = split(self.git(*command, accept=(0, 1)))
        # A clean merge prints the tree alone. A conflict adds its paths, an empty field, and messages.
        if rest:
            paths = {re.sub(r"~[0-9a-f]{40,}\Z", "", path) for path in rest[: rest.index("")]}
            raise Conflict(
                f"both you and the run changed {some(paths) or 'a folder that was renamed'}", paths
            )
        return tree
