"""On a default address, another user of the machine cannot spend a credential."""

import os
import socket
import ssl
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

import egressguard
from egressguard.serve.local_user import OwnUserCheck
from tests.lab import wire
from tests.lab.guard import CARRIERS
from tests.sandbox import jail_user

POLICY = "allow: [b.test, {host: a.test, credential: {from_env: KEY}}]"
KEY = {"KEY": "the-real-key"}
STRANGER, GUARDS_USER = 4322, jail_user.USER
SPENT, REFUSED = (200, None), (403, "client_not_allowed")


@pytest.fixture(autouse=True)
def several_users(lab):
    if not jail_user.can_switch_users():
        pytest.skip("only root can act as another user")


@contextmanager
def acting_as(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def socket_of(user, family=socket.AF_INET):
    with acting_as(user):
        sock = socket.socket(family)
    sock.settimeout(20)
    return sock


def fetch(user, port, host="a.test", address="127.0.0.1"):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket_of(user, socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
        sock.connect((address, port))
        assert wire.ask(sock, "CONNECT", f"{host}:443", f"{host}:443").status == 200
        with context.wrap_socket(sock, server_hostname=host) as secured:
            return wire.ask(secured, "GET", "/", host).outcome


def keys_sent(lab):
    return [seen.headers["Authorization"] for seen in lab.origin.requests if "Authorization" in seen.headers]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_stranger_is_refused_only_the_credential_that_a_reload_adds(start_guard, lab, carrier):
    guard = start_guard("allow: [a.test, b.test]", carrier, env=KEY, default_address=True)
    assert fetch(STRANGER, guard.port) == SPENT
    guard.set_policy(POLICY)
    assert [fetch(STRANGER, guard.port, host) for host in ("a.test", "b.test")] == [REFUSED, SPENT]
    assert keys_sent(lab) == []
    # Java connects to an IPv4 address from an IPv6 socket.
    addresses = ["127.0.0.1", "::ffff:127.0.0.1", *["::1"] * (carrier == "mitmdump")]
    for address in addresses:
        assert [fetch(user, guard.port, address=address) for user in (STRANGER, 0)] == [REFUSED, SPENT]
    assert keys_sent(lab) == ["Bearer the-real-key"] * len(addresses)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_an_address_that_the_operator_names_is_shared(start_guard, lab, carrier):
    assert fetch(STRANGER, start_guard(POLICY, carrier, env=KEY).port) == SPENT
    assert keys_sent(lab) == ["Bearer the-real-key"]


def test_the_default_address_is_shared_once_the_variable_names_it(start_guard):
    guard = start_guard(POLICY, env=KEY | {"EGRESSGUARD_LISTEN": "127.0.0.1:3128"}, default_address=True)
    assert fetch(STRANGER, guard.port) == SPENT


@pytest.mark.parametrize(("listen", "outcome"), [(None, REFUSED), ("127.0.0.1:0", SPENT)])
def test_the_python_api_does_the_same(lab, tmp_path, monkeypatch, listen, outcome):
    monkeypatch.setenv("KEY", KEY["KEY"])
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    address = {"listen": listen} if listen else {}
    with egressguard.Guard(policy, upstream_ca=lab.pki.file, **address) as guard:
        assert [fetch(user, urlsplit(guard.url).port) for user in (STRANGER, 0)] == [outcome, SPENT]


@pytest.mark.parametrize(("user", "expected"), [(GUARDS_USER, True), (0, True), (STRANGER, False)])
def test_a_guard_of_an_ordinary_user_serves_that_user_and_root(user, expected):
    with socket.create_server(("127.0.0.1", 0)) as server, socket_of(user) as client:
        client.connect(server.getsockname())
        with acting_as(GUARDS_USER):
            assert OwnUserCheck(client.getsockname(), server.getsockname())() is expected


def test_a_connection_that_is_closed_or_unknown_is_not_taken_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as server, socket_of(STRANGER) as client:
        client.connect(server.getsockname())
        accepted, peer = server.accept()
        client.close()
        with accepted:
            assert accepted.recv(1) == b""
        assert not OwnUserCheck(peer, server.getsockname())()
        # The kernel would answer with root's listener for the first, and with an error for the second.
        assert not OwnUserCheck(server.getsockname(), ("127.0.0.1", 9))()
        assert not OwnUserCheck(("127.0.0.1", 9), server.getsockname())()
