"""The run's own guard: `egressguard serve` in a fork, on a socket that only the jail can reach."""

import os
import runpy
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from egressguard.config.settings import StartError
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.jail import kernel

_SOCKET_NAME = "proxy.sock"
_LISTENER = 3
_BACKLOG = 4096
_START_SECONDS = 120
_STOP_SECONDS = 5


def listener_for(policy: Policy, client: str | None) -> str:
    """The listener's name, which decides who the jail is, and marks its records. Raises BadValue."""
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


class Guard:
    """Starts at once; `wait_until_ready` can come later. Raises StartError or OSError."""

    def __init__(self, listener: str, flags: Sequence[str], variables: Mapping[str, str]) -> None:
        self.listener = listener
        self._folder = tempfile.mkdtemp(prefix="egressguard-", dir="/tmp")
        self.socket = Path(self._folder, _SOCKET_NAME)
        fixed = [f"--listen={listener}=fd:{_LISTENER}", "--always-bundle", "--workers=0"]
        # Made here, so that the jail can be built round it while the guard still loads.
        listening = socket.create_server(str(self.socket), family=socket.AF_UNIX, backlog=_BACKLOG)
        self.socket.chmod(0o600)
        self._probe = socket.socket(socket.AF_UNIX)
        self._probe.connect(str(self.socket))
        self._probe.shutdown(socket.SHUT_WR)
        self._probe.settimeout(_START_SECONDS)
        reader, writer = os.pipe()
        parent = os.getpid()
        # In the child, one of our handlers would go on with our clean-up.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if not (pid := os.fork()):
                _serve([*fixed, *flags], variables, writer, listening.fileno(), parent)
            self.pid = pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._process = kernel.hold_process(self.pid)
        os.close(writer)
        listening.close()
        self.messages = open(reader, "rb")  # noqa: SIM115
        self._status: int | None = None

    def wait_until_ready(self) -> None:
        """It closes our empty connection only once it serves. If it ends first, that is reset."""
        try:
            self._probe.recv(1)
        except OSError:
            self._fail()

    def unlink_socket(self) -> None:
        """The jail's mount keeps the socket. Without a name, no other jail can find it."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fail(self) -> NoReturn:
        self._end()
        said = self.messages.read().decode(errors="replace").strip().removeprefix("egressguard: ")
        raise StartError(f"the guard did not start: {said or f'it ended with status {self._status}'}")

    def stop(self) -> None:
        self._probe.close()
        if self._status is None:
            os.kill(self.pid, signal.SIGTERM)
        self._end()
        self.unlink_socket()

    def _end(self) -> None:
        if self._status is None:
            if not kernel.wait_for_end(self._process, _STOP_SECONDS):
                kernel.kill_held(self._process)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _serve(
    flags: Sequence[str], variables: Mapping[str, str], messages: int, listener: int, parent: int
) -> NoReturn:
    """`egressguard serve`, without loading again what is loaded."""
    status = 1
    try:
        # Out of the terminal's reach: Ctrl-C is for the command.
        os.setsid()
        kernel.die_with(parent)
        _leave_the_caller(variables, messages, listener)
        sys.argv[1:] = ["serve", *flags]
        runpy.run_module("egressguard", run_name="__main__")
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def _leave_the_caller(variables: Mapping[str, str], messages: int, listener: int) -> None:
    """Drop all that a new process would not have."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number, handle in enumerate((nothing, nothing, messages, listener)):
        os.dup2(handle, number)
    kernel.close_all_but([0, 1, 2, _LISTENER])
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir("/")
    os.environ.clear()
    os.environ.update(variables)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
