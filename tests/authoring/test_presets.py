import datetime
import itertools

import pytest
import yaml

from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.loading import policy_from, presets
from egressguard.tools.authoring.lint.findings import lint
from egressguard.tools.authoring.presets import catalogue

AGENTS = ["anthropic", "copilot", "gemini", "openai"]
STRICT = ["anthropic-strict", "gemini-strict", "github-strict", "openai-strict"]
PUSH = "POST https://github.com/acme/app.git/git-receive-pack"


def policy_of(*names, more=""):
    return policy_from(f"presets: [{', '.join(names)}]\n{more}".encode(), "policy.yaml")


def passes(policy, url):
    return dry_run(policy.top, read_question(url).request, 0)[1].passes


def own_tests(name):
    return yaml.safe_load(presets()[name])["tests"]


def test_the_shipped_names():
    telemetry = [f"{name}-telemetry" for name in AGENTS]
    assert set(presets()) == {*AGENTS, *telemetry, *STRICT, "github", "github-readonly", "huggingface"}


@pytest.mark.parametrize("name", presets())
def test_a_preset_passes_its_own_tests(name):
    policy, tests = policy_of(name), own_tests(name)
    assert {url: passes(policy, url) for url in tests["allow"] + tests["deny"]} == (
        dict.fromkeys(tests["allow"], True) | dict.fromkeys(tests["deny"], False)
    )


@pytest.mark.parametrize("preset", catalogue(), ids=lambda preset: preset.name)
def test_a_preset_says_where_it_is_from_and_what_each_open_host_is_for(preset):
    assert preset.about["summary"] and preset.about["source"]
    assert datetime.date.fromisoformat(preset.about["date"])
    for rule in preset.rules:
        assert rule.ports == {443}
        assert rule.note or rule.methods <= {"GET", "HEAD"}


@pytest.mark.parametrize("name", AGENTS)
def test_telemetry_is_off_unless_it_is_asked_for(name):
    assert not any(passes(policy_of(name), url) for url in own_tests(f"{name}-telemetry")["allow"])
    hosts = [rule.label for rule in policy_of(f"{name}-telemetry").rules]
    assert [host for host in hosts if passes(policy_of(name), f"{host}:443")] == []


@pytest.mark.parametrize(
    "left_out",
    [["github-readonly", *STRICT], ["github", *STRICT], [name.removesuffix("-strict") for name in STRICT]],
)
def test_all_presets_combine_in_either_order_without_a_warning(left_out):
    names = [name for name in presets() if name not in left_out]
    for order in (names, names[::-1]):
        policy = policy_of(*order)
        for url in itertools.chain(*(own_tests(name)["allow"] for name in names)):
            assert passes(policy, url), url
        assert passes(policy, f"{PUSH} push refs/heads/main") == ("github" in names)
        assert lint(policy, b"allow: []", "policy.yaml", 0) == []


@pytest.mark.parametrize(
    "text",
    [
        "presets: [github, github-readonly]",
        "presets: [github-readonly]\nclients: {default: {presets: github}}",
    ],
)
def test_github_never_silently_loosens_its_read_only_form(text):
    with pytest.raises(PolicyError, match=r"would loosen .* preset github-readonly:\d+\. Drop the preset"):
        policy_from(text.encode(), "policy.yaml")


@pytest.mark.parametrize("host", ["api.github.com", '"*.github.com"'])
def test_a_users_restriction_beats_the_presets_override(host):
    policy = policy_of("github", more=f"allow: [{{host: {host}, methods: [GET]}}]")
    assert passes(policy, "https://api.github.com/gists")
    assert not passes(policy, "POST https://api.github.com/gists")
