"""A restriction never falls through, and is never loosened without `override: true`."""

import itertools
import json
import random

import pytest

from egressguard.core.policy.by_name import judge_name
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.problems import PolicyError
from egressguard.core.policy.request import Request
from egressguard.policy_file.schema import Flags, read_policy

GET_ONLY = "{host: code.test, methods: [GET]}"
LATER = 2_000_000_000


def test_unrestricted_entries_add_up(load, decide):
    policy = load('allow: ["*.test:8443", a.test, {host: a.test, ports: [22], expires: 2020-01-01}]')
    assert [decide(policy, f"a.test:{port}") for port in (443, 8443, 22)] == [None] * 3
    assert decide(policy, "a.test:22", now=LATER) == "port_not_allowed"


def test_a_restricted_host_gets_nothing_from_wider_entries_even_once_it_expires(load, decide):
    policy = load('allow: ["*.test", "*.test:22", {host: code.test, methods: [GET], expires: 2020-01-01}]')
    assert decide(policy, "code.test") is None
    assert decide(policy, "POST code.test") == "method_not_allowed"
    assert decide(policy, "code.test:22") == "port_not_allowed"
    assert decide(policy, "code.test", now=LATER) == "host_not_allowed"


@pytest.mark.parametrize(
    "text",
    [
        f"allow: [{GET_ONLY}, code.test]",
        f"allow: [{GET_ONLY}, 'code.test:22']",
        'allow: [{host: "*.test", methods: [GET]}, code.test]',
        'allow: [{host: "*.test", methods: [GET]}, {host: code.test, methods: [GET, POST]}]',
        'allow: [{host: "*.test", paths: [/a/**]}, {host: "*.b.test", paths: [/ab/**]}]',
        'allow: [{host: "*.test", upload_limit: 1MB/day}, {host: code.test, upload_limit: 1MB/day}]',
        "allow: [{host: 10.0.0.0/8, methods: [GET]}, 10.0.0.1]",
        "{presets: [readonly], allow: [code.test]}",
        "{presets: [readonly], allow: [{host: code.test, methods: [POST]}]}",
        "presets: [readonly, open]",
        f"{{allow: [{GET_ONLY}], clients: {{default: {{allow: [{{host: code.test, methods: [POST]}}]}}}}}}",
    ],
)
def test_loosening_is_an_error(errors, text):
    assert "would loosen the restricted entry" in errors(text)[0]


def test_a_flag_cannot_loosen(errors):
    assert errors(f"allow: [{GET_ONLY}]", allow=["code.test"])[0].startswith(
        "--allow:1: code.test would loosen"
    )


@pytest.mark.parametrize("other", ["methods: [POST], ports: [8443]", "upload_limit: 1MB/day"])
def test_entries_for_one_restricted_host_must_agree(errors, other):
    assert "policy.yaml:1" in errors(f"allow: [{GET_ONLY}, {{host: code.test, {other}}}]")[0]


def test_an_override_loosens_for_as_long_as_it_lasts(load, decide):
    for restricted in (GET_ONLY, '{host: "*.test", methods: [GET]}'):
        policy = load(f"allow: [{restricted}, {{host: code.test, override: true, expires: 2020-01-01}}]")
        assert decide(policy, "POST code.test") is None
        assert decide(policy, "POST code.test", now=LATER) == "method_not_allowed"
        assert decide(policy, "GET code.test", now=LATER) is None


def test_a_clients_override_adds_for_that_client_alone(load, decide):
    policy = load(f"""
        allow: [{GET_ONLY}]
        clients:
          writer: {{from: [10.0.0.1], allow: [{{host: code.test, methods: [POST], override: true}}]}}
          default: {{}}
    """)
    methods = ("GET", "POST", "PUT")
    assert [decide(policy, f"{m} code.test", client="writer") for m in methods] == [
        None,
        None,
        "method_not_allowed",
    ]
    assert decide(policy, "POST code.test") == "method_not_allowed"


@pytest.mark.parametrize("preset", ["open", "readonly"])
def test_a_users_restricted_entry_replaces_a_presets(load, decide, preset):
    policy = load(f"{{presets: [{preset}], allow: [{{host: code.test, methods: [GET], paths: [/a]}}]}}")
    assert decide(policy, "code.test/a") is None
    assert decide(policy, "code.test/b") == "path_not_allowed"


def test_a_users_restricted_wildcard_replaces_a_presets_entries_under_it(load, decide):
    policy = load('{presets: [open], allow: [{host: "*.code.test", methods: [GET]}]}')
    assert decide(policy, "POST api.code.test") == "method_not_allowed"
    assert decide(policy, "POST code.test") is None


HOSTS = ["a.b.test", "c.b.test", "d.test"]
CHOICES = {
    "methods": [["GET"], ["GET", "POST"], ["POST"]],
    "paths": [["/x/**"], ["/x/y"], ["/**"]],
    "upload_limit": ["1MB/day", "2MB/day"],
    "ports": [[443], [443, 22]],
    "expires": ["2020-01-01", "2040-01-01"],
}
REQUESTS = list(itertools.product(HOSTS, (443, 22), ("GET", "POST"), ("/x/y", "/x/z", "/q"), (0, LATER)))


def random_entries(chance):
    return [
        {"host": chance.choice([*HOSTS[:2], "*.b.test", "*.test"])}
        | {key: chance.choice(values) for key, values in CHOICES.items() if chance.random() < 0.3}
        for _ in range(chance.choice([0, 0, 1, 1, 2]))
    ]


def is_restricted(entry):
    return bool(entry.keys() & {"methods", "paths", "upload_limit"})


def covers(entry, host):
    return entry["host"] == host or (entry["host"].startswith("*") and host.endswith(entry["host"][1:]))


def permits(entry, port, method, path, now, rule):
    return (
        port in entry.get("ports", [80, 443])
        and method in entry.get("methods", [method])
        and any(
            path == each or path.startswith(each.removesuffix("**")) for each in entry.get("paths", [path])
        )
        and not (now and entry.get("expires") == "2020-01-01")
        and ("upload_limit" not in entry or (rule.label, rule.upload_limit.size) == limit_of(entry))
    )


def limit_of(entry):
    return entry["host"], int(entry["upload_limit"][0]) * 10**6


def test_no_combination_loosens_a_restricted_entry_without_override():
    """Whatever passes is permitted by each layer's restricted entries for each pattern over the host."""
    chance = random.Random(5)
    checked = 0
    for _ in range(4000):
        preset, client_preset, top, client = (random_entries(chance) for _ in range(4))
        grants = [f"{chance.choice(HOSTS)}:{chance.choice([443, 22])}"] * (chance.random() < 0.2)
        presets = {"p": preset, "q": client_preset}
        document = {
            "presets": ["p"],
            "allow": top,
            "clients": {"default": {"presets": ["q"], "allow": client}},
        }
        try:
            files = {name: json.dumps({"allow": entries}).encode() for name, entries in presets.items()}
            policy = read_policy(json.dumps(document).encode(), "policy.json", files, Flags(grants))
        except PolicyError:
            continue
        for host, port, method, path, now in REQUESTS:
            verdict = judge_name(policy.scope(), Request(Hostname(host), port, method, path, True), now)
            if not verdict.passes:
                continue
            # A client's entries add to the top level's, so they bind only where the top level has none.
            for layer, unless in ((preset + client_preset, []), (top, []), (client, top)):
                limits = [entry for entry in layer if is_restricted(entry) and covers(entry, host)]
                for pattern in {entry["host"] for entry in limits} - {
                    e["host"] for e in unless if is_restricted(e)
                }:
                    same = [entry for entry in limits if entry["host"] == pattern]
                    checked += 1
                    assert any(permits(entry, port, method, path, now, verdict.rule) for entry in same), (
                        document,
                        presets,
                        grants,
                        (host, port, method, path, now),
                    )
    assert checked > 3000


def test_an_entry_that_loosens_by_its_port_is_told_so(errors):
    [error] = errors("allow: [{host: a.test, methods: GET}, {host: a.test, ports: 22, protocol: tcp}]")
    assert "a.test on port 22 would loosen the restricted entry a.test on ports 80, 443 at" in error
