"""Every test here runs twice: against `egressguard serve`, and against a stock mitmdump with the addon."""

import itertools

import pytest

from tests.lab.guard import CARRIERS

_numbers = itertools.count()


@pytest.fixture(scope="module", params=CARRIERS)
def module_guard(request, start_module_guard):
    guard = start_module_guard(request.module.POLICY, request.param, **getattr(request.module, "FLAGS", {}))
    yield guard
    assert "Traceback" not in guard.output, guard.output
    guard.stop()


@pytest.fixture
def guard(request, module_guard, lab):
    """A guard with the module's POLICY and FLAGS."""
    module_guard.set_policy(request.module.POLICY)
    yield module_guard
    module_guard.close_sockets()


@pytest.fixture
def name():
    """A name under *.example.com that no guard has in its DNS cache."""
    return f"host{next(_numbers)}.example.com"
