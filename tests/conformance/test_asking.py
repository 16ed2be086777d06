"""--ask: what is held, and what an answer does."""

import socket

import pytest

from tests.lab import network, wire
from tests.lab.asking import held_get, held_tunnel, person, question_about, questions, send_get
from tests.lab.lab import HELLO

POLICY = """\
# Kept by --always.
deny: [denied.test]
allow:
  - listed.test
  - {host: "*.narrow.test", methods: [GET]}
  - {host: lapsed.test, methods: [GET], expires: 2020-01-01T00:00:00Z}
  - {host: metered.test, upload_limit: 1MB/day}
"""
FLAGS = {"ask": True, "run": "tuesday"}
REFUSED = (403, "host_not_allowed")


def from_elsewhere(guard):
    return guard.keep(socket.create_connection(("127.0.0.1", guard.port), 10, ("127.0.1.7", 0)))


def test_requests_share_a_question_and_nothing_leaves_before_the_yes(guard, lab, name):
    socks = [send_get(guard, name) for _ in range(3)]
    question = question_about(guard, name, waiting=3)
    assert questions(guard) == [question | {"seconds_left": pytest.approx(55, abs=5)}]
    assert (question["port"], question["client"], question["run"]) == (80, "default", "tuesday")
    assert guard.fetch("http://listed.test/").status == 200
    assert not lab.dns.asked(name)

    result = person(guard, "approve", name.upper())
    assert f"Approved {name}:80 for client default, run tuesday, until" in result.stdout
    assert [wire.read_reply(sock).body for sock in socks] == [HELLO] * 3
    assert guard.fetch(f"http://{name}/").status == 200
    (event,) = guard.records("approval", host=name)
    assert (event["answer"], event["question"], event["run"]) == ("approve", question["id"], "tuesday")
    assert event["by"].startswith("user:")
    assert {(r["decision"], r["rule"]) for r in guard.records(host=name)} == {("allow", "approval")}
    assert guard.policy_file.read_text() == POLICY


def test_a_yes_is_for_one_sandbox_name_and_port(guard, name):
    first = held_get(guard, name)
    person(guard, "approve", f"{name}:80")
    assert wire.read_reply(first).status == 200
    for sock, target in ((from_elsewhere(guard), name), (None, f"{name}:8080"), (None, f"sub.{name}")):
        sock = send_get(guard, target, sock)
        question_about(guard, target.partition(":")[0])
        assert person(guard, "reject", target).exit_code == 0
        assert wire.read_reply(sock).outcome == REFUSED
    assert guard.fetch(f"http://{name}/").status == 200


def test_a_no_is_the_usual_refusal_is_remembered_and_can_be_changed(guard, lab, name):
    sock = held_get(guard, name)
    assert person(guard, "reject", name).exit_code == 0
    assert wire.read_reply(sock).outcome == guard.fetch(f"http://{name}/").outcome == REFUSED
    assert not lab.dns.asked(name)
    assert "has to try again" in person(guard, "approve", name).stdout
    assert guard.fetch(f"http://{name}/").status == 200
    assert [event["answer"] for event in guard.records("approval", host=name)] == ["reject", "approve"]


def test_a_question_carries_learns_warnings(guard):
    held_get(guard, "pastebin.com")
    assert "file-drop service" in question_about(guard, "pastebin.com")["warnings"][0]


def test_an_unlisted_port_is_asked_about(guard):
    sock = held_tunnel(guard, "listed.test", 8080)
    person(guard, "reject", "listed.test:8080")
    assert wire.read_reply(sock, "CONNECT").outcome == (403, "port_not_allowed")


def test_what_a_yes_could_not_allow_is_refused_at_once(guard):
    before = guard.records("question")
    targets = ["denied.test:443", "sub.denied.test:443", "a.narrow.test:8443", "lapsed.test:443"]
    targets += ["metered.test:8443", f"{network.PUBLIC}:443", f"{network.METADATA}:80", "[2a00:11::1]:443"]
    for target in [*targets, "egressguard-verify.invalid:443"]:
        assert guard.connect(target).status == 403, target
    assert guard.fetch("http://a.narrow.test/", "POST", body=b"x").reason == "method_not_allowed"
    assert guard.send(wire.head("GET", "http://forged.test/", "listed.test")).outcome == REFUSED
    assert guard.records("question") == before


@pytest.mark.parametrize("address", [network.METADATA, network.PRIVATE, "127.0.0.1"])
def test_addresses_are_judged_after_a_yes(guard, lab, name, address):
    lab.dns.records[name] = [address]
    sock = held_get(guard, name)
    person(guard, "approve", name)
    assert wire.read_reply(sock).outcome == (403, "address_not_allowed")
    assert not lab.decoy.requests


def test_once_releases_a_tunnel_with_its_requests_and_nothing_later(guard, name):
    tunnel = held_tunnel(guard, name)
    person(guard, "approve", name, "--once")
    assert wire.read_reply(tunnel, "CONNECT").status == 200
    later = held_get(guard, name)
    guard.set_policy(POLICY + "  - another.test\n")
    assert [wire.ask(tunnel, "GET", "/", name).status for _ in range(2)] == [200, 200]
    assert question_about(guard, name)["waiting"] == 1
    person(guard, "reject", name)
    assert wire.read_reply(later).outcome == REFUSED


@pytest.mark.parametrize("end", ["time", "reject", "deny", "restriction"])
def test_an_approvals_end_closes_its_connections(guard, name, end):
    tunnel = held_tunnel(guard, name)
    person(guard, "approve", name, "--for", "2s" if end == "time" else "1h")
    assert wire.read_reply(tunnel, "CONNECT").status == 200
    assert wire.ask(tunnel, "GET", "/", name).status == 200
    if end == "reject":
        assert person(guard, "reject", name).exit_code == 0
    elif end == "deny":
        guard.set_policy(POLICY.replace("denied.test", name))
    elif end == "restriction":
        guard.set_policy(POLICY + f"  - {{host: {name}, ports: [443], methods: [GET]}}\n")
    (record,) = wire.wait_for(lambda: guard.records(host=name, decision="deny"))
    assert record["detail"].startswith("the approval ended")
    assert b" 200 " not in wire.read_to_end(tunnel)
    if end == "time":
        held_get(guard, name)
    else:
        assert guard.fetch(f"http://{name}/").status == 403


def test_a_reload_settles_the_questions_that_it_decides(guard, name):
    allowed, denied = held_get(guard, name), held_get(guard, "soon.test")
    guard.set_policy(POLICY.replace("denied.test", "soon.test") + f"  - {name}\n")
    assert (wire.read_reply(allowed).status, wire.read_reply(denied).outcome) == (200, REFUSED)
    assert questions(guard) == []


def test_always_also_edits_the_guards_policy(guard, name):
    sock = held_get(guard, name)
    guard.after_load(lambda: person(guard, "approve", name, "--always"))
    assert wire.read_reply(sock).status == 200
    assert guard.policy_file.read_text() == POLICY + f"  - {name}\n"
    assert guard.fetch(f"https://{name}/").status == 200


def test_a_client_that_leaves_withdraws_its_own_request_even_with_a_body_unread(guard, lab, name):
    tunnel, upload = held_tunnel(guard, name), guard.socket()
    upload.sendall(wire.head("POST", f"http://{name}/", name, {"Content-Length": 9}))
    question_about(guard, name, waiting=2)
    upload.sendall(b"half")
    upload.close()
    assert wire.wait_for(lambda: guard.records(host=name, method="POST"))[0]["reason"] == "host_not_allowed"
    assert question_about(guard, name)["waiting"] == 1
    tunnel.close()
    wire.wait_for(lambda: not questions(guard))
    result = person(guard, "approve", name)
    assert (result.exit_code, "no question about" in result.stderr) == (1, True)
    assert not lab.dns.asked(name)
    held_get(guard, name)


def test_a_sandbox_has_twenty_questions_and_leaves_room_for_others(guard, name):
    wire.wait_for(lambda: not questions(guard))
    for number in range(20):
        send_get(guard, f"n{number}.{name}")
    wire.wait_for(lambda: len(questions(guard)) == 20)
    assert guard.fetch(f"http://{name}/").outcome == REFUSED
    send_get(guard, f"n0.{name}")
    question_about(guard, f"n0.{name}", waiting=2)
    send_get(guard, name, from_elsewhere(guard))
    assert question_about(guard, name)["peer"].startswith("127.0.1.7:")
    guard.close_sockets()
    wire.wait_for(lambda: not questions(guard))


def test_a_yes_keeps_the_checks_on_a_tunnels_first_bytes(guard, lab, name):
    tunnel = held_tunnel(guard, name, 443)
    person(guard, "approve", name)
    assert wire.read_reply(tunnel, "CONNECT").status == 200
    tunnel.sendall(wire.real_hello("denied.test"))
    assert wire.read_to_end(tunnel) == wire.ACCESS_DENIED_ALERT
    guard.tunnel(f"{name}:443").sendall(b"SSH-2.0-x\r\n")
    wire.wait_for(lambda: guard.records(host=name, reason="protocol_not_allowed"))
    assert guard.fetch(f"https://{name}/").body == HELLO


def test_ssh_over_socks_is_asked_about_as_raw_tcp(guard, lab, name):
    lab.serve(lambda sock: sock.sendall(b"SSH-2.0-lab\r\n"), port=22)
    sock = guard.socket()
    sock.sendall(b"\5\1\0" + b"\5\1\0\3" + bytes([len(name)]) + name.encode() + b"\0\x16")
    question = question_about(guard, name)
    assert (question["protocol"], "any protocol" in question["warnings"][0]) == ("tcp", True)
    person(guard, "approve", name)
    assert wire.read_until(sock, b"\r\n").endswith(b"SSH-2.0-lab\r\n")
