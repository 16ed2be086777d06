"""The process that holds a `Sandbox` open (cli/api_sandbox.py), and the two sockets to it.

One socket carries commands to jail/commands.py. The other leads to the guard: see serve/harness.py.
All of this runs in the sandbox's own event loop.
"""

import asyncio
import itertools
import json
import logging
import marshal
import os
import signal
import socket
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from egressguard.api import scripts, shared
from egressguard.api.pipes import Input, Output
from egressguard.api.shared import Decision, Error, StrPath
from egressguard.log.parsing import Parser

logger = logging.getLogger("egressguard")

# About 100 MB of them. A sandbox that causes more is ended, since none may be dropped.
MOST_DECISIONS = 200_000
_SECONDS_TO_KILL = 30
_MOST_LINES_SHOWN = 100
_LONGEST_MESSAGE = 16 * 1024 * 1024
_ENDED = "the sandbox has ended."
# Far above the limit that any program sets for itself.
_FIRST_MARK = 1_000_000_000


class Finished(NamedTuple):
    # None at the timeout.
    status: int | None
    stdout: bytes
    stderr: bytes
    truncated: bool


class SandboxProcess:
    def __init__(self) -> None:
        self._decisions: list[Decision] = []
        self._unfinished = b""
        # The guard's answers to restrictions, and None once the sandbox has gone.
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        self._restricting = asyncio.Lock()
        self._marks = itertools.count(_FIRST_MARK)
        self._outputs: set[Output] = set()
        self._messages: deque[str] = deque(maxlen=_MOST_LINES_SHOWN)
        # Why it no longer takes commands.
        self._end: str | None = None
        self._running = False

    async def start(self, request: Mapping[str, object], cwd: StrPath | None) -> None:
        """The process ends if the calling thread does."""
        with ExitStack() as ours, ExitStack() as theirs:
            self._commands, commands = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._guard, guard = socket.socketpair()
            for our_end, their_end in ((self._commands, commands), (self._guard, guard)):
                ours.enter_context(our_end)
                theirs.enter_context(their_end)
            # Not as arguments, which every user of the machine can read.
            file = theirs.enter_context(tempfile.TemporaryFile("w+"))
            json.dump({**request, "guard": guard.fileno(), "parent": os.getpid(), "empty": cwd is None}, file)
            file.seek(0)
            self._process = await asyncio.create_subprocess_exec(
                *shared.own_module("egressguard.cli.api_sandbox"),
                str(file.fileno()),
                stdin=commands.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[file.fileno(), guard.fileno()],
                limit=_LONGEST_MESSAGE,
                cwd=cwd,
                env=shared.without_settings(),
                # Ctrl-C is for the user's program.
                start_new_session=True,
            )
            self._guard.setblocking(False)
            asyncio.get_running_loop().add_reader(self._guard, self._hear_guard)
            self._following = asyncio.create_task(self._follow())
            self._running = True
            ours.pop_all()

    async def _follow(self) -> int:
        assert self._process.stderr
        try:
            async for line in self._process.stderr:
                self._messages.append(line.decode(errors="replace").rstrip().removeprefix("egressguard: "))
                logger.warning("%s", self._messages[-1])
            return await self._process.wait()
        finally:
            self._end = self._end or _ENDED
            self.decisions()
            self._running = False
            self._answers.put_nowait(None)
            asyncio.get_running_loop().remove_reader(self._guard)
            self._guard.close()
            self._commands.close()
            for output in list(self._outputs):
                output.close()

    async def wait(self) -> int:
        """The process's exit status, once all of the sandbox has gone."""
        return await asyncio.shield(self._following)

    def end(self, reason: str, *, succeeded: bool = False) -> None:
        """Only a sandbox that has `succeeded` may have its work applied."""
        if not self._end:
            self._end = reason
            with suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGUSR1 if succeeded else signal.SIGTERM)

    @property
    def is_open(self) -> bool:
        return not self._end

    @property
    def messages(self) -> str:
        """The last that the process said."""
        return "\n".join(self._messages)

    async def _ended(self) -> Error:
        self.end(_ENDED)
        await self.wait()
        return Error(f"{self._end}\n{self.messages}".strip())

    def _hear_guard(self) -> bool:
        """Whether there was anything to read."""
        try:
            piece = self._guard.recv(256 * 1024)
        except BlockingIOError:
            return False
        except ConnectionError:
            piece = b""
        if not piece:
            asyncio.get_running_loop().remove_reader(self._guard)
            # Attempts that no guard sees would be missing from the decisions. A signal would not do here,
            # since it could come before the process has said why the guard did not start.
            self._end = self._end or _ENDED
            self._commands.shutdown(socket.SHUT_RDWR)
        *lines, self._unfinished = (self._unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"{"):
                self._decisions += (each for each in Parser().parse(line) if isinstance(each, Decision))
            else:
                self._answers.put_nowait(json.loads(line))
        if len(self._decisions) > MOST_DECISIONS:
            self.end(f"the sandbox was ended, because it caused more than {MOST_DECISIONS:,} decisions.")
        return bool(piece)

    def decisions(self) -> list[Decision]:
        while self._running and self._hear_guard():
            pass
        return list(self._decisions)

    async def restrict(self, hosts: list[str]) -> None:
        async with self._restricting:
            if self._end:
                raise await self._ended()
            with suppress(ConnectionError):
                line = json.dumps(hosts).encode() + b"\n"
                await asyncio.get_running_loop().sock_sendall(self._guard, line)
            answer = await self._answers.get()
            if answer is None:
                raise await self._ended()
        if answer:
            raise Error(answer)

    async def execute(
        self, command: Sequence[str], input: bytes, user: str | None, timeout: float | None, most: int
    ) -> Finished:
        """`input` begins with `scripts.first_line`. At a timeout or a cancellation, the command is ended."""
        mark = next(self._marks)
        stdin, stdout, stderr, status = await self._start(scripts.start(mark, command), user, input, most)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(status.heard.wait(), timeout)
        finally:
            if overdue := not status.heard.is_set():
                # A cancellation that comes after the timeout must not spare the command.
                await asyncio.shield(self._kill(mark, user, status))
            stdin.close()
            out, errors, code = stdout.take(), stderr.take(), status.take()
        if not code or self._end:
            raise await self._ended()
        return Finished(None if overdue else code[0], out, errors, stdout.truncated or stderr.truncated)

    async def _kill(self, mark: int, user: str | None, status: Output) -> None:
        """If the command cannot be ended, the whole sandbox is."""
        try:
            async with asyncio.timeout(_SECONDS_TO_KILL):
                # A command that is still starting has no mark yet, and a command may kill the script.
                while not (await self._kill_marked(mark, user) and status.heard.is_set()):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(status.heard.wait(), 1)
        except OSError:
            # That is the timeout, or a lack of descriptors for the script's pipes.
            self.end("the sandbox was ended, because a command in it could not be.")
        except Error:
            # The sandbox has ended meanwhile, and the command with it.
            pass

    async def _kill_marked(self, mark: int, user: str | None) -> bool:
        stdin, _, _, status = await self._start([*scripts.SHELL, scripts.END, "sh", str(mark)], user, b"", 0)
        await status.heard.wait()
        stdin.close()
        return status.take() == b"\0"

    async def _start(
        self, command: Sequence[str], user: str | None, input: bytes, most: int
    ) -> tuple[Input, Output, Output, Output]:
        """The command's three streams, and a pipe that gives its exit status as one byte."""
        if self._end:
            raise await self._ended()
        with ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            marshal.dump((list(map(os.fsencode, command)), user), file)
            file.seek(0)

            def lent[T: (Input, Output)](pipe: T) -> T:
                """Its end is closed even if the next pipe cannot be made. Ours then closes by itself."""
                cleanup.callback(os.close, pipe.theirs)
                return pipe

            stdout, stderr = lent(Output(most, self._outputs)), lent(Output(most, self._outputs))
            pipes = lent(Input(input)), stdout, stderr, lent(Output(1, self._outputs))
            # If this fails, the status pipe is left with no writer, which tells that the sandbox has ended.
            with suppress(ConnectionError):
                socket.send_fds(self._commands, [b"r"], [file.fileno(), *(pipe.theirs for pipe in pipes)])
        return pipes
