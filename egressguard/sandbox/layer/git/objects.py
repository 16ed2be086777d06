"""Copying objects out of the jail.

Git believes an object's name, and a pack's index, without checking them against the content. A false one
would stand in for a file of the user's, in a commit that the jail never touched.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from errno import EINVAL
from pathlib import Path

from egressguard.sandbox.layer import files
from egressguard.sandbox.layer.git.command import Git
from egressguard.sandbox.layer.git.names import OBJECT

_PIECE = 64 * 1024


def copy_out(git: Git, copy: Path, real: Path, scratch: Path, names: Iterable[str]) -> None:
    """Those of `names` that are objects, and that `real` lacks. Raises OSError."""
    for name in filter(OBJECT.fullmatch, names):
        source, target = copy / name, real / name
        if os.path.lexists(target):
            continue
        if target.suffix == ".idx":
            _copy_pack(git, source, target, scratch)
            continue
        with files.replacing(target) as fresh:
            # The check reads our copy, which the jail cannot change.
            files.fill(fresh, source, 0o444)
            if not _fits_its_name(fresh, name):
                raise OSError(EINVAL, f"the jail's {name} does not hold what its name says")


def _algorithm(digest: str) -> str:
    return "sha1" if len(digest) == 40 else "sha256"


def _copy_pack(git: Git, source: Path, target: Path, scratch: Path) -> None:
    """Git uses a pack once its index is there, so that comes last, and is made anew."""
    for suffix in (".pack", ".promisor"):
        if files.status(source.with_suffix(suffix)) and not os.path.lexists(target.with_suffix(suffix)):
            with files.replacing(target.with_suffix(suffix)) as fresh:
                files.fill(fresh, source.with_suffix(suffix), 0o444)
    files.make_folder(scratch)
    files.remove(index := scratch / "pack.idx")
    git.index_pack(target.with_suffix(".pack"), index, _algorithm(target.stem.partition("-")[2]))
    with files.replacing(target) as fresh:
        files.fill(fresh, index, 0o444)


def _fits_its_name(file: Path, name: str) -> bool:
    if name.startswith("sharedindex."):
        # `index` reads it along with the index that names it.
        return True
    with file.open("rb") as content, suppress(zlib.error):
        if name.startswith("lfs/"):
            return hashlib.file_digest(content, "sha256").hexdigest() == Path(name).name
        wanted = name.removeprefix("objects/").replace("/", "")
        digest, stream = hashlib.new(_algorithm(wanted)), zlib.decompressobj()
        while not stream.unused_data and (piece := content.read(_PIECE)):
            digest.update(stream.decompress(piece))
        return stream.eof and not stream.unused_data and digest.hexdigest() == wanted
    return False
