"""Memory for idle tunnels, and for large bodies behind a slow reader."""

import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

from bench import processes
from bench.proxies import GUARD, NO_PROXY, Proxy, policy, route_of, running_guard
from bench.results import WORST, Row, Target
from bench.stage import DECRYPTED_HOST, ECHO, GIB, HOST, HTTP, HTTP2, OPAQUE, TLS, Stage, need
from tests.lab.guard import Guard

CARRIERS = {"serve": "serve", "mitmdump": "addon"}
_WAYS = {"tunnelled": (OPAQUE, HOST), "plain": (HTTP, HOST), "decrypted": (TLS, DECRYPTED_HOST)}
_SPARE_FILES = 200
_LONGEST_OPENING_SECONDS = 20


def idle_tunnels(stage: Stage, proxies: Sequence[Proxy]) -> Iterator[Row]:
    """Each proxy is started afresh: one that has been under load has free memory to reuse."""
    wanted = min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES) // 2)
    held = Row("idle-held", "Idle tunnels held", "", [Target(GUARD, "at least", wanted)])
    each = Row("idle", "Memory for each idle tunnel", "KB", [Target(GUARD, "at most", 4)], compares=True)
    base = Row("idle-base", "Memory before any tunnel", "MB", compares=True)
    single = Row("idle-single", "Memory before any tunnel, one worker", "MB", [Target(GUARD, "at most", 90)])
    for proxy in proxies:
        if proxy.name == NO_PROXY:
            continue
        with proxy.start(stage) as route:
            processes.wait_until_quiet(route.pid)
            before = processes.proportional_bytes(route.pid)
            job = stage.start("idle", route, ECHO, size=wanted, seconds=_LONGEST_OPENING_SECONDS)
            count = job.ready()
            added = processes.proportional_bytes(route.pid) - before
            failed = job.finish().failed
        held.series(proxy.name).add(count, failed)
        each.series(proxy.name).add(added / max(1, count) / 1e3, failed)
        base.series(proxy.name).add(before / 1e6)
    with running_guard(stage, policy()) as guard:
        single.series(GUARD).add(processes.proportional_bytes(guard.process.pid) / 1e6)
    yield from (each, base, held, single)


def _worst_peak(stage: Stage, key: str, title: str, transfers: dict[str, Callable[[Guard], int]]) -> Row:
    """Each transfer has a fresh guard, and returns its failures."""
    row = Row(key, title, "MB", [Target(WORST, "under", 20)])
    for (carrier, carrier_name), (name, transfer) in product(CARRIERS.items(), transfers.items()):
        with running_guard(stage, policy(), carrier) as guard:
            processes.reset_peak(pid := guard.process.pid)
            before, code = processes.resident_bytes(pid), processes.file_bytes(pid)
            failed = transfer(guard)
            # A forked worker maps the libraries' pages again as it first runs them, which takes no memory.
            before += processes.file_bytes(pid) - code
            row.series(f"{name}, {carrier_name}").add((processes.peak_bytes(pid) - before) / 1e6, failed)
    return row


def large_bodies(stage: Stage) -> Iterator[Row]:
    def transfer(job: str, way: str, guard: Guard) -> int:
        return stage.run(job, route_of(guard), *_WAYS[way], size=GIB, path="/slow").failed

    transfers = {
        f"{way} {job}": partial(transfer, job, way) for way in _WAYS for job in ("download", "upload")
    }
    yield _worst_peak(stage, "bodies", "Memory added by a 1 GiB body", transfers)


def http2_bodies(stage: Stage) -> Iterator[Row]:
    """With curl, since the native load generator has no HTTP/2."""
    url, large = f"https://{DECRYPTED_HOST}:{HTTP2}", stage.new_folder() / "large"
    with large.open("wb") as file:
        file.truncate(GIB)
    jobs = {"download": [f"{url}/large"], "upload": ["-X", "POST", "-T", large, f"{url}/small"]}

    def transfer(job: str, guard: Guard) -> int:
        report = f"%{{http_version}} %{{http_code}} %{{size_{job}}}"
        curl = [need("curl", "curl"), "-sS", "--max-time", "300", "-o", "/dev/null", "-w", report]
        done = subprocess.run([*curl, *jobs[job]], env=guard.client_environment(), capture_output=True)
        return done.stdout != b"2 200 %d" % GIB

    transfers = {job: partial(transfer, job) for job in jobs}
    yield _worst_peak(stage, "bodies-http2", "The same over HTTP/2", transfers)
