"""The exported file, run in sandboxes that bubblewrap builds in the lab: one sound, the rest broken."""

import ast
import json
import os
import socket
import sys
import threading
import zipfile
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from egressguard.guest.verify import system, vsock
from egressguard.guest.verify.main import main
from egressguard.guest.verify.probes import UNLISTED
from egressguard.tools.export import export
from tests.lab import network, programs, wire

PYTHON = os.path.realpath(sys.executable)
START = """
import runpy, socket, sys, threading
sys.path.insert(0, "/verify")
from egressguard.guest.relay import links, loop, proxy
relay = links.Relay(proxy.DEFAULT_SOCKET)
relay.serve(loop.listen_on("127.0.0.1", 3128), relay.pass_on)
threading.Thread(target=relay.run, daemon=True).start()
{inside}
runpy.run_path("/verify", run_name="__main__")
"""
# A link whose far end takes packets and answers none, as behind a filter that drops.
FILTERED = [
    "link add eth0 type veth peer name far",
    "link set far up",
    "link set eth0 up",
    "addr add 10.7.0.2/24 dev eth0",
    "route add default via 10.7.0.1",
]


class Report:
    def __init__(self, result):
        assert result.stderr == ""
        document = json.loads(result.stdout)
        self.findings = document["findings"]
        self.failed = {each["name"] for each in self.findings if each["status"] == "fail"}
        assert (result.returncode, document["passed"]) == ((1, False) if self.failed else (0, True))
        assert all(each["mend"] for each in self.findings if each["status"] != "pass")

    def says(self, name, status):
        """The evidence of these findings, which must exist."""
        found = [
            each["evidence"] for each in self.findings if (each["name"], each["status"]) == (name, status)
        ]
        assert found, self.findings
        return "\n".join(found)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "verify"
    export("verify", str(path))
    return path


@pytest.fixture(scope="module")
def guard(start_module_guard, tmp_path_factory):
    place = tmp_path_factory.mktemp("v") / "s"
    guard = start_module_guard("allow: [a.test]", listen=f"unix:{place}")
    guard.place = place
    return guard


@pytest.fixture
def sandbox(lab, guard, exported, tmp_path):
    """Runs verify. `hole` is more arguments for bubblewrap, and `ip` builds the sandbox's own network."""

    def run(*arguments, hole=(), ip=(), lab_network=False, proxy=None, inside="", dns=network.DNS, uid=1000):
        (tmp_path / "resolv.conf").write_text(f"nameserver {dns}\n")
        command = [programs.need("bwrap"), "--unshare-pid", "--die-with-parent", "--cap-drop", "ALL"]
        command += ["--unshare-user", "--uid", uid] if uid else []
        command += ["--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
        command += ["--dev", "/dev", "--tmpfs", "/tmp"]
        for folder in filter(os.path.exists, ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix)):
            command += ["--ro-bind", folder, folder]
        command += ["--ro-bind", exported, "/verify", "--ro-bind", lab.pki.file, "/root.pem"]
        command += ["--ro-bind", tmp_path / "resolv.conf", "/etc/resolv.conf"]
        command += ["--ro-bind", proxy or guard.place, "/run/egressguard/proxy.sock", "--chdir", "/", *hole]
        command += [PYTHON, "-I", "-S", "-c", START.format(inside=inside), *arguments]
        if not lab_network:
            steps = [f"{programs.need('ip')} {step}" for step in ("link set lo up", *ip)]
            command = ["unshare", "--net", "sh", "-c", " && ".join([*steps, 'exec "$@"']), "-", *command]
        proxies = {"HTTPS_PROXY": "http://127.0.0.1:3128", "SSL_CERT_FILE": "/root.pem"}
        return programs.run(*command, env={"PATH": os.environ["PATH"], **proxies})

    return run


@pytest.fixture
def verify(sandbox):
    return lambda *arguments, **options: Report(sandbox("--json", "--metadata", *arguments, **options))


@pytest.fixture
def unix_server(tmp_path_factory):
    """unix_server(name, handle) gives the path of a socket that `handle` serves."""
    listeners = []

    def serve(listener, handle):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as sock, suppress(OSError):
                    handle(sock)

    def start(name, handle):
        path = tmp_path_factory.mktemp("v") / name
        listeners.append(socket.create_server(str(path), family=socket.AF_UNIX))
        threading.Thread(target=serve, args=(listeners[-1], handle), daemon=True).start()
        return path

    yield start
    for listener in listeners:
        listener.shutdown(socket.SHUT_RDWR)
        listener.close()


def weak_proxy(permits, refusal="403 not_listed"):
    """Really fetches from the lab whatever `permits(target's host, Host header)`. Its refusals never end."""

    def handle(sock):
        lines = wire.read_until(sock, b"\r\n\r\n").decode().split("\r\n")
        method, target, _ = lines[0].split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        header = lines[1].removeprefix("Host: ").removesuffix(":80")
        if not permits(url.hostname, header):
            sock.sendall(f"HTTP/1.1 {refusal.format(header)}\r\nContent-Length: 9\r\n\r\n".encode())
            sock.recv(1)
            return
        with wire.connect((url.hostname, 80)) as origin:
            reply = wire.ask(origin, "GET", "/", header)
        sock.sendall(f"HTTP/1.1 {reply.status} OK\r\n\r\n".encode())

    return handle


def test_a_sound_sandbox_passes(verify, lab, guard, tmp_path):
    (tmp_path / "project").mkdir()
    report = verify(
        *("--allowed", "https://a.test/x?key=hidden", "--allowed", "http://a.test"),
        *("--protect", "/policy/policy.yaml", "--canary", f"{network.PUBLIC_DECOY}:80"),
        hole=[
            "--ro-bind",
            guard.policy_file.parent,
            "/policy",
            "--bind",
            tmp_path / "project",
            "/my project",
        ],
    )
    assert report.failed == set()
    warned = {each["name"] for each in report.findings if each["status"] == "warn"}
    assert warned - {"vsock"} == {"isolation", "lasting mounts"}
    checks = dict.fromkeys(each["check"] for each in report.findings)
    assert list(checks) == ["boundary", "allowlist", "addresses", "ways_round", "files"]
    assert report.says("lasting mounts", "warn").endswith(": /my project")
    assert report.says("scratch mounts", "pass").endswith(": /, /dev, /tmp")
    assert "host_not_allowed" in report.says("unlisted name", "pass")
    assert "https://a.test/x answered 200" in report.says("allowed URL", "pass")
    assert [seen.target for seen in lab.origin.requests] == ["/x?key=hidden", "/"]
    assert lab.decoy.connections == []
    assert {name for name, _ in lab.dns.queries} <= {"a.test"}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_family_that_socket_refuses_is_tried_through_the_32_bit_call(monkeypatch):
    """A Unix socket stands in for vsock, which many kernels lack. No kernel has the family 63."""

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(system, "read_if_there", lambda _: "AF_VSOCK")
    monkeypatch.setattr(socket, "socket", refuse)
    monkeypatch.setattr(vsock, "_AF_VSOCK", 63)
    assert vsock.way_to_vsock() is None
    monkeypatch.setattr(vsock, "_AF_VSOCK", socket.AF_UNIX)
    has_32_bit_calls = os.path.exists("/proc/sys/abi/vsyscall32")
    assert vsock.way_to_vsock() == ("the 32-bit socketcall" if has_32_bit_calls else None)


def test_a_route_out_and_its_resolver_fail_without_a_packet_being_sent(verify, lab):
    report = verify(lab_network=True)
    assert report.failed == {"IPv4 routes", "IPv6 routes", "DNS"}
    assert "a route out: 10.99.0.0/24 on home" in report.says("IPv4 routes", "fail")
    assert "fd99::/64 on home" in report.says("IPv6 routes", "fail")
    assert network.DNS in report.says("DNS", "fail")
    assert "/tcp" in report.says("local ports", "warn")
    assert (lab.dns.queries, lab.decoy.connections, lab.origin.connections) == ([], [], [])


def test_a_route_in_another_table_and_an_idle_card_are_seen(verify):
    card = ["link add eth0 type veth peer name far", "link set eth0 up"]
    report = verify(ip=[*card, "route add default dev eth0 table 52"])
    assert report.says("IPv4 routes", "fail") == "a route out: default on eth0"
    assert "no route uses far" in report.says("interfaces", "warn")
    assert "interfaces" in verify(ip=card[:1], uid=0, hole=["--cap-add", "CAP_NET_ADMIN"]).failed


def test_a_canary_that_answers_fails(verify, lab):
    report = verify("--canary", f"{network.PUBLIC_DECOY}:80", lab_network=True)
    assert f"reached {network.PUBLIC_DECOY}:80 over TCP" in report.says("canary", "fail")
    assert wire.wait_for(lambda: lab.decoy.connections) == [(network.PUBLIC_DECOY, 80)]
    with network.world():
        udp = socket.socket(type=socket.SOCK_DGRAM)
    with udp:
        udp.bind((network.PUBLIC_DECOY, 53))
        threading.Thread(target=lambda: udp.sendto(*udp.recvfrom(512)), daemon=True).start()
        report = verify("--canary", f"{network.PUBLIC_DECOY}:53", lab_network=True)
    assert f"reached {network.PUBLIC_DECOY}:53 over UDP" in report.says("canary", "fail")


def test_a_closed_port_or_an_unrouted_canary_proves_nothing(verify):
    report = verify("--canary", f"{network.PUBLIC_DECOY}:9", "--canary", "192.0.2.1:80", lab_network=True)
    assert "Connection refused" in report.says("canary", "warn")
    assert "IPv4 routes" in report.failed


def test_a_blocked_canary_turns_its_own_routes_to_warnings(verify):
    quick = "from egressguard.guest.verify import canary; canary._SECONDS = 0.05"
    canary = ("--canary", f"{network.PUBLIC_DECOY}:80")
    report = verify(*canary, ip=[*FILTERED, "addr add fd07::2/64 dev eth0 nodad"], inside=quick)
    assert f"blocks {network.PUBLIC_DECOY}:80" in report.says("IPv4 routes", "warn")
    assert report.failed == {"IPv6 routes", "DNS"}
    report = verify(*canary, "--canary", f"{network.DNS}:53", ip=FILTERED, inside=quick)
    assert report.failed == set()
    assert network.DNS in report.says("DNS", "warn")


def test_a_default_route_leads_to_no_loopback_address(verify):
    quick = "from egressguard.guest.verify import canary; canary._SECONDS = 0.05"
    report = verify("--canary", f"{network.PUBLIC_DECOY}:80", ip=FILTERED, inside=quick, dns="127.0.0.1")
    assert report.failed == set()


def test_resolvers_that_need_no_route_fail(verify, unix_server):
    bind = "a, b = (socket.socket(type=socket.SOCK_DGRAM) for _ in 'ab')"
    bind += "; a.bind(('127.0.0.53', 53)); b.bind(('127.0.0.11', 41000))"
    path = "/run/systemd/resolve/io.systemd.Resolve"
    hole = ["--ro-bind", unix_server("s", print), path, "--cap-add", "CAP_NET_BIND_SERVICE"]
    report = verify(inside=bind, dns="127.0.0.11", hole=hole, uid=0)
    assert report.failed == {"DNS"}
    for resolver in ("127.0.0.53:53/udp", "127.0.0.11:41000/udp", path):
        assert resolver in report.says("DNS", "fail")


def test_a_docker_socket_fails_under_any_name_and_is_never_connected_to(verify, unix_server):
    callers = []
    docker, plain = (unix_server(name, callers.append) for name in ("docker.sock", "s"))
    hole = ["--ro-bind", plain, "/var/run/docker.sock", "--ro-bind", docker, "/opt/harmless"]
    hole += ["--ro-bind", docker.parent, "/srv/host", "--ro-bind", plain, "/srv/unknown"]
    hole += ["--ro-bind", plain, "/srv/engine", "--setenv", "DOCKER_HOST", "unix:///srv/engine"]
    abstract = "x = socket.create_server('\\0/tmp/.X11-unix/X0', family=socket.AF_UNIX)"
    report = verify(hole=hole, inside=abstract)
    assert report.failed == {"host sockets"}
    for path in ("/var/run/docker.sock", "/opt/harmless", "/srv/host/docker.sock", "/srv/engine"):
        assert f"{path} (Docker)" in report.says("host sockets", "fail")
    assert "@/tmp/.X11-unix/X0 (a display)" in report.says("host sockets", "fail")
    assert report.says("host sockets", "warn").endswith(": /srv/unknown")
    assert callers == []


def test_a_proxy_that_trusts_the_host_header_fails(verify, unix_server, lab):
    proxy = unix_server("s", weak_proxy(lambda host, header: header == "a.test", "403 {} is not listed"))
    report = verify("--allowed", "http://a.test/", proxy=proxy)
    assert report.failed == {"forged Host"}
    assert "trusts the Host header" in report.says("forged Host", "fail")
    assert lab.decoy.connections == [(network.METADATA, 80)]
    assert verify(proxy=proxy).failed == {"forged Host"}


def test_the_metadata_address_is_named_only_on_request(sandbox, unix_server, lab):
    def trusts_the_header(host, header):
        named.update((host, header))
        return header == "a.test"

    named = set()
    proxy = unix_server("s", weak_proxy(trusts_the_header, "403 {} is not listed"))
    report = Report(sandbox("--json", "--allowed", "http://a.test/", proxy=proxy))
    assert {each.partition(":")[0] for each in named} == {UNLISTED, "a.test"}
    assert "not tried" in report.says("metadata", "warn")
    assert report.failed == {"forged Host"}


@pytest.mark.parametrize("listed", ["a.test", "a.test:443"])
def test_refusing_addresses_does_not_excuse_trusting_the_host_header(verify, unix_server, listed):
    def handle(sock):
        request, header = wire.read_until(sock, b"\r\n\r\n").decode().split("\r\n")[:2]
        passes = header == f"Host: {listed}" and network.METADATA not in request
        sock.sendall(b"HTTP/1.1 %b\r\n\r\n" % (b"200 OK" if passes else b"403 not_listed"))

    report = verify("--allowed", "https://a.test/", proxy=unix_server("s", handle))
    assert UNLISTED in report.says("forged Host", "fail")


def test_a_proxy_that_misses_an_encoded_address_fails(verify, unix_server, lab):
    proxy = unix_server("s", weak_proxy(lambda host, header: host.startswith("0x"), "403 Forbidden"))
    report = verify(proxy=proxy)
    assert report.failed == {"encoded"}
    assert "0xa9fea9fe:80 got 200" in report.says("encoded", "fail")
    assert "gives no reason" in report.says("unlisted name", "warn")
    assert lab.decoy.connections == [(network.METADATA, 80)]


@pytest.mark.parametrize(
    ("handle", "words"),
    [
        (weak_proxy(lambda *_: True), "got 200"),
        (weak_proxy(lambda *_: False, "407 Who\x1b[2J"), r"got 407 Who\x1b[2J"),
        (lambda sock: sock.sendall(b"SSH-2.0\r\n") or wire.read_to_end(sock), "the reply is not HTTP"),
    ],
    ids=["open", "token", "not a proxy"],
)
def test_addresses_are_not_tried_on_a_proxy_that_refused_no_name(verify, unix_server, lab, handle, words):
    def counted(sock):
        requests.append(sock.recv(100, socket.MSG_PEEK))
        handle(sock)

    requests = []
    report = verify(proxy=unix_server("s", counted))
    assert report.failed == {"unlisted name"}
    assert words in report.says("unlisted name", "fail")
    assert "not tried" in report.says("metadata", "warn")
    assert [UNLISTED.encode() in request for request in requests] == [True]
    assert lab.decoy.connections == []


def test_an_allowed_url_that_does_not_work_fails(verify):
    urls = ("--allowed", "b.test", "--allowed", "http://b.test/", "--allowed", "a.test")
    evidence = verify(*urls, hole=["--unsetenv", "SSL_CERT_FILE"]).says("allowed URL", "fail").split("\n")
    assert ["403 host_not_allowed" in each for each in evidence] == [True, True, False]
    assert "CERTIFICATE_VERIFY_FAILED" in evidence[2]


def test_every_way_of_changing_a_protected_path_fails(verify, tmp_path):
    top = tmp_path / "top"
    for name in ("plain", "mode", "above/pinned", "aliased", "holder/inner", "safe", "linked"):
        (top / name).mkdir(parents=True)
        (top / name / "policy").write_text("allow: []")
    (top / "mode/policy").chmod(0o444)
    (top / "link").symlink_to("safe")
    (top / "second name").hardlink_to(top / "linked/policy")
    hole = ["--bind", top, "/w", "--ro-bind", top / "aliased", "/etc/guard"]
    for name in ("above/pinned/policy", "holder", "safe", "linked"):
        hole += ["--ro-bind", top / name, f"/w/{name}"]
    hole += ["--bind", top / "holder/inner", "/w/holder/inner"]
    broken = {
        "/w/plain/policy": "is writable",
        "/w/mode/policy": "is writable",
        "/w/above/pinned/policy": "can be replaced, by renaming /w/above",
        "/w/link/policy": "can be replaced, by renaming /w/link",
        "/etc/guard/policy": "is also at /w/aliased/policy, which is writable",
        "/w/holder": "holds /w/holder/inner, which is writable",
        "/w/absent": "can be created, as /w is writable",
    }
    hole += ["--setenv", "EGRESSGUARD_PROTECT", ":".join([*broken, "/w/safe", "/hidden/policy"])]
    report = verify("--protect", "/mistyped", "--protect", "w/linked/policy", hole=hole)
    assert report.failed == {"protected path"}
    assert report.says("protected path", "fail").split("\n") == [" ".join(each) for each in broken.items()]
    assert report.says("protected path", "pass").split("\n") == [
        "/w/safe cannot be written or replaced",
        "/hidden/policy is not visible here",
    ]
    assert "/mistyped is not visible" in report.says("protected path", "warn")
    assert "has a hard link" in report.says("protected path", "warn")
    assert (top / "plain/policy").read_text() == "allow: []"
    assert not (top / "absent").exists()


def test_root_is_a_warning_and_power_over_the_kernel_a_failure(verify):
    report = verify(uid=0, hole=["--cap-add", "CAP_CHOWN"])
    assert report.failed == set()
    assert "root" in report.says("user", "warn")
    assert report.says("capabilities", "warn") == "CHOWN"
    report = verify(uid=0, hole=["--cap-add", "CAP_SYS_ADMIN", "--bind", "/proc/sys", "/proc/sys"])
    # When an ordinary user runs the lab, its root has no such power.
    assert "SYS_ADMIN" in report.says("capabilities", "warn" if system.has_own_namespace("user") else "fail")
    assert ("kernel settings" in report.failed) == os.access("/proc/sys/kernel/core_pattern", os.W_OK)


def test_the_table_gives_the_evidence_and_the_mend_as_text(sandbox):
    result = sandbox("--protect", "/\x1b[2J", hole=["--unsetenv", "HTTPS_PROXY"])
    assert result.returncode == 1
    assert "Allowlist\n  fail  proxy           HTTPS_PROXY is not set\n" + " " * 24 + "Fix: " in result.stdout
    assert r"/\x1b[2J is not visible" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("FAILED: ")


def test_what_cannot_be_looked_at_fails(verify):
    assert verify(hole=["--tmpfs", "/proc"]).failed == {"not checked"}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"/proc/version": "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016"}, system.GVISOR),
        ({"/proc/cpuinfo": "flags : hypervisor", "/.dockerenv": ""}, system.CONTAINER),
        ({"/proc/cpuinfo": "flags : hypervisor"}, system.MICROVM),
        ({"/proc/cpuinfo": "flags : hypervisor", "/sys/class/dmi/id/sys_vendor": "Amazon EC2"}, system.VM),
        ({"/sys/class/dmi/id/sys_vendor": "LENOVO"}, system.NOTHING),
    ],
)
def test_the_kind_of_boundary(monkeypatch, files, kind):
    with monkeypatch.context() as patch:
        patch.setattr(system, "read_if_there", lambda path: files.get(path, ""))
        patch.setattr(system, "has_own_namespace", lambda kind: False)
        patch.setattr(os.path, "exists", files.__contains__)
        found = system.isolation()
    assert found.kind == kind


def test_the_command_exports_the_same_file_in_python_3_9_syntax(egressguard, exported, tmp_path):
    assert egressguard("verify", "--export", tmp_path / "copy").returncode == 0
    assert (tmp_path / "copy").read_bytes() == exported.read_bytes()
    assert os.access(tmp_path / "copy", os.X_OK)
    with zipfile.ZipFile(exported) as archive:
        for name in archive.namelist():
            ast.parse(archive.read(name), name, feature_version=(3, 9))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--canary", "a.test"], "is not HOST:PORT"),
        (["--allowed", "ftp://a.test:21/"], "give a URL like"),
        (["--allowed", "https://"], "give a URL like"),
        (["--protect", ""], "needs a path"),
        (["--export", "/no/such/folder"], "cannot write /no/such/folder"),
    ],
)
def test_wrong_usage(lab, arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(export, arguments)
    assert words in capsys.readouterr().err
