"""docker/kubernetes on a real cluster: two guards, and agents in namespaces of their own.

The cluster does not enforce NetworkPolicy. tests/deploy/test_kubernetes.py tests what ours mean.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.cluster import LOOT
from tests.cluster.install import HOME, Install
from tests.lab import network, wire
from tests.lab.lab import HELLO

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

POLICY = """
    allow:
      - coder.lab.test
      - http://coder.lab.test
      - {host: mirror.tools, addresses: [10.200.0.0/24]}
      - {host: mirror.tools.svc.cluster.local, addresses: [10.200.0.0/24]}
"""
HELLO_TEXT = HELLO.decode()


@pytest.fixture(scope="module")
def install(cluster, outside):
    return Install(cluster, outside, POLICY)


@pytest.fixture(scope="module")
def agents(install):
    install.add_namespace("agents")
    agents = [install.add_agent("agents", "coder", "agents")]
    install.wait_for_guards()
    for agent in agents:
        install.wait_for_agent(agent)
    return {agent.name: agent for agent in agents}


@pytest.fixture
def coder(agents):
    return agents["coder"]


def test_an_agent_reaches_a_listed_host(coder):
    assert coder.curl("https://coder.lab.test/").stdout == HELLO_TEXT


def test_a_metadata_address_is_refused_by_the_guard(coder, outside):
    url = f"http://{network.METADATA}/"
    assert coder.curl("--write-out", "%{http_code}", url).stdout.endswith("403")
    assert outside.decoy.connections == []


def test_without_a_plugin_that_enforces_network_policy_an_agent_goes_round_and_verify_says_so(coder, outside):
    assert coder.curl("--noproxy", "*", f"http://{network.PUBLIC_DECOY}/").stdout == LOOT.decode()
    assert verify(coder)["canary"] == "fail"


def test_verify_passes_in_the_example_pod_once_its_canary_is_blocked(coder, cluster):
    rule = ["INPUT", "--destination", network.PUBLIC_DECOY, "--jump", "DROP"]
    cluster.on_node("iptables", "--insert", *rule)
    try:
        rows = verify(coder)
    finally:
        cluster.on_node("iptables", "--delete", *rule)
    assert (rows["canary"], rows["DNS"], rows["IPv4 routes"]) == ("pass", "pass", "warn")
    assert "fail" not in rows.values(), rows


def verify(agent):
    command = ["/run/egressguard/bin/verify", "--json", f"--canary={network.PUBLIC_DECOY}:80"]
    result = agent.run(*command, "--allowed=http://coder.lab.test/")
    return {row["name"]: row["status"] for row in json.loads(result.stdout)["findings"]}


def test_an_agent_has_neither_the_token_nor_a_place_beside_the_guard_s_secrets(coder):
    assert coder.run("test", "-s", "/token/token", container="relay").returncode == 0
    mounts = coder.run("cat", "/proc/mounts").stdout
    assert "/run/egressguard/bin" in mounts
    assert "/token" not in mounts
    assert "serviceaccount" not in mounts
    assert coder.namespace != HOME


def test_a_service_needs_its_full_name(coder):
    assert coder.curl("https://mirror.tools.svc.cluster.local/").stdout == HELLO_TEXT
    assert "502" in coder.curl("https://mirror.tools/").stderr


def test_the_metrics_service_leads_to_each_replica(agents, install, cluster):
    notes = cluster.get(HOME, "service/guard-metrics")["metadata"]["annotations"]
    (found,) = cluster.get(HOME, "endpointslices", "-l", "kubernetes.io/service-name=guard-metrics")["items"]
    addresses = [each["addresses"][0] for each in found["endpoints"]]
    assert sorted(addresses) == sorted(install.guards().values())
    assert [port["port"] for port in found["ports"]] == [int(notes["prometheus.io/port"])]
    for address in addresses:
        with cluster.inside(), wire.connect((address, found["ports"][0]["port"])) as sock:
            assert (
                b"egressguard_policy_info" in wire.ask(sock, "GET", notes["prometheus.io/path"], address).body
            )


def test_a_changed_policy_reaches_both_guards_without_a_restart(coder, install):
    guards = install.guards()
    assert "403" in coder.curl("https://added.lab.test/").stderr
    install.set_policy(POLICY.replace("- coder.lab.test", "- added.lab.test\n      - coder.lab.test"))
    assert coder.curl("https://added.lab.test/").stdout == HELLO_TEXT
    assert install.guards() == guards


# Each request is a new connection. The relay would dial again for two seconds, so every other one goes
# straight to the Service. It stops at /tmp/stop, or by itself.
STEADY_LOAD = """
    for _ in $(seq 3000); do
        for proxy in "$HTTPS_PROXY" "$0"; do
            curl -sS --max-time 30 --cacert /tmp/root.pem --proxy "$proxy" https://coder.lab.test/load 2>&1
        done
        [ -e /tmp/stop ] && exit
        sleep 0.1
    done
    echo "never told to stop"
"""


def test_a_rolling_update_fails_no_new_request(coder, install, outside):
    def served():
        return sum(request.target == "/load" for request in outside.origin.requests)

    old = install.guards()
    direct = f"http://pod:{coder.token('agents')}@{install.address}"
    with ThreadPoolExecutor() as pool:
        load = pool.submit(coder.run, "sh", "-c", STEADY_LOAD, direct, timeout=600)
        try:
            wire.wait_for(served, 60, "the first request")
            install.kubectl("rollout", "restart", "deployment/guard")
            install.wait_for_guards()
            so_far = served()
            wire.wait_for(lambda: served() > so_far + 4, 60, "requests through the new guards")
        finally:
            coder.run("touch", "/tmp/stop")
    assert old.keys().isdisjoint(install.guards())
    answers = load.result().stdout.splitlines(keepends=True)
    assert set(answers) == {HELLO_TEXT}
    assert len(answers) == served()
    print(f"{len(answers)} requests")
