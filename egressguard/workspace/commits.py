"""Receiving the jail's commits, and passing them on to the user's repository.

The host's git never opens a git folder of the jail's. A confined git lists its refs and packs the new
objects. The host checks that pack as `git fetch` would with fsck on, and keeps it in a repository of our own.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from egressguard.workspace import HISTORY_INSIDE, WorkspaceError, files
from egressguard.workspace.folders import Workspace
from egressguard.workspace.git import LARGEST_PACK, GitError, Runner, split
from egressguard.workspace.project import UsersRepository, read_refs
from egressguard.workspace.record import Repository

HEADS, TAGS = "refs/heads/", "refs/tags/"
# Not a name of git's. Under it are the stashes, and the commits that only a second working tree names.
STASHES = "stashes/"
_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_REF = re.compile(r"refs/(?:heads|tags)/[^\x00-\x20\x7f]{1,200}")
_LFS_OBJECT = re.compile(r"([0-9a-f]{2})/([0-9a-f]{2})/\1\2[0-9a-f]{60}")
_SECONDS_TO_LIST = 20


@dataclass(slots=True)
class Commits:
    """What the jail did in one repository."""

    prefix: str
    # None if the jail made the repository.
    start: Repository | None
    now: Repository
    # The new commits, newest first, each with the first line of its message.
    log: list[tuple[str, str]] = field(default_factory=list)
    # Why they cannot be received.
    problem: str | None = None

    @property
    def path(self) -> str:
        return f"{self.prefix}.git"

    @property
    def began(self) -> Repository:
        return self.start or Repository(self.now.branch)

    def changed(self, *kinds: str) -> dict[str, str]:
        """The refs of these kinds that are new or have moved."""
        old = self.began.refs
        return {
            ref: new for ref, new in self.now.refs.items() if ref.startswith(kinds) and old.get(ref) != new
        }

    @property
    def head_moved(self) -> bool:
        return self.now.commit != self.began.commit

    @property
    def switched(self) -> bool:
        return self.now.branch != self.began.branch

    @property
    def waiting(self) -> bool:
        return bool(self.problem or self.head_moved or self.changed(HEADS, STASHES))


def history_of(workspace: Workspace, prefix: str) -> Runner:
    return workspace.git.own(workspace.history(prefix), workspace.folder)


def revisions(wanted: Iterable[str], known: Iterable[str]) -> str:
    return "".join([*(f"{each}\n" for each in wanted), *(f"^{each}\n" for each in known)])


def _kinds(git: Runner, ids: Iterable[str]) -> dict[str, str]:
    lines = git(
        "cat-file", "--batch-check=%(objectname) %(objecttype)", given=revisions(ids, ())
    ).splitlines()
    return {name: kind for name, _, kind in (line.partition(" ") for line in lines)}


def _present(git: Runner, ids: Iterable[str]) -> set[str]:
    return {name for name, kind in _kinds(git, ids).items() if kind != "missing"}


def _transfer(source: Runner, target: Runner, asked: str, scratch: Path, *options: str) -> None:
    with tempfile.TemporaryFile(dir=scratch) as pack:
        source("pack-objects", "--revs", "--stdout", "--quiet", "--missing=allow-any", given=asked, into=pack)
        pack.seek(0)
        target("index-pack", "--stdin", *options, given=pack)


def _take_pack(workspace: Workspace, prefix: str, source: Runner, asked: str) -> None:
    """Git makes its last checks after it has stored a pack, and a stored pack would count as checked."""
    name, checks = f"pack-{os.urandom(20).hex()}", ("--fsck-objects", f"--max-input-size={LARGEST_PACK}")
    with tempfile.TemporaryDirectory(dir=workspace.folder) as aside:
        _transfer(
            source, history_of(workspace, prefix), asked, workspace.folder, *checks, f"{aside}/{name}.pack"
        )
        for file in (f"{name}.pack", f"{name}.idx"):
            os.rename(f"{aside}/{file}", workspace.history(prefix) / "objects/pack" / file)


def _detached_elsewhere(jail: Runner) -> list[str]:
    """The commits of second working trees that no branch holds."""
    trees = jail("worktree", "list", "--porcelain", "-z", seconds=_SECONDS_TO_LIST).split("\0\0")[1:]
    heads = {
        line.removeprefix("HEAD ") for tree in trees if "\0detached" in tree for line in tree.split("\0")
    }
    if not (heads := set(filter(_ID.fullmatch, heads))):
        return []
    options = ("--stdin", "--ignore-missing", "--not", "--branches", "--remotes", "--tags", "HEAD")
    return sorted(heads.intersection(jail("rev-list", *options, given=revisions(heads, ())).split()))


def _check_complete(git: Runner, wanted: set[str], known: set[str]) -> None:
    # With this option, rev-list in git 2.45 and later passes over a tip that is missing.
    if _present(git, wanted) != wanted:
        raise GitError("a commit is missing")
    git(
        "rev-list",
        "--objects",
        "--quiet",
        "--missing=allow-promisor",
        "--stdin",
        given=revisions(wanted, known),
    )


def receive(workspace: Workspace, prefix: str) -> Commits:
    start = workspace.record.repositories.get(prefix)
    unchanged = start or Repository()
    # Deleting a git folder in the jail deletes nothing of the user's.
    if not files.status(workspace.copy / prefix / ".git"):
        return Commits(prefix, start, unchanged)
    try:
        return _receive(workspace, prefix, start)
    except (GitError, OSError) as error:
        return Commits(prefix, start, unchanged, problem=str(error))


def _receive(workspace: Workspace, prefix: str, start: Repository | None) -> Commits:
    project = workspace.project
    mounts = ["--ro-bind", workspace.copy, project, "--ro-bind", workspace.folder / "history", HISTORY_INSIDE]
    jail = workspace.git.confined(mounts, Path("/"), workspace.folder).using(
        GIT_DIR=project / prefix / ".git"
    )
    now = read_refs(jail, _SECONDS_TO_LIST)
    stashes = jail("rev-list", "--walk-reflogs", "refs/stash").split() if "refs/stash" in now.refs else []
    if files.status(workspace.copy / prefix / ".git/worktrees"):
        stashes += _detached_elsewhere(jail)
    now.refs = {ref: each for ref, each in now.refs.items() if ref.startswith((HEADS, TAGS))}
    names = [*now.refs, *filter(None, [now.branch])]
    now.refs |= {STASHES + each: each for each in stashes}
    if not all(map(_ID.fullmatch, now.tips())) or not all(map(_REF.fullmatch, names)):
        raise GitError("one of its branches or tags has a name that is too long or not valid")
    commits = Commits(prefix, start, now)
    known = commits.began.tips()
    branches = {now.commit, *commits.changed(HEADS, STASHES).values()} - {"", commits.began.commit}
    if not (wanted := branches.union(commits.changed(TAGS).values())):
        return commits

    workspace.git.create(workspace.history(prefix), "sha1" if len(min(wanted)) == 40 else "sha256")
    history, asked = history_of(workspace, prefix), revisions(wanted, known)
    if not start:
        shallow = os.fsdecode(files.read(workspace.copy / prefix / ".git/shallow")).split()
        files.write(
            workspace.history(prefix) / "shallow", revisions(filter(_ID.fullmatch, shallow), ()).encode()
        )
    try:
        _check_complete(history, wanted, known)
    except GitError:
        borrowed = f"{HISTORY_INSIDE}/{workspace.history(prefix).name}/objects"
        _take_pack(workspace, prefix, jail.using(GIT_ALTERNATE_OBJECT_DIRECTORIES=borrowed), asked)
        _check_complete(history, wanted, known)
    if branches:
        if set(_kinds(history, branches).values()) != {"commit"}:
            raise GitError("one of its branches names something that is not a commit")
        log = history(
            "log", "-z", "--topo-order", "--format=%H %s", "--stdin", given=revisions(branches, known)
        )
        commits.log = [(name, subject) for name, _, subject in (each.partition(" ") for each in split(log))]
    return commits


def send(workspace: Workspace, prefix: str, tips: Iterable[str], target: UsersRepository) -> None:
    """Gives the user's repository all that these commits need. No ref changes."""
    history = history_of(workspace, prefix)
    # The commit that holds a run's uncommitted changes was made in the user's repository itself.
    tips = _present(history, set(tips) - {""})
    began = workspace.record.repositories.get(prefix, Repository()).tips()
    # The user may have rewritten and pruned the commits that the run began with.
    known = _present(target.git, began)
    if tips - known:
        _transfer(history, target.git, revisions(tips, known), workspace.folder)
        _send_large_files(workspace.copy / prefix / ".git/lfs/objects", target.common_folder / "lfs/objects")


def _send_large_files(source: Path, target: Path) -> None:
    """The objects of Git LFS lie outside git's own. Each is named by its hash, which is checked."""
    for name, found in files.walk(source):
        if files.is_plain(found) and _LFS_OBJECT.fullmatch(name) and not (target / name).exists():
            if found.st_size > LARGEST_PACK:
                raise WorkspaceError(f"{source / name} is larger than {LARGEST_PACK // 1024**3} GB")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with files.reading(source / name) as original, tempfile.NamedTemporaryFile(dir=target) as file:
                shutil.copyfileobj(original, file)
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() == Path(name).name:
                    os.link(file.name, target / name)
