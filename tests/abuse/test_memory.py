"""A large policy is hidden from the garbage collector. Nothing that has ended may be hidden with it."""

import gc
import json
import shutil
import socket
import weakref

import pytest

from egressguard.server.collector import exempt_from_collection
from tests.lab import census, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

URLS = ["http://good.test/", "https://good.test/", "https://read.test/", "https://unlisted.test/"]


def large_policy(generation):
    padding = "".join(f"  - host{number}.g{generation}.test\n" for number in range(6000))
    return f"allow:\n  - good.test\n  - {{host: read.test, methods: [GET]}}\n{padding}"


@pytest.mark.parametrize("carrier", CARRIERS)
def test_reloading_a_large_policy_strands_no_connection(start_guard, tmp_path, carrier):
    shutil.copy(census.__file__, tmp_path / "sitecustomize.py")
    name = f"census-{carrier}"
    guard = start_guard(large_policy(0), carrier, env={"PYTHONPATH": tmp_path, "CENSUS_SOCKET": name})

    def stranded():
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(f"\0{name}")
            return json.loads(wire.read_to_end(control))

    def use():
        assert [guard.fetch(url).body == HELLO for url in URLS] == [True, True, True, False]

    def hang_up():
        guard.close_sockets()
        wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0, what="every seat to be free")

    use()
    # What start-up left behind does not grow.
    stranded()
    for _ in range(5):
        use()
    hang_up()
    # These are open during the reload.
    use()
    guard.set_policy(large_policy(1))
    hang_up()
    assert stranded() == {}


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_of_any_age_is_freed_and_not_frozen():
    thresholds = gc.get_threshold()
    old = Cycle()
    gc.collect()
    watched = [weakref.ref(old)]
    del old
    try:
        with exempt_from_collection():
            watched.append(weakref.ref(Cycle()))
        assert [each() for each in watched] == [None, None]
        assert gc.get_threshold() == thresholds
    finally:
        gc.unfreeze()
