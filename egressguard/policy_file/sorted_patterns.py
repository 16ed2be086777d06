"""Finding the patterns that lie under a wildcard or a range. `HostIndex` finds those above."""

from bisect import bisect_left
from collections.abc import Iterable

from egressguard.core.policy.patterns import Pattern, Wildcard


class SortedPatterns:
    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self._patterns = sorted(patterns, key=_widest_part_first)

    def under(self, wide: Pattern) -> list[Pattern]:
        if isinstance(wide, str) and not isinstance(wide, Wildcard):
            return []
        prefix = _widest_part_first(wide).removesuffix("*")
        # "~" sorts after every character of a name.
        start, end = (
            bisect_left(self._patterns, at, key=_widest_part_first) for at in (prefix, f"{prefix}~")
        )
        return self._patterns[start:end]


def _widest_part_first(pattern: Pattern) -> str:
    """A name backwards, or a range's prefix in bits. What lies under a pattern then starts like it."""
    if isinstance(pattern, str):
        return pattern[::-1]
    bits = f"{int(pattern.network_address):0{pattern.max_prefixlen}b}"
    return f"/{pattern.version}/{bits[: pattern.prefixlen]}"
