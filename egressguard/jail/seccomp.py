"""The system calls that would lead round the jail's namespaces, as a filter that libseccomp compiles."""

import ctypes
import errno
import os
import socket
import termios
from collections.abc import Iterator
from functools import cache

from egressguard.jail import JailError, kernel

# Others order clone's arguments differently, or hide socket's behind socketcall.
_MACHINES = ("x86_64", "aarch64")
_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x00050000, 0x80000000
_ON_OTHER_ARCHITECTURE = 2
_EQUAL, _GREATER, _MASKED_EQUAL = 4, 6, 7
# These four stay within a network namespace. vsock, for one, reaches the hypervisor from any.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


def _rules() -> Iterator[tuple[str, int, _Condition | None]]:
    for call in ("socket", "socketpair"):
        yield call, errno.EAFNOSUPPORT, _Condition(0, _GREATER, max(_FAMILIES))
        for family in set(range(max(_FAMILIES))).difference(_FAMILIES):
            yield call, errno.EAFNOSUPPORT, _Condition(0, _EQUAL, family)
    # In a namespace of its own, a process could drop the covers and then rename what they protect.
    for call in ("unshare", "clone"):
        yield call, errno.EPERM, _Condition(0, _MASKED_EQUAL, os.CLONE_NEWUSER, os.CLONE_NEWUSER)
    # No filter can see what these are asked to do. Programs fall back to the older calls.
    for call in ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register"):
        yield call, errno.ENOSYS, None
    # The user's keyrings and the kernel's log belong to no namespace.
    for call in ("add_key", "keyctl", "request_key", "syslog", "bpf", "open_by_handle_at"):
        yield call, errno.EPERM, None
    # The kernel ignores the upper half of the request, so the filter must too.
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        yield "ioctl", errno.EPERM, _Condition(1, _MASKED_EQUAL, 0xFFFFFFFF, request)


def compile_filter() -> int:
    """A descriptor from which bubblewrap reads the filter. Raises JailError."""
    program, handle = _program(), kernel.file_in_memory()
    with open(handle, "wb", closefd=False) as file:
        file.write(program)
    os.lseek(handle, 0, os.SEEK_SET)
    return handle


@cache
def _program() -> bytes:
    """A run starts several sandboxes, some from threads, and all have the same filter."""
    if (machine := os.uname().machine) not in _MACHINES:
        raise JailError(
            f"the jail runs on {' and '.join(_MACHINES)}, not on {machine}. Use the Docker set-up."
        )
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise JailError(
            "libseccomp is not installed. Install the package libseccomp2 or libseccomp."
        ) from None
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(_ALLOW)))
    # A 32-bit call has another number, and would pass every rule.
    results = [library.seccomp_attr_set(context, _ON_OTHER_ARCHITECTURE, ctypes.c_uint32(_KILL_PROCESS))]
    for call, error, condition in _rules():
        number = library.seccomp_syscall_resolve_name(call.encode())
        conditions = (1, ctypes.byref(condition)) if condition else (0, None)
        results.append(library.seccomp_rule_add_array(context, _ERRNO | error, number, *conditions))
    with open(kernel.file_in_memory(), "rb", buffering=0) as file:
        results.append(library.seccomp_export_bpf(context, file.fileno()))
        file.seek(0)
        program = file.read()
    library.seccomp_release(context)
    if any(results):
        raise JailError(
            f"libseccomp cannot build the filter ({os.strerror(-min(results))}). Install 2.5 or later."
        )
    return program
