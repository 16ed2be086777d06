"""Unix sockets within reach, judged by name and permission. None is ever connected to."""

from __future__ import annotations

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from egressguard.guest.relay.proxy import DEFAULT_SOCKET
from egressguard.guest.verify import system
from egressguard.guest.verify.mounts import Mount, mount_of

CONTROL, RESOLVER, OTHER = "control", "resolver", "other"

_KNOWN = [
    (CONTROL, "Docker", r"/(docker[^/]*|balena[^/]*)\.sock$|/\.?docker/(run/|desktop/)?[^/]+$"),
    (CONTROL, "containerd", r"/containerd[^/]*\.sock|/containerd(-shim)?/"),
    (CONTROL, "Podman", r"/podman[^/]*\.sock$|/io\.podman$"),
    (CONTROL, "a container runtime", r"/(crio|cri-dockerd|buildkitd|kubelet|firecracker)\.sock(et)?$"),
    (CONTROL, "LXD or Incus", r"/(lxd|incus)/unix\.socket"),
    (CONTROL, "libvirt", r"/(libvirt|virt\w+d)(-admin)?-sock$"),
    (CONTROL, "snapd", r"/snapd\.socket$"),
    (CONTROL, "systemd", r"/systemd/private$"),
    (CONTROL, "D-Bus", r"/system_bus_socket$|/user/\d+/bus$|/dbus-[^/]+$"),
    (CONTROL, "a display", r"/\.X11-unix/X\d+$|/wayland-\d+$"),
    (CONTROL, "a terminal or an editor", r"/tmux-\d+/[^/]+$|/screens?/S-|/vscode-ipc-[^/]+$"),
    (RESOLVER, "systemd-resolved", r"/io\.systemd\.Resolve$"),
    (RESOLVER, "a name service", r"/nscd/socket$|/avahi-daemon/socket$"),
    (OTHER, "a key agent", r"/ssh-[^/]+/agent\.\d+$|/S\.gpg-agent[^/]*$|/ssh-agent[^/]*$|/keyring/ssh$"),
]
_VARIABLES = {
    "DOCKER_HOST": (CONTROL, "Docker"),
    "CONTAINER_HOST": (CONTROL, "Podman"),
    "DBUS_SESSION_BUS_ADDRESS": (CONTROL, "D-Bus"),
    "SSH_AUTH_SOCK": (OTHER, "a key agent"),
}
_USUAL_FOLDERS = ("/run", "/var/run", "/tmp", "/var/tmp", "/var/lib", "/var/snap", "~", "~/.docker")
# Each mount and usual folder is searched from the top down, until this many entries have been seen.
_MOST_ENTRIES = 20_000
_LISTENING = 0x10000


class UnixSocket(NamedTuple):
    path: str
    power: str
    owner: str | None
    # Whether its listener is in this network namespace.
    local: bool

    def __str__(self) -> str:
        return f"{self.path} ({self.owner})" if self.owner else self.path


def _search(top: str, skipped: set[str]) -> Iterator[str]:
    folders, seen = deque([top]), 0
    while folders and seen < _MOST_ENTRIES:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                seen += 1
                if entry.is_dir(follow_symlinks=False):
                    if entry.path not in skipped:
                        folders.append(entry.path)
                elif not entry.is_symlink() and not entry.is_file():
                    yield entry.path


def _can_connect(path: str) -> bool:
    """A read-only mount does not stop a connection, and `access` knows that."""
    with suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode) and os.access(path, os.W_OK)
    return False


def _local_names() -> set[str]:
    rows = (line.split(None, 7) for line in system.read_if_there("/proc/net/unix").split("\n")[1:])
    return {
        row[7] for row in rows if len(row) == 8 and (int(row[3], 16) & _LISTENING or int(row[4], 16) == 2)
    }


def _recognised(*names: str) -> tuple[str, str | None]:
    for power, owner, pattern in _KNOWN:
        if any(re.search(pattern, name) for name in names):
            return power, owner
    return OTHER, None


def reachable_sockets(mounts: list[Mount]) -> list[UnixSocket]:
    """The Unix sockets within reach, except the guard's.

    /proc lists only those of this network namespace, so the file system is searched too.
    """
    named = {}
    for variable, meaning in _VARIABLES.items():
        if found := re.fullmatch(r"(?:unix://|unix:path=)?(/[^,;]*).*", os.environ.get(variable, "")):
            named[os.path.realpath(found[1])] = meaning
    names = _local_names()
    local = {os.path.realpath(name) for name in names if name.startswith("/")}
    points = {mount.point for mount in mounts}
    tops = {os.path.realpath(os.path.expanduser(folder)) for folder in _USUAL_FOLDERS}
    tops |= {mount.point for mount in mounts if mount.holds_files}
    paths = {*named, *local, *points, *(path for top in tops for path in _search(top, points | tops))}

    sockets = []
    for path in sorted(filter(_can_connect, paths)):
        # A socket that is mounted under another name still shows its own in the mount table.
        power, owner = named.get(path) or _recognised(path, mount_of(path, mounts).source_of(path))
        if owner or path != os.path.realpath(DEFAULT_SOCKET):
            sockets.append(UnixSocket(path, power, owner, path in local))
    abstract = sorted(name for name in names if name.startswith("@"))
    return sockets + [UnixSocket(name, *_recognised(name), True) for name in abstract]
