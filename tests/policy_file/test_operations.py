"""The keys `git`, `graphql`, `mcp`, `model_api` and `secrets`, from the file to the decision."""

import json

import pytest
from click.testing import CliRunner

from egressguard.cli import check, env
from egressguard.core.policy.by_name import judge_name
from egressguard.core.policy.problems import PolicyError
from egressguard.core.policy.request import Request
from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.loading import policy_from

POLICY = """
allow:
  - {host: git.test, git: {repos: ["acme/*"], push: ["refs/heads/agent/**"]}, credential: {from_env: ONE}}
  - host: git.test
    git: {repos: [acme/app.git], push: ["refs/tags/v*"], delete: true}
    credential: {from_env: ONE}
  - {host: git.test, git: {repos: [acme/app, docs/site], push: ["refs/heads/*"]}, credential: {from_env: TWO}}
  - {host: git.test, methods: [GET, POST]}
  - {host: api.test, graphql: {mutations: ["add*"]}, mcp: {tools: search}}
  - {host: llm.test, paths: ["/v1/**"], model_api: {hosted_tools: [google_search, mcp_toolset]}}
  - {host: llm.test, methods: [POST]}
"""


def load(text):
    return policy_from(text.encode(), "policy.yaml")


def judged(policy, question):
    return dry_run(policy.top, read_question(question).request, 0)[1]


def run_check(tmp_path, policy, *arguments, **variables):
    (tmp_path / "policy.yaml").write_text(policy)
    return CliRunner().invoke(
        check.command, ["--policy", str(tmp_path / "policy.yaml"), *arguments], env=variables
    )


@pytest.mark.parametrize(
    ("question", "passes"),
    [
        ("git.test/acme/app fetch", True),
        ("git.test/acme/app.git/ push refs/heads/agent/fix#12/a", True),
        ("git.test/acme/app delete refs/tags/v1", True),
        ("git.test/docs/site push refs/heads/main", True),
        ("POST git.test/api/anything", True),
        ("git.test/acme/app push refs/heads/main", False),
        ("git.test/acme/other push refs/heads/agent", False),
        ("git.test/acme/app delete refs/heads/agent/a", False),
        ("git.test/acme/app/sub fetch", False),
        ("git.test/other/app/info/refs?service=git-upload-pack", False),
        ("POST git.test/acme/app/git-receive-pack/", False),
        ("POST git.test/acme/app/GIT-RECEIVE-PACK", False),
        ("POST git.test/acme/a%2fb/git-receive-pack", False),
        ("POST git.test/acme/../other/app/git-receive-pack", False),
        ("api.test/graphql query", True),
        ("api.test/graphql mutation addComment", True),
        ("api.test/mcp tool search", True),
        ("api.test/graphql mutation createGist", False),
        ("api.test/graphql subscription", False),
        ("api.test/graphql tool search", False),
        ("api.test/mcp tool Search", False),
        ("api.test/", False),
        ("llm.test/v1/x hosted_tool googleSearch", True),
        ("llm.test/v1/x hosted_tool mcp_servers", True),
        ("llm.test/v1/x hosted_tool urlContext", False),
        ("llm.test/v1/x remote_url", False),
        ("llm.test/V1/x remote_url", False),
        ("llm.test/%761/x remote_url", False),
        ("llm.test/other/../v1/x remote_url", False),
        ("llm.test/v1;a/x remote_url", False),
        ("POST llm.test/other/a%20b", True),
    ],
)
def test_decisions(question, passes):
    assert judged(load(POLICY), question).reason == (None if passes else "operation_not_allowed")


@pytest.mark.parametrize("key", ["graphql", "model_api"])
def test_a_request_that_was_read_as_another_protocol_does_not_pass(key):
    request = Request("api.test", 443, "POST", "/graphql", True, operations=(), read_as=key)
    assert judge_name(load(POLICY).top, request, 0).passes == (key == "graphql")


def test_a_repository_gets_its_own_entrys_credential():
    assert judged(load(POLICY), "git.test/docs/site fetch").rule.credentials[0].variables == ["TWO"]
    assert judged(load(POLICY), "git.test/other").rule.credentials == ()


def test_a_request_that_was_not_read_does_not_pass():
    assert not judge_name(load(POLICY).top, Request("api.test", 443, "POST", "/graphql", True), 0).passes


@pytest.mark.parametrize(
    ("method", "path", "headers", "read"),
    [
        ("post", "/v1/cachedContents", (), True),
        ("PUT", "/v1/cachedContents", ("x-http-method-override",), True),
        ("POST", "/v1/cachedcontents/", (), True),
        ("PUT", "/v1/cachedContents", (), False),
        ("POST", "/v1/files", (), False),
    ],
)
def test_a_wider_entry_leaves_unread_only_what_is_surely_no_model_request(method, path, headers, read):
    narrow = "{host: a.test, methods: POST, paths: /v1/cachedContents, model_api: {}}"
    policy = load(f"allow: [{narrow}, {{host: a.test, paths: '/v1/**'}}]")
    request = Request("a.test", 443, method, path, True, header_names=frozenset(headers))
    assert judge_name(policy.top, request, 0).passes != read


def test_an_entry_with_only_a_limit_does_not_carry_a_tunnel_past_a_rule():
    limit = "host: a.test, upload_limit: 1GB/day"
    policy = load(f"allow: [{{{limit}}}, {{{limit}, git: {{}}}}]")
    assert [rule.decrypts for rule in judge_name(policy.top, Request("a.test", 443), 0).matching_rules] == [
        True
    ]
    assert judged(policy, "POST a.test/other").passes


def test_a_client_cannot_widen_a_rule_by_way_of_the_entry_beside_it():
    shared = "host: a.test, credential: {from_env: A}"
    own = f"{{token_sha256: {'a' * 64}, allow: [{{{shared}, git: {{push: 'refs/**'}}}}]}}"
    with pytest.raises(PolicyError, match="would loosen"):
        load(f"allow: [{{{shared}}}, {{{shared}, git: {{}}}}]\nclients: {{c: {own}}}")


def test_report_mode_reports_unless_there_is_a_credential():
    policy = load(f"mode: report{POLICY}")
    assert judged(policy, "api.test/graphql mutation createGist").decision == "would_deny"
    assert judged(policy, "git.test/acme/app push refs/heads/main").decision == "deny"


WIDE = '{host: "*.test", git: {repos: ["acme/*"], push: ["refs/heads/agent/**"]}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("allow: [{host: a.test, git: {push: [main]}}]", "not the full name of a ref"),
        ("allow: [{host: a.test, git: {delete: true}}]", "there are none"),
        ("allow: [{host: a.test, git: {repos: []}}]", "`repos` is empty"),
        ("allow: [{host: a.test, git: true}]", "must be a mapping"),
        ("allow: [{host: a.test, graphql: {path: graphql}}]", "not one plain path"),
        ("allow: [{host: a.test, graphql: {}, methods: [POST]}]", "an entry of its own"),
        ("allow: [{host: a.test, mcp: {tool: [a]}}]", "Did you mean `tools`"),
        ("allow: [{host: a.test, mcp: {tools: 'a, b'}}]", "not the name of a tool"),
        ("allow: [{host: a.test, model_api: {}, protocol: tcp}]", "needs decryption"),
        ("allow: [{host: a.test, model_api: {}}, a.test]", "would loosen"),
        (
            "allow: [{host: a.test, git: {}}, {host: a.test, methods: GET, upload_limit: 1MB/day}]",
            "disagrees",
        ),
        (f"allow: [{WIDE}, {{host: a.test, git: {{}}}}]", "would loosen"),
        (f"allow: [{WIDE}, {{host: a.test, git: {{repos: acme/a, push: 'refs/heads/*'}}}}]", "would loosen"),
        (
            f'allow: [{WIDE}, {{host: "*.test", methods: POST}}, {{host: a.test, methods: POST}}]',
            "would loosen",
        ),
        ("presets: anthropic-strict\nallow: [{host: 'api.anthropic.com:443', methods: GET}]", "would loosen"),
        ("presets: [github, github-strict]", "would loosen"),
        ("allow: [{host: a.test, credential: {from_command: vault read}}]", "a list of words"),
        ("allow: [{host: a.test, credential: {from_command: []}}]", "a list of words"),
        ("allow: [{host: a.test, credential: {from_env: A, ttl: 1m}}]", "only to `from_command`"),
        ("allow: [{host: a.test, credential: {from_env: A, from_command: [b]}}]", "one source"),
        ("secrets: [hunter2-hunter2]", "must be a mapping"),
        ("secrets: [{hunter2-hunter2: x}]", "is not a key"),
        ("secrets: [{from_env: A, except: ['a.test:443']}]", "Remove the port"),
        ("tests: {deny: ['https://a.test/a/b pushes refs/heads/main']}", "not an operation"),
        ("tests: {deny: ['https://a.test/mcp tool']}", "needs a name"),
        (f"{POLICY}tests: {{deny: ['https://api.test/mcp tool search']}}", "the deny test"),
    ],
)
def test_errors(text, message):
    with pytest.raises(PolicyError) as caught:
        load(text)
    assert message in str(caught.value) and "hunter2" not in str(caught.value)


def test_a_narrower_entry_may_stand_under_a_wildcard_and_an_override_may_add_to_a_preset():
    load(f"allow: [{WIDE}, {{host: a.test, git: {{repos: acme/a, push: 'refs/heads/agent/a/**'}}}}]")
    own = "{host: 'github.com:443', override: true, git: {repos: acme/a, push: refs/heads/x}}"
    policy = load(f"presets: github-strict\nallow: [{own}]")
    assert judged(policy, "github.com/acme/a push refs/heads/x").passes
    assert judged(policy, "github.com/acme/b fetch").passes
    assert not judged(policy, "github.com/acme/b push refs/heads/x").passes


def test_each_key_changes_the_hash_and_survives_effective(tmp_path):
    command = "allow: [{host: a.test, credential: {from_command: [x, '-y'], ttl: 90s, placeholder_env: K}}]"
    texts = [
        POLICY,
        POLICY.replace("add*", "a*"),
        f"{POLICY}secrets: []",
        command,
        command.replace("90", "9"),
    ]
    texts.append("allow: [{host: a.test, git: {}}]\nsecrets: [{from_env: A, except: '*.test'}]")
    assert len({load(text).sha256 for text in texts}) == len(texts)
    for text in texts:
        assert (
            load(run_check(tmp_path, text, "--effective", "--no-secrets").stdout).sha256 == load(text).sha256
        )


def test_check_names_the_operation_and_runs_no_command(tmp_path):
    policy = f"allow: [{{host: a.test, mcp: {{}}, credential: {{from_command: [touch, {tmp_path}/ran]}}}}]"
    result = run_check(tmp_path, f"{policy}\nsecrets: []", "--json", "a.test/mcp tool drop")
    assert (result.exit_code, json.loads(result.stdout)["detail"]) == (1, "tool 'drop'")
    assert not (tmp_path / "ran").exists()


def test_a_secret_that_is_too_short_to_watch_for_is_an_error(tmp_path):
    assert "12 characters" in run_check(tmp_path, "secrets: [{from_env: A}]", A="short").stderr
    assert run_check(tmp_path, "secrets: [{from_env: A}]", A="long-enough-now").exit_code == 0


@pytest.mark.parametrize(
    ("policy", "advised"),
    [
        ("presets: [anthropic]", "anthropic-strict"),
        ("allow: [{host: gitlab.com, methods: [GET, POST]}]", "add `git`"),
        ("presets: [anthropic-strict, openai-strict, gemini-strict, github-strict]", None),
        ("presets: [github-readonly]", None),
    ],
)
def test_an_open_model_api_or_code_host_is_pointed_out_but_passes_a_strict_check(tmp_path, policy, advised):
    result = run_check(tmp_path, policy, "--strict")
    assert result.exit_code == 0
    assert advised in result.stderr if advised else not result.stderr


def test_env_sets_the_placeholders(tmp_path):
    renamed = "  - {host: b.test, credential: {from_env: REAL, placeholder_env: SHOWN}}\n"
    (tmp_path / "policy.yaml").write_text(POLICY + renamed)
    printed = CliRunner().invoke(env.command, ["--json", "--policy", str(tmp_path / "policy.yaml")]).stdout
    names = {name for name, value in json.loads(printed).items() if value == "egressguard-placeholder"}
    assert names == {"ONE", "TWO", "SHOWN"}
