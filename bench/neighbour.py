"""A hostile neighbour beside a well-behaved client: `make soak` ends with it, or python -m bench.neighbour.

The guard has 1,024 descriptors, a hundred credentials and a command that is slow to give its secret. The
neighbour is a process of its own, which acts as several clients and keeps all of these going at once:

- dials to silent addresses, look-ups that get no answer, silent connections, and unread downloads
- paths that are slow to match, and long names under an upload limit

For the second half of the time it adds these, which keep every core of a small machine busy:

- a flood of refusals
- the costly messages of tests/lab/costly.py, also from a client that is past its rate limit
- requests to seventy hosts in turn, each with its own credential
- two sandboxes that open all the connections that they can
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
from functools import partial
from http.client import HTTPException
from multiprocessing.synchronize import Event
from pathlib import Path

from bench import processes
from bench.soak_checks import Check
from bench.stage import seal
from tests.lab import costly, dns_server, network, wire
from tests.lab.fleet import Issuer
from tests.lab.guard import CARRIERS, Guard
from tests.lab.lab import HELLO, Lab

_SILENT = [f"11.0.3.{last}" for last in range(1, 6)]
_SLOW_PATH = "/x;y/%2541/b\\c" + "/a" * 4000 + "/z.whl"
_UNANSWERED = [f"n{number}.{zone}.test" for number in range(200) for zone in ("one", "two")]
_PATTERNS = ", ".join(
    f'"/**/*.{ending}"' for ending in ("whl", "gz", "zip", "egg", "txt", "a", "b", "c", "d", "e")
)
_PAUSE_SECONDS = 0.01
_HOSTILE, _COSTLY, _LIMITED, _SANDBOXES = (f"127.0.1.{last}" for last in range(1, 5))
# What the costly messages and the sandboxes must meet, or the run has not tried them.
_REFUSALS = [
    *(("costly", reason) for reason in ("operation_not_allowed", "invalid_request", "connect_failure")),
    ("limited", "rate_limit_exceeded"),
    ("evals", "too_many_connections"),
]
_KEYED = {f"KEY_{number}": f"keyed{number}.test" for number in range(100)}
_SECRETS = {name: f"the-secret-of-{host}-0123" for name, host in _KEYED.items()} | {"KEY": costly.KEY}


def _policy(issuer: Issuer, *more: str) -> str:
    entries = [
        *("good.test", "silent.test", '"*.one.test"', '"*.two.test"', '"*.fresh.test"', *more),
        f"{{host: read.test, paths: [/bytes/*, {_PATTERNS}]}}",
        '{host: "*.metered.test", upload_limit: 1KB/hour}',
        '{host: slow.test, credential: {from_command: [sh, -c, "sleep 9; echo a-slow-secret"], ttl: 1s}}',
        *(f"{{host: {host}, credential: {{from_env: {name}}}}}" for name, host in _KEYED.items()),
        *costly.ENTRIES,
    ]
    clients = [
        "calm: {from: [127.0.0.1]}",
        f"hostile: {{from: [{_HOSTILE}]}}",
        f"costly: {{from: [{_COSTLY}]}}",
        f"limited: {{from: [{_LIMITED}], rate_limit: 1/hour}}",
        f"evals: {{signed_by: {issuer.file}}}",
    ]
    return f"{{allow: [{', '.join(entries)}], secrets: [], clients: {{{', '.join(clients)}}}}}"


def _misbehave(port: int, ca: Path, seconds: float, logins: list[dict[str, str]], be_costly: Event) -> None:
    until, trust = time.monotonic() + seconds, ssl.create_default_context(cafile=ca)
    names, numbers = itertools.cycle(_UNANSWERED), itertools.count()
    keyed = itertools.cycle(list(_KEYED.values())[:70])

    def opened(target: str | None = None, source: str = _HOSTILE, login: dict | None = None) -> socket.socket:
        sock = socket.create_connection(("127.0.0.1", port), 5, (source, 0))
        if target:
            sock.sendall(wire.head("CONNECT", f"{target}:443", None, login))
        return sock

    def decrypted(
        url: str, source: str = _HOSTILE, headers: dict | None = None, body: bytes = b""
    ) -> socket.socket:
        host, _, path = url.partition("/")
        wire.read_reply(sock := opened(host, source), "CONNECT")
        sock = trust.wrap_socket(sock, server_hostname=host)
        fields = {"Content-Length": len(body)} | (headers or {})
        sock.sendall(wire.head("POST" if body else "GET", f"/{path}", host, fields) + body)
        return sock

    def answered(
        url: str, source: str = _COSTLY, headers: dict | None = None, body: bytes = b""
    ) -> socket.socket:
        """Reads the answer to its end, and keeps none of it."""
        sock = decrypted(url, source, {"Connection": "close"} | (headers or {}), body)
        sock.settimeout(30)
        with suppress(OSError):
            while sock.recv(1 << 20):
                pass
        return sock

    def past_its_rate() -> socket.socket:
        body = costly.many_values()
        sock, fields = opened(None, _LIMITED), costly.GZIPPED_JSON | {"Content-Length": len(body)}
        sock.sendall(wire.head("POST", "http://llm.test/v1/messages", "llm.test", fields) + body)
        wire.read_reply(sock)
        return sock

    def keep(count: int, make: Callable[[], socket.socket], pause: float) -> None:
        """Holds `count` of them, and then goes on replacing the oldest."""
        held: deque[socket.socket] = deque()
        while time.monotonic() < until:
            with suppress(OSError, HTTPException):
                held.append(make())
            if len(held) > count:
                held.popleft().close()
            if len(held) >= count:
                time.sleep(pause)

    # Together, somewhat more than its share of the connections.
    jobs = [
        (70, lambda: opened("silent.test"), 0.15),
        (130, lambda: opened(next(names)), 0.08),
        (30, opened, 0.1),
        (90, lambda: decrypted(f"read.test/bytes/{10**11}"), 0.5),
        (0, lambda: answered(f"read.test{_SLOW_PATH}", _HOSTILE), 0.05),
        (5, lambda: opened(f"{'x' * 60}.{'y' * 60}.n{next(numbers)}.metered.test"), 0.02),
    ]
    costly_jobs = [
        (1, lambda: opened(f"n{next(numbers)}.unlisted.test", _COSTLY), 0.005),
        (0, lambda: answered("git.test/a/git-receive-pack", _COSTLY, costly.PUSH, costly.DASHES), 0.1),
        (0, lambda: answered("mcp.test/mcp", _COSTLY, costly.JSON, costly.LIST_TOOLS), 0.1),
        (0, lambda: answered("keyed.test/bomb"), 0.1),
        (0, lambda: answered("seen.test/", _COSTLY, costly.ZSTD, costly.zstd_bomb()), 0.1),
        # It leaves half a second after it has sent this one.
        (1, lambda: decrypted("seen.test/", _COSTLY, costly.ZSTD, costly.zstd_bomb()), 0.5),
        (
            0,
            lambda: answered("llm.test/v1/messages", _COSTLY, costly.GZIPPED_JSON, costly.many_values()),
            0.1,
        ),
        (0, past_its_rate, 0.02),
        (0, lambda: answered("slow.test/"), 0.1),
        (0, lambda: answered(f"{next(keyed)}/"), 0.05),
        *((60, partial(opened, "good.test", _SANDBOXES, login), 0.1) for login in logins),
    ]
    threads = [threading.Thread(target=keep, args=job) for job in jobs + costly_jobs]
    for thread in threads[: len(jobs)]:
        thread.start()
    be_costly.wait(seconds)
    for thread in threads[len(jobs) :]:
        thread.start()
    for thread in threads:
        thread.join()


def _set_ups(guard: Guard, seconds: float) -> tuple[float, int, int]:
    """The slowest 1% of times from connect to the answer to CONNECT, their number, and the failures."""
    until, times, failures = time.monotonic() + seconds, [], 0
    while time.monotonic() < until:
        # One in ten needs a look-up, and one in fifty also fetches over TLS and calls a model.
        host = "good.test" if len(times) % 10 else f"n{time.monotonic_ns()}.fresh.test"
        try:
            began = time.perf_counter()
            guard.tunnel(f"{host}:443")
            times.append(time.perf_counter() - began)
            if len(times) % 50 == 0:
                call = guard.fetch("https://llm.test/v1/messages", "POST", costly.JSON, b'{"messages": []}')
                failures += not call.body == guard.fetch("https://good.test/").body == HELLO
        except (AssertionError, OSError, HTTPException):
            failures += 1
        guard.close_sockets()
        time.sleep(_PAUSE_SECONDS)
    return statistics.quantiles(times, n=100)[-1], len(times), failures


def hostile_neighbour(lab: Lab, folder: Path, carrier: str, seconds: float = 20) -> Iterator[Check]:
    lab.dns.records.update(dict.fromkeys(_UNANSWERED, dns_server.SILENCE) | {"silent.test": _SILENT})
    lab.origin.routes |= costly.ROUTES
    issuer, few_files = Issuer(folder), ["prlimit", "--nofile=1024:1024"]
    guard = Guard(lab, folder, _policy(issuer, "doomed.test"), carrier, env=_SECRETS, wrapper=few_files)
    logins = [issuer.login(sandbox) for sandbox in ("one", "two")]
    spawning = multiprocessing.get_context("spawn")
    be_costly = spawning.Event()
    arguments = (guard.port, guard.bundle.with_name("ca.pem"), 2 * seconds + 20, logins, be_costly)
    neighbour = spawning.Process(target=_misbehave, args=arguments)
    try:
        guard.start()
        quiet, _, _ = _set_ups(guard, seconds)
        before = processes.resident_bytes(guard.process.pid)
        with network.dropping(_SILENT):
            neighbour.start()
            time.sleep(8)
            busy, count, failures = _set_ups(guard, seconds)
            be_costly.set()
            busiest, more, more_failures = _set_ups(guard, seconds)
            count, failures = count + more, failures + more_failures
            held = guard.metric("egressguard_open_connections")
            added = processes.resident_bytes(guard.process.pid) - before
            doomed = guard.tls("doomed.test:443")
            guard.write_policy(_policy(issuer))
            saved = time.monotonic()
            wire.read_to_end(doomed)
            revoked = time.monotonic() - saved
        refused = guard.metric("egressguard_decisions_total", client="hostile", reason="too_many_connections")
        outcomes = {
            (client, reason): guard.metric("egressguard_decisions_total", client=client, reason=reason) or 0
            for client, reason in _REFUSALS
        }
    finally:
        if neighbour.pid:
            neighbour.kill()
        guard.stop()
    pressure = f"it held {held:.0f} connections and {added / 1e6:.0f} MB, and was refused {refused:.0f} more"
    yield Check("the neighbour used up its share", refused > 0, pressure)
    met = ", ".join(f"{count:.0f} {reason}" for (_, reason), count in outcomes.items())
    yield Check("its costly messages and its sandboxes were refused", all(outcomes.values()), met)
    served = (
        f"{failures} in {count:,} set-ups. Beside costly messages, the slowest 1% took {busiest * 1e3:.0f} ms"
    )
    yield Check("the well-behaved client had no failure", not failures, served)
    times = f"{busy * 1e3:.1f} ms against {quiet * 1e3:.1f} ms, {busy / quiet:.1f} times"
    yield Check(
        "before those, the slowest 1% stay within ten times their quiet time", busy <= 10 * quiet, times
    )
    yield Check("a revocation lands within 2 s", revoked <= 2, f"{revoked:.2f} s")


if __name__ == "__main__":
    if (carrier := sys.argv[1] if sys.argv[1:] else "serve") not in CARRIERS:
        sys.exit(f"usage: python -m bench.neighbour [{'|'.join(CARRIERS)}]")
    seal()
    with tempfile.TemporaryDirectory() as name:
        checks = list(hostile_neighbour(Lab(Path(name)), Path(name), carrier))
    print(*checks, sep="\n")
    sys.exit(not all(check.passed for check in checks))
