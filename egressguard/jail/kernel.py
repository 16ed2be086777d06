"""The Linux calls that Python lacks. Each raises OSError."""

import ctypes
import fcntl
import os
import select
import signal
import struct
from collections.abc import Iterable
from contextlib import ExitStack, suppress

# Not `Path`, since the jail's first process starts sooner without pathlib.
type _Place = os.PathLike[str] | str

_libc = ctypes.CDLL(None, use_errno=True)

# The same on every architecture that we run on.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_FSCONFIG, _FSPICK = 431, 433
_FSPICK_CLOEXEC, _FSCONFIG_SET_STRING, _FSCONFIG_CMD_RECONFIGURE = 1, 1, 7
_MFD_CLOEXEC = 1
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_BOTH_EMPTY_PATH = 0x04 | 0x40
_MOUNT_ATTR_RDONLY = 1
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MNT_DETACH = 1, 2, 4, 2
_NS_GET_USERNS = 0xB701
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4


def _call(name: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char]) -> int:
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, name)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def signal_with_parent(number: int) -> None:
    """Asks for that signal when the thread that started this process ends."""
    _call("prctl", _PR_SET_PDEATHSIG, number, 0, 0, 0)


def die_with(parent: int) -> None:
    signal_with_parent(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def close_all_but(kept: Iterable[int]) -> None:
    for handle in set(map(int, os.listdir("/proc/self/fd"))).difference(kept):
        with suppress(OSError):
            os.close(handle)


def forbid_tracing() -> None:
    """Also closes this process's descriptors and memory in /proc to its own user."""
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def enter(namespace: int, kind: int) -> None:
    """Whoever made a user namespace has every capability in it, so this needs no privilege."""
    owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
    os.setns(owner, os.CLONE_NEWUSER)
    os.setns(namespace, kind)
    os.close(owner)


def open_path(path: _Place) -> int:
    return os.open(path, os.O_PATH | os.O_NOFOLLOW)


def bind(source: int, target: int, *, read_only: bool) -> None:
    """Unlike mount(2), this can cover a symbolic link, and is read-only from its first moment."""
    with ExitStack() as cleanup:
        flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
        tree = _call("syscall", _OPEN_TREE, source, b"", flags)
        cleanup.callback(os.close, tree)
        if read_only:
            change = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
            _call("syscall", _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, change, len(change))
        _call("syscall", _MOVE_MOUNT, tree, b"", target, b"", _MOVE_MOUNT_BOTH_EMPTY_PATH)


def make_read_only(mount: _Place) -> None:
    """The mounts below it stay as they are."""
    change = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(mount), 0, change, len(change))


def mount_overlay(target: int, layers: str, *, read_only: bool = False) -> None:
    flags = _MS_NOSUID | _MS_NODEV | (_MS_RDONLY if read_only else 0)
    options = f"{layers},userxattr,index=off,xino=off".encode()
    _call("mount", b"overlay", b"/proc/self/fd/%d" % target, b"overlay", flags, options)


def reconfigure(mount: _Place, **options: int) -> None:
    """Changes options of the file system that is mounted there, and leaves the mount's flags as they are."""
    context = _call("syscall", _FSPICK, _AT_FDCWD, os.fsencode(mount), _FSPICK_CLOEXEC)
    try:
        for name, value in options.items():
            _call("syscall", _FSCONFIG, context, _FSCONFIG_SET_STRING, name.encode(), b"%d" % value, 0)
        _call("syscall", _FSCONFIG, context, _FSCONFIG_CMD_RECONFIGURE, 0, 0, 0)
    finally:
        os.close(context)


def unmount(path: str) -> None:
    _call("umount2", os.fsencode(path), _MNT_DETACH)


# Python has these three only if it was built against a recent C library, and conda-forge's is not.
def file_in_memory() -> int:
    return _call("memfd_create", b"egressguard", _MFD_CLOEXEC)


def hold_process(pid: int) -> int:
    """A handle that cannot come to mean another process."""
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def kill_held(handle: int) -> None:
    with suppress(ProcessLookupError):
        _call("syscall", _PIDFD_SEND_SIGNAL, handle, signal.SIGKILL, 0, 0)


def wait_for_end(handle: int, seconds: float | None = None) -> bool:
    return bool(select.select([handle], [], [], seconds)[0])
