"""The relay of `run --image`. It is process 1 of the sandbox, and ends when its socket to `run` closes."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from functools import partial

from egressguard.guest.relay.capture import serve_sandbox
from egressguard.guest.relay.links import Relay
from egressguard.guest.relay.loop import READ, End
from egressguard.guest.relay.proxy import DEFAULT_SOCKET
from egressguard.guest.relay.publish import publish
from egressguard.guest.relay.redirect import redirect
from egressguard.guest.relay.text import RESOLVER

CONTROL = "/run/egressguard/control.sock"

_PR_SET_DUMPABLE, _PR_SET_KEEPCAPS = 4, 8
_CAPABILITY_VERSION, _KILL = 0x20080522, 1 << 5


def _give_up_root(uid: int, gid: int) -> None:
    """Keeps only the capability to signal the sandbox's processes. Raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    header, sets = struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", _KILL, _KILL, 0, 0, 0, 0)
    # The command may have our user id. It must not reach our memory, sockets or files through /proc/1.
    if libc.capset(header, sets) or libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot give up root's rights")


def _started_by_the_engine() -> list[int]:
    """The command, whose parent is outside the sandbox. It leads a process group."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if name != "1" and file.read().rpartition(b")")[2].split()[1] == b"0":
                found.append(int(name))
    return found


def _pass_signal(relay: Relay, number: int) -> None:
    """A signal that comes while the engine is still starting the command waits for it."""
    for pid in _started_by_the_engine():
        with suppress(ProcessLookupError):
            os.killpg(pid, number)
            return
    relay.later.append(partial(_pass_signal, relay, number))


def _hear_run(relay: Relay, control: End, _events: int) -> None:
    if not (message := control.sock.recv(1)):
        sys.exit(0)
    _pass_signal(relay, message[0])


def main(port: int, stand_ins: str, forwarded: list[int], published: list[int]) -> None:
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.connect(CONTROL)
    # Process 1 gets no signal that it has no handler for, and inherits the sandbox's orphans.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with ExitStack() as sockets:
        nftables = not stand_ins or redirect(port, [RESOLVER], sockets)
    owner = os.stat(CONTROL)
    _give_up_root(owner.st_uid, owner.st_gid)

    relay = Relay(DEFAULT_SOCKET)
    serve_sandbox(relay, port, stand_ins, forwarded, nftables)
    _, listeners, _, _ = socket.recv_fds(control, 1, len(published))
    for number, inner in enumerate(published):
        publish(relay, socket.socket(fileno=listeners[number]), inner)
    control.send(b"%d %d %d" % (owner.st_uid, owner.st_gid, nftables))
    relay.watch(End(control), READ, partial(_hear_run, relay))
    relay.run()
