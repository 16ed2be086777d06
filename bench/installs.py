"""What an agent waits for: a real pip install and git clone, with no sandbox and under `run`."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import certifi

from bench import packages
from bench.jail import output_of
from bench.results import Row, Target, turns
from bench.stage import HOST, SPARE, Stage
from tests.lab.git_server import GitServer
from tests.lab.guard import clean_environment
from tests.lab.origin import Handler, Origin
from tests.lab.releases import JSON_INDEX
from tests.lab.servers import TcpServer

_URL = f"https://{HOST}:{SPARE}"
_BARE, _TUNNELLED, _DECRYPTED = "no sandbox", "tunnelled", "decrypted"
_MIN_AGE = "min_age"
# What each way adds to the policy's entry, and how many times as long as with no sandbox it may take.
_WAYS = {
    _TUNNELLED: ("inspect: false", 1.05),
    _DECRYPTED: ("inspect: true", 1.3),
    _MIN_AGE: ("packages: {kind: pypi, min_age: 7d}", 1.15),
}


def _timed(
    stage: Stage,
    key: str,
    title: str,
    origin: Origin,
    command: str,
    rounds: int,
    ways: Sequence[str] = (_TUNNELLED, _DECRYPTED),
) -> Iterator[Row]:
    targets = [Target(way, "at most", _WAYS[way][1], _BARE) for way in ways]
    row, home = Row(key, title, "s", targets), stage.new_folder()
    # The clock is read inside the jail, which leaves its start-up out.
    script = ["sh", "-ec", f"date +%s.%N; {command} >&2; date +%s.%N"]
    # As in the jail, the client has the public roots to read too.
    (roots := home / "roots.pem").write_bytes(
        Path(certifi.where()).read_bytes() + stage.pki.file.read_bytes()
    )
    trusting = clean_environment(home, PIP_CERT=roots, GIT_SSL_CAINFO=roots)

    def turn(way: str) -> tuple[float, bool]:
        """Its seconds, and whether it went some other way."""
        work, policy, log = stage.new_folder(), home / "policy.yaml", stage.new_folder() / "log.jsonl"
        run = [stage.build.program, "run", "--policy", policy, "--log", log, "--upstream-ca", stage.pki.file]
        if way == _BARE:
            said = output_of(script, work, trusting)
        else:
            policy.write_text(f"allow: [{{host: {HOST}, ports: [{SPARE}], {_WAYS[way][0]}}}]")
            said = output_of([*run, "--no-overlay", "--", *script], work, clean_environment(home))
        # Before the kernel writes it out during the next turn.
        shutil.rmtree(work)
        began, ended = map(float, said.split())
        return ended - began, way != _BARE and ('"path":"/' in log.read_text()) == (way == _TUNNELLED)

    with closing(TcpServer(origin.serve_https, port=SPARE)):
        turn(_BARE)
        for way in turns((_BARE, *ways), rounds):
            row.series(way).add(*turn(way))
    yield row


def pip_install(stage: Stage, rounds: int) -> Iterator[Row]:
    served, origin = packages.index(), Origin(stage.pki, [], b"")

    def serve(handler: Handler) -> None:
        handler.reply(served[handler.path], headers={"Content-Type": "text/html"})

    origin.routes["/"] = serve
    sizes = [len(content) for path, content in served.items() if path.endswith(".whl")]
    title = f"`pip install` of {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB"
    return _timed(stage, "pip", title, origin, _pip_command(), rounds)


def pip_under_min_age(stage: Stage, rounds: int) -> Iterator[Row]:
    served, origin = packages.with_dates(packages.index()), Origin(stage.pki, [], b"")

    def serve(handler: Handler) -> None:
        handler.reply(served[handler.path], headers={"Content-Type": JSON_INDEX})

    origin.routes["/"] = serve
    title = "The same `pip install` under `min_age`"
    return _timed(stage, "pip-min-age", title, origin, _pip_command(), rounds, [_MIN_AGE])


def _pip_command() -> str:
    # Compiling would add seconds that no proxy touches, and so flatter the ratio.
    options = f"--no-cache-dir --no-compile --disable-pip-version-check --index-url {_URL}/simple --target ."
    return f"{sys.executable} -m pip install --quiet {options} {' '.join(packages.WANTED)}"


def git_clone(stage: Stage, rounds: int) -> Iterator[Row]:
    origin = Origin(stage.pki, [], b"")
    server = GitServer(SimpleNamespace(origin=origin), stage.new_folder())
    server.create("project")
    shutil.rmtree(path := server.path("project"))
    packages.make_repository(path, clean_environment(server.folder))
    size = sum(pack.stat().st_size for pack in path.glob("objects/pack/*.pack"))
    title = f"`git clone` of {packages.COMMITS:,} commits, {size / 1e6:.0f} MB"
    return _timed(stage, "git", title, origin, f"git -c core.fsync=none clone -q {_URL}/project.git", rounds)
