"""`relay --guard --token-file`, as in a pod."""

import hashlib
import subprocess
from pathlib import Path

import pytest

from egressguard.guest.relay.main import main
from egressguard.tools.export import export
from tests.lab import network, programs, wire
from tests.lab.guard import BIN, clean_environment
from tests.lab.lab import HELLO


def client(name):
    digest = hashlib.sha256(f"{name}-token".encode()).hexdigest()
    return f"{name}: {{token_sha256: {digest}, allow: [{name}.test, 'http://{name}.test']}}"


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(f"clients: {{{client('a')}, {client('b')}}}")


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_text("a-token")
    return tmp_path / "token"


@pytest.fixture
def port(lab, guard, token):
    port = network.free_port()
    command = [BIN / "egressguard", "relay", f"--guard=127.0.0.1:{guard.port}", f"--token-file={token}"]
    with subprocess.Popen([*command, f"--listen=127.0.0.1:{port}"]) as process:
        try:
            wire.wait_for(lambda: f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text())
            yield port
        finally:
            process.terminate()


def status(port, host, headers=None):
    with wire.connect(port) as sock:
        return wire.ask(sock, "GET", f"http://{host}/", host, headers).status


def test_each_request_of_a_client_that_keeps_connections_has_the_token(lab, port, tmp_path):
    urls = ["http://a.test/", "http://a.test/", "https://a.test/", "https://a.test/"]
    options = ["-sS", "--proxy", f"127.0.0.1:{port}", "--cacert", lab.pki.file, "--data", "x" * 100_000]
    result = programs.run(programs.need("curl"), *options, *urls, env=clean_environment(tmp_path))
    assert (result.stdout, result.stderr) == (HELLO.decode() * 4, "")
    assert [request.body_size for request in lab.origin.requests] == [100_000] * 4
    assert not any("Proxy-Authorization" in request.headers for request in lab.origin.requests)


def test_a_new_token_counts_at_once_and_the_last_stands_in_for_a_broken_file(port, token):
    assert (status(port, "a.test"), status(port, "b.test")) == (200, 403)
    token.write_text("\ufeffb-token\r\n")
    assert (status(port, "a.test"), status(port, "b.test")) == (403, 200)
    token.write_text("")
    assert status(port, "b.test") == 200
    token.unlink()
    assert status(port, "b.test") == 200


def test_the_client_s_own_login_is_replaced(port):
    assert status(port, "a.test", {"proxy-authorization": "Basic eDp5"}) == 200


def test_a_request_for_the_loopback_is_the_guards_to_judge(port):
    """`run --guard` uses the same code outside the sandbox, where the loopback is the host's."""
    assert status(port, f"127.0.0.1:{network.free_port()}") == 403


def test_a_head_in_pieces_and_a_websocket_get_through(port):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    with wire.connect(port) as sock:
        for byte in wire.head("GET", "http://a.test/websocket", "a.test", upgrade):
            sock.sendall(bytes([byte]))
        assert b" 101 " in wire.read_until(sock, b"\r\n\r\n")
        sock.sendall(b"ping")
        assert wire.read_exactly(sock, 4) == b"ping"


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"\x05\x01\x02", b"\x05"),
        (b"GET http://a.test/ HTTP/1.1\n\n", b"HTTP/1.1 4"),
        (b"GET http://a.test/ HTTP/1.1\r\nHost: a.test\n\r\n", b"HTTP/1.1 4"),
    ],
)
def test_what_cannot_take_the_token_is_left_for_the_guard_to_answer(port, sent, answer):
    with wire.connect(port) as sock:
        sock.sendall(sent)
        assert wire.read_exactly(sock, len(answer)) == answer


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n", "must hold one token"),
        (b"token: s3cret", "must hold one token"),
        ("s3cret".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_token_file_stops_the_start_and_is_not_shown(egressguard, tmp_path, content, cause):
    if content:
        (tmp_path / "token").write_bytes(content)
    result = egressguard("relay", "--guard=127.0.0.1:9", f"--token-file={tmp_path}/token")
    assert result.returncode == 2
    assert cause in result.stderr
    assert "s3cret" not in result.stderr


def test_the_guard_is_given_by_address(capsys):
    with pytest.raises(SystemExit):
        main(export, ["--guard=guard.egressguard:3128"])
    assert "is not an IP address" in capsys.readouterr().err
