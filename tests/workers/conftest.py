import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab import wire
from tests.lab.guard import ROOT


@pytest.fixture
def start(start_guard):
    """A guard with two workers, unless told otherwise. None of its processes may print a traceback."""
    guards = []

    def start(policy="allow: [a.test]", **options):
        guards.append(start_guard(policy, **{"workers": 2} | options))
        return guards[-1]

    yield start
    for guard in guards:
        assert "Traceback" not in guard.output, guard.output


@contextmanager
def _only(guard, pid):
    others = [each for each in guard.workers if each != pid]
    for other in others:
        os.kill(other, signal.SIGSTOP)
        wire.wait_for(lambda other=other: ") T " in Path(f"/proc/{other}/stat").read_text())
    try:
        yield
    finally:
        for other in others:
            os.kill(other, signal.SIGCONT)


@pytest.fixture
def socket_to():
    """socket_to(guard, pid): a connection that this worker has accepted."""

    def socket_to(guard, pid):
        with _only(guard, pid):
            sock = guard.socket()
            port = f":{guard.port:04X} 00000000:0000 0A 00000000:00000000"
            wire.wait_for(lambda: port in Path("/proc/self/net/tcp").read_text(), what="the queue to empty")
        return sock

    return socket_to


@pytest.fixture
def through_each(socket_to):
    """through_each(guard, host): the reply to a GET, from each worker."""

    def through_each(guard, host, headers=None, path="/"):
        return [
            wire.ask(socket_to(guard, pid), "GET", f"http://{host}{path}", host, headers)
            for pid in guard.workers
        ]

    return through_each


@pytest.fixture
def installed(tmp_path):
    """A copy of the package for a test to upgrade, and the variable that makes a guard run it."""
    shutil.copytree(ROOT / "egressguard", tmp_path / "egressguard", ignore=shutil.ignore_patterns("*.so"))
    return tmp_path / "egressguard", {"PYTHONPATH": tmp_path}


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
