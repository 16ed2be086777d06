"""`run --overlay` and `changes` on a repository of 100,000 files. Alone: `python -m bench.overlay`."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from bench.results import Row, Target
from tests.lab import network
from tests.lab.git_server import AUTHOR
from tests.lab.guard import BIN, clean_environment

if TYPE_CHECKING:
    from bench.stage import Stage

LARGE, SMALL = 100_000, 100
_FILES_IN_A_FOLDER = 20
_EDIT = "for file in 0/0/*; do echo edited >> $file; done"


def _repository(folder: Path, size: int) -> Path:
    for number in range(size // _FILES_IN_A_FOLDER):
        (inner := folder / f"{number // 100}/{number % 100}").mkdir(parents=True)
        for name in range(_FILES_IN_A_FOLDER):
            (inner / f"{name}.txt").write_text(f"{name}\n")
    script = "git init -q; git add .; git commit -qm first"
    subprocess.run(["sh", "-ec", script], cwd=folder, env=clean_environment(folder, **AUTHOR), check=True)
    return folder


def _seconds(folder: Path, *arguments: str) -> tuple[float, float]:
    """Until the first line of output, and until the end."""
    environment, began = clean_environment(folder.parent / "home"), time.monotonic()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [BIN / "egressguard", *arguments], cwd=folder, env=environment, **streams
    ) as process:
        process.stdout.readline()
        first = time.monotonic() - began
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return first, time.monotonic() - began


def _measure(folder: Path, rounds: int) -> Iterator[Row]:
    start = Row(
        "overlay-start",
        f"Until the command runs, in a repository of {LARGE:,} files",
        "s",
        [Target("--overlay", "at most", 1.5, "plain")],
    )
    columns = {size: f"among {size:,} files" for size in (LARGE, SMALL)}
    listing = Row(
        "overlay-changes",
        f"Listing {_FILES_IN_A_FOLDER} changes",
        "s",
        [Target(columns[LARGE], "at most", 1.5, columns[SMALL])],
    )
    (folder / "home").mkdir()
    trees = {size: _repository(folder / str(size), size) for size in columns}
    for size, tree in trees.items():
        _seconds(tree, "run", "--overlay", f"--name={size}", "--", "sh", "-c", _EDIT)
    turns = [("plain", "--no-overlay"), ("--overlay", "--overlay")]
    for number in range(rounds):
        for column, flag in turns[::-1] if number % 2 else turns:
            start.series(column).add(_seconds(trees[LARGE], "run", flag, "--", "echo")[0])
        for size, tree in trees.items():
            listing.series(columns[size]).add(_seconds(tree, "changes", str(size))[1])
    yield from (start, listing)


def overlay(stage: "Stage", rounds: int) -> Iterator[Row]:
    return _measure(stage.new_folder(), rounds)


def main() -> None:
    network.seal()
    with tempfile.TemporaryDirectory() as folder:
        for row in _measure(Path(folder), 3):
            figures = ", ".join(f"{name} {series.median:.2f} s" for name, series in row.columns.items())
            print(f"{row.title}: {figures}. Ratio {row.figure(row.targets[0]):.2f}")


if __name__ == "__main__":
    main()
