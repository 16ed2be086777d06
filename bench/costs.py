"""What a large policy, many clients, a token and the log's chain cost."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench import rates
from bench.proxies import GUARD, filler, policy, route_of, running_guard
from bench.rates import LARGE, SMALL
from bench.results import Row, Target, turns
from bench.stage import ECHO, HOST, REFUSED_HOST, Stage
from tests.lab.fleet import Issuer

_QUESTIONS = 10_000
_CLIENTS, _SHARED_HOSTS = 2000, 10_000
# A decision, and a close.
_RECORDS_OF_A_TUNNEL = 2


def _in_process(stage: Stage, function: str, *files: Path) -> list[float]:
    python, script = stage.build.program.with_name("python"), Path(__file__).with_name("in_process.py")
    output = subprocess.check_output([python, "-P", script, function, *files], timeout=120)
    return [float(word) for word in output.split()]


def _file(stage: Stage, text: str) -> Path:
    (path := stage.new_folder() / "file").write_text(text)
    return path


def decision(stage: Stage, rounds: int) -> Iterator[Row]:
    row, files = (
        Row("decision", f"One decision among {LARGE}", "µs", [Target(LARGE, "at most", 2, SMALL)]),
        {},
    )
    for column, entries in ((SMALL, 10), (LARGE, 100_000)):
        # Spread over the whole list, so that the processor's cache cannot hide its size.
        listed = [*filler(entries - 3), HOST]
        names = [listed[number * 7919 % len(listed)] for number in range(_QUESTIONS // 2)]
        names += [f"host{number}.{REFUSED_HOST}" for number in range(_QUESTIONS // 2)]
        files[column] = _file(stage, policy(entries)), _file(stage, "\n".join(names))
    for column in turns(files, min(rounds, 3)):
        seconds, passing = _in_process(stage, "decide", *files[column])
        row.series(column).add(seconds * 1e6, passing != _QUESTIONS // 2)
    yield row


def many_clients(stage: Stage, rounds: int) -> Iterator[Row]:
    """Each client is known by its address, and adds an entry and a denial of its own."""
    what = f"{_CLIENTS:,} clients over {_SHARED_HOSTS:,} shared hosts"
    seconds = Row("many-clients", f"Loading {what}", "s", [Target(GUARD, "under", 3)])
    memory = Row("many-clients-memory", "Peak memory to load them", "MB", [Target(GUARD, "under", 200)])
    hosts = (f"  - host{number}.shared.test" for number in range(_SHARED_HOSTS))
    clients = (
        f"  c{n}: {{from: [10.{n // 256}.{n % 256}.0/24], allow: [own{n}.test], deny: [host{n}.shared.test]}}"
        for n in range(_CLIENTS)
    )
    file = _file(stage, "\n".join(["allow:", *hosts, "clients:", *clients, ""]))
    for _ in range(min(rounds, 3)):
        took, peak = _in_process(stage, "load", file)
        seconds.series(GUARD).add(took)
        memory.series(GUARD).add(peak / 1e6)
    yield from (seconds, memory)


def token(stage: Stage, rounds: int, seconds: float) -> Iterator[Row]:
    """The chain has no switch. So its cost is measured alone, and taken off the tunnels with no token."""
    target = Target("both", "at least", 0.85, "neither")
    row = Row("token", "New tunnels with a token and the chain", "per s", [target])
    issuer = Issuer(stage.new_folder())
    logins = {"neither": "", "both": issuer.login("job")["Proxy-Authorization"]}
    clients = f"clients: {{local: {{from: [127.0.0.1]}}, evals: {{signed_by: {issuer.file}}}}}\n"
    with running_guard(stage, policy() + clients) as guard:
        players = {
            name: (rates.job("tunnels", ECHO, clients=rates.CLIENTS, login=login), route_of(guard))
            for name, login in logins.items()
        }
        played = list(rates.timed_turns(stage, players, rounds, seconds))
    chain = _RECORDS_OF_A_TUNNEL * _in_process(stage, "link", guard.log_file)[0]
    for name, outcome, _ in played:
        saved = outcome.done * chain if name == "neither" else 0
        row.series(name).add(outcome.done / (outcome.seconds - saved), outcome.failed)
    yield row
