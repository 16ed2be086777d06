import json
import subprocess

import pytest
import yaml

from egressguard.asking.warnings import looks_smuggled
from tests.lab import servers, wire
from tests.lab.programs import need
from tests.review.logs import attempt, hostile_records, invoke, is_plain, refusal, write_log


@pytest.fixture
def learn(tmp_path):
    def run(policy, records, *flags):
        (tmp_path / "policy.yaml").write_bytes(policy if isinstance(policy, bytes) else policy.encode())
        return invoke(
            "learn", "--policy", tmp_path / "policy.yaml", "--log", write_log(tmp_path, records), *flags
        )

    return run


def patch(policy_file, diff):
    subprocess.run([need("patch"), "--quiet", "--binary", policy_file], input=diff, check=True)


def test_report_mode_then_learn_then_patch_lets_the_same_traffic_pass_and_no_other(start_guard, lab):
    echo = lab.serve(servers.echo)
    guard = start_guard("mode: report\nallow:\n  - a.test  # ours\n")

    def traffic():
        assert guard.fetch("https://b.test/").status == guard.fetch("http://a.test:8080/").status == 200
        raw = guard.tunnel(f"queue.test:{echo.port}")
        raw.sendall(b"\0ping")
        assert wire.read_exactly(raw, 5) == b"\0ping"

    traffic()
    assert guard.fetch("http://169.254.169.254/").status == 403
    files = ("--policy", guard.policy_file, "--log", guard.log_file)
    guard.after_load(lambda: patch(guard.policy_file, invoke("learn", *files, "--diff").stdout_bytes))
    assert "  - a.test  # ours\n" in guard.policy_file.read_text()
    assert "  - b.test  # 1 refusal, last " in guard.policy_file.read_text()
    guard.set_policy(guard.policy_file.read_text().replace("report", "enforce"))
    traffic()
    assert guard.fetch("https://c.test/").status == guard.fetch("http://169.254.169.254/").status == 403
    assert yaml.safe_load(invoke("learn", *files).stdout) == {"allow": ["c.test"]}


def test_entries_are_exact_counted_and_most_frequent_first(learn):
    records = [refusal("b.test", 80), *[refusal("x.a.test")] * 3, refusal("b.test"), refusal("ok.test")]
    records += [refusal("ok.test", 8443, reason="port_not_allowed"), refusal("git.test", 22)]
    records += [refusal("two.test", 443), refusal("two.test", 8443), refusal("null"), refusal("no")]
    output = learn("allow: [ok.test]", records).stdout
    assert yaml.load(output, yaml.BaseLoader)["allow"] == [
        "x.a.test",
        "b.test",
        {"host": "two.test", "ports": ["443", "8443"]},
        {"host": "git.test", "ports": ["22"], "protocol": "tcp"},
        "no",
        "null",
        "ok.test:8443",
    ]
    assert "x.a.test  # 3 refusals, last 2026-03-01 12:00 UTC" in output
    assert "1 refusal that the policy now allows" in output
    assert json.loads(learn(output, records[:5], "--json").stdout)["entries"] == []


def test_an_entry_goes_to_the_client_that_needed_it(learn):
    policy = "allow: []\nclients:\n  ci: {from: [10.1.0.0/24]}\n  dev: {from: [10.2.0.0/24], allow: [a.test]}"
    records = [refusal("a.test", client="ci"), refusal("a.test", client="dev")]
    assert yaml.safe_load(learn(policy, records).stdout) == {"clients": {"ci": {"allow": ["a.test"]}}}


def test_what_a_removed_client_needed_is_not_given_to_every_client(learn):
    policy = "clients:\n  ci: {from: [10.1.0.0/24]}\n  default: {}"
    output = learn(policy, [refusal("a.test", client="gone")]).stdout
    assert yaml.safe_load(output) == {"clients": {"default": {"allow": ["a.test"]}}}


STRICT = """
allow:
  - open.test
  - {host: r.test, methods: [GET], paths: [/ok]}
  - {host: "*.limited.test", upload_limit: 1MB/hour}
  - {host: old.test, expires: 2020-01-01}
deny: [bad.test, 11.0.1.0/24]
tests: {deny: ["https://tested.test"]}
"""
PRIVATE = {"reason": "address_not_allowed", "addresses": ["10.0.0.1"], "address_class": "private"}
RAW = {"reason": "protocol_not_allowed", "protocol": "tcp"}


@pytest.mark.parametrize(
    ("records", "warning"),
    [
        ([attempt("169.254.169.254", "metadata")], "Cloud metadata"),
        ([refusal("metadata.google.internal")], "Cloud metadata"),
        ([attempt("10.0.0.1", "private")], "Not a public address"),
        ([refusal("app.localhost")], "NO_PROXY"),
        ([attempt("0.0.0.0", "reserved")], "NO_PROXY"),
        ([refusal("inside.test", **PRIVATE), refusal("inside.test", 8443)], "At other times"),
        ([attempt("11.0.0.1", "public")], "bare address"),
        ([refusal("x.bad.test")], "deny bad.test"),
        ([refusal("alias.test", reason="address_not_allowed", addresses=["11.0.1.1"])], "deny 11.0.1.0/24"),
        ([refusal("4157535f5345435245545f4b4559.evil.test")], "encoded data"),
        ([refusal(f"n{number}.evil.test") for number in range(50)], "*.evil.test (50 refusals)"),
        ([refusal("xn--pple-43d.test")], "international"),
        ([refusal("pastebin.com")], "send data to anyone"),
        ([refusal("egressguard-verify.invalid")], "egressguard verify"),
        ([refusal("r.test", reason="method_not_allowed", method="POST", path="/ok")], "r.test:443 POST /ok"),
        ([refusal("r.test", reason="path_not_allowed", method="GET", path="/other")], "widen its `paths`"),
        ([refusal("r.test", 8443, reason="port_not_allowed")], "is restricted"),
        ([refusal("x.limited.test", 8443, reason="port_not_allowed")], "is restricted"),
        ([refusal("open.test", **RAW)], "would weaken"),
        ([refusal("removed.test", reason="method_not_allowed", method="POST", path="/")], "is gone"),
        ([refusal("old.test")], "has expired"),
        ([refusal("tested.test")], "deny test"),
    ],
)
def test_what_is_only_a_warning(learn, records, warning):
    output = learn(STRICT, [*records, refusal("fine.test")]).stdout
    assert warning in output
    assert yaml.safe_load(output) == {"allow": ["fine.test"]}


@pytest.mark.parametrize(
    ("name", "smuggled"),
    [
        ("objects.examplecontent.com", False),
        ("productionresultssa12.blob.example.net", False),
        ("d1a2b3c4d5e6f7.cdn.example.net", False),
        ("cas-bridge.storage-eu-west-1.example.com", False),
        ("generativelanguage.example.com", False),
        ("mfrggzdfmztwq2lknnwg23tpobyxe.example.com", True),
        ("4111111111111111.example.com", True),
        ("a1.b2.c3.d4.e5.f6.07.example.com", True),
    ],
)
def test_what_looks_like_smuggled_data(name, smuggled):
    assert looks_smuggled(name) == smuggled


@pytest.mark.parametrize("flags", [(), ("--diff",)])
def test_hostile_text_stays_in_comments(learn, flags):
    output = learn(STRICT, hostile_records(), *flags).stdout
    assert "window.pwned" in output
    assert is_plain(output)
    if flags:
        added = [line.partition("  #")[0] for line in output.splitlines() if line.startswith("+ ")]
        assert added == ["+  - a.test", "+  - b.test", "+  - __proto__"]
    else:
        assert yaml.safe_load(output) == {"allow": ["a.test", "b.test", "__proto__"]}


@pytest.mark.parametrize(
    "policy",
    [
        b"allow: []\n",
        b"allow:\n- a.test",
        b"\xef\xbb\xbfALLOW:\r\n    - a.test # why\r\n\r\n# no\r\ndeny: [x.test]\r\n",
        b'{"allow": ["a.test"]}',
        b"allow: a.test\n",
        b"deny:\n  - x.test\n",
        b"allow: []\nclients:\n  default:\n    mode: report\n",
    ],
)
def test_the_diff_applies_to_a_policy_in_any_layout(learn, tmp_path, policy):
    records = [refusal("b.test"), refusal("git.test", 22)]
    diff = learn(policy, records, "--diff").stdout_bytes
    assert diff.count(b"1 refusal, last") == 2
    patch(tmp_path / "policy.yaml", diff)
    after = json.loads(learn((tmp_path / "policy.yaml").read_bytes(), records, "--json").stdout)
    assert (after["entries"], after["allowed_now"]) == ([], 2)


@pytest.mark.parametrize(
    "clients",
    [
        "  ci:\n    from: [10.1.0.0/24]\n    allow: &shared\n      - a.test\n  default: {allow: *shared}\n",
        "  default: &base {allow: [a.test]}\n  ci:\n    <<: *base\n    from: [10.1.0.0/24]\n",
    ],
)
def test_no_diff_changes_more_than_it_says_through_an_alias(learn, clients):
    policy, records = f"allow: []\nclients:\n{clients}", [refusal("b.test", client="ci")]
    result = learn(policy, records, "--diff")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "alias" in result.stderr
    assert yaml.safe_load(learn(policy, records).stdout) == {"clients": {"ci": {"allow": ["b.test"]}}}


def test_without_a_policy_the_output_is_one(tmp_path):
    log = write_log(tmp_path, [refusal("a.test")])
    output = invoke("learn", "--log", log, env={"XDG_CONFIG_HOME": str(tmp_path)}).stdout
    assert "no policy yet" in output
    assert yaml.safe_load(output) == {"allow": ["a.test"]}


def test_an_invalid_policy_is_an_error(learn):
    result = learn("alow: []", [])
    assert result.exit_code == 2
    assert "Did you mean `allow`" in result.stderr
