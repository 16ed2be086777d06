"""`ask: true`: which refusals become questions."""

import pytest

from egressguard.policy_file.dry_run import dry_run, is_held, read_question

POLICY = """
allow:
  - {host: git.test, git: {repos: ["acme/*"], push: ["refs/heads/agent/**"]}, ask: true}
  - {host: git.test, git: {repos: ["other/*"]}}
  - {host: llm.test, methods: [POST], paths: [/v1/messages], model_api: {}}
  - {host: llm.test, methods: [GET], ask: true}
  - {host: lapsed.test, methods: [GET], ask: true, expires: 2020-01-01}
deny: [{host: git.test, paths: ["/acme/secrets*/**"]}]
"""


@pytest.mark.parametrize(
    ("question", "held"),
    [
        ("https://git.test/acme/app push refs/heads/main", True),
        ("https://git.test/acme/app delete refs/heads/agent/one", True),
        ("https://git.test/unlisted/app fetch", True),
        ("POST https://git.test/api/issues", True),
        ("POST https://llm.test/v1/files", True),
        ("https://git.test/acme/app push refs/heads/agent/one", False),
        ("https://git.test/acme/secrets push refs/heads/main", False),
        ("https://git.test:8443/acme/app push refs/heads/main", False),
        ("POST https://lapsed.test/", False),
        # The entries that judge these operations do not ask.
        ("https://git.test/other/app push refs/heads/main", False),
        ("https://llm.test/v1/messages hosted_tool web_search", False),
    ],
)
def test_what_is_held(load, question, held):
    assert is_held(load(POLICY).top, read_question(question).request, 2e9) == held


def test_without_the_flag_it_is_refused_and_a_yes_never_lifts_a_deny(load, decide):
    policy = load(POLICY)
    assert decide(policy, "https://git.test/acme/app push refs/heads/main") == "operation_not_allowed"
    request = read_question("https://git.test/acme/secrets push refs/heads/main").request
    request.approved = True
    assert not dry_run(policy.top, request, 0, asks=True)[1].passes


def test_a_client_or_token_cannot_add_it_unless_it_overrides(load, errors):
    text = "allow: [{host: a.test, methods: [GET]}]\nclients: {default: {allow: [{host: a.test, %s}]}}"
    assert "would loosen" in errors(text % "methods: [GET], ask: true")[0]
    assert load(text % "methods: [GET], ask: true, override: true")


def test_a_policys_tests_can_expect_a_question(load, errors):
    text = "allow: [{host: a.test, methods: [GET], ask: true}]\ntests: {ask: ['%s']}"
    assert not load(text % "PUT https://a.test/").failed_tests
    assert "refused without a question" in load(text % "PUT https://b.test/").failed_tests[0].message
    assert "allows it" in errors(text % "https://a.test/")[0]


def test_the_opening_of_a_push_excuses_no_other_operation(load):
    policy = load("allow: [{host: a.test, graphql: {}, ask: true}]")
    request = read_question("GET https://a.test/graphql mutation wipe").request
    request.opens_git_push = True
    assert is_held(policy.top, request, 0)


def test_the_opening_of_a_push_is_not_held_if_its_own_path_is_denied(load):
    allow = "allow: [{host: a.test, git: {repos: [acme/app]}, ask: true}]\n"
    request = read_question("https://a.test/other/app/info/refs?service=git-receive-pack").request
    assert is_held(load(allow).top, request, 0)
    assert not is_held(load(allow + "deny: [{host: a.test, methods: [GET]}]").top, request, 0)


def test_a_yes_does_not_outlast_the_entry(load):
    policy = load("allow: [{host: a.test, methods: [GET], ask: true, expires: 2020-01-01}]")
    request = read_question("POST http://a.test/").request
    request.approved = True
    assert [dry_run(policy.top, request, now, asks=True)[1].passes for now in (1e9, 2e9)] == [True, False]
