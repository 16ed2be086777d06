"""`egressguard.Sandbox(image=...)`, and the provider for Inspect AI on top of it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.docker import world
from tests.docker.runs import Runs, existing
from tests.lab import wire
from tests.lab.guard import ROOT
from tests.sandbox.jail_lab import write

pytestmark = pytest.mark.docker

# Inspect's checks call these programs, which the base lacks.
PROGRAMS = {
    "adduser": 'for name; do :; done; [ "$1" = --help ] || echo "$name:x:2000:2000::/:/bin/sh" >>/etc/passwd',
    "userdel": 'sed -i "/^$2:/d" /etc/passwd',
    "ps": r"for file in /proc/[0-9]*/cmdline; do tr '\0' ' ' <$file; echo; done",
}


@pytest.fixture
def runs(engine, outside, tmp_path):
    return Runs(tmp_path, engine, outside)


@contextmanager
def harness(runs, engine, scenario, image):
    (runs.folder / "tmp").mkdir()
    runs.give_to_user(runs.folder)
    keywords = {"image": image, "relay_image": engine.base, "dns": world.DNS}
    keywords["upstream_ca"] = str(runs.folder / "root.pem")
    with subprocess.Popen(
        runs.as_user(sys.executable, "-m", "tests.docker.sandbox_harness", scenario, json.dumps(keywords)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=runs.environment | {"TMPDIR": str(runs.folder / "tmp")},
        cwd=ROOT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_an_image_without_python_works_as_root_and_goes_when_its_harness_is_killed(runs, engine):
    image = engine.derive("no-python", {}, "RUN rm /usr/bin/python*")
    with harness(runs, engine, "day", image) as process:
        said = [process.stdout.readline() for _ in range(5)]
        assert said == [world.HELLO] * 3 + ["refused\n", "waiting\n"]
        names = runs.containers()
        assert len(existing(*names)) == 2 and os.listdir(runs.folder / "tmp")
    wire.wait_for(lambda: not os.listdir(runs.folder / "tmp"), 60)
    assert not existing(*names) and not runs.containers()


def test_an_image_with_an_ordinary_user_passes_all_of_inspects_checks(runs, engine, tmp_path):
    files = {}
    for name, script in PROGRAMS.items():
        files[f"/usr/bin/{name}"] = write(tmp_path / name, f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    image = engine.derive("self-check", files, "USER nobody")
    with harness(runs, engine, "self_check", image) as process:
        assert (process.communicate()[0], process.returncode) == ("{}\n", 0)
    assert not runs.containers() and not os.listdir(runs.folder / "tmp")
