"""`egressguard run`: how soon it starts, and a download that it captures."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.proxies import GUARD, RELEASED
from bench.results import Row, Target, turns
from bench.stage import HOST, CannotRun, Stage, need
from tests.lab.guard import clean_environment

_DOWNLOAD_SIZE = 250_000_000


def output_of(command: list[object], folder: Path, environment: dict[str, str]) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    if done.returncode:
        raise CannotRun(f"{command[0]} exited with {done.returncode}: {done.stderr[-1000:]}")
    return done.stdout


def start(stage: Stage, rounds: int, release: Path) -> Iterator[Row]:
    row = Row("run", "`egressguard run -- true`", "s", [Target(GUARD, "at most", 0.7, RELEASED)])
    programs, work = {GUARD: stage.build.program, RELEASED: release}, stage.new_folder()
    homes = {name: clean_environment(stage.new_folder()) for name in programs}

    def seconds(name: str) -> float:
        began = time.monotonic()
        output_of([programs[name], "run", "--allow", HOST, "--", "true"], work, homes[name])
        return time.monotonic() - began

    # The first run fills the state folder and the page cache.
    for name in programs:
        seconds(name)
    for name in turns(programs, rounds):
        row.series(name).add(seconds(name))
    yield row


def captured_download(stage: Stage, rounds: int) -> Iterator[Row]:
    target = Target("captured", "at least", 0.8, "with the variables")
    row = Row("capture", "A captured HTTPS download in the jail", "MB/s", [target])
    curl = (
        f"{need('curl', 'curl')} -s -o /dev/null -w '%{{size_download}} %{{time_total}} %{{remote_port}}\\n'"
    )
    # The port shows which way each went.
    order = list(turns([(target.column, "--noproxy '*'", "443"), (target.against, "", "3128")], rounds))
    script = "\n".join(f"{curl} {options} https://{HOST}/bytes/{_DOWNLOAD_SIZE}" for _, options, _ in order)
    run = [stage.build.program, "run", "--allow", HOST, "--upstream-ca", stage.pki.file, "--"]
    said = output_of([*run, "sh", "-c", script], stage.new_folder(), clean_environment(stage.new_folder()))
    for (column, _, wanted), line in zip(order, said.splitlines(), strict=True):
        size, seconds, port = line.split()
        row.series(column).add(
            int(size) / float(seconds) / 1e6, int(size) != _DOWNLOAD_SIZE or port != wanted
        )
    yield row
