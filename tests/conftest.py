import os
from functools import partial

import pytest
from hypothesis import settings

from tests.lab import network, programs
from tests.lab.guard import Guard
from tests.lab.lab import Lab

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_NO_LAB = pytest.StashKey[str | None]()


def pytest_configure(config):
    """Every test process seals itself before any test runs. Docker tests seal their own containers."""
    config.stash[_NO_LAB] = "Docker tests run outside the lab"
    if config.option.markexpr != "docker":
        try:
            network.seal()
            config.stash[_NO_LAB] = None
        except network.Unavailable as error:
            config.stash[_NO_LAB] = str(error)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        if not (item.get_closest_marker("docker") and "no Docker engine" in reason):
            report.outcome, report.longrepr = "failed", f"a skip is a failure under CI=true. {reason}"
    return report


@pytest.fixture(scope="session")
def whole_lab(pytestconfig, tmp_path_factory):
    """For fixtures that outlive one test. Tests ask for `lab`."""
    if reason := pytestconfig.stash[_NO_LAB]:
        pytest.skip(reason)
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def lab(whole_lab):
    whole_lab.reset()
    yield whole_lab
    whole_lab.reset()


def _guard_factory(lab, tmp_path_factory):
    guards = []

    def make(policy, carrier="serve", *, start=True, **options):
        guards.append(Guard(lab, tmp_path_factory.mktemp("guard"), policy, carrier, **options))
        return guards[-1].start() if start else guards[-1]

    yield make
    for guard in guards:
        guard.stop()


@pytest.fixture
def start_guard(lab, tmp_path_factory):
    """start_guard(policy, carrier="serve", **flags) gives a running Guard, until the test ends."""
    yield from _guard_factory(lab, tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_guard(whole_lab, tmp_path_factory):
    """The same, until the module ends. A start costs a second, so share a guard where you can."""
    yield from _guard_factory(whole_lab, tmp_path_factory)


@pytest.fixture
def egressguard(tmp_path):
    """Runs the installed command, with `tmp_path` as its home folder."""
    return partial(programs.egressguard, tmp_path)
