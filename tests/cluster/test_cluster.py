"""docker/kubernetes on a real cluster: two guards, and agents in namespaces of their own.

The cluster does not enforce NetworkPolicy. tests/deploy/test_kubernetes.py tests what ours mean.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.cluster.cluster import LOOT
from tests.cluster.install import GUARDS, HOME, Install, patiently
from tests.lab import network, wire
from tests.lab.lab import HELLO

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

UPLOAD_LIMIT, RATE_LIMIT = 1_000_000, 20
POLICY = f"""
    clients:
      agents:
        signed_by: cluster.jwks
        subjects: ["system:serviceaccount:agents:coder"]
        allow:
          - coder.lab.test
          - http://coder.lab.test
          - {{host: mirror.tools, addresses: [10.200.0.0/24]}}
          - {{host: mirror.tools.svc.cluster.local, addresses: [10.200.0.0/24]}}
          - {{host: uploads.lab.test, upload_limit: {UPLOAD_LIMIT}B/hour}}
          - {{host: calls.lab.test, rate_limit: {RATE_LIMIT}/hour}}
          - {{host: decrypted.lab.test, methods: [GET]}}
      research:
        signed_by: cluster.jwks
        subjects: ["system:serviceaccount:research:*"]
        allow: [browser.lab.test]
"""
HELLO_TEXT = HELLO.decode()


@pytest.fixture(scope="module")
def install(cluster, outside):
    return Install(cluster, outside, POLICY)


@pytest.fixture(scope="module")
def held_back(install):
    """The pods, and what one of them showed while nothing closed its network."""
    agents = {}
    for namespace, name in (("agents", "coder"), ("research", "browser")):
        install.add_namespace(namespace)
        agents[name] = install.add_agent(namespace, name, client=namespace)
    place = ["--namespace=agents", "coder", "--container=relay"]
    said = patiently(lambda: install.cluster.kubectl("logs", *place, check=False).stdout, "the relay to run")
    (status,) = install.cluster.get("agents", "pod/coder")["status"]["containerStatuses"]
    return agents, said, status


@pytest.fixture(scope="module")
def agents(install, held_back):
    """In place of a plugin, the node drops the pods' packets to the API server, and only those."""
    rule = ["INPUT", "--source", "10.244.0.0/24", "--protocol", "tcp", "--dport", "6443", "--jump", "DROP"]
    install.cluster.on_node("iptables", "--insert", *rule)
    install.wait_for_guards()
    for agent in held_back[0].values():
        install.wait_for_agent(agent)
    return held_back[0]


@pytest.fixture
def coder(agents):
    return agents["coder"]


def test_a_pod_whose_network_is_open_does_not_start_its_agent(held_back):
    _, said, status = held_back
    assert "the network is not closed: 10.96.0.1:443 can be reached" in said
    assert "waiting" in status["state"] and not status["lastState"]


def test_each_service_account_reaches_only_its_own_hosts(agents, install):
    for (name, agent), host in product(agents.items(), agents):
        result = agent.curl(f"https://{host}.lab.test/")
        if host == name:
            assert result.stdout == HELLO_TEXT, result.stderr
        else:
            assert "403" in result.stderr
            sandbox = f"system:serviceaccount:{agent.namespace}:{name}"
            assert install.records(host=f"{host}.lab.test", reason="host_not_allowed", sandbox=sandbox)
            assert f"{host}.lab.test" in agent.curl("http://egressguard.internal/why").stdout


def test_a_pod_gains_nothing_by_another_audience_or_by_leaving_its_token_out(coder, install):
    def status(proxy, host):
        return coder.curl("--proxy", proxy, "-o/dev/null", "-w%{http_connect}", f"https://{host}/").stdout

    assert status(coder.proxy_url(install.address, "agents"), "coder.lab.test") == "200"
    assert status(coder.proxy_url(install.address, "research"), "browser.lab.test") == "403"
    assert status(install.address, "coder.lab.test") == "407"


def test_the_api_server_refuses_a_token_for_the_guard(coder, cluster):
    def who(token):
        return cluster.kubectl(f"--token={token}", "auth", "whoami", check=False)

    assert (
        "agents:coder" in who(cluster.kubectl("create", "token", "coder", "-n=agents").stdout.strip()).stdout
    )
    assert "Unauthorized" in who(coder.run("cat", "/token/token", container="relay").stdout).stderr


def test_the_guard_refuses_a_metadata_address_that_pods_can_reach(coder, outside):
    url = f"http://{network.METADATA}/"
    outside.decoy.reset()
    assert coder.curl("--write-out", "%{http_code}", url).stdout.endswith("403")
    assert outside.decoy.connections == []
    assert coder.curl("--noproxy", "*", url).stdout == LOOT.decode()


def test_where_only_the_api_server_is_blocked_an_agent_goes_round_and_verify_says_so(coder, outside):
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
    install.set_policy(POLICY.replace("- coder.lab.test", "- added.lab.test\n          - coder.lab.test"))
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
    direct = coder.proxy_url(install.address, "agents")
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


def replicas(agent, install):
    """Proxy URLs that go round the Service, which would keep the pod on one replica."""
    return [agent.proxy_url(f"{address}:3128", "agents") for address in install.guards().values()]


SPEND = """
    head -c 100000 /dev/zero >/tmp/body
    curl="curl -sS -o /dev/null --max-time 30 --cacert /tmp/root.pem --proxy $0"
    for _ in $(seq $1); do $curl --data-binary @/tmp/body https://uploads.lab.test/spend/upload; done
    for _ in $(seq $2); do $curl https://calls.lab.test/spend/call; done
"""


def spend(agent, install, origin, share):
    """Spends `share` of each limit at every replica at once. Returns the bytes and calls that arrived."""
    origin.reset()
    counts = [round(share * UPLOAD_LIMIT / 100_000), round(share * RATE_LIMIT)]
    with ThreadPoolExecutor() as pool:
        for done in pool.map(
            lambda url: agent.run("sh", "-c", SPEND, url, *counts), replicas(agent, install)
        ):
            print(done.stderr)
    calls = sum(request.target == "/spend/call" for request in origin.requests)
    return sum(request.body_size for request in origin.requests), calls


@pytest.fixture(scope="module")
def spent_without_a_store(agents, install, outside):
    return spend(agents["coder"], install, outside.origin, 0.8)


@pytest.fixture(scope="module")
def trust(install, spent_without_a_store):
    """Adds the components `store` and `decryption`."""
    return install.add_components()


@pytest.fixture(scope="module")
def spent(agents, install, outside, trust):
    """Both budgets, used up."""
    coder = agents["coder"]
    for url in replicas(coder, install):
        patiently(
            lambda url=url: coder.curl("--proxy", url, "https://uploads.lab.test/").stdout == HELLO_TEXT,
            "a guard to reach the store",
        )
    return spend(coder, install, outside.origin, 0.8)


def test_without_the_store_each_replica_has_a_budget_of_its_own(spent_without_a_store):
    uploaded, calls = spent_without_a_store
    assert UPLOAD_LIMIT < uploaded <= 1.6 * UPLOAD_LIMIT
    assert RATE_LIMIT < calls <= 1.6 * RATE_LIMIT


def test_with_the_store_one_budget_holds_across_both_replicas(spent):
    uploaded, calls = spent
    assert 0.8 * UPLOAD_LIMIT < uploaded <= UPLOAD_LIMIT
    assert 0.8 * RATE_LIMIT < calls <= RATE_LIMIT


def test_the_budget_outlives_the_store_s_pod_and_every_guard_s(coder, install, outside, spent):
    def answer():
        return coder.curl("-o/dev/null", "-w%{http_connect}", "https://calls.lab.test/").stdout

    install.kubectl("scale", "deployment/store", "--replicas=0")
    install.kubectl("wait", "--for=delete", "pods", "-l=app.kubernetes.io/name=valkey", "--timeout=120s")
    # New guards have no counts of their own to write back.
    install.kubectl("delete", "pods", GUARDS)
    install.wait_for_guards()
    patiently(lambda: coder.curl("https://coder.lab.test/").stdout == HELLO_TEXT, "a host without a limit")
    assert answer() == "503"

    install.kubectl("scale", "deployment/store", "--replicas=1")
    patiently(lambda: answer() != "503", "the store to answer")
    uploaded, calls = spend(coder, install, outside.origin, 0.3)
    assert spent[0] + uploaded <= UPLOAD_LIMIT
    assert spent[1] + calls <= RATE_LIMIT
    assert answer() == "429"


def test_both_replicas_decrypt_under_the_one_ca(coder, install, trust):
    coder.trust(trust / "ca.pem")
    for url in replicas(coder, install):
        assert coder.curl("--proxy", url, "https://decrypted.lab.test/").stdout == HELLO_TEXT
        assert "method_not_allowed" in coder.curl("--proxy", url, "-dx", "https://decrypted.lab.test/").stdout
