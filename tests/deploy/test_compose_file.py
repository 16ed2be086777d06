"""What can be told of the Compose stack without an engine. tests/docker runs it."""

import pytest
import yaml

from egressguard.config.trust import SANDBOX_FOLDER
from egressguard.config.variables import DEFAULT_PROXY, client_variables
from tests.lab.guard import ROOT

FOLDER = ROOT / "docker"
SERVICES = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]


def test_the_agent_s_variables_are_the_table_of_env():
    lines = (FOLDER / SERVICES["agent"]["env_file"]).read_text().splitlines()
    table = client_variables(DEFAULT_PROXY, SANDBOX_FOLDER)
    # Capture carries Java's connections, so it needs only the store.
    table["JAVA_TOOL_OPTIONS"] = table["JAVA_TOOL_OPTIONS"].split()[-1]
    assert [line for line in lines if not line.startswith("#")] == [f"{k}={v}" for k, v in table.items()]


def test_ports_are_published_on_the_host_s_loopback_alone():
    published = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert published == {
        "guard": ["127.0.0.1:9750:9750"],
        "publish": ["127.0.0.1:${AGENT_PORT:-3000}:3000"],
        "prometheus": ["127.0.0.1:9090:9090"],
    }


def test_the_agent_shares_a_namespace_without_a_network():
    modes = [SERVICES[name]["network_mode"] for name in ("agent", "relay", "network")]
    assert modes == ["service:network", "service:network", "none"]


def test_the_agent_gains_no_capability_and_nothing_of_the_guard_s_image():
    assert not {"cap_add", "privileged"} & SERVICES["agent"].keys()
    assert SERVICES["network"]["image"] == SERVICES["agent"]["image"]


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("${GUARD_FOLDER:-.}/policy", ["guard"]),
        ("${GUARD_FOLDER:-.}/keys", ["setup"]),
        ("state", ["guard", "setup"]),
        ("socket", ["relay", "guard"]),
    ],
)
def test_the_agent_gets_no_policy_key_or_socket(source, allowed):
    mounts = [(name, volume) for name, each in SERVICES.items() for volume in each.get("volumes", ())]
    holders = [name for name, volume in mounts if volume.startswith(f"{source}:")]
    assert holders == allowed


def test_the_starting_policy_is_valid(egressguard):
    result = egressguard("check", "--strict", "--policy", FOLDER / "policy" / "policy.yaml")
    assert result.returncode == 0, result.stdout + result.stderr
