"""The log says which settings, policy and keys were in force, and a client's report mode is never hidden."""

import json
import os
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives import serialization

from egressguard import __version__
from egressguard.config.settings import declared, read_settings
from egressguard.log.texts import folder_beside, folder_for, keep_text, read_text
from egressguard.serve.in_force import settings_facts
from tests.lab import wire
from tests.lab.fleet import Issuer
from tests.review.logs import invoke

# The settings that change no decision. `policy` has records of its own.
UNRECORDED = {"policy", "policy_shown_as", "admin", "admin_host", "run", "state", "always_bundle"}
UNRECORDED |= {"log", "log_budget", "log_rotate"}


def fingerprint(issuer):
    key = serialization.load_pem_public_key(issuer.file.read_bytes())
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return sha256(der).hexdigest()


def kept(guard, digest):
    return (folder_beside(guard.log_file) / digest).read_bytes()


def verifies(guard):
    return invoke("log", "--verify", "--log", guard.log_file, "--state", guard.flags["state"]).exit_code == 0


def test_every_setting_is_recorded_or_known_to_change_no_decision():
    assert {name for name, _ in declared()} - settings_facts(read_settings({})).keys() == UNRECORDED


def test_the_recorded_settings_hold_no_secret():
    given = {
        "upstream_proxy": "http://SECRET:SECRET@parent.test:3128",
        "store": "rediss://SECRET:SECRET@store.test:6379/0?password=SECRET",
        "ask_command": "notify --token SECRET",
        "upstream_direct": ["10.0.0.0/8"],
    }
    facts = settings_facts(read_settings(given))
    assert "SECRET" not in json.dumps(facts)
    assert (facts["upstream_proxy"], facts["store"]) == ("parent.test:3128", "rediss://store.test:6379/0")
    assert (facts["ask_command"], facts["upstream_direct"]) == (True, ["10.0.0.0/8"])


def test_a_client_in_report_mode_is_shown_wherever_the_mode_is(start_guard, tmp_path):
    guard = start_guard("clients: {default: {mode: report}, strict: {from: [10.0.0.0/8]}}")
    shown = "enforce, but report for default"
    [record] = guard.records("policy")
    assert {name: each["mode"] for name, each in record["clients"].items()} == {
        "default": "report",
        "strict": "enforce",
    }
    wire.wait_for(lambda: f"mode {shown}" in guard.output, what="the banner")
    assert guard.metric("egressguard_report_mode") == guard.metric(
        "egressguard_report_mode", client="default"
    )
    assert guard.metric("egressguard_report_mode") == 1
    assert f"Mode: {shown}." in invoke("check", "--policy", guard.policy_file).stdout
    assert json.loads(invoke("check", "--policy", guard.policy_file, "--json").stdout)["report_clients"] == [
        "default"
    ]
    invoke("log", "--log", guard.log_file, "--html", tmp_path / "page.html")
    assert shown in (tmp_path / "page.html").read_text()
    guard.set_policy("allow: []")
    assert guard.metric("egressguard_report_mode") is None


@pytest.mark.parametrize("workers", [0, 1])
def test_each_policy_and_each_change_of_keys_is_on_record(start_guard, tmp_path, workers):
    first, second = Issuer(tmp_path), Issuer(tmp_path, "second.pub")
    fingerprints = [fingerprint(first), fingerprint(second)]
    policy = f"clients: {{evals: {{signed_by: {first.file}, allow: [a.test]}}}}"
    guard = start_guard(policy, workers=workers, allow=["b.test"])
    start = guard.records("start")[0]
    assert (start["version"], start["settings"]["allow"]) == (__version__, ["b.test"])
    [loaded] = guard.records("policy")
    assert loaded["clients"] == {"evals": {"mode": "enforce", "keys": fingerprints[:1]}}

    both = first.file.read_bytes() + second.file.read_bytes()
    changed = guard.after_load(lambda: first.file.write_bytes(both))
    assert (changed["result"], changed["policy"]) == ("keys_changed", loaded["policy"])
    assert changed["clients"]["evals"]["keys"] == sorted(fingerprints) and changed["signature"]
    assert guard.connect("a.test:443", second.login("job")).status == 200

    later = guard.set_policy("allow: []  # later")
    assert [kept(guard, each["file_sha256"]) for each in (loaded, later)] == [
        policy.encode(),
        b"allow: []  # later",
    ]
    guard.set_policy("allow: [")
    assert len(list(folder_beside(guard.log_file).iterdir())) == 2
    assert [each["result"] for each in guard.records("policy")] == [
        "loaded",
        "keys_changed",
        "loaded",
        "failed",
    ]
    assert verifies(guard)


def test_many_clients_go_beside_the_log_and_a_new_file_repeats_what_is_in_force(start_guard):
    clients = {f"c{number}": {"from": [f"10.0.{number}.0/24"]} for number in range(250)}
    policy = json.dumps({"clients": clients | {"default": {}, "last": {"from": ["::2"], "mode": "report"}}})
    guard = start_guard(policy, log_rotate="20KB")
    [loaded] = guard.records("policy")
    assert len(json.dumps(loaded)) < 2000 and loaded["clients"]["last"]["mode"] == "report"
    assert len(json.loads(kept(guard, loaded["clients_sha256"]))) == 252
    while not list(guard.log_file.parent.glob("*.jsonl.2*")):
        guard.fetch("http://a.test/")
    [repeated] = wire.wait_for(lambda: guard.records("policy"), what="the repeated record")
    assert (repeated["result"], repeated["version"]) == ("unchanged", __version__)
    assert all(repeated[name] == loaded[name] for name in ("policy", "file_sha256", "clients_sha256"))
    assert repeated["settings"]["report"] is False and verifies(guard)


def test_the_texts_of_a_log_that_is_no_file_go_to_the_state_folder(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert folder_for(None, tmp_path) == folder_for(tmp_path / "pipe", tmp_path) == tmp_path / "policies"


def test_the_texts_that_were_loaded_longest_ago_make_room(tmp_path):
    texts = [bytes([number]) * 100 for number in range(11)]
    for number, text in enumerate(texts[:10]):
        keep_text(tmp_path, text, 8000)
        os.utime(tmp_path / sha256(text).hexdigest(), (number, number))
    for text in (texts[0], texts[10]):
        keep_text(tmp_path, text, 8000)
    assert [text for text in texts if not read_text(tmp_path, sha256(text).hexdigest())] == [texts[1]]


def test_a_planted_link_or_text_gains_nothing(tmp_path, caplog):
    (tmp_path / "shared").mkdir()
    (tmp_path / "link").symlink_to("shared")
    keep_text(tmp_path / "link", b"text", None)
    assert not list((tmp_path / "shared").iterdir()) and "cannot keep" in caplog.text
    digest = sha256(b"text").hexdigest()
    (tmp_path / digest).write_text("forged")
    assert read_text(tmp_path, digest) is None
    keep_text(tmp_path, b"text", None)
    assert read_text(tmp_path, digest) == b"text"
