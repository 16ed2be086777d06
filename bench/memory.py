"""Memory for idle tunnels, and for large bodies behind a slow reader."""

import itertools
import resource
import subprocess
from collections.abc import Iterator, Sequence

from bench import processes
from bench.proxies import GUARD, NO_PROXY, Proxy, policy, route_of, running_guard
from bench.results import Row, Target
from bench.stage import DECRYPTED_HOST, ECHO, HOST, HTTP, OPAQUE, TLS, Stage, need
from tests.lab import network

GIB = 1024**3
CARRIERS = {"serve": "serve", "mitmdump": "addon"}
_WAYS = {"tunnel": (OPAQUE, HOST), "plain HTTP": (HTTP, HOST), "decrypted": (TLS, DECRYPTED_HOST)}
_SPARE_FILES = 200
_HTTP2_PORT = 7443
_LONGEST_OPENING_SECONDS = 25


def tunnels_that_fit() -> int:
    return min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES) // 2)


def idle_tunnels(stage: Stage, proxies: Sequence[Proxy]) -> Iterator[Row]:
    """Each proxy is started afresh: one that has been under load has free memory to reuse."""
    wanted = tunnels_that_fit()
    held = Row("idle-held", "Idle tunnels held", "", [Target(GUARD, "at least", wanted)], compares=True)
    each = Row("idle", "Memory for each idle tunnel", "KB", [Target(GUARD, "at most", 4)], compares=True)
    base = Row("idle-base", "Memory before any tunnel", "MB", [Target(GUARD, "at most", 90)], compares=True)
    for proxy in proxies:
        if proxy.name == NO_PROXY:
            continue
        with proxy.start(stage) as route:
            before = processes.resident_bytes(route.pid)
            job = stage.start("idle", route, ECHO, size=wanted, seconds=_LONGEST_OPENING_SECONDS)
            count = job.ready()
            added = processes.resident_bytes(route.pid) - before
            failed = job.finish().failed
        held.series(proxy.name).add(count, failed)
        each.series(proxy.name).add(added / max(1, count) / 1e3, failed)
        base.series(proxy.name).add(before / 1e6)
    yield from (held, each, base)


def http2_bodies(stage: Stage) -> Iterator[Row]:
    """curl and nghttpd, since the native load generator has no HTTP/2."""
    row, folder = Row("bodies-http2", "Memory added by 1 GiB over HTTP/2", "MB"), stage.new_folder()
    with (folder / "large").open("wb") as file:
        file.truncate(GIB)
    (folder / "small").touch()
    url = f"https://{DECRYPTED_HOST}:{_HTTP2_PORT}"
    jobs = {"download": [f"{url}/large"], "upload": ["-T", folder / "large", f"{url}/small"]}
    command = [
        need("nghttpd", "nghttp2-server"),
        "-d",
        folder,
        str(_HTTP2_PORT),
        *[stage.folder / "origin.pem"] * 2,
    ]
    with network.world():
        server = subprocess.Popen(command)
    try:
        for (carrier, carrier_name), (job, arguments) in itertools.product(CARRIERS.items(), jobs.items()):
            row.targets.append(Target(column := f"{job}, {carrier_name}", "under", 20))
            text = f"allow: [{{host: {DECRYPTED_HOST}, ports: [{_HTTP2_PORT}], inspect: true}}]"
            with running_guard(stage, text, carrier) as guard:
                processes.reset_peak(guard.process.pid)
                before = processes.resident_bytes(guard.process.pid)
                curl = [
                    "curl",
                    "-sS",
                    "-o",
                    "/dev/null",
                    "-w",
                    f"%{{http_version}} %{{size_{job}}}",
                    *arguments,
                ]
                said = subprocess.run(
                    curl, env=guard.client_environment(), capture_output=True, text=True
                ).stdout
                added = processes.peak_bytes(guard.process.pid) - before
            row.series(column).add(added / 1e6, said != f"2 {GIB}")
    finally:
        server.kill()
        server.wait()
    yield row


def large_bodies(stage: Stage) -> Iterator[Row]:
    for job in ("download", "upload"):
        row = Row(f"bodies-{job}", f"Memory added by a 1 GiB {job}", "MB")
        for carrier, carrier_name in CARRIERS.items():
            for way, destination in _WAYS.items():
                column = f"{way}, {carrier_name}"
                row.targets.append(Target(column, "under", 20))
                with running_guard(stage, policy(), carrier) as guard:
                    route = route_of(guard)
                    processes.reset_peak(route.pid)
                    before = processes.resident_bytes(route.pid)
                    outcome = stage.run(job, route, *destination, size=GIB, path="/slow")
                    row.series(column).add((processes.peak_bytes(route.pid) - before) / 1e6, outcome.failed)
        yield row
