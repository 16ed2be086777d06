"""The guards that are measured: the one that the user names, and the release that it is held against."""

import subprocess
import sys
from pathlib import Path

from bench.stage import CannotRun
from tests.lab.guard import ROOT

RELEASE = "4c46bfa"


def says(program: Path, *arguments: str) -> str:
    return subprocess.check_output([program, *arguments], text=True, stderr=subprocess.STDOUT).strip()


def installed_release(python: Path) -> Path:
    """Its program. The first call installs it from git history, so it must come before the lab is sealed."""
    folder = ROOT / ".cache" / "release"
    program = folder / "bin" / "egressguard"
    script = """
        mkdir -p "$1/source"
        git archive "$2" | tar -x -C "$1/source"
        "$3" -m venv "$1"
        "$1/bin/python" -m pip install --quiet --constraint "$1/source/constraints.txt" "$1/source"
    """
    if not program.exists():
        print(f"Installing release {RELEASE} in .cache/release, which takes minutes", file=sys.stderr)
        if subprocess.run(["sh", "-ec", script, "sh", folder, RELEASE, python], cwd=ROOT).returncode:
            raise CannotRun(f"release {RELEASE} did not install. Fetch the git history, or give --release")
    return program
