"""Counting bytes or requests over a sliding window."""

import asyncio
import time
from collections import deque

from egressguard.core.policy.rules import Limit

_SLICES = 60


class Meter:
    """What this guard has spent of one limit. `LeasedMeter` is for a limit that guards share."""

    __slots__ = ("__weakref__", "_slices", "_used", "key", "limit")

    def __init__(self, key: str, limit: Limit) -> None:
        self.key = key
        self.limit = limit
        # Each slice has its start, its last use and its amount. A slice leaves the window only as a whole.
        self._slices: deque[tuple[float, float, int]] = deque()
        self._used = 0

    def change(self, limit: Limit) -> None:
        self.limit = limit

    @property
    def used(self) -> int:
        horizon = time.monotonic() - self.limit.seconds
        while self._slices and self._slices[0][1] <= horizon:
            self._used -= self._slices.popleft()[2]
        return self._used

    def left(self) -> int:
        return max(0, self.limit.size - self.used)

    def renewal(self, least: int, most: int) -> asyncio.Future[None] | None:
        """What to wait for before `left` can tell whether `least` may be spent. Ask again afterwards."""
        return None

    def spend(self, amount: int) -> None:
        """`amount` must be no more than `left` has just returned."""
        now = time.monotonic()
        began, earlier = now, 0
        if self._slices and now - self._slices[-1][0] < self.limit.seconds / _SLICES:
            began, _, earlier = self._slices.pop()
        self._slices.append((began, now, earlier + amount))
        self._used += amount

    def seconds_until_more(self) -> float:
        oldest = self._slices[0][1] if self._slices else time.monotonic()
        return oldest + self.limit.seconds - time.monotonic()
