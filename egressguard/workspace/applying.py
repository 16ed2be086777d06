"""`changes --apply`: deciding what is merged, what arrives as a branch, and what waits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from egressguard.workspace import Conflict, files
from egressguard.workspace.branches import Delivery, changed_paths
from egressguard.workspace.commits import HEADS, STASHES, TAGS, Commits, history_of, send
from egressguard.workspace.folders import Workspace
from egressguard.workspace.ignoring import owner
from egressguard.workspace.naming import Named
from egressguard.workspace.operation import (
    finish_unfinished,
    perform,
    staged_in_the_way,
    users_repository,
    users_tree,
)
from egressguard.workspace.project import UsersRepository
from egressguard.workspace.record import Move, Operation, Repository
from egressguard.workspace.review import EXCLUDED, IGNORED, IN_THE_WAY, Change, Work
from egressguard.workspace.trees import differences, some
from egressguard.workspace.writing import modes_of

_UNDER_WAY = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")


@dataclass(slots=True)
class Outcome:
    applied: list[Change] = field(default_factory=list)
    held: list[Change] = field(default_factory=list)
    # By the path of their git folder: the commits that were taken, and the paths that others wait for.
    taken_commits: list[str] = field(default_factory=list)
    held_commits: dict[str, dict[str, str]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    as_branch: bool = False
    can_undo: bool = False


def apply(workspace: Workspace, words: Sequence[str]) -> Outcome:
    """The caller has claimed and locked the workspace. After a Conflict, nothing has changed."""
    notes = finish_unfinished(workspace)
    plan = _Plan(Work(workspace), words)
    operation, outcome = plan.operation, plan.outcome
    outcome.notes[:0] = notes
    if operation.base or operation.shared_ignored or operation.moves or operation.repositories:
        outcome.can_undo = True
        if not perform(workspace, operation):
            outcome.failed[".git"] = "your branch moved just as the files were written"
    Work(workspace).note_whether_waiting()
    return outcome


class _Plan:
    """Changes nothing, apart from giving the user's repositories objects that no ref names yet."""

    def __init__(self, work: Work, words: Sequence[str]) -> None:
        self._work, self._workspace = work, work.workspace
        self._named = named = Named(work, words)
        self.outcome = Outcome()
        self.operation = Operation("", "")
        # Paths that come with the commits which change them, and repositories whose files stay as they are.
        self._with_commits: set[str] = set()
        self._untouched: set[str] = set()
        self._covered = named.changes()
        for commits in work.repositories.values():
            self._plan_repository(commits)
        self._plan_files()

    def _is_ignored(self, path: str) -> bool:
        return path in self._work.ignored or path in self._work.in_overlays

    def _plan_repository(self, commits: Commits) -> None:
        prefix, named = commits.prefix, self._named
        if commits.problem:
            if named.covers(commits.path):
                self.outcome.failed[commits.path] = f"its commits cannot be read: {commits.problem}"
            return
        committed = self._work.committed_on_head(commits)
        # Naming a file that the commits wait for asks for those commits.
        wanted = named.covers(commits.path) or any(
            why and self._accepts(path, why) for path, why in committed.items()
        )
        wants_files = any(
            owner(path, self._work.repositories) == prefix and not self._is_ignored(path)
            for change in self._covered
            for path in change.paths
        )
        if not (repository := users_repository(self._workspace, prefix)):
            if prefix.startswith(tuple(self._untouched)):
                self._untouched.add(prefix)
            elif wanted and commits.waiting:
                self._plan_new_repository(commits, committed)
            return
        if (wants_files or (wanted and commits.waiting)) and (
            why := self._why_as_branch(commits, repository, committed)
        ):
            self._plan_branch(commits, repository, why)
        elif wanted and commits.waiting:
            self._plan_commits(commits, repository, committed)
        for ref in named.tags & commits.changed(TAGS).keys():
            if ref in repository.state.refs:
                raise Conflict(f"you have a tag {ref.removeprefix(TAGS)} already")
            self.operation.moves.append(Move(prefix, ref, "", commits.now.refs[ref]))
            self._note_taken(commits, {ref: commits.now.refs[ref]})
            self.outcome.notes.append(f"The tag {ref.removeprefix(TAGS)} has arrived.")

    def _accepts(self, path: str, why: str) -> bool:
        if why == IGNORED:
            return path in self._named.paths or path in {change.path for change in self._covered}
        return self._named.accepts(path)

    def _why_as_branch(
        self, commits: Commits, repository: UsersRepository, committed: dict[str, str | None]
    ) -> str | None:
        began, yours = commits.began, repository.state
        if not commits.start:
            return "You and the run each made a repository here."
        if commits.switched:
            return "The run switched branch."
        if yours.branch != began.branch:
            return "You have switched branch since the run began."
        if not commits.head_moved or yours.commit == commits.now.commit:
            return None
        if yours.commit != began.commit:
            return "Both you and the run have committed."
        history = history_of(self._workspace, commits.prefix)
        if began.commit and (
            not commits.now.commit
            or history.line("merge-base", began.commit, commits.now.commit, accept=(0, 1)) != began.commit
        ):
            return "The run rewrote commits of yours."
        if any((repository.git_folder / name).exists() for name in _UNDER_WAY):
            return "You are in the middle of a merge or a rebase."
        if withheld := [path for path, why in committed.items() if why == EXCLUDED]:
            return f"The run's commits change {some(withheld)}, which it was not given."
        return None

    def _note_taken(self, commits: Commits, refs: dict[str, str], *, head: bool = False) -> None:
        """So that the record says that these no longer wait."""
        _, old = self.operation.repositories.get(commits.prefix, (None, commits.began))
        assert old
        position = commits.now if head else old
        taken = Repository(position.branch, position.commit, old.refs | refs)
        self.operation.repositories[commits.prefix] = (commits.start, taken)

    def _plan_branch(self, commits: Commits, repository: UsersRepository, why: str) -> None:
        work, paths = self._work, changed_paths(self._work, commits.prefix)
        delivery = Delivery(work, commits, repository)
        delivery.add_side_branches()
        delivery.add_work(paths, None, always=False)
        self.operation.moves += delivery.moves
        self.outcome.notes += [f"In {commits.prefix}: {why}" if commits.prefix else why, *delivery.notes]
        self.outcome.as_branch = True
        self._untouched.add(commits.prefix)
        self._note_taken(commits, commits.changed(HEADS, STASHES), head=True)
        now = {
            path: change.new if path == change.path else ""
            for change in work.changes
            for path in change.paths
        }
        self.operation.base |= {path: (work.base.get(path, ""), now[path]) for path in paths}

    def _unaccepted(self, committed: dict[str, str | None]) -> dict[str, str]:
        return {path: why for path, why in committed.items() if why and not self._accepts(path, why)}

    def _plan_commits(
        self, commits: Commits, repository: UsersRepository, committed: dict[str, str | None]
    ) -> None:
        delivery = Delivery(self._work, commits, repository)
        delivery.add_side_branches()
        self.operation.moves += delivery.moves
        self.outcome.notes += delivery.notes
        refs, old, new = commits.changed(HEADS, STASHES), commits.began.commit, commits.now.commit
        moves_head = commits.head_moved and repository.state.commit != new
        if moves_head:
            self._refuse_overwriting(committed)
        if unaccepted := self._unaccepted(committed):
            self.outcome.held_commits[commits.path] = unaccepted
            refs.pop(commits.began.branch, None)
            if refs:
                self._note_taken(commits, refs)
            return
        self._note_taken(commits, refs, head=True)
        self._with_commits.update(committed)
        if moves_head:
            send(self._workspace, commits.prefix, [new], repository)
            staged = staged_in_the_way(repository, old, new)
            self.operation.moves.append(
                Move(commits.prefix, commits.now.branch or "HEAD", old, new, True, staged)
            )
            branch = commits.now.branch.removeprefix(HEADS) or "HEAD"
            self.outcome.taken_commits.append(commits.path)
            self.outcome.notes.append(
                f"{commits.prefix and f'In {commits.prefix}: '}{branch} is now at {new[:7]}."
            )

    def _refuse_overwriting(self, committed: dict[str, str | None]) -> None:
        """Once git tracks such a path, the next `git restore` would overwrite the user's file."""
        project, shared = self._workspace.project, self._workspace.record.shared_ignored
        ignored = (path for path, why in committed.items() if why and path not in self._work.base)
        own = {
            path for path in ignored if path not in shared and files.has_content(files.status(project / path))
        }
        if own := own | {path for path, why in committed.items() if why == IN_THE_WAY}:
            raise Conflict(f"the run committed {some(own)}, and you have a file there that it never had", own)

    def _plan_new_repository(self, commits: Commits, committed: dict[str, str | None]) -> None:
        prefix, now = commits.prefix, commits.now
        unaccepted = self._unaccepted(committed)
        if prefix and any(path.startswith(prefix) for path in self._work.base):
            unaccepted = {commits.path: "git would no longer see your own files in that folder"}
        elif prefix and self._work.holds_ignored(prefix):
            unaccepted = {commits.path: "the next run would see your ignored files in that folder"}
        if unaccepted and commits.path not in self._named.paths:
            self.outcome.held_commits[commits.path] = {
                commits.path: "; ".join(sorted(set(unaccepted.values())))
            }
            return
        unseen = (IGNORED, IN_THE_WAY, EXCLUDED)
        self._refuse_overwriting({path: why for path, why in committed.items() if why in unseen})
        refs = {ref: commit for ref, commit in now.refs.items() if not ref.startswith(TAGS)}
        for ref, commit in refs.items():
            name = f"{HEADS}stash-{commit[:7]}" if ref.startswith(STASHES) else ref
            self.operation.moves.append(Move(prefix, name, "", commit, ref == now.branch))
        self.operation.created[prefix] = now.branch or now.commit
        self._note_taken(commits, refs, head=True)
        self._with_commits.update(committed)
        self.outcome.taken_commits.append(commits.path)
        self.outcome.notes.append(
            f"{commits.path} is a new repository, with the run's commits and no remote."
        )

    def _choose_files(self) -> None:
        work, outcome = self._work, self.outcome
        changes = {change.path: change for change in self._covered}
        changes |= {each.path: each for each in work.changes if not self._with_commits.isdisjoint(each.paths)}
        for change in changes.values():
            if not self._is_ignored(change.path) and owner(change.path, work.repositories) in self._untouched:
                continue
            is_held = change.mark and not self._named.accepts(change.path)
            (outcome.held if is_held else outcome.applied).append(change)
        # A file cannot take the place of a folder that still holds something, nor the other way round.
        chosen = {path for change in outcome.applied for path in change.paths}
        staying = {path for change in work.changes for path in change.paths if path in work.base} - chosen
        folders = {parent for path in staying for parent in files.parents(path)}
        for change in list(outcome.applied):
            if change.new and (change.path in folders or files.is_within(change.path, staying)):
                outcome.applied.remove(change)
                outcome.held.append(change._replace(mark="it replaces something that is not being applied"))

    def _plan_files(self) -> None:
        self._choose_files()
        workspace, operation, store = self._workspace, self.operation, self._workspace.store
        wanted = {change.source: "" for change in self.outcome.applied if change.source}
        wanted |= {change.path: change.new for change in self.outcome.applied}
        ignored = {
            change.path: change.old for change in self.outcome.applied if self._is_ignored(change.path)
        }
        for path, entry in wanted.items():
            if path in ignored:
                operation.shared_ignored[path] = (workspace.record.shared_ignored.get(path, ""), entry)
            else:
                operation.base[path] = (self._work.base.get(path, ""), entry)
        if not wanted:
            operation.before = operation.after = workspace.record.base
            return
        operation.before = users_tree(workspace, ignored)
        # An ignored file that the user has deleted, as by cleaning a build, is simply written again.
        ignored = {path: entry for path, entry in ignored.items() if files.status(workspace.project / path)}
        base = store.patch(workspace.record.base, ignored)
        operation.after = store.merge(base, operation.before, store.patch(base, wanted))
        written = differences(store.git, operation.before, operation.after)
        # The merge follows a file that the user has renamed, and its new name may be a marked one.
        moved = (self._work.judge(store.git, *each[:3]) for each in written if each.path not in wanted)
        if marked := [change.path for change in moved if change.mark]:
            raise Conflict(f"the run changed what you have since renamed to {some(marked)}")
        paths = [each.path for each in written]
        operation.modes_before = modes_of(workspace.project, paths)
        os.umask(umask := os.umask(0o077))
        made = {path: (mode | 0o400) & ~umask for path, mode in modes_of(workspace.copy, paths).items()}
        operation.modes_after = made | operation.modes_before
