"""The relay's --publish and --canary."""

import os
import socket
import subprocess

import pytest

from tests.lab import network, wire
from tests.lab.guard import BIN


@pytest.fixture
def relay(lab):
    return [BIN / "egressguard", "relay", "--listen", f"127.0.0.1:{network.free_port()}"]


@pytest.mark.parametrize(("address", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)])
def test_a_published_socket_leads_to_the_loopback(relay, tmp_path_factory, address, family):
    path = str(tmp_path_factory.mktemp("r") / "s")
    socket.create_server(path, family=socket.AF_UNIX).close()
    server = socket.create_server((address, 0), family=family)
    server.settimeout(20)
    command = [*relay, "--publish", f"{path}:{server.getsockname()[1]}", "--", "cat"]
    with server, subprocess.Popen(command, stdin=subprocess.PIPE), socket.socket(socket.AF_UNIX) as client:
        wire.wait_for(lambda: client.connect_ex(path) == 0, what="the relay to replace the old socket")
        client.sendall(b"hello")
        with server.accept()[0] as accepted:
            assert accepted.recv(5) == b"hello"
        assert os.stat(path).st_mode & 0o777 == 0o660


def test_publishing_replaces_no_file(relay, tmp_path):
    (tmp_path / "notes").write_text("mine")
    result = subprocess.run([*relay, "--publish", "notes:3000"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "cannot listen on notes" in result.stderr
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_command_starts_only_once_the_canary_is_out_of_reach(relay):
    with socket.create_server(("127.0.0.1", 0)) as canary:
        command = [*relay, "--canary", f"127.0.0.1:{canary.getsockname()[1]}", "--", "echo", "started"]
        refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "") and "the network is not closed" in refused.stderr
    assert subprocess.run(command, capture_output=True, text=True).stdout == "started\n"
