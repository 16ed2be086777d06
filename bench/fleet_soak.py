"""Sandboxes come and go, each with its own token, host and budgets. Exits 1 if a check fails.

They come in waves. After each wave the soak waits until its tokens and its budgets' window have ended, and
then measures what is left. The shortest window is a minute, so each wave takes longer than that.
"""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from bench import processes
from bench.soak_checks import Check, flat_memory, run_sealed
from bench.stage import CannotRun
from tests.lab import wire
from tests.lab.fleet import STORE_SERVERS, Issuer, StoreServer
from tests.lab.guard import Guard
from tests.lab.lab import Lab

_POLICY = """
clients:
  evals:
    signed_by: {key}
    may_grant: ["*.tasks.test"]
    rate_limit: 2/minute
    upload_limit: 1MB/minute
"""
# Few enough that the DNS cache is full after the first wave.
_HOSTS = 50
_AT_ONCE = 8
# The window, a lease, and the guard's upkeep.
_REST_SECONDS = 68
_EXPECTED = (200, 403, 200, 429)


class Rest(NamedTuple):
    resident_bytes: int
    series: int
    stored: int


def _live(guard: Guard, issuer: Issuer, number: int) -> tuple[int, ...]:
    """One sandbox's life: its own host, another's, its own again, and once too often."""
    own, other = (f"task{each % _HOSTS}.tasks.test" for each in (number, number + 1))
    login, statuses = issuer.login(f"job-{number}", own, seconds=60), []
    for host in (own, other, own, own):
        with wire.connect(guard.port, 30) as sock:
            statuses.append(wire.ask(sock, "GET", f"http://{host}/", host, login).status)
    return tuple(statuses)


def _rows(path: Path) -> int:
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT count(*) FROM accounts").fetchone()[0]


def _keys(server: StoreServer) -> int:
    """All but the one that tells of a restart."""
    return int(server.ask("DBSIZE").removeprefix(":")) - 1


def _soak(
    lab: Lab, guard: Guard, issuer: Issuer, stored: Callable[[], int], sandboxes: int, waves: int
) -> Iterator[Check]:
    lives: Counter[tuple[int, ...]] = Counter()
    rests, peak = [], 0
    for wave in range(waves):
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            lives.update(pool.map(partial(_live, guard, issuer), range(wave, sandboxes, waves)))
        peak = max(peak, stored())
        lab.reset()
        time.sleep(_REST_SECONDS)
        series = sum(not line.startswith("#") for line in guard.admin("/metrics")[1].splitlines())
        rests.append(rest := Rest(processes.resident_bytes(guard.process.pid), series, stored()))
        click.echo(
            f"{lives.total():7,} sandboxes  {rest.resident_bytes / 1e6:.1f} MB  {series} series  "
            f"{rest.stored} budgets stored"
        )
    first, last = rests[0], rests[-1]
    yield Check("each sandbox got its own host and limit", set(lives) == {_EXPECTED}, str(dict(lives)))
    yield flat_memory(first.resident_bytes, last.resident_bytes)
    yield Check("/metrics is flat", last.series == first.series, f"{first.series} series, then {last.series}")
    yield Check("the store empties", peak > 0 and not last.stored, f"{peak:,} at most, then {last.stored}")
    yield Check("no traceback", "Traceback" not in guard.output, str(guard.output.count("Traceback")))


def _run(folder: Path, sandboxes: int, waves: int, store: str, workers: int | None) -> list[Check]:
    lab, issuer = Lab(folder), Issuer(folder)
    with ExitStack() as running:
        if store == "file":
            where, stored = folder / "budgets.db", partial(_rows, folder / "budgets.db")
        elif STORE_SERVERS[store].exists():
            server = StoreServer(STORE_SERVERS[store], folder).start()
            running.callback(server.kill)
            where, stored = server.url, partial(_keys, server)
        else:
            raise CannotRun(f"{store} is missing: run .ci/install-clients")
        guard = Guard(lab, folder, _POLICY.format(key=issuer.file), store=where, workers=workers)
        running.callback(guard.stop)
        return list(_soak(lab, guard.start(), issuer, stored, sandboxes, waves))


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--sandboxes", type=click.IntRange(100), default=10_000)
@click.option("--waves", type=click.IntRange(2, 100), default=5)
@click.option("--store", type=click.Choice(["file", *STORE_SERVERS]), default="file")
@click.option("--workers", type=click.IntRange(0), help="For `serve`, as its flag.")
def main(sandboxes: int, waves: int, store: str, workers: int | None) -> None:
    """Soak one guard with short-lived sandboxes, in a sealed network."""
    run_sealed(lambda folder: _run(folder, sandboxes, waves, store, workers))


if __name__ == "__main__":
    main(prog_name="python -m bench.fleet_soak")
