import json

import pytest

from tests.review import scene
from tests.review.logs import (
    SAMPLE,
    allowed,
    attempt,
    close,
    hostile_records,
    invoke,
    is_plain,
    refusal,
    write_log,
)


@pytest.fixture
def against(tmp_path):
    def run(policy, log, *flags):
        (tmp_path / "policy.yaml").write_text(policy)
        log = write_log(tmp_path, log) if isinstance(log, list) else log
        return invoke("check", "--policy", tmp_path / "policy.yaml", "--against", log, *flags)

    return run


def changes(result):
    report = json.loads(result.stdout)
    found = {
        kind: {(change["host"], change["reason"]) for change in report[kind]}
        for kind in ("newly_refused", "newly_allowed", "unknown")
    }
    assert result.exit_code == bool(found["newly_refused"])
    return {kind: hosts for kind, hosts in found.items() if hosts}


def test_the_policy_that_wrote_a_log_changes_nothing_in_it(against, start_guard):
    guard = start_guard(scene.POLICY)
    scene.work(guard)
    scene.misbehave(guard)
    overriding = {"X-HTTP-Method-Override": "DELETE"}
    assert guard.fetch("https://code.example.com/acme/x", headers=overriding).status == 403
    result = against(scene.POLICY, guard.log_file, "--json")
    assert changes(result) == {}
    assert json.loads(result.stdout)["replayed"] == len(guard.records())


def test_asking_why_is_no_traffic_that_a_policy_could_refuse(against, start_guard):
    guard = start_guard(scene.POLICY)
    assert guard.fetch("http://egressguard.internal/why").status == 200
    assert changes(against(scene.POLICY, guard.log_file, "--json")) == {}


def test_leaving_report_mode_refuses_what_it_let_through(against):
    refused = {("queue.example.com", "host_not_allowed"), ("telemetry.example.com", "host_not_allowed")}
    assert changes(against(scene.POLICY, SAMPLE, "--json")) == {"newly_refused": refused}
    result = against(scene.POLICY, SAMPLE)
    assert "3 newly refused, 0 newly allowed" in result.stdout
    assert result.exit_code == 1


POST = {"method": "POST", "path": "/x"}
RAW = {"decision": "would_deny", "reason": "protocol_not_allowed"}


@pytest.mark.parametrize(
    ("policy", "records", "kind", "reason"),
    [
        ("allow: [a.test]", [refusal("a.test")], "newly_allowed", "host_not_allowed"),
        ("allow: []", [allowed("a.test")], "newly_refused", "host_not_allowed"),
        ("{mode: report, allow: []}", [allowed("a.test")], "newly_refused", "host_not_allowed"),
        ("allow: [a.test:80]", [allowed("a.test")], "newly_refused", "port_not_allowed"),
        (
            "allow: [{host: a.test, expires: 2020-01-01}]",
            [allowed("a.test")],
            "newly_refused",
            "host_not_allowed",
        ),
        (
            "{allow: [a.test], deny: [11.0.0.0/24]}",
            [allowed("a.test")],
            "newly_refused",
            "address_not_allowed",
        ),
        (
            "allow: [{host: a.test, methods: [GET]}]",
            [allowed("a.test", **POST)],
            "newly_refused",
            "method_not_allowed",
        ),
        (
            "allow: [{host: a.test, paths: [/y]}]",
            [allowed("a.test", 80, **POST)],
            "newly_refused",
            "path_not_allowed",
        ),
        ("allow: [a.test:22]", [allowed("a.test", 22, **RAW)], "newly_refused", "protocol_not_allowed"),
        ("allow: [{host: a.test, methods: [GET]}]", [allowed("a.test"), close("0")], "unknown", None),
        (
            "{allow: [a.test], clients: {ci: {from: [10.1.0.0/24]}}}",
            [allowed("a.test", client="gone")],
            "newly_refused",
            "client_not_allowed",
        ),
    ],
)
def test_each_kind_of_change(against, policy, records, kind, reason):
    assert changes(against(policy, records, "--json")) == {kind: {("a.test", reason)}}


def test_a_way_to_metadata_is_pointed_out_first(against):
    records = [*[refusal("a.test")] * 9, attempt("169.254.169.254", "metadata")]
    output = against("allow: [a.test, 169.254.169.254]", records).stdout
    assert output.index("[metadata address]") < output.index("a.test:443")


def test_refusals_that_no_entry_decides_are_not_replayed(against):
    records = [refusal("a.test", reason=reason) for reason in ("sni_mismatch", "upload_limit_exceeded")]
    records.append(refusal("a.test", decision="error", reason="client_tls_failure"))
    assert changes(against("allow: [a.test]", records, "--json")) == {}


def test_hostile_text_cannot_act_on_a_terminal(against):
    result = against("allow: [a.test, r.test]\nclients: {default: {}}", hostile_records())
    assert "Newly allowed" in result.stdout
    assert is_plain(result.output)


def test_a_file_that_is_no_log_does_not_pass_the_check(against, tmp_path):
    result = against("allow: []", tmp_path / "policy.yaml")
    assert result.exit_code == 2
    assert "Is it a decision log?" in result.stderr
