"""Capture under `run`, as an ordinary user and with no proxy variable, and the ports that lead in and out."""

import json
import socket
import sys
import threading
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from tests.lab import network, servers, wire
from tests.lab.lab import HELLO, LOOT
from tests.sandbox.jail_lab import NO_PROXY_VARIABLES, Jail, write

POLICY = f"""
allow:
  - api.test
  - {{host: decrypted.test, methods: [GET]}}
  - {{host: banner.test, ports: [2525], protocol: tcp}}
  - "{network.PUBLIC_V6}"
"""
SERVER = "-m http.server --directory /usr --bind"


def greet(sock):
    sock.sendall(b"220 ready\n")
    servers.echo(sock)


@pytest.fixture(scope="module")
def jail(whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("capture"), "user") as jail, ExitStack() as cleanup:
        jail.policy = write(jail.home / ".config/egressguard/policy.yaml", POLICY)
        roots = write(jail.folder / "roots.pem", whole_lab.pki.file.read_text())
        jail.host_server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        jail.host_server.settimeout(30)
        jail.forwarded = jail.host_server.getsockname()[1]
        jail.published = network.free_port(), network.free_port()
        jail.prelude = NO_PROXY_VARIABLES
        yield jail.open(
            *("--upstream-ca", roots, "--forward", jail.forwarded),
            *("--publish", f"{jail.published[0]}:80", "--publish", jail.published[1]),
        )


def first_line(jail, host, port):
    return jail.python(f"""
        import socket
        try:
            print(socket.create_connection(("{host}", {port}), 20).recv(100).decode())
        except ConnectionResetError:
            print("reset")
    """)


@pytest.mark.parametrize(
    "url",
    ["http://api.test/", "https://api.test/", "https://decrypted.test/", f"http://[{network.PUBLIC_V6}]/"],
)
def test_an_allowed_host_is_reached(jail, lab, url):
    assert jail.sh(f"curl -gfsS {url}").stdout == HELLO.decode()


def test_a_restriction_holds(jail, lab):
    for scheme in ("http", "https"):
        assert "method_not_allowed" in jail.output(f"curl -sS -d x {scheme}://decrypted.test/")
    assert lab.origin.requests == []


def test_a_refusal_comes_in_the_clients_protocol_and_is_recorded(jail, lab):
    assert "host_not_allowed: plain.test:80" in jail.output("curl -sS http://plain.test/")
    assert "alert access denied" in jail.sh("curl -sS https://secure.test/").stderr
    assert first_line(jail, "silent.test", 2525) == "reset"
    assert "403" in jail.output(f"curl -sSI http://{network.METADATA}/")
    why = jail.output("egressguard why")
    for host in ("plain.test", "secure.test", "silent.test", network.METADATA):
        assert jail.records(host=host, decision="deny")
        assert host in why
    assert lab.dns.queries == lab.decoy.requests == []


def test_the_server_may_speak_first_also_on_a_port_that_a_reload_adds(jail, lab):
    lab.serve(greet, port=2525)
    lab.serve(greet, port=61000)
    assert first_line(jail, "banner.test", 2525) == "220 ready"
    assert first_line(jail, "banner.test", 61000) == "reset"
    more = f"  - {{host: banner.test, ports: [61000], protocol: tcp}}\n  - {network.PUBLIC_DECOY}\n"
    assert "host_not_allowed" in jail.output(f"curl -sS http://{network.PUBLIC_DECOY}/")
    jail.save(jail.policy, POLICY + more)
    wire.wait_for(lambda: first_line(jail, "banner.test", 61000) == "220 ready")
    assert jail.sh(f"curl -sS http://{network.PUBLIC_DECOY}/").stdout == LOOT.decode()


def test_stand_ins_are_global_and_lasting(jail, lab):
    found = jail.python("""
        import socket
        for name in ("one.test", "two.test", "ONE.test.", "localhost", socket.gethostname()):
            print(socket.getaddrinfo(name, 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][4][0])
    """)
    one, two, again, *own = map(ip_address, found.split())
    assert one == again != two
    assert one.is_global
    assert all(address.is_loopback for address in own)
    assert lab.dns.queries == []


def test_a_name_in_the_hosts_own_hosts_file_is_judged_as_a_name(jail, lab):
    assert "in-hosts-file.test:80 is not in" in jail.output("curl -sS http://in-hosts-file.test/")


def test_udp_fails_at_once(jail):
    program = """
        import socket
        try:
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"quic", ("api.test", 443))
        except OSError as error:
            print(type(error).__name__)
    """
    assert jail.python(program) == "PermissionError"


def test_the_jail_can_listen_on_any_port_and_is_not_mistaken_for_the_host(jail, lab):
    program = """
        import socket
        for port in (22, 53, 443, 2525):
            with socket.create_server(("0.0.0.0", port)) as server:
                socket.create_connection(("localhost", port)).sendall(b"own")
                print(server.accept()[0].recv(3).decode())
        with socket.socket(type=socket.SOCK_DGRAM) as dns, socket.create_server(("", 443)):
            dns.bind(("0.0.0.0", 53))
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"own", ("127.0.0.1", 53))
            print(dns.recv(3).decode(), flush=True)
            import os; os.system("curl -sS https://api.test/")
    """
    assert jail.python(program) == "own\n" * 5 + HELLO.decode().strip()


@pytest.mark.parametrize(("which", "address"), [(0, "127.0.0.1 80"), (1, "::1 {}")])
def test_a_published_server_is_reached_from_the_hosts_loopback_only(jail, which, address):
    def status():
        try:
            with wire.connect(port) as sock:
                return wire.ask(sock, "GET", "/", "localhost").status
        except ConnectionError:
            return None

    port = jail.published[which]
    jail.output("true")
    assert status() is None
    pid = jail.output(f"{sys.executable} {SERVER} {address.format(port)} >/dev/null 2>&1 & echo $!")
    wire.wait_for(lambda: status() == 200)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((network.HOME, port))
    jail.output(f"kill {pid}")


def test_a_forwarded_port_is_reached_and_recorded_and_no_other(jail):
    def serve():
        with jail.host_server.accept()[0] as sock:
            greet(sock)

    threading.Thread(target=serve, daemon=True).start()
    assert first_line(jail, "localhost", jail.forwarded) == "220 ready"
    assert jail.records(host="127.0.0.1", port=jail.forwarded, decision="allow")
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/"
        assert "nothing in this sandbox" in jail.output(f"curl -sS --noproxy '' -x 127.0.0.1:3128 {url}")
        # Past the relay, the guard refuses it, and does not advise opening its machine's port.
        direct = f"curl -sS --unix-socket /run/egressguard/proxy.sock --request-target {url} {url}"
        refusal = jail.output(direct)
        assert "port_not_allowed" in refusal and "NO_PROXY" in refusal and "operator" not in refusal


def test_verify_passes_and_names_the_capture(jail, lab):
    canary = lab.serve(servers.echo, network.PRIVATE)
    report = json.loads(jail.output(f"egressguard verify --json --canary {network.PRIVATE}:{canary.port}"))
    statuses = {finding["name"]: finding["status"] for finding in report["findings"]}
    assert [statuses[name] for name in ("capture", "DNS", "canary")] == ["pass"] * 3
    assert canary.connections == lab.dns.queries == []


def test_the_summary_at_exit_has_what_was_captured(jail):
    jail.sh("curl https://summed-up.test/")
    assert jail.finish() == 0
    assert "summed-up.test:443" in jail.messages


def test_no_capture_gives_no_resolver_and_no_route(lab, tmp_path):
    with Jail(tmp_path, "user").open("--no-capture", "--allow", "api.test") as jail:
        assert jail.sh("curl -sS http://api.test/").stdout == HELLO.decode()
        jail.prelude = NO_PROXY_VARIABLES
        assert "Could not resolve" in jail.sh("curl -sS http://api.test/").stderr
        assert jail.sh(f"curl -sS http://{network.METADATA}/").returncode == 7


def test_the_range_can_be_chosen(lab, tmp_path):
    with Jail(tmp_path, "user").open("--capture-range", "198.18.0.0/15", "--allow", "api.test") as jail:
        jail.prelude = NO_PROXY_VARIABLES
        assert jail.output("curl -sS -w '%{remote_ip}' http://api.test/") == f"{HELLO.decode()}198.18.0.1"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--forward 3128", "guard's own ports"),
        ("--forward 9750", "guard's own ports"),
        ("--publish 8000:3128", "guard's port"),
        ("--publish 0.0.0.0:80:80", "is not [OUTSIDE:]PORT"),
        ("--publish 8000 --forward 8000", "both published and forwarded"),
        ("--capture-range 127.0.0.0/8", "loopback"),
        ("--capture-range 28.0.0.1", "too small"),
        ("--capture-range fd00::/8", "not an IPv4 range"),
        ("--no-capture --capture-range 28.0.0.0/8", "no meaning"),
    ],
)
def test_wrong_usage(egressguard, flags, words):
    done = egressguard("run", *flags.split(), "--", "true")
    assert done.returncode == 2
    assert words in done.stderr


def test_a_taken_port_is_named_and_the_command_does_not_run(lab, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Jail(tmp_path, "user").launch("--publish", port, "--", "touch", "ran") as jail:
            assert jail.finish() == 125
    assert f"cannot publish on 127.0.0.1:{port} (Address already in use)" in jail.messages
    assert not (jail.work / "ran").exists()
