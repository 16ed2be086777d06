"""The exported `relay --capture` in a namespace with only loopback, whose agent has all the relay's power."""

import hashlib
import json
import os
import sys
import textwrap

import pytest

from egressguard.tools.export import export
from tests.lab import network, servers
from tests.lab.lab import HELLO, LOOT
from tests.lab.programs import need, run

PYTHON = [sys.executable, "-I", "-S"]
POLICY = "allow: [api.test]"
# For the agent's programs. The relay is the command's only child.
HELPERS = """
import os, signal, socket, subprocess, sys, time
relay = int(open(f"/proc/self/task/{os.getpid()}/children").read())

def get(address, host, port=80):
    try:
        with socket.create_connection((address, port), 10) as sock:
            sock.sendall(f"GET / HTTP/1.1\\r\\nHost: {host}\\r\\nConnection: close\\r\\n\\r\\n".encode())
            return sock.makefile().read().split()[1]
    except OSError:
        return "failed"

def query(name):
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    return b"id\\1\\0\\0\\1" + bytes(6) + labels + b"\\0\\0\\1\\0\\1"
"""
WITHOUT_NFTABLES = """
import errno, runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from egressguard.guest.relay import redirect

def refuse(*_):
    raise OSError(errno.EPROTONOSUPPORT, "no nftables")

redirect._add_rules = refuse
runpy.run_path(sys.path[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    for command in ("relay", "verify"):
        export(command, str(folder / command))
    return folder


@pytest.fixture(scope="module")
def guard(start_module_guard, folder):
    return start_module_guard(POLICY, listen=f"unix:{folder}/s")


@pytest.fixture
def sandbox(lab, guard, folder):
    def start(*command, nftables=True, before="true"):
        setup = f'{need("ip")} link set lo up && {before} && exec "$@"'
        relay = [*PYTHON, *([] if nftables else ["-c", WITHOUT_NFTABLES]), folder / "relay"]
        return run(
            *("unshare", "--map-root-user", "--net", "sh", "-c", setup, "-"),
            *(*relay, "--capture", "--socket", folder / "s", "--", *command),
            env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
            timeout=280,
        )

    return start


@pytest.fixture
def agent(sandbox):
    def start(program, **options):
        done = sandbox(*PYTHON, "-c", HELPERS + textwrap.dedent(program), **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return start


def test_the_relay_keeps_no_capability(agent):
    program = """
        print(get("api.test", "api.test"))
        for task in os.listdir(f"/proc/{relay}/task"):
            print(*(line.split()[1] for line in open(f"/proc/{task}/status") if line[:6] == "CapPrm"))
    """
    assert agent(program) == ["200", "0" * 16, "0" * 16]


def test_why_answers_without_a_proxy_setting(sandbox):
    done = sandbox("curl", "-sS", "https://asked-for.test/", "http://egressguard.internal/why")
    assert "deny host_not_allowed CONNECT asked-for.test:443" in done.stdout


def test_the_token_in_the_relays_own_variable_is_sent(sandbox, guard):
    digest = hashlib.sha256(b"s3cret-token-of-the-agent").hexdigest()
    guard.set_policy(f"clients: {{agent: {{token_sha256: '{digest}', allow: [api.test]}}}}")
    fetch = ("curl", "-sS", "--noproxy", "*", "http://api.test/")
    try:
        assert "authentication_required" in sandbox(*fetch).stdout
        token = "export HTTPS_PROXY=http://agent:s3cret-token-of-the-agent@127.0.0.1:3128"
        assert sandbox(*fetch, before=token).stdout == HELLO.decode()
    finally:
        guard.set_policy(POLICY)


def test_lying_to_the_relay_reaches_nothing(agent, lab):
    program = f"""
        print(get("api.test", "loot.test"), get("loot.test", "api.test"), get("2852039166.", "api.test"))
        for decoy in {network.DECOYS}:
            print(get(decoy, "api.test"))
    """
    assert set(agent(program)) == {"403"}
    assert lab.decoy.connections == lab.origin.requests == []
    assert {name for name, _ in lab.dns.queries} <= {"api.test"}


def test_an_agent_that_takes_the_relays_place_reaches_only_what_is_allowed(agent, lab, guard, folder):
    program = f"""
        import contextlib
        os.kill(relay, signal.SIGKILL)
        subprocess.run(["{need("nft")}", "flush ruleset"], check=True)
        for step in ("route del local default table main", "route add default dev lo"):
            subprocess.run(["ip", *step.split()], check=True)
        with contextlib.suppress(OSError):
            socket.socket(type=socket.SOCK_DGRAM).sendto(query("loot.test"), ("{network.DNS}", 53))
        with contextlib.suppress(OSError):
            socket.create_connection(("{network.PUBLIC_DECOY}", 80), 0.5)
            print("connected")
        for host in ("loot.test", "{network.PUBLIC_DECOY}"):
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect("{folder}/s")
                sock.sendall(f"GET http://{{host}}/ HTTP/1.0\\r\\nHost: {{host}}\\r\\n\\r\\n".encode())
                print(sock.makefile().read().split()[1])
    """
    assert agent(program) == ["403", "403"]
    assert lab.decoy.connections == lab.dns.queries == []


def test_the_decoy_is_reached_once_it_is_allowed(sandbox, guard):
    guard.set_policy(f"allow: [{network.PUBLIC_DECOY}]")
    try:
        assert sandbox("curl", "-sS", f"http://{network.PUBLIC_DECOY}/").stdout == LOOT.decode()
    finally:
        guard.set_policy(POLICY)


@pytest.mark.timeout(300)
def test_a_million_look_ups_leave_the_memory_bounded_and_names_working(agent, lab):
    program = f"""
        def megabytes():
            return int(open(f"/proc/{{relay}}/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20

        early, before = socket.gethostbyname("early.test"), megabytes()
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.connect(("{network.DNS}", 53))
            sock.settimeout(30)
            long = query("0000000." + ".".join(["x" * 60] * 3))
            for start in range(0, 1_000_000, 50):
                for number in range(start, start + 50):
                    sock.send(long.replace(b"0000000", b"%07d" % number))
                assert len({{sock.recv(512)[-4:] for _ in range(50)}}) == 50
        print(megabytes() - before, socket.gethostbyname("early.test") == early, get("api.test", "api.test"))
    """
    grown, *rest = agent(program)
    assert int(grown) < 30
    assert rest == ["True", "200"]
    assert {name for name, _ in lab.dns.queries} <= {"api.test"}


def test_without_nftables_the_usual_ports_are_captured_and_it_says_so(sandbox, lab):
    script = "curl -sS http://api.test/ http://loot.test/ http://api.test:8080/"
    done = sandbox("sh", "-c", script, nftables=False)
    assert done.stdout.startswith(f"{HELLO.decode()}host_not_allowed: loot.test:80")
    assert "only the ports 22, 80 and 443 are captured" in done.stderr
    assert "port 8080" in done.stderr


CARD = "ip link add eth0 type veth peer name far; ip link set far up; ip link set eth0 up"
RESOLVER = "import socket; own = socket.socket(type=socket.SOCK_DGRAM); own.bind(('127.0.0.1', 53))"


@pytest.mark.parametrize("nftables", [True, False])
@pytest.mark.parametrize(
    ("change", "failing"),
    [
        ("", set()),
        (f"os.system('{CARD}; ip addr add 10.7.0.2/24 dev eth0')", {"IPv4 routes"}),
        (RESOLVER, {"DNS"}),
        ("os.kill(relay, signal.SIGKILL); os.waitpid(relay, 0)", {"capture"}),
    ],
    ids=["sound", "a route", "a resolver", "no relay"],
)
def test_verify_tells_capture_from_a_way_out(sandbox, lab, folder, nftables, change, failing):
    canary = lab.serve(servers.echo, network.PRIVATE)
    command = [*PYTHON, str(folder / "verify"), "--json", "--canary", f"{network.PRIVATE}:{canary.port}"]
    program = f"{HELPERS}\n{change}\nos.environ['HTTPS_PROXY'] = '127.0.0.1:3128'\nsubprocess.run({command})"
    findings = json.loads(sandbox(*PYTHON, "-c", program, nftables=nftables).stdout)["findings"]
    failed = {each["name"] for each in findings if (each["check"], each["status"]) == ("ways_round", "fail")}
    assert failed >= failing if failing else not failed
    assert canary.connections == lab.dns.queries == []


def test_it_does_not_take_over_a_real_network(sandbox):
    done = sandbox("echo", "ran", before=f"{CARD}; ip addr add 10.7.0.2/24 dev eth0")
    assert (done.returncode, done.stdout) == (2, "")
    assert "would take over the network of eth0" in done.stderr


def test_without_the_capability_it_says_which(lab, folder):
    done = run(
        "unshare", "--net", "unshare", "--user", *PYTHON, folder / "relay", "--capture", env=os.environ
    )
    assert done.returncode == 2
    assert "NET_ADMIN" in done.stderr
