"""The user that an image runs as, and the files that we put in that user's home folder."""

import io
import os
import tarfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from egressguard.jail.container.docker import Docker
from egressguard.jail.home import file_mode


@dataclass(frozen=True, slots=True)
class Account:
    uid: int
    gid: int
    # As $HOME has it.
    home: str

    def in_home(self, name: str) -> Path:
        return Path(os.path.normpath(Path("/", self.home, name)))

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


def copy_to_home(
    docker: Docker,
    container: str,
    account: Account,
    files: Mapping[str, bytes],
    in_image: Callable[[Path], object],
) -> None:
    """The image's own folders stay as they are, since they may hold its tools, or be links."""
    folders: list[Path] = []
    for folder in sorted({folder for name in files for folder in Path(name).parents[:-1]}):
        if folder.parent in folders or not in_image(account.in_home(str(folder))):
            folders.append(folder)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in (*map(str, folders), *files):
            entry = tarfile.TarInfo(str(account.in_home(name)).lstrip("/"))
            entry.uid, entry.gid, entry.mtime = account.uid, account.gid, int(time.time())
            if name in files:
                entry.size, entry.mode = len(files[name]), file_mode(files[name])
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry, io.BytesIO(files.get(name, b"")))
    docker("cp", "-", f"{container}:/", given=archive.getvalue())
