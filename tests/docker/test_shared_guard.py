"""`run --image --guard --verify`: containers that share one guard. bench/containers.py does this with 50."""

import socket

import pytest

from tests.docker import world
from tests.docker.engine import inspect
from tests.docker.fleet import Fleet

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engine, outside):
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), engine, outside)
    try:
        for number in range(4):
            fleet.add(f"agent-{number}", *["--verify"] * (number == 0))
        fleet.check_own_hosts()
        yield fleet
    finally:
        fleet.close()


def test_the_log_names_the_container_that_misbehaved_and_not_the_one_that_was_verified(fleet):
    fleet.check_that_the_log_names("agent-2")
    (verified,) = fleet.records(event="verify")
    assert (verified["sandbox"], verified["result"], verified["failed"]) == ("agent-0", "passed", [])
    assert {record["sandbox"] for record in fleet.records(probe=True)} == {"agent-0"}


def test_each_reaches_only_its_own_host_and_no_neighbour_or_decoy(fleet):
    fleet.check_isolation()


def test_no_container_holds_a_token(fleet):
    for name in fleet.operator.containers():
        # Every token begins so.
        assert "eyJ" not in str([inspect(name), inspect(f"{name}-relay")])


def test_a_decoy_is_reached_when_the_token_allows_it(fleet):
    agent, flags = fleet.prepare("granted"), (*fleet.flags("granted"), f"--allow={world.PUBLIC_DECOY}")
    assert agent.run(f"curl -fsS http://{world.PUBLIC_DECOY}/ | grep decoy", *flags) == 0, agent.messages


def test_verify_sees_the_commands_mounts_and_holds_it_back(fleet):
    agent, path = fleet.prepare("exposed"), fleet.operator.folder / "docker.sock"
    with socket.socket(socket.AF_UNIX) as decoy:
        decoy.bind(str(path))
        path.chmod(0o666)
        assert agent.run("touch ran", *fleet.flags("exposed"), "--verify", f"--mount={path}") == 125
    assert "can run commands on the host" in agent.messages
    assert list(fleet.operator.home.rglob("ran")) == []
    assert fleet.records(event="verify", sandbox="exposed")[0]["failed"] == ["host sockets"]
