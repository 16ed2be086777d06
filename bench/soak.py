"""`make soak`: mixed traffic through one guard, with reloads and log rotation. Exits 1 if a check fails."""

import itertools
import signal
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import click

from bench import processes, soak_traffic
from bench.neighbour import hostile_neighbour
from bench.soak_checks import Check, Rest, bookkeeping, flatness, log_records, run_sealed
from bench.soak_traffic import ECHO_PORT, HTTP2_PORT, MIX, Client
from egressguard.core.resolver import MOST_CACHED
from egressguard.log.rotation import rotated_files
from tests.lab import http2, servers, wire
from tests.lab.guard import CARRIERS, Guard
from tests.lab.lab import Lab

_SPELLS = 10
_CLIENTS = 12
_LASTING_TUNNELS = 20
_NAMES_TO_FILL_CACHES = MOST_CACHED * 5 // 4
_SECONDS_BETWEEN_RELOADS = 1.5


class Soak:
    def __init__(self, lab: Lab, guard: Guard, seed: int) -> None:
        self._lab = lab
        self._guard = guard
        roots = soak_traffic.roots(lab, guard)
        self._keeper, *self._clients = (
            Client(guard.port, roots, seed * 1000 + number) for number in range(_CLIENTS + 1)
        )
        self._lasting = [self._keeper.tunnel(f"kept.echo.test:{ECHO_PORT}") for _ in range(_LASTING_TUNNELS)]
        self._changes = self._policy_changes()
        self._done: Counter[str] = Counter()
        self._faults: list[str] = []
        self._rests: list[Rest] = []

    def _policy_changes(self) -> Iterator[None]:
        for generation in itertools.count(1):
            yield self._guard.write_policy(soak_traffic.policy(generation))
            if generation % 3 == 1:
                yield self._guard.write_policy(f"allow: [broken{generation}")
            elif generation % 3 == 2:
                yield self._guard.process.send_signal(signal.SIGHUP)

    def _work(self, client: Client, deadline: float) -> Counter[str]:
        done: Counter[str] = Counter()
        while time.monotonic() < deadline and self._guard.process.poll() is None:
            (kind,) = client.chance.choices(list(MIX), list(MIX.values()))
            try:
                with client.sockets:
                    kind(client)
                done[kind.__name__] += 1
            except Exception as error:
                self._faults.append(f"{kind.__name__}: {error!r}")
        return done

    def fill_caches(self) -> None:
        """A bounded cache that was still filling would look like a leak."""

        def ask(client: Client) -> None:
            for _ in range(_NAMES_TO_FILL_CACHES // _CLIENTS):
                with client.sockets:
                    soak_traffic.unseen_name(client)

        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(ask, self._clients))

    def _settle(self, connections: int) -> None:
        def open_now() -> float:
            return self._guard.metric("egressguard_open_connections")

        try:
            wire.wait_for(lambda: open_now() == connections, 30)
        except AssertionError:
            self._faults.append(f"{open_now():.0f} connections stay open, where {connections} should")

    def spell(self, seconds: float) -> str:
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(_CLIENTS) as pool:
            work = [pool.submit(self._work, client, deadline) for client in self._clients]
            while (left := deadline - time.monotonic()) > 0:
                next(self._changes)
                time.sleep(min(left, _SECONDS_BETWEEN_RELOADS))
        self._done = sum((each.result() for each in work), self._done)
        try:
            for sock in self._lasting:
                self._keeper.echo(sock)
        except Exception as error:
            self._faults.append(f"a tunnel that no reload forbade: {error!r}")
        self._settle(_LASTING_TUNNELS)
        # The lab remembers every request, which is of no use here.
        for memory in (self._lab.origin.requests, self._lab.origin.connections, self._lab.dns.queries):
            memory.clear()
        pid = self._guard.process.pid
        descriptors = min(time.sleep(0.05) or processes.open_descriptors(pid) for _ in range(5))
        self._rests.append(rest := Rest(processes.resident_bytes(pid), descriptors))
        return (
            f"{self._done.total():9,} exchanges  {len(self._faults)} faults  "
            f"{rest.resident_bytes / 1e6:.1f} MB  {rest.descriptors} descriptors"
        )

    def finish(self) -> Iterator[Check]:
        guard, clients = self._guard, [self._keeper, *self._clients]
        self._keeper.sockets.close()
        self._settle(0)
        metrics = guard.admin("/metrics")[1]
        guard.process.terminate()
        status = guard.process.wait(60)

        verified = sum(client.verified_bytes for client in clients)
        faults = "; ".join(f"{count} of {fault}" for fault, count in Counter(self._faults).most_common(8))
        summary = f"{self._done.total():,} exchanges, {verified / 1e6:,.0f} MB"
        yield Check("every answer is right and every hash intact", not faults, faults or summary)
        kinds = ", ".join(f"{kind.__name__} {self._done[kind.__name__]:,}" for kind in MIX)
        yield Check("every kind of traffic ran", len(self._done) == len(MIX), kinds)
        yield from flatness(self._rests)
        refusal_ids = (each for client in clients for each in client.refusal_ids)
        yield from bookkeeping(log_records(guard.log_file), metrics, refusal_ids)
        rotations = len(rotated_files(guard.log_file))
        yield Check("the log was rotated", rotations > 0, f"{rotations} times")
        tracebacks = guard.output.count("Traceback")
        yield Check(
            "it stops cleanly", not (status or tracebacks), f"status {status}, {tracebacks} tracebacks"
        )


def _run(folder: Path, seconds: float, carrier: str, workers: int | None, seed: int) -> list[Check]:
    lab = Lab(folder)
    lab.serve(servers.echo, port=ECHO_PORT)
    http2.Origin(lab, "decrypted.test", HTTP2_PORT, remember=False)
    flags = {"log_rotate": "500KB", "log_budget": "none", "workers": workers}
    guard = Guard(lab, folder, soak_traffic.policy(0), carrier, **flags)
    try:
        soak = Soak(lab, guard.start(), seed)
        click.echo("Filling the guard's caches")
        soak.fill_caches()
        # If the guard dies, the next scrape fails.
        with suppress(OSError):
            for number in range(1, _SPELLS + 1):
                click.echo(f"{number:2}/{_SPELLS} {soak.spell(seconds / _SPELLS)}")
            checks = list(soak.finish())
            click.echo("Beside a hostile neighbour")
            (folder / "neighbour").mkdir()
            return [*checks, *hostile_neighbour(lab, folder / "neighbour", carrier)]
        return [Check("the guard keeps answering", False, f"its exit status is {guard.process.poll()}")]
    finally:
        guard.stop()


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--seconds", type=click.IntRange(20), default=600, help="How long the traffic lasts.")
@click.option("--carrier", type=click.Choice(CARRIERS), default="serve", help="mitmdump runs the addon.")
@click.option("--workers", type=click.IntRange(0), help="For `serve`, as its flag.")
@click.option("--seed", default=1, help="Chooses each client's traffic.")
def main(seconds: int, carrier: str, workers: int | None, seed: int) -> None:
    """Soak one guard in a sealed network."""
    if workers is not None and carrier != "serve":
        raise click.UsageError("Only `serve` has workers.")
    run_sealed(lambda folder: _run(folder, seconds, carrier, workers, seed))


if __name__ == "__main__":
    main(prog_name="python -m bench.soak")
