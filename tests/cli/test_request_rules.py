"""What the commands say about denied paths, held requests and a profile's stricter rules."""

import pytest

from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.loading import load_policy
from egressguard.policy_file.schema import Flags
from tests.review.logs import allowed, close, invoke, refusal, write_log

POLICY = """\
allow:
  - code.test
  - {host: rest.test, methods: [GET], ask: true}
deny:
  - {host: code.test, paths: ["/admin/**"]}
"""


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    return tmp_path / "policy.yaml"


def test_check(policy):
    urls = ("https://code.test/Admin", "https://code.test/x", "PUT https://rest.test/")
    denied, passed, held = invoke("check", "--policy", policy, *urls).stdout.splitlines()[-3:]
    assert "path_not_allowed; see deny code.test at" in denied
    assert passed.startswith("allow") and passed.endswith("decrypted")
    assert held.startswith("deny") and "under --ask, it is held" in held
    effective = invoke("check", "--policy", policy, "--effective").stdout
    assert "/admin/**" in effective and "ask: true" in effective
    assert invoke("check", "--policy", policy, "--strict").exit_code == 0


def test_a_denied_path_neither_blocks_allow_nor_hides_that_it_stops_tcp(policy):
    result = invoke("allow", "--policy", policy, "code.test:22", "--protocol", "tcp")
    assert result.exit_code == 0 and "`protocol: tcp` does nothing here" in result.stderr


def test_replay_and_learn(policy, tmp_path):
    records = [
        allowed("code.test", 80, id="1", method="GET", path="/admin/x"),
        allowed("code.test", id="2"),
        close("2"),
        allowed("rest.test", id="3", method="PUT", path="/released", detail="approved by a person"),
        refusal("rest.test", reason="method_not_allowed", method="PUT", path="/rejected"),
        refusal("code.test", reason="path_not_allowed", method="GET", path="/admin/y"),
        refusal("api.anthropic.com", 80, reason="port_not_allowed", rule="api.anthropic.com"),
    ]
    log = write_log(tmp_path, records)
    replayed = invoke("check", "--policy", policy, "--against", log).output
    assert "code.test:80" in replayed and "code.test:443" in replayed and "rest.test" not in replayed
    learnt = " ".join(invoke("learn", "--policy", policy, "--log", log).output.replace("#", "").split())
    for words in ("Denied on purpose", "release such a request under --ask", "anthropic-strict restricts"):
        assert words in learnt


def test_allow_lifts_a_profiles_rules_only_with_override(policy):
    def uploads_pass():
        scope = load_policy(policy, Flags(["preset:anthropic-strict"])).top
        return dry_run(scope, read_question("POST https://api.anthropic.com/v1/files").request, 0)[1].passes

    result = invoke("allow", "--policy", policy, "api.anthropic.com")
    assert "anthropic-strict, this entry has no effect without --override" in result.stderr
    assert not uploads_pass()
    result = invoke("allow", "--policy", policy, "api.anthropic.com", "--for", "1h", "--override")
    assert "lifts that preset's rules" in result.stderr and uploads_pass()
