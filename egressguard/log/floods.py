"""Keeping a sandbox that floods the log from pushing other sandboxes' records out of its budget.

Each sandbox has an allowance of bytes for each topic, which refills slowly. Once that is spent, only the
first request of a kind gets a record of its own. Its repeats are counted, and written as one record later.
"""

import time
from typing import Final

from egressguard.core.policy.identity import Source
from egressguard.log.concern import INTERNAL_NAMES, METADATA, alarming_class
from egressguard.log.record import MANY_HOSTS, Record
from egressguard.log.writer import DecisionLog

# The topics. Each has its own allowance, so that no flood of another topic can hide a secret or an attack.
PASSED: Final = "passed"
QUESTION: Final = "question"
SECRET: Final = "secret"
_INTERNAL: Final = "internal"
_REFUSED: Final = "refused"

# An allowance starts at the log's budget divided by _PARTS. It refills at the rate of one whole budget a day.
_PARTS: Final = 8
_REFILL_SECONDS: Final = 86_400
_SLOWEST_REFILL: Final = 100
# The largest allowance for any topic but PASSED. Honest work makes many requests that pass, but few others.
_MOST_UNLESS_PASSED: Final = 1_000_000
# A sandbox without a token could use many sources to get many allowances. So all such sources of one client
# also share an allowance, which is this many times as large.
_FOR_ALL_SOURCES: Final = 3
# A flood is counted separately for a limited number of hosts: one for every _BYTES_FOR_A_HOST of the budget,
# within the two bounds below.
_BYTES_FOR_A_HOST: Final = 20_000_000
_FEWEST_HOSTS: Final = 8
_MOST_HOSTS: Final = 100
# Counts are written every _WRITE_SECONDS. They are also written when the flood pauses, unless the sandbox has
# far exceeded its allowance.
_WRITE_SECONDS: Final = 10
_PAUSE_SECONDS: Final = 0.5
_FAR_PAST: Final = -1_000_000

# Requests are counted together only if these fields are equal, so that the metrics agree with the log.
_KIND: Final = ("event", "decision", "reason", "address_class", "policy", "protocol", "probe", "verified")
_SUMMED: Final = ("count", "bytes_up", "bytes_down", "duration_ms")

type Kind = tuple[object, ...]


def topic_of(record: Record) -> str:
    """The topic whose allowance pays for a decision record."""
    decision, reason = record["decision"], record["reason"]
    if reason is None:
        return PASSED
    if reason == "secret_in_request":
        return SECRET
    if alarm := alarming_class(decision, reason, record["host"], record["address_class"]):
        return METADATA if alarm == METADATA else _INTERNAL
    return PASSED if decision == "would_deny" else _REFUSED


class Allowance:
    def __init__(self, log: DecisionLog, size: float, refill: float, most_hosts: int) -> None:
        self.left = size
        # The allowance that all the client's sources share. Each write is charged to it too.
        self.group: Allowance | None = None
        self._log = log
        self._size = size
        self._refill = refill
        self._most_hosts = most_hosts
        # For each kind that is being counted, the record of its repeats so far.
        self._repeats: dict[Kind, Record | None] = {}
        self._counted_at = 0.0
        self._write_at = 0.0

    def write(self, record: Record) -> bool:
        """Whether the record is now in the log."""
        before = self._log.written
        written = self._log.write(record)
        self.left -= self._log.written - before
        if self.group:
            self.group.left -= self._log.written - before
        return written

    def count_if_repeat(self, record: Record) -> bool:
        """Whether the decision was counted. If not, it must be written."""
        if (self.left > 0 and not self._repeats) or not self._log.writable:
            return False
        kind = self._kind_of(record)
        if kind in self._repeats:
            self._count(kind, record)
            return True
        if self.left <= 0:
            self._begin(kind)
        return False

    def count_close(self, record: Record) -> None:
        """Counts the close record of a connection whose decision was counted instead of written."""
        kind = self._kind_of(record)
        if kind not in self._repeats:
            self._begin(kind)
        self._count(kind, record)

    def _kind_of(self, record: Record) -> Kind:
        """The key under which a record is counted.

        Once a flood has too many hosts and ports, the key leaves them out. Later it leaves out the entry too,
        since a policy can have thousands. It always keeps a well-known internal name, so that a flood cannot
        hide an attempt on metadata.
        """
        host = record["host"]
        secret = record["detail"] if record.get("reason") == "secret_in_request" else None
        general = (*[record.get(name) for name in _KIND], secret, host if host in INTERNAL_NAMES else None)
        by_entry = (*general, record.get("rule"))
        exact = (*by_entry, host, record.get("port"), record.get("method"))
        kinds = len(self._repeats)
        if self.left > 0 or kinds < self._most_hosts or exact in self._repeats:
            return exact
        return by_entry if kinds < 2 * self._most_hosts or by_entry in self._repeats else general

    def _begin(self, kind: Kind) -> None:
        self._counted_at = time.monotonic()
        if not self._repeats:
            self._write_at = self._counted_at + _WRITE_SECONDS
        self._repeats[kind] = None

    def _count(self, kind: Kind, record: Record) -> None:
        self._counted_at = time.monotonic()
        one = record | {"count": 1}
        if (peer := record.get("peer")) and not peer.startswith("unix:"):
            one["peer"] = peer.rpartition(":")[0]
        if (total := self._repeats[kind]) is None:
            self._repeats[kind] = one | {"first_time": record["time"]}
            return
        for name, value in one.items():
            if name in _SUMMED:
                total[name] += value
            elif name in ("time", "id"):
                total[name] = value
            elif total.get(name) != value:
                total[name] = MANY_HOSTS if name == "host" else None

    def flush(self) -> bool:
        """Whether all that was counted is now in the log."""
        for kind, total in self._repeats.items():
            if total:
                if not self.write(total):
                    return False
                self._repeats[kind] = None
        return True

    def tick(self, now: float, elapsed: float) -> bool:
        """Refills, and writes the counts that are due.

        Returns whether the allowance is full and idle, so that it can be forgotten.
        """
        self.left = min(self._size, self.left + elapsed * self._refill)
        pause = now - self._counted_at
        if self._repeats and (now >= self._write_at or (pause >= _PAUSE_SECONDS and self.left > _FAR_PAST)):
            self._write_at = now + _WRITE_SECONDS
            if self.flush() and (self.left > 0 or pause >= _WRITE_SECONDS):
                self._repeats.clear()
        return self.left >= self._size and not self._repeats


class Allowances:
    """The allowances of all sandboxes. With several workers, each worker has an equal share of each."""

    def __init__(self, log: DecisionLog, workers: int) -> None:
        self._log = log
        self._workers = workers
        # With no budget nothing is deleted, so no allowance is ever spent.
        self._unlimited = Allowance(log, float("inf"), 0, 0)
        # By client, topic, and the sandbox's name or source.
        self._all: dict[tuple[str | None, str, object], Allowance] = {}
        self._ticked_at = time.monotonic()

    def of(self, client: str | None, source: Source, sandbox: str | None, topic: str) -> Allowance:
        budget = self._log.budget
        if budget is None:
            return self._unlimited
        key = (client, topic, sandbox or source)
        own = self._all.get(key)
        if sandbox:
            return own or self._new(key, budget, 1)
        everyone = (client, topic, None)
        group = self._all.get(everyone) or self._new(everyone, budget, _FOR_ALL_SOURCES)
        if group.left <= 0 and (own is None or own.left > 0):
            return group
        own = own or self._new(key, budget, 1)
        own.group = group
        return own

    def _new(self, key: tuple[str | None, str, object], budget: int, times: int) -> Allowance:
        size = budget / _PARTS if key[1] == PASSED else min(budget / _PARTS, _MOST_UNLESS_PASSED)
        refill, part = max(budget / _REFILL_SECONDS, _SLOWEST_REFILL), times / self._workers
        hosts = max(_FEWEST_HOSTS, min(budget // _BYTES_FOR_A_HOST, _MOST_HOSTS) // self._workers)
        allowance = self._all[key] = Allowance(self._log, size * part, refill * part, hosts)
        return allowance

    def tick(self) -> None:
        now = time.monotonic()
        elapsed, self._ticked_at = now - self._ticked_at, now
        self._all = {key: each for key, each in self._all.items() if not each.tick(now, elapsed)}

    def flush(self) -> None:
        for allowance in self._all.values():
            allowance.flush()
