"""A run's folder in the state folder. It is locked while the run lives, and names what the run has made."""

import fcntl
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from egressguard.config import trust
from egressguard.jail import CONTAINER_FOLDERS, JailError
from egressguard.jail.container.docker import CONFINED, NO_PROXIES, Docker, bind, capabilities
from egressguard.jail.streams import say
from egressguard.workspace import files

_PREFIX, _RECORD = "container-", "record.json"
# With an engine that maps user ids, such as a rootless one, only a container knows the user's id in it.
_THE_USER = '"$(stat -c %u:%g /record)"'


class RunFolder:
    """Raises OSError if another run holds it."""

    def __init__(self, docker: Docker, path: Path) -> None:
        self._docker, self.path = docker, path
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            raise
        name = f"egressguard-{path.name.removeprefix(_PREFIX)}"
        self.command, self.relay, self.helper = name, f"{name}-relay", f"{name}-helper"
        self._has_containers = True

    @classmethod
    def create(cls, docker: Docker, state: Path) -> "RunFolder":
        with trust.locked(state):
            (path := state.resolve() / f"{_PREFIX}{os.urandom(7).hex()}").mkdir(mode=0o700)
            return cls(docker, path)

    def socket_path(self, name: str) -> str:
        """A name for this process alone. The real path may be too long for a Unix socket."""
        return f"/proc/self/fd/{self._lock}/{name}"

    def note(self, relay_image: str, lent: Sequence[Path]) -> None:
        """`lent` holds the folders in which the command's user may come to own files."""
        record = {"version": 1, "relay_image": relay_image, "lent": list(map(str, lent))}
        files.write(self.path / _RECORD, json.dumps(record).encode())

    def _noted(self) -> tuple[str, list[Path]]:
        record = json.loads(files.read(self.path / _RECORD) or '{"relay_image": "", "lent": []}')
        return record["relay_image"], list(filter(_is_still_ours, map(Path, record["lent"])))

    def lend(self, user: str) -> None:
        """`user` is UID:GID."""
        image, lent = self._noted()
        self._change_owner(image, lent, user)

    def _change_owner(self, image: str, folders: Sequence[Path], owner: str) -> None:
        """The container sees nothing else that can be written, so no link can lead it astray."""
        if folders:
            self._docker(
                *("run", "--rm", f"--name={self.helper}", "--network=none", "--user=0:0", "--read-only"),
                *(*CONFINED, *NO_PROXIES, *capabilities("CHOWN", "DAC_OVERRIDE")),
                *(bind(path, f"/lent/{number}", writable=True) for number, path in enumerate(folders)),
                bind(self.path / _RECORD, "/record"),
                *("--entrypoint=sh", "--", image, "-c", f"chown -hR {owner} /lent/*"),
            )

    def remove_containers(self) -> None:
        if self._has_containers:
            self._docker("rm", "--force", "--volumes", self.command, self.relay, self.helper)
            self._has_containers = False

    def clear(self) -> None:
        """Removes the containers, gives the lent folders back, and then removes this folder."""
        try:
            image, lent = self._noted()
            if image:
                self.remove_containers()
                self._change_owner(image, list(filter(_holds_foreign_files, lent)), _THE_USER)
            files.remove_tree(self.path)
        except (JailError, OSError, ValueError) as error:
            say(f"the next run will try again to clean up after {self.command}: {error}")
        finally:
            os.close(self._lock)


def _is_still_ours(folder: Path) -> bool:
    """Root will change its owner. After a crash, anyone may have put a link or a folder at a path in /tmp."""
    with suppress(OSError):
        return files.is_folder(files.status(folder)) and folder.parent.lstat().st_uid == os.geteuid()
    return False


def _holds_foreign_files(folder: Path) -> bool:
    """Looking first saves most runs the start of a container."""
    owner = (os.geteuid(), os.getegid())
    try:
        found = (status for _, status in files.walk(folder))
        return any((each.st_uid, each.st_gid) != owner for each in chain([folder.stat()], found))
    except OSError:
        return True


def clear_abandoned(docker: Docker, state: Path) -> None:
    """Cleans up after runs that were killed."""
    abandoned = []
    with trust.locked(state):
        for path in state.resolve().glob(CONTAINER_FOLDERS):
            with suppress(OSError):
                abandoned.append(RunFolder(docker, path))
    for folder in abandoned:
        folder.clear()
