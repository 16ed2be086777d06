"""`egressguard.run`: a command in the jail. The command line's `run` does the work, in a child process."""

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
from egressguard.config.settings import declared

_BAD_INPUT = 2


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
    """`flags` are those of `egressguard run`: `overlay=True`, `mount=["/data:ro"]`. Raises Error."""
    if isinstance(command, str | bytes) or not command:
        raise TypeError('the command must be a list of words, such as ["sh", "-c", "make test"]')
    name, began = name or f"api-{os.urandom(6).hex()}", time.time()
    # As with Guard, only the arguments count: EGRESSGUARD_ALLOW must not widen the caller's list.
    ours = {f"EGRESSGUARD_{setting.upper()}" for setting, _ in declared()}
    variables = {variable: value for variable, value in os.environ.items() if variable not in ours}
    if parent := flags.pop("upstream_proxy", None):
        # Its password must not show in `ps`.
        variables["EGRESSGUARD_UPSTREAM_PROXY"] = str(parent)
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)

    with tempfile.TemporaryDirectory(prefix="egressguard-") as folder:
        log = shared.log_file(log, Path(folder))
        flags |= {"policy": shared.policy_file(policy, Path(folder)), "allow": allow, "env": env}
        flags |= {"timeout": timeout, "name": name, "log": log}
        done = subprocess.run(
            [*shared.own_module("egressguard"), "run", *_spelled(flags), "--", *command],
            cwd=cwd,
            env=variables,
            input=input,
            capture_output=capture_output,
            errors="replace",
            check=False,
        )
        records = list(shared.records_of_run(log, name, began)) if log.exists() else []
    # A guard records its policy before any command runs, so this status is not the command's.
    if done.returncode == _BAD_INPUT and not records:
        raise Error((done.stderr or "a bad policy or flag: the cause is on standard error.").strip())
    decisions = [each for each in records if isinstance(each, Decision)]
    return RunResult(done.returncode, done.stdout, done.stderr, name, decisions)


def _spelled(flags: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        words += (
            [flag] * value if isinstance(value, bool) else [f"{flag}={each}" for each in shared.texts(value)]
        )
    return words
