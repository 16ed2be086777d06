import pytest

from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.loading import policy_from
from egressguard.policy_file.schema import Flags

KEY = "credential:api.anthropic.com:x-api-key:MODEL_KEY"


def entries(text, *flags):
    rules = policy_from(text.encode(), "policy.yaml", Flags(flags)).rules
    return [rule for rule in rules if rule.label == "api.anthropic.com"]


def test_a_flag_brings_a_preset_and_a_key():
    (rule,) = entries("allow: []", "preset:anthropic", KEY)
    assert (rule.credential.header, rule.credential.from_env) == ("x-api-key", "MODEL_KEY")


def test_a_key_allows_nothing():
    assert entries("allow: []", KEY) == []


def test_the_file_has_the_last_word_on_its_hosts():
    text = "allow: [{host: api.anthropic.com, methods: [GET], credential: {from_env: OWN}}]"
    (rule,) = entries(text, "preset:anthropic", KEY)
    assert (rule.methods, rule.credential.from_env) == ({"GET"}, "OWN")


def test_an_unknown_preset_is_named():
    with pytest.raises(PolicyError, match="Did you mean `anthropic`"):
        entries("allow: []", "preset:antropic")
