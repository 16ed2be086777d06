"""Running real programs from tests."""

import os
import shutil
import subprocess

import pytest

from tests.lab.guard import BIN, clean_environment


def need(program):
    """The program's path. The test is skipped without it, which under CI is a failure."""
    path = shutil.which(program, path=f"{BIN}:{os.environ['PATH']}:/usr/sbin:/sbin")
    if not path:
        pytest.skip(f"{program} is not installed")
    return path


def run(*command, env, timeout=90, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    command = [str(part) for part in command]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)


def egressguard(home, *arguments, env=None, **options):
    """The installed command, with `home` as its home folder and nothing of the caller's environment."""
    return run(BIN / "egressguard", *arguments, env=clean_environment(home, **(env or {})), **options)
