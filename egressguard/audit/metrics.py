"""Prometheus metrics. No label holds text that a client chose."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from egressguard.audit.record import Record
from egressguard.policy.addresses import AddressClass
from egressguard.policy.decision import REPORTABLE
from egressguard.policy.reasons import Decision, Reason

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Stands for a field that is null in the log.
NONE = "none"
_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What is read from the guard at each scrape."""

    open_connections: int
    # Bytes by direction and client, of connections that are still open.
    in_flight: Counter[tuple[str, str]]
    policy_sha256: str
    mode: str
    policy_valid: bool
    log_writable: bool


class Histogram:
    def __init__(self, name: str, meaning: str) -> None:
        self._name = name
        self._meaning = meaning
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS, seconds)] += 1
        self._sum += seconds

    def family(self) -> Metric:
        bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics(Collector):
    """Counts in plain dicts, which cost a tenth of the client library's locked counters."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot
        self._decisions: dict[tuple[str, str, str, str], int] = defaultdict(int)
        self._rules: dict[str, int] = defaultdict(int)
        self._bytes: dict[tuple[str, str], int] = defaultdict(int)
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.dns_seconds = Histogram("egressguard_dns_seconds", "DNS look-ups that missed the cache.")
        self.connect_seconds = Histogram("egressguard_connect_seconds", "Dials that succeeded.")

    def declare(self, clients: Iterable[str]) -> None:
        """Start series at 0: `increase()` misses the first event of a series that appears with it."""
        for client in clients:
            self.count_bytes(client, 0, 0)
            self._decisions[Decision.ALLOW, NONE, client, AddressClass.PUBLIC] += 0
            for reason in Reason:
                self._decisions[reason.decision, reason, client, NONE] += 0
                if reason in REPORTABLE:
                    self._decisions[Decision.WOULD_DENY, reason, client, AddressClass.PUBLIC] += 0
            for reason in (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED, Reason.ADDRESS_NOT_ALLOWED):
                for kind in AddressClass:
                    self._decisions[Decision.DENY, reason, client, kind] += 0

    def count_decision(self, record: Record) -> None:
        self._decisions[
            record["decision"],
            record["reason"] or NONE,
            record["client"] or NONE,
            record["address_class"] or NONE,
        ] += 1
        if record["rule"]:
            self._rules[record["rule"]] += 1

    def count_bytes(self, client: str, up: int, down: int) -> None:
        self._bytes["up", client] += up
        self._bytes["down", client] += down

    def collect(self) -> Iterator[Metric]:
        now = self._snapshot()
        moved = Counter(self._bytes)
        moved.update(now.in_flight)
        yield _counter(
            "egressguard_decisions",
            "Decision records.",
            ("decision", "reason", "client", "address_class"),
            self._decisions.items(),
        )
        rules = (((rule,), count) for rule, count in self._rules.items())
        yield _counter("egressguard_rule_matches", "Decisions by the entry that made them.", ("rule",), rules)
        yield _counter(
            "egressguard_bytes", "Bytes to and from origins.", ("direction", "client"), moved.items()
        )
        yield self.dns_seconds.family()
        yield self.connect_seconds.family()
        yield GaugeMetricFamily("egressguard_open_connections", "Client connections.", now.open_connections)
        info = GaugeMetricFamily("egressguard_policy_info", "The policy in force.", labels=("sha256", "mode"))
        info.add_metric((now.policy_sha256, str(now.mode)), 1)
        yield info
        yield GaugeMetricFamily("egressguard_policy_valid", "0 while the file is bad.", int(now.policy_valid))
        yield GaugeMetricFamily("egressguard_log_writable", "0 while writes fail.", int(now.log_writable))

    async def render(self) -> bytes:
        return generate_latest(self._registry)


def _counter(
    name: str, meaning: str, labels: tuple[str, ...], series: Iterable[tuple[tuple[str, ...], int]]
) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for values, count in series:
        family.add_metric([str(value) for value in values], count)
    return family
