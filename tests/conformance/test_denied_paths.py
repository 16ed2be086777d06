"""`deny` with `paths` and `methods`, seen from outside."""

from tests.lab import http2, network, wire
from tests.lab.asking import held_tunnel, person, questions
from tests.lab.lab import HELLO

H2_HOST, H2_PORT = "denied.example.com", 7032
H2 = f"{H2_HOST}:{H2_PORT}"
DENY = f"""
deny:
  - {{host: code.test, paths: ["/acme/*/pull/**"]}}
  - {{host: code.test, methods: [DELETE]}}
  - {{host: "{H2}", methods: [POST], paths: [/hooks]}}
  - {{host: asked.test, paths: [/private]}}
"""
ALLOW = f"allow: [code.test, other.test, 'tcp://code.test:8080', '{H2}']\n"
POLICY = DENY + ALLOW
FLAGS = {"ask": True}
PATH = (403, "path_not_allowed")


def test_each_way_of_sending_a_request_is_judged(guard, lab):
    for scheme in ("http", "https"):
        assert guard.fetch(f"{scheme}://code.test/acme/app/pull/1").outcome == PATH
        assert guard.fetch(f"{scheme}://code.test/x", "DELETE").reason == "method_not_allowed"
    for port in (80, 8080):
        assert wire.ask(guard.tunnel(f"code.test:{port}"), "GET", "/acme/a/pull", "code.test").outcome == PATH
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}
    assert guard.fetch("https://code.test/acme/app/pull/1", headers=upgrade).outcome == PATH
    assert not lab.origin.requests
    assert guard.records(reason="path_not_allowed")[-1]["rule"] == "deny code.test"

    assert guard.fetch("https://code.test/acme/app/issues/1", "POST", body=b"x").body == HELLO
    assert guard.fetch("https://code.test/websocket", headers=upgrade).status == 101
    assert guard.fetch("https://other.test/acme/app/pull/1").body == HELLO
    assert [record["path"] for record in guard.records(host="other.test")] == [None]


def test_http2(guard, lab):
    origin, client = http2.Origin(lab, H2_HOST, H2_PORT), http2.connect(guard, H2)
    assert client.fetch(H2, "/Hooks/", "POST").outcome == PATH and not origin.requests
    assert client.fetch(H2, "/hooks").body == client.fetch(H2, "/other", "POST").body == HELLO


def test_bytes_that_cannot_be_judged_do_not_pass_under_a_tcp_entry(guard, lab):
    sock = guard.tunnel("code.test:8080")
    sock.sendall(b"\r\n\0GET /acme/app/pull/1 HTTP/1.0\r\n\r\n")
    wire.read_to_end(sock)
    assert guard.records(port=8080)[-1]["reason"] == "protocol_not_allowed" and not lab.origin.requests


def test_a_new_entry_closes_the_tunnels_that_pass_unread(guard, lab):
    guard.set_policy(ALLOW)
    unread, unopened, other = (
        guard.tls("code.test:443"),
        guard.tunnel("code.test:443"),
        guard.tls("other.test:443"),
    )
    assert wire.ask(unread, "GET", "/acme/app/pull/1", "code.test").body == HELLO
    guard.set_policy(POLICY)
    wire.wait_for(lambda: guard.records(port=443, reason="protocol_not_allowed"))
    assert wire.read_to_end(unread) == b""
    assert wire.ask(guard._secure(unopened, "code.test"), "GET", "/acme/a/pull", "code.test").outcome == PATH
    assert wire.ask(other, "GET", "/", "other.test").body == HELLO


def test_it_wins_over_an_approval(guard):
    assert guard.fetch("http://asked.test/private").outcome == PATH and not questions(guard)
    tunnel = held_tunnel(guard, "asked.test", 443)
    person(guard, "approve", "asked.test")
    assert wire.read_reply(tunnel, "CONNECT").status == 200
    assert guard.fetch("https://asked.test/private").outcome == PATH
    assert guard.fetch("https://asked.test/public").body == HELLO


def test_it_holds_in_report_mode_and_for_the_names_of_a_denied_address(guard):
    guard.set_policy(f"mode: report\ndeny: [{{host: {network.PUBLIC}, paths: [/private]}}]\n")
    for scheme in ("http", "https"):
        assert guard.fetch(f"{scheme}://unlisted.test/private").outcome == PATH
        assert guard.fetch(f"{scheme}://unlisted.test/public").body == HELLO
