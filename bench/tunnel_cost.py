"""Where a proxy's processor time goes for each new tunnel: python -m bench.tunnel_cost [GUARD_PROGRAM]"""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from bench import processes, proxies
from bench.rates import CLIENTS
from bench.stage import ECHO, Build, Route, Stage, open_stage

ROUNDS = 7
SECONDS = 2


def _microseconds_used(pid: int) -> list[float]:
    return [seconds * 1e6 for seconds in processes.own_and_kernel_seconds(pid)]


def _turn(stage: Stage, route: Route) -> list[float]:
    before = _microseconds_used(route.pid)
    outcome = stage.run("tunnels", route, ECHO, clients=CLIENTS, seconds=SECONDS)
    if outcome.failed:
        raise SystemExit(f"{outcome.failed} tunnels failed")
    return [
        (now - then) / outcome.done for then, now in zip(before, _microseconds_used(route.pid), strict=True)
    ]


def main() -> None:
    with open_stage(Build(*map(Path, sys.argv[1:]))) as stage, ExitStack() as running:
        starts = {proxies.GUARD: proxies.egressguard, proxies.SQUID: proxies.squid}
        routes = {name: running.enter_context(start(stage)) for name, start in starts.items()}
        rounds = [{name: _turn(stage, route) for name, route in routes.items()} for _ in range(ROUNDS)]
    for name in routes:
        own, kernel = map(statistics.median, zip(*(turns[name] for turns in rounds), strict=True))
        print(f"{name}: {own:.0f} µs in its own code and {kernel:.0f} µs in the kernel for each tunnel")


if __name__ == "__main__":
    main()
