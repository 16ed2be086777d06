"""The one way for an object out of the jail: into a quarantine, where it is checked, and from there out.

Git believes an object's name, and a pack's index, without checking them against the content. A false one
would stand in for a file of the user's, in a commit that the jail never touched. And a commit can hold a
hook. As each commit is read here, it does not matter which branch, tag, reflog or other file names it later.
"""

import fcntl
import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EINVAL
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.guest.layer.git.command import Git
from egressguard.guest.layer.git.names import HASH, OBJECT

STORES = ("objects", "lfs")
_PIECE = 64 * 1024


class Quarantine:
    """Between the git folders `copy` and `real`. The jail cannot reach `folder`. Raises OSError."""

    def __init__(self, git: Git, copy: Path, real: Path, folder: Path) -> None:
        self._git, self._copy, self._real, self._folder = git, copy, real, folder
        self.objects = folder / "objects"

    def _missing_outside(self, side: Path) -> Iterator[str]:
        for store in STORES:
            for name, found in files.walk(side / store):
                name = f"{store}/{name}"
                if (
                    files.is_plain(found)
                    and OBJECT.fullmatch(name)
                    and not os.path.lexists(self._real / name)
                ):
                    yield name

    @contextmanager
    def filled(self) -> Iterator[None]:
        """For the methods below. Locked, or `changes` could add an object between a check and the release."""
        files.make_folder(self._folder.parent)
        with files.opened(self._folder.parent) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            for name in self._missing_outside(self._copy):
                if not files.status(self._folder / name):
                    self._take(name)
            yield

    def _take(self, name: str) -> None:
        source, target = self._copy / name, self._folder / name
        if target.suffix == ".idx":
            _copy_pack(source, target)
            # Under another name, since an index says that its pack has been checked.
            files.remove(index := self._folder / "pack.idx")
            self._git.index_pack(
                target.with_suffix(".pack"), index, _algorithm(target.stem.partition("-")[2])
            )
            index.replace(target)
            return
        with files.replacing(target) as fresh:
            files.fill(fresh, source, 0o444)
            if not _fits_its_name(fresh, name):
                raise OSError(
                    EINVAL, f"{source} does not hold what its name says. To go on without it, delete it"
                )

    def commits(self) -> list[bytes]:
        return self._git.new_commits(self._real, self.objects) if files.status(self.objects) else []

    def changes(self) -> set[bytes]:
        """An entry for all that the commits change. One whose parents or trees are missing raises OSError."""
        if not (commits := self.commits()):
            return set()
        # A commit that is listed here counts as changing every file that it holds, so a lie hides nothing.
        listed = b"\n".join(files.read(side / "shallow") for side in (self._real, self._copy))
        lines = (f"{line}\n" for line in os.fsdecode(listed).split() if HASH.fullmatch(line))
        files.write(shallow := self._folder / "shallow", "".join(lines).encode())
        return self._git.changed_by(self._real, self.objects, shallow, commits)

    def release(self) -> None:
        for name in self._missing_outside(self._folder):
            # Git uses a pack once its index is there, so that comes last.
            if name.endswith(".idx"):
                _copy_pack(self._folder / name, self._real / name)
            _copy(self._folder / name, self._real / name)
        if files.status(self._folder):
            # Renamed first, or a crash could leave an index without its pack.
            with files.temporary(self._folder.parent) as doomed:
                self._folder.rename(doomed)


def _copy(source: Path, target: Path) -> None:
    with files.replacing(target) as fresh:
        files.fill(fresh, source, 0o444)


def _copy_pack(source: Path, target: Path) -> None:
    """Each is named by its index, which is left out."""
    for suffix in (".pack", ".promisor"):
        if files.status(source.with_suffix(suffix)):
            _copy(source.with_suffix(suffix), target.with_suffix(suffix))


def _algorithm(digest: str) -> str:
    return "sha1" if len(digest) == 40 else "sha256"


def _fits_its_name(file: Path, name: str) -> bool:
    with file.open("rb") as content, suppress(zlib.error):
        if name.startswith("lfs/"):
            return hashlib.file_digest(content, "sha256").hexdigest() == Path(name).name
        wanted = name.removeprefix("objects/").replace("/", "")
        digest, stream = hashlib.new(_algorithm(wanted)), zlib.decompressobj()
        while not stream.unused_data and (piece := content.read(_PIECE)):
            digest.update(stream.decompress(piece))
        return stream.eof and not stream.unused_data and digest.hexdigest() == wanted
    return False
