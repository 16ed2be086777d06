"""The limits that `--limit NAME=VALUE` changes."""

from collections.abc import Callable, Iterable
from typing import Any

from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.core.settings import Limits
from egressguard.policy_file.fields import did_you_mean
from egressguard.policy_file.units import read_duration, read_size


def _read_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise BadValue(f"{quoted(text)} is not a whole number", "Write it like 1000")
    return int(text)


def _read_seconds(text: str) -> float:
    return read_duration(f"{text}s" if text[-1:].isdigit() else text)


_READERS: dict[str, Callable[[str], Any]] = {
    "head_size": read_size,
    "head_timeout": _read_seconds,
    "body_size": read_size,
    "work_time": _read_seconds,
    "connections": _read_count,
    "client_connections": _read_count,
    "dns_timeout": _read_seconds,
    "connect_timeout": _read_seconds,
    "idle_timeout": _read_seconds,
    "drain_timeout": _read_seconds,
    "handover_timeout": _read_seconds,
    "ask_timeout": _read_seconds,
}


def read_limits(assignments: Iterable[str]) -> Limits:
    chosen = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        name = name.strip().lower().replace("-", "_")
        if name not in _READERS:
            raise BadValue(f"there is no limit {quoted(name)}", did_you_mean(name, _READERS))
        chosen[name] = _READERS[name](text.strip())
        if chosen[name] <= 0 and name != "drain_timeout":
            raise BadValue(f"the limit {name} cannot be 0", "Give it a positive value")
    return Limits(**chosen)
