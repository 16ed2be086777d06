"""`ask: true` and denied paths under `run`."""

import json
import shlex

import pytest

from tests.lab import wire
from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import Jail, write


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path) as jail:
        yield jail


def test_a_held_request_completes_after_a_yes_and_a_denied_path_is_refused(jail, lab, egressguard, tmp_path):
    policy, state = tmp_path / "rules/policy.yaml", tmp_path / "state"
    entries = "allow: [{host: a.test, methods: [GET], ask: true}]\ndeny: [{host: a.test, paths: [/no]}]\n"
    write(policy, entries)
    jail.open("--ask", f"--policy={policy}", f"--state={state}", f"--upstream-ca={lab.pki.file}")
    assert jail.output("curl -sS -d x https://a.test/no").startswith("path_not_allowed")
    jail.output("curl -sS -d to=boss https://a.test/mail > answer 2>&1 &")
    (question,) = wire.wait_for(lambda: json.loads(egressguard("asks", "--json", "--state", state).stdout))
    assert question["request"]["body"] == "to=boss" and not lab.origin.requests
    assert egressguard(*shlex.split(question["command"])[1:]).returncode == 0
    jail.wait_until("test -s answer")
    assert jail.output("cat answer") == HELLO.decode().strip()


def test_the_exit_hint_offers_allow_only_where_it_would_work(jail, lab):
    jail.run("curl -s http://api.anthropic.com/", "--preset=anthropic-strict")
    assert "port_not_allowed" in jail.messages and "egressguard learn" in jail.messages
    assert "egressguard allow" not in jail.messages


def test_an_entry_that_a_profile_leaves_without_effect_is_named_once(jail, tmp_path):
    entries = (
        "allow:\n  - a.test\n  - api.anthropic.com\n  - {host: downloads.claude.ai, methods: [GET, PUT]}"
    )
    write(policy := tmp_path / "rules/policy.yaml", entries)
    jail.run("true", f"--policy={policy}", "--preset=anthropic-strict")
    assert jail.messages.count("has no effect") == 1
    assert "policy.yaml:3" in jail.messages and "override: true" in jail.messages
    assert jail.messages.count("policy.yaml:4: the entry downloads.claude.ai lists more than") == 1
