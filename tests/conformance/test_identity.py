"""Per-client policy: by source address and by token."""

import base64
import hashlib
import socket

from tests.lab import wire

TOKEN = "correct horse"
POLICY = f"""
allow: [shared.test, {{host: metered.test, upload_limit: 1KB/day}}]
deny: [never.test]
clients:
  builder:
    from: [127.0.1.0/24]
    allow: [cache.test, never.test]
  agent:
    token_sha256: {hashlib.sha256(TOKEN.encode()).hexdigest()}
    allow: [model.test]
    deny: [shared.test]
"""


def login(token):
    return {"Proxy-Authorization": "Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()}


def as_builder(guard, host, headers=None, body=None):
    with socket.create_connection(("127.0.0.1", guard.port), 10, ("127.0.1.7", 0)) as sock:
        return wire.ask(sock, "POST", f"http://{host}/", host, headers, body)


def test_a_clients_entries_add_to_the_top_level_and_a_top_level_deny_wins(guard):
    hosts = ("shared.test", "cache.test", "model.test", "never.test")
    assert [as_builder(guard, host).status for host in hosts] == [200, 200, 403, 403]
    statuses = [guard.fetch(f"https://{host}/", proxy_headers=login(TOKEN)).status for host in hosts]
    assert statuses == [403, 403, 200, 403]
    assert guard.records(host="cache.test", decision="allow")[0]["client"] == "builder"
    assert guard.metric("egressguard_decisions_total", client="agent", decision="deny") == 3
    assert TOKEN not in guard.log_file.read_text()


def test_the_token_of_a_tunnel_holds_for_the_requests_inside(guard):
    assert wire.ask(guard.tunnel("model.test:80", login(TOKEN)), "GET", "/", "model.test").status == 200
    assert guard.records()[-1]["client"] == "agent"


def test_a_token_does_not_outlast_its_request_on_a_kept_connection(guard):
    sock = guard.socket()
    assert wire.ask(sock, "GET", "http://model.test/", "model.test", login(TOKEN)).status == 200
    assert wire.ask(sock, "GET", "http://model.test/", "model.test").status == 407


def test_an_unknown_caller_is_asked_for_a_token(guard, lab):
    reply = guard.connect("shared.test:443")
    assert reply.outcome == (407, "authentication_required")
    assert reply.headers["Proxy-Authenticate"].startswith("Basic ")
    assert guard.record_of(reply)["client"] is None
    assert lab.origin.connections == []


def test_a_wrong_token_is_refused_even_where_none_is_needed(guard):
    guard.set_policy(POLICY + "  default: {}\n")
    assert guard.connect("shared.test:443").status == 200
    for headers in (login("wrong"), {"Proxy-Authorization": "Basic !"}, {"Proxy-Authorization": "Digest x"}):
        assert guard.connect("shared.test:443", headers).outcome == (403, "client_not_allowed")
        assert as_builder(guard, "shared.test", headers).outcome == (403, "client_not_allowed")


def test_without_tokens_or_a_default_an_unknown_caller_is_refused(guard):
    guard.set_policy("{allow: [shared.test], clients: {builder: {from: [127.0.1.0/24]}}}")
    assert guard.connect("shared.test:443").outcome == (403, "client_not_allowed")


def test_each_client_has_its_own_upload_budget(guard):
    assert [as_builder(guard, "metered.test", body=bytes(600)).status for _ in range(2)] == [200, 403]
    assert guard.fetch("http://metered.test/", "POST", login(TOKEN), bytes(600)).status == 200
