"""What has ended is freed at once, and what a client can make the guard hold has a bound."""

import gc
import json
import shutil
import socket
import weakref

import pytest

from bench import soak_traffic
from egressguard.server.collector import exempt_from_collection
from tests.lab import census, http2, servers, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

URLS = ["http://good.test/", "https://good.test/", "https://read.test/", "https://unlisted.test/"]


def large_policy(generation):
    padding = "".join(f"  - host{number}.g{generation}.test\n" for number in range(6000))
    return f"allow:\n  - good.test\n  - {{host: read.test, methods: [GET]}}\n{padding}"


@pytest.fixture
def start_with_census(start_guard, tmp_path):
    def stranded():
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(f"\0{tmp_path.name}")
            return json.loads(wire.read_to_end(control))

    def start(policy, carrier, **variables):
        shutil.copy(census.__file__, tmp_path / "sitecustomize.py")
        variables |= {"PYTHONPATH": tmp_path, "CENSUS_SOCKET": tmp_path.name}
        return start_guard(policy, carrier, env=variables), stranded

    return start


@pytest.mark.parametrize("carrier", CARRIERS)
def test_no_request_or_body_waits_for_the_garbage_collector(start_with_census, lab, carrier):
    """Full collections are rare, so megabytes would pile up between them, outside every quota."""
    lab.serve(servers.echo, port=soak_traffic.ECHO_PORT)
    http2.Origin(lab, "decrypted.test", soak_traffic.HTTP2_PORT, remember=False)
    guard, stranded = start_with_census(soak_traffic.policy(0), carrier, CENSUS_OF_CYCLES=1)
    client = soak_traffic.Client(guard.port, soak_traffic.roots(lab, guard), seed=1)
    stranded()
    for kind, weight in soak_traffic.MIX.items():
        for _ in range(weight * 2):
            with client.sockets:
                kind(client)
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0, what="every connection to end")
    # mitmproxy's handler of a client and h2's connection refer to themselves, but hold no traffic.
    traffic = ("builtins.frame", "mitmproxy.http.", "egressguard.protocols.", "egressguard.net.")
    assert [name for name in stranded() if name.startswith(traffic)] == []


@pytest.mark.parametrize("carrier", CARRIERS)
def test_reloading_a_large_policy_strands_no_connection(start_with_census, carrier):
    """A large policy is hidden from the garbage collector. Nothing that has ended may be hidden with it."""
    guard, stranded = start_with_census(large_policy(0), carrier)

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
