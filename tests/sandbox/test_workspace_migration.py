"""The layers, lasting home and profile that release 4c46bfa left. `make-samples` made them by running it."""

import fcntl
import os
import shutil
import subprocess

import pytest

from tests.lab.guard import ROOT
from tests.sandbox.workspace_lab import GITS, Developer

SAMPLE = ROOT / "tests/released/4c46bfa/home.tar.gz"


@pytest.fixture(params=GITS)
def dev(request, lab, tmp_path):
    with Developer(tmp_path, request.param, "widget") as dev:
        shutil.rmtree(dev.work)
        subprocess.run(["tar", "-xpf", SAMPLE, "--xattrs", "--no-same-owner", "-C", dev.home], check=True)
        # A layer names its project's path, and the sample's was /home/me/widget.
        for layer in (dev.log.parent / "runs").iterdir():
            record = layer / "run.json"
            record.write_text(record.read_text().replace("/home/me", str(dev.home)))
            os.renames(layer / "copies/home/me", layer / "copies" / dev.home.relative_to("/"))
        yield dev


def test_a_layers_files_and_commits_are_applied_beside_the_users_later_edit(dev):
    dev.outside("sed -i 1s/1/first/ main.py; echo mine > old/mine.py")
    listed = dev.said("monday")
    assert "Committed in the jail" in listed and "! added     .mcp.json" in listed
    dev.said("monday", "--apply")
    assert dev.subjects == ["Committed in the jail", "first"] and dev.outside("git branch --list idea")
    assert dev.read("main.py").split()[::20] == ["first", "committed"]
    assert dev.outside("git status --porcelain --untracked-files=all").split("\n") == [
        *("D deleted.py", " M main.py", " D old/gone.py", " M src/lib.py"),
        *("?? link", "?? old/mine.py", "?? old/new.py"),
    ]
    # A run without an overlay had held these commits back.
    dev.said("direct", "--apply")
    assert dev.outside("git log -1 --format=%s hooks") == "Held back"


def test_a_run_carries_on_from_a_layer_with_its_profile_and_home(dev):
    handle = os.open(dev.log.parent / "runs/monday", os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    assert "still going under release 0.2" in dev.said("--runs")
    os.close(handle)
    script = """
        test $WORD = saved; grep kept ~/note; git log | grep 'Committed in the jail'; grep draft src/lib.py
        grep installed .venv/lib/more.py; test -e .venv/lib/base.py -a ! -e old/gone.py
    """
    assert "continuing the work" in dev.does(script, "--profile=mine", "--name=monday")
