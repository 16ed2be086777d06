"""A hostile neighbour beside a well-behaved client: `make soak` ends with it, or python -m bench.neighbour.

The guard has 1,024 descriptors. The neighbour is a process of its own that keeps all of these going at once:
dials to silent addresses, look-ups that get no answer, silent connections, decrypted downloads that it never
reads, paths that are slow to match, and long names under an upload limit.
"""

import itertools
import multiprocessing
import socket
import ssl
import statistics
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from bench import processes
from bench.soak_checks import Check
from bench.stage import seal
from tests.lab import dns_server, network, wire
from tests.lab.guard import CARRIERS, Guard
from tests.lab.lab import HELLO, Lab

_SILENT = [f"11.0.3.{last}" for last in range(1, 6)]
_SLOW_PATH = "/x;y/%2541/b\\c" + "/a" * 4000 + "/z.whl"
_UNANSWERED = [f"n{number}.{zone}.test" for number in range(200) for zone in ("one", "two")]
_PATTERNS = ", ".join(
    f'"/**/*.{ending}"' for ending in ("whl", "gz", "zip", "egg", "txt", "a", "b", "c", "d", "e")
)
_PAUSE_SECONDS = 0.01


def _policy(*more: str) -> str:
    entries = [
        *("good.test", "silent.test", '"*.one.test"', '"*.two.test"', '"*.fresh.test"', *more),
        f"{{host: read.test, paths: [/bytes/*, {_PATTERNS}]}}",
        '{host: "*.metered.test", upload_limit: 1KB/hour}',
    ]
    clients = "hostile: {from: [127.0.1.0/24]}, calm: {from: [127.0.0.1]}"
    clients += f", agent: {{token_sha256: {'ab' * 32}}}"
    return f"{{allow: [{', '.join(entries)}], clients: {{{clients}}}}}"


def _misbehave(port: int, ca: Path, seconds: float) -> None:
    until, trust = time.monotonic() + seconds, ssl.create_default_context(cafile=ca)
    names, numbers = itertools.cycle(_UNANSWERED), itertools.count()

    def opened(target: str | None = None) -> socket.socket:
        sock = socket.create_connection(("127.0.0.1", port), 5, ("127.0.1.7", 0))
        if target:
            sock.sendall(wire.head("CONNECT", f"{target}:443", None))
        return sock

    def decrypted(path: str) -> socket.socket:
        sock = opened("read.test")
        wire.read_reply(sock, "CONNECT")
        sock = trust.wrap_socket(sock, server_hostname="read.test")
        sock.sendall(wire.head("GET", path, "read.test"))
        return sock

    def slow_path() -> socket.socket:
        wire.read_reply(sock := decrypted(_SLOW_PATH))
        return sock

    def keep(count: int, make: Callable[[], socket.socket], pause: float) -> None:
        """Holds `count` of them, and then goes on replacing the oldest."""
        held: deque[socket.socket] = deque()
        while time.monotonic() < until:
            with suppress(OSError, HTTPException):
                held.append(make())
            if len(held) > count:
                held.popleft().close()
                time.sleep(pause)

    # Together, somewhat more than its share of the connections.
    jobs = [
        (70, lambda: opened("silent.test"), 0.15),
        (130, lambda: opened(next(names)), 0.08),
        (30, opened, 0.1),
        (90, lambda: decrypted(f"/bytes/{10**11}"), 0.5),
        (1, slow_path, 0.05),
        (5, lambda: opened(f"{'x' * 60}.{'y' * 60}.n{next(numbers)}.metered.test"), 0.02),
    ]
    threads = [threading.Thread(target=keep, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _set_ups(guard: Guard, seconds: float) -> tuple[float, int, int]:
    """The slowest 1% of times from connect to the answer to CONNECT, their number, and the failures."""
    until, times, failures = time.monotonic() + seconds, [], 0
    while time.monotonic() < until:
        # One in ten needs a look-up, and one in fifty also fetches over TLS.
        host = "good.test" if len(times) % 10 else f"n{time.monotonic_ns()}.fresh.test"
        try:
            began = time.perf_counter()
            guard.tunnel(f"{host}:443")
            times.append(time.perf_counter() - began)
            failures += len(times) % 50 == 0 and guard.fetch("https://good.test/").body != HELLO
        except (AssertionError, OSError, HTTPException):
            failures += 1
        guard.close_sockets()
        time.sleep(_PAUSE_SECONDS)
    return statistics.quantiles(times, n=100)[-1], len(times), failures


def hostile_neighbour(lab: Lab, folder: Path, carrier: str, seconds: float = 20) -> Iterator[Check]:
    lab.dns.records.update(dict.fromkeys(_UNANSWERED, dns_server.SILENCE) | {"silent.test": _SILENT})
    guard = Guard(lab, folder, _policy("doomed.test"), carrier, wrapper=["prlimit", "--nofile=1024:1024"])
    arguments = (guard.port, guard.bundle.with_name("ca.pem"), seconds + 20)
    neighbour = multiprocessing.get_context("spawn").Process(target=_misbehave, args=arguments)
    try:
        guard.start()
        quiet, _, _ = _set_ups(guard, seconds)
        before = processes.resident_bytes(guard.process.pid)
        with network.dropping(_SILENT):
            neighbour.start()
            time.sleep(8)
            busy, count, failures = _set_ups(guard, seconds)
            held = guard.metric("egressguard_open_connections")
            added = processes.resident_bytes(guard.process.pid) - before
            doomed = guard.tls("doomed.test:443")
            guard.write_policy(_policy())
            saved = time.monotonic()
            wire.read_to_end(doomed)
            revoked = time.monotonic() - saved
        refused = guard.metric("egressguard_decisions_total", client="hostile", reason="too_many_connections")
    finally:
        if neighbour.pid:
            neighbour.kill()
        guard.stop()
    pressure = f"it held {held:.0f} connections and {added / 1e6:.0f} MB, and was refused {refused:.0f} more"
    yield Check("the neighbour used up its share", refused > 0, pressure)
    yield Check("the well-behaved client had no failure", not failures, f"{failures} in {count:,} set-ups")
    times = f"{busy * 1e3:.1f} ms against {quiet * 1e3:.1f} ms, {busy / quiet:.1f} times"
    yield Check("its slowest 1% of set-ups stay within ten times their quiet time", busy <= 10 * quiet, times)
    yield Check("a revocation lands within 2 s", revoked <= 2, f"{revoked:.2f} s")


if __name__ == "__main__":
    if (carrier := sys.argv[1] if sys.argv[1:] else "serve") not in CARRIERS:
        sys.exit(f"usage: python -m bench.neighbour [{'|'.join(CARRIERS)}]")
    seal()
    with tempfile.TemporaryDirectory() as name:
        checks = list(hostile_neighbour(Lab(Path(name)), Path(name), carrier))
    print(*checks, sep="\n")
    sys.exit(not all(check.passed for check in checks))
