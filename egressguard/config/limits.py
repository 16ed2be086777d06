"""The limits that `--limit NAME=VALUE` changes."""

import resource
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from egressguard.policy.file.fields import did_you_mean
from egressguard.policy.problems import BadValue
from egressguard.policy.text import quoted
from egressguard.policy.units import read_duration, read_size

# For the log, the policy, listeners, look-ups and refusals.
_SPARE_FILES = 96


@dataclass(frozen=True, slots=True)
class Limits:
    head_size: int = 64 * 1024
    head_timeout: float = 10
    connections: int = 16_384
    client_connections: int = 12_288
    dns_timeout: float = 5
    connect_timeout: float = 10
    idle_timeout: float = 1800
    drain_timeout: float = 5


def _read_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise BadValue(f"{quoted(text)} is not a whole number", "Write it like 1000")
    return int(text)


def _read_seconds(text: str) -> float:
    return read_duration(f"{text}s" if text[-1:].isdigit() else text)


_READERS: dict[str, Callable[[str], Any]] = {
    "head_size": read_size,
    "head_timeout": _read_seconds,
    "connections": _read_count,
    "client_connections": _read_count,
    "dns_timeout": _read_seconds,
    "connect_timeout": _read_seconds,
    "idle_timeout": _read_seconds,
    "drain_timeout": _read_seconds,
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


def connections_that_fit(wanted: int) -> int:
    """Raise the file limit as far as we may. Each connection takes two descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + 1024
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, min(wanted, (soft - min(_SPARE_FILES, soft // 2)) // 2))
