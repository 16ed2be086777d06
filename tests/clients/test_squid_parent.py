"""A real Squid, with a password, as --upstream-proxy."""

import hashlib
import socket
import subprocess
from base64 import b64encode
from contextlib import suppress

import pytest

from tests.lab import network, wire
from tests.lab.guard import CARRIERS, clean_environment
from tests.lab.lab import HELLO
from tests.lab.programs import need

PASSWORD, IN_URL = "s3cr:et@zebra", "s3cr%3Aet%40zebra"
POLICY = """
allow:
  - "*.tunnel.test"
  - other.test:8443
  - {host: "*.read.test", methods: [GET]}
"""
# A tunnel, plain HTTP and decrypted traffic.
KINDS = [("https", "tunnel", 443), ("http", "tunnel", 80), ("https", "read", 443)]


class Squid:
    def __init__(self, folder, rules="acl forbidden port 8443\nhttp_access deny forbidden"):
        self.port = network.free_port()
        self.url = f"http://guard:{IN_URL}@127.0.0.1:{self.port}"
        self._log = folder / "access.log"
        (folder / "passwords").write_text(f"guard:{hashlib.md5(PASSWORD.encode()).hexdigest()}\n")
        (folder / "squid.conf").write_text(f"""
            http_port 127.0.0.1:{self.port}
            auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
            acl known proxy_auth REQUIRED
            {rules}
            http_access allow known
            logformat short %un %rm %ru %>Hs
            access_log stdio:{self._log} short
            cache_log {folder}/cache.log
            dns_nameservers {network.DNS}
            visible_hostname parent.test
            pid_filename none
            pinger_enable off
            cache_mem 0
        """)
        # Squid will not stay root, and the lab may have no other user. The pid namespace ends its helpers.
        command = [need("bwrap"), "--dev-bind", "/", "/", "--tmpfs", "/dev/shm", "--die-with-parent"]
        command += ["--unshare-user", "--uid", "1000", "--gid", "1000", "--unshare-pid"]
        command += [need("squid"), "-N", "-f", folder / "squid.conf"]
        self.process = subprocess.Popen(command, env=clean_environment(folder), cwd=folder)

    def listens(self):
        assert self.process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def asked(self):
        """(user, method, target, status) of each finished request."""
        return [tuple(line.split()) for line in self._log.read_text().splitlines() if " error:" not in line]


def running(squid):
    try:
        wire.wait_for(squid.listens, 60, "Squid to start")
        yield squid
    finally:
        squid.process.kill()
        squid.process.wait()


@pytest.fixture(scope="module")
def squid(whole_lab, tmp_path_factory):
    yield from running(Squid(tmp_path_factory.mktemp("squid")))


@pytest.fixture(scope="module")
def company_squid(whole_lab, tmp_path_factory):
    """As companies run it: it allows by name, and CONNECT only to port 443."""
    rules = """
        acl listed dstdomain -n .tunnel.test .read.test
        acl tls port 443
        http_access deny !listed
        http_access deny CONNECT !tls
    """
    yield from running(Squid(tmp_path_factory.mktemp("squid"), rules))


@pytest.fixture(scope="module", params=CARRIERS)
def guard(start_module_guard, squid, request):
    return start_module_guard(POLICY, request.param, upstream_proxy=squid.url)


def assert_fetched_through(squid, guard, url, target):
    before = len(squid.asked())
    assert guard.fetch(url).body == HELLO
    # Squid logs a tunnel when it ends.
    guard.close_sockets()
    wire.wait_for(lambda: ("guard", "CONNECT", target, "200") in squid.asked()[before:], what=target)


def assert_password_kept(guard, *replies):
    shown = guard.output + guard.log_file.read_text() + guard.admin("/metrics")[1]
    shown += "".join(f"{reply.phrase}{reply.headers}{reply.body}" for reply in replies)
    for spelling in ("zebra", b64encode(f"guard:{PASSWORD}".encode()).decode()):
        assert spelling not in shown


@pytest.mark.parametrize(("scheme", "kind", "port"), KINDS)
def test_the_parent_is_asked_for_the_judged_address(guard, squid, lab, scheme, kind, port):
    assert_fetched_through(squid, guard, f"{scheme}://a.{kind}.test/", f"{network.PUBLIC}:{port}")
    assert lab.origin.connections == [(network.PUBLIC, port)]
    assert "Proxy-Authorization" not in lab.origin.requests[0].headers
    assert "not checked" not in guard.output
    assert_password_kept(guard)


def test_what_the_policy_refuses_never_reaches_the_parent(guard, squid, lab):
    lab.dns.records["inside.tunnel.test"] = [network.PRIVATE]
    assert guard.fetch("https://inside.tunnel.test/").outcome == (403, "address_not_allowed")
    assert guard.fetch("https://unlisted.test/").outcome == (403, "host_not_allowed")
    assert lab.decoy.connections == lab.origin.connections == []
    refused = {f"{host}:443" for host in ("inside.tunnel.test", network.PRIVATE, "unlisted.test")}
    assert not refused & {target for _, _, target, _ in squid.asked()}


def test_a_target_that_the_parent_forbids_is_not_dialled(guard, lab):
    reply = guard.fetch("https://other.test:8443/")
    assert (reply.status, guard.record_of(reply)["reason"]) == (502, "connect_failure")
    assert "the upstream proxy answered 403" in reply.phrase
    assert b"retrying will not help" in reply.body and b"--upstream-direct" in reply.body
    assert guard.metric("egressguard_dependency_failures_total") == 0
    assert lab.origin.connections == []


def test_upstream_resolves_passes_the_name_and_says_what_is_lost(start_guard, squid, lab):
    guard = start_guard(POLICY, upstream_proxy=squid.url, upstream_resolves=True)
    for kind in ("tunnel", "read"):
        assert_fetched_through(squid, guard, f"https://b.{kind}.test/", f"b.{kind}.test:443")
    assert guard.fetch("https://unlisted.test/").outcome == (403, "host_not_allowed")
    assert lab.dns.asked("unlisted.test") == []
    wire.wait_for(lambda: "their addresses are not checked" in guard.output)
    assert_password_kept(guard)


@pytest.mark.parametrize("fault", ["cannot be reached", "answered 407"])
def test_a_dead_or_refusing_parent_never_leads_to_a_direct_dial(start_guard, squid, lab, fault):
    if fault == "answered 407":
        parent = squid.url.replace("guard:", "stranger:")
    else:
        parent = f"http://guard:{IN_URL}@127.0.0.1:{network.free_port()}"
    guard = start_guard(POLICY, upstream_proxy=parent)
    replies = [guard.fetch(f"{scheme}://c.{kind}.test/") for scheme, kind, _ in KINDS]
    for reply in replies:
        assert (reply.status, guard.record_of(reply)["reason"]) == (502, "connect_failure")
        assert f"the upstream proxy {fault}" in reply.phrase
    assert lab.origin.connections == []
    assert guard.metric("egressguard_dependency_failures_total", dependency="upstream_proxy") == len(replies)
    assert_password_kept(guard, *replies)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_parent_that_allows_by_name_serves_beside_a_private_mirror(
    start_guard, company_squid, lab, carrier
):
    lab.dns.records.update({"pkg.corp.test": [network.MIRROR], "inside.corp.test": [network.PRIVATE]})
    policy = (
        f'{POLICY}  - {{host: "*.corp.test", addresses: [{network.MIRROR}]}}\n  - {network.MORE_PUBLIC[0]}\n'
    )
    flags = {"upstream_resolves": True, "upstream_direct": ["*.corp.test", "11.0.0.0/24"]}
    if carrier == "serve":
        flags["upstream_proxy"] = company_squid.url
    else:
        flags["extra"] = [
            f"--mode=upstream:127.0.0.1:{company_squid.port}",
            f"--upstream-auth=guard:{PASSWORD}",
        ]
    guard = start_guard(policy, carrier, **flags)
    before = len(company_squid.asked())

    sock = guard.socket()
    for path in ("/one", "/two"):
        assert (
            wire.ask(sock, "POST", f"http://d.tunnel.test{path}", "d.tunnel.test", body=b"123").body == HELLO
        )
    assert [(seen.target, seen.headers["Proxy-Authorization"]) for seen in lab.origin.requests] == [
        ("/one", None),
        ("/two", None),
    ]
    for url in ("http://pkg.corp.test/", "https://pkg.corp.test/", f"http://{network.MORE_PUBLIC[0]}/"):
        assert guard.fetch(url).body == HELLO
    assert guard.fetch("https://inside.corp.test/").outcome == (403, "address_not_allowed")
    assert_fetched_through(company_squid, guard, "https://d.read.test/", "d.read.test:443")
    assert [line[1:] for line in company_squid.asked()[before:]] == [
        ("POST", "http://d.tunnel.test/one", "200"),
        ("POST", "http://d.tunnel.test/two", "200"),
        ("CONNECT", "d.read.test:443", "200"),
    ]
    assert lab.decoy.connections == []
    assert_password_kept(guard)


def test_names_count_against_a_limit_when_they_go_to_the_parent(start_guard, company_squid, lab):
    policy = 'allow: [{host: "*.tunnel.test", upload_limit: 1KB/hour}]'
    guard = start_guard(policy, upstream_proxy=company_squid.url, upstream_resolves=True)
    names = [f"{'x' * 60}.{'y' * 60}.{'z' * 58}{number:03}.tunnel.test" for number in range(300)]
    passed = [name for name in names if guard.connect(f"{name}:443").reason != "upload_limit_exceeded"]
    assert passed == names[:5]
    assert sum(map(len, {name for name, _ in lab.dns.queries if name.startswith("xxx")})) <= 1000


def test_the_parent_gets_the_judged_port_whatever_the_host_header_leaves_out(start_guard, company_squid, lab):
    guard = start_guard(
        "allow: [e.tunnel.test:8080]", upstream_proxy=company_squid.url, upstream_resolves=True
    )
    assert wire.ask(guard.socket(), "GET", "http://e.tunnel.test:8080/", "e.tunnel.test").body == HELLO
    assert lab.origin.connections == [(network.PUBLIC, 8080)]
