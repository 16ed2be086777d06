"""What is waiting in a layer, and applying it so that a clash, a full disk or a crash loses nothing.

The layer is only read until all of it has been applied. Each file arrives whole, by rename, and what is
already the same outside is no change. So after a failure the same command carries on.
"""

import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from errno import EAGAIN, EDQUOT, ENOSPC
from pathlib import Path

from egressguard.guest.layer import files, overlay
from egressguard.guest.layer.files import is_folder, stamp
from egressguard.guest.layer.git import pending
from egressguard.guest.layer.git.names import OPERATIONS
from egressguard.guest.layer.git.private import PrivateGit
from egressguard.guest.layer.marks import GIT, Marks, git_pointer
from egressguard.guest.layer.overlay import Difference, Start
from egressguard.guest.layer.store import Layer


@dataclass(frozen=True, slots=True)
class Change:
    what: Difference
    # Why it is applied only when it is named.
    mark: str | None = None
    # Whether the real file has changed since the run began.
    clash: bool = False
    # For a git folder as a whole: its commits, branches and index.
    repository: PrivateGit | None = None
    detail: str | None = None
    # What its commits or index hold that is marked, as git lists an index.
    entries: frozenset[bytes] = frozenset()
    # For one file of a git folder.
    within: PrivateGit | None = None

    @property
    def path(self) -> Path:
        return self.what.real

    @property
    def operation(self) -> Path | None:
        """The folder of the rebase, or the like, that it belongs to. Those files are of use only together."""
        folders = (self.within.real / name for name in OPERATIONS) if self.within else ()
        return next(filter(self.path.parents.__contains__, folders), None)

    @property
    def status(self) -> str:
        return "added" if not self.what.old else "modified" if self.what.new else "deleted"

    @property
    def kind(self) -> str:
        found = self.what.new or self.what.old
        if self.repository:
            return "git"
        return "folder" if is_folder(found) else "link" if files.is_link(found) else "file"


def _difference(real: Path, copy: Path) -> Difference:
    return Difference(real, copy, files.status(real), files.status(copy))


def waiting(layer: Layer) -> list[Change]:
    """In the order of their paths. Raises OSError."""
    for folder in (layer.upper, layer.folder / "copies"):
        files.open_up(folder)
    made: list[Path] = []
    found: list[Difference] = []
    if layer.facts.overlay:
        found += overlay.differences(layer.work, layer.upper, whole=False, made=made)
    for path in map(Path, layer.facts.copied):
        for each in overlay.differences(path, layer.copy_of(path), whole=True, made=[]):
            # What was made outside during the run is missing from the copy, but the jail did not delete it.
            if each.new or str(each.real) in layer.facts.settled:
                found.append(each)
    clashes: list[PrivateGit] = []
    repositories = list(layer.repositories(made, clashes))
    start = Start(layer.start_file)
    marks = Marks(layer, start.links())
    changes = [
        Change(
            each,
            marks.of(each) if each.copy.is_relative_to(layer.upper) else GIT,
            _clashes(layer, start, each),
        )
        for each in found
        if _is_the_jails(layer, start, each)
    ]
    changes += (Change(_difference(each.real, each.copy), clash=True) for each in clashes)
    marked = {change.path for change in changes if change.mark}
    for repository in repositories:
        real, copy = repository.real, repository.copy
        if parts := pending.history(repository) or ["commits on no branch"] * pending.has_commits(repository):
            mark, entries = marks.of_repository(repository, marked)
            changes.append(
                Change(_difference(real, copy), mark, False, repository, ", ".join(parts), frozenset(entries))
            )
        for name, clash in pending.other_files(repository):
            if overlay.differs(*(each := _difference(real / name, copy / name))):
                changes.append(Change(each, GIT, clash, within=repository))
    return sorted(changes, key=lambda change: change.path)


def _is_the_jails(layer: Layer, start: Start, each: Difference) -> bool:
    """Not a difference that comes only from a later change outside."""
    if each.new and is_folder(each.new) and (before := start.folder(each.real)):
        if is_folder(each.old) and not (before.mode ^ each.new.st_mode) & 0o777:
            return False
        if not each.old:
            return False
    settled = layer.facts.settled.get(str(each.real))
    return not settled or settled[0] != stamp(each.new)


def _clashes(layer: Layer, start: Start, each: Difference) -> bool:
    real, old = each.real, each.old
    if settled := layer.facts.settled.get(str(real)):
        return not is_folder(old) and settled[1] != stamp(old)
    parent = start.folder(real.parent)
    if not old:
        return bool(parent and real.name in parent.names and not is_folder(each.new))
    if is_folder(old):
        before = start.folder(real)
        return (
            (before.inode, before.mode) != (old.st_ino, old.st_mode)
            if before
            else old.st_ctime_ns >= layer.facts.started
        )
    now = files.status(real.parent)
    moved_here = layer.facts.overlay and (not parent or not now or parent.inode != now.st_ino)
    return moved_here or old.st_ctime_ns >= layer.facts.started


@dataclass(slots=True)
class Outcome:
    applied: list[Change] = field(default_factory=list)
    held: list[Change] = field(default_factory=list)
    clashes: list[Change] = field(default_factory=list)
    failed: list[tuple[Change, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def choose(changes: list[Change], named: list[Path]) -> tuple[list[Change], list[Change]]:
    """Those to apply and those held back. Naming a folder above a marked file does not name that file."""
    exact = set(named)
    # The `.git` of a new submodule or worktree is of no use without the folder that it points to.
    pointers = (each for each in changes if each.path in exact and each.path.name == ".git")
    pointed = {git_pointer(each.what.copy, each.path) for each in pointers}
    new = (each.path for each in changes if each.repository and each.repository.agreed.new)
    exact.update(path for path in new if path in pointed)
    # A worktree goes with its repository if it is marked for nothing more.
    owners = {each.repository: each.entries for each in changes if each.repository and each.path in exact}
    for each in changes:
        if each.entries and each.repository and (owner := each.repository.owner) and owner in owners:
            exact.update([each.path] * (each.entries <= owners[owner]))
    wanted = [each for each in changes if not named or not exact.isdisjoint((each.path, *each.path.parents))]
    marked_folders = {
        each.path for each in wanted if each.path in exact and each.mark and each.kind == "folder"
    }
    chosen: list[Change] = []
    held: list[Change] = []
    for each in wanted:
        is_named = each.path in exact or each.operation in exact
        is_named |= not marked_folders.isdisjoint(each.path.parents)
        (chosen if is_named or not each.mark else held).append(each)
    # A folder goes, or gives way to a file, only once it is empty.
    stay = {parent for each in held for parent in each.path.parents}
    blocked = {
        each.path for each in chosen if each.path in stay and each.what.old and not is_folder(each.what.new)
    }
    # A worktree would take the commits of its repository out with it.
    kept = {each.repository for each in changes if each.repository and each.mark and each.path not in exact}
    blocked.update(each.path for each in chosen if each.repository and each.repository.owner in kept)
    held += [each for each in chosen if each.path in blocked]
    return [each for each in chosen if each.path not in blocked], held


def apply(layer: Layer, changes: list[Change], named: list[Path]) -> Outcome:
    """The caller holds the layer's lock. Raises OSError only if the layer itself cannot be written."""
    outcome = Outcome()
    chosen, outcome.held = choose(changes, named)
    stay = {parent for each in chosen if each.clash for parent in each.path.parents}
    # Half of a rebase can be neither continued nor aborted.
    split = {each.operation for each in chosen if each.clash and each.operation}
    for each in chosen:
        is_in_the_way = each.path in stay and each.what.old and not is_folder(each.what.new)
        if each.clash or is_in_the_way or each.operation in split:
            outcome.clashes.append(each)
    refused = {each.path for each in outcome.clashes}
    chosen = [each for each in chosen if each.path not in refused]

    def attempt(step: Callable[[Change], object], group: list[Change]) -> None:
        for change in group:
            if full:
                return
            try:
                with _opened_for(change):
                    step(change)
            except OSError as error:
                outcome.failed.append((change, error.strerror or str(error)))
                if error.errno in (ENOSPC, EDQUOT):
                    full.append(change)
            else:
                outcome.applied.append(change)
                if not change.repository:
                    after = files.status(change.path)
                    layer.facts.settled[str(change.path)] = (stamp(change.what.new), stamp(after))

    def sync(change: Change) -> None:
        assert change.repository
        outcome.notes += layer.sync(change.repository, reviewed=bool(change.mark))

    full: list[Change] = []
    gits = [each for each in chosen if each.repository]
    written = [each for each in chosen if each.what.new and not each.repository]
    deleted = [each for each in reversed(chosen) if not each.what.new]
    replaced = {each.path for each in written if not is_folder(each.what.new)}
    in_the_way = [each for each in deleted if not replaced.isdisjoint(each.path.parents)]
    attempt(_delete, in_the_way)
    attempt(_write, written)
    # Last, and only if all has arrived: a renamed file is then never missing under both of its names.
    if not outcome.failed:
        attempt(_delete, [each for each in deleted if replaced.isdisjoint(each.path.parents)])
        attempt(sync, gits)
    for change in reversed(outcome.applied):
        if change.what.new and change.kind == "folder":
            files.set_mode(change.path, change.what.new.st_mode & 0o777 | _inherited(change.path))
    layer.save()
    return outcome


@contextmanager
def _opened_for(change: Change) -> Iterator[None]:
    """A folder that the jail left read-only may have got that mode from an earlier attempt."""
    folder = change.path.parent
    found, inside = files.status(folder), files.status(change.what.copy.parent)
    if not (found and inside and is_folder(found)) or (found.st_mode | inside.st_mode) & stat.S_IWUSR:
        yield
        return
    files.set_mode(folder, stat.S_IMODE(found.st_mode) | stat.S_IWUSR)
    try:
        yield
    finally:
        files.set_mode(folder, stat.S_IMODE(found.st_mode))


def _inherited(folder: Path) -> int:
    found = files.status(folder)
    return found.st_mode & (stat.S_ISGID | stat.S_ISVTX) if found else 0


def _check_unchanged(change: Change) -> None:
    old, now = change.what.old, files.status(change.path)
    if is_folder(old) and is_folder(now):
        return
    # Replacing one name of a file moves the ctime of its other names, so that is left out here.
    if len({each and (each.st_ino, each.st_mtime_ns, each.st_size, each.st_mode) for each in (old, now)}) > 1:
        raise OSError(EAGAIN, "it has just changed outside")


def _delete(change: Change) -> None:
    _check_unchanged(change)
    files.remove(change.path)
    if folder := change.operation:
        files.remove_empty(folder, change.path.relative_to(folder).parents)


def _write(change: Change) -> None:
    real, copy, old, new = change.what
    assert new
    if change.within and real == change.within.real / "config":
        # It names the format, so git would no longer see the user's refs.
        change.within.check_ref_format()
    if is_folder(new):
        if old and not is_folder(old):
            _delete(change)
        files.make_folder(real)
        # Its own mode comes last, as that may forbid writing.
        files.set_mode(real, new.st_mode & 0o777 | 0o700 | _inherited(real))
        return
    with files.replacing(real) as fresh:
        files.fill_like(fresh, copy, new, flush=bool(old))
        _check_unchanged(change)
        if is_folder(old):
            files.remove(real)
