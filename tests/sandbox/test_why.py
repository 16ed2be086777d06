import hashlib
import json
import socket

import pytest
from click.testing import CliRunner

from egressguard.cli.why import command
from tests.lab import network, wire

WHY = "http://egressguard.internal/why"


def digest(token):
    return hashlib.sha256(token.encode()).hexdigest()


@pytest.fixture(scope="module")
def guard(start_module_guard):
    policy = f"""
    allow: [a.test, inside.test]
    clients:
      one: {{token_sha256: {digest("first")}}}
      two: {{token_sha256: {digest("second")}}}
      default: {{}}
    """
    other_port = network.free_port()
    guard = start_module_guard(policy, listen=f"other=127.0.0.1:{other_port}")
    guard.other_port = other_port
    return guard


def why(proxy, *arguments):
    return CliRunner().invoke(command, arguments, env={"HTTPS_PROXY": proxy})


def get(url, port, source, headers=None):
    with socket.create_connection(("127.0.0.1", port), 20, (source, 0)) as sock:
        return wire.ask(sock, "GET", url, url.split("/")[2], headers)


def refusals(port, source):
    return json.loads(get(WHY, port, source, {"Accept": "application/json"}).body)["refusals"]


def test_each_client_sees_only_its_own_refusals(guard):
    one, two = (f"http://x:{token}@127.0.0.1:{guard.port}" for token in ("first", "second"))
    login = {"Proxy-Authorization": "Basic eDpmaXJzdA=="}
    reply = guard.connect("b.test:443", login)
    assert guard.fetch("http://a.test/", proxy_headers=login).status == 200
    guard.fetch("http://a.test:8080/\\x?key=hidden", proxy_headers=login)

    result = why(one)
    first, second = result.stdout.splitlines()
    assert result.exit_code == 0
    assert first.endswith(" deny host_not_allowed CONNECT b.test:443")
    assert " deny port_not_allowed GET a.test:8080/" in second
    assert "hidden" not in second
    assert json.loads(why(one, "--json").stdout)["refusals"][0]["id"] == reply.id
    assert why(two).stdout == why(guard.url).stdout == "No recent refusals.\n"
    assert json.loads(why(two, "--json").stdout) == {"refusals": []}


def test_listeners_and_sources_keep_their_own_lists(guard):
    callers = [(guard.port, "127.0.0.2"), (guard.port, "127.0.0.3"), (guard.other_port, "127.0.0.2")]
    for number, caller in enumerate(callers):
        get(f"http://host{number}.test/", *caller)
    hosts = [[each["host"] for each in refusals(*caller)] for caller in callers]
    assert hosts == [["host0.test"], ["host1.test"], ["host2.test"]]


def test_it_shows_no_resolved_address_and_no_rule(guard, lab):
    lab.dns.records["inside.test"] = [network.PRIVATE]
    get("http://inside.test/", guard.port, "127.0.0.4")
    (refusal,) = refusals(guard.port, "127.0.0.4")
    assert refusal["reason"] == "address_not_allowed"
    assert set(refusal) == {"time", "id", "decision", "reason", "method", "host", "port", "path", "detail"}
    assert network.PRIVATE not in str(refusal)
    assert {name for name, _ in lab.dns.queries} == {"inside.test"}


def test_it_keeps_the_last_fifty(guard):
    for number in range(52):
        get(f"http://b.test/{number}", guard.port, "127.0.0.5")
    assert [each["path"] for each in refusals(guard.port, "127.0.0.5")] == [f"/{n}" for n in range(2, 52)]


def test_a_wrong_token_is_told_nothing(guard):
    result = why(f"http://x:wrong@127.0.0.1:{guard.port}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "403 client_not_allowed" in result.stderr


def test_no_why_turns_it_off(start_guard):
    result = why(start_guard("allow: []", no_why=True).url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "--no-why" in result.stderr


def test_without_a_proxy_it_says_what_is_missing(lab):
    result = why(None)
    assert (result.exit_code, "HTTPS_PROXY is not set" in result.stderr) == (2, True)
    result = why(f"http://127.0.0.1:{network.free_port()}")
    assert (result.exit_code, "Connection refused" in result.stderr) == (1, True)
