"""Sizes and durations as people write them."""

import re

from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted

_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *([a-z]*)")
_BYTES = {"": 1, "b": 1}
_BYTES |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_BYTES |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def read_size(text: str) -> int:
    """Reads a size, in bytes. KB is 1000 bytes and KiB is 1024."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise BadValue(f"{quoted(text)} is not a size", "Write it like 500KB, 5MB or 64KiB")
    return round(float(match[1]) * _BYTES[match[2]])


def read_duration(text: str) -> float:
    """Reads a duration, in seconds."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _SECONDS:
        raise BadValue(f"{quoted(text)} is not a duration", "Write it like 5s, 10m, 1h or 7d")
    return float(match[1]) * _SECONDS[match[2]]
