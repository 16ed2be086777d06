"""How much later a run starts in a large repository than in an empty folder, and how long `changes` takes."""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.proxies import GUARD
from bench.results import Row, Target
from bench.stage import Stage
from tests.lab.git_server import AUTHOR
from tests.lab.guard import clean_environment

# For each number of files: the seconds that the first run may add, and those for a later run or a listing.
BOUNDS = {20_000: (3, 1), 100_000: (15, 5)}
_FILES_IN_A_FOLDER = 20
_EDIT = "for file in 0/0/*; do echo edited >> $file; done"


def _repository(folder: Path, size: int) -> Path:
    for number in range(size // _FILES_IN_A_FOLDER):
        (inner := folder / f"{number // 100}/{number % 100}").mkdir(parents=True)
        for name in range(_FILES_IN_A_FOLDER):
            (inner / f"{name}.txt").write_text(f"File {name} of folder {number}.\n" * 40)
    script = "git init -q; git add .; git -c gc.auto=0 commit -qm first; git gc -q"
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


def workspace(stage: Stage, rounds: int) -> Iterator[Row]:
    folder = stage.new_folder()
    for name in ("home", "empty"):
        (folder / name).mkdir()
    # The first run of all fills the state folder.
    _seconds(stage, folder / "empty", "run", "--", "echo")
    for size, bounds in BOUNDS.items():
        tree = _repository(folder / str(size), size)
        titles = {
            "first": f"What {size:,} files add to the start of the first run",
            "later": f"What {size:,} files add to the start of a later run",
            "changes": f"Listing {_FILES_IN_A_FOLDER} changes among {size:,} files",
        }
        rows = {key: Row(f"workspace-{key}-{size}", title, "s") for key, title in titles.items()}
        for key, bound in zip(rows, (*bounds, bounds[1]), strict=True):
            rows[key].targets.append(Target(GUARD, "at most", bound))
        for _ in range(rounds):
            # Or the kernel would write the last round's files out during this one.
            os.sync()
            empty = _seconds(stage, folder / "empty", "run", "--", "echo")[0]
            for key in ("first", "later"):
                start = _seconds(stage, tree, "run", "--", "sh", "-c", f"echo; {_EDIT}")[0]
                rows[key].series(GUARD).add(start - empty)
            rows["changes"].series(GUARD).add(_seconds(stage, tree, "changes")[1])
            _seconds(stage, tree, "changes", "--discard")
        yield from rows.values()
