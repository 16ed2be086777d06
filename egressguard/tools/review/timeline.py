"""Refusals over time, in steps of ten seconds while they are recent and more coarsely as they age."""

from collections import Counter, defaultdict
from datetime import MAXYEAR, datetime, timedelta
from typing import Any

# The start of a step, the decision, the reason, the client, the run and the sandbox.
type Slot = tuple[float, str, str | None, str | None, str | None, str | None]

FINEST = 10
_DAY = 86400
_COARSER = (60, 3600, _DAY, 365 * _DAY)
_STEPS = [FINEST, 30, *(60 * minutes for minutes in (1, 2, 5, 10, 20, 30, 60, 120, 180, 360, 720, 1440))]
_MOST_SLOTS = 20_000
_MOST_BARS = 72
_SHORTEST_SPAN = 300


def step_around(time: datetime) -> tuple[float, datetime, datetime]:
    """The start of the finest step in seconds, and a stretch of time that lies inside that step."""
    second = time.timestamp()
    start = second // FINEST * FINEST
    return start, time, time + timedelta(seconds=start + FINEST - second) if time.year < MAXYEAR else time


class Timeline:
    def __init__(self) -> None:
        self.slots: defaultdict[Slot, int] = defaultdict(int)

    def keep_small(self) -> None:
        if len(self.slots) <= _MOST_SLOTS:
            return
        ordered = sorted(self.slots.items(), key=lambda item: item[0][0])
        older, recent = ordered[: -_MOST_SLOTS // 4], ordered[-_MOST_SLOTS // 4 :]
        for step in _COARSER:
            self.slots = defaultdict(int, recent)
            for (start, decision, reason, client, _, _), count in older:
                self.slots[start // step * step, decision, reason, client, None, None] += count
            if len(self.slots) <= _MOST_SLOTS // 2:
                return
        # Only a log that no guard wrote has this many reasons or clients.
        self.slots = defaultdict(int, recent)

    def chart(self, end: float, span: int | None) -> dict[str, Any]:
        """Bars up to `end`, over `span` seconds or all of the log."""
        if span is None:
            times = [end, *(slot[0] for slot in self.slots)]
            end = max(times)
            span = max(_SHORTEST_SPAN, int(end - min(times)) + 1)
        step = next((step for step in _STEPS if span <= step * _MOST_BARS), None)
        step = step or -(-span // (_DAY * _MOST_BARS)) * _DAY
        start = int(end - span + 1) // step * step
        bars = int(end - start) // step + 1
        points: Counter[tuple[Any, ...]] = Counter()
        for (second, *series), count in self.slots.items():
            if 0 <= (bar := int(second - start) // step) < bars:
                points[bar, *series] += count
        return {
            "start": start,
            "step": step,
            "bars": bars,
            "points": [[*key, n] for key, n in points.items()],
        }
