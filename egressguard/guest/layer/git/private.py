"""One git folder and the jail's private copy of it.

The jail never has the real folder. It gets a copy without the objects, which it borrows read-only. `sync`
then compares both sides with how they stood the last time. What changed outside is copied in. What changed
inside is copied out only as the plain files that `names` lists and the settings that `config` does.
The rest stays.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from errno import EAGAIN, EINVAL
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec import Struct, field

from egressguard.guest.layer import files
from egressguard.guest.layer.files import Status, stamp
from egressguard.guest.layer.git import index as git_index
from egressguard.guest.layer.git import refs as git_refs
from egressguard.guest.layer.git import tables as git_tables
from egressguard.guest.layer.git.command import Git
from egressguard.guest.layer.git.config import Config
from egressguard.guest.layer.git.names import (
    CONFIGS,
    HASH,
    SHARED_INDEX,
    content_rule,
    has_head,
    is_repository,
)
from egressguard.guest.layer.git.objects import STORES, Quarantine
from egressguard.guest.layer.git.refs import STASHES, Refs
from egressguard.guest.layer.places import Places, leads_to

# In the jail, the real objects lie below this folder, under their own path.
BORROWED = "/run/egressguard-git"
_NOT_COMPARED = (*STORES, "annex", "modules", "worktrees")
_SMALL_FILES, _SMALL_BYTES = 2000, 4 * 1024 * 1024


class Agreed(Struct):
    """How things stood when both sides were last the same."""

    refs: dict[str, str] = field(default_factory=dict)
    # The stamps inside and outside.
    files: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    # Whether the jail made the repository.
    new: bool = False
    # Whether the last `sync` after the run failed, or was cut off.
    unfinished: bool = False
    # In the reftable format: the commit with what a merge inside has put away. Only the copy names it.
    autostash: str | None = None


def scan(folder: Path) -> dict[str, Status]:
    found = files.walk(folder, _NOT_COMPARED.__contains__)
    return {name: each for name, each in found if files.is_plain(each) or files.is_link(each)}


def _stamps(*sides: dict[str, Status]) -> list[dict[str, str | None]]:
    return [{name: stamp(found) for name, found in side.items()} for side in sides]


def is_ref_file(name: str) -> bool:
    return name in ("HEAD", "packed-refs") or name.startswith(("refs/", "reftable/"))


class PrivateGit:
    """`base` keeps the agreed index and config. A worktree's folder has an `owner`. Raises OSError."""

    def __init__(
        self,
        real: Path,
        copy: Path,
        base: Path,
        agreed: Agreed,
        git: Git,
        places: Places,
        owner: "PrivateGit | None",
    ) -> None:
        self.real, self.copy, self.agreed, self.owner = real, copy, agreed, owner
        # Where its objects and branches really are.
        self._common = (owner or self).real
        # Whether its history is the user's, and not that of a repository which the jail made or cloned.
        self.is_the_users = not (owner or self).agreed.new
        self.base, self.git, self._places = base, git, places
        self.config = Config(git, real, copy, base, places, new=agreed.new)
        self.quarantine: Quarantine = (
            owner.quarantine if owner else Quarantine(git, copy, real, base / "quarantine")
        )
        self._last_seen: object = None
        self._is_held = False

    def create(self) -> None:
        outside = scan(self.real)
        self.agreed.refs = Refs(self.real, outside).values
        files.make_folder(self.copy)
        for name in ("refs/heads", "refs/tags", "hooks", "info"):
            if files.is_folder(files.status(self.real / name)):
                files.make_folder(self.copy / name)
        if os.path.isdir(self.real / "objects"):
            files.make_folder(self.copy / "objects/pack")
            files.make_folder(self.copy / "refs")
            self._borrow_objects()
        for name, found in outside.items():
            if not name.endswith(".lock"):
                with suppress(FileNotFoundError, PermissionError):
                    self._copy_in(name, found)

    def _borrow_objects(self) -> None:
        # A small bare repository may be a test fixture, whose files another repository tracks.
        if ".git" not in self.real.parts:
            objects = list(islice(files.walk(self.real / "objects"), _SMALL_FILES))
            if len(objects) < _SMALL_FILES and sum(found.st_size for _, found in objects) < _SMALL_BYTES:
                for name, found in objects:
                    if files.is_plain(found):
                        files.write(self.copy / "objects" / name, self.real / "objects" / name)
                return
        files.write(self.copy / "objects/info/alternates", os.fsencode(f"{BORROWED}{self.real}/objects\n"))

    def has_news(self) -> bool:
        """Whether either side has changed since the last `sync`, and git is at rest on both."""
        if (self.owner or self)._is_held:
            return False
        seen = _stamps(scan(self.copy), scan(self.real))
        return seen != self._last_seen and not any(side.keys() & {"index.lock", "HEAD.lock"} for side in seen)

    def sync(self, run: str, *, live: bool, reviewed: bool = False) -> list[str]:
        """Returns what to tell the user. While `live`, the jail still runs.

        Unless `reviewed`, history stays inside if git outside would check a hook, or the like, out of it.
        """
        if not (is_whole := has_head(self.copy)) and (live or self.agreed.new):
            return []
        inside, outside = scan(self.copy), scan(self.real)
        ours, theirs = Refs(self.copy, inside), Refs(self.real, outside)
        if not is_whole:
            # As after a crash or `rm -r .git`. Its commits are saved, and what it lacks is not deleted.
            ours.values = self.agreed.refs | ours.values
        # The second: the real folder is being deleted or moved, which must not empty the copy.
        if "HEAD" not in ours.values or (live and "HEAD" in self.agreed.refs.keys() - theirs.values):
            return []
        if is_whole:
            self.check_ref_format(inside, outside)
        checked = self.is_the_users and not reviewed
        # After the refs are read and before they are written, so that none points to a missing object.
        with self.quarantine.filled():
            # Only their owner's review lets out the commits that a worktree shares.
            if (checked or (self.is_the_users and self.owner)) and not self._commits_may_leave():
                self._last_seen = _stamps(inside, outside)
                return []
            self.quarantine.release()
        notes = list(self._finish_new())
        both_stashed = not live and all(self.changed(STASHES, inside.get(STASHES), outside.get(STASHES)))
        notes += self._sync_refs(ours, theirs, run, live, both_stashed)
        # Before the tables, as a new repository's config tells git that it has them.
        for name in CONFIGS:
            if is_whole and self.changed(name, inside.get(name), outside.get(name))[0]:
                notes += self.config.copy_out(name)
        if git_tables.LIST in inside:
            notes += self._sync_tables(inside[git_tables.LIST], outside.get(git_tables.LIST), run, live)
        names = {*inside, *outside, *self.agreed.files} if is_whole else set(inside)
        for name in sorted(names - {"index"}, key=lambda name: (name not in inside, name)):
            if not is_ref_file(name) and not name.endswith(".lock"):
                self._sync_file(name, inside.get(name), outside.get(name), live)
        # Last, as git needs the rest to read it.
        self._sync_index(inside.get("index"), outside.get("index"), live, checked)
        self._last_seen = _stamps(inside, outside)
        return notes

    def has_other_ref_format(self, *scans: dict[str, Status]) -> bool:
        """As after `git refs migrate` on one side, where every ref then seems deleted."""
        inside, outside = (git_tables.LIST in side for side in scans or (scan(self.copy), scan(self.real)))
        if inside == outside or self.owner or self.agreed.new:
            return False
        settings = self.git.settings(files.read(self.real / "config"))
        return inside != (settings.get("extensions.refstorage") == ["reftable"])

    def check_ref_format(self, *scans: dict[str, Status]) -> None:
        """While the jail runs, give the scans of the copy and the real folder that you will act on."""
        if self.has_other_ref_format(*scans):
            raise OSError(EINVAL, "the run's refs are in another format: match it with `git refs migrate`")

    def _sync_refs(self, ours: Refs, theirs: Refs, run: str, live: bool, both_stashed: bool) -> list[str]:
        agreed, stashes = self.agreed.refs, None
        moved = dict(ours.values.items() - agreed.items())
        unfit = {name: ours.values.pop(name) for name in self._unfit(moved, live)}
        ours.values |= {name: agreed[name] for name in unfit if name in agreed}
        if both_stashed:
            stashes = ours.stashes() - theirs.stashes()
            stashes -= self._unfit({each: each for each in stashes}, live)
        common = Refs(self._common, scan(self._common)) if self.owner and not live else theirs
        notes = git_refs.merge(ours, theirs, common, agreed, run, live=live, stashes=stashes)
        if unfit and not live:
            agreed |= unfit
            notes.append(f"{self.real} does not get what names no commit, such as {min(unfit)}.")
        return notes

    def _unfit(self, refs: dict[str, str], live: bool) -> set[str]:
        """Git restores files from a tree too, but we read only commits. A missing object may be a tree."""
        digests = list(filter(HASH.fullmatch, refs.values())) if self.is_the_users else []
        kinds = self.git.kinds(self._common, digests) if digests else {}
        if live and "missing" in kinds.values():
            raise OSError(EAGAIN, "git inside may be packing that object")
        return {name for name, value in refs.items() if kinds.get(value) in ("tree", "missing")}

    def _commits_may_leave(self) -> bool:
        # A fetch that is under way cannot be read yet.
        with suppress(OSError):
            owner = self.owner or self
            owner._is_held = owner._brings_commands(self.quarantine.changes())
            return not owner._is_held
        return False

    def _brings_commands(self, entries: set[bytes]) -> bool:
        return bool(git_index.unwanted(self.git, self.real, entries, self._places.git_obeys))

    def changed(self, name: str, inside: Status | None, outside: Status | None) -> tuple[bool, bool]:
        before = self.agreed.files.get(name, (None, None))
        return stamp(inside) != before[0], stamp(outside) != before[1]

    def _copy_in(self, name: str, outside: Status | None) -> None:
        if outside:
            with files.replacing(self.copy / name, lock=True) as fresh:
                files.fill_like(fresh, self.real / name, outside)
            if name in (*CONFIGS, "index") and files.is_plain(outside):
                files.write(self.base / name, self.real / name)
        else:
            files.remove(self.copy / name)
            # An empty `rebase-merge` still means a rebase.
            files.remove_empty(self.copy, Path(name).parents[:-1])
        self.agreed.files[name] = (stamp(files.status(self.copy / name)), stamp(outside))

    def _agree(self, name: str, inside: Status | None) -> None:
        self.agreed.files[name] = (stamp(inside), stamp(files.status(self.real / name)))

    def _finish_new(self) -> Iterator[str]:
        """The files that tie a new folder to others, where they lead only to what the jail had anyway."""
        if not self.agreed.new:
            return
        if files.status(self.copy / "commondir"):
            # Git takes its config and hooks from the folder that this names.
            if self.real.parent.name == "worktrees" and self._places.is_git_folder(self.real.parent.parent):
                files.write(self.real / "commondir", b"../..\n")
                marker = os.fsdecode(files.read(self.copy / "gitdir")).rstrip("\n")
                if self._places.is_shared_folder(tree := leads_to(self.real, marker).parent):
                    files.write(self.real / "gitdir", os.fsencode(f"{tree}/.git\n"))
            return
        for name in ("objects/info", "objects/pack", "refs/heads", "refs/tags"):
            files.make_folder(self.real / name)
        lines = os.fsdecode(files.read(self.copy / "objects/info/alternates")).splitlines()
        lenders = [leads_to(self.real / "objects", each.removeprefix(BORROWED)) for each in lines]
        if kept := [each for each in lenders if self._places.is_git_folder(each.parent)]:
            files.write(self.real / "objects/info/alternates", b"\n".join([*map(bytes, kept), b""]))
        for line, lender in zip(lines, lenders, strict=True):
            if lender not in kept:
                yield f"{self.real} borrowed objects from {line}, which is not shared, and now lacks them."

    def _sync_tables(self, inside: Status, outside: Status | None, run: str, live: bool) -> list[str]:
        changed_inside, changed_outside = self.changed(git_tables.LIST, inside, outside)
        notes = []
        if changed_inside and not (live and changed_outside):
            notes += self._copy_tables_out(inside, outside, run, live)
        elif live and changed_outside and not changed_inside:
            if self.agreed.autostash and self._merge_ended_outside():
                notes += self._keep_autostash_aside(run)
            self._copy_tables_in(inside, outside)
        if not live:
            notes += self._keep_autostash_aside(run)
        return notes

    def _merge_ended_outside(self) -> bool:
        """An autostash there is that of a later merge, and the jail's must not take its place."""
        is_merging = files.status(self.real / "MERGE_HEAD")
        return not is_merging or git_tables.AUTOSTASH in git_tables.values(self.real)

    def _keep_autostash_aside(self, run: str) -> Iterator[str]:
        if autostash := self.agreed.autostash:
            aside = f"refs/egressguard/{run}/autostash-{autostash[:12]}"
            self.git.set_refs(self._common, self._common / "objects", {aside: autostash})
            self.agreed.autostash = None
            yield f"a merge has put work away. After it, run: git stash apply {aside}"

    def _copy_tables_in(self, inside: Status, outside: Status | None) -> None:
        if autostash := self.agreed.autostash:
            with git_tables.snapshot(self.git, self.real, self.base) as fresh:
                self.git.set_refs(fresh, self._common / "objects", {git_tables.AUTOSTASH: autostash})
                git_tables.copy(fresh, self.copy, inside)
        else:
            git_tables.copy(self.real, self.copy, inside)
        self.agreed.files[git_tables.LIST] = (
            stamp(files.status(self.copy / git_tables.LIST)),
            stamp(outside),
        )

    def _copy_tables_out(self, inside: Status, outside: Status | None, run: str, live: bool) -> list[str]:
        name, notes = git_tables.LIST, []
        _, changed_outside = self.changed(name, inside, outside)
        with git_tables.snapshot(self.git, self.copy, self.base) as fresh:
            if stamp(files.status(self.copy / name)) != stamp(inside):
                return []
            autostash = git_tables.autostash(fresh, self.real)
            is_fit = autostash and not self._unfit({autostash: autostash}, live)
            self.agreed.autostash = autostash if is_fit else None
            git_tables.undo(self.git, fresh, self.real, self._common, partial(self._unfit, live=live))
            if changed_outside:
                notes += git_tables.keep_aside(self.git, fresh, self.real, self._common, run)
            else:
                git_tables.copy(fresh, self.real, outside)
            self._agree(name, inside)
            # The sides differ, if only as git outside was quick. The next copy must not overwrite that.
            if changed_outside or files.read(self.real / name) != files.read(fresh / name):
                self.agreed.files[name] = (stamp(inside), None)
        return notes

    def _sync_file(self, name: str, inside: Status | None, outside: Status | None, live: bool) -> None:
        changed_inside, changed_outside = self.changed(name, inside, outside)
        if name in CONFIGS and files.read(self.real / name) == files.read(self.base / name):
            return
        if changed_outside:
            if live:
                self._copy_in(name, outside)
        elif SHARED_INDEX.fullmatch(name):
            if files.is_plain(inside) and not outside:
                files.write(self.real / name, self.copy / name)
                self._agree(name, inside)
        elif changed_inside and (rule := content_rule(name)):
            if inside is None:
                files.remove(self.real / name)
                files.remove_empty(self.real, Path(name).parents[:-3])
            elif files.is_plain(inside) and rule.fullmatch(content := files.read(self.copy / name)):
                files.write(self.real / name, content, lock=True)
            self._agree(name, inside)

    def _sync_index(self, inside: Status | None, outside: Status | None, live: bool, checked: bool) -> None:
        changed_inside, changed_outside = self.changed("index", inside, outside)
        if not (changed_inside and files.is_plain(inside)):
            self._sync_file("index", inside, outside, live)
            return
        # A copy that the jail cannot change between the check and the use.
        files.write(fresh := self.base / "index.new", self.copy / "index")
        if stamp(files.status(self.copy / "index")) != stamp(inside):
            return
        index = git_index.Update(self.git, self.real, self.base / "index", fresh)
        # Git outside enters a repository that the index names, and `sweep` comes only after the run.
        if (live and index.adds_submodules()) or (checked and self._brings_commands(index.added())):
            return
        if changed_outside:
            index.merge()
            self.agreed.files["index"] = (stamp(inside), None)
        else:
            # Or it could hide a file from the checks.
            index.forget_trees()
            files.write(self.real / "index", fresh, lock=True)
            self._agree("index", inside)
        fresh.replace(self.base / "index")


def with_nested(folder: Path) -> list[Path]:
    found = [folder]
    for each in found:
        with suppress(OSError):
            found += map(each.joinpath, nested_in(each))
    return found


def nested_in(folder: Path) -> Iterator[str]:
    """A submodule's name may hold slashes."""
    names = ["modules", "worktrees"]
    while names:
        parent = names.pop()
        for name, found in files.listing(folder / parent).items():
            if files.is_folder(found) and is_repository(folder / parent / name):
                yield f"{parent}/{name}"
            elif files.is_folder(found):
                names.append(f"{parent}/{name}")
