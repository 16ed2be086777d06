"""`check --schema` against the readers that really decide."""

import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.clients import NAME
from egressguard.policy_file.loading import SCHEMA_FILE, policy_from, presets
from tests.lab.guard import ROOT

SCHEMA = json.loads(SCHEMA_FILE.read_bytes())
VALIDATOR = Draft7Validator(SCHEMA)


def entry(**keys):
    return {"allow": [{"host": "a.test"} | keys]}


AWS = {"service": "s3", "region": "eu-west-1"}
# For each kind of mapping: a valid policy in which it has some keys more.
PLACES = {
    "policy": lambda keys: {"version": 1} | keys,
    "client": lambda keys: {"clients": {"c": {"from": "10.0.0.0/8"} | keys}},
    "signed client": lambda keys: {"clients": {"c": {"signed_by": "k.pub"} | keys}},
    "default client": lambda keys: {"clients": {"default": keys}},
    "allow entry": lambda keys: entry(**keys),
    "deny entry": lambda keys: {"deny": [{"host": "a.test"} | keys]},
    "credential": lambda keys: entry(credential={"from_command": ["read"]} | keys),
    "signing credential": lambda keys: entry(credential={"aws_sigv4": AWS} | keys),
    "aws_sigv4": lambda keys: entry(credential={"aws_sigv4": AWS | keys}),
    "git": lambda keys: entry(git={"push": "refs/heads/a"} | keys),
    "graphql": lambda keys: entry(graphql=keys),
    "mcp": lambda keys: entry(mcp=keys),
    "packages": lambda keys: entry(packages={"kind": "npm"} | keys),
    "files": lambda keys: entry(packages={"kind": "npm", "files": {"host": "c.test"} | keys}),
    "model_api": lambda keys: entry(model_api=keys),
    "secret": lambda keys: {"secrets": [{"from_env": "KEY"} | keys]},
    "login": lambda keys: {"logins": {"a": {"token_url": "https://a.test/token", "hosts": "a.test"} | keys}},
    "tests": lambda keys: {"tests": keys},
}
WORDS = [1, 443, 0, 70000, True, "yes", "Report", "TCP", "github", "b.test", "10.0.0.0/8", "/a", "GET", "10m"]
WORDS += ["5 MB/Hour", "600/minute", "0/day", "5/week", "2027-01-31", "refs/heads/b", "a" * 64, "x {secret}"]
MAPPINGS = [
    {},
    {"host": "b.test"},
    {"from_env": "KEY"},
    {"c": {"signed_by": "k"}},
    {"none": {"signed_by": "k"}},
]
VALUES = [None, [], [None], *WORDS, *MAPPINGS, *([each] for each in WORDS + MAPPINGS), [["b.test"]], [[443]]]
# The schema does not look into the text of these.
FREE_TEXT = {
    "host",
    "allow",
    "deny",
    "may_grant",
    "except",
    "addresses",
    "treat_as_public",
    "from",
    "expires",
}
FREE_TEXT |= {"methods", "paths", "repos", "mutations", "tools", "hosted_tools", "header", "strip"}
FREE_TEXT |= {"files", "downloads", "hosts", "subjects", "revoked", "from_command", "ask"}


def errors(document):
    try:
        policy_from(json.dumps(document).encode(), "policy")
    except PolicyError as error:
        return str(error)
    return ""


def keys_read(place):
    """As the reader lists them when it meets a key that is like none of them."""
    return re.search(r"Use one of: (.*)\.", errors(PLACES[place]({"0000": 1})))[1].split(", ")


def mappings(schema):
    if isinstance(schema, dict) and schema.get("additionalProperties") is False:
        yield frozenset(schema["properties"])
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from mappings(each)


def is_text(value):
    return bool(value) and all(map(is_text, value)) if isinstance(value, list) else value in WORDS


def test_it_has_the_same_mappings_with_the_same_keys():
    Draft7Validator.check_schema(SCHEMA)
    assert set(mappings(SCHEMA)) == {frozenset(keys_read(place)) for place in PLACES}


def test_it_names_the_presets_that_ship():
    offered, in_any_case = SCHEMA["definitions"]["presets"]["anyOf"][0]["anyOf"]
    assert offered["enum"] == list(presets())
    assert [name for name in presets() if not re.match(in_any_case["pattern"], name.upper())] == []


def test_it_has_the_readers_pattern_for_a_clients_name():
    assert SCHEMA["properties"]["clients"]["propertyNames"]["pattern"] == f"^({NAME.pattern})$"


@pytest.mark.parametrize("place", PLACES)
def test_it_takes_the_same_values_for_each_key(place):
    differences = []
    for key in keys_read(place):
        for value in VALUES:
            document = PLACES[place]({key: value})
            refused, by_schema = errors(document), not VALIDATOR.is_valid(document)
            if bool(refused) != by_schema and not (refused and key in FREE_TEXT and is_text(value)):
                differences.append((key, value, refused))
    assert differences == []


def test_the_example_policies_pass_the_printed_schema_and_may_name_it(egressguard):
    printed = Draft7Validator(json.loads(egressguard("check", "--schema").stdout))
    paths = list(ROOT.glob("policies/*.yaml"))
    assert paths
    for path in paths:
        document = json.loads(json.dumps(yaml.safe_load(path.read_text()), default=str))
        named = document | {"$schema": "policy.schema.json"}
        printed.validate(named)
        assert len({policy_from(json.dumps(each).encode(), "p").sha256 for each in (document, named)}) == 1
