"""Signed tokens, and the limits that count for each sandbox."""

import json
import tempfile
import time
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.lab import asking, network, wire
from tests.lab.fleet import Issuer, login

_KEYS = tempfile.TemporaryDirectory()
ISSUER = Issuer(Path(_KEYS.name))
POLICY = f"""
allow: [shared.test, {{host: docs.tasks.test, methods: [GET]}}]
deny: [never.tasks.test]
clients:
  evals:
    signed_by: {ISSUER.file}
    allow: [model.test, {{host: slow.test, rate_limit: 2/hour, inspect: true}}]
    may_grant: ["*.tasks.test", {{host: mirror.test, addresses: [{network.MIRROR}]}}]
    revoked: [job-17]
  metered:
    signed_by: {ISSUER.file}
    rate_limit: 3/minute
    upload_limit: 1KB/day
"""


def statuses(guard, headers, *hosts):
    return [guard.fetch(f"https://{host}/", proxy_headers=headers).status for host in hosts]


def test_a_token_adds_its_own_hosts_and_only_within_may_grant(guard, lab):
    hosts = ("shared.test", "model.test", "a.tasks.test", "b.tasks.test", "outside.test", "never.tasks.test")
    assert statuses(guard, ISSUER.login("none"), *hosts) == [200, 200, 403, 403, 403, 403]
    lab.dns.queries.clear()
    one = ISSUER.login("one", "a.tasks.test", "outside.test", "never.tasks.test")
    assert statuses(guard, one, *hosts) == [200, 200, 200, 403, 403, 403]
    assert not any(word in str(lab.dns.queries) for word in ("b.tasks", "outside", "never"))
    assert statuses(guard, ISSUER.login("all", "*.test"), *hosts) == [200, 200, 200, 200, 403, 403]
    record = guard.records(host="a.tasks.test", decision="allow")[0]
    assert (record["client"], record["sandbox"], record["rule"]) == ("evals", "one", "*.tasks.test")


def test_a_token_loosens_no_restriction_port_or_address(guard, lab, name):
    job = ISSUER.login("job", "docs.tasks.test", "a.tasks.test:8443", "inner.tasks.test", "mirror.test")
    assert guard.fetch("https://docs.tasks.test/", proxy_headers=job).status == 200
    assert guard.fetch("https://docs.tasks.test/", "PUT", proxy_headers=job).reason == "method_not_allowed"
    assert guard.connect("a.tasks.test:8443", job).reason == "port_not_allowed"
    assert guard.connect("a.tasks.test:443", job).reason == "host_not_allowed"
    lab.dns.records.update({"inner.tasks.test": [network.MIRROR], "mirror.test": [network.MIRROR]})
    assert guard.connect("inner.tasks.test:443", job).reason == "address_not_allowed"
    assert guard.connect("mirror.test:443", job).status == 200


def test_rules_for_operations_in_may_grant_hold(guard):
    guard.set_policy(POLICY.replace('["*.tasks.test",', "[{host: api.test, graphql: {mutations: [open]}},"))

    def run(mutation):
        body, kind = json.dumps({"query": f"mutation {{ {mutation} }}"}), {"Content-Type": "application/json"}
        job = ISSUER.login("job", "api.test")
        return guard.fetch("https://api.test/graphql", "POST", kind, body.encode(), job).outcome

    assert [run("open"), run("delete")] == [(200, None), (403, "operation_not_allowed")]


def test_a_refused_token_is_logged_under_its_sandbox_only_if_it_is_genuine(guard, tmp_path):
    reply = guard.connect("shared.test:443", ISSUER.login("job-17"))
    assert reply.outcome == (403, "client_not_allowed") and "revoked" in reply.phrase
    assert guard.record_of(reply).items() >= {"client": "evals", "sandbox": "job-17"}.items()
    forged = guard.record_of(guard.connect("shared.test:443", Issuer(tmp_path).login("victim")))
    assert (forged["reason"], forged["client"], forged.get("sandbox")) == ("client_not_allowed", None, None)
    assert guard.connect("shared.test:443").status == 407


def test_connections_close_when_the_token_is_revoked_or_expires(guard):
    brief, revoked, other = (
        guard.tls("shared.test:443", ISSUER.login(sandbox, seconds=seconds))
        for sandbox, seconds in (("brief", 2), ("job-18", 600), ("job-19", 600))
    )
    guard.set_policy(POLICY.replace("[job-17]", "[job-17, job-18]"))
    assert wire.read_to_end(revoked) == wire.read_to_end(brief) == b""
    assert wire.ask(other, "GET", "/", "shared.test").status == 200
    assert guard.records(sandbox="job-18")[-1]["detail"] == "the token is revoked"
    assert guard.records(sandbox="brief")[-1]["detail"] == "the token has expired"


def test_a_service_account_token_works_and_follows_the_clusters_keys(guard, tmp_path):
    old, new = (rsa.generate_private_key(65537, 2048) for _ in range(2))

    def publish(**keys):
        members = [
            jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid, "use": "sig"}
            for kid, key in keys.items()
        ]
        (tmp_path / "jwks.json").write_text(json.dumps({"keys": members}))

    def pod(account, key, kid):
        now = int(time.time())
        claims = {"aud": ["egressguard:pods"], "exp": now + 600, "iat": now + 5, "nbf": now + 5}
        claims |= {"iss": "https://cluster.test", "sub": f"system:serviceaccount:{account}"}
        return login(jwt.encode(claims, key, "RS256", {"kid": kid}))

    publish(old=old)
    pods = f'{{signed_by: {tmp_path}/jwks.json, subjects: ["system:serviceaccount:evals:*"]}}'
    guard.set_policy(f"{POLICY}  pods: {pods}\n")
    tunnel = guard.tls("shared.test:443", pod("evals:agent", old, "old"))
    assert guard.connect("shared.test:443", pod("other:agent", old, "old")).status == 403
    assert guard.connect("shared.test:443", pod("evals:agent", new, "new")).status == 403
    publish(new=new)
    assert wire.read_to_end(tunnel) == b""
    assert guard.connect("shared.test:443", pod("evals:agent", new, "new")).status == 200
    assert guard.connect("shared.test:443", pod("evals:agent", old, "old")).status == 403


def test_a_policy_whose_key_is_missing_does_not_come_into_force(guard):
    load = guard.set_policy(POLICY + "  late: {signed_by: missing.pub}\n")
    assert load["result"] == "failed" and "missing.pub" in load["errors"][0]
    assert statuses(guard, ISSUER.login("job"), "model.test") == [200]


def test_a_clients_rate_limit_counts_for_each_sandbox(guard, lab, name):
    first, second = (ISSUER.login(f"{name}-{number}", client="metered") for number in range(2))
    assert [guard.connect("shared.test:443", first).status for _ in range(3)] == [200] * 3
    reply = guard.connect("shared.test:443", first)
    assert reply.outcome == (429, "rate_limit_exceeded")
    assert 1 <= int(reply.headers["Retry-After"]) <= 60
    assert (
        guard.connect("shared.test:443", ISSUER.login(f"{name}-0", client="metered", seconds=9)).status == 429
    )
    assert guard.connect("shared.test:443", second).status == 200


def test_an_entrys_rate_limit_counts_each_request_and_the_tunnel_pays_for_its_first(guard, name):
    job = ISSUER.login(name)
    sock = guard.tls("slow.test:443", job)
    assert [wire.ask(sock, "GET", "/", "slow.test").status for _ in range(3)] == [200, 200, 429]
    assert statuses(guard, job, "slow.test", "model.test") == [429, 200]


def test_a_clients_upload_limit_covers_all_its_hosts_for_each_sandbox(guard, name):
    def post(sandbox, url):
        return guard.fetch(url, "POST", ISSUER.login(sandbox, client="metered"), bytes(600)).reason

    guard.set_policy(POLICY.replace("[shared.test,", "[shared.test, second.test,"))
    assert post(name, "http://shared.test/") is None
    assert post(name, "http://second.test/") == "upload_limit_exceeded"
    assert post(f"other-{name}", "http://second.test/") is None


def test_why_tells_a_sandbox_only_of_its_own_refusals_and_no_metric_names_it(guard, name):
    mine, other = ISSUER.login(f"mine-{name}"), ISSUER.login(f"other-{name}")
    guard.connect("mine.test:443", mine)
    guard.connect("theirs.test:443", other)
    answer = guard.fetch("http://egressguard.internal/why", headers=mine).body
    assert b"mine.test" in answer and b"theirs.test" not in answer
    assert name not in guard.admin("/metrics")[1]


@pytest.mark.parametrize("module_guard", ["serve"], indirect=True)
def test_a_token_is_a_socks_password(guard):
    password, sock = ISSUER.token("s" * 57).encode(), guard.socket()
    sock.sendall(b"\5\1\2" + b"\1\1u" + bytes([len(password)]) + password + b"\5\1\0\3\x0amodel.test\1\xbb")
    assert wire.read_exactly(sock, 6) == b"\5\2\1\0\5\0"


def test_each_sandbox_has_its_own_share_of_connections_and_its_own_approvals(start_guard):
    guard = start_guard(POLICY, limit=["client_connections=2"], ask=True)
    greedy, modest = ISSUER.login("greedy"), ISSUER.login("modest")
    assert [guard.connect("shared.test:443", greedy).status for _ in range(3)] == [200, 200, 503]
    assert guard.connect("shared.test:443", modest).status == 200

    asker, bystander = guard.socket(), guard.socket()
    asker.sendall(wire.head("GET", "http://new.test/", "new.test", ISSUER.login("asker")))
    assert asking.question_about(guard, "new.test")["sandbox"] == "asker"
    assert asking.person(guard, "approve", "new.test").exit_code == 0
    assert wire.read_reply(asker).status == 200
    bystander.sendall(wire.head("GET", "http://new.test/", "new.test", ISSUER.login("bystander")))
    assert asking.question_about(guard, "new.test")["sandbox"] == "bystander"
