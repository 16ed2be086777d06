"""What a decision log adds up to. Records can be added at any time."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from egressguard.log.concern import INTERNAL_NAMES, METADATA, concern, from_verify
from egressguard.log.parsing import CloseRecord, DecisionRecord, LoadRecord, LogRecord
from egressguard.tools.review.table import Row, Table
from egressguard.tools.review.timeline import Timeline, step_around

_EPOCH = datetime.fromtimestamp(0, UTC)
_HARMLESS = (None, "public")
# Far more than a guard has open at once. A guard that is killed leaves connections without a close record.
_MOST_OPEN = 60_000


@dataclass(frozen=True, slots=True)
class Filter:
    """Which records to keep. A field that is empty matches every record."""

    since: datetime | None = None
    clients: frozenset[str] = frozenset()
    reasons: frozenset[str] = frozenset()
    # Each matches its subdomains too.
    hosts: tuple[str, ...] = ()
    runs: frozenset[str] = frozenset()
    sandboxes: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.since or self.clients or self.reasons or self.hosts or self.runs or self.sandboxes)

    def passes(self, record: DecisionRecord) -> bool:
        if (self.since and record.time < self.since) or (self.reasons and record.reason not in self.reasons):
            return False
        if (self.clients and record.client not in self.clients) or (
            self.runs and record.run not in self.runs
        ):
            return False
        if self.sandboxes and (record.sandbox or record.run) not in self.sandboxes:
            return False
        return not self.hosts or any(f".{record.host}".endswith(f".{wanted}") for wanted in self.hosts)


class Connections[T](dict[str | None, T]):
    """Holds a value for each tunnel or request whose close record has not come yet."""

    def keep_small(self) -> None:
        if len(self) > _MOST_OPEN:
            for stale in list(islice(self, _MOST_OPEN // 2)):
                del self[stale]


def _opening_of(close: CloseRecord) -> DecisionRecord:
    """A stand-in for a connection's missing decision record.

    It is missing if it was counted in a flood, or came before the log begins.
    """
    return DecisionRecord(
        close.time,
        "allow",
        client=close.client,
        host=close.host,
        run=close.run,
        sandbox=close.sandbox,
        count=close.count,
    )


class Summary:
    def __init__(self, wanted: Filter | None = None) -> None:
        self.wanted = wanted or Filter()
        self._filtered = bool(wanted)
        # Each kind has its own table, so that a flood of names or of private addresses cannot hide another
        # kind.
        self.metadata = Table(2_000)
        self.internal = Table(2_000)
        self.refused = Table(10_000)
        self.failed = Table(2_000)
        self.verified = Table(2_000)
        self.allowed = Table(10_000)
        # Keyed by host, no port, and client.
        self.uploads = Table(10_000, attrgetter("bytes_up"))
        self.timeline = Timeline()
        self.last_load: LoadRecord | None = None
        self.last_good_load: LoadRecord | None = None
        self.has_several_policies = False
        self._open: Connections[DecisionRecord] = Connections()

    @property
    def tables(self) -> tuple[Table, ...]:
        """The tables of decisions, the most urgent first."""
        return self.metadata, self.internal, self.refused, self.failed, self.verified, self.allowed

    def rows(self) -> Iterator[Row]:
        for table in self.tables:
            yield from table

    @property
    def overflowed(self) -> bool:
        return any(table.overflowed for table in (*self.tables, self.uploads))

    def totals(self) -> dict[str, int]:
        totals = Counter(dict.fromkeys(("allow", "deny", "would_deny", "error"), 0))
        for row in self.rows():
            totals[row.record.decision] += row.count
        return dict(totals)

    def period(self) -> tuple[datetime, datetime] | None:
        rows = list(self.rows())
        return (min(row.first for row in rows), max(row.last for row in rows)) if rows else None

    def add(self, records: Iterable[LogRecord]) -> None:
        """Adds records to the summary. This loop may run millions of times, so it avoids function calls."""
        passes = self.wanted.passes if self._filtered else None
        connections, slots = self._open, self.timeline.slots
        step, step_from, step_to = step_around(_EPOCH)
        for record in records:
            if type(record) is DecisionRecord:
                decision, reason, host = record.decision, record.reason, record.host
                if (decision == "allow" or decision == "would_deny") and not record.first_time:
                    connections[record.id] = record
                elif reason == "connect_failure":
                    connections.pop(record.id, None)
                if passes and not passes(record):
                    continue
                key = (host, record.port, decision, reason, record.client, record.address_class)
                if decision == "allow":
                    self.allowed.add(key, record)
                    continue
                if decision == "deny" and (record.run or record.probe) and from_verify(record):
                    self.verified.add(key, record)
                    continue
                table = self.failed if decision == "error" else self.refused
                if (record.address_class not in _HARMLESS or host in INTERNAL_NAMES) and (
                    kind := concern(record)
                ):
                    table = self.metadata if kind == METADATA else self.internal
                table.add(key, record)
                if not step_from <= record.time < step_to:
                    step, step_from, step_to = step_around(record.time)
                slots[step, decision, reason, record.client, record.run, record.sandbox] += record.count
            elif type(record) is CloseRecord:
                opened = connections.pop(record.id, None)
                if record.first_time or not opened:
                    opened = _opening_of(record)
                if not passes or passes(replace(opened, time=record.time)):
                    row = self.uploads.add((opened.host, None, opened.client), opened)
                    row.bytes_up += record.bytes_up
                    row.bytes_down += record.bytes_down
                    if record.time > row.last:
                        row.last = record.time
            # Runs share a log, and each may have another policy.
            elif type(record) is LoadRecord and (not self.wanted.runs or record.run in self.wanted.runs):
                self._add_load(record)
        connections.keep_small()
        self.timeline.keep_small()

    @property
    def policy_file(self) -> Path | None:
        """The policy of all these records, if they have only one and it is on this machine."""
        file = self.last_load and not self.has_several_policies and self.last_load.file
        return Path(file) if file and file.isprintable() and os.path.isfile(file) else None

    def _add_load(self, record: LoadRecord) -> None:
        if self.last_load and self.last_load.file != record.file:
            self.has_several_policies = True
        if record.result in ("loaded", "failed"):
            self.last_load = record
        # `unchanged` repeats a load, whose own record may have been in a file that was deleted.
        if record.result == "loaded" or (record.result == "unchanged" and not self.last_good_load):
            self.last_good_load = record
