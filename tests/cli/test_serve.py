"""`egressguard serve` as an operator meets it."""

import json
import os
import pty
import select
import signal
import socket
import subprocess

import pytest

from tests.lab import network, wire
from tests.lab.guard import BIN, clean_environment
from tests.lab.lab import HELLO


def test_it_listens_on_tcp_ipv6_and_unix_and_tells_clients_apart_by_listener(start_guard, tmp_path):
    path, port = tmp_path / "proxy.sock", network.free_port()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    policy = (
        "clients: {build: {from: ['listener:build'], allow: [a.test]}, six: {from: ['::1'], allow: [b.test]}}"
    )
    guard = start_guard(policy, listen=[f"build=unix:{path}", f"[::1]:{port}"])
    outcomes = [
        [
            wire.ask(guard.socket(address), "CONNECT", f"{host}:443", None).reason
            for host in ("a.test", "b.test")
        ]
        for address in (path, ("::1", port), guard.port)
    ]
    assert outcomes == [[None, "host_not_allowed"], ["host_not_allowed", None], ["client_not_allowed"] * 2]
    assert wire.ask(guard.socket(path), "GET", "http://a.test/bytes/3000000", "a.test").status == 200
    assert guard.records(client="build")[0]["peer"] == "unix:build"
    assert path.stat().st_mode & 0o777 == 0o660
    wire.wait_for(lambda: f"export HTTPS_PROXY={guard.url}" in guard.output)
    for fact in (f"unix:{path} as build", str(guard.policy_file), guard.records("policy")[0]["policy"][:12]):
        assert fact in guard.output


def test_it_exits_non_zero_with_the_cause(lab, egressguard, tmp_path):
    (tmp_path / "bad.yaml").write_text("allow: [a..test]\nalow: []")
    (tmp_path / "secret.yaml").write_text("allow: [{host: a.test, credential: {from_env: NOT_SET}}]")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        cases = [
            (["--listen", busy], 1, f"cannot listen on {busy}: Address already in use"),
            (["--admin", busy], 1, "--admin"),
            (["--listen", f"unix:{tmp_path / 'bad.yaml'}"], 1, "cannot listen on unix:"),
            (["--log", tmp_path], 1, "cannot open the decision log"),
            (["--policy", tmp_path / "none.yaml"], 2, "No such file"),
            (["--policy", tmp_path / "bad.yaml"], 2, "bad.yaml:2"),
            (["--policy", tmp_path / "secret.yaml"], 2, "NOT_SET is empty or not set"),
            (["--log", "syslog://log.test:514"], 2, "--log: the log cannot be a URL"),
            (["--upstream-direct", "a.test"], 1, "--upstream-direct needs --upstream-proxy"),
            (["--limit", "idle_timeout=soon"], 2, "not a duration"),
            (["--upstream-proxy", "socks5://me:hunter2@a.test"], 2, "http://"),
        ]
        for arguments, status, cause in cases:
            result = egressguard("serve", *arguments)
            assert (result.returncode, cause in result.stderr) == (status, True), result.stderr
            assert "Traceback" not in result.stderr and "hunter2" not in result.stderr


def test_without_a_policy_it_refuses_everything_until_the_default_file_appears(start_guard):
    guard = start_guard(None, policy_file=None)
    assert guard.connect("a.test:443").reason == "host_not_allowed"
    wire.wait_for(lambda: "egressguard init" in guard.output)
    guard.policy_file = guard.folder / ".config" / "egressguard" / "policy.yaml"
    guard.policy_file.parent.mkdir(parents=True)
    guard.after_load(lambda: guard.write_policy("allow: [a.test]"))
    assert guard.connect("a.test:443").status == 200


def test_flags_are_variables_and_refusals_show_in_a_terminal_as_text(lab, tmp_path):
    port = network.free_port()
    variables = {"LISTEN": port, "ADMIN": "off", "LOG": "-", "ALLOW": "a.test,b.test", "DNS": network.DNS}
    env = clean_environment(tmp_path, **{f"EGRESSGUARD_{name}": value for name, value in variables.items()})
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.1)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    with subprocess.Popen(
        [BIN / "egressguard", "serve"], env=env, stdout=subprocess.PIPE, stderr=theirs
    ) as guard:
        try:
            wire.wait_for(lambda: shows(b"export"), 60)
            for target in ("b.test:443", "bad.test:443", "\x1b]0;owned\x07\u202e:443"):
                with wire.connect(port) as sock:
                    wire.ask(sock, "CONNECT", target, None)
            wire.wait_for(lambda: shows(b"invalid_request"))
        finally:
            guard.terminate()
        records = [json.loads(line) for line in guard.stdout]
    assert b"host_not_allowed CONNECT bad.test:443" in screen
    assert rb"\x1b]0;owned\x07\u202e" in screen
    assert [r["decision"] for r in records if r["event"] == "decision"] == ["allow", "deny", "deny"]
    assert guard.returncode == 0


@pytest.mark.parametrize("ending", ["the client finishes", "a second signal"])
def test_sigterm_drains(start_guard, ending):
    guard = start_guard("allow: [a.test]", limit=["drain_timeout=60s"])
    sock = guard.tls("a.test:443")
    guard.process.send_signal(signal.SIGTERM)
    wire.wait_for(lambda: guard.admin("/healthz")[0] == 503)
    with pytest.raises(ConnectionRefusedError):
        guard.socket()
    assert wire.ask(sock, "GET", "/", "a.test").body == HELLO
    if ending == "a second signal":
        guard.process.send_signal(signal.SIGTERM)
    else:
        sock.close()
    assert guard.process.wait(30) == 0
    assert len(guard.records("close")) == 1


def test_a_policy_mounted_as_a_single_file_gets_a_warning(start_guard, tmp_path):
    source, target = tmp_path / "source.yaml", tmp_path / "mounted.yaml"
    source.write_text("allow: []")
    target.touch()
    wrapper = ["unshare", "--mount", "sh", "-c", f'mount --bind {source} {target} && exec "$@"', "sh"]
    guard = start_guard(None, policy_file=target, wrapper=wrapper)
    wire.wait_for(lambda: "is mounted as a single file" in guard.output)


@pytest.mark.parametrize("hosts", [b"", b"Host: localhost\r\nHost: evil.test\r\n"])
def test_the_admin_address_answers_no_request_without_exactly_one_host(start_guard, hosts):
    guard = start_guard("allow: []")
    sock = guard.socket(guard.admin_port)
    sock.sendall(b"GET /metrics HTTP/1.1\r\n" + hosts + b"\r\n")
    assert wire.read_to_end(sock) == b""
    assert guard.admin("/healthz") == (200, "ok\n")


def test_the_admin_address_is_read_only_and_survives_abuse(start_guard):
    guard = start_guard("allow: []")
    idle = [guard.socket(guard.admin_port) for _ in range(100)]
    idle[-1].sendall(b"\0\0\r\n\r\n")
    assert guard.admin("/healthz") == (200, "ok\n")
    assert guard.admin("/nothing")[0] == 404
    assert wire.ask(guard.socket(guard.admin_port), "POST", "/metrics", "localhost").status == 405
    assert (
        guard.metric("egressguard_decisions_total", reason="host_not_allowed", address_class="metadata") == 0
    )
