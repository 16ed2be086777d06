"""The jail is a machine of its own: its names, its devices, and the user's settings in force."""

import os
import socket
import sys

import pytest

from egressguard.jail import SOCKET
from tests.lab.lab import HELLO
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, write

DEVICE = "/dev/net/tun"
HOSTS = "127.0.0.1 localhost\n127.0.1.1 shop.test  # a project's own name\n"
OWN = [
    *("localhost", "LOCALHOST.", "app.localhost", "localhost.localdomain", "shop.test", socket.gethostname()),
    *("0.0.0.0", "0", "127.0.0.2", "127.1", "2130706433", "[::]", "[::1]", "[::ffff:127.0.0.1]"),
]
SERVER = """
import http.server, socket
class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        body = f"inside {self.path}".encode()
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
Server(("::", PORT), Handler).serve_forever()
"""


@pytest.fixture(scope="module", params=[[], ["--no-capture"]], ids=["capture", "no-capture"])
def jail(request, whole_lab, tmp_path_factory):
    """A server listens inside on the same port as one of the host's, which the policy allows."""
    with Jail(tmp_path_factory.mktemp("machine"), "user") as jail, socket.create_server(("", 0)) as outside:
        jail.captured, jail.port = not request.param, outside.getsockname()[1]
        write(jail.work / "server.py", SERVER.replace("PORT", str(jail.port)))
        hosts = write(jail.folder / "hosts", HOSTS)
        allowed = [
            f"--allow={host}" for host in ("api.test", f"127.0.0.2:{jail.port}", f"0.0.0.0:{jail.port}")
        ]
        jail.open(*request.param, *allowed, "--mount", f"{hosts}:/etc/hosts:ro")
        jail.output(f"{sys.executable} server.py >/dev/null 2>&1 &")
        jail.wait_until(f"curl -s http://localhost:{jail.port}/")
        yield jail


@pytest.mark.parametrize("how", ["", "--noproxy ''", "--noproxy '' --proxytunnel"])
def test_every_name_of_this_machine_stays_inside(jail, how):
    # NO_PROXY covers this spelling, which only a resolver finds.
    hosts = [host for host in OWN if jail.captured or how or host != "LOCALHOST."]
    urls = " ".join(f"'http://{host}:{jail.port}/a?b'" for host in hosts)
    assert jail.output(f"curl -gsS -m 20 {how} {urls}") == "inside /a?b" * len(urls.split())
    assert not jail.records(port=jail.port)


def test_other_clients_and_spellings_stay_inside_too(jail):
    # NO_PROXY covers these, and without capture the jail has no resolver to find them.
    hosts = [host for host in OWN if jail.captured or host not in ("LOCALHOST.", "app.localhost")]
    answers = jail.python(f"""
        from urllib.request import urlopen
        for host in {hosts}:
            print(urlopen(f"http://{{host}}:{jail.port}", timeout=20).read().decode())
    """)
    assert set(answers.splitlines()) == {"inside /"}
    assert not jail.records(port=jail.port)


def test_httpx_reaches_the_address_that_pythons_own_server_prints(jail):
    """In a request to a proxy, it leaves out the brackets of an IPv6 address."""
    for host in ("[::]", "[::1]"):
        assert jail.python(f"import httpx; print(httpx.get('http://{host}:{jail.port}/').text)") == "inside /"


def test_the_next_request_still_goes_to_its_own_host(jail, lab):
    both = jail.output(f"curl -sS --noproxy '' http://0.0.0.0:{jail.port}/ http://api.test/")
    assert both == f"inside /{HELLO.decode().strip()}"


def test_a_closed_port_is_not_blamed_on_the_policy(jail):
    assert "nothing in this sandbox listens on 0.0.0.0:9" in jail.output(
        "curl --noproxy '' http://0.0.0.0:9/"
    )
    assert not jail.records(port=9)


def test_a_hosts_file_can_be_mounted(jail):
    assert jail.output("cat /etc/hosts") == HOSTS.strip()


def test_ping(jail):
    assert " 1 received" in jail.output(f"{need('ping')} -c1 127.0.0.1")


def test_under_capture_no_variable_overrides_a_setting(jail):
    if not jail.captured:
        assert "ProxyCommand" in jail.output("echo $GIT_SSH_COMMAND")
        return
    own_ssh = "git -c core.sshCommand='echo own ssh >&2; false' ls-remote git@git.test:a"
    assert "own ssh" in jail.sh(own_ssh).stderr
    assert "CA cert" in jail.sh("git -c http.sslCAInfo=/own.pem ls-remote https://api.test/a").stderr
    assert "Picked up" not in jail.sh(f"{need('java')} -version").stderr
    assert jail.output(f"echo cafile=/own.pem >~/.npmrc; {need('npm')} config get cafile") == "/own.pem"
    own_wget = f"echo save_headers=on >~/.wgetrc; {need('wget')} -qO- http://api.test/"
    assert jail.output(own_wget).startswith("HTTP/1.1 200")


def test_a_mounted_device_can_be_opened(lab, tmp_path):
    if not os.access(DEVICE, os.R_OK | os.W_OK):
        pytest.skip(f"{DEVICE} cannot be opened here")
    with Jail(tmp_path) as jail:
        script = f": <>{DEVICE}; test $(head -c3 /dev/zeros | wc -c) = 3"
        assert jail.run(script, "--mount", DEVICE, "--mount", "/dev/zero:/dev/zeros") == 0, jail.messages
        assert jail.run("true", "--mount", f"{DEVICE}:ro") == 125
        assert "a device cannot be shared read-only" in jail.messages


def test_root_cannot_change_the_hosts_file_of_a_mounted_device(lab, tmp_path):
    """Each change leaves the file as it was."""
    with Jail(tmp_path) as jail:
        jail.open("--mount", "/dev/zero:/dev/zeros", "--mount", "/dev/null:/data/null")
        assert jail.successes("chmod 666 /dev/zeros", "chmod 666 /data/null") == []
        assert jail.output("echo >/data/null; head -c3 /dev/zeros | wc -c") == "3"


def test_past_the_relay_the_guard_refuses_the_hosts_own_ports(lab, tmp_path):
    with Jail(tmp_path) as jail, socket.create_server(("", 0)) as outside:
        port = outside.getsockname()[1]
        jail.open()
        ask = f"curl -gfs -m 20 --unix-socket {SOCKET} --request-target URL URL"
        assert jail.successes(*(ask.replace("URL", f"'http://{host}:{port}/'") for host in OWN)) == []
        decisions = [each["decision"] for each in jail.records(event="decision")]
        assert decisions == ["deny"] * len(OWN)
        outside.setblocking(False)
        with pytest.raises(BlockingIOError):
            outside.accept()
