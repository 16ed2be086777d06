"""Refs in the reftable format: a list of binary files, which move as one and which only git can read."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from errno import EAGAIN, EINVAL
from pathlib import Path

from egressguard.sandbox.layer import files
from egressguard.sandbox.layer.git.command import Git
from egressguard.sandbox.layer.git.names import REF_NAME
from egressguard.sandbox.layer.git.refs import kept_aside

LIST = "reftable/tables.list"
_NAMES = re.compile(rb"(?:0x[0-9a-fx-]+\.ref\n)*")
_CONFIG = b"[core]\nrepositoryformatversion = 1\n[extensions]\nrefstorage = reftable\nobjectformat = %b\n"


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


@contextmanager
def snapshot(folder: Path, scratch: Path) -> Iterator[Path]:
    """A repository of our own with the folder's refs, which the jail cannot change after they are checked."""
    with files.temporary(scratch) as ours:
        copy(folder, ours, None)
        is_long = any(files.read(ours / name)[24:28] == b"s256" for name in _tables(ours)[-1:])
        files.write(ours / "config", _CONFIG % (b"sha256" if is_long else b"sha1"))
        files.write(ours / "HEAD", b"ref: refs/heads/.invalid\n")
        for name in ("objects", "refs"):
            files.make_folder(ours / name)
        yield ours


def values(git: Git, folder: Path, scratch: Path) -> dict[str, str]:
    with snapshot(folder, scratch) as ours:
        return git.refs(ours)


def undo(git: Git, fresh: Path, real: Path, unfit: Callable[[dict[str, str]], set[str]]) -> None:
    """In a snapshot. A ref that may not leave, such as a replacement, becomes as it is in `real`."""
    ours, theirs = git.refs(fresh), values(git, real, fresh)
    names = {name for name, _ in ours.items() ^ theirs.items() if not REF_NAME.fullmatch(name)}
    names |= unfit(dict(ours.items() - theirs.items()))
    git.set_refs(fresh, real / "objects", {name: theirs.get(name) for name in names})


def keep_aside(git: Git, fresh: Path, real: Path, run: str) -> list[str]:
    """Both sides have changed. Returns what to tell the user."""
    theirs = values(git, real, fresh)
    lost = {name: new for name, new in git.refs(fresh).items() - theirs.items() if REF_NAME.fullmatch(name)}
    aside, notes = kept_aside(lost, real, theirs, run)
    git.set_refs(real, real / "objects", aside)
    return notes
