"""`deny` with `paths` and `methods`."""

import pytest

from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.request import Request

POLICY = """
allow: [code.test, "*.code.test", {host: code.test, ports: [8443], override: true}]
deny:
  - {host: code.test, paths: ["/acme/*/pull/**", "/Admin/", "/caf\u00e9", /]}
  - {host: "code.test:443", methods: [GET, PUT], paths: [/keys]}
"""


def reason(policy, path, method="GET", host="code.test", port=443, **more):
    return decide(policy.top, Request(host, port, method, path, secure=True, **more), 0, Known()).reason


@pytest.mark.parametrize(
    "path",
    [
        *("/acme/app/pull", "/acme/app/pull/1/files", "/ACME/app/Pull/1", "/acme/app/%70ull/1", "/"),
        *(
            "/acme/app/%2570ull",
            "/acme//app/pull",
            "/acme\\app\\pull",
            "/acme;v=1/app/pull",
            "/acme%2Fapp/pull",
        ),
        # Only one reading of each of these matches.
        *("/acme/a%2Fb/pull/1", "/admin%3Fx", "/admin%23x", "/acme/a;b%2Fc/pull"),
        # A router that splits the path first, and then decodes each segment.
        *("/acme/a%2Fb/%70ull/1", "/acme/a%252fb/%2570ull", "/acme/a%2Fb/pull%3Bx"),
        *("/%20admin", "/admin/%20", "/cafe%CC%81"),
        *("/x/../admin", "/x/%2e%2e/admin", "//host/admin", "/admin%00", "/admin%", "*", "/a" * 5000),
        *("/admin", "/admin//", "/admin.", "/admin%20", "/adm%C4%B1n", "/%EF%BD%81dmin", "/CAF%C3%89"),
    ],
    ids=lambda path: path[:30],
)
def test_any_reading_is_refused(load, path):
    assert reason(load(POLICY), path) == "path_not_allowed"


@pytest.mark.parametrize(
    "path", ["/acme/app/pulls", "/acme/pull", "/administrator", "/admin/x", "/a%20b;c/@d%2Fe", "/x/admin"]
)
def test_other_paths_pass(load, path):
    assert reason(load(POLICY), path) is None


@pytest.mark.parametrize("denied", ["/acme/secret/**", "/acme/secret.git/**"])
@pytest.mark.parametrize(
    "service",
    ["info/refs", "git-receive-pack", "info/lfs/objects/batch", "objects/info/packs", "archive/a.zip"],
)
def test_a_denied_repository_is_denied_with_and_without_its_suffix(load, denied, service):
    policy = load(f"allow: [code.test]\ndeny: [{{host: code.test, paths: ['{denied}']}}]")
    names = ("secret", "secret.git", "secret%2EGIT", "secrets.git", "secret.github")
    assert [name for name in names if not reason(policy, f"/acme/{name}/{service}")] == list(names[3:])


def test_a_denial_of_every_repository_leaves_the_web_pages(load):
    policy = load("allow: [code.test]\ndeny: [{host: code.test, paths: ['/*/*.git/**']}]")
    paths = ("/acme/app.git/HEAD", "/acme/app/git-upload-pack", "/acme/app/issues")
    assert [path for path in paths if not reason(policy, path)] == ["/acme/app/issues"]


def test_methods_ports_and_subdomains(load):
    policy = load(POLICY)
    refused = [each for each in ("GET", "HEAD", "put", "POST") if reason(policy, "/keys", each)]
    assert refused == ["GET", "HEAD", "put"]
    assert reason(policy, "/keys", host="a.code.test") and not reason(policy, "/keys", port=80)
    assert reason(policy, "/admin", port=8443) == "path_not_allowed"


def test_a_request_cannot_name_a_denied_method_or_path_elsewhere(load):
    policy, method = load(POLICY), frozenset({"x-http-method-override"})
    assert reason(policy, "/keys", "POST", header_names=method) == "path_not_allowed"
    assert reason(policy, "/other", "POST", header_names=method) is None
    assert reason(policy, "/other", header_names=frozenset({"x-original-url"})) == "path_not_allowed"
    assert reason(policy, "/other", has_body=True) == "method_not_allowed"


def test_it_binds_clients_and_what_their_tokens_name(load):
    policy = load("""
        deny: [{host: code.test, paths: [/shared]}]
        clients:
          one: {signed_by: key.pub, may_grant: [code.test], deny: [{host: code.test, paths: [/own]}]}
          two: {from: 10.0.0.0/8, allow: [code.test]}
    """)

    def refused(scope):
        requests = (Request("code.test", 443, "GET", path) for path in ("/shared", "/own", "/other"))
        return [each.path for each in requests if not decide(scope, each, 0, Known()).passes]

    assert policy.decrypts
    assert refused(policy.clients["one"].widest_scope) == ["/shared", "/own"]
    assert refused(policy.scope("two")) == ["/shared"]


def test_each_new_key_changes_the_hash_and_old_policies_keep_theirs(load):
    old = "allow: [{host: a.test, methods: [GET]%s}]\ndeny: [{host: b.test%s}]"
    variants = [("", ""), (", ask: true", ""), ("", ", methods: [PUT]"), ("", ", paths: [/a]")]
    hashes = [load(old % keys).sha256 for keys in variants]
    assert len(set(hashes)) == 4
    assert hashes[0] == "647958dd75d4d3b6fe07b853203360a291f1cd80c44b54cd6bd15c07c954d121"
