"""Delivering work as branches in the user's repository. Nothing here touches a file of the working tree."""

import os
import re
import shlex
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

from egressguard.workspace import WorkspaceError, files
from egressguard.workspace.commits import HEADS, STASHES, Commits, history_of, send
from egressguard.workspace.git import GitError, split
from egressguard.workspace.ignoring import owner
from egressguard.workspace.operation import checked_out_branches, update_refs, users_repository
from egressguard.workspace.project import UsersRepository
from egressguard.workspace.record import Move
from egressguard.workspace.review import Work
from egressguard.workspace.trees import LINK, SUBMODULE, differences, empty_tree, entries, set_entries, some

_MOST_LISTED = 20
# Git would read such a name as an option, an object, one of its own refs, or a branch that we made.
_RESERVED = re.compile(
    r"-.*|@|[0-9a-f]{7,}|[A-Z_]*HEAD|stash|(?:refs|heads|tags|remotes|egressguard)(?:/.*)?"
)


class Delivery:
    """Plans the branches for one repository. `moves` holds the plan, and `notes` what to tell the user."""

    def __init__(self, work: Work, commits: Commits, repository: UsersRepository) -> None:
        self._work, self._commits, self._repository = work, commits, repository
        self._workspace, self._git = work.workspace, repository.git
        self._refs = dict(repository.state.refs)
        self._checked_out = checked_out_branches(repository)
        # Beside a branch named `egressguard`, no name below `egressguard/` could ever be free.
        start = (
            "egressguard-" if f"{HEADS}egressguard" in (*self._refs, *self._checked_out) else "egressguard/"
        )
        self._default = start + re.sub(r"\.(?=\.|lock\Z|\Z)", "-", work.workspace.name)
        self.moves: list[Move] = []
        self.notes: list[str] = []

    def _is_ours(self, ref: str) -> bool:
        """A branch that we made can be updated, as long as the user has neither moved it nor is on it."""
        delivered = self._workspace.record.delivered.get(f"{self._commits.prefix}:{ref}")
        is_planned = any(move.ref == ref for move in self.moves)
        return (
            bool(delivered)
            and delivered == self._refs.get(ref)
            and not is_planned
            and ref not in self._checked_out
        )

    def _is_free(self, name: str) -> bool:
        ref = HEADS + name
        # Git keeps refs as files, so a branch `a` and a branch `a/b` cannot both exist.
        taken = (*self._refs, *self._checked_out)
        return self._is_ours(ref) or not any(
            f"{each}/".startswith(f"{ref}/") or ref.startswith(f"{each}/") for each in taken
        )

    def _means_something(self, name: str) -> bool:
        """A branch of this name would change what `git switch NAME` or `git merge NAME` does."""
        remotes = {
            key.split(".", 1)[1].rpartition(".")[0]
            for key, _, _ in self._repository.settings
            if key.startswith("remote.")
        }
        others = [f"refs/{name}", f"refs/tags/{name}", f"refs/remotes/{name}"]
        others += (f"refs/remotes/{remote}/{name}" for remote in remotes)
        return (
            bool(_RESERVED.fullmatch(name))
            or files.is_within(name, remotes)
            or any(each in self._refs for each in others)
        )

    def _spare_name(self, suffix: str, commit: str) -> str:
        names = (f"{self._default}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
        return next(name for name in names if self._refs.get(HEADS + name) == commit or self._is_free(name))

    def _plan(self, name: str, commit: str) -> None:
        ref, prefix = HEADS + name, self._commits.prefix
        if (old := self._refs.get(ref, "")) == commit:
            return
        self.moves.append(Move(prefix, ref, old, commit))
        self._refs[ref] = commit
        if old:
            # The run may since have dropped what we delivered before, which then exists only here.
            send(self._workspace, prefix, [commit], self._repository)
            if self._git("rev-list", "--max-count=1", old, f"^{commit}"):
                self._plan(kept := self._spare_name(f"-earlier-{old[:7]}", old), old)
                self.notes.append(f"What {name} held before is now on the branch {kept}.")

    def _git_command(self, *words: str) -> str:
        tree = self._repository.tree
        here = os.path.relpath(os.getcwd(), self._workspace.project) + "/-"
        is_here = not here.startswith("../") and owner(here, self._work.repositories) == self._commits.prefix
        return shlex.join(["git", *([] if is_here else ["-C", str(tree)]), *words])

    def add_side_branches(self) -> None:
        """Each new or moved branch and each stash, apart from the branch that the run began and ended on."""
        commits = self._commits
        for ref, commit in sorted(commits.changed(HEADS, STASHES).items()):
            name = ref.removeprefix(HEADS)
            if ref.startswith(STASHES):
                self._plan(name := self._spare_name(f"-stash-{commit[:7]}", commit), commit)
                self.notes.append(f"A stash or a detached commit of the run's is on the branch {name}.")
            elif (ref != commits.began.branch or commits.switched) and self._refs.get(ref) != commit:
                if not self._is_ours(ref) and (self._means_something(name) or not self._is_free(name)):
                    name = self._spare_name(f"/{name}", commit)
                self._plan(name, commit)
                self.notes.append(f"The run's branch {ref.removeprefix(HEADS)} has arrived as {name}.")

    def add_work(self, paths: Collection[str], name: str | None, *, always: bool) -> None:
        """The run's HEAD, with the changes at `paths` on top. Unless `always`, a side branch may do."""
        commits = self._commits
        send(self._workspace, commits.prefix, [commits.now.commit], self._repository)
        if not (tip := self._commit_the_rest(paths)):
            return
        arrived = [move.ref.removeprefix(HEADS) for move in self.moves if move.new == tip]
        if name is None:
            name = arrived[0] if arrived and not always else self._spare_name("", tip)
        elif name.startswith("-") or not self._git(
            "check-ref-format", "--normalize", HEADS + name, accept=(0, 1)
        ):
            raise WorkspaceError(f"{name!r} cannot be the name of a branch. Nothing was done.")
        elif self._refs.get(HEADS + name) != tip and not self._is_free(name):
            raise WorkspaceError(f"the branch {name} exists already. Choose another name. Nothing was done.")
        self._plan(name, tip)
        self.notes += self._advice(name, tip)

    def _commit_the_rest(self, paths: Collection[str]) -> str:
        commits, git, store = self._commits, self._git, self._workspace.store
        prefix, parent = commits.prefix, commits.now.commit
        now, paths = entries(store.git, self._work.tree), set(paths)
        # The run may have committed a change and then taken it back in the file alone. No diff shows that.
        for each in differences(history_of(self._workspace, prefix), commits.began.commit, parent):
            path = prefix + each.path
            is_added = not each.old and not each.new.startswith(SUBMODULE)
            if path in now or (is_added and not files.status(self._workspace.copy / path)):
                paths.add(path)
        changed = {path.removeprefix(prefix): self._as_git_adds(path, now.get(path, "")) for path in paths}
        with store.scratch_index() as index:
            builder = git.using(GIT_INDEX_FILE=index)
            builder("read-tree", parent or "--empty")
            set_entries(builder, changed)
            tree = builder.line("write-tree", "--missing-ok")
        if tree == (git.line("rev-parse", f"{parent}^{{tree}}") if parent else empty_tree(git)):
            return parent
        # With the time of the run, delivering the same work again gives the same commit.
        date = f"{int(self._workspace.record.used)} +0000"
        git = git.using(GIT_AUTHOR_DATE=date, GIT_COMMITTER_DATE=date)
        if not git("var", "GIT_COMMITTER_IDENT", accept=(0, 128)):
            unnamed = {"NAME": "egressguard", "EMAIL": "egressguard@localhost"}
            git = git.using(
                **{f"GIT_{who}_{key}": unnamed[key] for who in ("AUTHOR", "COMMITTER") for key in unnamed}
            )
        message = f"Uncommitted changes of the run {self._workspace.name}"
        return git.line(
            "commit-tree", "--no-gpg-sign", "-m", message, *(["-p", parent] if parent else []), tree
        )

    def _as_git_adds(self, path: str, entry: str) -> str:
        """The user's attributes and filters apply, as for line endings or Git LFS. The jail's never do."""
        if not entry or entry.startswith(SUBMODULE):
            return ""
        mode, name = entry.split()
        how = "--no-filters" if mode == LINK else f"--path={path.removeprefix(self._commits.prefix)}"
        with tempfile.TemporaryFile(dir=self._workspace.folder) as content:
            self._workspace.store.git("cat-file", "blob", name, into=content)
            content.seek(0)
            return f"{mode} {self._git.line('hash-object', '-w', '--stdin', how, given=content)}"

    def _advice(self, name: str, tip: str) -> Iterator[str]:
        head = self._repository.state.commit
        fork = self._git.line("merge-base", head, tip, accept=(0, 1)) if head else ""
        # A few small trees that hold each other can list billions of paths.
        bounded = replace(self._git, scratch=self._workspace.folder)
        committed = self._work.committed(self._commits.prefix, bounded, fork, tip)
        risky = sorted((path, why) for path, why in committed.items() if why)
        yield f"The work is on the branch {name}, and your files are as they were."
        if risky:
            yield "A merge or checkout of it would write these without asking, so read them first:"
            yield from (f"! {path}  ({why})" for path, why in risky[:_MOST_LISTED])
            if len(risky) > _MOST_LISTED:
                yield f"  and {len(risky) - _MOST_LISTED:,} more"
        elif fork or not head:
            # Git refuses to merge over these, and over anything that is staged.
            status = split(self._git("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all"))
            unsaved = [
                each[3:]
                for each in status
                if each[0] not in " ?" or self._commits.prefix + each[3:] in committed
            ]
            if unsaved:
                yield f"First commit your own changes to {some(unsaved)}."
            yield f"To take it: {self._git_command('merge', name)}"


def changed_paths(work: Work, prefix: str) -> list[str]:
    """The paths of this repository that the run changed."""
    paths = (path for change in work.changes for path in change.paths if path not in work.ignored)
    return [path for path in paths if owner(path, work.repositories) == prefix]


def deliver(work: Work, name: str | None) -> list[str]:
    """`changes --branch`. Returns what to tell the user."""
    workspace, notes, planned, is_whole = work.workspace, [], [], True
    for prefix in sorted({"", *work.repositories}):
        commits, paths = work.repositories.get(prefix), changed_paths(work, prefix)
        if not paths and not (commits and commits.waiting):
            continue
        if commits and commits.problem:
            raise GitError(f"the run's commits in {commits.path} cannot be read: {commits.problem}")
        if not commits or not (repository := users_repository(workspace, prefix)):
            notes.append(
                f"{workspace.project / prefix} is not a repository of yours, so its work needs --apply."
            )
            is_whole = False
            continue
        delivery = Delivery(work, commits, repository)
        delivery.add_side_branches()
        delivery.add_work(paths, name, always=True)
        planned.append((prefix, repository, delivery))
    if not planned:
        raise WorkspaceError(
            notes[0] if notes else f"the run {workspace.name} has no work to put on a branch."
        )
    for prefix, repository, delivery in planned:
        send(workspace, prefix, work.repositories[prefix].changed(HEADS, STASHES).values(), repository)
        update_refs(repository, delivery.moves)
        workspace.record.delivered |= {f"{prefix}:{move.ref}": move.new for move in delivery.moves}
        notes += [f"In {prefix}:"] * bool(prefix) + delivery.notes
    if is_whole:
        workspace.record.delivered_work = work.fingerprint
    workspace.save()
    return notes
