import json
import textwrap
from ipaddress import ip_address

import pytest

from egressguard.core.policy.identity import Source, identify
from egressguard.core.policy.problems import PolicyError
from egressguard.core.policy.reasons import Reason
from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.importers.detect import convert

SMOKESCREEN = """\
version: v1
services:
  - name: Build Farm
    project: ci
    action: enforce
    allowed_domains:
      - cache.example.com
      - paste.example.org
      - 10.0.0.5
    mitm_domains:
      - {domain: cache.example.com, add_headers: {Authorization: hunter2}}
  - name: default
    action: open
    allowed_domains:
  - {name: crawler, action: report}
default:
  action: enforce
  allowed_domains: ["*.docs.example.com"]
global_allow_list: [all.example.com]
global_deny_list: [paste.example.org]
"""
SANDBOX_RUNTIME = {
    "network": {
        "allowedDomains": [
            "api.example.com",
            "*.example.org",
            "git.example.com:22",
            "localhost",
            "*.com",
            "a.test/x",
        ],
        "deniedDomains": ["bad.example.org", "*:80"],
        "deniedDomainReasons": {"bad.example.org": "takes uploads"},
        "deniedResolvedAddresses": ["11.0.1.0/24"],
        "allowUnixSockets": ["/run/docker.sock"],
        "parentProxy": {"http": "http://user:hunter2@proxy.example.com"},
    },
    "filesystem": {"denyRead": ["~/.ssh"]},
}
SQUID = """\
acl SSL_ports port 443
acl Safe_ports port 80 443 1025-65535  # unregistered
acl good dstdomain -n .example.com \\
    api.example.org *.example.net
acl bad dstdomain .paste.example.com
http_access deny !Safe_ports
http_access deny CONNECT !SSL_ports
http_access allow localhost manager
http_access deny manager
http_access deny bad
http_access allow good
http_access deny all
http_port 3128
"""
PLAIN = """\
# Ours
api.example.com
*.example.org  # any depth
.example.net
https://docs.example.com/only/this
db.example.com:8443, 10.0.1.0/24
"""


class Converted:
    def __init__(self, path):
        self.draft = convert(path)
        self.text = self.draft.text()
        self.policy = policy_from(self.text.encode(), "policy.yaml")

    def allowed(self, *urls, client="default"):
        scope = self.policy.scope(client)
        return [url for url in urls if dry_run(scope, read_question(url).request, 0)[1].passes]

    def reports(self, kind, line, words):
        return any(
            each.kind == kind and words in each.message and (line is None or each.source.endswith(f":{line}"))
            for each in self.draft.remarks
        )


@pytest.fixture
def converted(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "source").write_bytes(textwrap.dedent(text).encode(encoding))
        return Converted(tmp_path / "source")

    return run


def test_smokescreen(converted):
    result = converted(SMOKESCREEN)
    urls = ["cache.example.com", "all.example.com", "a.docs.example.com", "docs.example.com"]
    urls += ["paste.example.org", "10.0.0.5", "other.test"]
    assert result.allowed(*urls, client="Build-Farm") == ["cache.example.com", "all.example.com"]
    assert result.allowed(*urls) == ["all.example.com", "a.docs.example.com"]
    assert result.allowed(*urls, client="default-2") == ["all.example.com"]
    assert result.allowed("other.test", "paste.example.org", client="crawler") == ["other.test"]
    assert result.policy.clients["Build-Farm"].listeners == {"Build-Farm"}
    assert result.reports("narrower", 8, "won over the global deny list")
    assert result.reports("dropped", 9, "here an entry unlocks it")
    assert result.reports("dropped", 11, "mitm_domains")
    assert result.reports("narrower", 13, "'open'")
    assert result.reports("narrower", 20, "every name below it")
    assert result.reports("narrower", None, "every port")
    assert "hunter2" not in result.text


def test_smokescreen_without_a_default_refuses_strangers(converted):
    shared = "global_allow_list: [a.test]\n"
    assert "default" not in converted(shared + "services: [{name: s, action: enforce}]").policy.clients
    assert converted(shared + "services: []").allowed("a.test") == []


def test_sandbox_runtime(converted):
    result = converted(json.dumps(SANDBOX_RUNTIME, indent="\t"))
    allowed = ["api.example.com", "a.b.example.org", "git.example.com:22"]
    refused = [
        "http://api.example.com",
        "example.org",
        "bad.example.org",
        "git.example.com",
        "localhost",
        "x.com",
    ]
    assert result.allowed(*allowed, *refused, "a.test") == allowed
    assert [(rule.label, rule.note) for rule in result.policy.top.deny] == [
        ("deny bad.example.org", "takes uploads"),
        ("deny 11.0.1.0/24", None),
    ]
    assert result.reports("dropped", 7, "localhost") and result.reports("dropped", 9, "a.test/...")
    assert result.reports("dropped", None, "allowUnixSockets") and result.reports(
        "dropped", None, "filesystem"
    )
    assert result.reports("wider", None, "parentProxy") and result.reports(
        "narrower", None, "private addresses"
    )
    assert "hunter2" not in result.text


def test_sandbox_runtime_inside_claude_codes_settings(converted):
    permissions = {"allow": ["Bash(ls)", "WebFetch(domain:b.test)"], "deny": ["WebFetch(domain:no.a.test)"]}
    settings = {"sandbox": {"network": {"allowedDomains": ["*.a.test"]}}, "permissions": permissions}
    assert converted(json.dumps(settings)).allowed("x.a.test", "no.a.test", "b.test") == [
        "x.a.test",
        "b.test",
    ]


def test_json_with_comments_and_escaped_emoji(converted):
    network = {"deniedDomains": ["a.test"], "deniedDomainReasons": {"a.test": "no \U0001f6ab"}}
    result = converted(f"```json\n// ours\n{json.dumps({'network': network})}\n```\n")
    assert result.policy.top.deny[0].note == "no \U0001f6ab" and result.reports("narrower", 3, "a.test")


def test_sandbox_runtime_that_denies_everything(converted):
    assert converted('{"network": {"allowedDomains": ["a.test"], "deniedDomains": ["*"]}}').policy.rules == ()


def test_squid(converted):
    result = converted(SQUID)
    allowed = ["example.com", "http://a.b.example.com", "api.example.org"]
    refused = [
        "x.api.example.org",
        "a.example.net",
        "paste.example.com",
        "x.paste.example.com",
        "example.com:8443",
    ]
    assert result.allowed(*allowed, *refused) == allowed
    assert result.reports("dropped", 3, "Squid has no * wildcard")
    assert result.reports("wider", None, "port 80 took plain HTTP only")
    assert result.reports("dropped", None, "http_port")


SQUID_ACLS = """\
acl wide dstdomain .a.test
acl one dstdomain x.a.test
acl other dstdomain b.test
acl words url_regex -i secret
acl hours time 09:00-17:00
acl tls port 443
acl odd port 8443
acl reads method GET HEAD
"""
SQUID_URLS = ["a.test:443", "x.a.test:443", "x.a.test:80", "x.a.test:8443", "b.test:443", "c.test:443"]


@pytest.mark.parametrize(
    ("lines", "allowed"),
    [
        ("", []),
        ("allow all", []),
        ("deny other", []),
        ("deny all; allow wide", []),
        ("allow wide !all", []),
        ("allow one; deny wide; deny all", ["x.a.test:443", "x.a.test:80"]),
        ("deny one; allow wide", ["a.test:443"]),
        ("allow wide !one", ["a.test:443"]),
        ("allow wide one", ["x.a.test:443", "x.a.test:80"]),
        ("deny !other; allow all", ["b.test:443"]),
        ("deny !other", ["b.test:443"]),
        ("deny !one; allow wide; allow other", ["x.a.test:443", "x.a.test:80"]),
        ("allow one tls", ["x.a.test:443"]),
        ("allow CONNECT one odd", ["x.a.test:8443"]),
        ("deny !tls; allow one", ["x.a.test:443"]),
        ("deny CONNECT; allow one", ["x.a.test:80"]),
        ("allow one reads", []),
        ("allow other; deny words; allow wide", ["b.test:443"]),
        ("deny words hours; allow wide", []),
        ("deny !manager; allow wide", []),
        ("allow wide hours; allow other", ["b.test:443"]),
    ],
)
def test_squids_order_and_conditions_never_widen_the_list(converted, lines, allowed):
    result = converted(SQUID_ACLS + "".join(f"http_access {line}\n" for line in lines.split("; ") if line))
    assert result.allowed(*SQUID_URLS) == allowed


def hosts_for(result, address, listener="main"):
    """What a caller gets, or None if it is refused."""
    client = identify(result.policy, Source(listener, address and ip_address(address)), None)
    if isinstance(client, Reason):
        return None
    return "".join(host[0] for host in result.allowed("a.test", "b.test", client=client))


SQUID_SOURCES = """\
acl lan src 10.1.0.0/255.255.0.0
acl desk src 10.1.2.3
acl localnet src 0.0.0.1-0.255.255.255 10.0.0.0/8 127.0.0.1 fc00::/7
acl named src build.corp.test
acl a dstdomain a.test
acl b dstdomain b.test
"""


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        # For 10.1.2.3, 10.1.9.9, 127.0.0.1, 11.0.0.1 and a jail.
        ("allow lan a", ["a", "a", None, None, "a"]),
        ("allow lan a; allow desk b", ["ab", "a", None, None, "a"]),
        ("allow localhost a; allow localnet a", ["a", "a", "a", None, "a"]),
        ("allow localhost b; allow localnet a", ["a", "a", "ab", None, "ab"]),
        ("deny !localnet; allow lan a; allow b", ["ab", "ab", "b", None, "b"]),
        ("deny CONNECT !localnet; allow a", ["a", "a", "a", None, "a"]),
        ("allow lan !desk a", [None, "a", None, None, "a"]),
        ("allow desk a; deny desk; allow b", ["a", "b", "b", "b", "b"]),
        ("deny lan; allow a", ["", "", "a", "a", "a"]),
        ("allow a; allow localhost b", ["a", "a", "ab", "a", "a"]),
        ("allow named a; allow b", ["b"] * 5),
        ("deny named; allow a", [""] * 5),
    ],
)
def test_each_squid_source_keeps_its_hosts(converted, lines, expected):
    result = converted(SQUID_SOURCES + "".join(f"http_access {line}\n" for line in lines.split("; ")))
    found = [hosts_for(result, address) for address in ("10.1.2.3", "10.1.9.9", "127.0.0.1", "11.0.0.1")]
    assert [*found, hosts_for(result, None, "run")] == expected


SQUID_TLS = """\
acl sni ssl::server_name --client-requested .a.test none
acl one ssl::server_name x.a.test
acl web dstdomain b.test x.a.test
acl undecrypted ssl::server_name "/no/such/list"
acl words ssl::server_name_regex secret
acl tls port 443
acl step1 at_step SslBump1
acl step2 at_step SslBump2
acl step3 at_step SslBump3
"""
BY_SNI = ["a.test:443", "x.a.test:443"]


@pytest.mark.parametrize(
    ("access", "bump", "allowed"),
    [
        ("allow CONNECT sni tls", "", BY_SNI),
        ("deny one; allow sni", "", ["a.test:443"]),
        ("allow tls", "peek step1; splice sni; terminate all", BY_SNI),
        ("allow all", "peek step1; terminate !sni; splice all", BY_SNI),
        ("allow tls", "peek step1 all; peek step2 sni; splice step3 all; terminate step2 all", BY_SNI),
        ("allow tls", "peek all; terminate one; splice words; splice sni; terminate all", ["a.test:443"]),
        ("allow web", "peek step1; splice sni; terminate all", ["x.a.test:443", "x.a.test:80"]),
        ("allow web", "peek step1; terminate one; splice all", ["b.test:443"]),
        ("allow all", "peek step1; splice sni; splice undecrypted; bump all", []),
        ("allow all", "peek step1; terminate words; splice sni; terminate all", []),
        ("allow CONNECT", "peek step1; bump sni; terminate all", []),
        ("deny all", "peek step1; splice sni; terminate all", []),
    ],
)
def test_squids_server_names(converted, access, bump, allowed):
    lines = [f"http_access {line}" for line in access.split("; ")]
    lines += [f"ssl_bump {line}" for line in bump.split("; ") if line]
    assert converted(SQUID_TLS + "\n".join(lines)).allowed(*SQUID_URLS) == allowed


@pytest.mark.parametrize(
    ("regex", "allowed"),
    [
        (r"url_regex ^https?://[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+", ["a.test"]),
        (r"dstdom_regex ^([0-9]{1,3}\.){3}[0-9]{1,3}$ ^\[?[0-9a-fA-F:]+\]?$", ["a.test"]),
        (r"dstdom_regex ^[0-9]+", []),
        (r"dstdom_regex ^[a-z]+\.", []),
    ],
)
def test_a_squid_denial_of_bare_addresses_costs_no_name(converted, regex, allowed):
    lines = "http_access deny bare\nhttp_access allow ok"
    result = converted(f"acl bare {regex}\nacl ok dstdomain a.test 11.0.0.1\n{lines}")
    assert result.allowed("a.test", "11.0.0.1") == allowed


def test_squids_files_are_found_beside_the_configuration(converted, tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "list").write_text(".a.test\n")
    (tmp_path / "conf.d" / "no").write_text("no.a.test\n")
    (tmp_path / "conf.d" / "1.conf").write_text('acl no dstdomain "/no/squid/conf.d/no"\nhttp_access deny no')
    result = converted(
        'acl ok dstdomain "/no/squid/list"\ninclude /no/squid/conf.d/*.conf\nhttp_access allow ok'
    )
    assert result.allowed("x.a.test", "no.a.test") == ["x.a.test"]
    assert result.reports("changed", 1, "was read in its place")


def test_squids_files_are_followed(converted, tmp_path):
    (tmp_path / "hosts.txt").write_text("# ours\n.a.test\n")
    (tmp_path / "1.conf").write_text("acl no dstdomain no.a.test\nhttp_access deny no\n")
    result = converted(
        'acl ok dstdomain "hosts.txt"\ninclude *.conf\nhttp_access allow ok\nssl_bump bump all\n'
    )
    assert result.allowed("x.a.test", "no.a.test") == ["x.a.test"]
    assert result.reports("wider", 4, "ssl_bump")


def test_a_plain_list(converted):
    result = converted(
        PLAIN + "010.0.0.1\nhttps://me:hunter2@b.test/?k=hunter2\nsee the wiki\n*\n169.254.169.254\n"
    )
    allowed = ["api.example.com", "a.example.org", "a.example.net", "db.example.com:8443", "10.0.1.7"]
    refused = [
        "x.api.example.com",
        "example.org",
        "example.net",
        "docs.example.com",
        "8.0.0.1",
        "wiki",
        "b.test",
    ]
    assert result.allowed(*allowed, *refused, "169.254.169.254") == allowed
    assert all(result.reports("dropped", line, "") for line in (4, 5, 7, 8, 9, 10, 11))
    assert "hunter2" not in result.text


@pytest.mark.parametrize("text", [SMOKESCREEN, json.dumps(SANDBOX_RUNTIME, indent=2), SQUID, PLAIN])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(converted, text, encoding):
    assert converted(text.replace("\n", "\r\n"), encoding).text == converted(text).text


@pytest.mark.parametrize(
    "entry",
    [
        "me:hunter2@b.test",
        "ftp://b.test/t/hunter2/",
        "https://b.test/t/hunter2/ is ours",
        "https://b.test#hunter2",
        "https://hunter2/x@b.test/",
        "https://hunter2/@b.test/",
    ],
)
def test_a_secret_in_an_entry_reaches_neither_the_policy_nor_a_remark(converted, entry):
    for text in (f"a.test\n{entry}\n", json.dumps({"network": {"allowedDomains": ["a.test", entry]}})):
        result = converted(text)
        assert "b.test" in result.text and "hunter2" not in result.text


def test_ordinary_comments_and_squids_old_defaults_stop_nothing(converted):
    squid = "acl to_localhost dst 127.0.0.0/8 0.0.0.0/32 ::1\nacl a dstdomain a.test\nhttp_access allow a"
    for text in ("# All else is blocked.\na.test  # block storage\n", squid):
        assert converted(text).allowed("a.test") == ["a.test"]


def test_text_from_the_file_cannot_leave_its_comment(converted):
    name = json.dumps("x\nallow: [evil.test]\u2028\x1b[2J")
    result = converted(f"services: [{{name: {name}, action: {name}, {name}: 1}}]")
    assert result.policy.rules == () and result.text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no host was found"),
        ("Dear all,\nthanks\n", "no host was found"),
        ("allow: [a.test]", "egressguard policy already"),
        ('{"hosts": ["a.test"]}', "not a format that can be converted"),
        ("a.test\nBlocked hosts\nb.test\n", "source:2: .* not simply a list"),
        ("*.a.test\n!no.a.test\n", "not simply a list"),
        ("0.0.0.0 ads.test\n", "not simply a list"),
        ("# Title: Our blocklist\nads.test\n", "source:1: .* not simply a list"),
        ("a.test\n## Blocked:\nb.test\n", "source:2: .* not simply a list"),
        ("a.test\nb.test  # denied\n", "source:2: .* not simply a list"),
        ("acl to_localhost dst 11.0.0.0/8\nhttp_access deny to_localhost", "a denial is never left out"),
        ("services: []\nglobal_deny_list: ['*.*.test']", "a denial is never left out"),
        ("services: [{name: a}, {name: a}]", "missing or repeated"),
        ("services: [a]", "a mapping is expected"),
        ("version: v2\nservices: []", "only version v1"),
        ('{"network": {"denied_domains": ["a.test"]}}', "Write deniedDomains"),
        ('{"network": {"deniedDomains": ["*:ssh"]}}', "a denial is never left out"),
        ('{"network": {"deniedDomains": [], "deniedDomains": []}}', "is repeated"),
        ("http_access deny unknown", "not defined above"),
        ('acl a dstdomain "missing.txt"', "cannot be read"),
        ("include /no/such/*.conf", "may hold denials"),
        ("include source", "circle"),
        ("acl a dst db.test\nhttp_access deny a", "a denial is never left out"),
    ],
)
def test_what_cannot_be_converted_safely_is_an_error(converted, text, message):
    with pytest.raises(PolicyError, match=message):
        converted(text)
