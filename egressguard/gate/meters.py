"""Upload budgets over a sliding window. They outlive connections and reloads."""

import time
from collections import deque

from egressguard.policy.rules import DenyRule, Rule, UploadLimit

_SLICES = 60


class Meter:
    __slots__ = ("_slices", "_used", "limit")

    def __init__(self, limit: UploadLimit) -> None:
        self.limit = limit
        # When each began, when it was last added to, and its bytes. It leaves the window only as a whole.
        self._slices: deque[tuple[float, float, int]] = deque()
        self._used = 0

    def left(self) -> int:
        horizon = time.monotonic() - self.limit.seconds
        while self._slices and self._slices[0][1] <= horizon:
            self._used -= self._slices.popleft()[2]
        return max(0, self.limit.size - self._used)

    def take(self, wanted: int) -> int:
        """Spend up to `wanted` bytes. Returns how many may be sent."""
        granted = min(wanted, self.left())
        if granted:
            now = time.monotonic()
            began, earlier = now, 0
            if self._slices and now - self._slices[-1][0] < self.limit.seconds / _SLICES:
                began, _, earlier = self._slices.pop()
            self._slices.append((began, now, earlier + granted))
            self._used += granted
        return granted


class Meters:
    def __init__(self) -> None:
        self._meters: dict[tuple[str, str, bool], Meter] = {}

    def of(self, client: str, rule: Rule | DenyRule | None) -> Meter | None:
        """One for each client and host pattern, whatever else about the entry is edited.

        Pass the verdict's entry: in report mode none allows an unlisted port, but the host's limit holds.
        """
        if not isinstance(rule, Rule) or rule.upload_limit is None:
            return None
        key = (client, rule.label, rule.override)
        meter = self._meters.get(key) or self._meters.setdefault(key, Meter(rule.upload_limit))
        meter.limit = rule.upload_limit
        return meter
