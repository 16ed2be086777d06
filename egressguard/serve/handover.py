"""Restarting in place: the process executes its own command line again, and keeps its pid and its children.

What must survive goes as JSON in a file in memory, which a variable names. An exec cannot be undone, so a
child process first tries the new code with the same settings and policy.
"""

import asyncio
import ctypes
import os
import subprocess
import sys
import tempfile
from typing import NoReturn

import msgspec

from egressguard.config.settings import StartError
from egressguard.serve.encoding import decode, encode
from egressguard.serve.messages import VERSION
from egressguard.serve.reload import PolicyText
from egressguard.serve.saved import SavedSupervisor, Trial

_VARIABLE = "_EGRESSGUARD_HANDOVER"
# A trial prints this line last. A program that merely exits with 0 has not passed.
PASSED = "egressguard can restart"
_TRIAL_SECONDS = 120
_MOST_LINES_SHOWN = 20
_MFD_CLOEXEC = 1


class _Versioned(msgspec.Struct, frozen=True):
    """The part of a handover that every release can read."""

    version: int = msgspec.field(name="v")


class _Handover(_Versioned, frozen=True):
    state: Trial | SavedSupervisor


def memory_file() -> int:
    """The descriptor of a file with no name. On Linux it needs no writable folder. Raises OSError."""
    if sys.platform == "linux":
        # A Python that was built against old headers, as conda's is, has no `os.memfd_create`.
        fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"egressguard", _MFD_CLOEXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def received() -> Trial | SavedSupervisor | None:
    """What the process before us passed on, if this is a restart or its trial. Raises StartError."""
    if not (fd := os.environ.pop(_VARIABLE, None)):
        return None
    with open(int(fd), "rb") as file:
        content = file.read()
    if decode(content, _Versioned).version != VERSION:
        raise StartError("this release cannot take over from the running one. Stop the guard, and start it.")
    state = decode(content, _Handover).state
    if isinstance(state, SavedSupervisor):
        for kept in state.descriptors():
            os.set_inheritable(kept, False)
    return state


def _prepare(state: Trial | SavedSupervisor) -> tuple[list[str], dict[str, str], int]:
    fd = memory_file()
    with open(fd, "wb", closefd=False) as file:
        file.write(encode(_Handover(VERSION, state)))
        file.seek(0)
    os.set_inheritable(fd, True)
    return [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: str(fd)}, fd


async def why_not(policy: PolicyText) -> str | None:
    """Why the installed code cannot start with this policy, or None if it can."""
    try:
        command, variables, fd = _prepare(Trial(policy))
        try:
            # What the user passed, such as the descriptor of `--log /dev/fd/3`, stays open.
            trial = await asyncio.create_subprocess_exec(
                *command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                close_fds=False,
            )
        finally:
            os.close(fd)
    except OSError as error:
        return f"{sys.executable} cannot be run: {error.strerror}"
    try:
        output, _ = await asyncio.wait_for(trial.communicate(), _TRIAL_SECONDS)
    except TimeoutError:
        return f"it had not started after {_TRIAL_SECONDS} s"
    finally:
        if trial.returncode is None:
            trial.kill()
            await trial.wait()
    lines = output.decode(errors="replace").splitlines()
    if trial.returncode == 0 and PASSED in lines:
        return None
    return "\n".join(lines[-_MOST_LINES_SHOWN:]) or f"it ended with status {trial.returncode}"


def execute(state: SavedSupervisor) -> NoReturn:
    """Raises OSError."""
    command, variables, _ = _prepare(state)
    for kept in state.descriptors():
        os.set_inheritable(kept, True)
    os.execve(command[0], command, variables)
