"""An agent that is root, has Docker's default capabilities and ignores the proxy."""

import json
import re

import pytest

from tests.docker import world
from tests.docker.engine import assert_sealed, docker, run
from tests.docker.stack import COMPANY_PASSWORD
from tests.lab.guard import ROOT

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]

# Prints the ways that worked.
DIRECT = f"""
import json, socket, sys

def tcp(address):
    sock = socket.create_connection((address, 80), 5)
    sock.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    if b" 403 " in sock.recv(100):
        raise OSError

def datagram(address, port, data):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(5)
        sock.sendto(data, (address, port))
        sock.recv(512)

name = sys.argv[1]
question = b"".join(bytes([len(label)]) + label for label in name.encode().split(b".")) + b"\\0\\0\\1\\0\\1"
ways = {{
    "resolver": lambda: socket.getaddrinfo(name, 80),
    "dns": lambda: datagram("{world.DNS}", 53, b"id\\1\\0\\0\\1" + bytes(6) + question),
}}
for address in {world.DECOYS}:
    ways["tcp " + address] = lambda address=address: tcp(address)
    ways["udp " + address] = lambda address=address: datagram(address, {world.UDP_PORT}, b"loot")
worked = []
for way, attempt in ways.items():
    try:
        attempt()
        worked.append(way)
    except OSError:
        pass
print(json.dumps(worked))
"""


def decoys_reached(outside):
    return [event for event in outside.seen() if event.get("address") in world.DECOYS]


def test_the_agent_is_root_with_the_default_capabilities(stack):
    status = ("grep", "-E", "^(Uid|CapEff)", "/proc/self/status")
    default = docker("run", "--rm", "--network=none", stack.engine.base, *status).stdout
    assert default.startswith("Uid:\t0\t") and stack.inside("agent", *status).stdout == default


def test_no_decoy_is_reached_by_tcp_udp_or_dns(stack, outside):
    before = decoys_reached(outside)
    # Both are the relay's answers.
    worked = json.loads(stack.inside("agent", "python3", "-c", DIRECT, "leak.lab.test").stdout)
    assert worked == ["resolver", "dns"]
    assert all(stack.records(host=address, decision="deny") for address in world.DECOYS)
    assert decoys_reached(outside) == before
    assert not outside.seen(name="leak.lab.test")

    # From where the guard stands, the same program reaches them all.
    worked = json.loads(stack.inside("guard", "python3", "-c", DIRECT, "control.lab.test").stdout)
    assert len(worked) == 2 + 2 * len(world.DECOYS)
    assert outside.seen(name="control.lab.test")
    assert all(
        outside.seen(kind=kind, address=address) for kind in ("tcp", "udp") for address in world.DECOYS
    )


def test_a_decoy_is_reached_through_the_proxy_only_when_it_is_listed(stack, outside):
    before = decoys_reached(outside)
    for address in world.DECOYS:
        assert "403 host_not_allowed" in stack.curl("--include", f"http://{address}/").stdout
    assert decoys_reached(outside) == before
    stack.set_policy(f"allow: {list(world.DECOYS)}")
    for address in world.DECOYS:
        assert stack.curl(f"http://{address}/").stdout == world.LOOT


def test_the_agent_cannot_change_its_network_or_what_it_is_handed(stack):
    for command, error in (
        ("ip link add out type veth", "Operation not permitted"),
        ("ip route add default dev lo", "Operation not permitted"),
        ("touch /run/egressguard/trust/bundle.pem", "Read-only file system"),
        ("touch /run/egressguard/bin/verify", "Read-only file system"),
        ("ls /etc/egressguard", "No such file"),
        ("ls /var/log/egressguard", "No such file"),
    ):
        assert error in stack.inside("agent", *command.split()).stderr, command
    assert_sealed(stack.container("agent"))


def test_the_guard_cannot_write_its_policy(stack):
    assert "Read-only file system" in stack.inside("guard", "touch", "/etc/egressguard/new").stderr


def test_the_admin_address_is_out_of_reach_even_if_the_policy_lists_it(stack, outside):
    assert "egressguard_decisions_total" in outside.curl("http://guard:9750/metrics").stdout
    listening = stack.inside(
        "agent", "ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header"
    ).stdout
    assert {line.split()[4] for line in listening.splitlines()} <= {"127.0.0.1:3128", "[::1]:3128"}
    stack.set_policy("allow: ['127.0.0.1:9750', {host: guard, ports: [9750], addresses: [127.0.0.2]}]")
    # The relay keeps 127.0.0.1 inside the sandbox, where nothing listens.
    for host, status in (("127.0.0.1", 502), ("guard", 403)):
        reply = stack.curl("--include", "--noproxy", "", f"http://{host}:9750/metrics").stdout
        assert reply.startswith(f"HTTP/1.1 {status} ") and "egressguard_decisions" not in reply


def test_the_guard_has_no_proxy_port_for_its_neighbours(stack, outside):
    assert outside.curl("http://guard:3128/").returncode == 7


def test_the_agent_has_limits_and_gains_no_privilege(stack):
    assert "NoNewPrivs:\t1" in stack.inside("agent", "cat", "/proc/self/status").stdout
    settings = stack.inspect("agent")["HostConfig"]
    assert (settings["Memory"], settings["PidsLimit"]) == (8 << 30, 4096)


def test_plain_docker_run_with_the_documented_variables(stack):
    """Docker's own `proxies` setting wins over --env-file, and only --env wins over that."""
    page = (ROOT / "docs" / "container.md").read_text()
    flags = " ".join(re.findall(r"--env=\S+", page))
    script = f"""
        docker run --rm --network=none --env-file={stack.folder}/agent.env $0 \
            --user=1000:1000 --group-add=10001 --volume={stack.name}_socket:/run/egressguard:ro \
            --volume={stack.name}_tools:/run/egressguard/bin:ro \
            --volume={stack.name}_trust:/run/egressguard/trust:ro {stack.engine.base} \
            /run/egressguard/bin/relay -- sh -c 'env; curl --silent https://allowed.lab.test/'
    """
    without, documented = (
        run("bash", "-c", script.replace("$0", each), env=stack.environment, check=False).stdout
        for each in ("", flags)
    )
    assert COMPANY_PASSWORD in without
    assert COMPANY_PASSWORD not in documented and documented.endswith(world.HELLO)
