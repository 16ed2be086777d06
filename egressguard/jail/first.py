"""The jail's first process: it starts the command, relays its port to the guard, and exits as it does.

As process 1 it cannot be killed from inside, so an agent's `pkill python` does not cut its own network.
"""

import fcntl
import marshal
import os
import resource
import signal
import socket
import sys
import termios
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from egressguard.guest.relay.capture import serve_sandbox
from egressguard.guest.relay.links import Relay
from egressguard.jail import PROGRAM, PROXY, SOCKET, VERIFY_FLAGS, VERIFY_VARIABLES, commands, kernel

BUILT, STOPPED = b"b", b"s"
# What `run` asks for. A second byte says whether the kernel has nftables.
GO, VERIFY = b"g", b"v"
# Threads count too.
_MOST_PROCESSES = 4096


def _limit_processes() -> None:
    """Set inside the jail's user namespace, this counts only the jail. The kernel exempts root."""
    users_limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    # The jail's processes also count against the user's own limit, so half of that is left to the user.
    most = (
        _MOST_PROCESSES if users_limit == resource.RLIM_INFINITY else min(_MOST_PROCESSES, users_limit // 2)
    )
    resource.setrlimit(resource.RLIMIT_NPROC, (most, most))


def _become(
    environment: dict[bytes, bytes], work: bytes, command: Sequence[bytes], streams: dict[int, int]
) -> NoReturn:
    status, action = 125, b"enter " + work
    try:
        os.setpgid(0, 0)
        # The descriptors are moved aside first, since one may have the number that another is to get.
        moved = {n: fcntl.fcntl(stream, fcntl.F_DUPFD, max(streams) + 1) for n, stream in streams.items()}
        for number, stream in moved.items():
            os.dup2(stream, number)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        for number in filter(os.isatty, range(3)):
            os.tcsetpgrp(number, os.getpid())
        for ignored in (signal.SIGTTOU, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        kernel.close_all_but(streams)
        _limit_processes()
        os.chdir(work)
        status, action = 126, b"run " + command[0]
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error))
        if status == 126 and isinstance(error, FileNotFoundError):
            status, cause = 127, "it is not found in the jail. Put its folder on PATH, or see --mount"
        os.write(2, b"egressguard: cannot %b: %b.\n" % (action, cause.encode()))
    finally:
        os._exit(status)


def _pass_signals(control: socket.socket, child: int) -> None:
    with suppress(OSError):
        while message := control.recv(1):
            with suppress(ProcessLookupError):
                os.killpg(child, message[0])
    os._exit(125)


def _verify(listen: Callable[[], Relay], environment: dict[bytes, bytes], output: int) -> None:
    """A child runs it with a relay of its own, so that the command starts just as it would without."""
    if not (child := os.fork()):
        try:
            kernel.close_all_but([0, 1, 2, output])
            os.dup2(output, 1)
            threading.Thread(target=listen().run, daemon=True).start()
            kept = {name: value for name, value in environment.items() if name.decode() in VERIFY_VARIABLES}
            os.waitpid(os.posix_spawn(PROGRAM, [PROGRAM, "verify", *VERIFY_FLAGS], kept), 0)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(output)


def main(control: socket.socket, orders: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(orders, "rb") as file:
        command, environment, work, wants_terminal, numbers, stand_ins, forwarded = marshal.load(file)
    handles = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("mnt", "net")]
    if wants_terminal:
        master, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        handles += [master, terminal]
    kernel.forbid_tracing()
    socket.send_fds(control, [BUILT], handles)
    for handle in handles:
        os.close(handle)

    def listen() -> Relay:
        relay = Relay(SOCKET)
        serve_sandbox(relay, PROXY[1], stand_ins, forwarded, nftables=bool(message[1]))
        return relay

    # Comes only once the covers are mounted and the guard is up.
    message, streams, _, _ = socket.recv_fds(control, 2, len(numbers))
    if message.startswith(VERIFY):
        _verify(listen, environment, *streams)
        message, streams, _, _ = socket.recv_fds(control, 2, len(numbers))
    if not message.startswith(GO):
        os._exit(125)
    try:
        relay = listen()
    except OSError as error:
        os.write(streams[2], f"egressguard: cannot listen in the jail: {error.strerror}.\n".encode())
        os._exit(125)
    if not command:
        become = partial(_become, environment, work)
        commands.serve_in_jail(socket.socket(fileno=streams[0]), control, become, relay.run)
    if not (child := os.fork()):
        _become(environment, work, command, dict(zip(numbers, streams, strict=True)))
    with suppress(OSError):
        os.setpgid(child, child)
    for stream in streams:
        os.close(stream)
    threading.Thread(target=relay.run, daemon=True).start()
    threading.Thread(target=_pass_signals, args=(control, child), daemon=True).start()
    while True:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if pid == child and os.WIFSTOPPED(status):
            control.send(STOPPED)
        elif pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
