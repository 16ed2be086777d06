"""The jail's first process: it starts the command, relays its port to the guard, and exits as it does.

As process 1 it cannot be killed from inside, so an agent's `pkill python` does not cut its own network.
"""

import fcntl
import marshal
import os
import signal
import socket
import sys
import termios
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from egressguard.sandbox.jail import PROXY, SOCKET, kernel
from egressguard.sandbox.relay import Relay

BUILT, GO, STOPPED = b"b", b"g", b"s"


def _become(
    command: Sequence[bytes], environment: dict[bytes, bytes], work: bytes, streams: list[int]
) -> NoReturn:
    status, action = 125, b"enter " + work
    try:
        os.setpgid(0, 0)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        for number in filter(os.isatty, range(3)):
            os.tcsetpgrp(number, os.getpid())
        for ignored in (signal.SIGTTOU, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        # A Python built without close_range tries each number in the range.
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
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


def main(control: socket.socket, orders: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(orders, "rb") as file:
        command, environment, work, wants_terminal = marshal.load(file)
    relay = Relay(PROXY, SOCKET)
    handles = [os.open("/proc/self/ns/mnt", os.O_RDONLY)]
    if wants_terminal:
        master, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        handles += [master, terminal]
    kernel.forbid_tracing()
    socket.send_fds(control, [BUILT], handles)
    for handle in handles:
        os.close(handle)

    # Comes only once the covers are mounted and the guard is up.
    message, streams, _, _ = socket.recv_fds(control, 1, 3)
    if message != GO:
        os._exit(125)
    if not (child := os.fork()):
        _become(command, environment, work, streams)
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
