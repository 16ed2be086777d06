"""A download in the jail: captured, and through the proxy variables."""

import subprocess
from collections.abc import Iterator

from bench.results import Row, Target
from bench.stage import HOST, CannotRun, Stage, need
from tests.lab.guard import BIN, clean_environment

CAPTURED, VARIABLES = "captured", "with the variables"
_SIZE = 500_000_000


def captured_download(stage: Stage, rounds: int) -> Iterator[Row]:
    row = Row(
        "capture",
        "An HTTPS download by curl in the jail",
        "MB/s",
        [Target(CAPTURED, "at least", 0.8, VARIABLES)],
    )
    curl = (
        f"{need('curl', 'curl')} -s -o /dev/null -w '%{{size_download}} %{{time_total}} %{{remote_port}}\\n'"
    )
    url = f"https://{HOST}/bytes/{_SIZE}"
    # The port shows which way each went.
    turns = [(CAPTURED, "--noproxy '*'", "443"), (VARIABLES, "", "3128")]
    order = [turn for number in range(rounds) for turn in (turns[::-1] if number % 2 else turns)]
    script = "\n".join(f"{curl} {options} {url}" for _, options, _ in order)
    done = subprocess.run(
        [
            BIN / "egressguard",
            "run",
            "--allow",
            HOST,
            "--upstream-ca",
            stage.pki.file,
            "--",
            "sh",
            "-c",
            script,
        ],
        cwd=stage.new_folder(),
        env=clean_environment(stage.new_folder()),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60 * len(order),
    )
    if len(lines := done.stdout.splitlines()) != len(order):
        raise CannotRun(f"the jail did not run curl: {done.stderr[-1000:]}")
    for (column, _, wanted), line in zip(order, lines, strict=True):
        size, seconds, port = line.split()
        row.series(column).add(int(size) / float(seconds) / 1e6, int(size) != _SIZE or port != wanted)
    yield row
