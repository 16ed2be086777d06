"""The rows that have no peer: decisions, reloads, upload limits and the start of a jail."""

import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from functools import partial

from bench.memory import CARRIERS, GIB
from bench.proxies import filler, policy, route_of, running_guard
from bench.rates import LARGE, SMALL
from bench.results import Row, Target
from bench.stage import ECHO, HOST, LIMITED_HOST, REFUSED_HOST, TLS, Stage
from egressguard.config.loading import policy_from
from egressguard.policy.decision import Request, judge_name
from egressguard.policy.hosts import read_host
from egressguard.policy.model import Scope
from tests.lab import wire
from tests.lab.guard import BIN, Guard, clean_environment

_ONLY = "egressguard"
_QUESTIONS = 10_000
_BYSTANDERS = 1000
_SLOW_ROUNDS = 3


def _decide(scope: Scope, requests: list[Request]) -> int:
    return sum(judge_name(scope, request, 0).passes for request in requests)


def decision_cost(_stage: Stage, rounds: int) -> Iterator[Row]:
    row = Row("decision", "One decision", "µs", [Target(LARGE, "at most", 2, SMALL)])
    work = {}
    for column, entries in ((SMALL, 10), (LARGE, 100_000)):
        # Spread over the whole list, so that the processor's cache cannot hide its size.
        listed = [*filler(entries - 2), HOST]
        names = [listed[number * 7919 % len(listed)] for number in range(_QUESTIONS // 2)]
        names += [f"host{number}.{REFUSED_HOST}" for number in range(_QUESTIONS // 2)]
        scope = policy_from(policy(entries).encode(), column).scope()
        work[column] = partial(_decide, scope, [Request(read_host(name), TLS) for name in names])
    for _ in range(rounds):
        for column, decide in work.items():
            wrong = abs(decide() - _QUESTIONS // 2)
            seconds = timeit.timeit(decide, timer=time.process_time, number=5)
            row.series(column).add(seconds / 5 / _QUESTIONS * 1e6, wrong)
    yield row


def _save_and_wait(guard: Guard, text: str) -> float:
    """Seconds from the save until the log says that it is in force."""
    with guard.log_file.open("rb") as log:
        log.seek(0, 2)
        guard.write_policy(text)
        saved = time.monotonic()
        wire.wait_for(lambda: b'"result":"loaded"' in log.read(), 120, "the policy to load")
        return time.monotonic() - saved


def reload_stall(stage: Stage, rounds: int) -> Iterator[Row]:
    target = Target(_ONLY, "at most", 100, every_round=True)
    row = Row("reload-stall", "Longest stall of a tunnel while 100,000 entries reload", "ms", [target])
    with running_guard(stage, policy(100_000)) as guard:
        bystanders = stage.start("idle", route_of(guard), ECHO, size=_BYSTANDERS)
        bystanders.ready()
        for series in range(1, min(rounds, _SLOW_ROUNDS) + 1):
            text = policy(100_000, series)
            ping = stage.start("ping", route_of(guard), ECHO)
            ping.ready()
            _save_and_wait(guard, text)
            # The old policy is freed, and open tunnels are judged again, after the record is written.
            time.sleep(1)
            outcome = ping.finish()
            row.series(_ONLY).add(outcome.longest_us / 1000, outcome.failed)
        row.series(_ONLY).failed += bystanders.finish().failed
    yield row


def reload_delay(stage: Stage, rounds: int) -> Iterator[Row]:
    target = Target(_ONLY, "at most", 2, every_round=True)
    row = Row("reload-delay", "From saving 10,000 entries until they apply", "s", [target])
    with running_guard(stage, policy(10_000)) as guard:
        for series in range(1, rounds + 1):
            seconds = _save_and_wait(guard, policy(10_000, series))
            still_open = guard.connect(f"{filler(1, series - 1)[0]}:{TLS}").reason != "host_not_allowed"
            row.series(_ONLY).add(seconds, still_open)
    yield row


def upload_limit(stage: Stage, _rounds: int) -> Iterator[Row]:
    delivered = Row("upload-limit", "Delivered by 20 parallel uploads against a 1 MB limit", "KB")
    whole = Row("upload-limit-download", "Intact part of a 1 GiB download beside them", "%")
    for carrier, column in CARRIERS.items():
        delivered.targets.append(Target(column, "at most", 1000))
        whole.targets.append(Target(column, "at least", 100))
        text = f"allow: [{{host: {LIMITED_HOST}, upload_limit: 1MB/hour}}]"
        with running_guard(stage, text, carrier) as guard:
            way = (route_of(guard), TLS, LIMITED_HOST)
            before = stage.received()
            download = stage.start("download", *way, size=GIB)
            download.ready()
            stage.run("upload", *way, clients=20, size=1_000_000, path="/upload")
            outcome = download.finish()
            arrived = stage.received() - before
        # If nothing arrived, it was not the limit that stopped them.
        delivered.series(column).add(arrived / 1000, not arrived)
        whole.series(column).add(100 * outcome.bytes / GIB, outcome.failed)
    yield from (delivered, whole)


def jail_start(stage: Stage, rounds: int) -> Iterator[Row]:
    row = Row("run", "`egressguard run -- true`", "s", [Target(_ONLY, "under", 1.5)])
    home, work = stage.new_folder(), stage.new_folder()
    for _ in range(rounds):
        began = time.monotonic()
        result = subprocess.run(
            [BIN / "egressguard", "run", "--allow", HOST, "--", "true"],
            cwd=work,
            env=clean_environment(home),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        row.series(_ONLY).add(time.monotonic() - began, result.returncode != 0)
        if result.returncode:
            print(result.stderr[-1000:], file=sys.stderr)
    yield row
