"""Reading `logins`, and what they change about a decision."""

import pytest

from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.tools.authoring.effective import effective_lines

ALLOW = 'allow: ["*.test", "tcp://api.test:22"]\n'
LOGIN = 'logins: {lab: {token_url: "https://auth.test/token", hosts: [api.test, "b.test:8443"]}}\n'


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("hosts: [a.test]", "needs `token_url` and `hosts`"),
        ("token_url: 'https://a.test/t', hosts: []", "`hosts` is empty"),
        ("token_url: 'https://a.test/t', hosts: ['*.a.test']", "is not one host"),
        ("token_url: 'https://a.test/t', hosts: ['http://a.test']", "is not one host"),
        ("token_url: 'http://a.test/t', hosts: a.test", "must be an https URL"),
        ("token_url: 'https://a.test/t?secret=hunter2', hosts: a.test", "without a query"),
        ("token_url: 'https://ada:hunter2@a.test/t', hosts: a.test", "must be an https URL"),
        ("token_url: 'https://a.test/x/../t', hosts: a.test", "with a plain path"),
        (
            "token_url: 'https://a.test/t', revoke_url: 'https://A.test:443/t', hosts: a.test",
            "is the same as",
        ),
    ],
)
def test_a_mistake_is_named(errors, fields, message):
    (error,) = errors(f"logins: {{lab: {{{fields}}}}}")
    assert message in error and "hunter2" not in error


def test_two_logins_cannot_share_a_token_url(errors):
    (error,) = errors("logins: {a: &same {token_url: 'https://a.test/t', hosts: a.test}, b: *same}")
    assert "the logins a and b have the same `token_url`" in error


def test_only_a_logins_own_hosts_and_ports_are_decrypted(load):
    def decrypts(url):
        return dry_run(policy.top, read_question(url).request, 0)[1].allowing_rule.decrypts

    policy = load(ALLOW + LOGIN)
    targets = ("auth.test:443", "api.test:443", "api.test:22", "b.test:443", "other.test:443")
    assert list(map(decrypts, targets)) == [True, True, False, False, False]


def test_the_hash_follows_the_logins_and_not_their_spelling(load):
    policy = load(ALLOW + LOGIN)
    printed = "\n".join(effective_lines(policy, None, 0))
    respelled = LOGIN.replace("auth.test", "AUTH.test:443").replace("[api.test", "['https://api.test/'")
    assert load(printed).sha256 == load(ALLOW + respelled).sha256 == policy.sha256
    others = ("", LOGIN.replace("/token", "/t"), LOGIN.replace("8443", "8444"))
    assert policy.sha256 not in {load(ALLOW + each).sha256 for each in others}


def test_the_files_login_replaces_a_profiles_for_the_same_token_url_only(load):
    of_profiles = [LOGIN.replace("api.test", "old.test"), LOGIN.replace("/token", "/other")]
    logins = load(ALLOW + LOGIN, profile_rules=of_profiles).logins
    assert [(each.token_url.path, each.hosts[0][0]) for each in logins] == [
        ("/token", "api.test"),
        ("/other", "api.test"),
    ]


def test_a_profiles_deny_holds_under_the_policys_own_entry(load, decide):
    policy = load("allow: [api.test]", profile_rules=["deny: [{host: api.test, paths: [/key]}]"])
    assert [decide(policy, f"POST https://api.test/{path}") for path in ("key", "other")] == [
        "path_not_allowed",
        None,
    ]
