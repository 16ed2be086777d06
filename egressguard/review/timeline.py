"""Refusals over time, by the minute while they are recent and more coarsely as they age."""

from collections import Counter
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

# The start of a time as text, the decision, the reason and the client.
type Slot = tuple[str, str, str | None, str | None]

MINUTE = len("2027-01-31T12:00")
_COARSER = (len("2027-01-31T12"), len("2027-01-31"), len("2027"), 0)
_START_OF_TIME = "1970-01-01T00:00"
_MOST_SLOTS = 40_000
_MOST_BARS = 72
_STEPS = [60 * minutes for minutes in (1, 2, 5, 10, 20, 30, 60, 120, 180, 360, 720, 1440)]
_DAY = 86400


@lru_cache(maxsize=_MOST_SLOTS)
def _seconds(start: str) -> int:
    try:
        return int(
            datetime.fromisoformat(start + _START_OF_TIME[len(start) :]).replace(tzinfo=UTC).timestamp()
        )
    except ValueError:
        return 0


class Timeline:
    def __init__(self) -> None:
        self.slots: Counter[Slot] = Counter()

    def keep_small(self) -> None:
        if len(self.slots) <= _MOST_SLOTS:
            return
        for length in _COARSER:
            ordered = sorted(self.slots.items(), key=lambda item: item[0][0])
            recent = ordered[-_MOST_SLOTS // 4 :]
            self.slots = Counter(dict(recent))
            for (start, decision, reason, client), count in ordered[: -len(recent)]:
                self.slots[
                    (start[:length], decision, reason, client) if length else ("", decision, None, None)
                ] += count
            if len(self.slots) <= _MOST_SLOTS // 2:
                return

    def chart(self, end: float, span: int | None) -> dict[str, Any]:
        """Bars up to `end`, over `span` seconds or all of the log."""
        timed = [(_seconds(slot[0]), slot[1:], count) for slot, count in self.slots.items()]
        if span is None:
            end = max([end, *(second for second, _, _ in timed)])
            span = max(1800, int(end - min((second for second, _, _ in timed), default=end)))
        step = next((step for step in _STEPS if span <= step * _MOST_BARS), None)
        step = step or -(-span // (_DAY * _MOST_BARS)) * _DAY
        start = int(end - span) // step * step
        bars = int(end - start) // step + 1
        points: Counter[tuple[Any, ...]] = Counter()
        for second, series, count in timed:
            if 0 <= (bar := (second - start) // step) < bars:
                points[bar, *series] += count
        return {
            "start": start,
            "step": step,
            "bars": bars,
            "points": [[*key, n] for key, n in points.items()],
        }
