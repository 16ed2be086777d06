import pytest

from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.loading import policy_from
from egressguard.policy_file.schema import Flags

KEY = "credential:api.anthropic.com:x-api-key:MODEL_KEY"


def entries(text, *flags):
    rules = policy_from(text.encode(), "policy.yaml", Flags(flags)).rules
    return [rule for rule in rules if rule.label == "api.anthropic.com"]


def test_a_flag_brings_a_preset_and_a_key():
    (rule,) = entries("allow: []", "preset:anthropic", KEY)
    assert (rule.credentials[0].header, rule.credentials[0].from_env) == ("x-api-key", "MODEL_KEY")


def test_a_key_allows_nothing():
    assert entries("allow: []", KEY) == []


def test_the_file_has_the_last_word_on_its_hosts():
    text = "allow: [{host: api.anthropic.com, methods: [GET], credential: {from_env: OWN}}]"
    (rule,) = entries(text, "preset:anthropic", KEY)
    assert (rule.methods, rule.credentials[0].from_env) == ({"GET"}, "OWN")


def test_an_unknown_preset_is_named():
    with pytest.raises(PolicyError, match="Did you mean `anthropic`"):
        entries("allow: []", "preset:antropic")


STRICT = ("preset:anthropic-strict", KEY)
MESSAGE, UPLOAD = "POST https://api.anthropic.com/v1/messages", "POST https://api.anthropic.com/v1/files"
SEARCH = "https://api.anthropic.com/v1/messages hosted_tool web_search"
BEFORE, AFTER = 1e9, 2e9


def passing(text, now, flags=STRICT):
    scope = policy_from(text.encode(), "policy.yaml", Flags(flags)).scope()
    verdicts = {url: dry_run(scope, read_question(url).request, now)[1] for url in (MESSAGE, UPLOAD, SEARCH)}
    passed = {url: verdict for url, verdict in verdicts.items() if verdict.passes}
    assert all(verdict.rule.credentials for verdict in passed.values())
    return list(passed)


@pytest.mark.parametrize("section", ["allow: [%s]", "clients: {default: {allow: [%s]}}"])
@pytest.mark.parametrize(
    "entry",
    [
        "api.anthropic.com",
        "{host: api.anthropic.com, expires: 2020-01-01}",
        "'tcp://api.anthropic.com:443'",
        "'*.anthropic.com'",
        "{host: 'api.anthropic.com:8443', override: true}",
    ],
)
def test_what_allow_writes_never_replaces_a_profiles_rules(section, entry):
    assert passing(section % entry, BEFORE) == passing(section % entry, AFTER) == [MESSAGE]


@pytest.mark.parametrize(
    ("keys", "before"),
    [("override: true", [MESSAGE, UPLOAD, SEARCH]), ("paths: [/v1/files], override: true", [UPLOAD])],
)
def test_a_profiles_rules_come_back_when_the_entry_that_replaced_them_expires(keys, before):
    text = f"allow: [{{host: api.anthropic.com, expires: 2020-01-01, {keys}}}]"
    assert (passing(text, BEFORE), passing(text, AFTER)) == (before, [MESSAGE])


def test_an_entry_for_another_port_does_not_take_a_profiles_host_away():
    assert MESSAGE in passing("allow: ['api.anthropic.com:8443']", AFTER, ("preset:anthropic", KEY))


def test_the_plain_preset_in_the_file_replaces_the_strict_one():
    assert passing("presets: [anthropic]", AFTER) == [MESSAGE, UPLOAD, SEARCH]
    text = "presets: [anthropic]\nallow: [{host: api.anthropic.com, credential: {from_env: OWN}}]"
    assert passing(text, AFTER) == [MESSAGE, UPLOAD, SEARCH]


@pytest.mark.parametrize(
    "keys",
    ["inspect: true", "addresses: [11.0.0.0/8]", "upload_limit: 1MB/hour", "credential: {from_env: OWN}"],
)
@pytest.mark.parametrize("ending", ["", ", expires: 2020-01-01"])
def test_an_entry_that_names_no_requests_adds_its_terms_to_a_profiles_rules(keys, ending):
    text = f"allow: [{{host: api.anthropic.com, {keys}{ending}}}]"
    assert passing(text, BEFORE) == passing(text, AFTER) == [MESSAGE]
    (own,) = policy_from(text.encode(), "policy.yaml").rules
    scope = policy_from(text.encode(), "policy.yaml", Flags(STRICT)).scope()
    rule = dry_run(scope, read_question(MESSAGE).request, BEFORE)[1].rule
    assert (rule.addresses, rule.upload_limit) == (own.addresses, own.upload_limit)
    assert rule.credentials == own.credentials or not own.credentials


@pytest.mark.parametrize(
    ("keys", "passed", "is_reported"),
    [
        ("methods: [POST], paths: [/v1/messages]", [MESSAGE], False),
        ("methods: [GET, POST], paths: [/v1/messages/**]", [MESSAGE], False),
        ("methods: [GET]", [], False),
        ("methods: [GET, POST]", [MESSAGE], True),
        ("paths: [/v1/*]", [MESSAGE], True),
        ("methods: [POST], paths: [/v1/messages*, /v1/files]", [MESSAGE], True),
        ("model_api: {hosted_tools: [web_search]}", [MESSAGE, SEARCH], False),
        ("paths: [/v1/**], override: true", [MESSAGE, UPLOAD, SEARCH], False),
    ],
)
def test_methods_and_paths_only_narrow_a_profiles_rules(keys, passed, is_reported):
    text = f"allow: [{{host: api.anthropic.com, {keys}}}]"
    assert passing(text, AFTER) == passed
    assert bool(policy_from(text.encode(), "policy.yaml", Flags(STRICT)).held_back) == is_reported


@pytest.mark.parametrize(
    "beside", ["", "{host: api.anthropic.com, methods: [PUT], override: true, expires: 2020-01-01}"]
)
def test_an_entry_that_shares_no_request_with_a_profile_is_an_error(beside):
    with pytest.raises(PolicyError, match=r"policy.yaml:1: .*override: true"):
        entries(f"allow: [{{host: api.anthropic.com, methods: [DELETE]}}, {beside}]", *STRICT)


def test_a_request_must_pass_both_the_entry_and_the_profile():
    paths = (
        "/",
        "/acme/app",
        "/other/app",
        "/v1/models/m",
        "/v1beta/models/m:go",
        "/v1beta/files",
        "/graphql",
    )
    paths += ("/acme/app/info/lfs/objects/batch", "/v1/responses", "/v1/files")
    requests = [f"{method} HOST{path}" for method in ("GET", "POST", "PUT") for path in paths]
    requests += ["HOST/acme/app fetch", "HOST/other/app fetch", "HOST/acme/app push refs/heads/main"]
    requests += ["HOST/graphql mutation wipe", "HOST/v1beta/models/m:go hosted_tool googleSearch"]

    def passed(host, text, *flags):
        scope = policy_from(text.encode(), "policy.yaml", Flags(flags)).scope()
        questions = {each: read_question(each.replace("HOST", host)).request for each in requests}
        return {each for each, request in questions.items() if dry_run(scope, request, AFTER)[1].passes}

    for preset, host in (
        ("github-strict", "github.com"),
        ("github-strict", "api.github.com"),
        ("github-readonly", "github.com"),
        ("gemini-strict", "generativelanguage.googleapis.com"),
        ("openai-strict", "api.openai.com"),
    ):
        for keys in (
            "methods: [POST, PUT]",
            "paths: [/acme/**, /v1beta/**, /v1/*, /graphql]",
            "paths: [/**]",
        ):
            text, flag = f"allow: [{{host: {host}, {keys}}}]", f"preset:{preset}"
            assert passed(host, text, flag) == passed(host, text) & passed(host, "allow: []", flag), text


@pytest.mark.parametrize(
    ("keys", "others_pass"),
    [("", False), ("override: true", False), ("override: true, expires: 2020-01-01", True)],
)
def test_a_profiles_git_rule_is_not_added_to_the_files_own(keys, others_pass):
    own = f"{{host: github.com, git: {{repos: [acme/app]}}, {keys}}}"
    text = f"allow: [{own}, {{host: github.com, methods: [GET, POST]}}]"
    scope = policy_from(text.encode(), "policy.yaml", Flags(("preset:github-strict",))).scope()
    fetches = (read_question(f"github.com/{each}/app fetch").request for each in ("acme", "other"))
    assert [dry_run(scope, each, AFTER)[1].passes for each in fetches] == [True, others_pass]
