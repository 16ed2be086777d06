"""What one client uses up is not missing for another, and a revocation lands all the same."""

import hashlib
import socket
import time
from datetime import UTC, datetime

import pytest

from tests.lab import http2, network, wire
from tests.lab.lab import HELLO

TOKEN = {"Proxy-Authorization": "Bearer token"}
AGENT = f"agent: {{token_sha256: {hashlib.sha256(b'token').hexdigest()}}}"


def policy(*hosts):
    clients = f"calm: {{from: ['listener:calm']}}, busy: {{from: ['listener:busy']}}, {AGENT}, default: {{}}"
    return f"{{allow: [{', '.join(('good.test', *hosts))}], clients: {{{clients}}}}}"


@pytest.fixture
def start(start_guard, tmp_path):
    def start(text, **options):
        guard = start_guard(
            text, listen=[f"{name}=unix:{tmp_path / name}" for name in ("calm", "busy")], **options
        )
        guard.calm, guard.busy = tmp_path / "calm", tmp_path / "busy"
        return guard

    return start


def test_racing_dials_cannot_take_the_descriptors(start, bystander, descriptors, lab):
    silent = [f"11.0.3.{last}" for last in range(1, 6)]
    lab.dns.records["silent.test"] = silent
    guard = start(policy("silent.test", "doomed.test"), wrapper=["prlimit", "--nofile=1024:1024"])
    doomed = guard.tls("doomed.test:443")
    with network.dropping(silent), bystander(guard, address=guard.calm) as is_served:
        for _ in range(300):
            guard.socket(guard.busy).sendall(wire.head("CONNECT", "silent.test:443", None))
        wire.wait_for(lambda: len(guard.records(host="silent.test")) == 300)
        most = max(time.sleep(0.1) or descriptors(guard) for _ in range(20))
        assert 600 < most < 700
        assert guard.set_policy(policy("silent.test"))["result"] == "loaded"
        assert wire.read_to_end(doomed) == b""
        assert is_served()


def test_without_spare_descriptors_a_dial_still_gets_past_a_dead_address(start, lab):
    lab.dns.records["slow.test"] = [network.BLACK_HOLE, network.PUBLIC]
    guard = start(policy("slow.test"))
    socks = [guard.socket(guard.busy) for _ in range(100)]
    for sock in socks:
        sock.sendall(wire.head("CONNECT", "slow.test:443", None))
    assert {wire.read_reply(sock, "CONNECT").status for sock in socks} == {200}


def test_a_listeners_client_is_counted_once_though_another_has_a_token(start):
    guard = start(policy(), limit=["connections=40", "client_connections=20"])
    for _ in range(20):
        assert wire.ask(guard.socket(guard.busy), "CONNECT", "good.test:443", None).status == 200
    for _ in range(20):
        assert wire.read_reply(guard.socket(guard.busy)).reason == "too_many_connections"
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 20)
    assert wire.ask(guard.socket(guard.calm), "CONNECT", "good.test:443", None).status == 200


def test_silent_connections_give_way_from_however_many_addresses(start):
    guard = start(policy(), limit=["connections=40", "client_connections=20", "head_timeout=60s"])
    for _ in range(20):
        guard.tunnel("good.test:443")
    silent = [
        guard.keep(socket.create_connection(("127.0.0.1", guard.port), 10, (f"127.0.1.{number % 5}", 0)))
        for number in range(60)
    ]
    assert wire.read_reply(silent[0]).reason == "too_many_connections"
    for _ in range(10):
        guard.tunnel("good.test:443", TOKEN)
        assert wire.ask(guard.socket(guard.calm), "CONNECT", "good.test:443", None).status == 200


def test_one_of_several_clients_never_gets_every_connection(start):
    guard = start(policy(), limit=["connections=40"])
    statuses = [
        wire.ask(guard.socket(guard.busy), "CONNECT", "good.test:443", None).status for _ in range(32)
    ]
    assert statuses == [200] * 30 + [503] * 2


def test_one_client_cannot_take_every_http2_stream(start, lab):
    origin = http2.Origin(lab, "h2.test", 7014)
    guard = start(policy("{host: h2.test, ports: [7014], inspect: true}"))
    for _ in range(16):
        client = http2.connect(guard, "h2.test:7014")
        last = [client.request("h2.test:7014", "/deaf", "POST", end=False) for _ in range(100)][-1]
        wire.wait_for(lambda: len(guard.records(http_version="2")) % 100 == 0)
    assert client.finished(last).outcome == (503, "too_many_connections")
    wire.wait_for(lambda: len(origin.requests) == 1536)
    assert http2.connect(guard, "h2.test:7014", TOKEN).fetch("h2.test:7014", "/").body == HELLO


def test_an_entry_stays_expired_after_the_clock_has_stepped_back(start_guard, tmp_path):
    """The guard's clock is moved from outside, through a file."""
    offset = tmp_path / "offset"
    shifted = f"time.time = lambda real=time.time: real() + int(os.readlink({str(offset)!r}))"
    (tmp_path / "sitecustomize.py").write_text(f"import os, time\n{shifted}\n")

    def step_to(seconds):
        (tmp_path / "next").symlink_to(str(seconds))
        (tmp_path / "next").replace(offset)

    step_to(0)
    expires = datetime.fromtimestamp(time.time() + 3600, UTC).isoformat()
    guard = start_guard(f"allow: [{{host: a.test, expires: '{expires}'}}]", env={"PYTHONPATH": tmp_path})
    for _ in range(3):
        step_to(7200)
        assert guard.connect("a.test:443").reason == "host_not_allowed"
        step_to(0)
        sock = guard.tls("a.test:443")
        step_to(7200)
        assert wire.read_to_end(sock) == b""


def test_refused_strangers_that_stay_connected_hold_few_descriptors(start_guard, descriptors):
    guard = start_guard(f"{{allow: [good.test], clients: {{{AGENT}}}}}", limit=["connections=20"])
    before = descriptors(guard)
    assert {guard.connect("good.test:443").status for _ in range(300)} == {407}
    assert descriptors(guard) - before < 20 + 16 + 5
