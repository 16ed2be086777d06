"""Whether a vsock socket can be made. None is ever connected."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress

from egressguard.guest.verify import system

_AF_VSOCK = 40
_MAP_32BIT, _PR_SET_DUMPABLE = 0x40, 4
# push rbx; mov eax, 102 (socketcall); mov ebx, 1 (socket); mov ecx, ARGUMENTS; int 0x80; pop rbx; ret
_BEFORE_ARGUMENTS, _AFTER_ARGUMENTS = (
    bytes.fromhex("53 b866000000 bb01000000 b9"),
    bytes.fromhex("cd80 5b c3"),
)


def way_to_vsock() -> str | None:
    """The system call that makes one. The table is read first, as making a socket could load the module."""
    if "AF_VSOCK" not in system.read_if_there("/proc/net/protocols"):
        return None
    with suppress(OSError), socket.socket(_AF_VSOCK):
        return "socket"
    if os.uname().machine != "x86_64":
        return None
    # In a child, as a filter or a kernel without 32-bit calls kills the caller.
    if not (child := os.fork()):
        made = False
        try:
            made = _socketcall() >= 0
        finally:
            os._exit(not made)
    return "the 32-bit socketcall" if os.waitpid(child, 0)[1] == 0 else None


def _socketcall() -> int:
    """Makes a vsock socket by the 32-bit socketcall.

    Its arguments lie in memory, where a seccomp filter cannot read the socket's family.
    """
    import ctypes
    import mmap

    # No core file if this is killed.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE | _MAP_32BIT, access)
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    arguments = struct.pack("3I", _AF_VSOCK, socket.SOCK_STREAM, 0)
    page.write(arguments + _BEFORE_ARGUMENTS + struct.pack("I", start) + _AFTER_ARGUMENTS)
    result: int = ctypes.CFUNCTYPE(ctypes.c_int)(start + len(arguments))()
    return result
