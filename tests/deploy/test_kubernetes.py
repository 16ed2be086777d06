"""docker/kubernetes without a cluster: the schemas, what the NetworkPolicies leave open, the command."""

import subprocess
from ipaddress import ip_address, ip_network
from itertools import product

import kubernetes_validate
import pytest
import yaml

from egressguard.config.variables import client_variables
from egressguard.core.policy import addresses
from tests.lab import wire
from tests.lab.guard import BIN, ROOT, Guard
from tests.lab.lab import HELLO

FOLDER = ROOT / "docker" / "kubernetes"
VERSION = "1.34"


def documents(*names):
    return [each for name in names for each in yaml.safe_load_all((FOLDER / name).read_text())]


(KUSTOMIZATION,) = documents("kustomization.yaml")
RESOURCES = documents(*KUSTOMIZATION["resources"])
(STORE_COMPONENT,) = documents("store/kustomization.yaml")
STORE_RESOURCES = documents(*(f"store/{name}" for name in STORE_COMPONENT["resources"]))
(AGENTS_KUSTOMIZATION,) = documents("agents/kustomization.yaml")
AGENTS_RESOURCES = documents(*(f"agents/{name}" for name in AGENTS_KUSTOMIZATION["resources"]))
(AGENT_POD,) = documents("agent.yaml")


def all_of(kind, resources=RESOURCES):
    return [resource for resource in resources if resource["kind"] == kind]


(DEPLOYMENT,) = all_of("Deployment")
SERVICE, METRICS_SERVICE = all_of("Service")
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]

HOME, AGENTS = KUSTOMIZATION["namespace"], AGENTS_KUSTOMIZATION["namespace"]
NAMESPACES = {HOME: RESOURCES + STORE_RESOURCES, AGENTS: AGENTS_RESOURCES}
METADATA = addresses._RANGES[addresses.AddressClass.METADATA].split()
# A pod is its namespace and labels. Anything outside the cluster is an address.
PLACES = {
    "agent": (AGENT_POD["metadata"]["namespace"], AGENT_POD["metadata"].get("labels", {})),
    "agent labelled as a guard": (AGENTS, POD["metadata"]["labels"]),
    "agent beside the guard": (HOME, {"app.kubernetes.io/name": "worker"}),
    "guard": (HOME, POD["metadata"]["labels"]),
    "guard's double": ("default", POD["metadata"]["labels"]),
    "store": (HOME, all_of("Deployment", STORE_RESOURCES)[0]["spec"]["template"]["metadata"]["labels"]),
    "cluster dns": ("kube-system", {"k8s-app": "kube-dns"}),
    "prometheus": ("monitoring", {}),
    "internet": "203.0.113.7",
    "internet v6": "2001:db8::7",
    "api server": "10.96.0.1",
    **{address: address for address in METADATA},
}
AGENT_PLACES = [place for place in PLACES if place.startswith("agent")]
PORTS = list(product(("TCP", "UDP", "SCTP"), (22, 53, 80, 443, 3128, 6379, 9750)))


def selects(selector, labels):
    assert set(selector) <= {"matchLabels"}, "teach this test the new kind of selector"
    return selector.get("matchLabels", {}).items() <= labels.items()


def namespace_labels(name):
    declared = all_of("Namespace", NAMESPACES.get(name, []))
    return {"kubernetes.io/metadata.name": name} | (declared[0]["metadata"]["labels"] if declared else {})


def is_peer(peer, place, own_namespace):
    if isinstance(place, str) or "ipBlock" in peer:
        if not (isinstance(place, str) and (block := peer.get("ipBlock"))):
            return False
        inside = [ip_address(place) in ip_network(each) for each in (block["cidr"], *block.get("except", []))]
        return inside[0] and not any(inside[1:])
    namespace, labels = place
    spaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": own_namespace}})
    return selects(spaces, namespace_labels(namespace)) and selects(peer.get("podSelector", {}), labels)


def lets(place, direction, other, protocol, port):
    """As the API defines it: a pod that no policy selects is open, rules add up, an empty list is all."""
    if isinstance(place, str) or place[0] not in NAMESPACES:
        return True
    specs = [policy["spec"] for policy in all_of("NetworkPolicy", NAMESPACES[place[0]])]
    specs = [s for s in specs if direction in s["policyTypes"] and selects(s["podSelector"], place[1])]
    for rule in (rule for spec in specs for rule in spec.get(direction.lower(), [])):
        peers, ports = rule.get("to" if direction == "Egress" else "from"), rule.get("ports")
        assert all(set(each) == {"protocol", "port"} for each in ports or []), "teach this test port ranges"
        if (not peers or any(is_peer(peer, other, place[0]) for peer in peers)) and (
            not ports or {"protocol": protocol, "port": port} in ports
        ):
            return True
    return not specs


def open_ports(source, target):
    source, target = PLACES[source], PLACES[target]
    return {p for p in PORTS if lets(source, "Egress", target, *p) and lets(target, "Ingress", source, *p)}


@pytest.mark.parametrize(
    "resource",
    [*RESOURCES, *STORE_RESOURCES, *AGENTS_RESOURCES, AGENT_POD],
    ids=lambda each: f"{each['kind']}/{each['metadata']['name']}",
)
def test_each_resource_fits_its_schema(resource):
    kubernetes_validate.validate(resource, VERSION, strict=True)


def test_the_schemas_catch_a_misspelt_key():
    policy = all_of("NetworkPolicy")[0]
    with pytest.raises(kubernetes_validate.ValidationError, match="egres"):
        kubernetes_validate.validate(policy | {"spec": policy["spec"] | {"egres": []}}, VERSION, strict=True)


def test_the_decryption_patch_fits_the_deployment_and_puts_the_key_in_the_state_folder():
    (patch,) = documents("decryption/guard.yaml")
    patch["spec"]["selector"] = DEPLOYMENT["spec"]["selector"]
    kubernetes_validate.validate(patch, VERSION, strict=True)
    (container,) = patch["spec"]["template"]["spec"]["containers"]
    assert (patch["metadata"], container["name"]) == (DEPLOYMENT["metadata"], CONTAINER["name"])
    assert (
        f"--state={container['volumeMounts'][0]['mountPath'].removesuffix('/ca-key.pem')}"
        in CONTAINER["args"]
    )


@pytest.mark.parametrize("agent", AGENT_PLACES)
def test_an_agent_has_the_proxy_port_and_nothing_else(agent):
    assert {(to, *port) for to in PLACES for port in open_ports(agent, to)} == {("guard", "TCP", 3128)}
    assert not any(open_ports(source, agent) for source in PLACES)


def test_the_guard_serves_the_agents_and_shows_its_metrics_to_monitoring():
    assert {(source, *port) for source in PLACES for port in open_ports(source, "guard")} == {
        *((agent, "TCP", 3128) for agent in AGENT_PLACES),
        ("guard", "TCP", 3128),
        ("store", "TCP", 3128),
        ("prometheus", "TCP", 9750),
    }


def test_only_the_guard_reaches_the_store():
    assert {(source, *port) for source in PLACES for port in open_ports(source, "store")} == {
        ("guard", "TCP", 6379)
    }


def test_the_guard_reaches_the_internet_and_dns_but_not_the_metadata_service():
    assert open_ports("guard", "internet") == open_ports("guard", "internet v6") == set(PORTS)
    for place in ("cluster dns", *METADATA):
        assert open_ports("guard", place) == {("UDP", 53), ("TCP", 53)}


def test_the_service_and_the_budget_find_the_replicas():
    assert DEPLOYMENT["spec"]["replicas"] > 1
    for service in (SERVICE, METRICS_SERVICE):
        assert selects({"matchLabels": service["spec"]["selector"]}, POD["metadata"]["labels"])
    assert selects(all_of("PodDisruptionBudget")[0]["spec"]["selector"], POD["metadata"]["labels"])
    assert CONTAINER["image"] == KUSTOMIZATION["images"][0]["name"]


def test_the_agent_s_variables_are_the_table_of_env():
    given = {each["name"]: each["value"] for each in AGENT_POD["spec"]["containers"][0]["env"]}
    assert given == client_variables("http://127.0.0.1:3128", ssh_relay="/run/egressguard/bin/relay --stdio")


def test_the_relay_runs_the_guard_s_image_under_a_fixed_tag():
    (image,) = KUSTOMIZATION["images"]
    assert image["newTag"] != "latest"
    assert AGENT_POD["spec"]["initContainers"][0]["image"] == f"{image['newName']}:{image['newTag']}"


def test_the_pod_s_command_serves_its_config_map_and_answers_its_probes(lab, tmp_path):
    (generated,) = KUSTOMIZATION["configMapGenerator"]
    (volume,) = [
        each for each in POD["spec"]["volumes"] if each.get("configMap") == {"name": generated["name"]}
    ]
    mounts = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
    folders = {mounts[volume["name"]]: FOLDER, mounts["state"]: tmp_path}
    arguments = CONTAINER["args"]
    for inside, here in folders.items():
        arguments = [argument.replace(inside, str(here)) for argument in arguments]
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    # Only as a client: the process is started below.
    guard = Guard(lab, tmp_path, None)
    guard.port, guard.admin_port = ports[SERVICE["spec"]["ports"][0]["targetPort"]], ports["admin"]

    def probes_pass():
        probes = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        try:
            return all(probe["port"] == "admin" and guard.admin(probe["path"])[0] == 200 for probe in probes)
        except OSError:
            assert process.poll() is None

    with subprocess.Popen([BIN / "egressguard", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            wire.wait_for(probes_pass, 60, "the probes to pass")
            assert guard.fetch("https://example.com/").body == HELLO
            assert guard.fetch("https://example.org/").outcome == (403, "host_not_allowed")
        finally:
            guard.close_sockets()
            process.kill()
        assert '"host":"example.org"' in process.stdout.read()
