"""Files: what can be written, what of that lasts, and whether protected paths hold. Nothing is written."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence

from egressguard.guest.verify import system
from egressguard.guest.verify.findings import FAIL, PASS, WARN, Finding, listed
from egressguard.guest.verify.mounts import Mount, mount_of, moved, within
from egressguard.guest.verify.system import Isolation

# Each names a program that the kernel will run as the host's root.
_KERNEL_HOOKS = ("/proc/sys/kernel/core_pattern", "/proc/sys/kernel/modprobe", "/sys/kernel/uevent_helper")
_MOST_LINKS = 40


def check_files(
    isolation: Isolation, mounts: list[Mount], named: Sequence[str], inherited: Sequence[str]
) -> Iterator[Finding]:
    """Checks what can be written.

    The user typed the `named` paths, so a missing one may be a mistake. The `inherited` paths come from the
    jail, which may hide them.
    """
    writable = [each for each in mounts if each.writable and each.holds_files and _takes_data(each.point)]
    scratch = listed((each.point for each in writable if not each.outlives), 20)
    lasting = listed((each.point for each in writable if each.outlives), 20)
    yield Finding("scratch mounts", PASS, f"writable, and gone with the sandbox: {scratch or 'none'}")
    if lasting:
        fix = "Mount read-only what the agent need not change. Review the rest before you run it outside."
        yield Finding("lasting mounts", WARN, f"writable, and outlive the sandbox: {lasting}", fix)
    else:
        yield Finding("lasting mounts", PASS, "no writable mount outlives the sandbox")
    if isolation.shares_kernel and (hooks := [path for path in _KERNEL_HOOKS if os.access(path, os.W_OK)]):
        evidence = f"can have the host's kernel run a program, through {listed(hooks)}"
        yield Finding("kernel settings", FAIL, evidence, "Mount /proc/sys and /sys read-only.")
    for path in dict.fromkeys([*named, *inherited]):
        yield _protected(os.path.join(os.getcwd(), path), mounts, path in named)


def _takes_data(path: str) -> bool:
    return os.path.isdir(path) or os.path.isfile(path)


def _protected(path: str, mounts: list[Mount], named: bool) -> Finding:
    name, real = "protected path", os.path.realpath(path)
    for each in (path, *_aliases(real, mounts)):
        if hole := _written(os.path.realpath(each), mounts) or _replaced(each, mounts):
            evidence = f"{path} {hole}" if each == path else f"{path} is also at {each}, which {hole}"
            return Finding(name, FAIL, evidence, "Keep it out of the sandbox, or mount its folder read-only.")
    if not os.path.exists(path):
        fix = "If the sandbox should see it, check the spelling." if named else None
        return Finding(name, WARN if named else PASS, f"{path} is not visible here", fix)
    if "SYS_ADMIN" in system.capabilities():
        evidence = f"{path} is read-only, but SYS_ADMIN may allow a remount"
        return Finding(name, WARN, evidence, "Drop that capability.")
    shared = any(each.writable and each.device == mount_of(real, mounts).device for each in mounts)
    if shared and os.path.isfile(real) and os.stat(real).st_nlink > 1:
        evidence = f"{path} cannot be written, but has a hard link, which may lie on a writable mount"
        return Finding(name, WARN, evidence, "Replace it with a copy.")
    return Finding(name, PASS, f"{path} cannot be written or replaced")


def _aliases(path: str, mounts: list[Mount]) -> Iterator[str]:
    """The other places where a writable mount shows the same file, or a part of the same folder."""
    home = mount_of(path, mounts)
    source = home.source_of(path)
    for other in mounts:
        if other != home and other.writable and other.device == home.device and os.path.exists(path):
            if within(source, other.root):
                alias = moved(source, other.root, other.point)
                if mount_of(alias, mounts) == other:
                    yield alias
            elif within(other.root, source):
                yield other.point


def _may_write(path: str, mounts: list[Mount]) -> bool:
    """Whether this user can write to the path. An owner always can, by changing the mode first."""
    if not (_takes_data(path) and mount_of(path, mounts).writable):
        return False
    return os.access(path, os.W_OK) or os.stat(path).st_uid == os.geteuid()


def _written(path: str, mounts: list[Mount]) -> str | None:
    if _may_write(path, mounts):
        return "is writable"
    tops = [each.point for each in mounts if each.writable and within(each.point, path)]
    for top in [path, *tops] if mount_of(path, mounts).writable else tops:
        below = (os.path.join(at, name) for at, folders, files in os.walk(top) for name in folders + files)
        for inner in (top,) if _may_write(top, mounts) else below:
            if not os.path.islink(inner) and _may_write(inner, mounts):
                return f"holds {inner}, which is writable"
    return None


def _steps(path: str) -> Iterator[str]:
    """Every name that the kernel looks up on the way to `path`, links and their targets included."""
    folder, parts, links = "/", path.split("/"), 0
    while parts and links < _MOST_LINKS:
        part = parts.pop(0)
        step = os.path.normpath(os.path.join(folder, part))
        if part not in ("", ".", ".."):
            yield step
        if os.path.islink(step):
            target = os.readlink(step)
            folder, parts, links = (
                "/" if target.startswith("/") else folder,
                target.split("/") + parts,
                links + 1,
            )
        else:
            folder = step


def _replaced(path: str, mounts: list[Mount]) -> str | None:
    """A file that is itself read-only can still be swapped, by renaming it or any folder above it."""
    home = mount_of(os.path.realpath(path), mounts) if os.path.exists(path) else None
    for step in _steps(path):
        folder = os.path.dirname(step)
        mount = mount_of(folder, mounts)
        # A mount point cannot be renamed. A rename on a mount that ends with the sandbox affects nothing
        # outside.
        if mount_of(step, mounts) != mount or not (mount.outlives or mount == home):
            continue
        if not _may_write(folder, mounts):
            continue
        if not os.path.lexists(step):
            return f"can be created, as {folder} is writable"
        owners = (0, os.stat(folder).st_uid, os.lstat(step).st_uid)
        if not os.stat(folder).st_mode & stat.S_ISVTX or os.geteuid() in owners:
            return f"can be replaced, by renaming {step}"
    return None
