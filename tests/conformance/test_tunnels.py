"""What may pass inside a tunnel, and that it passes whole."""

import hashlib
import queue
import socket
import ssl
import struct
import threading
import time
from contextlib import suppress

import pytest

from tests.lab import network, servers, wire
from tests.lab.lab import HELLO
from tests.lab.origin import blob, blob_sha256

PORT = 7001
POLICY = f"""
allow:
  - api.example.com
  - api.example.com:{PORT}
  - {{host: raw.example.com, ports: [{PORT}], protocol: tcp}}
"""
FLAGS = {"limit": ["idle_timeout=1.5s", "head_timeout=1.5s"]}
TLS, RAW = f"api.example.com:{PORT}", f"raw.example.com:{PORT}"
OURS, FOREIGN = wire.server_names(b"api.example.com"), wire.server_names(b"bad.test")
PADDING = wire.extension(21, bytes(2000))


@pytest.fixture
def heard(lab):
    """All that each connection to PORT carried, once it has ended."""
    streams = queue.Queue()
    lab.serve(lambda connection: streams.put(wire.read_to_end(connection)), port=PORT)
    return lambda: streams.get(timeout=15)


def last_reasons(guard):
    last = guard.records()[-1]
    return [record["reason"] for record in guard.records(id=last["id"])]


def send_in_pieces(sock, data, pieces):
    step = -(-len(data) // pieces)
    for start in range(0, len(data), step):
        sock.sendall(data[start : start + step])
        time.sleep(0.01)


@pytest.mark.parametrize(
    "hello",
    [
        wire.built_hello(PADDING, OURS),
        wire.built_hello(PADDING, OURS, record_size=1100),
        wire.built_hello(OURS, record_size=1),
        wire.built_hello(OURS, record_version=b"\x03\x04"),
        wire.built_hello(wire.server_names(b"API.Example.com.")),
        wire.built_hello(OURS, wire.extension(0xFE0D, bytes(200))),
    ],
    ids=["sni last", "two records", "tiny records", "odd version", "spelling", "ech grease"],
)
def test_a_hello_for_the_host_passes_unchanged(guard, heard, hello):
    sock = guard.tunnel(TLS)
    sock.sendall(hello[:1])
    send_in_pieces(sock, hello[1:], 3)
    sock.shutdown(socket.SHUT_WR)
    assert heard() == hello


@pytest.mark.parametrize(
    ("hello", "reason"),
    [
        (wire.real_hello("bad.test"), "sni_mismatch"),
        (wire.built_hello(PADDING, FOREIGN, record_size=1100), "sni_mismatch"),
        (wire.built_hello(FOREIGN, record_version=b"\x03\x04"), "sni_mismatch"),
        (wire.built_hello(), "sni_mismatch"),
        (wire.built_hello(OURS, FOREIGN), "sni_mismatch"),
        (wire.built_hello(OURS, OURS), "sni_mismatch"),
        (wire.built_hello(wire.server_names(b"api.example.com", b"bad.test")), "sni_mismatch"),
        (wire.built_hello(wire.server_names(b"api.example.com\n")), "sni_mismatch"),
        (wire.built_hello(wire.server_names("ａpi.example.com".encode())), "sni_mismatch"),
        (wire.built_hello(OURS[:-1]), "protocol_not_allowed"),
        (b"\x16\x03\x01\x00\x04\x02\x00\x00\x00", "protocol_not_allowed"),
        (b"\x16\x03\x01\x00\x04\x01\xff\xff\xff", "invalid_request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_hello_gets_an_alert_and_goes_nowhere(guard, heard, hello, reason):
    sock = guard.tunnel(TLS)
    sock.sendall(hello[:2])
    send_in_pieces(sock, hello[2:], 3)
    assert wire.read_to_end(sock) == wire.ACCESS_DENIED_ALERT
    assert heard() == b""
    assert last_reasons(guard) == [None, reason]


def test_a_real_client_with_a_foreign_name_is_denied_access(guard, lab):
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        guard.tls("api.example.com:443", server_name="bad.test")
    assert lab.origin.requests == []


@pytest.mark.parametrize(
    "data", [b"hello\n", b"SSH-2.0-OpenSSH_9.2\r\n", b"\0\0\0\x08", b"PRI * HTTP/2.0\r\n\r\n"]
)
def test_other_protocols_need_protocol_tcp(guard, heard, data):
    sock = guard.tunnel(TLS)
    sock.sendall(data)
    assert wire.read_reply(sock).outcome == (403, "protocol_not_allowed")
    assert heard() == b""

    sock = guard.tunnel(RAW)
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)
    assert heard() == data


def test_protocol_tcp_still_refuses_a_foreign_sni(guard, heard):
    sock = guard.tunnel(RAW)
    sock.sendall(wire.real_hello("bad.test"))
    assert wire.read_to_end(sock) == wire.ACCESS_DENIED_ALERT
    assert heard() == b""


def test_a_server_may_speak_first_only_on_a_tcp_entry(guard, lab):
    lab.serve(
        lambda connection: (connection.sendall(b"SSH-2.0-lab\r\n"), servers.echo(connection)), port=PORT
    )
    sock = guard.tunnel(RAW)
    assert wire.read_until(sock, b"\n") == b"SSH-2.0-lab\r\n"
    sock.sendall(b"\r\nping")
    assert wire.read_exactly(sock, 6) == b"\r\nping"
    assert wire.read_reply(guard.tunnel(TLS)).outcome == (408, "invalid_request")


def test_a_hello_that_is_never_finished_times_out(guard, heard):
    sock = guard.tunnel(TLS)
    sock.sendall(wire.built_hello(OURS)[:-1])
    assert wire.read_to_end(sock) == wire.ACCESS_DENIED_ALERT
    assert heard() == b""
    assert last_reasons(guard) == [None, "invalid_request"]


@pytest.mark.parametrize("between", [b"", b"\r\n"])
def test_bytes_straight_after_connect_are_judged_like_any_others(guard, heard, between):
    hello = wire.real_hello("api.example.com")
    sock = guard.socket()
    sock.sendall(f"CONNECT {TLS} HTTP/1.0\r\n\r\n".encode() + between + hello)
    sock.shutdown(socket.SHUT_WR)
    assert wire.read_reply(sock, "CONNECT").status == 200
    assert heard() == hello


def test_bytes_straight_after_a_refused_connect_go_nowhere(guard, lab):
    data = wire.head("CONNECT", "bad.test:443", None) + wire.head(
        "GET", "http://api.example.com/", "api.example.com"
    )
    sock = guard.socket()
    sock.sendall(data)
    assert wire.read_to_end(sock).count(b"HTTP/1.1 ") == 1
    assert lab.origin.connections == []


def test_connect_works_as_a_later_request_on_a_kept_connection(guard, lab):
    sock = guard.socket()
    assert wire.ask(sock, "GET", "http://api.example.com/", "api.example.com").body == HELLO
    assert wire.ask(sock, "CONNECT", "api.example.com:443", None).status == 200
    with lab.pki.client_context().wrap_socket(sock, server_hostname="api.example.com") as secured:
        assert wire.ask(secured, "GET", "/", "api.example.com").body == HELLO


def test_http_inside_a_tunnel_is_judged_request_by_request(guard, lab):
    sock = guard.tunnel("api.example.com:80")
    sock.sendall(b"G")
    time.sleep(0.02)
    assert wire.ask(sock, "ET", "/one", "api.example.com").body == HELLO
    assert wire.ask(sock, "GET", "http://api.example.com/two", "API.example.com:80").body == HELLO
    assert wire.ask(sock, "GET", "/three", "bad.test").outcome == (403, "host_mismatch")
    assert [seen.target for seen in lab.origin.requests] == ["/one", "/two"]
    assert last_reasons(guard) == [None, None, None, "host_mismatch"]


@pytest.mark.parametrize(
    ("request_head", "outcome"),
    [
        (wire.head("GET", "http://bad.test/", "api.example.com"), (403, "host_mismatch")),
        (wire.head("GET", "/", "api.example.com:81"), (403, "host_mismatch")),
        (wire.head("GET", "/", "api.example.com", {"host": "bad.test"}), (400, "invalid_request")),
        (wire.head("GET", "/", None), (400, "invalid_request")),
        (wire.head("CONNECT", "bad.test:443", "api.example.com"), (403, "protocol_not_allowed")),
    ],
)
def test_conflicting_names_inside_a_tunnel_are_refused(guard, heard, request_head, outcome):
    sock = guard.tunnel(TLS)
    sock.sendall(request_head)
    assert wire.read_reply(sock).outcome == outcome
    assert heard() == b""


def test_a_reply_after_the_clients_half_close_arrives(guard, lab):
    lab.serve(lambda connection: connection.sendall(b"got " + wire.read_to_end(connection)), port=PORT)
    for data in (b"ping", b""):
        sock = guard.tunnel(RAW)
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        assert wire.read_to_end(sock) == b"got " + data


def test_an_upload_after_the_origins_half_close_arrives(guard, lab):
    digests = queue.Queue()

    def listen_only(connection):
        connection.shutdown(socket.SHUT_WR)
        digests.put(hashlib.sha256(wire.read_to_end(connection)).hexdigest())

    lab.serve(listen_only, port=PORT)
    sock = guard.tunnel(RAW)
    assert sock.recv(1) == b""
    for piece in blob(20_000_000):
        sock.sendall(piece)
    sock.close()
    assert digests.get(timeout=15) == blob_sha256(20_000_000)


def test_traffic_one_way_keeps_a_tunnel_from_being_idle_and_silence_does_not(guard, lab):
    def trickle(connection):
        for _ in range(10):
            connection.sendall(b"x")
            time.sleep(0.2)
        connection.recv(1)

    lab.serve(trickle, port=PORT)
    assert wire.read_to_end(guard.tunnel(RAW)) == b"x" * 10


def test_both_directions_carry_a_large_stream_at_once(guard, lab):
    size = 64_000_000
    lab.serve(servers.echo, port=PORT)
    sock = guard.tunnel(RAW)

    def upload():
        for piece in blob(size):
            sock.sendall(piece)
        sock.shutdown(socket.SHUT_WR)

    threading.Thread(target=upload).start()
    time.sleep(0.2)
    assert hashlib.sha256(wire.read_to_end(sock)).hexdigest() == blob_sha256(size)
    last = guard.records()[-1]
    (closed,) = wire.wait_for(lambda: guard.records("close", id=last["id"]))
    assert (closed["bytes_up"], closed["bytes_down"]) == (size, size)


def test_bytes_are_counted_while_the_tunnel_is_open(guard, lab):
    lab.serve(servers.echo, port=PORT)
    before = guard.metric("egressguard_bytes_total", direction="up")
    sock = guard.tunnel(RAW)
    sock.sendall(bytes(1000))
    wire.read_exactly(sock, 1000)
    assert guard.metric("egressguard_bytes_total", direction="up") == before + 1000


def test_urgent_data_does_not_stall_a_tunnel(guard, heard):
    sock = guard.tunnel(RAW)
    for piece in (b"first ", b"second "):
        sock.sendall(piece)
        time.sleep(0.02)
    sock.send(b"!", socket.MSG_OOB)
    sock.sendall(b"third")
    sock.shutdown(socket.SHUT_WR)
    assert heard() == b"first second third"


def test_report_mode_carries_raw_bytes_to_an_unlisted_port_and_says_so(guard, lab):
    guard.set_policy("{mode: report, allow: []}")
    lab.serve(
        lambda connection: (connection.sendall(b"banner\n"), servers.echo(connection)), network.PUBLIC, PORT
    )
    sock = guard.tunnel(RAW)
    assert wire.read_until(sock, b"\n") == b"banner\n"
    sock.sendall(b"SSH-2.0-client\r\n")
    assert wire.read_until(sock, b"\n") == b"SSH-2.0-client\r\n"
    assert last_reasons(guard) == ["host_not_allowed", "protocol_not_allowed"]


RETRY_REQUEST = (
    b"\x16\x03\x03\x00\x26\x02\x00\x00\x22\x03\x03" + hashlib.sha256(b"HelloRetryRequest").digest()
)
BETWEEN_HELLOS = b"\x14\x03\x03\x00\x01\x01" + b"\x17\x03\x03\x00\x03\x16\x03\x01"


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("names", [OURS, FOREIGN], ids=["ours", "foreign"])
def test_the_second_hello_after_a_retry_request_is_checked_too(guard, lab, names, waits):
    first, second = wire.built_hello(OURS), wire.built_hello(names, record_size=40)
    streams = queue.Queue()

    def ask_again(connection):
        wire.read_exactly(connection, len(first))
        connection.sendall(RETRY_REQUEST)
        streams.put(wire.read_to_end(connection))

    lab.serve(ask_again, port=PORT)
    sock = guard.tunnel(TLS)
    sock.sendall(first)
    if waits:
        wire.read_exactly(sock, len(RETRY_REQUEST))
    with suppress(ConnectionError):
        send_in_pieces(sock, BETWEEN_HELLOS + second, 20 if waits else 2)
    if names == OURS:
        sock.shutdown(socket.SHUT_WR)
        assert streams.get(timeout=15) == BETWEEN_HELLOS + second
    else:
        wire.read_to_end(sock)
        assert last_reasons(guard) == [None, "sni_mismatch"]
        assert not waits or BETWEEN_HELLOS.startswith(streams.get(timeout=15))


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_real_tls_works_with_a_server_that_wants_another_key_share(guard, lab, version):
    context = lab.pki.context_for("api.example.com", f"{version.value}.test")
    context.set_ecdh_curve("secp384r1")
    context.maximum_version = version
    if version is ssl.TLSVersion.TLSv1_2:
        context.set_ecdh_curve("prime256v1")
    lab.serve(lambda connection: lab.origin.serve_https(connection, context), port=PORT)
    assert guard.fetch(f"https://{TLS}/").body == HELLO


def test_an_origins_reset_is_passed_on_after_its_last_bytes(guard, lab):
    def cut(connection):
        connection.recv(1)
        connection.sendall(b"last words")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    lab.serve(cut, port=PORT)
    sock = guard.tunnel(RAW)
    sock.sendall(b"\0")
    assert wire.read_exactly(sock, 10) == b"last words"
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


def slow_tunnel(guard):
    """Its receive buffer is too small for what the origin sends."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32768)
    sock.settimeout(10)
    sock.connect(("127.0.0.1", guard.port))
    assert wire.ask(sock, "CONNECT", RAW, None).status == 200
    return sock


def test_a_late_write_to_a_closed_origin_does_not_cost_the_end_of_its_download(guard, lab):
    closed = threading.Event()

    def send_and_close(connection):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 5))
        connection.sendall(bytes(300_000))
        connection.close()
        closed.set()

    lab.serve(send_and_close, port=PORT)
    with slow_tunnel(guard) as sock:
        closed.wait(10)
        for _ in range(4):
            sock.sendall(b"\0")
            time.sleep(0.03)
        assert len(wire.read_to_end(sock)) == 300_000
        with pytest.raises(ConnectionError):
            wire.wait_for(lambda: sock.sendall(b"\0"))


def test_an_upload_does_not_hang_when_the_origin_resets_with_its_answer_unread(guard, lab):
    def answer_and_reset(connection):
        connection.recv(1)
        connection.sendall(bytes(300_000))
        time.sleep(0.1)

    lab.serve(answer_and_reset, port=PORT)
    with slow_tunnel(guard) as sock:
        sock.sendall(bytes(50_000_000))
        assert len(wire.read_to_end(sock)) == 300_000


def test_a_second_hello_that_is_never_finished_times_out(guard, heard):
    hello = wire.built_hello(OURS)
    sock = guard.tunnel(TLS)
    sock.sendall(hello + hello[:-1])
    wire.read_to_end(sock)
    assert last_reasons(guard) == [None, "invalid_request"]


def test_report_mode_still_checks_names_in_a_tunnel_to_an_unlisted_host(guard, heard):
    guard.set_policy("{mode: report, allow: []}")
    for data, reason in (
        (b"\r\n" + wire.head("GET", "/", "bad.test"), "host_mismatch"),
        (wire.built_hello(), "sni_mismatch"),
    ):
        sock = guard.tunnel(TLS)
        sock.sendall(data)
        wire.read_to_end(sock)
        assert (heard(), last_reasons(guard)[-1]) == (b"", reason)
