"""`run --overlay` and `changes` on a repository of 100,000 files."""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.results import Row, Target, turns
from bench.stage import Stage
from tests.lab.git_server import AUTHOR
from tests.lab.guard import clean_environment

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


def _seconds(stage: Stage, folder: Path, *arguments: str) -> tuple[float, float]:
    """Until the first line of output, and until the end."""
    environment, began = clean_environment(folder.parent / "home"), time.monotonic()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [stage.build.program, *arguments], cwd=folder, env=environment, **streams
    ) as process:
        process.stdout.readline()
        first = time.monotonic() - began
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return first, time.monotonic() - began


def overlay(stage: Stage, rounds: int) -> Iterator[Row]:
    folder = stage.new_folder()
    start = Row(
        "overlay-start",
        f"Starting `run --overlay` among {LARGE:,} files",
        "s",
        [Target("--overlay", "at most", 1.5, "--no-overlay")],
    )
    columns = {size: f"among {size:,} files" for size in (LARGE, SMALL)}
    listing = Row(
        "overlay-changes",
        f"Listing {_FILES_IN_A_FOLDER} changes among them",
        "s",
        [Target(columns[LARGE], "at most", 1.5, columns[SMALL])],
    )
    (folder / "home").mkdir()
    trees = {size: _repository(folder / str(size), size) for size in columns}
    for size, tree in trees.items():
        _seconds(stage, tree, "run", "--overlay", f"--name={size}", "--", "sh", "-c", _EDIT)
    # Or the kernel would write the new files out during some of the turns.
    os.sync()
    for flag in turns(("--no-overlay", "--overlay"), rounds):
        start.series(flag).add(_seconds(stage, trees[LARGE], "run", flag, "--", "echo")[0])
    for size in turns(trees, rounds):
        listing.series(columns[size]).add(_seconds(stage, trees[size], "changes", str(size))[1])
    yield from (start, listing)
