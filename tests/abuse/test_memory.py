"""What has ended is freed at once, and what a client can make the guard hold has a bound."""

import gc
import json
import shutil
import socket
import time
import weakref
from pathlib import Path

import pytest

from bench import processes, soak_traffic
from egressguard.serve.collector import exempt_from_collection
from tests.lab import census, http2, servers, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

URLS = ["http://good.test/", "https://good.test/", "https://read.test/", "https://unlisted.test/"]


def large_policy(generation):
    padding = "".join(f"  - host{number}.g{generation}.test\n" for number in range(6000))
    return f"allow:\n  - good.test\n  - {{host: read.test, methods: [GET]}}\n{padding}"


@pytest.fixture
def start_with_census(start_guard, tmp_path):
    def ask(question):
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(f"\0{tmp_path.name}")
            control.sendall(f"{question}\n".encode())
            return json.loads(wire.read_to_end(control))

    def start(policy, carrier, **variables):
        shutil.copy(census.__file__, tmp_path / "sitecustomize.py")
        variables |= {"PYTHONPATH": tmp_path, "CENSUS_SOCKET": tmp_path.name}
        guard = start_guard(policy, carrier, env=variables, workers=1 if carrier == "serve" else None)
        # A supervisor carries no traffic, so a census of it would always be clean.
        assert ask("pid") == guard.serving_pid
        return guard, ask

    return start


@pytest.mark.parametrize("carrier", CARRIERS)
def test_no_request_or_body_waits_for_the_garbage_collector(start_with_census, lab, carrier):
    """Full collections are rare, so megabytes would pile up between them, outside every quota."""
    lab.serve(servers.echo, port=soak_traffic.ECHO_PORT)
    http2.Origin(lab, "decrypted.test", soak_traffic.HTTP2_PORT, remember=False)
    guard, ask = start_with_census(soak_traffic.policy(0), carrier, CENSUS_OF_CYCLES=1)
    client = soak_traffic.Client(guard.port, soak_traffic.roots(lab, guard), seed=1)
    ask("stranded")
    for kind, weight in soak_traffic.MIX.items():
        for _ in range(weight * 2):
            with client.sockets:
                kind(client)
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0, what="every connection to end")
    # mitmproxy's handler of a client and h2's connection refer to themselves, but hold no traffic.
    traffic = ("builtins.frame", "mitmproxy.http.", "egressguard.core.wire.", "egressguard.core.net.")
    found = ask("stranded")
    assert [name for name in found if name.startswith(traffic)] == []
    # A variable may still hold the latest one.
    assert found.get("leaked error", 0) <= 1


@pytest.mark.parametrize("carrier", CARRIERS)
def test_reloading_a_large_policy_strands_no_connection(start_with_census, carrier):
    """A large policy is hidden from the garbage collector. Nothing that has ended may be hidden with it."""
    guard, ask = start_with_census(large_policy(0), carrier)

    def use():
        assert [guard.fetch(url).body == HELLO for url in URLS] == [True, True, True, False]

    def hang_up():
        guard.close_sockets()
        wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0, what="every seat to be free")

    use()
    # What start-up left behind does not grow.
    ask("stranded")
    for _ in range(5):
        use()
    hang_up()
    # These are open during the reload.
    use()
    guard.set_policy(large_policy(1))
    hang_up()
    assert ask("stranded") == {}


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


@pytest.fixture
def small_kernel_buffers(lab):
    """Or the kernel would take gigabytes before the guard had to wait. The settings are the lab's own."""
    settings = {Path("/proc/sys/net/ipv4/tcp_wmem"): "4096 16384 16384"}
    settings[Path("/proc/sys/net/ipv4/tcp_rmem")] = "4096 524288 524288"
    before = {path: path.read_text() for path in settings}
    for path, text in settings.items():
        path.write_text(text)
    yield
    for path, text in before.items():
        path.write_text(text)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_decrypted_downloads_that_are_never_read_hold_bounded_memory(
    start_with_census, lab, bystander, small_kernel_buffers, carrier
):
    sent = []

    def endless(handler):
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 * 1024)
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100000000000\r\n\r\n")
        while True:
            sent.append(handler.wfile.write(bytes(256 * 1024)))

    def origin_waits():
        before = len(sent)
        time.sleep(0.5)
        return len(sent) == before

    lab.origin.routes["/endless"] = endless
    guard, ask = start_with_census("allow: [good.test, {host: read.test, inspect: true}]", carrier)
    with bystander(guard) as is_served:
        socks = [guard.tls("read.test:443") for _ in range(400)]
        ask("peak")
        for sock in socks:
            sock.sendall(wire.head("GET", "/endless", "read.test"))
        assert {sock.recv(12) for sock in socks} == {b"HTTP/1.1 200"}
        wire.wait_for(origin_waits, 60, "the guard to stop reading")
        held = ask("peak")
        assert is_served()
    # One client's share of the buffers, and for each download a small read and its exchange or flow.
    assert held < 12 * 2**20 + len(socks) * {"serve": 28, "mitmdump": 52}[carrier] * 1024


def test_the_addon_gives_back_the_memory_of_a_burst_of_bodies(start_guard, lab):
    def unfinished(handler):
        handler.reply(headers={"Content-Length": 1_000_000})
        handler.wfile.write(bytes(999_999))
        handler.rfile.read()

    def added():
        return processes.resident_bytes(guard.process.pid) - idle

    lab.origin.routes["/unfinished"] = unfinished
    guard = start_guard("allow: [good.test, {host: read.test, inspect: true}]", "mitmdump")
    assert guard.fetch("https://read.test/").body == HELLO
    idle = processes.resident_bytes(guard.process.pid)
    socks = [guard.socket() for _ in range(60)]
    for sock in socks:
        sock.sendall(wire.head("GET", "http://good.test/unfinished", "good.test"))
    for sock in socks:
        wire.read_exactly(sock, 999_999)
    assert added() > 50e6
    # What these allocate lies above the bodies in the heap, and stays.
    for _ in range(20):
        assert guard.fetch("https://read.test/").body == HELLO
    for sock in socks:
        sock.close()
    wire.wait_for(lambda: added() < 20e6, what="the memory to go back")
