"""Large policies load, or are refused with the cause, under a cap on memory and processor time."""

import json
import resource
import subprocess
import sys

import pytest

from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.identity import Source, identify

# Far above what any of these needs, and far below what clients times hosts would.
MOST_MEMORY = 400 * 1024 * 1024
MOST_SECONDS = 15
HOSTS = [f"host{number}.shared.test" for number in range(10_000)]
PATHS = json.dumps([f"/pkg{number}/**" for number in range(3000)])


def clients(adds, count=2000):
    return {f"c{n}": {"from": f"10.{n // 256}.{n % 256}.0/24", **adds(n)} for n in range(count)}


def own_entries(n):
    restricted = {"host": f"own{n}.shared.test", "methods": "GET"}
    return {"allow": [restricted, HOSTS[n]], "deny": HOSTS[-n], "mode": "report"}


LOADS = {
    "clients over shared hosts": lambda: {"allow": HOSTS, "clients": clients(own_entries)},
    "clients over shared denials and paths": lambda: {
        "allow": {"host": "a.test", "paths": json.loads(PATHS)},
        "deny": HOSTS,
        "clients": clients(
            lambda n: {"allow": {"host": "a.test", "paths": f"/pkg{n}/x"}, "deny": f"d{n}.test"}
        ),
    },
    "many entries for one host": lambda: {
        "allow": [{"host": "a.test", "paths": f"/pkg{number}/**"} for number in range(10_000)]
    },
}
REFUSED = {
    "aliased paths": (
        lambda: (
            f"allow:\n- {{host: a.test, paths: &p {PATHS}}}\n"
            + "".join(f"- {{host: {host}, paths: *p}}\n" for host in HOSTS[:900])
        ),
        "aliases repeat over 500,000 values",
    ),
    "an aliased long text": (
        lambda: f"allow: [{{host: a.test, paths: [&p /{'a' * 8000}{', *p' * 100_000}]}}]",
        "aliases repeat over 500,000 values",
    ),
    "every client restricts every host": (
        lambda: json.dumps(
            {
                "allow": [{"host": host, "methods": "GET"} for host in HOSTS[:3000]],
                "clients": clients(lambda n: {"allow": {"host": "*.shared.test", "methods": "GET"}}),
            }
        ),
        "over 1,000,000 comparisons",
    ),
    "every client clashes": (
        lambda: json.dumps({"clients": {f"c{n}": {"from": "10.0.0.0/8"} for n in range(5000)}}),
        "stopped after 1,000 errors",
    ),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))


def check(folder, text, *flags):
    (folder / "policy.yaml").write_text(text)
    program = "from egressguard.cli.check import command; command()"
    command = [sys.executable, "-c", program, "--policy", folder / "policy.yaml", *flags]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=120)


@pytest.mark.parametrize("name", LOADS)
def test_a_large_policy_is_loaded_and_linted(tmp_path, name):
    result = check(tmp_path, json.dumps(LOADS[name]()))
    assert (result.returncode, "valid." in result.stdout) == (0, True), result.stderr[-500:]


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_the_cause_is_named(tmp_path, name):
    text, cause = REFUSED[name]
    result = check(tmp_path, text())
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr[-500:]


def test_effective_asks_for_a_client_before_it_prints_clients_times_hosts(tmp_path):
    text = json.dumps({"allow": HOSTS[:500], "clients": clients(lambda n: {}, 500)})
    assert "Choose one with --client" in check(tmp_path, text, "--effective").stderr
    assert HOSTS[499] in check(tmp_path, text, "--effective", "--client", "c7").stdout


def test_one_of_many_clients_is_found_and_has_only_its_own_entries(load, decide):
    policy = load(json.dumps({"allow": HOSTS[:300], "clients": clients(own_entries, 300)}))
    assert identify(policy, Source("main", read_host("10.1.2.9")), None) == "c258"
    assert identify(policy, Source("main", read_host("10.9.2.9")), None) == "client_not_allowed"
    assert not policy.has_tokens
    assert decide(policy, "https://own7.shared.test", client="c7", enforce=True) is None
    assert decide(policy, "https://own7.shared.test", client="c8", enforce=True) == "host_not_allowed"


def test_the_hash_of_a_very_large_policy_still_follows_each_change(load, monkeypatch):
    monkeypatch.setattr("egressguard.policy_file.fingerprint._LONGEST_REPEATED_TEXT", 0)
    sections = ["", "allow: b.test", "allow: c.test", "deny: b.test", "mode: report", "presets: open"]
    texts = [
        f"allow: {shared}\nclients: {{default: {{{section}}}}}"
        for shared in ("a.test", "z.test")
        for section in sections
    ]
    assert len({load(text).sha256 for text in texts}) == len(texts)
