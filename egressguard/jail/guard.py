"""The run's own guard: a fork of `run` that serves on a socket which only the jail can reach."""

import logging
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NoReturn, Protocol

from egressguard.config.importing import without_collection
from egressguard.config.settings import StartError, read_admin
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.signers import Verified
from egressguard.core.policy.text import quoted
from egressguard.jail import kernel
from egressguard.jail.refusals import Refusals
from egressguard.log.record import verify_record
from egressguard.serve.events import (
    REFRESH_SECONDS,
    Failed,
    GivenSettings,
    ListenOn,
    Ready,
    StartRequest,
    read_outcome,
)
from egressguard.serve.page import PageFactory

_SOCKET_NAME = "proxy.sock"
_BACKLOG = 4096
_START_SECONDS = 120
_STOP_SECONDS = REFRESH_SECONDS + 10


def listener_for(policy: Policy, client: str | None) -> str:
    """The listener's name, which decides the jail's client and marks its records. Raises BadValue."""
    if client in (None, DEFAULT_CLIENT) and (not policy.clients or DEFAULT_CLIENT in policy.clients):
        return f"run-{os.urandom(4).hex()}"
    fit = {c.name: min(c.listeners) for c in policy.clients.values() if c.listeners and not c.needs_token}
    if client is None and any("run" in policy.clients[name].listeners for name in fit):
        return "run"
    if client in fit:
        return fit[client]
    fix = 'Give a client `from: ["listener:NAME"]` and no token, and name it with --client'
    if fit:
        fix = f"Choose with --client: {', '.join(fit)}"
    if client is None:
        raise BadValue("the policy has `clients` and no `default`, so it would refuse everything", fix)
    raise BadValue(f"the policy has no client {quoted(client)} that a jail can be", fix)


class Serving(Protocol):
    """What a `Session` needs of its guard: the run's own, or a shared one."""

    socket: Path
    # The state folder whose public half has the guard's CA.
    state: Path

    @property
    def messages(self) -> IO[bytes] | None: ...

    def wait_until_ready(self) -> Ready | None: ...

    def unlink_socket(self) -> None: ...

    def admit(self) -> None:
        """Lets the sandbox's connections in. It may start a thread, so it comes after the last fork."""

    def note_verified(self, verified: Verified) -> None:
        """From now on, no request counts as a probe of --verify."""

    def refusals(self) -> Refusals:
        """Call it before the sandbox makes a request."""

    def stop(self) -> None: ...


def private_socket() -> tuple[Path, socket.socket]:
    """A listening socket, alone in a new folder."""
    path = Path(tempfile.mkdtemp(prefix="egressguard-", dir="/tmp"), _SOCKET_NAME)
    listening = socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)
    path.chmod(0o600)
    return path, listening


class Guard:
    """Making one starts the guard, and `wait_until_ready` can come later. Raises OSError."""

    def __init__(
        self,
        listener: str,
        settings: GivenSettings,
        variables: Mapping[str, str],
        make_page: PageFactory,
        harness: int | None = None,
        verifies: bool = False,
    ) -> None:
        self.listener = listener
        self._log, self._run = Path(str(settings["log"])), str(settings["run"])
        self.state = Path(str(settings["state"]))
        # The socket is made here, so that the jail can be built round it while the guard still loads.
        self.socket, listening = private_socket()
        verified, self._verified = os.pipe() if verifies else (None, -1)
        # Someone who asked for the review page is also told of reloads.
        quiet = read_admin(str(settings["admin"])) is None
        request = StartRequest(
            settings, ListenOn(listener, listening.fileno()), quiet=quiet, harness=harness, verifying=verified
        )
        (events, their_events), (messages, their_messages) = os.pipe(), os.pipe()
        theirs = [their_events, *filter(None, [harness, verified])]
        parent = os.getpid()
        # In the child, one of our signal handlers would go on with our clean-up.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if not (pid := os.fork()):
                with _exit_afterwards():
                    _leave_the_parent(parent, variables, their_messages, [listening.fileno(), *theirs])
                    os._exit(_serve(request, their_events, make_page))
            self.pid = pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._process = kernel.hold_process(self.pid)
        for handle in (*theirs, their_messages):
            os.close(handle)
        listening.close()
        self._events = open(events, "rb")  # noqa: SIM115
        # What the guard writes to its standard error.
        self.messages = open(messages, "rb")  # noqa: SIM115
        self._ready: Ready | None = None
        self._status: int | None = None

    def wait_until_ready(self) -> Ready:
        """Raises StartError if the guard fails, or takes too long."""
        if not self._ready:
            in_time = select.select([self._events], [], [], _START_SECONDS)[0]
            outcome = read_outcome(self._events) if in_time else None
            if not isinstance(outcome, Ready):
                self._fail(outcome)
            self._ready = outcome
        return self._ready

    def unlink_socket(self) -> None:
        """The jail's mount keeps the socket. Without a name, no other jail can find it."""
        shutil.rmtree(self.socket.parent, ignore_errors=True)

    def admit(self) -> None:
        """It has listened from the start."""

    def note_verified(self, verified: Verified) -> None:
        os.write(self._verified, b".")
        # Like the rest of the log's code, this is loaded only while the jail is being built.
        from egressguard.jail.record import add_record

        add_record(self._log, self.state, self._run, verify_record(verified))

    def refusals(self) -> Refusals:
        return Refusals(self._log, self.listener, self._run)

    def _fail(self, failure: Failed | None) -> NoReturn:
        self._end()
        reason = failure.reason if failure else self.messages.read().decode(errors="replace").strip()
        raise StartError(f"the guard did not start: {reason or f'it ended with status {self._status}'}")

    def stop(self) -> None:
        self._events.close()
        if self._status is None:
            os.kill(self.pid, signal.SIGTERM)
        self._end()
        self.unlink_socket()

    def _end(self) -> None:
        if self._status is None:
            if not kernel.wait_for_end(self._process, _STOP_SECONDS):
                kernel.kill_held(self._process)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


@contextmanager
def _exit_afterwards() -> Iterator[None]:
    """Whatever goes wrong in the fork, it must never return into the code of `run`."""
    try:
        yield
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _serve(request: StartRequest, events: int, make_page: PageFactory) -> int:
    # The guard loads its code after the fork, while `run` builds the jail. The benchmark of `run -- true`
    # needs that, and needs the collector to be off meanwhile.
    with without_collection():
        from egressguard.serve.child import serve_as_child

    # `Attention` shows each question without drawing on the command's screen, so the guard must not print it.
    logging.getLogger("egressguard.asking.desk").setLevel(logging.WARNING)
    return serve_as_child(request, events, make_page)


def _leave_the_parent(parent: int, variables: Mapping[str, str], messages: int, kept: list[int]) -> None:
    """Drops all that a new process would not have, apart from the descriptors in `kept`."""
    # A session of its own keeps the terminal's signals away, since Ctrl-C is for the command.
    os.setsid()
    kernel.die_with(parent)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number, handle in enumerate((nothing, nothing, messages)):
        os.dup2(handle, number)
    kernel.close_all_but([0, 1, 2, *kept])
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir("/")
    os.environ.clear()
    os.environ.update(variables)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
