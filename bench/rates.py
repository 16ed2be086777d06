"""The timed rows. In each of many short rounds every proxy takes a turn, so that drift falls on all alike."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from bench import processes
from bench.proxies import GUARD, MITMDUMP, NGINX, SQUID, Proxy, egressguard, policy, route_of, running_guard
from bench.results import Row, Target, turns
from bench.stage import (
    ANSWER_SIZE,
    DECRYPTED_HOST,
    ECHO,
    HOST,
    HTTP,
    OPAQUE,
    REFUSED_HOST,
    RESOLVED_HOST,
    TLS,
    Outcome,
    Route,
    Stage,
)

CLIENTS = 16
LARGE, SMALL = "100,000 entries", "10 entries"
# Seconds before the clock starts: of a proxy's first turn in a row, and of every turn.
_WARM_UP, _LEAD_IN = 0.3, 0.05
_AS_SQUID = Target(GUARD, "at least", 1, SQUID)

type Load = Callable[[Stage, Route, float], Outcome]


@dataclass(frozen=True)
class Contest:
    title: str
    unit: str
    load: Load
    target: Target | None
    admits: Callable[[Proxy], bool] = lambda _: True
    # Whether the slowest 1% get a row too.
    has_tail: bool = False

    def figure(self, outcome: Outcome) -> float:
        if self.unit == "µs":
            return outcome.median_us
        return (outcome.bytes / 1e6 if self.unit == "MB/s" else outcome.done) / outcome.seconds


def job(name: str, *destination: object, **settings: object) -> Load:
    return lambda stage, route, seconds: stage.run(
        name, route, *destination, seconds=seconds, lead_in=_LEAD_IN, **settings
    )


def _http2(stage: Stage, route: Route, seconds: float) -> Outcome:
    # h2load makes its handshakes during the lead-in.
    return stage.h2load(route, clients=4, streams=CLIENTS // 4, seconds=seconds, lead_in=3 * _LEAD_IN)


def _events(host: str) -> Load:
    def load(stage: Stage, route: Route, seconds: float) -> Outcome:
        # At a set pace, 50 MB/s in all. Flat out, a faster proxy would be given more to carry.
        pace = {"clients": 4, "size": 1_000_000, "interval": 0.08, "seconds": seconds + _LEAD_IN}
        downloads = stage.start("requests", route, TLS, host, **pace)
        outcome = job("events", TLS, host)(stage, route, seconds)
        outcome.failed += downloads.finish().failed
        return outcome

    return load


def _decrypts(proxy: Proxy) -> bool:
    return proxy.decrypts


def _decrypts_events(proxy: Proxy) -> bool:
    """mitmdump holds a body back until it is large."""
    return proxy.decrypts and proxy.name != MITMDUMP


_SMALL_ANSWERS = {"clients": CLIENTS, "size": ANSWER_SIZE}
_DECRYPTED = (TLS, DECRYPTED_HOST)
_DECRYPTED_REQUESTS = job("requests", *_DECRYPTED, **_SMALL_ANSWERS)
_HTTP1 = "the guard's HTTP/1"
CONTESTS = {
    "throughput": Contest(
        "Throughput of one tunnel", "MB/s", job("stream", OPAQUE), Target(GUARD, "at least", 1.8, NGINX)
    ),
    "tunnels": Contest(
        "New tunnels", "per s", job("tunnels", ECHO, clients=CLIENTS), Target(GUARD, "at least", 0.8, NGINX)
    ),
    "dns": Contest(
        "New tunnels to a name from DNS", "per s", job("tunnels", ECHO, RESOLVED_HOST, clients=CLIENTS), None
    ),
    "setup": Contest(
        "Time to set up one tunnel", "µs", job("tunnels", ECHO), Target(GUARD, "at most", 1.5, NGINX)
    ),
    "refusals": Contest(
        "Refusals",
        "per s",
        job("refusals", TLS, REFUSED_HOST, clients=CLIENTS),
        None,
        lambda p: p.refuses,
    ),
    "http": Contest(
        "Plain HTTP requests",
        "per s",
        job("requests", HTTP, **_SMALL_ANSWERS),
        Target(GUARD, "at least", 1.2, SQUID),
    ),
    "decrypted-requests": Contest(
        "Decrypted requests", "per s", _DECRYPTED_REQUESTS, Target(GUARD, "at least", 1.1, SQUID), _decrypts
    ),
    "decrypted-connections": Contest(
        "New decrypted connections",
        "per s",
        job("visits", *_DECRYPTED, **_SMALL_ANSWERS),
        _AS_SQUID,
        _decrypts,
    ),
    "decrypted-throughput": Contest(
        "Decrypted throughput", "MB/s", job("stream", *_DECRYPTED), _AS_SQUID, _decrypts
    ),
    "http2": Contest("Decrypted HTTP/2 requests", "per s", _http2, None, lambda proxy: proxy.speaks_http2),
    "events": Contest("Delay of a tunnelled event", "µs", _events(HOST), None, has_tail=True),
    "decrypted-events": Contest(
        "Delay of a decrypted event", "µs", _events(DECRYPTED_HOST), None, _decrypts_events, has_tail=True
    ),
}


def timed_turns(
    stage: Stage, players: Mapping[str, tuple[Load, Route]], rounds: int, seconds: float
) -> Iterator[tuple[str, Outcome, float]]:
    """Each turn's player, its outcome, and the cores that the proxy kept busy."""

    def play(name: str, seconds: float) -> tuple[Outcome, float]:
        load, route = players[name]
        if not route.pid:
            return load(stage, route, seconds), 0
        busy, began = processes.cpu_seconds(route.pid), time.monotonic()
        outcome = load(stage, route, seconds)
        # Closing connections and writing their records must not take a core from the next player.
        processes.wait_until_quiet(route.pid)
        return outcome, round((processes.cpu_seconds(route.pid) - busy) / (time.monotonic() - began), 2)

    early_failures = {name: play(name, _WARM_UP)[0].failed for name in players}
    for name in turns(players, rounds):
        outcome, cores = play(name, seconds)
        outcome.failed += early_failures.pop(name, 0)
        yield name, outcome, cores


def compare(
    stage: Stage, key: str, routes: Mapping[Proxy, Route], rounds: int, seconds: float
) -> Iterator[Row]:
    contest = CONTESTS[key]
    players = {proxy.name: (contest.load, route) for proxy, route in routes.items() if contest.admits(proxy)}
    row = Row(key, contest.title, contest.unit, [contest.target] if contest.target else [], compares=True)
    tail = Row(f"{key}-tail", f"{contest.title}, slowest 1%", "µs", compares=True)
    # The columns keep this order, whoever plays first.
    for name in players:
        row.series(name), tail.series(name)
    for name, outcome, cores in timed_turns(stage, players, rounds, seconds):
        row.series(name).add(contest.figure(outcome), outcome.failed)
        row.series(name).cores.append(cores)
        tail.series(name).add(outcome.slowest_percent_us)
    yield from (row, tail) if contest.has_tail else (row,)


def http2_against_http1(stage: Stage, rounds: int, seconds: float) -> Iterator[Row]:
    row = Row("http2-share", "Decrypted HTTP/2 requests", "per s", [Target(GUARD, "at least", 0.7, _HTTP1)])
    with egressguard(stage) as route:
        players = {GUARD: (_http2, route), _HTTP1: (_DECRYPTED_REQUESTS, route)}
        for name, outcome, _ in timed_turns(stage, players, rounds, seconds):
            row.series(name).add(outcome.done / outcome.seconds, outcome.failed)
    yield row


def large_policy(stage: Stage, rounds: int, seconds: float) -> Iterator[Row]:
    # "The same rate" cannot be told more finely than rounds differ.
    row = Row("large-policy", f"New tunnels with {LARGE}", "per s", [Target(LARGE, "at least", 0.9, SMALL)])
    contest = CONTESTS["tunnels"]
    with running_guard(stage, policy()) as small, running_guard(stage, policy(100_000)) as large:
        players = {SMALL: (contest.load, route_of(small)), LARGE: (contest.load, route_of(large))}
        for name, outcome, _ in timed_turns(stage, players, rounds, seconds):
            row.series(name).add(contest.figure(outcome), outcome.failed)
    yield row
