"""What a log says of each sandbox, and of the policies and settings that were in force."""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from egressguard.core.policy.hosts import WHY_HOST
from egressguard.log.chain import PADDING, RECORD_START
from egressguard.log.concern import concern, from_verify
from egressguard.log.parsing import CloseRecord, DecisionRecord, LoadRecord, LogRecord, Parser, Time
from egressguard.tools.review.table import Table

# The rows of one table of one sandbox. Past this, the rarest hosts are counted together.
_MOST_ROWS = 300


class Event(msgspec.Struct):
    """An event that the log's other readers skip, with the fields that the report needs."""

    time: Time
    event: str
    run: str | None = None
    client: str | None = None
    sandbox: str | None = None
    version: str | None = None
    settings: dict[str, Any] | None = None
    result: str | None = None
    failed: tuple[str, ...] = ()
    warned: tuple[str, ...] = ()
    action: str | None = None
    lost: int = 0


def read_line(parser: Parser, line: bytes) -> list[LogRecord | Event]:
    records: list[LogRecord | Event] = [*parser.parse(line)]
    # A `policy` record is read twice, because one that begins a new file has the settings too.
    if not records or isinstance(records[-1], LoadRecord):
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            last = RECORD_START + line.rpartition(RECORD_START)[2].rstrip(PADDING)
            records.append(msgspec.json.decode(last, type=Event))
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


class Collector:
    def __init__(self) -> None:
        self.sandboxes: defaultdict[Name, Activity] = defaultdict(Activity)
        self.verifications: defaultdict[Name, list[Event]] = defaultdict(list)
        self.lost = 0
        self.first: datetime | None = None
        self.last: datetime | None = None
        self._loads: list[LoadRecord] = []
        self._starts: list[Event] = []
        # The digest of each policy's latest text.
        self._texts: dict[str | None, str] = {}
        self._runs: set[str | None] = set()
        self._earlier_loads: dict[str | None, LoadRecord] = {}
        self._earlier_starts: dict[str | None, Event] = {}

    def add_earlier(self, record: LogRecord | Event) -> None:
        """Takes a record from before the period, which may say what was still in force during it."""
        if isinstance(record, LoadRecord) and record.result != "failed":
            self._note_text(record)
            self._earlier_loads[record.policy] = record
        elif isinstance(record, Event) and record.settings:
            self._earlier_starts[record.run] = record

    def add(self, record: LogRecord | Event) -> None:
        self.first = min(self.first or record.time, record.time)
        self.last = max(self.last or record.time, record.time)
        self._runs.add(record.run)
        if isinstance(record, DecisionRecord):
            self.sandboxes[_name_of(record)].add(record)
        elif isinstance(record, CloseRecord):
            if record.client:
                self.sandboxes[_name_of(record)].bytes_up += record.bytes_up
        elif isinstance(record, LoadRecord):
            if record.result != "failed":
                self._note_text(record)
                self._loads.append(record)
        elif isinstance(record, Event):
            self._add_event(record)

    def _note_text(self, load: LoadRecord) -> None:
        if load.file_sha256:
            self._texts[load.policy] = load.file_sha256

    def _add_event(self, record: Event) -> None:
        self.lost += record.lost
        if record.settings:
            self._starts.append(record)
        elif record.event == "verify":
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

    def loads(self) -> list[LoadRecord]:
        """Each change of the policy or its keys, beginning with what was in force before the period."""
        earlier = sorted(self._earlier_loads.values(), key=lambda load: load.time)
        deciding = self.deciding_policies
        lasting = [load for load in earlier if load.policy in deciding or load is earlier[-1]]
        changes: list[LoadRecord] = []
        for load in (*lasting, *self._loads):
            # The record of a change of keys names only the policy.
            load.file_sha256 = load.file_sha256 or self._texts.get(load.policy)
            if not changes or _content(load) != _content(changes[-1]):
                changes.append(load)
        return changes

    def starts(self) -> list[Event]:
        """Each change of the release or the settings, beginning with those from before the period."""
        lasting = [start for run, start in self._earlier_starts.items() if run in self._runs]
        changes: list[Event] = []
        for start in (*lasting, *self._starts):
            if not changes or (start.version, start.settings) != (changes[-1].version, changes[-1].settings):
                changes.append(start)
        return changes


def _name_of(record: DecisionRecord | CloseRecord | Event) -> Name:
    return Name(record.run, record.client, record.sandbox)


def _content(load: LoadRecord) -> tuple[object, ...]:
    return load.policy, load.file_sha256, load.clients, load.clients_sha256
