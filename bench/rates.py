"""The timed rows. Within each round every proxy takes its turn, so that drift falls on all alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bench import processes
from bench.proxies import GUARD, MITMDUMP, SQUID, Proxy, egressguard
from bench.results import Row, Series, Target
from bench.stage import DECRYPTED_HOST, ECHO, OPAQUE, REFUSED_HOST, TLS, Outcome, Route, Stage

CLIENTS = 16
ANSWER_SIZE = 1024
LARGE, SMALL = "100,000 entries", "10 entries"
_WARM_UP_SECONDS = 0.2


@dataclass(frozen=True)
class Contest:
    title: str
    unit: str
    load: Callable[[Stage, Route, float], Outcome]
    figure: Callable[[Outcome], float]
    target: Target
    admits: Callable[[Proxy], bool] = lambda _: True


def _job(job: str, *destination: object, **settings: object) -> Callable[[Stage, Route, float], Outcome]:
    return lambda stage, route, seconds: stage.run(job, route, *destination, seconds=seconds, **settings)


def _wrk(stage: Stage, route: Route, seconds: float) -> Outcome:
    return stage.wrk(route, clients=CLIENTS, size=ANSWER_SIZE, seconds=seconds)


def _per_second(outcome: Outcome) -> float:
    return outcome.done / outcome.seconds


def _megabytes_per_second(outcome: Outcome) -> float:
    return outcome.bytes / outcome.seconds / 1e6


CONTESTS = {
    "throughput": Contest(
        "Throughput of one tunnel",
        "MB/s",
        _job("stream", OPAQUE),
        _megabytes_per_second,
        Target(GUARD, "at least", 1.5, SQUID),
    ),
    "tunnels": Contest(
        "New tunnels, 16 clients",
        "per s",
        _job("tunnels", ECHO, clients=CLIENTS),
        _per_second,
        Target(GUARD, "at least", 2, SQUID),
    ),
    "setup": Contest(
        "Time to set up one tunnel",
        "µs",
        _job("tunnels", ECHO),
        lambda outcome: outcome.median_us,
        Target(GUARD, "at most", 0.6, SQUID),
    ),
    "refusals": Contest(
        "Refusals, 16 clients",
        "per s",
        _job("refusals", TLS, REFUSED_HOST, clients=CLIENTS),
        _per_second,
        Target(GUARD, "at least", 1, SQUID),
        lambda proxy: proxy.refuses,
    ),
    "http": Contest(
        "Plain HTTP requests", "per s", _wrk, _per_second, Target(GUARD, "at least", 1.2, MITMDUMP)
    ),
    "decrypted-requests": Contest(
        "Decrypted requests",
        "per s",
        _job("requests", TLS, DECRYPTED_HOST, clients=CLIENTS, size=ANSWER_SIZE),
        _per_second,
        Target(GUARD, "at least", 1, MITMDUMP),
        lambda proxy: proxy.decrypts,
    ),
    "decrypted-throughput": Contest(
        "Decrypted throughput",
        "MB/s",
        _job("stream", TLS, DECRYPTED_HOST),
        _megabytes_per_second,
        Target(GUARD, "at least", 1, MITMDUMP),
        lambda proxy: proxy.decrypts,
    ),
}


def _turns(routes: dict[str, Route], round_number: int) -> list[tuple[str, Route]]:
    """Each round starts with the next proxy."""
    order = list(routes.items())
    first = round_number % len(order)
    return order[first:] + order[:first]


def _measure(stage: Stage, contest: Contest, route: Route, seconds: float, series: Series) -> None:
    busy = processes.cpu_seconds(route.pid) if route.pid else 0
    outcome = contest.load(stage, route, seconds)
    series.add(contest.figure(outcome), outcome.failed)
    if route.pid:
        series.cores.append(round((processes.cpu_seconds(route.pid) - busy) / outcome.seconds, 2))


def _hold(
    stage: Stage, contest: Contest, row: Row, routes: dict[str, Route], rounds: int, seconds: float
) -> Row:
    for name, route in routes.items():
        row.series(name).failed += contest.load(stage, route, _WARM_UP_SECONDS).failed
    for round_number in range(rounds):
        for name, route in _turns(routes, round_number):
            _measure(stage, contest, route, seconds, row.series(name))
    return row


def compare(
    stage: Stage, keys: Sequence[str], proxies: Sequence[Proxy], rounds: int, seconds: float
) -> Iterator[Row]:
    with ExitStack() as running:
        started = {proxy: running.enter_context(proxy.start(stage)) for proxy in proxies}
        for key in keys:
            contest = CONTESTS[key]
            routes = {proxy.name: route for proxy, route in started.items() if contest.admits(proxy)}
            row = Row(key, contest.title, contest.unit, [contest.target], compares=True)
            yield _hold(stage, contest, row, routes, rounds, seconds)


def large_policy(stage: Stage, rounds: int, seconds: float) -> Iterator[Row]:
    # "The same rate" cannot be told more finely than rounds differ.
    row = Row("large-policy", "New tunnels by policy size", "per s", [Target(LARGE, "at least", 0.9, SMALL)])
    with egressguard(stage) as small, egressguard(stage, 100_000) as large:
        yield _hold(stage, CONTESTS["tunnels"], row, {SMALL: small, LARGE: large}, rounds, seconds)
