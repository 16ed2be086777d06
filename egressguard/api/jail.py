"""`egressguard.run`: a command in the jail. A child process does the work: see cli/api_run.py."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from egressguard.api import shared
from egressguard.api.shared import Decision, Error, PolicySource, StrPath

_NEVER_BEGAN = "the run's process ended before it read its request. The cause is on standard error."


@dataclass(frozen=True, slots=True)
class RunResult:
    # The command's own, or 124 at the timeout, or 125 if the jail could not be built.
    returncode: int
    # None without `capture_output`.
    stdout: str | None
    stderr: str | None
    name: str
    decisions: list[Decision]

    @property
    def refusals(self) -> list[Decision]:
        return [each for each in self.decisions if each.decision == "deny"]


def run(
    command: Sequence[StrPath],
    *,
    policy: PolicySource | None = None,
    allow: Iterable[str] = (),
    cwd: StrPath | None = None,
    env: Mapping[str, str] | Iterable[str] = (),
    input: str | None = None,
    capture_output: bool = False,
    timeout: float | timedelta | None = None,
    name: str | None = None,
    log: StrPath | None = None,
    **flags: object,
) -> RunResult:
    """`flags` are those of `egressguard run`: `apply=True`, `mount=["/data:ro"]`. Raises Error.

    The command gets a fresh workspace, unless `fresh=False`, or `overlay=True` with a `name`, continues one.
    """
    if isinstance(command, str | bytes) or not command:
        raise TypeError('the command must be a list of words, such as ["sh", "-c", "make test"]')
    flags = shared.with_workspace(flags, name)
    name, began = name or f"api-{os.urandom(6).hex()}", time.time()
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)

    with tempfile.TemporaryDirectory(prefix="egressguard-") as folder, tempfile.TemporaryFile("w+") as file:
        log = shared.log_file(log, Path(folder))
        flags |= {"policy": shared.policy_file(policy, Path(folder)), "allow": allow, "env": env}
        flags |= {"timeout": timeout, "name": name, "log": log}
        # Not as arguments, which every user of the machine can read.
        json.dump({"command": list(map(os.fsdecode, command)), "flags": list(shared.given(flags))}, file)
        file.seek(0)
        done = subprocess.run(
            [*shared.own_module("egressguard.cli.api_run"), str(file.fileno())],
            pass_fds=[file.fileno()],
            cwd=cwd,
            env=shared.without_settings(),
            input=input,
            capture_output=capture_output,
            errors="replace",
            check=False,
        )
        file.seek(0)
        if said := file.read():
            raise Error(
                answer if isinstance(answer := json.loads(said), str) else done.stderr or _NEVER_BEGAN
            )
        records = list(shared.records_of_run(log, name, began)) if log.exists() else []
    decisions = [each for each in records if isinstance(each, Decision)]
    return RunResult(done.returncode, done.stdout, done.stderr, name, decisions)
