"""A web page cannot read the admin address by pointing its own name at it."""

import socket

import pytest

from tests.lab import network, wire
from tests.lab.guard import CARRIERS

OWN = ["127.0.0.1", "127.0.0.1:9750", "[::1]:9750", "localhost:9750", "LocalHost"]
FOREIGN = ["evil.test", "evil.test:9750", "localhost.evil.test", "127.0.0.1.evil.test", "evil$.test"]


def status(guard, address, host, path="/metrics", method="GET"):
    with socket.create_connection((address, guard.admin_port), 20) as sock:
        return wire.ask(sock, method, path, host).status


def on_every_address(start_guard, carrier="serve", **flags):
    port = network.free_port()
    guard = start_guard("allow: [a.test]", carrier, start=False, admin=f"0.0.0.0:{port}", **flags)
    guard.admin_port = port
    return guard.start()


@pytest.mark.parametrize("carrier", CARRIERS)
def test_on_loopback_only_addresses_and_localhost_are_answered(start_guard, carrier):
    guard = start_guard("allow: [a.test]", carrier, ask=True)
    assert {status(guard, "127.0.0.1", host) for host in OWN} == {200}
    assert {status(guard, "127.0.0.1", host) for host in FOREIGN} == {421}
    for path in ("/healthz", "/livez", "/", "/review.json", "/questions.json"):
        assert status(guard, "127.0.0.1", "evil.test", path) == 421
    assert status(guard, "127.0.0.1", "evil.test", "/answer", "POST") == 421
    # The image's health check sends no Host.
    with wire.connect(guard.admin_port) as sock:
        sock.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert wire.read_reply(sock, "GET").status == 200


def test_on_another_address_any_name_can_scrape(start_guard):
    guard = on_every_address(start_guard)
    for host in ("guard:9750", "guard-metrics.egressguard.svc.cluster.local:9750"):
        assert [status(guard, address, host) for address in (network.HOME_PUBLIC, "127.0.0.1")] == [200, 421]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_the_names_of_admin_host_hold_on_every_address(start_guard, carrier):
    guard = on_every_address(start_guard, carrier, admin_host=["guard", "Metrics.test"])
    for address in (network.HOME_PUBLIC, "127.0.0.1"):
        assert {status(guard, address, host) for host in ("guard:9750", "metrics.test", *OWN)} == {200}
        assert {status(guard, address, host) for host in FOREIGN} == {421}
