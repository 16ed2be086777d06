"""What an agent waits for: a real pip install and git clone, with no sandbox and under `run`."""

import shutil
import sys
from collections.abc import Iterator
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
from tests.lab.servers import TcpServer

_URL = f"https://{HOST}:{SPARE}"
_BARE, _TUNNELLED, _DECRYPTED = "no sandbox", "tunnelled", "decrypted"


def _timed(stage: Stage, key: str, title: str, origin: Origin, command: str, rounds: int) -> Iterator[Row]:
    targets = [Target(_TUNNELLED, "at most", 1.05, _BARE), Target(_DECRYPTED, "at most", 1.3, _BARE)]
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
        policy.write_text(
            f"allow: [{{host: {HOST}, ports: [{SPARE}], inspect: {way == _DECRYPTED}}}]".lower()
        )
        run = [stage.build.program, "run", "--policy", policy, "--log", log, "--upstream-ca", stage.pki.file]
        if way == _BARE:
            said = output_of(script, work, trusting)
        else:
            said = output_of([*run, "--no-overlay", "--", *script], work, clean_environment(home))
        # Before the kernel writes it out during the next turn.
        shutil.rmtree(work)
        began, ended = map(float, said.split())
        return ended - began, way != _BARE and ('"path":"/' in log.read_text()) != (way == _DECRYPTED)

    with closing(TcpServer(origin.serve_https, port=SPARE)):
        turn(_BARE)
        for way in turns((_BARE, _TUNNELLED, _DECRYPTED), rounds):
            row.series(way).add(*turn(way))
    yield row


def pip_install(stage: Stage, rounds: int) -> Iterator[Row]:
    served, origin = packages.index(), Origin(stage.pki, [], b"")

    def serve(handler: Handler) -> None:
        handler.reply(served[handler.path], headers={"Content-Type": "text/html"})

    origin.routes["/"] = serve
    sizes = [len(content) for path, content in served.items() if path.endswith(".whl")]
    title = f"`pip install` of {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB"
    # Compiling would add seconds that no proxy touches, and so flatter the ratio.
    options = f"--no-cache-dir --no-compile --disable-pip-version-check --index-url {_URL}/simple --target ."
    command = f"{sys.executable} -m pip install --quiet {options} {' '.join(packages.WANTED)}"
    return _timed(stage, "pip", title, origin, command, rounds)


def git_clone(stage: Stage, rounds: int) -> Iterator[Row]:
    origin = Origin(stage.pki, [], b"")
    server = GitServer(SimpleNamespace(origin=origin), stage.new_folder())
    server.create("project")
    shutil.rmtree(path := server.path("project"))
    packages.make_repository(path, clean_environment(server.folder))
    size = sum(pack.stat().st_size for pack in path.glob("objects/pack/*.pack"))
    title = f"`git clone` of {packages.COMMITS:,} commits, {size / 1e6:.0f} MB"
    return _timed(stage, "git", title, origin, f"git -c core.fsync=none clone -q {_URL}/project.git", rounds)
