"""Where each proxy's processor time goes: python -m bench.processor_time [GUARD_PROGRAM]"""

import os
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from bench import processes, proxies
from bench.rates import CONTESTS, Contest
from bench.stage import Build, Route, Stage, open_stage

ROUNDS = 5
# Long enough for the uncounted lead-in not to matter.
SECONDS = 2
ROWS = {
    "throughput": "MB",
    "tunnels": "tunnel",
    "setup": "tunnel",
    "http": "request",
    "decrypted-requests": "request",
    "http2": "request",
}


def _turn(stage: Stage, contest: Contest, route: Route) -> list[float]:
    before = processes.own_and_kernel_seconds(route.pid)
    outcome = contest.load(stage, route, SECONDS)
    if outcome.failed:
        raise SystemExit(f"{contest.title}: {outcome.failed} failed")
    units = outcome.bytes / 1e6 if contest.unit == "MB/s" else outcome.done
    after = processes.own_and_kernel_seconds(route.pid)
    return [(now - then) * 1e6 / units for then, now in zip(before, after, strict=True)]


def main() -> None:
    program = Path(sys.argv[1]).absolute() if sys.argv[1:] else Build.program
    wanted = (proxies.GUARD, proxies.NGINX, proxies.SQUID)
    with open_stage(Build(program, len(os.sched_getaffinity(0)))) as stage, ExitStack() as running:
        routes = {
            each: running.enter_context(each.start(stage)) for each in proxies.BUILT_IN if each.name in wanted
        }
        for key, unit in ROWS.items():
            contest = CONTESTS[key]
            players = {proxy.name: route for proxy, route in routes.items() if contest.admits(proxy)}
            rounds = [[_turn(stage, contest, route) for route in players.values()] for _ in range(ROUNDS)]
            for name, turns in zip(players, zip(*rounds, strict=True), strict=True):
                own, kernel = map(statistics.median, zip(*turns, strict=True))
                print(f"{key}, {name}: {own:.0f} µs own code, {kernel:.0f} µs kernel, each {unit}")


if __name__ == "__main__":
    main()
