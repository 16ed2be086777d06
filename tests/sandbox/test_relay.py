import hashlib
import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from egressguard.guest.relay import capture, links, loop
from egressguard.guest.relay.main import main
from egressguard.tools.export import export
from tests.lab import network, programs, servers, wire
from tests.lab.guard import BIN, clean_environment
from tests.lab.lab import HELLO
from tests.lab.origin import BLOCK

TOKEN = "s3cret/with:marks"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The exported file. No site-packages, so an import of anything but the standard library would fail."""
    path = tmp_path_factory.mktemp("export") / "relay"
    export("relay", str(path))
    return [sys.executable, "-I", "-S", path]


@pytest.fixture
def start_relay(lab, alone):
    processes = []

    def start(path, command=alone):
        def listening():
            assert process.poll() is None
            return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()

        port = network.free_port()
        process = subprocess.Popen([*command, "--socket", path, "--listen", f"127.0.0.1:{port}"])
        processes.append(process)
        wire.wait_for(listening, what="the relay to listen")
        process.port = port
        return process

    yield start
    for process in processes:
        process.terminate()
        assert process.wait(20) == 0


@pytest.fixture
def place(tmp_path_factory):
    """A socket's path, short enough to bind."""
    return tmp_path_factory.mktemp("r") / "s"


def listen(path, backlog=128):
    listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=backlog)
    listener.settimeout(20)
    return listener


def accept(listener):
    sock = listener.accept()[0]
    sock.settimeout(20)
    return sock


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


@pytest.fixture
def pair(start_relay, place):
    """A client's socket and the guard's end of it. Afterwards the relay must hold neither."""
    process = start_relay(place)
    idle = descriptors(process)
    with listen(place) as listener, wire.connect(process.port) as client, accept(listener) as guard:
        yield client, guard
    wire.wait_for(lambda: descriptors(process) == idle, what="the relay to close both")


def test_it_reaches_the_guard_and_outlives_its_restart(start_guard, start_relay, place):
    def fetch(host):
        with wire.connect(port) as sock:
            return wire.ask(sock, "GET", f"http://{host}/", host)

    guard = start_guard("allow: [a.test]", listen=f"unix:{place}")
    port = start_relay(place, [BIN / "egressguard", "relay"]).port
    assert fetch("a.test").body == HELLO
    assert fetch("b.test").outcome == (403, "host_not_allowed")
    guard.stop()
    guard.start()
    assert fetch("a.test").body == HELLO


def test_a_guard_that_is_down_gives_a_503_even_to_an_upload(start_relay, place):
    process = start_relay(place)
    idle = descriptors(process)
    with wire.connect(process.port) as sock:
        reply = wire.ask(sock, "POST", "http://a.test/", "a.test", body=BLOCK * 16)
    assert reply.outcome == (503, None)
    assert reply.phrase == f"guard_unavailable: cannot reach {place} (No such file or directory)"
    assert b"not a refusal by policy" in reply.body
    wire.wait_for(lambda: descriptors(process) == idle)


def test_a_connection_waits_for_a_guard_that_is_starting(start_relay, place):
    with wire.connect(start_relay(place).port) as client:
        client.sendall(b"early")
        with listen(place) as listener, accept(listener) as guard:
            assert wire.read_exactly(guard, 5) == b"early"


@pytest.mark.parametrize("order", [1, -1], ids=["client first", "guard first"])
def test_a_half_close_leaves_the_other_direction_open(pair, order):
    first, second = pair[::order]
    first.sendall(b"question")
    first.shutdown(socket.SHUT_WR)
    assert wire.read_to_end(second) == b"question"
    second.sendall(b"answer")
    second.shutdown(socket.SHUT_WR)
    assert wire.read_to_end(first) == b"answer"


@pytest.mark.parametrize("order", [1, -1], ids=["up", "down"])
def test_a_slow_reader_holds_the_writer_back_and_loses_nothing(pair, order):
    writer, reader = pair[::order]
    sent, digest = 0, hashlib.sha256()
    writer.settimeout(0.2)
    with suppress(TimeoutError):
        while True:
            size = writer.send(BLOCK)
            digest.update(BLOCK[:size])
            sent += size
            assert sent < 100e6, "the relay holds whatever it is sent"
    reader.sendall(b"back")
    writer.settimeout(20)
    assert wire.read_exactly(writer, 4) == b"back"
    writer.shutdown(socket.SHUT_WR)
    assert hashlib.sha256(wire.read_to_end(reader)).digest() == digest.digest()


def test_an_early_answer_reaches_a_client_that_is_still_sending(pair):
    client, guard = pair
    guard.sendall(b"refused")
    guard.close()
    client.sendall(BLOCK * 16)
    assert wire.read_to_end(client) == b"refused"


def test_a_broken_guard_connection_does_not_look_like_a_clean_end(pair):
    client, guard = pair
    client.sendall(b"unread")
    guard.recv(1, socket.MSG_PEEK)
    guard.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_where_no_half_close_is_passed_on_clients_that_left_free_their_slots(lab, place, monkeypatch):
    """As on Firecracker's vsock: the guard's end stays open, since it never learns of the client's end."""

    def is_closed(sock):
        poll = select.poll()
        poll.register(sock, 0)
        return bool(poll.poll(0))

    relay, listener = links.Relay(str(place)), loop.listen_on("127.0.0.1", 0)
    relay.passes_half_close = False
    relay.serve(listener, relay.pass_on)
    threading.Thread(target=relay.run, daemon=True).start()
    with listen(place) as server, ExitStack() as stack:
        held = []
        for _ in range(100):
            client = stack.enter_context(wire.connect(listener.getsockname()[1]))
            client.shutdown(socket.SHUT_WR)
            held.append(stack.enter_context(accept(server)))
        wire.wait_for(lambda: sum(not is_closed(sock) for sock in held) <= 64, 5)
        held[-1].sendall(b"late answer")
        assert wire.read_exactly(client, 11) == b"late answer"
        monkeypatch.setattr(links, "_HALF_CLOSED_SECONDS", 0)
        wire.wait_for(lambda: all(map(is_closed, held)))


@pytest.fixture
def tunnel(lab, place):
    """A client of a forwarded port, and the guard's end, which has heard the CONNECT and not yet answered."""
    relay, port = links.Relay(str(place)), network.free_port()
    capture.forward(relay, port)
    threading.Thread(target=relay.run, daemon=True).start()
    with listen(place) as listener, wire.connect(port) as client, accept(listener) as guard:
        assert wire.read_until(guard, b"\r\n\r\n").startswith(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n" % port)
        yield client, guard


@pytest.mark.parametrize("early", [b"", b"question", BLOCK[1:100_000]], ids=["none", "some", "much"])
def test_what_a_captured_client_sends_early_and_its_half_close_follow_the_answer(tunnel, early):
    client, guard = tunnel
    client.sendall(early)
    client.shutdown(socket.SHUT_WR)
    assert select.select([guard], [], [], 0.2)[0] == []
    guard.sendall(b"HTTP/1.1 200 OK\r\n\r\nbanner")
    assert wire.read_to_end(guard) == early
    guard.close()
    assert wire.read_to_end(client) == b"banner"


@pytest.mark.parametrize("early", [b"\x16\x03\x01", b"GET / HTTP/1.1\r\n"])
def test_the_guard_learns_that_a_waiting_client_has_left(tunnel, early, monkeypatch):
    monkeypatch.setattr(capture, "_HALF_CLOSED_SECONDS", 0.1)
    client, guard = tunnel
    client.sendall(early)
    client.close()
    assert wire.read_to_end(guard) == b""


def test_a_command_starts_once_the_relay_listens_and_the_relay_ends_with_it(start_guard, egressguard, place):
    def relayed(*command):
        return egressguard("relay", "--socket", place, "--listen", f"127.0.0.1:{port}", "--", *command)

    def is_free():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    start_guard("allow: [a.test]", listen=f"unix:{place}")
    port = network.free_port()
    done = relayed("sh", "-c", f'curl -sS -x 127.0.0.1:{port} a.test; echo "$@"; exit 3', "-", "--", "-h")
    assert (done.returncode, done.stdout, done.stderr) == (3, f"{HELLO.decode()}-- -h\n", "")
    wire.wait_for(is_free, what="the relay to end")
    done = relayed("no-such-program")
    assert done.returncode == 127
    assert "cannot run no-such-program" in done.stderr


def echo_all(listener, count):
    for _ in range(count):
        threading.Thread(target=echo_one, args=(accept(listener),), daemon=True).start()


def echo_one(sock):
    with sock:
        servers.echo(sock)


def test_many_connections_at_once_stay_apart(start_relay, place):
    port = start_relay(place).port
    with listen(place, 512) as listener, ExitStack() as stack:
        threading.Thread(target=echo_all, args=(listener, 300), daemon=True).start()
        clients = [stack.enter_context(wire.connect(port)) for _ in range(300)]
        for number, client in enumerate(clients):
            client.sendall(b"%03d" % number)
        assert [int(wire.read_exactly(client, 3)) for client in clients] == list(range(300))


@pytest.mark.parametrize("limit", [20, 21])
def test_at_the_file_limit_clients_wait_their_turn(start_relay, alone, place, limit):
    port = start_relay(place, [programs.need("prlimit"), f"--nofile={limit}", *alone]).port
    with listen(place) as listener:
        threading.Thread(target=echo_all, args=(listener, 30), daemon=True).start()
        for client in [wire.connect(port) for _ in range(30)]:
            with client:
                client.sendall(b"ping")
                assert wire.read_exactly(client, 4) == b"ping"


@pytest.fixture(scope="module")
def ssh_guard(start_module_guard):
    return start_module_guard(
        f"""
        clients:
          agent:
            token_sha256: {hashlib.sha256(TOKEN.encode()).hexdigest()}
            allow:
              - {{host: git.test, ports: [22], protocol: tcp}}
              - {{host: "{network.PUBLIC_V6}", ports: [22], protocol: tcp}}
        """
    )


def with_token(guard):
    return f"http://agent:s3cret%2Fwith%3Amarks@127.0.0.1:{guard.port}"


@pytest.fixture
def stdio(alone):
    def run(target, proxy, **options):
        return programs.run(*alone, "--stdio", target, env={"https_proxy": proxy}, **options)

    return run


@pytest.mark.parametrize(("host", "address"), [("git.test", network.PUBLIC), (network.PUBLIC_V6,) * 2])
def test_stdio_carries_both_ways_with_the_token(lab, ssh_guard, stdio, host, address):
    def count(sock):
        sock.sendall(b"banner ")
        sock.sendall(b"%d" % len(wire.read_to_end(sock)))

    lab.serve(count, address, 22)
    result = stdio(f"{host}:22", with_token(ssh_guard), input="x" * 1_000_000)
    assert (result.returncode, result.stdout, result.stderr) == (0, "banner 1000000", "")


def test_ssh_hears_the_banner_and_is_told_of_a_refusal(lab, ssh_guard, tmp_path):
    def greet(sock):
        sock.sendall(b"SSH-2.0-LabServer\r\n")
        heard.append(wire.read_until(sock, b"\n"))

    def ssh(host):
        option = "ProxyCommand=egressguard relay --stdio %h:%p"
        environment = clean_environment(tmp_path, HTTPS_PROXY=with_token(ssh_guard))
        return programs.run(programs.need("ssh"), "-vF", "/dev/null", "-o", option, host, env=environment)

    heard = []
    server = lab.serve(greet, port=22)
    assert "remote software version LabServer" in ssh("git.test").stderr
    assert heard[0].startswith(b"SSH-2.0-OpenSSH")
    assert "403 host_not_allowed: other.test:22 is not in the egress policy" in ssh("other.test").stderr
    assert len(server.connections) == 1


def test_stdio_says_what_went_wrong(lab, ssh_guard, stdio):
    for proxy, status, words in [
        (ssh_guard.url, 1, "407 authentication_required"),
        (f"127.0.0.1:{network.free_port()}", 1, "Connection refused"),
        ("", 2, "HTTPS_PROXY is not set"),
        ("socks5://me:s3cret@127.0.0.1:1", 2, "https_proxy is not a URL like"),
        ("http://me:s3cret@[", 2, "https_proxy is not a URL like"),
    ]:
        result = stdio("git.test:22", proxy)
        assert (result.returncode, result.stdout) == (status, "")
        assert words in result.stderr
        assert "s3cret" not in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--stdio", "git.test"],
        ["--stdio", "git.test:22\r\nX: 1"],
        ["--stdio", "a..b:22"],
        ["--stdio", "git.test:22", "--listen", "127.0.0.1:1"],
        ["--listen", "127.0.0.1:70000"],
        ["--vsock", "-1"],
        ["--"],
        ["--stdio", "git.test:22", "--", "true"],
        ["--capture-range", "28.0.0.0/8"],
        ["--capture", "--capture-range", "127.0.0.0/8"],
        ["--capture", "--listen", "0.0.0.0:3128"],
        ["--vsock", "1", "--socket", "s"],
    ],
)
def test_wrong_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(export, arguments)
    assert "error: " in capsys.readouterr().err


def test_a_port_in_use_is_named(start_relay, alone, place):
    port = start_relay(place).port
    result = programs.run(*alone, "--listen", f"127.0.0.1:{port}", env={})
    assert result.returncode == 2
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in result.stderr


@pytest.mark.parametrize("command", ["relay", "verify"])
def test_export_writes_through_no_link(egressguard, tmp_path, command):
    (tmp_path / "policy").write_text("kept")
    (tmp_path / "copy").symlink_to(tmp_path / "policy")
    assert egressguard(command, "--export", tmp_path / "copy").returncode == 0
    assert (tmp_path / "policy").read_text() == "kept"


def test_export_writes_a_program(egressguard, tmp_path):
    assert egressguard("relay", "--export", tmp_path / "copy").returncode == 0
    assert "--vsock PORT" in programs.run(tmp_path / "copy", "--help", env=clean_environment(tmp_path)).stdout
