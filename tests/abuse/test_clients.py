"""Clients that drip, flood, stall or take every connection."""

import hashlib
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import dns_server, servers, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

PORT = 7003
POLICY = f'allow: [good.test, "*.example.com", {{host: raw.test, ports: [{PORT}], protocol: tcp}}]'


def all_gone(guard, but=3):
    return wire.wait_for(lambda: guard.metric("egressguard_open_connections") <= but, 30)


def test_thousands_of_clients_that_never_finish_are_timed_out(start_guard, bystander, lab):
    lab.serve(lambda connection: connection.recv(1), port=PORT)
    guard = start_guard(POLICY, limit=["head_timeout=3s"])
    hello = wire.real_hello("raw.test")
    starts = [b"", b"CONNECT good.te", b"GET http://good.test/ HTTP/1.1\r\nA: ", b"\x05\xff"] * 500
    starts += [wire.head("CONNECT", f"raw.test:{PORT}", None) + hello[:50]] * 200
    with bystander(guard) as is_served:
        socks = []
        for start in starts:
            socks.append(guard.socket())
            socks[-1].sendall(start)
        assert is_served()
        for sock in socks[1::4] + socks[2::4]:
            with suppress(OSError):
                sock.sendall(b"a")
        for sock in socks:
            wire.read_to_end(sock)
    wire.wait_for(
        lambda: sum(each.get("count", 1) for each in guard.records(reason="invalid_request")) == len(starts)
    )


@pytest.mark.parametrize("carrier", CARRIERS)
def test_endless_input_is_cut_and_never_stored(start_guard, bystander, lab, carrier):
    def endless_head(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\nA: ")
        while True:
            connection.sendall(b"a" * 65536)

    port = lab.serve(endless_head).port
    guard = start_guard(POLICY, carrier, allow=[f"good.test:{port}"])
    get = wire.head("GET", "http://good.test/", "good.test")
    starts = {
        get[:-2] + b"A: ": b"431",
        get + get[:-2] + b"A: ": b"431",
        wire.head("POST", "http://good.test/upload", "good.test", {"Transfer-Encoding": "chunked"})
        + b"1;": b"431",
        wire.head("POST", "http://bad.test/", "bad.test", {"Content-Length": 10**12}): b"403",
        wire.head("GET", f"http://good.test:{port}/", "good.test"): b"502",
    }

    def flood(start):
        with wire.connect(guard.port) as sock, ThreadPoolExecutor(1) as reader:
            answer = reader.submit(wire.read_to_end, sock)
            sock.sendall(start)
            with pytest.raises(ConnectionError):
                for _ in range(2000):
                    sock.sendall(b"a" * 200_000)
                    time.sleep(0.01)
            return answer.result().rpartition(b"HTTP/1.1 ")[2][:3]

    with bystander(guard), ThreadPoolExecutor(len(starts)) as pool:
        assert list(pool.map(flood, starts)) == list(starts.values())


def test_one_client_cannot_take_every_connection(start_guard, bystander, tmp_path):
    policy = (
        "{allow: [good.test], clients: {calm: {from: ['listener:calm']}, six: {from: ['::1']}, default: {}}}"
    )
    limits = ["connections=40", "client_connections=25"]
    guard = start_guard(policy, limit=limits, listen=[f"calm=unix:{tmp_path}/s", "[::1]:3128"])
    with bystander(guard, address=tmp_path / "s") as is_served:
        for _ in range(25):
            guard.socket()
        for _ in range(100):
            reply = guard.connect("good.test:443")
            assert reply.outcome == (503, "too_many_connections") and "client_connections=25" in reply.phrase
        assert is_served()
    all_gone(guard, but=25)
    replies = [wire.ask(guard.socket(("::1", 3128)), "CONNECT", "good.test:443", None) for _ in range(16)]
    assert [reply.status for reply in replies] == [200] * 15 + [503]
    assert "the limit connections=40" in replies[-1].phrase
    guard.close_sockets()
    all_gone(guard, but=0)
    assert guard.fetch("https://good.test/").body == HELLO


def test_the_connection_limit_follows_the_file_limit(start_guard, bystander):
    guard = start_guard(POLICY, wrapper=["prlimit", "--nofile=256:256"])
    with bystander(guard, new_connections=False):
        replies = [guard.connect("good.test:443") for _ in range(150)]
    assert [reply.status for reply in replies] == [200] * 35 + [503] * 115
    wire.wait_for(lambda: "room for 36 connections" in guard.output)


def test_running_out_of_descriptors_refuses_sleeps_and_recovers(start_guard, bystander, descriptors):
    guard = start_guard(POLICY)
    with bystander(guard, new_connections=False) as is_served:
        before = resource.prlimit(guard.serving_pid, resource.RLIMIT_NOFILE)
        resource.prlimit(guard.serving_pid, resource.RLIMIT_NOFILE, (descriptors(guard) + 20, before[1]))
        socks = [guard.socket() for _ in range(100)]
        for sock in socks[-30:]:
            reply = wire.read_reply(sock)
            assert reply.outcome == (503, "too_many_connections") and "file descriptors" in reply.phrase

        # With not even a spare one, clients wait in the kernel. A busy loop would never be seen asleep.
        resource.prlimit(guard.serving_pid, resource.RLIMIT_NOFILE, (3, before[1]))
        waiting = guard.socket()
        waiting.sendall(wire.head("GET", "http://good.test/", "good.test"))
        assert is_served()
        state = Path(f"/proc/{guard.serving_pid}/wchan")
        for _ in range(10):
            wire.wait_for(lambda: "poll" in state.read_text(), what="the guard to sleep")
            time.sleep(0.01)
        resource.prlimit(guard.serving_pid, resource.RLIMIT_NOFILE, before)
    assert wire.read_reply(waiting).body == HELLO
    wire.wait_for(lambda: guard.metric("egressguard_policy_valid") == 1)


def test_a_flood_of_names_under_a_wildcard_is_bounded_while_dns_is_dead_for_them(start_guard, bystander, lab):
    guard = start_guard(POLICY, limit=["dns_timeout=4s"])
    lab.dns.ttl = 0
    names = [f"n{number}.example.com" for number in range(1000)]
    lab.dns.records.update(dict.fromkeys(names[::2], dns_server.SILENCE))
    lab.dns.records.update(dict.fromkeys(names[1::2], dns_server.GARBAGE))
    with bystander(guard):
        socks = [guard.socket() for _ in names]
        for sock, name in zip(socks, names, strict=True):
            sock.sendall(wire.head("CONNECT", f"{name}:443", None))
        statuses = [wire.read_reply(sock).status for sock in socks]
    assert (statuses.count(504), statuses.count(502)) == (128, 872)
    assert len({name for name, _ in lab.dns.queries} - {"good.test"}) <= 128


@pytest.mark.parametrize("carrier", CARRIERS)
def test_stalled_readers_delay_nobody_and_no_bytes_cross_between_tunnels(
    start_guard, bystander, lab, carrier
):
    def stream_of(key):
        return hashlib.shake_128(key).digest(65521) * 100

    def send_stream(connection):
        connection.sendall(stream_of(wire.read_exactly(connection, 2)))

    def open_stream(number):
        sock = guard.tunnel(f"raw.test:{PORT}")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        sock.sendall(number.to_bytes(2))
        sock.recv(1, socket.MSG_PEEK)
        return sock

    lab.serve(send_stream, port=PORT)
    guard = start_guard(POLICY, carrier)
    with bystander(guard) as is_served:
        stalled = [open_stream(number) for number in range(12)]
        for number in range(12, 30):
            open_stream(number).close()
        assert is_served()
        with ThreadPoolExecutor(12) as pool:
            received = list(pool.map(wire.read_to_end, stalled))
    assert [data == stream_of(number.to_bytes(2)) for number, data in enumerate(received)] == [True] * 12


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_stalled_origin_pushes_back_on_the_client(start_guard, lab, carrier):
    lab.serve(servers.echo, port=PORT)
    lab.origin.routes["/deaf"] = lambda _: time.sleep(30)
    guard = start_guard(POLICY[:-1] + ", {host: read.test, inspect: true}]", carrier)
    endless = {"Content-Length": 10**12}
    starts = [
        (guard.tunnel(f"raw.test:{PORT}"), b"\0"),
        (guard.socket(), wire.head("PUT", "http://good.test/deaf", "good.test", endless)),
        (guard.socket(), wire.head("GET", "http://good.test/deaf", "good.test")),
        (guard.tls("read.test:443"), wire.head("PUT", "/deaf", "read.test", endless)),
    ]
    for sock, start in starts:
        sock.sendall(start)
        sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                sock.sendall(bytes(1_000_000))


def test_default_cannot_lock_out_a_client_that_is_known_by_its_token(start_guard):
    token_sha256 = hashlib.sha256(b"token").hexdigest()
    policy = f"{{allow: [good.test], clients: {{agent: {{token_sha256: {token_sha256}}}, default: {{}}}}}}"
    guard = start_guard(policy, limit=["client_connections=4"])
    assert [guard.connect("good.test:443").status for _ in range(5)] == [200] * 4 + [503]
    assert guard.connect("good.test:443", {"Proxy-Authorization": "Bearer token"}).status == 200
