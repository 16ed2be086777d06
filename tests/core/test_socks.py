import hashlib
import socket
import time

import pytest

from tests.lab import network, wire
from tests.lab.lab import HELLO

POLICY = f"""
allow: [a.test, private.test, "a.test:9", {network.PUBLIC_V6}]
clients:
  agent: {{token_sha256: {hashlib.sha256(b"token").hexdigest()}, allow: [b.test]}}
  default: {{}}
"""
ANONYMOUS = b"\x05\x01\x00"


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(POLICY)


def by_name(name, port=443, command=1):
    return bytes([5, command, 0, 3, len(name)]) + name + port.to_bytes(2)


def by_address(address, port=443):
    family, kind = (socket.AF_INET6, 4) if ":" in address else (socket.AF_INET, 1)
    return bytes([5, 1, 0, kind]) + socket.inet_pton(family, address) + port.to_bytes(2)


def code_for(guard, request, password=None):
    sock = guard.socket()
    login = b"\x05\x02\x00\x02\x01\x01u" + bytes([len(password)]) + password if password else ANONYMOUS
    sock.sendall(login + request)
    assert wire.read_exactly(sock, 4 if password else 2) == (b"\x05\x02\x01\x00" if password else b"\x05\x00")
    return wire.read_exactly(sock, 10)[1], sock


def test_a_listed_host_is_reached_a_byte_at_a_time(guard, lab):
    sock = guard.socket()
    for byte in ANONYMOUS + by_name(b"A.test"):
        sock.sendall(bytes([byte]))
        time.sleep(0.002)
    assert wire.read_exactly(sock, 12)[:4] == b"\x05\x00\x05\x00"
    with lab.pki.client_context().wrap_socket(sock, server_hostname="a.test") as secured:
        assert wire.ask(secured, "GET", "/", "a.test").body == HELLO
    assert code_for(guard, by_address(network.PUBLIC_V6))[0] == 0


@pytest.mark.parametrize(
    ("request_bytes", "code", "reason"),
    [
        (by_name(b"bad.test"), 2, "host_not_allowed"),
        (by_name(b"a.test", 22), 2, "port_not_allowed"),
        (by_name(b"private.test"), 2, "address_not_allowed"),
        (by_name(b"0xa9fea9fe"), 2, "host_not_allowed"),
        (by_address(network.METADATA), 2, "host_not_allowed"),
        (by_address(f"::ffff:{network.METADATA}"), 2, "host_not_allowed"),
        (by_name(b"bad.test\0.a.test"), 2, "invalid_request"),
        (by_name(b""), 2, "invalid_request"),
        (by_name(b"a.test", 0), 2, "invalid_request"),
        (by_name(b"a.test", 9), 4, "connect_failure"),
        (by_name(b"a.test", command=3), 7, "protocol_not_allowed"),
        (b"\x05\x01\x00\x09", 8, "invalid_request"),
    ],
)
def test_a_refusal_has_its_code_and_its_record(guard, lab, request_bytes, code, reason):
    lab.dns.records["private.test"] = [network.PRIVATE]
    assert code_for(guard, request_bytes)[0] == code
    assert guard.records()[-1]["reason"] == reason
    assert lab.decoy.connections == []


def test_what_follows_is_checked_as_in_any_tunnel(guard, lab):
    _, sock = code_for(guard, by_name(b"a.test") + wire.real_hello("bad.test"))
    assert wire.read_to_end(sock) == wire.ACCESS_DENIED_ALERT
    _, sock = code_for(guard, by_name(b"a.test", 80))
    assert [wire.ask(sock, "GET", "/", host).status for host in ("a.test", "bad.test")] == [200, 403]


def test_the_password_is_the_token(guard, lab):
    assert [code_for(guard, by_name(b"b.test"), password)[0] for password in (b"token", None)] == [0, 2]
    assert code_for(guard, by_name(b"a.test"), b"wrong")[0] == 2
    assert guard.records()[-1]["reason"] == "client_not_allowed"


def test_a_client_with_no_usable_login_method_is_told_so(guard, lab):
    sock = guard.socket()
    sock.sendall(b"\x05\x01\x01")
    assert wire.read_to_end(sock) == b"\x05\xff"
