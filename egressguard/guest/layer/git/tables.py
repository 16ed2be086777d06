"""Refs in the reftable format: a list of binary files, which move as one."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from errno import EAGAIN, EINVAL
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.guest.layer.git import table_format
from egressguard.guest.layer.git.command import Git
from egressguard.guest.layer.git.names import HASH, REF_NAME, REF_VALUE
from egressguard.guest.layer.git.refs import kept_aside

LIST = "reftable/tables.list"
# Files of their own in the other format.
_MORE_REFS = ("ORIG_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_HEAD", "BISECT_EXPECTED_REV")
# Uncommitted work that a merge has put away. Git outside would apply it, unasked, at the next commit.
AUTOSTASH = "MERGE_AUTOSTASH"
_NAMES = re.compile(rb"(?:0x[0-9a-fx-]+\.ref\n)*")
_CONFIG = """
[core] repositoryformatversion = 1
[extensions] refstorage = reftable
[extensions] objectformat = {}
[reftable] blockSize = {}
"""


def _tables(folder: Path) -> list[str]:
    if not _NAMES.fullmatch(text := files.read(folder / LIST)):
        raise OSError(EINVAL, "this is no list of tables", str(folder / LIST))
    return [f"reftable/{name}" for name in text.decode().split()]


def copy(source: Path, target: Path, expected: files.Status | None) -> None:
    """`expected` is how the target's list was found. Raises OSError."""
    with files.replacing(target / LIST, lock=True) as fresh:
        if files.stamp(files.status(target / LIST)) != files.stamp(expected):
            raise OSError(EAGAIN, "git has just changed it", str(target / LIST))
        old, new = _tables(target), _tables(source)
        for name in new:
            if name not in old:
                files.write(target / name, source / name)
            elif not files.same_content(target / name, source / name):
                raise OSError(EINVAL, "git never changes a table, but this one differs", name)
        files.fill(fresh, "".join(f"{Path(name).name}\n" for name in new).encode())
    for name in set(old).difference(new):
        files.remove(target / name)


def values(folder: Path) -> dict[str, str]:
    """Not for the jail's own folder."""
    found: dict[str, str | None] = {}
    for name in _tables(folder):
        try:
            found.update(table_format.records(files.read(folder / name)))
        except (ValueError, IndexError):
            raise OSError(EINVAL, "this table is damaged", str(folder / name)) from None
    return {name: value for name, value in found.items() if value}


@contextmanager
def snapshot(git: Git, folder: Path, scratch: Path) -> Iterator[Path]:
    """A repository of our own with the folder's refs, which the jail cannot change after they are checked."""
    with files.temporary(scratch) as ours:
        copy(folder, ours, None)
        theirs = _tables(ours)
        contents = [files.read(ours / name) for name in theirs] or [b""]
        block_size = max(map(table_format.block_size, contents))
        files.write(
            ours / "config", _CONFIG.format(table_format.algorithm(contents[-1]), block_size).encode()
        )
        files.write(ours / "HEAD", b"ref: refs/heads/.invalid\n")
        for name in ("objects", "refs"):
            files.make_folder(ours / name)
        # A forged table could show one set of refs to us and another to git.
        git.rewrite_tables(ours)
        if set(theirs).intersection(_tables(ours)) or "HEAD" not in values(ours):
            raise OSError(EINVAL, "the jail's tables of refs are damaged")
        yield ours


def _may_leave(name: str, value: str | None) -> bool:
    is_known = bool(REF_NAME.fullmatch(name)) or name in _MORE_REFS
    if value:
        return is_known and bool(REF_VALUE.fullmatch(value))
    # A deletion. A ref outside `refs/` marks an operation in progress, which the jail may have finished.
    return is_known or "/" not in name


def autostash(fresh: Path, real: Path) -> str | None:
    """The commit, if only the snapshot has it."""
    commit = values(fresh).get(AUTOSTASH, "")
    return commit if HASH.fullmatch(commit) and commit != values(real).get(AUTOSTASH) else None


def undo(
    git: Git, fresh: Path, real: Path, common: Path, unfit: Callable[[dict[str, str]], set[str]]
) -> None:
    """In a snapshot. A ref that may not leave, such as a replacement, becomes as it is in `real`."""
    ours, theirs = values(fresh), values(real)
    names = {name for name, _ in ours.items() ^ theirs.items() if not _may_leave(name, ours.get(name))}
    names |= unfit({name: value for name, value in ours.items() - theirs.items() if name not in names})
    undone = {name: theirs.get(name) for name in names}
    git.set_refs(fresh, common / "objects", undone)
    # A name can hold a line break, and so give git a command of its own.
    if values(fresh) != {name: value for name, value in (ours | undone).items() if value}:
        raise OSError(EINVAL, "the jail's tables of refs are damaged")


def keep_aside(git: Git, fresh: Path, real: Path, common: Path, run: str) -> list[str]:
    """Both sides have changed. Returns what to tell the user."""
    theirs = values(real)
    lost = {name: new for name, new in values(fresh).items() - theirs.items() if REF_NAME.fullmatch(name)}
    aside, notes = kept_aside(lost, real, values(common), run)
    git.set_refs(common, common / "objects", aside)
    return notes
