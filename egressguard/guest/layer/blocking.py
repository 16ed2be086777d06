"""While a run lasts: keeping git outside from using a repository that the jail has made in a shared folder.

Its config gets an include of a file in the layer that git cannot parse, so every git command outside stops
there. The jail does not see that file, and git skips a missing include, so inside nothing changes.
"""

import os
import re
import time
from contextlib import suppress
from errno import EMLINK
from pathlib import Path

from egressguard.guest.layer import files

_SECONDS_TO_DELETE = 5
# Git's error names the file, so the name has to explain it.
_STOPPER = "git-waits-for-the-run-to-end"
# The empty line ends any value that the jail has left open with a backslash.
_INCLUDE = b'\n\n[include]\n\tpath = "%b"\n'
_ANY_INCLUDE = re.compile(rb'(?m)^\n{0,2}\[include\]\n\tpath = "[^\n]*/%b"\n' % _STOPPER.encode())


def _include(layer: Path) -> bytes:
    return _INCLUDE % re.sub(rb'["\\]', rb"\\\g<0>", bytes(layer / _STOPPER)).replace(b"\n", b"\\n")


def is_blocked(repository: Path, layer: Path) -> bool:
    return _include(layer) in files.read(repository / "config")


def _may_add_config(repository: Path) -> bool:
    """One that has none is most likely being deleted, and a new file would make that fail."""
    found, hooks = files.status(repository), repository / "hooks"
    has_hooks = files.is_link(files.status(hooks)) or not all(
        name.endswith(".sample") for name in files.listing(hooks)
    )
    return has_hooks or bool(found and found.st_ctime < time.time() - _SECONDS_TO_DELETE)


def block(repository: Path, layer: Path) -> None:
    """Appends, so that no setting is lost which git inside is writing. Raises OSError."""
    files.write(layer / _STOPPER, b"-")
    flags = (
        os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CREAT * _may_add_config(repository)
    )
    with files.reach(repository / "config") as here, open(os.open(here, flags, 0o644), "ab") as config:
        found = os.fstat(config.fileno())
        if found.st_nlink > 1 or not files.is_plain(found):
            raise OSError(EMLINK, "its config is not a file of its own")
        config.write(_include(layer))


def unblock(repository: Path) -> None:
    with suppress(OSError):
        text, count = _ANY_INCLUDE.subn(b"", files.read(repository / "config"))
        if count:
            files.write(repository / "config", text)
