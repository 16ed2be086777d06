import json
import sys

import pytest
from click.testing import CliRunner

import egressguard
from egressguard.cli.check import command
from egressguard.policy_file.loading import policy_from, presets
from tests.lab import programs
from tests.lab.guard import clean_environment

POLICY = """\
presets: [openai]
allow:
  - a.test
  - {host: code.test, methods: [GET], paths: ["/acme/**"]}
  - {host: mirror.test, addresses: [10.0.0.0/24]}
deny: [no.test]
clients:
  ci: {from: [10.1.0.0/24, "listener:build"], allow: [cache.test]}
  default: {}
tests: {allow: [https://a.test], deny: [https://b.test]}
"""
WITH_SECRET = "allow: [{host: llm.test, credential: {from_env: CHECK_TEST_KEY}}]"


@pytest.fixture
def check(tmp_path):
    def run(*arguments, policy=POLICY, **options):
        (tmp_path / "p.yaml").write_text(policy)
        arguments = ["--policy", str(tmp_path / "p.yaml"), *map(str, arguments)]
        return CliRunner().invoke(command, arguments, catch_exceptions=False, **options)

    return run


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_sound_policy_is_summed_up(check):
    result = check("--strict")
    assert result.exit_code == 0 and result.stderr.count("use the preset `openai-strict`") == 2
    assert "valid. Entries: 7 allow, 1 deny. Mode: enforce. Tests: 2 of 2 pass. Warnings: 0." in result.stdout
    report = json.loads(check("--json").stdout)
    assert len(report.pop("advice")) == 2
    assert report == {
        "valid": True,
        "policy": policy_from(POLICY.encode(), "").sha256,
        "mode": "enforce",
        "report_clients": [],
        "entries": 7,
        "tests": 2,
        "errors": [],
        "warnings": [],
    }


def test_an_invalid_policy_gives_every_error_and_exits_2(check):
    policy = "alow: []\nmode: loud\n"
    result = check(policy=policy)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "p.yaml:1: " in result.stderr and "p.yaml:2: " in result.stderr
    result = check("--json", policy=policy)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["valid"], [each["line"] for each in report["errors"]]) == (
        2,
        False,
        [1, 2],
    )
    result = check("--json", "https://a.test", policy=policy)
    assert (result.exit_code, result.stdout) == (2, "")


def test_a_failed_allow_test_exits_1_and_a_failed_deny_test_2(check):
    result = check(policy="allow: []\ntests: {allow: [https://a.test]}")
    assert result.exit_code == 1 and "failed: " in result.stderr
    assert check(policy="allow: [a.test]\ntests: {deny: [https://a.test]}").exit_code == 2


def test_warnings_fail_only_when_strict(check):
    policy = "allow:\n  - pastebin.com\n"
    result = check(policy=policy)
    assert (
        result.exit_code == 0 and "p.yaml:2: pastebin.com" in result.stderr and "Warnings: 1" in result.stdout
    )
    assert check("--strict", policy=policy).exit_code == 1
    (warning,) = json.loads(check("--json", policy=policy).stdout)["warnings"]
    assert warning["line"] == 2 and warning["mend"]
    assert [each["decision"] for each in records(check("--json", "pastebin.com", policy=policy))] == ["allow"]


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["https://a.test/x"], 0, "by a.test at "),
        (["a.test:443"], 0, "addresses not judged"),
        (["https://api.openai.com"], 0, "at preset openai:"),
        (["https://b.test"], 1, "host_not_allowed"),
        (["https://x.no.test"], 1, "see deny no.test"),
        (["a.test:22"], 1, "port_not_allowed"),
        (["https://code.test/acme/x"], 0, "decrypted"),
        (["POST https://code.test/acme/x"], 1, "method_not_allowed"),
        (["https://code.test/acme/../x"], 1, "path_not_allowed"),
        (["http://0xa9fea9fe/"], 1, "169.254.169.254 is metadata"),
        (["gopher://a.test"], 1, "invalid_request"),
        (["https://a.test", "--resolve", "a.test=10.0.0.1"], 1, "address_not_allowed"),
        (["https://a.test", "--resolve", "A.test=10.0.0.1,11.0.0.1"], 0, "11.0.0.1 is public"),
        (["https://mirror.test", "--resolve", "mirror.test=10.0.0.5"], 0, "10.0.0.5 is private"),
        (["https://cache.test"], 1, "host_not_allowed"),
        (["https://cache.test", "--client", "ci"], 0, "by cache.test"),
        (["https://a.test/\x1b[2J"], 0, "\\x1b[2J"),
    ],
)
def test_a_url_is_explained(check, arguments, status, expected):
    result = check(*arguments)
    (line,) = result.stdout.splitlines()
    assert (result.exit_code, line.split()[0]) == (status, "deny" if status else "allow")
    assert expected in line


def test_report_mode_is_not_a_denial(check):
    result = check("--json", "https://b.test", policy="mode: report\nallow: []")
    assert (result.exit_code, records(result)[0]["decision"]) == (0, "would_deny")


def test_standard_input_gives_one_record_a_url_without_secrets(check):
    lines = b"\xef\xbb\xbfhttps://u:hunter2@a.test/?k=hunter2\r\n\r\n# note\r\nb.test:443\n\xff\n"
    result = check("--json", "https://cache.test", "-", "--client", "ci", input=lines)
    assert [(each["host"], each["reason"], each["client"]) for each in records(result)] == [
        ("cache.test", None, "ci"),
        ("a.test", None, "ci"),
        ("b.test", "host_not_allowed", "ci"),
        (None, "invalid_request", "ci"),
    ]
    assert result.exit_code == 1 and "hunter2" not in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--client", "cd"], "It has: ci, default"),
        (["--resolve", "a.test=b.test"], "is not NAME=IP"),
        (["--effective", "https://a.test"], "only one of"),
        (["--against", "log", "--client", "ci"], "from the log"),
        (["--policy", "/no/such/policy.yaml"], "egressguard init"),
    ],
)
def test_wrong_usage_exits_2(check, arguments, message):
    result = check(*arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_missing_secret_is_an_error_unless_waived(check):
    result = check(policy=WITH_SECRET)
    assert result.exit_code == 2 and "CHECK_TEST_KEY is empty or not set" in result.stderr
    assert check("--no-secrets", policy=WITH_SECRET).exit_code == 0
    result = check("--effective", policy=WITH_SECRET, env={"CHECK_TEST_KEY": "hunter2"})
    assert result.exit_code == 0 and "from_env: CHECK_TEST_KEY" in result.stdout
    assert "hunter2" not in result.output


def test_the_effective_policy_says_where_each_entry_came_from(check, tmp_path):
    lines = check("--effective").stdout.splitlines()
    assert "# client ci (10.1.0.0/24, listener:build)" in lines
    assert lines.count(f"  - a.test  # {tmp_path}/p.yaml:3") == 2
    assert lines.count(f"  - cache.test  # {tmp_path}/p.yaml:8") == 1
    assert any("api.openai.com" in line and "# preset openai:" in line for line in lines)
    assert "cache.test" not in check("--effective", "--client", "default").stdout


def test_the_effective_policy_shows_what_is_replaced_or_expired(check):
    policy = (
        "presets: [openai]\nallow: [{host: chatgpt.com, methods: GET}, {host: a.test, expires: 2020-01-01}]"
    )
    entries = json.loads(check("--effective", "--json", policy=policy).stdout)["effective"]["default"][
        "allow"
    ]
    assert [(each["host"], each["file"].startswith("preset"), each["state"]) for each in entries[2:]] == [
        ("chatgpt.com", True, "replaced"),
        ("chatgpt.com", False, "in_force"),
        ("a.test", False, "expired"),
    ]


def test_the_effective_policy_leaves_out_no_key(check):
    policy = """
    treat_as_public: [198.18.0.0/15]
    deny: [no.test:22, "2001:db8::/64"]
    allow:
      - {host: "*.a.test", ports: [22], protocol: tcp, addresses: [10.0.0.0/24], override: true}
      - {host: d.test, expires: 2099-01-01}
      - {host: b.test, methods: [GET], paths: ["/**"], websocket: true, inspect: true, upload_limit: 1KiB/day}
      - {host: c.test, credential: {header: X-Key, username: u, from_file: key, strip: [cookie]}}
    """
    printed = check("--effective", "--no-secrets", policy=policy).stdout
    assert policy_from(printed.encode(), "").sha256 == policy_from(policy.encode(), "").sha256


def test_presets_are_listed_without_a_policy(check):
    listed = json.loads(check("--presets", "--json", policy="").stdout)["presets"]
    assert [each["name"] for each in listed] == sorted(presets())
    text = check("--presets", policy="").stdout
    assert "github-readonly: GitHub" in text and "Source (20" in text and "Accepts uploads" in text


def test_against_a_log_fails_only_if_something_is_newly_refused(check, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(check("--json", "http://a.test/", "http://b.test/").stdout)
    assert check("--against", log, policy="allow: [a.test, b.test]").exit_code == 0
    result = check("--against", log, "--json", policy="allow: [b.test, pastebin.com]")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["newly_refused"][0]["host"]) == (1, "a.test")
    assert report["newly_allowed"][0]["host"] == "b.test"


def test_it_reads_the_config_folder_and_loads_nothing_heavy(tmp_path):
    (tmp_path / ".config/egressguard").mkdir(parents=True)
    (tmp_path / ".config/egressguard/policy.yaml").write_text("allow: [a.test]")
    (tmp_path / "policy.yaml").write_text("allow: [planted.test]")
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "from egressguard.cli.main import main; main()"
    done = programs.run(
        sys.executable,
        "-c",
        script,
        "check",
        "a.test",
        "planted.test",
        env=clean_environment(tmp_path),
        cwd=tmp_path,
    )
    assert (done.returncode, [line.split()[0] for line in done.stdout.splitlines()]) == (1, ["allow", "deny"])
    modules = set(done.stderr.split())
    assert "egressguard.cli.check" in modules and not modules & {"mitmproxy", "publicsuffixlist"}


def test_a_second_policy_flag_wins_with_a_warning(check, tmp_path):
    (tmp_path / "other.yaml").write_text("allow: [other.test]")
    result = check("--policy", tmp_path / "other.yaml", "https://other.test")
    assert result.exit_code == 0 and "p.yaml' is ignored" in result.stderr
    assert "ignored" not in check("--policy", tmp_path / "p.yaml").stderr


def test_the_policy_variable_may_hold_spaces_and_commas(tmp_path):
    (tmp_path / "a, b.yaml").write_text("allow: []")
    result = CliRunner().invoke(command, env={"EGRESSGUARD_POLICY": str(tmp_path / "a, b.yaml")})
    assert (result.exit_code, result.stderr) == (0, "")


def granting(tests):
    return f"""\
clients:
  evals:
    signed_by: evals.pub
    may_grant: ["*.tasks.test"]
    deny: [admin.tasks.test]
    tests: {tests}
"""


def test_a_deny_test_holds_for_every_token(check):
    held = "{deny: [https://other.test, https://admin.tasks.test, a.tasks.test:22]}"
    assert "Tests: 3 of 3 pass" in check("--no-secrets", policy=granting(held)).stdout
    result = check("--no-secrets", policy=granting("{deny: [https://a.tasks.test]}"))
    assert result.exit_code == 2
    assert "`may_grant` at " in result.stderr and "p.yaml:4 lets a token allow it" in result.stderr


def test_a_deny_test_at_the_top_level_holds_for_every_clients_tokens(check):
    clients = granting("{}") + "  ci: {signed_by: ci.pub, allow: [own.test], may_grant: [ci.test]}\n"
    held = "tests: {deny: [https://admin.tasks.test, a.tasks.test:22, https://own.test]}"
    assert "Tests: 3 of 3 pass" in check("--no-secrets", policy=clients + held).stdout
    for host, line in (("a.tasks.test", 4), ("ci.test", 7)):
        result = check("--no-secrets", policy=clients + f"tests: {{deny: [https://{host}]}}")
        assert result.exit_code == 2
        assert f"p.yaml:{line} lets a token allow it" in result.stderr


def test_an_allow_test_holds_for_a_token_that_names_no_host(check):
    result = check("--no-secrets", policy=granting("{allow: [https://a.tasks.test]}"))
    assert result.exit_code == 1
    assert "fails with host_not_allowed, unless a token names the host" in result.stderr


def test_a_refusal_says_if_a_token_could_lift_it(check, tmp_path):
    urls = ["https://a.tasks.test", "https://admin.tasks.test", "https://other.test"]
    result = check("--no-secrets", "--client", "evals", "--json", *urls, policy=granting("{}"))
    details = [record["detail"] for record in records(result)]
    assert ["a token that names this host" in (each or "") for each in details] == [True, False, False]
    assert [egressguard.check(tmp_path / "p.yaml", url, client="evals").detail for url in urls] == details
