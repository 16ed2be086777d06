"""Branches and tags by value. As files they cannot be compared, since git packs them when it likes."""

import os
from collections.abc import Iterable, Mapping
from errno import EAGAIN
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.guest.layer.git.names import HASH, REF_NAME, REF_VALUE

_STASH = "refs/stash"
# The ref names only the latest.
STASHES = f"logs/{_STASH}"


def _loose(path: Path) -> str:
    return os.fsdecode(files.read(path)).rstrip("\n")


class Refs:
    """One reading of a git folder. Raises OSError."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        """`names` are the folder's files. Loose refs are read first, so that packing cannot hide one."""
        self.folder = folder
        loose = {name: _loose(folder / name) for name in names if REF_NAME.fullmatch(name)}
        self._packed = {}
        for line in os.fsdecode(files.read(folder / "packed-refs")).split("\n"):
            value, _, name = line.partition(" ")
            if name.startswith("refs/") and REF_NAME.fullmatch(name):
                self._packed[name] = value
        self.values = self._packed | loose

    def stashes(self) -> set[str]:
        lines = (line.split(" ") for line in os.fsdecode(files.read(self.folder / STASHES)).split("\n"))
        return {words[1] for words in lines if words[1:] and HASH.fullmatch(words[1])}

    def update(self, wanted: Mapping[str, str | None]) -> None:
        """Under git's own locks, and only where a ref is still as it was read."""
        gone = {name for name, value in wanted.items() if value is None}
        for name in gone:
            self._check(name)
        if gone & self._packed.keys():
            self._unpack(gone)
        for name in gone:
            files.remove(self.folder / name)
            files.remove_empty(self.folder, Path(name).parents[:-3])
        for name, value in wanted.items():
            if value is not None:
                with files.replacing(self.folder / name, lock=True) as fresh:
                    if files.is_folder(files.status(self.folder / name)):
                        files.remove(self.folder / name)
                    self._check(name)
                    files.fill(fresh, os.fsencode(value) + b"\n")

    def _check(self, name: str) -> None:
        if (_loose(self.folder / name) or self._packed.get(name)) != (self.values.get(name) or None):
            raise OSError(EAGAIN, "git has just changed it", str(self.folder / name))

    def _unpack(self, gone: set[str]) -> None:
        with files.replacing(self.folder / "packed-refs", lock=True) as fresh:
            kept, dropping = [], False
            for line in files.read(self.folder / "packed-refs").splitlines(keepends=True):
                # A line that starts with ^ belongs to the tag above it.
                if not line.startswith(b"^"):
                    dropping = os.fsdecode(line).rstrip("\n").partition(" ")[2] in gone
                if not dropping:
                    kept.append(line)
            files.fill(fresh, b"".join(kept))


def kept_aside(
    lost: Mapping[str, str | None], real: Path, taken: Mapping[str, str], run: str
) -> tuple[dict[str, str], list[str]]:
    """New names for the run's refs that moved outside too, and what to tell the user."""
    refs, notes = {}, []
    for name, value in lost.items():
        if value and not name.startswith("refs/remotes/") and not value.startswith("ref:"):
            aside = f"refs/egressguard/{run}/{name.removeprefix('refs/')}"
            # An earlier run may have had the same name.
            if taken.get(aside, value) != value:
                aside += f"-{value[:12]}"
            refs[aside] = value
            notes.append(f"{name} of {real} moved outside too. The run's is kept as {aside}.")
    return refs, notes


def merge(
    ours: Refs,
    theirs: Refs,
    common: Refs,
    agreed: dict[str, str],
    run: str,
    *,
    live: bool,
    stashes: set[str] | None,
) -> list[str]:
    """Brings the jail's refs, the real ones and `agreed` up to date. Returns what to tell the user.

    `common` are the real refs that all worktrees share.
    `stashes` are the jail's, if both sides have used the stash.
    """
    outward, inward, lost, same = {}, {}, {}, {}
    for name in {*ours.values, *theirs.values, *agreed}:
        inside, outside, before = (side.get(name) for side in (ours.values, theirs.values, agreed))
        if inside is not None and not REF_VALUE.fullmatch(inside):
            continue
        if inside == outside:
            same[name] = inside
        # The real list of stashes stays then, and git would drop its first for any other that the ref names.
        elif outside == before and not (name == _STASH and stashes is not None):
            outward[name] = inside
        elif live and inside == before:
            inward[name] = outside
        elif not live and inside != before:
            lost[name] = inside
    older = {f"{_STASH}-{value[:12]}": value for value in (stashes or set()) - {lost.get(_STASH)}}
    aside, notes = kept_aside(lost | older, theirs.folder, common.values, run)
    common.update(aside)
    theirs.update(outward)
    ours.update(inward)
    for name, value in (same | outward | inward | lost).items():
        if value:
            agreed[name] = value
        else:
            agreed.pop(name, None)
    return notes
