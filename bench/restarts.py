"""Restart a guard again and again under load: no request may fail, and no stream may be cut."""

import itertools
import signal
import ssl
import statistics
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from bench.soak_checks import Check, bookkeeping, log_records, run_sealed
from tests.lab import servers, wire
from tests.lab.guard import BIN, Guard
from tests.lab.lab import HELLO, Lab

_ECHO_PORT = 7000
POLICY = f"""
allow:
  - plain.test
  - {{host: decrypted.test, methods: [GET]}}
  - {{host: limited.test, rate_limit: 100000/minute, upload_limit: 1GB/hour}}
  - {{host: echo.test, ports: [{_ECHO_PORT}], protocol: tcp}}
"""
_PAUSE_SECONDS = 0.01
_EVENT_SECONDS = 0.05
# A stream begins before each restart and outlives this many, so that several generations serve at once.
_RESTARTS_OUTLIVED = 3
_TIMEOUT_SECONDS = 30


class Load:
    def __init__(self, lab: Lab, guard: Guard) -> None:
        self.done: Counter[str] = Counter()
        self.failures: list[tuple[str, str]] = []
        self.refusal_ids: list[str] = []
        self.restarts = self.scrapes = 0
        self._guard = guard
        self._over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._trust = ssl.create_default_context(cafile=guard.bundle)
        lab.serve(servers.echo, port=_ECHO_PORT)
        lab.origin.routes["/events"] = self._send_events

    def start(self) -> None:
        requests = [
            partial(self._plain, "plain.test", reuse=False),
            partial(self._plain, "plain.test", reuse=True),
            partial(self._plain, "limited.test", reuse=True),
            partial(self._in_tls, "plain.test", reuse=False),
            partial(self._in_tls, "decrypted.test", reuse=True),
            self._refused,
        ]
        for client in requests:
            self._begin("request", partial(self._repeat, client))
        self._begin("scrape", self._scrape)
        self.open_streams(lasting=10**9)

    def open_streams(self, lasting: int) -> None:
        self._begin("stream", partial(self._echo, self.restarts + lasting))
        self._begin("stream", partial(self._events, self.restarts + lasting))

    def finish(self) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join()

    def _begin(self, kind: str, job: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=self._note_failure, args=(kind, job), daemon=True))
        self._threads[-1].start()

    def _note_failure(self, kind: str, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self.failures.append((kind, f"{error!r} after {self.restarts} restarts"))

    def _repeat(self, client: Callable[[], None]) -> None:
        """No client tries a request twice."""
        while not self._over.wait(_PAUSE_SECONDS):
            self._note_failure("request", client)

    def _connect(self, tunnel: str | None = None, secure: bool = False):
        sock = wire.connect(self._guard.port, _TIMEOUT_SECONDS)
        if tunnel:
            assert wire.ask(sock, "CONNECT", tunnel, tunnel).status == 200
        return self._trust.wrap_socket(sock, server_hostname=tunnel.partition(":")[0]) if secure else sock

    def _plain(self, host: str, reuse: bool) -> None:
        self._ask(self._connect(), f"http://{host}/", host, reuse)

    def _in_tls(self, host: str, reuse: bool) -> None:
        self._ask(self._connect(f"{host}:443", secure=True), "/", host, reuse)

    def _ask(self, sock, target: str, host: str, reuse: bool) -> None:
        with closing(sock):
            while True:
                reply = wire.ask(sock, "GET", target, host)
                assert reply.body == HELLO, reply.phrase
                self.done[f"{target} {host} {reuse}"] += 1
                if not reuse or reply.headers["Connection"] == "close" or self._over.wait(_PAUSE_SECONDS):
                    return

    def _refused(self) -> None:
        with closing(self._connect()) as sock:
            reply = wire.ask(sock, "CONNECT", "refused.test:443", None)
        assert reply.reason == "host_not_allowed", reply.phrase
        self.refusal_ids.append(reply.id)
        self.done["refused"] += 1

    def _scrape(self) -> None:
        before = 0.0
        while not self._over.wait(0.2):
            now = self._guard.metric("egressguard_decisions_total")
            assert now >= before, f"a counter went from {before} to {now}"
            assert self._guard.admin("/healthz") == (200, "ok\n")
            before = now
            self.scrapes += 1

    def _lasts(self, until: int) -> bool:
        return not self._over.wait(_EVENT_SECONDS) and self.restarts < until

    def _echo(self, until: int) -> None:
        with closing(self._connect(f"echo.test:{_ECHO_PORT}")) as sock:
            for number in itertools.count():
                sock.sendall(line := b"%d\n" % number)
                assert wire.read_exactly(sock, len(line)) == line
                if not self._lasts(until):
                    return

    def _events(self, until: int) -> None:
        with closing(self._connect("decrypted.test:443", secure=True)) as sock:
            lines = wire.ask(sock, "GET", f"/events?until={until}", "decrypted.test").body.split()
        assert lines == [*(b"%d" % number for number in range(len(lines) - 1)), b"end"]

    def _send_events(self, handler) -> None:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for number in itertools.count():
            handler.wfile.write(b"9\r\n%8d\n\r\n" % number)
            if not self._lasts(int(handler.query["until"])):
                break
        handler.wfile.write(b"3\r\nend\r\n0\r\n\r\n")


def restart_under_load(lab: Lab, folder: Path, restarts: int, workers: int) -> Iterator[Check]:
    guard = Guard(lab, folder, POLICY, workers=workers, log_rotate="500KB", log_budget="none")
    try:
        load, most_workers, seconds = Load(lab, guard.start()), 0, []
        load.start()
        for _ in range(restarts):
            load.open_streams(_RESTARTS_OUTLIVED)
            began = time.monotonic()
            guard.restart()
            seconds.append(time.monotonic() - began)
            load.restarts += 1
            most_workers = max(most_workers, len(guard.workers))
        load.finish()
        wire.wait_for(lambda: len(guard.workers) <= workers, what="the old workers to end")
        wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0)
        metrics = guard.admin("/metrics")[1]
        guard.process.send_signal(signal.SIGTERM)
        status = guard.process.wait(_TIMEOUT_SECONDS)
    finally:
        guard.stop()

    took = f"{statistics.median(seconds):.1f} s each and {max(seconds):.1f} s at most"
    click.echo(f"{restarts} restarts, {took}, with up to {most_workers} workers at once")
    for kind, name, total in (
        ("request", "no request fails", load.done.total()),
        ("stream", "no stream is cut", 2 * (restarts + 1)),
        ("scrape", "the admin address answers, and no counter goes back", load.scrapes),
    ):
        failed = [cause for each, cause in load.failures if each == kind]
        yield Check(name, not failed, f"{len(failed)} of {total:,} {'; '.join(failed[:3])}".strip())
    yield from bookkeeping(log_records(guard.log_file), metrics, load.refusal_ids, reloads=False)
    command = [
        BIN / "egressguard",
        "log",
        "--verify",
        "--log",
        guard.log_file,
        "--state",
        guard.flags["state"],
    ]
    verified = subprocess.run(command, capture_output=True, text=True)
    events = Counter(record["event"] for record in log_records(guard.log_file))
    whole = verified.returncode == 0 and events["start"] == events["stop"]
    yield Check("the log verifies", whole, " ".join((verified.stdout + verified.stderr).split()))
    errors = guard.output.count("error: ")
    yield Check("it stops cleanly", not (status or errors), f"status {status}, {errors} errors")


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--restarts", type=click.IntRange(1, 1000), default=100)
@click.option("--workers", type=click.IntRange(1, 64), default=2)
def main(restarts: int, workers: int) -> None:
    """Restart one guard under load, in a sealed network."""
    run_sealed(lambda folder: restart_under_load(Lab(folder), folder, restarts, workers))


if __name__ == "__main__":
    main(prog_name="python -m bench.restarts")
