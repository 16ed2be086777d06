"""Promises that hold under load: reloads, and upload limits."""

import time
from collections.abc import Iterator

from bench.memory import CARRIERS
from bench.proxies import GUARD, filler, policy, route_of, running_guard
from bench.results import WORST, Row, Target
from bench.stage import ECHO, GIB, LIMITED_HOST, TLS, Stage
from tests.lab import wire
from tests.lab.guard import Guard

_BYSTANDERS = 1000


def _save_and_wait(guard: Guard, text: str) -> float:
    """Seconds from the save until the log says that it is in force."""
    with guard.log_file.open("rb") as log:
        log.seek(0, 2)
        guard.write_policy(text)
        saved = time.monotonic()
        wire.wait_for(lambda: b'"result":"loaded"' in log.read(), 120, "the policy to load")
        return time.monotonic() - saved


def reload_stall(stage: Stage, rounds: int) -> Iterator[Row]:
    target = Target(GUARD, "at most", 100, every_round=True)
    row = Row("reload-stall", "Longest stall of a tunnel while 100,000 entries reload", "ms", [target])
    with running_guard(stage, policy(100_000)) as guard:
        bystanders = stage.start("idle", route_of(guard), ECHO, size=_BYSTANDERS)
        bystanders.ready()
        for series in range(1, min(rounds, 3) + 1):
            text = policy(100_000, series)
            ping = stage.start("ping", route_of(guard), ECHO)
            ping.ready()
            _save_and_wait(guard, text)
            # The old policy is freed, and open tunnels are judged again, after the record is written.
            time.sleep(1)
            outcome = ping.finish()
            row.series(GUARD).add(outcome.longest_us / 1000, outcome.failed)
        row.series(GUARD).failed += bystanders.finish().failed
    yield row


def reload_delay(stage: Stage, rounds: int) -> Iterator[Row]:
    target = Target(GUARD, "at most", 2, every_round=True)
    row = Row("reload-delay", "From saving 10,000 entries until they apply", "s", [target])
    with running_guard(stage, policy(10_000)) as guard:
        for series in range(1, rounds + 1):
            seconds = _save_and_wait(guard, policy(10_000, series))
            still_open = guard.connect(f"{filler(1, series - 1)[0]}:{TLS}").reason != "host_not_allowed"
            row.series(GUARD).add(seconds, still_open)
    yield row


def upload_limit(stage: Stage) -> Iterator[Row]:
    delivered = Row(
        "upload-limit",
        "Delivered by 20 parallel uploads against a 1 MB limit",
        "KB",
        [Target(WORST, "at most", 1000)],
    )
    whole = Row(
        "upload-limit-download",
        "Intact part of a 1 GiB download beside them",
        "%",
        [Target(WORST, "at least", 100)],
    )
    for carrier, column in CARRIERS.items():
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
