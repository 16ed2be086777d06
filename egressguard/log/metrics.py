"""Prometheus metrics. No label holds text that a client chose.

prometheus_client is imported at the first scrape, because it would slow the start of every `run`.
"""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, chain
from typing import TYPE_CHECKING, Any

from egressguard.core.policy.addresses import AddressClass
from egressguard.core.policy.by_name import REPORTABLE
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.log.record import Record

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Stands for a field that is null in the log.
NONE = "none"
# What a guard depends on, whose failures are counted.
UPSTREAM_PROXY, STORE = "upstream_proxy", "store"
_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SERIES_AT_ONCE = 500

# `increase()` misses the first event of a series that appears with it, so series start at 0.
# Each of these is a decision, a reason and an address class.
_ADDRESS_REFUSALS = (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED, Reason.ADDRESS_NOT_ALLOWED)
_EVERY_SERIES: tuple[tuple[str, str, str], ...] = (
    (Decision.ALLOW, NONE, AddressClass.PUBLIC),
    *((reason.decision, reason, NONE) for reason in Reason),
    *((Decision.WOULD_DENY, reason, AddressClass.PUBLIC) for reason in Reason if reason in REPORTABLE),
    *((Decision.DENY, reason, kind) for reason in _ADDRESS_REFUSALS for kind in AddressClass),
)
# With more clients than this, only the series that alerts usually watch start at 0.
_FEW_CLIENTS = 25
_MAIN_SERIES = (
    (Decision.DENY, Reason.HOST_NOT_ALLOWED, NONE),
    (Decision.DENY, Reason.HOST_NOT_ALLOWED, AddressClass.METADATA),
    (Decision.DENY, Reason.ADDRESS_NOT_ALLOWED, AddressClass.METADATA),
)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What is read from the guard at each scrape."""

    open_connections: int
    # The bytes that open connections have carried so far, by direction and client.
    in_flight: Counter[tuple[str, str]]
    policy_sha256: str
    mode: str
    policy_valid: bool
    log_writable: bool
    # The pids of its workers.
    workers: tuple[int, ...] = ()
    # The clients that are in report mode.
    reporting: Sequence[str] = ()
    # None while the guard has needed no CA.
    ca_expires: float | None = None


class Histogram:
    def __init__(self, name: str, meaning: str) -> None:
        self._name = name
        self._meaning = meaning
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS, seconds)] += 1
        self._sum += seconds

    def take(self) -> tuple[list[int], float]:
        taken, self._counts, self._sum = (self._counts, self._sum), [0] * len(self._counts), 0.0
        return taken

    def add(self, counts: list[int], seconds: float) -> None:
        self._counts = [own + more for own, more in zip(self._counts, counts, strict=True)]
        self._sum += seconds

    def family(self) -> Metric:
        from prometheus_client.metrics_core import HistogramMetricFamily

        bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics:
    """Counts in plain dicts, which cost a tenth of the client library's locked counters."""

    # What the scrape under way has read from the guard.
    _now: Snapshot

    def __init__(self, snapshot: Callable[[], Snapshot] | None = None) -> None:
        """`snapshot` is None in a worker, which only counts and is never scraped."""
        self._snapshot = snapshot
        self._decisions: dict[tuple[str, str, str, str], int] = defaultdict(int)
        self._rules: dict[str, int] = defaultdict(int)
        self._bytes: dict[tuple[str, str], int] = defaultdict(int)
        self._failures: Counter[str] = Counter()
        self._clients: dict[str, None] = {}
        self._rule_labels: Container[str] | None = None
        self._rendering = asyncio.Lock()
        self.dns_seconds = Histogram("egressguard_dns_seconds", "DNS look-ups that missed the cache.")
        self.connect_seconds = Histogram("egressguard_connect_seconds", "Dials that succeeded.")

    def declare(self, clients: Iterable[str], rule_labels: Container[str] | None = None) -> None:
        """Sets the clients and entries of the policy now in force, and drops the series of all others."""
        self._clients, self._rule_labels = dict.fromkeys(clients), rule_labels
        _keep(self._decisions, lambda key: self._label(key[2]) == key[2])
        _keep(self._bytes, lambda key: self._label(key[1]) == key[1])
        _keep(self._rules, self._is_current)

    def _label(self, client: str | None) -> str:
        """The label for a client.

        A removed client is counted as NONE, so that its last connections do not bring its series back.
        """
        return client if client and (client in self._clients or not self._clients) else NONE

    def _is_current(self, rule: str) -> bool:
        return self._rule_labels is None or rule in self._rule_labels

    def count_decision(self, record: Record) -> None:
        self._decisions[
            record["decision"],
            record["reason"] or NONE,
            self._label(record["client"]),
            record["address_class"] or NONE,
        ] += 1
        if record["rule"] and self._is_current(record["rule"]):
            self._rules[record["rule"]] += 1

    def count_bytes(self, client: str, up: int, down: int) -> None:
        client = self._label(client)
        self._bytes["up", client] += up
        self._bytes["down", client] += down

    def count_failure(self, dependency: str) -> None:
        self._failures[dependency] += 1

    def take(self, in_flight: Mapping[tuple[str, str], int]) -> dict[str, Any]:
        """Returns the counts and resets them. The result is JSON for another process's `add`.

        The bytes `in_flight` are included now. They are subtracted here, so that they are not counted again
        when their connections close.
        """
        moved = []
        for key in {*self._bytes, *in_flight}:
            if (count := self._bytes[key] + in_flight.get(key, 0)) > 0:
                moved.append([*key, count])
                self._bytes[key] -= count
            if not self._bytes[key]:
                del self._bytes[key]
        decisions, self._decisions = self._decisions, defaultdict(int)
        rules, self._rules = self._rules, defaultdict(int)
        failures, self._failures = self._failures, Counter()
        return {
            "failures": dict(failures),
            "decisions": [[*key, count] for key, count in decisions.items()],
            "rules": rules,
            "bytes": moved,
            "dns": self.dns_seconds.take(),
            "connect": self.connect_seconds.take(),
        }

    def add(self, taken: dict[str, Any]) -> None:
        for decision, reason, client, kind, count in taken["decisions"]:
            self._decisions[decision, reason, self._label(client), kind] += count
        for rule, count in taken["rules"].items():
            if self._is_current(rule):
                self._rules[rule] += count
        for direction, client, count in taken["bytes"]:
            self._bytes[direction, self._label(client)] += count
        self._failures.update(taken["failures"])
        self.dns_seconds.add(*taken["dns"])
        self.connect_seconds.add(*taken["connect"])

    def collect(self) -> Iterator[Metric]:
        """The metrics that have few series."""
        from prometheus_client.metrics_core import GaugeMetricFamily

        now = self._now
        yield self.dns_seconds.family()
        yield self.connect_seconds.family()
        yield GaugeMetricFamily("egressguard_open_connections", "Client connections.", now.open_connections)
        info = GaugeMetricFamily("egressguard_policy_info", "The policy in force.", labels=("sha256", "mode"))
        info.add_metric((now.policy_sha256, str(now.mode)), 1)
        yield info
        yield GaugeMetricFamily("egressguard_policy_valid", "0 while the file is bad.", int(now.policy_valid))
        yield GaugeMetricFamily("egressguard_log_writable", "0 while writes fail.", int(now.log_writable))
        if now.ca_expires is not None:
            name = "egressguard_ca_expiry_timestamp_seconds"
            yield GaugeMetricFamily(name, "When the CA, or a certificate above it, expires.", now.ca_expires)

    async def render(self) -> bytes:
        """Renders one scrape at a time. It pauses between pieces, so that traffic is served meanwhile."""
        from prometheus_client import generate_latest

        from egressguard.log.processes import Processes

        assert self._snapshot
        async with self._rendering:
            self._now = self._snapshot()
            pieces = [generate_latest(self), generate_latest(Processes(self._now.workers))]
            for lines in batched(self._labelled_lines(self._now), _SERIES_AT_ONCE):
                pieces.append("".join(lines).encode())
                await asyncio.sleep(0)
            return b"".join(pieces)

    def _labelled_lines(self, now: Snapshot) -> Iterator[str]:
        # Copy the counts first, because they change whenever rendering pauses.
        clients, decisions, rules = list(self._clients), dict(self._decisions), dict(self._rules)
        moved = Counter(self._bytes)
        for (direction, client), count in now.in_flight.items():
            moved[direction, self._label(client)] += count
        started = _EVERY_SERIES if len(clients) <= _FEW_CLIENTS else _MAIN_SERIES
        yield from _lines(
            "egressguard_decisions_total",
            "Decision records.",
            'address_class="{3}",client="{2}",decision="{0}",reason="{1}"',
            decisions,
            ((decision, reason, client, kind) for client in clients for decision, reason, kind in started),
        )
        yield from _lines(
            "egressguard_rule_matches_total",
            "Decisions by the entry that made them.",
            'rule="{0}"',
            rules,
        )
        yield from _lines(
            "egressguard_bytes_total",
            "Bytes to and from origins.",
            'client="{1}",direction="{0}"',
            moved,
            ((direction, client) for client in clients for direction in ("up", "down")),
        )
        yield from _lines(
            "egressguard_dependency_failures_total",
            "Failures of the parent proxy and of the store.",
            'dependency="{0}"',
            dict(self._failures),
            (UPSTREAM_PROXY, STORE),
        )
        yield from _lines(
            "egressguard_report_mode",
            "1 for each client in report mode.",
            'client="{0}"',
            dict.fromkeys(now.reporting, 1),
        )


def _keep[K](counts: dict[K, int], wanted: Callable[[K], bool]) -> None:
    for key in [key for key in counts if not wanted(key)]:
        del counts[key]


def _lines[K: str | tuple[str, ...]](
    name: str, meaning: str, labels: str, counts: Mapping[K, int], from_zero: Iterable[K] = ()
) -> Iterator[str]:
    """A metric's lines, one by one.

    prometheus_client renders a metric all at once, which would stall traffic when there are thousands of
    series.
    """
    yield f"# HELP {name} {meaning}\n# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for key in chain(counts, (key for key in from_zero if key not in counts)):
        values = map(_escaped, [key] if isinstance(key, str) else key)
        yield f"{name}{{{labels.format(*values)}}} {counts.get(key, 0)}.0\n"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
