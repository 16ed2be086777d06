"""`egressguard.Sandbox`: a run that stays open, so that a harness can give it one command after another.

Each sandbox has a thread with an event loop, where all of its work is done. So every method exists in a form
that blocks and a form that can be awaited, and either may be called from any thread.
"""

import asyncio
import errno
import os
import pwd
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Self

from egressguard.api import scripts, shared
from egressguard.api.sandbox_process import Finished, SandboxProcess
from egressguard.api.shared import Decision, Error, PolicySource, StrPath
from egressguard.workspace.files import remove_tree

_TIMED_OUT = 124
_MOST_OUTPUT = 10 * 1024 * 1024
_LARGEST_FILE = 100 * 1024 * 1024
# A named pipe, which the sandbox could put in a file's place, would otherwise keep us waiting for ever.
_FILE_SECONDS = 120
_ROOM_FOR_ERRORS = 8192

type _Method[**P, T] = Callable[Concatenate["Sandbox", P], Coroutine[Any, Any, T]]


@dataclass(frozen=True, slots=True)
class ExecResult:
    # The command's own, or 128 plus the signal that ended it, or 124 at the timeout.
    returncode: int
    stdout: str
    stderr: str
    timed_out: bool
    # Whether the beginning of either stream was dropped, to keep to `max_output`.
    truncated: bool


def _blocking[**P, T](method: _Method[P, T]) -> Callable[Concatenate["Sandbox", P], T]:
    @wraps(method)
    def call(box: "Sandbox", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        outcome = box._submit(lambda: method(box, *arguments, **keywords))
        try:
            return outcome.result()
        finally:
            # After Ctrl-C.
            outcome.cancel()

    return call


def _awaitable[**P, T](method: _Method[P, T]) -> _Method[P, T]:
    @wraps(method)
    async def call(box: "Sandbox", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await asyncio.wrap_future(box._submit(lambda: method(box, *arguments, **keywords)))

    return call


class Sandbox:
    """`flags` are those of `egressguard run`: `mount=["/data:ro"]`, `apply=True`. Raises Error.

    It starts in an empty folder, or in a fresh workspace of the project that `cwd` names.
    """

    def __init__(
        self,
        *,
        image: str | None = None,
        policy: PolicySource | None = None,
        allow: Iterable[str] = (),
        cwd: StrPath | None = None,
        env: Mapping[str, str] | Iterable[str] = (),
        name: str | None = None,
        log: StrPath | None = None,
        **flags: object,
    ) -> None:
        if flags.get("guard"):
            raise Error("a Sandbox needs a guard of its own, for `restrict` and `decisions`. Omit `guard`.")
        if cwd is None and (flags.get("apply") or flags.get("include") or flags.get("overlay")):
            raise Error("`apply`, `include` and `overlay` need a project. Name one in `cwd`.")
        if cwd is not None and not os.path.isdir(cwd):
            raise Error(f"cwd: there is no folder at {os.fsdecode(cwd)!r}.")
        self.name = name or f"api-{os.urandom(6).hex()}"
        flags = shared.with_workspace(flags, name) if cwd is not None else flags | {"no_overlay": True}
        self._flags = flags | {"image": image, "allow": shared.texts(allow), "env": env, "name": self.name}
        self._policy, self._log, self._cwd, self._has_users = policy, log, cwd, image is not None
        self._process = SandboxProcess()
        # Held to use or change `_loop`, which is None before the start and after the end.
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started: Future[None] = Future()
        self._stopped: Future[int | None] = Future()
        self._leaving = asyncio.Event()
        self._succeeded = False

    def __enter__(self) -> Self:
        self._start()
        try:
            self._started.result()
        except BaseException:
            self._leave(False).result()
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._check_status(self._leave(kind is None).result())

    async def __aenter__(self) -> Self:
        self._start()
        try:
            await asyncio.wrap_future(self._started)
        except BaseException:
            await asyncio.wrap_future(self._leave(False))
            raise
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        self._check_status(await asyncio.wrap_future(self._leave(kind is None)))

    async def _exec(
        self,
        command: Sequence[StrPath],
        *,
        input: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | timedelta | None = None,
        user: str | None = None,
        max_output: int = _MOST_OUTPUT,
    ) -> ExecResult:
        """Returns when the command exits. At the timeout, it is killed with all that it started."""
        if isinstance(command, str | bytes) or not command:
            raise TypeError('the command must be a list of words, such as ["sh", "-c", "make test"]')
        if not isinstance(max_output, int):
            raise TypeError(f"max_output must be a number of bytes, not {max_output!r}")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        first = scripts.first_line(None if cwd is None else os.fsdecode(cwd), env or {})
        words = list(map(os.fsdecode, command))
        done = await self._execute(words, first + _as_bytes(input or b""), user, seconds, max_output)
        stdout, stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        status = _TIMED_OUT if done.status is None else done.status
        return ExecResult(status, stdout, stderr, done.status is None, done.truncated)

    async def _write(
        self, path: StrPath, content: str | bytes, *, user: str | None = None, timeout: float = _FILE_SECONDS
    ) -> None:
        """Also makes the folders above the file. Raises OSError as `open` would."""
        folder = os.path.dirname(scripts.as_argument(os.fsdecode(path)))
        await self._on_file(scripts.WRITE, path, folder, _as_bytes(content), user, timeout, 0)

    async def _read_bytes(
        self,
        path: StrPath,
        *,
        user: str | None = None,
        timeout: float = _FILE_SECONDS,
        max_size: int = _LARGEST_FILE,
    ) -> bytes:
        """Raises OSError as `open` would, or with EFBIG for a file that is larger than `max_size`."""
        content = await self._on_file(scripts.READ, path, str(max_size + 1), b"", user, timeout, max_size + 1)
        if len(content) > max_size:
            raise OSError(errno.EFBIG, f"File larger than {max_size:,} bytes", os.fsdecode(path))
        return content

    async def _read(
        self,
        path: StrPath,
        *,
        user: str | None = None,
        timeout: float = _FILE_SECONDS,
        max_size: int = _LARGEST_FILE,
    ) -> str:
        """The file as UTF-8, with its line endings as they are."""
        return (await self._read_bytes(path, user=user, timeout=timeout, max_size=max_size)).decode()

    async def _restrict(self, allow: Iterable[str]) -> None:
        """From now on, only these of its hosts can be reached. Connections to the others are closed."""
        # A cancelled caller must not leave its answer for the next one to take.
        await asyncio.shield(self._process.restrict(shared.texts(allow)))

    async def _decisions(self) -> list[Decision]:
        return self._process.decisions()

    exec, aexec = _blocking(_exec), _awaitable(_exec)
    write, awrite = _blocking(_write), _awaitable(_write)
    read, aread = _blocking(_read), _awaitable(_read)
    read_bytes, aread_bytes = _blocking(_read_bytes), _awaitable(_read_bytes)
    restrict, arestrict = _blocking(_restrict), _awaitable(_restrict)

    def decisions(self) -> list[Decision]:
        """Every decision so far, oldest first. It hardly waits, and also works after the block."""
        with suppress(Error):
            return self._submit(self._decisions).result()
        if not self._started.done():
            raise Error("the sandbox has not started. Use it in a `with` block.")
        self._stopped.result()
        return self._process.decisions()

    def refusals(self) -> list[Decision]:
        """The attempts that were refused. A connection that `restrict` closed was no attempt."""
        return [each for each in self.decisions() if each.decision == "deny" and not _was_closed(each)]

    async def _on_file(
        self,
        script: str,
        path: StrPath,
        extra: str,
        content: bytes,
        user: str | None,
        timeout: float,
        most: int,
    ) -> bytes:
        name = os.fsdecode(path)
        command = [*scripts.SHELL, script, "sh", scripts.as_argument(name), extra]
        input = scripts.first_line(None, {}) + content
        done = await self._execute(command, input, user, timeout, max(most, _ROOM_FOR_ERRORS))
        if done.status is None:
            raise TimeoutError(errno.ETIMEDOUT, f"No end after {timeout:g} s", name)
        if done.status:
            raise scripts.failure(done.stderr, name)
        return done.stdout

    async def _execute(
        self, command: list[str], input: bytes, user: str | None, timeout: float | None, most: int
    ) -> Finished:
        if any("\0" in word for word in command):
            raise ValueError("embedded null byte")
        if not self.has_user(user):
            raise Error(f"the jail has only your own user, not {user!r}. For others, name an `image`.")
        return await self._process.execute(command, input, user, timeout, most)

    def has_user(self, user: str | None) -> bool:
        """Whether a command can be tried as that user. Only an image has users other than yours."""
        if self._has_users or user in (None, str(os.getuid())):
            return True
        with suppress(KeyError):
            return user == pwd.getpwuid(os.getuid()).pw_name
        return False

    def _submit[T](self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if not self._loop:
                raise Error("the sandbox is not open. Use it in a `with` block.")
            return asyncio.run_coroutine_threadsafe(job(), self._loop)

    def _start(self) -> None:
        if self._stopped.running() or self._stopped.done():
            raise Error("a Sandbox runs only once. Make another.")
        for future in (self._started, self._stopped):
            # No waiter's cancellation can then cancel them.
            future.set_running_or_notify_cancel()
        self._loop = asyncio.SelectorEventLoop()
        threading.Thread(target=self._run_loop, args=[self._loop], name="egressguard", daemon=True).start()

    def _leave(self, succeeded: bool) -> Future[int | None]:
        self._succeeded = succeeded
        with self._lock:
            if self._loop:
                self._loop.call_soon_threadsafe(self._leaving.set)
        return self._stopped

    def _check_status(self, status: int | None) -> None:
        if status:
            raise Error(f"the sandbox ended with status {status}.\n{self._process.messages}".strip())

    def _run_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        status = None
        try:
            status = loop.run_until_complete(self._live())
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
        finally:
            with self._lock:
                self._loop = None
            loop.run_until_complete(_other_tasks())
            loop.close()
            self._stopped.set_result(status)

    async def _live(self) -> int | None:
        """The exit status, if the end of the block should check it."""
        folder = Path(tempfile.mkdtemp(prefix="egressguard-"))
        try:
            files = {"policy": shared.policy_file(self._policy, folder)}
            files["log"] = shared.log_file(self._log, folder)
            flags = list(shared.given(self._flags | files))
            await self._process.start({"flags": flags, "folder": str(folder)}, self._cwd)
            first = asyncio.create_task(self._first_command())
            await self._leaving.wait()
            # After an earlier end, each call has raised. Only a failure to apply is still news.
            counts = self._succeeded and (self._process.is_open or self._flags.get("apply"))
            self._process.end("the sandbox was closed.", succeeded=self._succeeded)
            status = await self._process.wait()
            await first
            return status if counts else None
        finally:
            # The process removes it, unless it was killed.
            with suppress(OSError):
                remove_tree(folder)

    async def _first_command(self) -> None:
        """It waits in the socket until the sandbox is built."""
        try:
            done = await self._exec([*scripts.SHELL, ":"])
        except (Error, OSError) as error:
            self._started.set_exception(Error(self._process.messages or str(error)))
            return
        if done.returncode:
            self._started.set_exception(
                Error(f"the sandbox cannot run /bin/sh: {done.stderr or done.stdout}")
            )
        else:
            self._started.set_result(None)


def _was_closed(refusal: Decision) -> bool:
    """`Gate.recheck` writes this detail. With this reason, no detail holds text of the sandbox's."""
    return refusal.reason == "host_not_allowed" and "the policy changed" in (refusal.detail or "")


async def _other_tasks() -> None:
    """Each of them now ends by itself, with an error for its caller."""
    await asyncio.sleep(0)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content
