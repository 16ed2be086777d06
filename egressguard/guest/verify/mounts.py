"""The mounts that this process can see."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from egressguard.guest.verify import system

_KERNEL = re.compile(
    "proc|sysfs|cgroup2?|devpts|devtmpfs|mqueue|hugetlbfs|nsfs|bpf|pstore|autofs|binfmt_misc|fusectl"
    "|(security|debug|trace|config|selinux|efivar)fs"
)
_SCRATCH = ("tmpfs", "ramfs", "rootfs", "overlay", "fuse.fuse-overlayfs")
# Files that an engine makes for one container and deletes with it.
_ENGINE_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/dev/termination-log")


class Mount(NamedTuple):
    point: str
    # Which part of the file system is mounted: "/" unless this is a bind mount.
    root: str
    device: str
    kind: str
    writable: bool

    @property
    def holds_files(self) -> bool:
        return not _KERNEL.fullmatch(self.kind)

    @property
    def outlives(self) -> bool:
        """Whether a write here may be seen outside, or after the sandbox has gone."""
        if self.point in _ENGINE_FILES and re.search("containers/|/pods/|/sandboxes/", self.root):
            return False
        # bubblewrap builds its root in a folder of a tmpfs of its own.
        whole = self.root == "/" or self.root == os.path.normpath("/newroot" + self.point)
        return not (whole and self.kind in _SCRATCH)

    def source_of(self, path: str) -> str:
        """Where `path` lies within the file system."""
        return moved(path, self.point, self.root)


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, path[len(old) :].lstrip("/")))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _is_covered(number: str, point: str) -> bool:
    try:
        handle = os.open(point, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return True
    try:
        found = re.search(r"mnt_id:\s*(\d+)", system.read_if_there(f"/proc/self/fdinfo/{handle}"))
    finally:
        os.close(handle)
    return found is not None and found[1] != number


def visible_mounts() -> list[Mount]:
    mounts = {}
    for line in filter(None, system.read("/proc/self/mountinfo").split("\n")):
        before, _, after = line.partition(" - ")
        number, _, device, root, point, options = map(_unescaped, before.split(" ")[:6])
        kind, _, shared_options = after.split(" ")[:3]
        if not _is_covered(number, point):
            writable = "ro" not in f"{options},{shared_options}".split(",")
            mounts[point] = Mount(point, root, device, kind, writable)
    # After a chroot into a plain folder, the root is not listed.
    mounts.setdefault("/", Mount("/", "/", "", "unknown", not os.statvfs("/").f_flag & os.ST_RDONLY))
    return list(mounts.values())


def mount_of(path: str, mounts: list[Mount]) -> Mount:
    """`path` is absolute, with its links resolved."""
    return max((mount for mount in mounts if within(path, mount.point)), key=lambda mount: len(mount.point))
