"""The user that an image runs as, and the files that we put in that user's home folder."""

import io
import os
import tarfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from egressguard.jail import JailError
from egressguard.jail.container.docker import Docker
from egressguard.jail.home import file_mode

_LARGEST_TABLE = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Account:
    uid: int
    gid: int
    home: Path

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


def find_account(docker: Docker, container: str, config: Mapping[str, Any]) -> Account:
    """As the engine will find it. `config` is the container's own. Raises JailError."""
    user, _, group = (config["User"] or "0").partition(":")
    uid, gid, home = user, "0", "/"
    if user in ("0", "root"):
        uid, home = "0", "/root"
    elif entry := _look_up(docker, container, "/etc/passwd", user):
        uid, gid, home = entry[2], entry[3], entry[5]
    if group and not group.isdecimal() and (entry := _look_up(docker, container, "/etc/group", group)):
        group = entry[2]
    gid = group or gid
    if not (uid.isdecimal() and gid.isdecimal()):
        raise JailError(f"the image runs as {config['User']}, but has no such user or group.")
    variables = dict(each.partition("=")[::2] for each in config["Env"] or ())
    return Account(int(uid), int(gid), Path(os.path.normpath(Path("/", variables.get("HOME") or home))))


def _look_up(docker: Docker, container: str, table: str, wanted: str) -> list[str] | None:
    """The fields of the line with that name or number. An image need not have the table at all."""
    try:
        archive = docker("cp", "--follow-link", f"{container}:{table}", "-")
    except JailError:
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        file = (member := tar.next()) and member.isfile() and tar.extractfile(member)
        text = file.read(_LARGEST_TABLE).decode(errors="replace") if file else ""
    rows = (f"{line}::::::".split(":") for line in text.splitlines())
    return next((row for row in rows if wanted in (row[0], row[2])), None)


def copy_to_home(docker: Docker, container: str, account: Account, files: Mapping[str, bytes]) -> None:
    """The image's own home folder stays, since it may hold the image's tools."""
    folders = {folder for name in files for folder in Path(name).parents[:-1]}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in (*map(str, sorted(folders)), *files):
            entry = tarfile.TarInfo(str(account.home / name).lstrip("/"))
            entry.uid, entry.gid, entry.mtime = account.uid, account.gid, int(time.time())
            if name in files:
                entry.size, entry.mode = len(files[name]), file_mode(files[name])
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry, io.BytesIO(files.get(name, b"")))
    docker("cp", "-", f"{container}:/", given=archive.getvalue())
