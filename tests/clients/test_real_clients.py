"""Real clients, given nothing but what `egressguard env` prints."""

import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from egressguard.config.trust import SANDBOX_FOLDER
from tests.clients.programs import Clients, printed_variables
from tests.lab import wire
from tests.lab.lab import HELLO
from tests.lab.programs import need

POLICY = """
allow:
  - "*.tunnel.test"
  - hostsvc.test
  - {host: "*.read.test", methods: [GET]}
  - {host: "*.inspect.test", inspect: true}
"""
CLIENTS = ("curl", "git", "wget", "pip", "uv", "python", "node", "npm", "cargo", "apt", "java")
CARRIED = [("serve", name) for name in CLIENTS]
CARRIED += [("mitmdump", name) for name in ("curl", "git", "wget", "python", "node")]
SENTENCE = "host_not_allowed: unlisted.test:443 is not in the egress policy"
# These print less of a refused CONNECT than its status line.
TERSE = {"git": "403", "cargo": "403", "uv": "tunnel error"}


@pytest.fixture(scope="module")
def guards(start_module_guard, whole_lab):
    """The lab's root is these guards' system store, so it stands for the ordinary roots."""
    started = {}

    def guard_on(carrier):
        if carrier not in started:
            roots = {"SSL_CERT_FILE": whole_lab.pki.file}
            started[carrier] = start_module_guard(POLICY, carrier, env=roots, upstream_ca=None)
        return started[carrier]

    return guard_on


@pytest.fixture
def guard(guards):
    return guards("serve")


def decrypted_host(client):
    # A fetch by git is a POST.
    return f"{client}.{'inspect' if client == 'git' else 'read'}.test"


def methods_allowed(guard, host):
    return {record["method"] for record in guard.records(host=host, decision="allow")}


@pytest.mark.parametrize(("carrier", "client"), CARRIED)
def test_a_plain_tunnel_works_with_the_ordinary_roots(guards, clients_of, carrier, client):
    guard, host = guards(carrier), f"{client}.tunnel.test"
    done = getattr(clients_of(guard), client)(host)
    assert done.returncode == 0, done.stderr
    assert methods_allowed(guard, host) == {"CONNECT"}


@pytest.mark.parametrize(("carrier", "client"), CARRIED)
def test_an_unlisted_host_fails_with_the_refusal(guards, clients_of, lab, carrier, client):
    guard = guards(carrier)
    before = len(guard.records())
    done = getattr(clients_of(guard), client)("unlisted.test")
    assert done.returncode != 0
    assert TERSE.get(client, SENTENCE) in done.stdout + done.stderr
    records = guard.records()[before:]
    assert {(record["host"], record["reason"]) for record in records} == {
        ("unlisted.test", "host_not_allowed")
    }
    assert (lab.origin.connections, lab.dns.asked("unlisted.test")) == ([], [])


@pytest.mark.parametrize(
    ("carrier", "client"), [*(("serve", name) for name in CLIENTS), ("mitmdump", "curl"), ("mitmdump", "git")]
)
def test_a_decrypted_entry_works(guards, clients_of, carrier, client):
    guard, host = guards(carrier), decrypted_host(client)
    done = getattr(clients_of(guard), client)(host)
    assert done.returncode == 0, done.stderr
    assert "GET" in methods_allowed(guard, host)
    if client in ("pip", "uv"):
        assert "GET" in methods_allowed(guard, f"files.{host}")
    if client == "npm":
        assert guard.records(host=host, path="/@lab%2fdemo", decision="allow")


@pytest.mark.parametrize("client", ["curl", "git", "wget", "uv", "python", "node", "cargo", "apt", "java"])
def test_a_client_without_the_bundle_leaves_a_record(guard, lab, tmp_path, java_classes, client):
    host = f"distrusting-{client}.inspect.test"
    clients = Clients(lab, tmp_path, printed_variables(tmp_path, "--proxy", guard.url), java_classes)
    assert getattr(clients, client)(host).returncode != 0
    records = wire.wait_for(lambda: guard.records(host=host, reason="client_tls_failure"))
    assert "trust the guard's CA" in records[0]["detail"]
    assert lab.origin.requests == []


@pytest.mark.parametrize("client", ["wget", "apt"])
def test_settings_files_work_where_a_sandbox_sees_them(guard, lab, tmp_path, client):
    variables = printed_variables(tmp_path, "--proxy", guard.url, "--trust", SANDBOX_FOLDER)
    clients = Clients(lab, tmp_path, variables)
    clients.wrapper = (need("bwrap"), "--dev-bind", "/", "/", "--tmpfs", "/run")
    clients.wrapper += ("--ro-bind", guard.bundle.parent, SANDBOX_FOLDER, "--tmpfs", guard.flags["state"])
    done = getattr(clients, client)(f"mounted-{client}.read.test")
    assert done.returncode == 0, done.stderr


def test_eval_on_the_guards_own_machine(start_guard, lab, tmp_path, java_classes):
    state = tmp_path / "Ann's state $HOME #1"
    guard = start_guard(POLICY, state=state)
    clients = Clients(lab, tmp_path, {"EGRESSGUARD_STATE": state}, java_classes)
    clients.wrapper = ("sh", "-c", f'eval "$(egressguard env --proxy {guard.url})" && exec "$@"', "sh")
    for client in ("curl", "wget", "apt", "java"):
        done = getattr(clients, client)(f"{client}.read.test")
        assert done.returncode == 0, done.stderr


@pytest.fixture
def own_server():
    class Own(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\nmine")

    with HTTPServer(("127.0.0.1", 0), Own) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("client", ["curl", "wget", "python", "java"])
def test_the_sandboxs_own_loopback_is_direct(guard, clients_of, own_server, java_classes, client):
    script = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode(), end='')"
    commands = {"curl": ("curl", "-s"), "wget": ("wget", "-qO-"), "python": (sys.executable, "-c", script)}
    command = ("java", "-cp", java_classes(), "Fetch") if client == "java" else commands[client]
    clients, before = clients_of(guard), len(guard.records())
    for host in ("localhost", "127.0.0.1"):
        assert clients.run(*command, f"http://{host}:{own_server}/").stdout == "mine"
    assert clients.run(*command, "http://hostsvc.test/").stdout == HELLO.decode()
    assert [record["host"] for record in guard.records()[before:]] == ["hostsvc.test"]


def test_nodes_fetch_uses_the_proxy_in_the_releases_that_can(guard, clients_of):
    clients = clients_of(guard)
    major, minor = map(int, clients.run("node", "-p", "process.versions.node").stdout.split(".")[:2])
    script = "fetch(process.argv[1]).then((reply) => reply.text()).then(console.log)"
    done = clients.run("node", "-e", script, "https://fetch.read.test/")
    # An older one dials the origin itself, which the lab permits and a sandbox does not.
    assert HELLO.decode() in done.stdout, done.stderr
    can = major >= 24 or (major == 22 and minor >= 21)
    assert ("GET" in methods_allowed(guard, "fetch.read.test")) == can


@pytest.mark.parametrize(
    "url", ["https://socks.tunnel.test/", "http://socks.tunnel.test/", "https://socks.read.test/"]
)
def test_curl_through_socks5(guard, clients_of, url):
    before = len(guard.records())
    done = clients_of(guard).run("curl", "-sS", "--proxy", f"socks5h://127.0.0.1:{guard.port}", url)
    assert done.stdout == HELLO.decode(), done.stderr
    assert guard.records()[before]["decision"] == "allow"


@pytest.mark.parametrize(
    ("scheme", "host"),
    # With socks5://, curl looks the name up and asks for the address, which is not listed.
    [("socks5h", "unlisted.test"), ("socks5", "socks.tunnel.test")],
)
def test_curl_is_refused_through_socks5(guard, clients_of, lab, scheme, host):
    before = len(guard.records())
    done = clients_of(guard).run(
        "curl", "-sS", "-x", f"{scheme}://127.0.0.1:{guard.port}", f"https://{host}/"
    )
    assert done.returncode != 0 and "SOCKS5" in done.stderr
    assert [record["reason"] for record in guard.records()[before:]] == ["host_not_allowed"]
    assert lab.origin.connections == []
