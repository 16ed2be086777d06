"""What an image holds and asks for. Whoever built it may be hostile."""

import json
import os
import tarfile
from functools import cache
from pathlib import Path

from egressguard.jail import JailError
from egressguard.jail.container.account import Account
from egressguard.jail.container.docker import NO_PROXIES, Docker


class Image:
    """Read from a container that is never started, and that `close` removes. Raises JailError."""

    def __init__(self, docker: Docker, name: str, container: str) -> None:
        self._docker, self._container = docker, container
        docker("create", f"--name={container}", "--network=none", *NO_PROXIES, "--entrypoint=/", "--", name)
        (created,) = json.loads(docker("container", "inspect", container))
        config = created["Config"]
        # The name may come to mean another image.
        self.id: str = created["Image"]
        self.user: str = config["User"]
        self.volumes = [Path(os.path.normpath(f"/{each.lstrip('/')}")) for each in config["Volumes"] or ()]
        self.variables: dict[str, str] = dict(each.partition("=")[::2] for each in config["Env"] or ())
        self.status = cache(self._status)
        self.account = self._account()

    def close(self) -> None:
        self._docker("rm", "--volumes", self._container)

    def _status(self, path: Path) -> tarfile.TarInfo | None:
        found = self._docker.peek(f"{self._container}:{path}")
        return found[0] if found else None

    def read(self, path: Path | str) -> bytes:
        """Empty if there is no such file."""
        found = self._docker.peek("--follow-link", f"{self._container}:{path}")
        return found[1] if found else b""

    def _account(self) -> Account:
        """As the engine will find it."""
        user, _, group = (self.user or "0").partition(":")
        uid, gid, home = user, "0", "/"
        if entry := self._look_up("/etc/passwd", user):
            uid, gid, home = entry[2], entry[3], entry[5]
        if group and not group.isdecimal() and (entry := self._look_up("/etc/group", group)):
            group = entry[2]
        gid = group or gid
        if not (uid.isdecimal() and gid.isdecimal()):
            raise JailError(f"the image runs as {self.user!r}, but has no such user or group.")
        return Account(int(uid), int(gid), self.variables.get("HOME") or home)

    def _look_up(self, table: str, wanted: str) -> list[str] | None:
        """The fields of the line with that name or number. An image need not have the table at all."""
        lines = self.read(table).decode(errors="replace").splitlines()
        rows = (f"{line}::::::".split(":") for line in lines)
        return next((row for row in rows if row[2 if wanted.isdecimal() else 0] == wanted), None)
