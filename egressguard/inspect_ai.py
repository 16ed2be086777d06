"""`Sandbox` as a provider for Inspect AI, which loads this module through an entry point.

docs/evaluations.md describes it.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from egressguard.api.sandbox import Sandbox
from egressguard.api.shared import Error

_CANNOT_RUN = 126
# Each sandbox has a guard of its own. Inspect's --max-sandboxes changes this number.
_AT_ONCE = 16


class Config(BaseModel):
    """The keyword arguments of `Sandbox`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and ours hold lists."""
        return hash(tuple(sorted(self.model_extra or ())))


@sandboxenv(name="egressguard")
class Environment(SandboxEnvironment):
    def __init__(self, box: Sandbox) -> None:
        super().__init__()
        self.box = box

    @classmethod
    def default_concurrency(cls) -> int:
        return _AT_ONCE

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """A `config` that is text names a policy file."""
        if isinstance(config, Config):
            box = Sandbox(**config.model_dump())
        elif isinstance(config, BaseModel):
            raise Error("give this sandbox a policy file, or an `egressguard.inspect_ai.Config`.")
        else:
            box = Sandbox(policy=config)
        return {"default": cls(await box.__aenter__())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            with anyio.CancelScope(shield=True):
                await environment.as_type(cls).box.__aexit__(Error if interrupted else None)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with self._as(user):
            done = await self.box.aexec(
                cmd, input=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output=most
            )
        if done.timed_out:
            message = f"the command was ended after {timeout} s"
            raise SandboxTimeoutError(message, done.stdout + done.stderr, reason="command")
        if done.returncode == _CANNOT_RUN and done.stderr.endswith(f" {cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(done.returncode == 0, done.returncode, done.stdout, done.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with self._as(user):
            await self.box.awrite(file, contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with self._as(user):
                content = await self.box.aread_bytes(file, user=user, max_size=most)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from None
            raise
        return content.decode() if text else content

    @contextmanager
    def _as(self, user: str | None) -> Iterator[None]:
        """Checks the user, and turns our error into the one that Inspect shows to the model."""
        if not self.box.has_user(user):
            raise SandboxUserUnsupportedError(f"the jail has no user {user!r}. For others, name an `image`.")
        try:
            yield
        except Error as error:
            raise SandboxUnavailableError(str(error)) from None


def current(name: str | None = None) -> Sandbox:
    """The running sample's sandbox, for its `arestrict` and `refusals`."""
    return sandbox(name).as_type(Environment).box
