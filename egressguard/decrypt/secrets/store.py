"""A serving guard's secrets. This is the only code that runs a `from_command`."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import cast

from egressguard.core.policy.secrets import Source
from egressguard.decrypt.secrets.reading import (
    LONGEST,
    MissingSecret,
    checked_for_header,
    read_secret,
    secret_file,
)

_COMMAND_SECONDS = 30
# Without a pause after a failure, a sandbox could start the command as fast as it can send requests.
_RETRY_SECONDS = 1


@dataclass(slots=True)
class _State:
    # The latest value, then the one before it, which may still be valid and must not leak either.
    values: tuple[bytes, ...] = ()
    # Kept, since every file is looked at for each request.
    path: str = ""
    # What `stat` said of the file when it was read.
    version: object = None
    run: asyncio.Task[bytes] | None = None
    run_again_at: float = 0

    def remember(self, value: bytes) -> bytes:
        if self.values[:1] != (value,):
            self.values = (value, *self.values[:1])
        return value


async def _aws_keys() -> bytes:
    from egressguard.decrypt.secrets.aws import KEYS

    try:
        return await asyncio.wait_for(asyncio.to_thread(KEYS.read), _COMMAND_SECONDS)
    except TimeoutError:
        raise MissingSecret(f"botocore did not find the AWS keys in {_COMMAND_SECONDS} s") from None


class SecretStore:
    def __init__(self, policy_folder: Path) -> None:
        self._folder = policy_folder
        self._states: dict[Source, _State] = {}

    async def current(self, source: Source) -> bytes:
        """A credential's secret. A file is read each time, so it can be rotated. Raises MissingSecret."""
        state = self._states.setdefault(source, _State())
        if not source.is_slow:
            return state.remember(read_secret(source, self._folder))
        if state.run is None or (state.run.done() and time.monotonic() >= state.run_again_at):
            state.run = asyncio.create_task(self._refresh(source, state))
            # Whoever waited for it may have left by the time that it fails.
            state.run.add_done_callback(lambda run: run.cancelled() or run.exception())
        # Requests share one run, so none of them may cancel it.
        return await asyncio.shield(state.run)

    async def run_once(self, source: Source) -> None:
        """Wait for a command's first output, unless it has had its chance."""
        state = self._states.get(source)
        if not (state and state.run_again_at):
            with suppress(MissingSecret):
                await self.current(source)

    def known(self, source: Source, *, for_header: bool = True) -> tuple[bytes, ...]:
        """The values to watch for and to mask. No command is run, and a file that has gone still counts."""
        state = self._states.get(source) or self._states.setdefault(source, _State())
        if source.from_aws:
            # The first line is the key's ID, which is no secret.
            return tuple(line for keys in state.values for line in keys.split(b"\n")[1:] if line)
        if source.from_command or (source.from_env and state.values):
            return state.values
        with suppress(OSError, MissingSecret):
            version = None
            if source.from_file:
                state.path = state.path or str(secret_file(source, self._folder))
                status = os.stat(state.path)
                version = (status.st_ino, status.st_size, status.st_ctime_ns)
            if version != state.version or not state.values:
                state.remember(read_secret(source, self._folder, for_header=for_header))
                state.version = version
        return state.values

    async def _refresh(self, source: Source, state: _State) -> bytes:
        kept_for: float = _RETRY_SECONDS
        try:
            if source.from_aws:
                secret = await _aws_keys()
            else:
                output = await self._run(source)
                secret = checked_for_header(output.strip(), len(output), f"the output of {source}")
            kept_for = source.ttl
            return state.remember(secret)
        finally:
            state.run_again_at = time.monotonic() + kept_for

    async def _run(self, source: Source) -> bytes:
        """Its standard error is dropped, since that may hold the secret too."""
        program, *arguments = source.from_command or ()
        # A relative entry would mean the policy's folder.
        folders = os.pathsep.join(filter(os.path.isabs, os.get_exec_path())) or os.defpath
        try:
            process = await asyncio.create_subprocess_exec(
                os.path.expanduser(program),
                *arguments,
                cwd=self._folder,
                env={**os.environ, "PATH": folders},
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise MissingSecret(f"{source} cannot be started ({error.strerror})") from None
        output = cast(asyncio.StreamReader, process.stdout)
        try:
            async with asyncio.timeout(_COMMAND_SECONDS):
                try:
                    return await output.readexactly(LONGEST)
                except asyncio.IncompleteReadError as ended:
                    if status := await process.wait():
                        raise MissingSecret(f"{source} exited with {status}") from None
                    return ended.partial
        except TimeoutError:
            raise MissingSecret(f"{source} did not finish in {_COMMAND_SECONDS} s") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            # The pipe is closed only once it has been read to its end.
            with suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), _RETRY_SECONDS)
