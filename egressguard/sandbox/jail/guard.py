"""The run's own guard: `egressguard serve` as a child process, on a socket that only the jail can reach."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from egressguard.policy.model import DEFAULT_CLIENT, Policy
from egressguard.policy.problems import BadValue
from egressguard.policy.text import quoted
from egressguard.sandbox.jail import JailError, kernel, own_code

_SOCKET_NAME = "proxy.sock"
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
    mend = 'Give a client `from: ["listener:NAME"]` and no token, and name it with --client'
    if fit:
        mend = f"Choose with --client: {', '.join(fit)}"
    if client is None:
        raise BadValue("the policy has `clients` and no `default`, so it would refuse everything", mend)
    raise BadValue(f"the policy has no client {quoted(client)} that a jail can be", mend)


class Guard:
    """Starts at once; `wait_until_ready` can come later. Raises JailError or OSError."""

    def __init__(self, listener: str, flags: Sequence[str], variables: Mapping[str, str]) -> None:
        self._folder = tempfile.mkdtemp(prefix="egressguard-", dir="/tmp")
        self.socket = Path(self._folder, _SOCKET_NAME)
        fixed = [f"--listen={listener}=unix:{self.socket}", "--socket-mode=600", "--always-bundle"]
        self.process = subprocess.Popen(
            [*own_code.python("egressguard"), "serve", *fixed, *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=variables,
            cwd="/",
            # Out of the terminal's reach: Ctrl-C is for the command.
            start_new_session=True,
            preexec_fn=partial(kernel.die_with, os.getpid()),
        )
        assert self.process.stderr
        self.messages = self.process.stderr

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._connects():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self._fail()
            time.sleep(0.005)

    def _connects(self) -> bool:
        self._probe = socket.socket(socket.AF_UNIX)
        if self._probe.connect_ex(str(self.socket)) == 0:
            return True
        self._probe.close()
        return False

    def wait_until_ready(self) -> None:
        """It listens before it opens its log, and closes our empty connection only once it serves."""
        with self._probe as probe:
            probe.settimeout(_START_SECONDS)
            try:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
            except OSError:
                self._fail()

    def unlink_socket(self) -> None:
        """The jail's mount keeps the socket. Without a name, no other jail can find it."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fail(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.process.kill()
        said = self.messages.read().decode(errors="replace").strip().removeprefix("egressguard: ")
        raise JailError(f"the guard did not start: {said or f'it ended with status {self.process.wait()}'}")

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
