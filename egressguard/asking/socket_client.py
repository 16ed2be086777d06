"""How `asks`, `approve` and `reject` reach the guards: a Unix socket for each, in STATE/asks.

A connection carries one line of JSON each way. The folder is its owner's alone, and no jail is shown it.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES
from pathlib import Path
from typing import Any

VERSION = 1
_SECONDS_TO_REPLY = 5
# What fits into a socket's address on every system.
_LONGEST_ADDRESS = 100

type Message = dict[str, Any]


class NoReply(Exception):
    """A guard is there, and did not do what was asked."""


def encode(message: Message) -> bytes:
    return json.dumps({"v": VERSION} | message).encode() + b"\n"


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """A long path is reached through a descriptor of its folder."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


@contextmanager
def listening(state: Path) -> Iterator[tuple[socket.socket, Path]]:
    """Raises OSError."""
    folder = state / "asks"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        raise OSError(EACCES, f"{folder} is a link, or another user's")
    folder.chmod(0o700)
    for other in sockets(state):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            _connect(probe, other)
    path = folder / f"{os.urandom(8).hex()}.sock"
    listener = socket.socket(socket.AF_UNIX)
    # It gets its name only once it listens, or it could be taken for a dead guard's and removed.
    with _address(fresh := path.with_suffix(".new")) as address:
        listener.bind(address)
        fresh.chmod(0o600)
        listener.listen()
        fresh.rename(path)
        # The folder's descriptor stays open, because the event loop looks at the address again.
        try:
            yield listener, path
        finally:
            with suppress(OSError):
                path.unlink()


def sockets(state: Path) -> list[Path]:
    """Raises OSError."""
    try:
        return sorted(path for path in (state / "asks").iterdir() if path.suffix == ".sock")
    except FileNotFoundError:
        return []


def _connect(sock: socket.socket, path: Path) -> bool:
    """False if the guard has gone. What a killed one left is removed."""
    try:
        with _address(path) as address:
            sock.connect(address)
    except (ConnectionRefusedError, FileNotFoundError):
        with suppress(OSError):
            path.unlink()
        return False
    return True


def call(path: Path, request: Message) -> Message | None:
    """The guard's reply, or None if it has gone. Raises NoReply."""
    try:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(_SECONDS_TO_REPLY)
            if not _connect(sock, path):
                return None
            sock.sendall(encode(request))
            with sock.makefile("rb") as lines:
                reply: Message = json.loads(lines.readline())
    except (OSError, ValueError) as error:
        if not path.exists():
            return None
        cause = getattr(error, "strerror", None) or "it is stopped or busy"
        raise NoReply(f"the guard at {path} does not reply: {cause}") from None
    if "error" in reply:
        raise NoReply(reply["error"])
    return reply
