"""What a log says of each sandbox."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from egressguard.core.policy.hosts import WHY_HOST
from egressguard.log.chain import PADDING, RECORD_START
from egressguard.log.concern import concern, from_verify
from egressguard.log.parsing import CloseRecord, DecisionRecord, LoadRecord, LogRecord, Parser, Time
from egressguard.tools.evidence.in_force import InForce
from egressguard.tools.review.table import Table

# The rows of one table of one sandbox. Past this, the rarest hosts are counted together.
_MOST_ROWS = 300


class Event(msgspec.Struct):
    """An event that the log's other readers skip, with the fields that the report needs."""

    time: Time
    event: str
    writer: str | None = None
    run: str | None = None
    client: str | None = None
    sandbox: str | None = None
    version: str | None = None
    settings: dict[str, Any] | None = None
    result: str | None = None
    failed: tuple[str, ...] = ()
    warned: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    action: str | None = None
    lost: int = 0


def read_line(parser: Parser, line: bytes) -> list[LogRecord | Event]:
    records: list[LogRecord | Event] = [*parser.parse(line)]
    if not records:
        with suppress(ValueError, RecursionError):
            last = RECORD_START + line.rpartition(RECORD_START)[2].rstrip(PADDING)
            # msgspec's own reader would drop a record that names a file whose name is not UTF-8.
            records.append(msgspec.convert(json.loads(last), Event))
    return records


class Name(NamedTuple):
    """A token names a sandbox, and otherwise its run does. Callers with neither are known by their client."""

    run: str | None
    client: str | None
    sandbox: str | None


class Activity:
    """What one sandbox did."""

    def __init__(self) -> None:
        self.passed = Table(_MOST_ROWS)
        self.refused = Table(_MOST_ROWS)
        # Attempts on metadata and private addresses are kept apart, so that no flood can hide them.
        self.attempts = Table(_MOST_ROWS)
        self.decisions: Counter[str] = Counter()
        self.probes = 0
        # How many requests it made after it had passed `verify`, and how many without that.
        self.verified = self.unverified = 0
        self.bytes_up = 0
        # The hosts of connections that ended in the period, but were allowed before it.
        self.carried_over: set[str] = set()
        self._judged: set[str | None] = set()
        # The hashes of the policies that judged it, in order.
        self.policies: dict[str, None] = {}

    def add(self, record: DecisionRecord) -> None:
        if record.policy:
            self.policies[record.policy] = None
        if (record.host, record.decision) == (WHY_HOST, "allow"):
            # The guard answers this name itself, so nothing left the sandbox's machine.
            return
        if record.decision == "deny" and from_verify(record):
            self.probes += record.count
            return
        if record.verified:
            self.verified += record.count
        elif not record.probe:
            self.unverified += record.count
        self.decisions[record.decision] += record.count
        table = (
            self.passed if record.decision != "deny" else self.attempts if concern(record) else self.refused
        )
        approved = record.rule == "approval"
        table.add((record.host, record.port, record.decision, record.reason, approved), record)
        if table is self.passed and not table.overflowed:
            self._judged.add(record.host)

    def add_close(self, record: CloseRecord) -> None:
        self.bytes_up += record.bytes_up
        if record.host and record.host not in self._judged and not self.passed.overflowed:
            self.carried_over.add(record.host)


class Collector:
    def __init__(self) -> None:
        self.sandboxes: defaultdict[Name, Activity] = defaultdict(Activity)
        self.verifications: defaultdict[Name, list[Event]] = defaultdict(list)
        self.restrictions: defaultdict[str | None, list[Event]] = defaultdict(list)
        self.in_force = InForce()
        self.lost = 0
        self.first: datetime | None = None
        self.last: datetime | None = None
        self._runs: set[str | None] = set()

    def add_lasting(self, record: LogRecord | Event) -> None:
        """Takes what stays in force. The record may be from before the period."""
        if isinstance(record, LoadRecord):
            self.in_force.add(record)
        elif isinstance(record, Event):
            if record.event == "start":
                self.in_force.start(record.writer, record.version, record.settings)
            elif record.event == "stop":
                self.in_force.stop(record.writer, record.time)
                if not self.first:
                    # That run ended before the period, and a later one may take its name.
                    self.restrictions.pop(record.run, None)
            elif record.event == "restrict":
                self.restrictions[record.run].append(record)

    def add(self, record: LogRecord | Event) -> None:
        self.first = min(self.first or record.time, record.time)
        self.last = max(self.last or record.time, record.time)
        self._runs.add(record.run)
        self.add_lasting(record)
        if isinstance(record, DecisionRecord):
            self.sandboxes[_name_of(record)].add(record)
        elif isinstance(record, CloseRecord):
            if record.client:
                self.sandboxes[_name_of(record)].add_close(record)
        elif isinstance(record, Event):
            self._add_event(record)

    def _add_event(self, record: Event) -> None:
        self.lost += record.lost
        if record.event == "verify":
            self.verifications[_name_of(record)].append(record)
            if record.sandbox:
                self.sandboxes.setdefault(_name_of(record), Activity())

    def finish(self) -> None:
        """Adds the runs that made no request."""
        with_requests = {name.run for name in self.sandboxes}
        for run in self._runs - with_requests - {None}:
            self.sandboxes[Name(run, None, None)] = Activity()

    def verifications_of(self, name: Name) -> list[Event]:
        """A run's own guard records the result under the run's name alone."""
        return self.verifications.get(name if name.sandbox else Name(name.run, None, None), [])

    @property
    def deciding_policies(self) -> set[str]:
        return {policy for activity in self.sandboxes.values() for policy in activity.policies}


def _name_of(record: DecisionRecord | CloseRecord | Event) -> Name:
    return Name(record.run, record.client, record.sandbox)
