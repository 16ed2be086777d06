"""Changing the policy under a running guard."""

import os
import shutil
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.lab import network, servers, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

POLICY = "allow: [a.test, b.test]"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def is_closed(sock):
    wire.read_to_end(sock)
    return True


def test_removing_a_host_ends_its_connections_and_no_others(guard, lab):
    websocket, download = guard.socket(), guard.socket()
    assert wire.ask(websocket, "GET", "http://a.test/websocket", "a.test", UPGRADE).status == 101
    download.sendall(wire.head("GET", f"http://a.test/bytes/{10**12}", "a.test"))
    wire.read_exactly(download, 100_000)
    inner = guard.tunnel("a.test:80")
    assert wire.ask(inner, "GET", "/", "a.test").body == HELLO
    kept = guard.socket()
    assert wire.ask(kept, "GET", "http://a.test/", "a.test").body == HELLO
    doomed = [guard.tls("a.test:443"), guard.tunnel("a.test:443"), websocket, inner, download]
    spared = guard.tls("b.test:443")

    guard.set_policy("allow: [b.test]")
    assert all(map(is_closed, doomed))
    assert wire.ask(kept, "GET", "http://a.test/", "a.test").reason == "host_not_allowed"
    assert wire.ask(spared, "GET", "/", "b.test").body == HELLO
    assert len(guard.records(host="a.test", detail="the policy changed, or the entry expired")) == len(doomed)


@pytest.mark.parametrize(
    ("tighter", "reason"),
    [
        ("allow: [{host: a.test, methods: [GET]}]", "protocol_not_allowed"),
        (f"{{allow: [a.test], deny: [{network.PUBLIC}]}}", "address_not_allowed"),
        ("{allow: [a.test], clients: {other: {from: [10.1.0.0/24]}}}", "client_not_allowed"),
    ],
)
def test_a_tunnel_that_a_tighter_entry_could_not_govern_is_closed(guard, tighter, reason):
    sock = guard.tls("a.test:443")
    guard.set_policy(tighter)
    assert is_closed(sock)
    assert guard.records()[-1]["reason"] == reason


def test_taking_protocol_tcp_away_closes_raw_tunnels(guard, lab):
    port = lab.serve(servers.echo).port
    guard.set_policy(f"allow: [{{host: a.test, ports: [{port}], protocol: tcp}}]")
    sock = guard.tunnel(f"a.test:{port}")
    sock.sendall(b"\0")
    assert sock.recv(1) == b"\0"
    guard.set_policy(f"allow: [a.test:{port}]")
    assert is_closed(sock)


def test_no_refusal_text_is_written_into_a_raw_tunnel(guard, lab):
    port = lab.serve(servers.echo).port
    guard.set_policy(f"allow: [{{host: a.test, ports: [{port}], protocol: tcp}}]")
    sock = guard.tunnel(f"a.test:{port}")
    guard.set_policy("allow: []")
    assert wire.read_to_end(sock) == b""


def test_a_host_removed_during_its_look_up_is_not_dialled(guard, lab, name):
    guard.set_policy(f"allow: [{name}]")
    loads = len(guard.records("policy"))
    lab.dns.records[name] = lambda _: (
        wire.wait_for(lambda: guard.records("policy")[loads:]) and [network.PUBLIC]
    )
    sock = guard.socket()
    sock.sendall(wire.head("CONNECT", f"{name}:443", None))
    wire.wait_for(lambda: lab.dns.asked(name))
    guard.set_policy("allow: []")
    assert wire.read_reply(sock).reason == "host_not_allowed"
    assert lab.origin.connections == []


def test_an_entry_ends_by_itself(guard):
    soon = (datetime.now(UTC) + timedelta(seconds=4)).isoformat()
    guard.set_policy(f"allow: [{{host: a.test, expires: '{soon}'}}]")
    assert [guard.connect("a.test:443").status for _ in range(3)] == [200] * 3
    assert is_closed(guard.tls("a.test:443"))
    assert guard.connect("a.test:443").reason == "host_not_allowed"


def test_a_bad_file_keeps_the_last_good_policy(guard):
    good = guard.records("policy")[-1]["policy"]
    spoilers = [
        lambda: guard.write_policy("allow: [c.test"),
        lambda: guard.write_policy(""),
        lambda: guard.write_policy("{allow: [c.test], tests: {deny: [https://c.test]}}"),
        guard.policy_file.unlink,
    ]
    for spoil in spoilers:
        record = guard.after_load(spoil)
        assert (record["result"], record["policy"]) == ("failed", good)
        assert record["errors"][0].startswith(str(guard.policy_file))
        assert guard.metric("egressguard_policy_valid") == 0
        assert (guard.connect("a.test:443").status, guard.connect("c.test:443").status) == (200, 403)
    record = guard.after_load(lambda: guard.write_policy("allow: [c.test]"))
    assert guard.metric("egressguard_policy_valid") == 1
    assert guard.metric("egressguard_policy_info", sha256=record["policy"], mode="enforce") == 1
    assert (guard.connect("a.test:443").status, guard.connect("c.test:443").status) == (403, 200)


def test_a_forgotten_allow_test_does_not_keep_a_host_open(guard):
    assert guard.set_policy("{allow: [b.test], tests: {allow: [https://a.test]}}")["result"] == "loaded"
    assert guard.connect("a.test:443").status == 403
    wire.wait_for(lambda: "the allow test 'https://a.test' fails" in guard.output)


def test_a_file_that_is_still_being_written_is_not_applied(guard):
    def write_slowly():
        with guard.policy_file.open("w") as file:
            file.write('allow: ["*.test"]\n')
            for _ in range(300):
                file.write("#\n")
                file.flush()
                time.sleep(0.002)
            file.write("deny: [c.test]\n")

    guard.after_load(write_slowly)
    assert (guard.connect("d.test:443").status, guard.connect("c.test:443").status) == (200, 403)


def test_sighup_reloads(guard):
    assert guard.after_load(lambda: guard.process.send_signal(signal.SIGHUP))["result"] == "loaded"


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_configmaps_symlink_swap_applies_with_equal_size_and_time(start_guard, tmp_path, carrier):
    def publish(host):
        (tmp_path / host).mkdir()
        (tmp_path / host / "policy.yaml").write_text(f"allow: [{host}]")
        os.utime(tmp_path / host / "policy.yaml", (0, 0))
        old = (tmp_path / "..data").resolve()
        (tmp_path / "..new").symlink_to(host)
        (tmp_path / "..new").replace(tmp_path / "..data")
        if old.name != "..data":
            shutil.rmtree(old)

    publish("a.test")
    (tmp_path / "policy.yaml").symlink_to("..data/policy.yaml")
    guard = start_guard(None, carrier, policy_file=tmp_path / "policy.yaml")
    for host in ("b.test", "c.test"):
        guard.after_load(lambda host=host: publish(host))
        assert (guard.connect(f"{host}:443").status, guard.connect("a.test:443").status) == (200, 403)
