"""Turning a fork of the supervisor into a worker's process."""

import gc
import logging
import os
import signal
import socket
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import uvloop

from egressguard.config.settings import StartError
from egressguard.limits.counts import Row
from egressguard.serve.terminal import take_over_terminal
from egressguard.serve.worker import Assignment, Worker

logger = logging.getLogger(__name__)

# The supervisor handles these. Ctrl-C, systemd and `pkill` send them to the workers too, which ignore them.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2)


def fork_worker(assignment: Assignment, row: Row) -> tuple[int, socket.socket]:
    """Returns the worker's pid and our end of its link. Raises OSError. Do not call it inside a task."""
    ours, theirs = socket.socketpair()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        # Python warns about forking while threads run. Ours print, read the policy and compress logs, and a
        # worker uses none of their locks. If a worker did hang, it would be replaced for its silence.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            _become_worker(assignment, theirs, row)
    except OSError:
        ours.close()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return pid, ours


def _become_worker(assignment: Assignment, sock: socket.socket, row: Row) -> NoReturn:
    status = 1
    try:
        # The supervisor's objects must never be collected here, or one of them could close a descriptor whose
        # number the worker has used again.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        for number in SIGNALS:
            # Unlike SIG_IGN, a handler is not passed on to the commands that give secrets.
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        _close_all_but(
            {sock.fileno(), assignment.shared_line, *(each.fileno() for each in assignment.listeners)}
        )
        terminal = take_over_terminal()

        async def work() -> int:
            worker = Worker(assignment, sock, row)
            if terminal.shows_refusals:
                worker.recorder.watchers.append(terminal.show_refusal)
            return await worker.run()

        try:
            # Not `uvloop.run`, which would go on to wait for tasks and threads.
            status = uvloop.new_event_loop().run_until_complete(work())
        except StartError as error:
            logger.error("%s", error)
        except Exception:
            logger.exception("internal error: a worker ends")
        terminal.finish()
    finally:
        os._exit(status)


def _close_all_but(kept: Collection[int]) -> None:
    """Descriptors that the user passed stay open.

    If this worker held the supervisor's end of another's link, that one would not see the supervisor die.
    """
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fd not in kept and not os.get_inheritable(fd):
                os.close(fd)
