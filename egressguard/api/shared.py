"""What the API's functions share: its error, its arguments, and reading decisions back from a log."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from egressguard.config.settings import StartError, declared
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.log.parsing import DecisionRecord, LogRecord
from egressguard.log.reader import LogError, LogReader

Decision = DecisionRecord

type StrPath = str | os.PathLike[str]
# A policy's file, or what such a file would hold.
type PolicySource = StrPath | Mapping[str, Any]


class Error(Exception):
    """A bad policy or argument, or a guard that cannot start. The message says why and what to do."""


@contextmanager
def as_error() -> Iterator[None]:
    try:
        yield
    except (BadValue, LogError, PolicyError, StartError) as error:
        raise Error(str(error)) from None


def texts(value: Any) -> list[str]:
    """A flag's values, given as one or as several."""
    if value is None:
        return []
    if isinstance(value, timedelta):
        return [f"{value.total_seconds():f}s"]
    if isinstance(value, str | int | float | os.PathLike):
        return [os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)]
    if isinstance(value, Mapping):
        return [f"{name}={text}" for name, each in value.items() for text in texts(each)]
    return [text for each in value for text in texts(each)]


def given(flags: Mapping[str, object]) -> Iterator[tuple[str, str | None]]:
    """Keyword arguments as the flags of `run`."""
    for name, value in flags.items():
        each = [None] * value if isinstance(value, bool) else texts(value)
        yield from ((name.replace("_", "-"), text) for text in each)


def with_workspace(flags: Mapping[str, object], name: str | None) -> dict[str, object]:
    """The workspace is a fresh one, unless `fresh=False`, or `overlay=True` with a `name`, continues one."""
    if flags.get("overlay") is False or flags.get("no_overlay"):
        return {**flags, "no_overlay": True}
    return {"fresh": not (name and flags.get("overlay")), **flags}


def without_settings() -> dict[str, str]:
    """Our variables for a run. Only the arguments count: EGRESSGUARD_ALLOW must not widen their list."""
    ours = {f"EGRESSGUARD_{setting.upper()}" for setting, _ in declared()}
    return {variable: value for variable, value in os.environ.items() if variable not in ours}


def policy_bytes(policy: Mapping[str, Any]) -> bytes:
    return json.dumps(dict(policy), indent=1, ensure_ascii=False, default=_as_text).encode()


def _as_text(value: date | StrPath) -> str:
    """A reader of YAML makes a date of `expires`."""
    return value.isoformat() if isinstance(value, date) else os.fspath(value)


def policy_file(policy: PolicySource | None, folder: Path) -> Path:
    """With no policy, this writes an empty one, so that the user's default cannot widen `allow`."""
    if policy is not None and not isinstance(policy, Mapping):
        return Path(policy).expanduser().absolute()
    # In a folder of its own, since a jail makes the policy's folder read-only.
    path = folder / "policy" / "policy.json"
    path.parent.mkdir()
    path.write_bytes(policy_bytes(policy or {"allow": []}))
    return path


def log_file(log: StrPath | None, folder: Path) -> Path:
    path = folder / "decisions.jsonl" if log is None else Path(log).expanduser().absolute()
    if log == "-" or (path.exists() and not path.is_file()):
        raise Error(f"decisions cannot be read back from {log}. Name a regular file as the log.")
    return path


def own_module(name: str) -> list[str]:
    """-P keeps the working directory, where an agent may write, off the search path."""
    return [sys.executable, "-P", "-m", name]


def records_of_run(log: Path, run: str, since: float) -> Iterator[LogRecord]:
    """Other guards may share the log, and an earlier run may have had the name."""
    # A record's time is cut to the millisecond, and a file's is coarser still.
    with as_error():
        for batch in LogReader(log, since - 2).read():
            yield from (each for each in batch if each.run == run and each.time.timestamp() > since - 0.001)
