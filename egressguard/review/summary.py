"""What a decision log adds up to. Records can be added at any time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter, itemgetter

from egressguard.audit.record import Record
from egressguard.review.concern import METADATA, TELLING_NAMES, concern
from egressguard.review.table import Key, Row, Table
from egressguard.review.timeline import MINUTE, Timeline

_KEY = itemgetter("host", "port", "decision", "reason", "client", "address_class")
_HARMLESS = (None, "public")
# Far more than a guard has open at once. A guard that is killed leaves connections without a close record.
_MOST_OPEN = 100_000


@dataclass(frozen=True, slots=True)
class Filter:
    """Empty means any. `since` is a time as the log spells it."""

    since: str = ""
    clients: frozenset[str] = frozenset()
    reasons: frozenset[str] = frozenset()
    # Each matches its subdomains too.
    hosts: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.since or self.clients or self.reasons or self.hosts)

    def covers(self, host: str | None, client: str | None) -> bool:
        if self.clients and client not in self.clients:
            return False
        return not self.hosts or any(f".{host}".endswith(f".{wanted}") for wanted in self.hosts)

    def passes(self, record: Record) -> bool:
        if record["time"] < self.since or (self.reasons and record["reason"] not in self.reasons):
            return False
        return self.covers(record["host"], record["client"])


class Connections[T](dict[str, T]):
    """Something about each tunnel or request whose close record has not come yet."""

    def keep_small(self) -> None:
        if len(self) > _MOST_OPEN:
            for stale in list(islice(self, _MOST_OPEN // 2)):
                del self[stale]


class Summary:
    def __init__(self, wanted: Filter | None = None) -> None:
        self.wanted = wanted or Filter()
        self._filtered = bool(wanted)
        # Each has room of its own, so that no flood of names or of private addresses can hide another kind.
        self.metadata = Table(2_000)
        self.internal = Table(2_000)
        self.refused = Table(10_000)
        self.failed = Table(2_000)
        self.allowed = Table(10_000)
        # Keyed by host, no port, and client.
        self.uploads = Table(10_000, attrgetter("bytes_up"))
        self.timeline = Timeline()
        self.last_load: Record | None = None
        self.last_good_load: Record | None = None
        self._open: Connections[Key] = Connections()

    @property
    def tables(self) -> tuple[Table, ...]:
        """Those of decisions, the most urgent first."""
        return self.metadata, self.internal, self.refused, self.failed, self.allowed

    def rows(self) -> Iterator[Row]:
        for table in self.tables:
            yield from table

    @property
    def overflowed(self) -> bool:
        return any(table.overflowed for table in (*self.tables, self.uploads))

    def totals(self) -> dict[str, int]:
        totals = Counter(dict.fromkeys(("allow", "deny", "would_deny", "error"), 0))
        for row in self.rows():
            totals[row.record["decision"]] += row.count
        return dict(totals)

    def period(self) -> tuple[str | None, str | None]:
        rows = list(self.rows())
        return min((row.first for row in rows), default=None), max((row.last for row in rows), default=None)

    def add(self, records: Iterable[Record]) -> None:
        passes = self.wanted.passes if self._filtered else None
        connections, slots = self._open, self.timeline.slots
        for record in records:
            event = record["event"]
            if event == "close":
                self._close(record)
            elif event == "decision":
                key = host, _, decision, reason, client, address_class = _KEY(record)
                if decision == "allow" or decision == "would_deny":
                    connections[record["id"]] = (host, None, client)
                elif reason == "connect_failure":
                    connections.pop(record["id"], None)
                if passes and not passes(record):
                    continue
                if decision == "allow":
                    self.allowed.add(key, record)
                    continue
                table = self.failed if decision == "error" else self.refused
                if (address_class not in _HARMLESS or host in TELLING_NAMES) and (kind := concern(record)):
                    table = self.metadata if kind == METADATA else self.internal
                table.add(key, record)
                slots[record["time"][:MINUTE], decision, reason, client] += 1
            else:
                self.last_load = record
                if record["result"] == "loaded":
                    self.last_good_load = record
        connections.keep_small()
        self.timeline.keep_small()

    def _close(self, record: Record) -> None:
        key = self._open.pop(record["id"], (None, None, None))
        wanted = self.wanted
        if self._filtered and (
            wanted.reasons or record["time"] < wanted.since or not wanted.covers(key[0], key[2])
        ):
            return
        row = self.uploads.add(key, record)
        row.bytes_up += record["bytes_up"]
        row.bytes_down += record["bytes_down"]
