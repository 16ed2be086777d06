"""Starting commands in a sandbox that stays open, for `egressguard.Sandbox`.

Requests come over a Unix socket, each as one message with five descriptors: a file that holds the command and
its user, the three standard streams, and a pipe for the exit status. No command inherits that socket.
"""

import marshal
import os
import resource
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from egressguard.jail import CANNOT_BUILD

_HANDLES = 5


class Request(NamedTuple):
    command: list[bytes]
    # None for the sandbox's usual one.
    user: str | None
    streams: Sequence[int]
    status: int

    def close_streams(self) -> None:
        for stream in self.streams:
            os.close(stream)

    def answer(self, code: int) -> None:
        """`code` is negative for a signal, as in `subprocess`."""
        with suppress(BrokenPipeError):
            os.write(self.status, bytes([code if code >= 0 else 128 - code]))
        os.close(self.status)


def receive(requests: socket.socket) -> Request | None:
    """None once the harness has gone."""
    _, handles, _, _ = socket.recv_fds(requests, 1, _HANDLES)
    if len(handles) < _HANDLES:
        return None
    with open(handles[0], "rb") as file:
        command, user = marshal.load(file)
    return Request(command, user, handles[1:4], handles[4])


def status_at(number: int) -> int:
    """The sandbox's exit status when a signal ends it. The harness sends SIGUSR1 if all went well."""
    return 0 if number == signal.SIGUSR1 else 128 + number


def serve_in_jail(
    requests: socket.socket,
    control: socket.socket,
    become: Callable[[Sequence[bytes], dict[int, int]], NoReturn],
    relay: Callable[[], None],
) -> NoReturn:
    """For the jail's first process, which no command can kill or trace, and which must reap every orphan.

    `control` brings the numbers of signals from outside.
    """
    # The relay raises this limit, which commands should not inherit.
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    threading.Thread(target=relay, daemon=True).start()
    running: dict[int, Request] = {}
    ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([ended, requests.fileno(), control.fileno()], [], [])[0]
        if control.fileno() in ready:
            os._exit(status_at(number[0]) if (number := control.recv(1)) else CANNOT_BUILD)
        if ended in ready:
            os.read(ended, 64 * 1024)
            _reap(running)
        if requests.fileno() not in ready:
            continue
        if not (request := receive(requests)):
            os._exit(CANNOT_BUILD)
        try:
            if not (child := os.fork()):
                with suppress(ValueError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
                become(request.command, dict(enumerate(request.streams)))
            running[child] = request
        except OSError:
            request.answer(CANNOT_BUILD)
        request.close_streams()


def _reap(running: dict[int, Request]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if request := running.pop(ended[0], None):
                request.answer(os.waitstatus_to_exitcode(ended[1]))
