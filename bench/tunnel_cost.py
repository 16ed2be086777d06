"""Where a proxy's processor time goes for each new tunnel: python -m bench.tunnel_cost"""

import os
import statistics
from contextlib import ExitStack
from pathlib import Path

from bench import proxies
from bench.rates import CLIENTS
from bench.stage import ECHO, Route, Stage, open_stage

ROUNDS = 7
SECONDS = 2


def _microseconds_used(pid: int) -> list[float]:
    """In the process's own code, and in the kernel."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return [int(ticks) * 1e6 / os.sysconf("SC_CLK_TCK") for ticks in fields[11:13]]


def _turn(stage: Stage, route: Route) -> list[float]:
    before = _microseconds_used(route.pid)
    outcome = stage.run("tunnels", route, ECHO, clients=CLIENTS, seconds=SECONDS)
    if outcome.failed:
        raise SystemExit(f"{outcome.failed} tunnels failed")
    return [
        (now - then) / outcome.done for then, now in zip(before, _microseconds_used(route.pid), strict=True)
    ]


def main() -> None:
    with open_stage() as stage, ExitStack() as running:
        starts = {proxies.GUARD: proxies.egressguard, proxies.SQUID: proxies.squid}
        routes = {name: running.enter_context(start(stage)) for name, start in starts.items()}
        rounds = [{name: _turn(stage, route) for name, route in routes.items()} for _ in range(ROUNDS)]
    for name in routes:
        own, kernel = map(statistics.median, zip(*(turns[name] for turns in rounds), strict=True))
        print(f"{name}: {own:.0f} µs in its own code and {kernel:.0f} µs in the kernel for each tunnel")


if __name__ == "__main__":
    main()
