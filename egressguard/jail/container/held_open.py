"""A container that stays open for `egressguard.Sandbox`, and runs each of its commands with `docker exec`.

Output leaves through named pipes. Docker closes its own when a command exits, which would kill a background
process at its next line of output.
"""

import errno
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.jail import CANNOT_BUILD, INSIDE, commands, kernel
from egressguard.jail.container.backend import Container
from egressguard.jail.container.docker import bind
from egressguard.jail.options import Options
from egressguard.jail.plan import Plan
from egressguard.jail.trust import Trust

_PIPES = f"{INSIDE}/pipes"
# The pipes' name is a secret of the command's user, so it comes in a variable and not as an argument.
_REDIRECT = 'exec >"$PIPES_OF_COMMAND.1" 2>"$PIPES_OF_COMMAND.2"; unset PIPES_OF_COMMAND; exec "$@"'
# The most that a pipe can hold, so that one read empties it.
_PIECE = 1024 * 1024


class HeldOpen(Container):
    """A `Backend`. The run's own command must print a line, and then wait for its input to end."""

    def __init__(self, options: Options, plan: Plan, variables: Mapping[str, str], name: str) -> None:
        super().__init__(options, plan, variables, name)
        self._ended_by: int | None = None
        # Whom commands run as, if not the container's own user.
        self._user: str | None = None

    def build(self, guard_socket: Path, trust: Trust, cleanup: ExitStack) -> list[int]:
        terminal = super().build(guard_socket, trust, cleanup)
        self._pipes = self._folder.path / "pipes"
        self._pipes.mkdir()
        self._pipes.chmod(0o711)
        return terminal

    def _create(self, *user_flags: str) -> None:
        """The container is root's, or else a command that is run as root would get none of root's rights."""
        if not self._as_the_user:
            user_flags, self._user = ("--user=0:0",), self._image.user
        super()._create(bind(self._pipes, _PIPES), *user_flags)

    def start(self, streams: list[int]) -> int:
        # We keep the writing end of its input until we exit.
        (its_input, _), (running, its_output) = os.pipe(), os.pipe()
        ended = super().start([its_input, its_output, streams[2]])
        os.close(its_output)
        requests = socket.socket(fileno=os.dup(streams[0]))
        threading.Thread(target=self._serve, args=[running, requests], daemon=True).start()
        return ended

    def signal(self, number: int) -> None:
        """Any signal ends the sandbox, and nothing in it is asked."""
        assert self._client
        self._ended_by = self._ended_by or number
        self._client.kill()

    def wait(self) -> int:
        status = super().wait()
        return commands.status_at(self._ended_by) if self._ended_by else status or CANNOT_BUILD

    def _serve(self, running: int, requests: socket.socket) -> None:
        if os.read(running, 1):
            while request := commands.receive(requests):
                threading.Thread(target=self._execute, args=[request], daemon=True).start()
            self.signal(signal.SIGTERM)

    def _execute(self, request: commands.Request) -> None:
        # For each named pipe, the harness's pipe that gets its bytes.
        outputs: dict[int, int] = {}
        with suppress(BrokenPipeError), ExitStack() as cleanup:
            cleanup.callback(request.close_streams)
            status = CANNOT_BUILD
            try:
                status = self._run(request, outputs, cleanup)
            except OSError as error:
                os.write(request.streams[2], f"egressguard: cannot run it: {error.strerror}.\n".encode())
            finally:
                request.answer(status)
            # What background processes write.
            while outputs:
                _copy(outputs)

    def _run(self, request: commands.Request, outputs: dict[int, int], cleanup: ExitStack) -> int:
        """Fills `outputs`, and returns the exit status once all that the command wrote has been copied."""
        name = os.urandom(16).hex()
        with ExitStack() as during_command:
            for number in (1, 2):
                os.mkfifo(path := self._pipes / f"{name}.{number}")
                during_command.callback(path.unlink, missing_ok=True)
                path.chmod(0o622)
                cleanup.callback(os.close, reader := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                # Without a writer, the pipe would seem to have ended before the command opens it.
                during_command.callback(os.close, os.open(path, os.O_WRONLY))
                outputs[reader] = request.streams[number]
            client = self._start_client(request, name)
            during_command.callback(os.close, ended := kernel.hold_process(client.pid))
            while ended not in _copy(outputs, ended):
                pass
            _copy(outputs, ended)
            return client.wait()

    def _start_client(self, request: commands.Request, name: str) -> "subprocess.Popen[bytes]":
        flags = ["--interactive", f"--env=PIPES_OF_COMMAND={_PIPES}/{name}"]
        if request.user and self._as_the_user:
            raise OSError(errno.EPERM, "with a real folder or a lasting home, every command runs as you")
        flags += [f"--user={user}"] if (user := request.user or self._user) else []
        command = [self._folder.command, "/bin/sh", "-c", _REDIRECT, "sh", *map(os.fsdecode, request.command)]
        stdin, _, stderr = request.streams
        # All that the client prints is an error of its own.
        return subprocess.Popen(
            [self._docker.program, "exec", *flags, *command],
            stdin=stdin,
            stdout=stderr,
            stderr=stderr,
            cwd="/",
        )


def _copy(outputs: dict[int, int], *others: int) -> list[int]:
    """Waits for any of the descriptors, and returns those that were ready. An output that ends is removed."""
    poll = select.poll()
    for handle in (*outputs, *others):
        poll.register(handle, select.POLLIN)
    ready = [handle for handle, _ in poll.poll()]
    for reader in outputs.keys() & ready:
        with suppress(BlockingIOError):
            if not (rest := os.read(reader, _PIECE)):
                del outputs[reader]
            while rest:
                rest = rest[os.write(outputs[reader], rest) :]
    return ready
