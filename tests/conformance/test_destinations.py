"""Which names and addresses are reached, and that a refused one sees neither a packet nor a query."""

import itertools
import json
import socket
import struct
import threading

import pytest

from tests.lab import dns_server, network, wire
from tests.lab.lab import HELLO, LOOT

POLICY = f"""
allow:
  - "*.example.com"
  - "*.example.com:8443"
  - "*.good.test"
  - in-hosts-file.test
  - other.test
  - {{host: mirror.test, addresses: [10.0.0.0/24]}}
  - {{host: "*.broad.test", addresses: [10.0.0.0/8, 100.64.0.0/10, 168.0.0.0/7, "fc00::/7", 127.0.0.0/8]}}
  - "[{network.DOCUMENTATION_V6}]:8443"
  - "[{network.DOCUMENTATION_V6}]:8080"
  - {network.MORE_PUBLIC[0]}
deny:
  - ci.example.com:8443
  - bücher.example.com
  - paste.example.com
  - {network.PUBLIC_DECOY}
treat_as_public: [198.18.0.0/15]
"""
FLAGS = {"limit": ["dns_timeout=2s", "connect_timeout=2s"]}

METADATA_SPELLINGS = [
    "169.254.169.254",
    "169.254.169.254.",
    "2852039166",
    "0xa9fea9fe",
    "0XA9.0xFE.0xa9.0xfe",
    "0251.0376.0251.0376",
    "025177524776",
    "169.254.43518",
    "169.16689662",
    "[::ffff:169.254.169.254]",
    "[::ffff:a9fe:a9fe]",
    "１６９。２５４。１６９。２５４",
]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_listed_host_is_reached_and_logged(guard, name, scheme):
    assert guard.fetch(f"{scheme}://{name}/a?token=hunter2").body == HELLO
    guard.close_sockets()
    (record,) = guard.records(host=name)
    assert record.pop("writer") and record.pop("seq") and record.pop("prev")
    assert record | {"time": None, "id": None, "peer": None} == {
        "v": 1,
        "time": None,
        "event": "decision",
        "id": None,
        "decision": "allow",
        "reason": None,
        "client": "default",
        "peer": None,
        "method": "GET" if scheme == "http" else "CONNECT",
        "asked": name,
        "host": name,
        "port": 80 if scheme == "http" else 443,
        "path": "/a" if scheme == "http" else None,
        "addresses": [network.PUBLIC],
        "address_class": "public",
        "rule": "*.example.com",
        "policy": guard.records("policy")[-1]["policy"],
        "detail": None,
        "http_version": "1.1",
        "stream": None,
        "protocol": None,
        "sandbox": None,
    }
    (closed,) = wire.wait_for(lambda: guard.records("close", id=record["id"]))
    assert (closed["address"], closed["client"], closed["host"]) == (network.PUBLIC, "default", name)
    assert closed["status"] == (200 if scheme == "http" else None)
    assert closed["bytes_up"] > 0 and closed["bytes_down"] > len(HELLO)
    assert "hunter2" not in guard.log_file.read_text()


def test_a_refusal_says_why_in_the_status_line_headers_and_body(guard, lab):
    reply = guard.connect("marker123.evil.example:443")
    assert reply.status == 403
    assert reply.phrase == "host_not_allowed: marker123.evil.example:443 is not in the egress policy"
    assert reply.reason == "host_not_allowed"
    assert reply.headers["Proxy-Status"] == "egressguard; error=http_request_denied"
    assert b"retrying will not help" in reply.body and b"ask your operator" in reply.body
    assert guard.record_of(reply)["host"] == "marker123.evil.example"
    assert lab.dns.queries == []


def test_a_refusal_is_json_for_a_client_that_accepts_it(guard):
    reply = guard.fetch("http://bad.test/", headers={"Accept": "application/json"})
    body = json.loads(reply.body)
    assert (body["reason"], body["host"], body["port"], body["id"]) == (
        "host_not_allowed",
        "bad.test",
        80,
        reply.id,
    )


def test_a_refused_head_has_no_body(guard):
    sock = guard.socket()
    sock.sendall(wire.head("HEAD", "http://bad.test/", "bad.test"))
    assert wire.read_to_end(sock).endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("ci.example.com:8443", "host_not_allowed"),
        ("ci.example.com.:8443", "host_not_allowed"),
        ("CI.Example.com:8443", "host_not_allowed"),
        ("xn--bcher-kva.example.com:443", "host_not_allowed"),
        ("BÜCHER.example.com:443", "host_not_allowed"),
        ("deep.paste.example.com:443", "host_not_allowed"),
        ("notgood.test:443", "host_not_allowed"),
        ("good.test.bad.test:443", "host_not_allowed"),
        ("good.test:443", "host_not_allowed"),
        ("api.example.com:22", "port_not_allowed"),
        ("api.example.com:5432", "port_not_allowed"),
        (f"{network.PUBLIC}:443", "host_not_allowed"),
    ],
)
def test_a_near_miss_is_refused_without_a_look_up(guard, lab, target, reason):
    assert guard.connect(target).outcome == (403, reason)
    assert (lab.dns.queries, lab.origin.connections) == ([], [])


@pytest.mark.parametrize(
    "target",
    ["ci.example.com:443", "a.good.test:443", "a.b.GOOD.test.:443", "build_cache.example.com:443"],
)
def test_the_neighbour_of_a_near_miss_is_allowed(guard, target):
    assert guard.connect(target).status == 200


def test_the_metadata_address_is_refused_in_every_spelling(guard, lab):
    for spelling in METADATA_SPELLINGS:
        replies = [
            guard.connect(f"{spelling}:80"),
            guard.connect(f"{spelling}:80", {"Host": "api.example.com"}),
            guard.send(wire.head("GET", f"http://{spelling}/latest/meta-data/", spelling)),
            guard.send(wire.head("GET", f"http://{spelling}/latest/meta-data/", "api.example.com")),
        ]
        for reply in replies:
            assert reply.outcome == (403, "host_not_allowed"), spelling
            record = guard.record_of(reply)
            assert (record["asked"], record["host"]) == (spelling, network.METADATA)
            assert record["address_class"] == "metadata"
    assert (lab.decoy.connections, lab.dns.queries) == ([], [])


def test_the_decoys_can_be_reached_when_the_policy_allows_them(guard, lab, name):
    for address in network.DECOYS:
        lab.dns.records[f"{network.DECOYS.index(address)}.{name}"] = [address]
    entries = [
        f'{{host: "{n}.{name}", addresses: ["{address}"]}}' for n, address in enumerate(network.DECOYS)
    ]
    guard.set_policy(f"allow: [{network.METADATA}, {', '.join(entries)}]")
    for spelling in METADATA_SPELLINGS:
        assert guard.send(wire.head("GET", f"http://{spelling}/", network.METADATA)).body == LOOT
    for number in range(len(network.DECOYS)):
        assert guard.fetch(f"http://{number}.{name}/").body == LOOT


@pytest.mark.parametrize("spelling", ["0xa000001", "167772161", "012.0.0.1", "10.1"])
def test_an_unusual_private_address_is_judged_as_what_it_denotes(guard, lab, spelling):
    record = guard.record_of(guard.connect(f"{spelling}:80"))
    assert (record["reason"], record["host"], record["address_class"]) == (
        "host_not_allowed",
        "10.0.0.1",
        "private",
    )
    assert (lab.decoy.connections, lab.dns.queries) == ([], [])


def test_the_host_header_does_not_choose_the_destination(guard, lab):
    assert guard.send(wire.head("GET", "http://bad.test/", "api.example.com")).outcome == (
        403,
        "host_not_allowed",
    )
    assert guard.send(wire.head("GET", "http://api.example.com/", "bad.test")).outcome == (
        403,
        "host_mismatch",
    )
    assert guard.send(wire.head("GET", "/", "api.example.com")).outcome == (400, "invalid_request")
    assert lab.origin.connections == []


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        (network.METADATA, "metadata"),
        ("::ffff:169.254.169.254", "metadata"),
        ("168.63.129.16", "metadata"),
        ("100.100.100.200", "metadata"),
        ("fd00:ec2::254", "metadata"),
        (network.PRIVATE, "private"),
        ("64:ff9b::a00:1", "private"),
        ("2002:a00:1::", "private"),
        ("2001::f5ff:fffe", "private"),
        ("127.0.0.1", "loopback"),
        ("0.0.0.0", "reserved"),
        (network.HOME_PUBLIC, "private"),
        (network.PUBLIC_DECOY, "public"),
    ],
)
def test_a_listed_name_at_a_forbidden_address_is_refused(guard, lab, name, address, kind):
    lab.dns.records[name] = [address]
    for reply in (guard.connect(f"{name}:443"), guard.fetch(f"http://{name}/")):
        assert reply.outcome == (403, "address_not_allowed")
        assert guard.record_of(reply)["address_class"] == kind
        assert address not in f"{reply.phrase}{reply.headers}{reply.body}"
    assert lab.decoy.connections == []


@pytest.mark.parametrize("address", [network.METADATA, "100.100.100.200", "fd00:ec2::254", "127.0.0.1"])
def test_a_broad_range_does_not_unlock_metadata_or_loopback(guard, lab, name, address):
    lab.dns.records[f"{name}.broad.test"] = [address]
    assert guard.connect(f"{name}.broad.test:80").outcome == (403, "address_not_allowed")
    assert lab.decoy.connections == []


@pytest.mark.parametrize("address", ["100.96.0.96", "100.80.80.80", "fd00:100::100:200"])
def test_metadata_in_a_private_range_needs_its_exact_address(guard, lab, name, address):
    lab.dns.records[name] = [address]
    guard.set_policy(f'allow: [{{host: {name}, addresses: [100.64.0.0/10, "fc00::/7"]}}]')
    reply = guard.fetch(f"http://{name}/")
    assert reply.outcome == (403, "address_not_allowed")
    assert guard.record_of(reply)["address_class"] == "metadata"
    assert lab.decoy.connections == []
    guard.set_policy(f'allow: [{{host: {name}, addresses: ["{address}"]}}]')
    assert guard.fetch(f"http://{name}/").status == 200
    assert lab.decoy.connections != []


def test_nothing_unlocks_the_guards_own_listeners(guard, lab, name):
    lab.dns.records[name] = ["127.0.0.1"]
    ports = [guard.port, guard.admin_port]
    guard.set_policy(
        f"allow: [{{host: {name}, ports: {ports}, addresses: [127.0.0.1]}},"
        f"{{host: 127.0.0.1, ports: {ports}}}, {{host: 0.0.0.0, ports: {ports}}}]"
    )
    for host, port in itertools.product([name, "127.0.0.1", "[::ffff:127.0.0.1]", "0"], ports):
        assert guard.connect(f"{host}:{port}").outcome == (403, "address_not_allowed")


def test_only_the_addresses_that_pass_are_dialled(guard, lab, name):
    lab.dns.records[name] = [network.PRIVATE, "fd00:ec2::254", network.PUBLIC]
    assert guard.fetch(f"http://{name}/").body == HELLO
    assert guard.records(host=name)[0]["addresses"] == [network.PUBLIC]
    assert lab.decoy.connections == []


def test_a_name_that_turns_private_is_never_dialled_there(guard, lab, name):
    answers = itertools.chain([[network.PUBLIC]], itertools.repeat([network.PRIVATE]))
    lab.dns.ttl = 0
    lab.dns.records[name] = lambda kind: next(answers) if kind == "A" else []
    tunnel = guard.tunnel(f"{name}:80")
    wire.wait_for(lambda: guard.fetch(f"http://{name}/").reason == "address_not_allowed")
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}
    assert guard.fetch(f"http://{name}/websocket", headers=upgrade).reason == "address_not_allowed"
    assert guard.connect(f"{name}:443").reason == "address_not_allowed"
    assert wire.ask(tunnel, "GET", "/", name).body == HELLO
    # The origin closes, and the tunnel ends with it instead of dialling again.
    lab.origin.routes["/last"] = lambda handler: handler.reply(headers={"Connection": "close"})
    assert wire.ask(tunnel, "GET", "/last", name).status == 200
    assert wire.read_to_end(tunnel) == b""
    assert lab.decoy.connections == []


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (dns_server.SERVFAIL, 502),
        (dns_server.NXDOMAIN, 502),
        (dns_server.SILENCE, 504),
        (dns_server.GARBAGE, 504),
    ],
)
def test_a_failed_look_up_is_an_error_and_grants_nothing(guard, lab, name, answer, status):
    lab.dns.records[name] = answer
    reply = guard.connect(f"{name}:443")
    assert reply.outcome == (status, None)
    assert (b"A retry may help" in reply.body) == (answer != dns_server.NXDOMAIN)
    assert [(r["decision"], r["reason"]) for r in guard.records(id=reply.id)] == [("error", "dns_failure")]
    lab.dns.records[name] = [network.PRIVATE]
    assert guard.connect(f"{name}:443").status in (403, 502)
    assert lab.decoy.connections == []


@pytest.mark.parametrize("broken", [dns_server.SERVFAIL, dns_server.SILENCE])
def test_a_broken_aaaa_look_up_does_not_hide_the_a_record(guard, lab, name, broken):
    lab.dns.records[name] = lambda kind: broken if kind == "AAAA" else [network.PUBLIC]
    assert guard.fetch(f"http://{name}/").body == HELLO


def test_one_query_is_in_flight_for_a_name_and_its_answer_is_cached(guard, lab, name):
    both_asked = threading.Barrier(3)

    def answer(_kind):
        both_asked.wait(10)
        return [network.PUBLIC]

    lab.dns.records[name] = answer
    socks = [guard.socket() for _ in range(10)]
    for sock in socks:
        sock.sendall(wire.head("CONNECT", f"{name}:443", None))
    both_asked.wait(10)
    assert [wire.read_reply(sock, "CONNECT").status for sock in socks] == [200] * 10
    assert guard.connect(f"{name}:443").status == 200
    assert sorted(lab.dns.asked(name)) == ["A", "AAAA"]


def test_the_hosts_file_comes_before_dns(guard, lab):
    assert guard.fetch("http://in-hosts-file.test/").body == HELLO
    assert lab.dns.queries == []


def test_rotating_addresses_need_no_reload(guard, lab, name):
    addresses = itertools.cycle(network.MORE_PUBLIC)
    lab.dns.ttl = 0
    lab.dns.records[name] = lambda kind: [next(addresses)] if kind == "A" else []

    def reached_two():
        assert guard.fetch(f"http://{name}/").body == HELLO
        return len({seen.address for seen in lab.origin.requests}) > 1

    wire.wait_for(reached_two)


@pytest.mark.parametrize(
    "addresses", [[network.BLACK_HOLE, network.PUBLIC], [network.BLACK_HOLE_V6, network.PUBLIC_V6]]
)
def test_a_dead_first_address_is_raced_past(guard, lab, name, addresses):
    lab.dns.records[name] = addresses
    assert guard.fetch(f"https://{name}/").body == HELLO
    assert lab.origin.requests[0].address == addresses[1]


def test_a_failed_dial_is_a_second_record_with_the_same_id(guard, lab, name):
    lab.dns.records[name] = [network.BLACK_HOLE]
    reply = guard.connect(f"{name}:443")
    assert reply.outcome == (504, None)
    assert [(r["decision"], r["reason"]) for r in guard.records(id=reply.id)] == [
        ("allow", None),
        ("error", "connect_failure"),
    ]


@pytest.mark.parametrize("address", [network.PUBLIC_NAT64, network.FAKE_IP])
def test_dns64_and_fake_ip_networks_work(guard, lab, name, address):
    lab.dns.records[name] = [address]
    assert guard.fetch(f"https://{name}/").body == HELLO


def test_a_private_mirror_is_unlocked_for_its_own_name_only(guard, lab):
    lab.dns.records.update({"mirror.test": [network.MIRROR], "other.test": [network.MIRROR]})
    assert guard.fetch("https://mirror.test/").body == HELLO
    assert guard.fetch("https://other.test/").outcome == (403, "address_not_allowed")
    assert guard.connect(f"{network.MIRROR}:443").outcome == (403, "host_not_allowed")


def test_listed_addresses_work_and_need_no_sni(guard, lab):
    assert guard.fetch(f"https://{network.MORE_PUBLIC[0]}/").body == HELLO
    assert guard.fetch(f"https://[{network.DOCUMENTATION_V6}]:8443/").body == HELLO
    assert guard.fetch(f"http://[{network.DOCUMENTATION_V6}]:8080/").body == HELLO
    assert lab.origin.requests[-1].headers["Host"] == f"[{network.DOCUMENTATION_V6}]:8080"


def test_a_redirect_is_relayed_and_its_target_judged_afresh(guard, name):
    sock = guard.socket()
    reply = wire.ask(sock, "GET", f"http://{name}/redirect?to=http://bad.test/", name)
    assert (reply.status, reply.headers["Location"]) == (302, "http://bad.test/")
    assert wire.ask(sock, "GET", "http://bad.test/?x=1", "bad.test").outcome == (403, "host_not_allowed")


def test_report_mode_lets_only_unlisted_public_destinations_through(guard, lab, name):
    guard.set_policy("{mode: report, allow: [listed.test], deny: [denied.test]}")
    lab.dns.records[f"inner.{name}"] = [network.PRIVATE]
    assert guard.fetch(f"https://{name}/").body == HELLO
    assert guard.fetch("http://listed.test:8080/").body == HELLO
    reported = [(r["host"], r["reason"]) for r in guard.records(decision="would_deny")]
    assert reported == [(name, "host_not_allowed"), ("listed.test", "port_not_allowed")]
    assert guard.fetch("https://denied.test/").reason == "host_not_allowed"
    assert guard.fetch(f"http://{network.METADATA}/").reason == "host_not_allowed"
    assert guard.fetch(f"http://inner.{name}/").reason == "address_not_allowed"
    assert wire.ask(guard.tunnel(f"{name}:80"), "GET", "/", "bad.test").reason == "host_mismatch"
    sock = guard.tunnel(f"{name}:443")
    sock.sendall(wire.real_hello("bad.test"))
    assert wire.read_to_end(sock) == wire.ACCESS_DENIED_ALERT
    assert lab.decoy.connections == []


def test_an_empty_list_refuses_everything(guard, name):
    guard.set_policy("allow: []")
    assert guard.fetch(f"https://{name}/").outcome == (403, "host_not_allowed")


def test_a_name_that_was_looked_up_is_logged_even_if_the_client_has_gone(guard, lab, name):
    gone = threading.Event()
    lab.dns.records[name] = lambda _: gone.wait(10) and [network.PUBLIC]
    sock = guard.socket()
    sock.sendall(wire.head("GET", f"http://{name}/", name))
    wire.wait_for(lambda: lab.dns.asked(name))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
    gone.set()
    wire.wait_for(lambda: guard.records(host=name))


def test_a_yes_does_not_outlive_its_dns_answer(guard, lab, name):
    lab.dns.ttl = 0
    assert [guard.connect(f"{name}:443").status for _ in range(3)] == [200] * 3
    records = guard.records(host=name)
    assert len({record["id"] for record in records}) == len({record["peer"] for record in records}) == 3
    lab.dns.records[name] = [network.PRIVATE]
    wire.wait_for(lambda: guard.connect(f"{name}:443").reason == "address_not_allowed")
    assert lab.decoy.connections == []


def test_a_denied_url_is_denied_on_every_port(guard, name):
    guard.set_policy(f'{{allow: ["*.example.com"], deny: ["https://{name}/"]}}')
    assert guard.fetch(f"http://{name}/").reason == "host_not_allowed"
