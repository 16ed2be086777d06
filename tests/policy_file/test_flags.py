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
    ("keys", "before"), [("override: true", [MESSAGE, UPLOAD, SEARCH]), ("paths: [/v1/files]", [UPLOAD])]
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
