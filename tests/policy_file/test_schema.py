"""Policy files as people write and save them, and what is said of bad ones."""

import json
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressguard.core.policy.identity import Source, identify
from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.schema import read_policy

CLEAN = """\
version: 1
mode: enforce
allow:
  - bücher.example.com:443
  - "*.example.org"
  - {host: git.example.com, ports: [22], protocol: tcp, expires: 2027-01-31T00:00:00Z}
deny:
  - paste.example.org
"""
AS_JSON = {
    "version": 1,
    "allow": [
        "https://xn--bcher-kva.example.com/",
        "*.example.org",
        {"host": "git.example.com:22", "protocol": "tcp", "expires": "2027-01-31", "note": "🔑"},
    ],
    "deny": ["paste.example.org"],
}
VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "quoted version": CLEAN.replace("version: 1", 'version: "1"'),
    "no version": CLEAN.replace("version: 1\n", ""),
    "leading zeros": CLEAN.replace(":443", ":0443").replace("[22]", "[022]"),
    "one port": CLEAN.replace("[22]", "22"),
    "another zone": CLEAN.replace("T00:00:00Z", " 01:00:00+01:00"),
    "markers and comments": f"# ours\n---\n{CLEAN}...\n---\n",
    "final dot and a note": CLEAN.replace("git.example.com,", "git.example.com., note: ours,"),
    "merge key": CLEAN.replace("protocol: tcp", "<<: {protocol: tcp, ports: [1]}"),
    "json": json.dumps(AS_JSON),
    "json with tabs": json.dumps(AS_JSON, indent="\t"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_like_the_clean_file(load, variant):
    assert load(VARIANTS[variant]).sha256 == load(CLEAN).sha256


def test_the_hash_follows_the_meaning(load):
    changes = [("22", "23"), ("tcp", "http"), ("2027", "2028"), ("paste", "pasta"), ("enforce", "report")]
    hashes = [load(CLEAN.replace(*change)).sha256 for change in changes]
    hashes += [load(CLEAN, **flags).sha256 for flags in ({}, {"allow": ["a.test"]})]
    assert len({*hashes, load(CLEAN + "presets: [open]").sha256}) == len(hashes) + 1


def test_yaml_does_not_retype_hosts_and_aliases_are_expanded(load):
    policy = load("{deny: &hosts [no, 127.1, '1:2:3:4:5:6:7:8', 22:22], allow: [*hosts, on]}")
    assert [rule.label for rule in policy.rules] == ["no", "127.0.0.1", "1:2:3:4:5:6:7:8", "0.0.0.22", "on"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "`allow: []`"),
        ("# nothing\n", 1, "the policy is empty"),
        ("- a.test", 1, "must be a mapping"),
        ("version: 2", 1, "reads version 1"),
        ("allow: []\nalow: []", 2, "Did you mean `allow`?"),
        ("deny: [a.test]\nallow: []\nDeny: []", 3, "repeated from line 1"),
        ("allow: [a.test]\ndeny:\n", 2, "has no value"),
        ("allow:\n  - a.test\n  -\n", 3, "has no value"),
        ("allow:\n  - *.example.org", 2, "Quote it"),
        ("allow:\n  - [::1]:443", 2, "Quote it"),
        ("allow:\n\t- a.test", 2, "a tab"),
        ("version:\xa01\nallow: []", 1, "no-break space"),
        ("```yaml\nallow: []", 1, "Markdown fence"),
        ('// ours\n{\n  "allow": []\n}', 1, "Start it with #"),
        ("allow: [a.test", 1, "not valid YAML"),
        ("allow: []\n---\ndeny: []", 3, "second YAML document"),
        ("allow: [!!python/name:os.system a]", 1, "tag"),
        ("allow:\n  # a note\u2028  - evil.test\n  - a.test", 2, "control character"),
        ("allow: []\n# caf\xe9".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("allow: [.example.org]", 1, "ambiguous"),
        ('allow: ["*"]', 1, "every host"),
        ('allow: ["a.*.test"]', 1, "misplaced star"),
        ("allow: [“a.test”]", 1, "not a valid host"),
        ("allow: [0.0.0.0/0]", 1, "every address"),
        ('allow: ["::ffff:0:0/96"]', 1, "every address"),
        ("allow: [10.0.0.5/24]", 1, "Write 10.0.0.0/24"),
        ("allow: [10.1/16]", 1, "ambiguous"),
        ("allow: [https://a.test/only/this]", 1, "`paths`"),
        ("allow: [a.test/only]", 1, "`paths`"),
        ("allow:\n  - a.test: 443", 2, "no space"),
        ("allow: [a.test:70000]", 1, "not a port"),
        ("allow: [{host: 'a.test:1', ports: [2]}]", 1, "one place"),
        ("allow: [{ports: [1]}]", 1, "no `host`"),
        ("allow: [{host: a.test, method: [GET]}]", 1, "Did you mean `methods`?"),
        ("allow: [{host: a.test, methods: []}]", 1, "is empty"),
        ("allow: [{host: a.test, protocol: udp}]", 1, "tcp or http"),
        ("allow: [{host: a.test, protocol: tcp, methods: [GET]}]", 1, "needs decryption"),
        ("allow: [{host: a.test, websocket: false}]", 1, "cannot be enforced"),
        ("allow: [{host: a.test, expires: 01/02/2027}]", 1, "not a date"),
        ("allow: [{host: a.test, expires: '2027-01-31 12:00'}]", 1, "no time zone"),
        ("allow: [{host: a.test, upload_limit: 5MB}]", 1, "no window"),
        ("allow: [{host: a.test, paths: [/a/../b]}]", 1, "never match"),
        ("allow: [{host: '*.a.test', credential: {from_env: K}}]", 1, "Name the one host"),
        ("allow: [{host: a.test, credential: {header: X}}]", 1, "one source"),
        ("allow: [{host: a.test, credential: {header: Host, from_env: K}}]", 1, "not a header"),
        ("deny: [{host: a.test, ask: true}]", 1, "not a key of a deny entry"),
        ("deny: [{host: a.test, paths: []}]", 1, "is empty"),
        ("allow: [{host: a.test, ask: true}]", 1, "this entry refuses none"),
        ("treat_as_public: [127.0.0.0/8]", 1, "never treated as public"),
        ("presets: [opn]", 1, "Did you mean `open`?"),
        ("clients: {a: {allow: [a.test]}}", 1, "Add `from`"),
        ("clients: {default: {from: [10.0.0.1]}}", 1, "another name"),
        ("clients: {a: {from: [10.0.0.0/8]}, b: {from: [10.1.0.0/16]}}", 1, "could match both"),
        ("clients: {a: {from: ['listener:x']}, b: {from: ['listener:x']}}", 1, "could match both"),
        ("allow: [a.test]\ntests:\n  deny: [a.test]", 3, "the entry at policy.yaml:1 allows it"),
        ("allow: " + "[" * 5000, 1, "nest"),
        ("allow: &a [*a]", 1, "not defined"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_an_error_has_its_line_and_its_mend(errors, text, line, cause):
    (error,) = errors(text)
    assert error.startswith(f"policy.yaml:{line}: ") and cause in error


def test_all_errors_come_at_once(errors):
    found = errors(
        "mode: maybe\nallow:\n  - a..test\n  - ok.test\n  - {host: b.test, ports: [x], nope: 1}\nextra: 1"
    )
    assert [error.split(":")[1] for error in found] == ["1", "3", "5", "5", "6"]
    assert len(errors("allow:\n  - *.a.test\n  - ok.test\n  - *.b.test")) == 2


@pytest.mark.parametrize(
    "text",
    [
        "allow: ['https://me:hunter2@a.test']",
        "deny: ['me:hunter2@a.test']",
        "allow: [{host: a.test, credential: {from_env: sk-hunter2}}]",
        "allow: [{host: a.test, credential: {from_env: K, format: Bearer hunter2}}]",
        "clients: {a: {token_sha256: hunter2}}",
        "{allow: [a.test], tests: {deny: ['GET https://me:hunter2@a.test/?hunter2']}}",
    ],
)
def test_an_error_does_not_repeat_what_may_be_a_secret(errors, text):
    assert "hunter2" not in "".join(errors(text))


def test_an_alias_bomb_and_a_huge_file_are_refused(errors):
    levels = "".join(f"  - &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 12))
    assert "too large" in errors(f"allow:\n  - &l0 a.test\n{levels}")[0]
    assert "8 MiB" in errors(b"#" * 9_000_000)[0]


def test_tests_run_as_enforce_and_ignore_expiry(load):
    policy = load("""
        mode: report
        allow: [{host: a.test, expires: 2020-01-01}]
        tests: {allow: [https://a.test, b.test], deny: [https://c.test, "a.test:22"]}
    """)
    assert policy.tests_run == 4
    assert ["'b.test' fails with host_not_allowed" in str(problem) for problem in policy.failed_tests] == [
        True
    ]


def test_a_caller_that_could_be_two_clients_or_holds_its_token_back_is_refused(load):
    policy = load(f"""
        clients:
          by_range: {{from: [10.0.0.0/8]}}
          by_listener: {{from: ["listener:build"]}}
          both: {{from: [192.168.0.0/16], token_sha256: "{"0" * 64}"}}
          default: {{}}
    """)

    def who(listener, address):
        return identify(policy, Source(listener, address and ip_address(address)), None)

    assert (who("build", None), who("main", "10.0.0.1"), who("main", None)) == (
        "by_listener",
        "by_range",
        "default",
    )
    assert who("build", "10.0.0.1") == "client_not_allowed"
    assert who("main", "192.168.0.1") == "authentication_required"


WORDS = "allow deny tests clients host ports paths methods credential from_env from expires << "
WORDS += "a.test * 1 10.0.0.0/8 /a ::"
words = st.sampled_from(WORDS.split())
documents = st.recursive(
    st.one_of(words, st.none(), st.text(max_size=5)),
    lambda inner: st.one_of(st.lists(inner, max_size=3), st.dictionaries(words, inner, max_size=4)),
)


@settings(max_examples=400)
@given(st.one_of(documents.map(lambda value: json.dumps(value).encode()), st.binary(max_size=40)))
def test_no_file_gives_a_traceback(data):
    try:
        assert len(read_policy(data, "policy.yaml").sha256) == 64
    except PolicyError as error:
        assert error.problems and str(error).replace("\n", "").isprintable()


RELEASED = """
presets: [open]
allow: [a.test, {host: b.test, paths: ["/x/**"], credential: {from_env: KEY}}, 10.0.0.0/24]
deny: [c.test]
treat_as_public: [198.18.0.0/15]
clients:
  one: {from: [10.1.0.0/24, "listener:x"], allow: [{host: "*.code.test", methods: GET}], deny: ["a.test:80"]}
  two: {token_sha256: 4104d36f8da2c254349f85836793ebe029e0c957063a34c91c2e9203187b5631, mode: report}
  default: {}
"""


def test_a_policy_keeps_the_hash_that_released_logs_name(load):
    policy = load(RELEASED)
    assert policy.sha256 == "812e1c3af0d42cc62d2913f22d768d94965bfbe5d3032b10acf74df588babd1d"
    assert policy.has_tokens
