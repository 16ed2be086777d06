import sys
import textwrap

import pytest

from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.lint.findings import lint
from egressguard.tools.authoring.lint.ways_out import advice

NOW = 1_800_000_000
LATER, LATEST = "2099-01-01T00:00:00Z", "2099-06-01T00:00:00Z"


def warnings(text):
    data = textwrap.dedent(text).encode()
    return [str(each) for each in lint(policy_from(data, "p"), data, "p", NOW)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('allow: ["*.com"]', "*.com is over a public suffix"),
        ('allow: ["*.co.uk"]', "is over a public suffix"),
        ('allow: ["*.github.io"]', "shared-tenant"),
        ('allow: ["*.amazonaws.com"]', "shared-tenant"),
        ('allow: ["*.core.windows.net"]', "shared-tenant"),
        ('allow: ["*.eu-west-1.compute.amazonaws.com"]', "shared-tenant"),
        ('allow: ["*.atlassian.net"]', "shared-tenant"),
        ("allow: [s3.eu-west-1.amazonaws.com]", "every customer's storage"),
        ("allow: [PasteBin.com]", "a paste or file-drop service"),
        ("allow: [demo.ngrok-free.app]", "a tunnel service"),
        ('allow: ["*.webhook.site"]', "a webhook"),
        ("allow: [dns.google]", "DNS-over-HTTPS"),
        ("allow: [1.1.1.1]", "DNS-over-HTTPS"),
        ('allow: ["*.github.com"]', "(gist.github.com)"),
        ("allow: [10.0.0.0/8]", "broad range, of 16,777,216"),
        ('allow: ["fd00::/8"]', "broad range"),
        ("allow: [{host: a.test, addresses: [172.16.0.0/12]}]", "broad range"),
        ("allow: [169.254.169.254]", "metadata"),
        ("{allow: [], treat_as_public: [10.1.0.0/24]}", "private range"),
        ("{allow: [], treat_as_public: [240.0.0.0/4]}", "broad range"),
        ("allow: [{host: git.example.com, methods: [GET]}, api.example.com]", "may undo the restriction"),
        ('allow: [{host: git.example.com, upload_limit: 1MB/day}, "*.example.com"]', "may undo"),
        ("{presets: [github-readonly], allow: [ssh.github.com]}", "sibling github.com at preset"),
        ("{presets: [openai], allow: [{host: api.openai.com, paths: [/v1/**]}]}", "sibling auth.openai.com"),
        ('allow: [a.example.com, "*.example.com"]', "a.example.com is shadowed by *.example.com"),
        ('allow: ["*.a.example.com", "*.example.com"]', "*.a.example.com is shadowed by *.example.com"),
        ("allow: [a.test:443, a.test]", "a.test is shadowed by a.test"),
        ("allow: [10.0.0.4, 10.0.0.0/24]", "10.0.0.4 is shadowed by 10.0.0.0/24"),
        (f"allow: [a.test, {{host: a.test, expires: {LATER}}}]", "is shadowed"),
        ("{allow: [a.example.com], deny: [example.com]}", "shadowed by `deny example.com`"),
        ('{allow: ["*.example.com"], deny: [example.com]}', "shadowed by `deny example.com`"),
        ("{allow: [10.0.0.0/24], deny: [10.0.0.0/8]}", "shadowed by `deny 10.0.0.0/8`"),
        ("{allow: [], deny: [a.example.com, example.com]}", "`deny a.example.com` is shadowed"),
        ("{allow: [], deny: [a.test, A.test]}", "repeats"),
        ("allow: [a.test, A.TEST.]", "repeats the entry at p:1"),
        ("{presets: [openai], allow: [https://api.openai.com]}", "repeats the entry at preset openai"),
        ("{allow: [a.test], clients: {default: {allow: [a.test]}}}", "repeats"),
        ("allow: [{host: a.test, expires: 2020-01-01}]", "expired at 2020-01-01T00:00:00Z"),
        ("{mode: Report, allow: []}", "report mode"),
        ("{allow: [], clients: {default: {mode: report}}}", "report mode"),
        ("allow: [010.0.0.1]", "'010.0.0.1' is read as the address 8.0.0.1"),
        ("{allow: [], deny: [{host: '10.1:443'}]}", "is read as the address 10.0.0.1"),
        ("allow: [{host: a.test, addresses: [0x0a000001]}]", "is read as the address 10.0.0.1"),
    ],
)
def test_a_warning(text, expected):
    (found,) = warnings(text)
    assert expected in found


@pytest.mark.parametrize(
    "text",
    [
        "allow: []",
        'allow: [example.com, "*.example.com", "*.example.co.uk", acme.github.io, 10.0.1.0/24]',
        "allow: [notpastebin.com, pastebin.com.example.org, acme.s3.amazonaws.com]",
        '{allow: ["*.github.com"], deny: [gist.github.com]}',
        "allow: [{host: hooks.slack.com, paths: [/services/T1/**]}]",
        "allow: [{host: git.example.com, methods: [GET]}, api.example.org]",
        "allow: [{host: one.github.io, methods: [GET]}, two.github.io]",
        "allow: [{host: git.example.com, methods: [GET]}, {host: api.example.com, override: true}]",
        'allow: [a.example.com:8443, "*.example.com"]',
        'allow: [{host: a.x.test, protocol: tcp}, {host: b.x.test, inspect: true}, "*.x.test"]',
        'allow: [{host: a.example.com, addresses: [10.0.0.0/24]}, "*.example.com"]',
        f'allow: [{{host: a.example.com, expires: {LATEST}}}, {{host: "*.example.com", expires: {LATER}}}]',
        "allow: [127.0.0.1, 127.0.0.0/24]",
        "{allow: [a.test], deny: [a.test:80]}",
        "{allow: [10.0.0.0/23], deny: [10.0.0.0/24]}",
        "{allow: [a.test], clients: {default: {deny: [a.test]}}}",
        '{allow: [a.example.com], clients: {default: {allow: ["*.example.com"]}}}',
        "{allow: [], treat_as_public: [198.18.0.0/15]}",
        'allow: [10.0.0.1:0443, "https://10.0.0.2/", "::ffff:10.0.0.3", {host: a.test, note: "010.0.0.1"}]',
    ],
)
def test_no_warning(text):
    assert warnings(text) == []


def test_each_warning_has_its_line_and_comes_once_however_many_clients_inherit_it():
    found = warnings("""\
        allow:
          - a.test
          - pastebin.com
        mode: report
        clients:
          one: {from: [10.0.0.1], allow: [b.test]}
          two: {from: [10.0.0.2], allow: [dns.google]}
        """)
    assert [each.split(": ")[0] for each in found] == ["p:3", "p:4", "p:7"]


@pytest.mark.parametrize(
    "entries",
    [
        lambda n: f"allow: [h{n}.example.com, {{host: r{n}.example.com, methods: [GET]}}]",
        lambda n: f'allow: ["one.example.com:{n + 1}", "*.example.com:{n + 1}"]',
        lambda n: f"allow: [10.0.{n // 256}.{n % 256}], deny: [d{n}.test]",
        lambda n: f'allow: ["one.test:{n + 1}"], deny: ["one.test:{n + 5000}"]',
        lambda n: f'allow: ["a{n}.ngrok.io:{n + 1}"], deny: ["ngrok.io:{n + 5000}"]',
    ],
)
def test_the_work_grows_in_step_with_the_entries(entries):
    def lines_run(count):
        parts = [entries(n).removeprefix("allow: ").partition(", deny: ") for n in range(count)]
        allow, deny = ", ".join(part[0] for part in parts), ", ".join(part[2] or "[]" for part in parts)
        data = f"allow: [{allow}]\ndeny: [{deny}]".encode()
        policy, steps = policy_from(data, "p"), 0

        def trace(*_):
            nonlocal steps
            steps += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            lint(policy, data, "p", NOW)
        finally:
            sys.settrace(before)
        return steps

    warnings('allow: ["*.example.com"]')  # loads the suffix list
    assert lines_run(200) < 6 * lines_run(50)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('may_grant: ["*.com"]', "*.com is over a public suffix"),
        ("may_grant: [{host: a.test, expires: 2001-01-01T00:00:00Z}]", "a.test expired"),
        ("may_grant: [a.test], deny: [a.test]", "which always wins"),
        ('may_grant: [x.a.test], allow: ["*.a.test"]', "which allows as much"),
        ("may_grant: [b.site.com], allow: [{host: a.site.com, methods: [GET]}]", "may undo the restriction"),
    ],
)
def test_what_a_token_may_grant_is_linted_like_any_entry(keys, expected):
    (found,) = warnings(f"clients: {{evals: {{signed_by: k.pub, {keys}}}}}")
    assert expected in found


def test_a_way_out_that_only_a_token_opens_gets_its_advice():
    policy = policy_from(b"clients: {evals: {signed_by: k.pub, may_grant: [github.com]}}", "p")
    (found,) = advice(policy, NOW)
    assert "nothing narrows github.com" in found.message
