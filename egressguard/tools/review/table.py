"""Counts by host in bounded memory, however many names an agent makes up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from operator import attrgetter
from typing import Any

from egressguard.log.parsing import DecisionRecord
from egressguard.log.record import MANY_HOSTS

# The host and the port, and then fields of which a client can cause only a few values.
type Key = tuple[Any, ...]
# The run and the sandbox that a record names. Either may be missing.
type Sender = tuple[str | None, str | None]

# This many rows under one domain, or for one address, are a flood.
_FLOOD_ROWS = 100
MOST_SENDERS = 100


class Row:
    __slots__ = ("bytes_down", "bytes_up", "count", "first", "folded", "key", "last", "record", "senders")

    def __init__(self, key: Key, record: DecisionRecord, folded: bool = False) -> None:
        self.key = key
        # The latest record that was counted in this row.
        self.record = record
        self.first: datetime = record.time
        self.last: datetime = self.first
        self.count = self.bytes_up = self.bytes_down = 0
        # How much of the count is from each of the latest runs and sandboxes.
        self.senders: dict[Sender, int] = {}
        # Whether the row merges many hosts or ports, because there was no room for a row each.
        self.folded = folded

    @property
    def host(self) -> str | None:
        host: str | None = self.key[0]
        return host

    @property
    def port(self) -> int | None:
        port: int | None = self.key[1]
        return port

    def count_sender(self, sender: Sender, count: int) -> None:
        self.senders[sender] = self.senders.pop(sender, 0) + count
        if len(self.senders) > MOST_SENDERS:
            del self.senders[next(iter(self.senders))]

    def absorb(self, others: "list[Row]") -> None:
        self.count += sum([row.count for row in others])
        self.bytes_up += sum([row.bytes_up for row in others])
        self.bytes_down += sum([row.bytes_down for row in others])
        self.first = min(self.first, *[row.first for row in others])
        latest = max(self, *others, key=attrgetter("last"))
        self.last, self.record = latest.last, latest.record
        for row in others:
            for sender, count in row.senders.items():
                self.count_sender(sender, count)


def sandboxes_of(rows: Iterable[Row]) -> list[str]:
    """The sandboxes that the rows count, the most frequent first."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update({sandbox: count for (_, sandbox), count in row.senders.items() if sandbox})
    return sorted(counts, key=lambda sandbox: (-counts[sandbox], sandbox))


def wildcard_of(host: str | None) -> str | None:
    """`*.example.org` for a name below example.org. Anything else stands for itself."""
    if not host or host[-1].isdigit():
        return host
    labels = host.rsplit(".", 2)
    return f"*.{labels[1]}.{labels[2]}" if len(labels) == 3 else host


class Table:
    """A bounded number of rows.

    Totals stay exact, but once the table has `overflowed`, a row's own count may be too low.
    """

    def __init__(self, size: int, weight: Callable[[Row], int] = attrgetter("count")) -> None:
        self.overflowed = False
        self._size = size
        self._weight = weight
        self._rows: dict[Key, Row] = {}
        self._folded: dict[Key, Row] = {}
        self._floods: set[str | None] = set()

    def __iter__(self) -> Iterator[Row]:
        yield from self._rows.values()
        yield from self._folded.values()

    def by_count(self) -> list[Row]:
        return sorted(self, key=lambda row: -row.count)

    def add(self, key: Key, record: DecisionRecord) -> Row:
        row = self._rows.get(key) or self._new_row(key, record)
        row.count += record.count
        if record.run or record.sandbox:
            row.count_sender((record.run, record.sandbox), record.count)
        time = record.time
        if time >= row.last:
            row.last, row.record = time, record
        if (first := record.first_time or time) < row.first:
            row.first = first
        return row

    def _new_row(self, key: Key, record: DecisionRecord) -> Row:
        if key[0] == MANY_HOSTS:
            self.overflowed = True
            return self._fold(MANY_HOSTS, key, record)
        if self._floods and (name := wildcard_of(key[0])) in self._floods and name != key[0]:
            return self._fold(name, key, record)
        if len(self._rows) >= self._size:
            self._make_room()
        row = self._rows[key] = Row(key, record)
        return row

    def _fold(self, name: str | None, key: Key, record: DecisionRecord) -> Row:
        folded_key = (name, None, *key[2:])
        if row := self._folded.get(folded_key):
            return row
        if len(self._folded) >= self._size // 10:
            if name != MANY_HOSTS:
                return self._fold(MANY_HOSTS, key, record)
            if len(self._folded) >= self._size:
                # Only a log that no guard wrote has this many reasons or clients.
                return next(reversed(self._folded.values()))
        row = self._folded[folded_key] = Row(folded_key, record, folded=True)
        return row

    def _make_room(self) -> None:
        """Merges rows to make room.

        The rows of a flood are merged first, so that they cannot push out a host that was refused only once.
        """
        self.overflowed = True
        rows = sorted(self._rows.values(), key=self._weight, reverse=True)
        wildcards = [wildcard_of(row.key[0]) for row in rows]
        floods = {name for name, size in Counter(wildcards).items() if size >= _FLOOD_ROWS}
        if len(self._floods) < self._size // 10:
            self._floods |= floods
        kept: list[Row] = []
        leaving: defaultdict[Key, list[Row]] = defaultdict(list)
        room = self._size // 3
        for row, name in zip(rows, wildcards, strict=True):
            if len(kept) < room and (name not in floods or len(kept) < _FLOOD_ROWS // 10):
                kept.append(row)
            else:
                leaving[name if name in floods else MANY_HOSTS, row.key[2:]].append(row)
        for (name, _), alike in leaving.items():
            self._fold(name, alike[0].key, alike[0].record).absorb(alike)
        self._rows = {row.key: row for row in kept}

    def top_rows(self, limit: int) -> list[Row]:
        """The heaviest rows and the latest ones. No one domain takes more than a tenth of the places."""
        rows = list(self)
        if len(rows) <= limit:
            return rows
        chosen: dict[Row, None] = {}
        taken: Counter[str | None] = Counter()
        for order, places in ((self._weight, limit * 3 // 4), (attrgetter("last"), limit)):
            for row in sorted(rows, key=order, reverse=True):
                if len(chosen) >= places:
                    break
                if row not in chosen and taken[name := wildcard_of(row.host)] < limit // 10:
                    taken[name] += 1
                    chosen[row] = None
        return list(chosen)
