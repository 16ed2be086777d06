"""HTTP as the guard carries it: on the proxy port, inside a tunnel, and decrypted."""

import hashlib
import json
import socket
import ssl
import struct
import threading
import time
from contextlib import nullcontext, suppress

import pytest

from tests.lab import wire
from tests.lab.lab import HELLO
from tests.lab.origin import blob, blob_sha256

POLICY = """
allow:
  - {host: a.example.com, inspect: true, websocket: true}
  - b.example.com
"""
FLAGS = {"limit": ["idle_timeout=1.5s"]}
HOST = "a.example.com"
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


class Conversation:
    def __init__(self, guard, way):
        self.prefix = f"http://{HOST}" if way == "plain" else ""
        self.way = way
        opened = {"plain": guard.socket, "tunnel": lambda: guard.tunnel(f"{HOST}:80")}
        self.sock = opened[way]() if way in opened else guard.tls(f"{HOST}:443")

    def head(self, method, path, headers=None):
        return wire.head(method, self.prefix + path, HOST, headers)

    def ask(self, method, path, headers=None, body=None):
        return wire.ask(self.sock, method, self.prefix + path, HOST, headers, body)


@pytest.fixture(params=["plain", "tunnel", "decrypted"])
def talk(request, guard):
    return Conversation(guard, request.param)


def raw_route(lab, data):
    """Makes /raw answer with exactly these bytes, and then close."""

    def route(handler):
        handler.wfile.write(data)
        handler.close_connection = True

    lab.origin.routes["/raw"] = route


def test_lengths_are_kept_and_one_origin_connection_serves_many_requests(talk, lab):
    for _ in range(7):
        assert talk.ask("HEAD", "/bytes/5").headers["Content-Length"] == "5"
        assert talk.ask("GET", "/bytes/5").body == next(blob(5))
        assert json.loads(talk.ask("PUT", "/upload", body=b"12345").body)["size"] == 5
    assert lab.origin.requests[-1].headers["Content-Length"] == "5"
    assert len(lab.origin.connections) == 1


def test_the_target_is_forwarded_byte_for_byte_without_headers_meant_for_the_proxy(talk, lab):
    headers = {"Proxy-Authorization": "Basic eDp5", "Proxy-Connection": "keep-alive", "X-Mixed-CASE": "kept"}
    talk.ask("GET", "/@demo%2fwidget/dir%2Ffile/../x?a=%20", headers | {"Connection": "x-hop", "X-Hop": "1"})
    (seen,) = lab.origin.requests
    assert seen.target == "/@demo%2fwidget/dir%2Ffile/../x?a=%20"
    assert seen.headers.items() == [("Host", HOST), ("X-Mixed-CASE", "kept")]


def test_connection_cannot_strip_the_framing_of_a_body(talk, lab):
    smuggled = wire.head("GET", "/smuggled", "bad.test")
    talk.ask("POST", "/upload", {"Connection": "content-length, host"}, smuggled)
    talk.ask("GET", "/next")
    assert [seen.target for seen in lab.origin.requests] == ["/upload", "/next"]


@pytest.mark.parametrize("chunked", [True, False])
def test_events_arrive_while_the_stream_is_open(talk, lab, chunked):
    received = threading.Event()

    def events(handler):
        framing = b"Transfer-Encoding: chunked\r\n\r\n9\r\n" if chunked else b"\r\n"
        handler.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n" + framing + b"data: 1\n\n"
        )
        received.wait(10)
        handler.wfile.write(b"\r\n9\r\ndata: 2\n\n\r\n0\r\n\r\n" if chunked else b"data: 2\n\n")
        handler.close_connection = True

    lab.origin.routes["/events"] = events
    talk.sock.sendall(talk.head("GET", "/events"))
    wire.read_until(talk.sock, b"data: 1\n\n")
    received.set()
    assert b"data: 2\n\n" in wire.read_to_end(talk.sock)


def test_a_request_body_streams_while_the_response_does(talk, lab):
    def echo_pieces(handler):
        handler.reply(headers={"Content-Length": 8})
        for piece in handler.body():
            handler.wfile.write(piece)

    lab.origin.routes["/echo"] = echo_pieces
    talk.sock.sendall(talk.head("POST", "/echo", {"Content-Length": 8}) + b"ping")
    wire.read_until(talk.sock, b"ping")
    talk.sock.sendall(b"pong")
    assert wire.read_exactly(talk.sock, 4) == b"pong"


def test_large_bodies_arrive_whole(talk):
    size = 40_000_000
    talk.sock.sendall(talk.head("POST", "/upload", {"Transfer-Encoding": "chunked"}))
    for piece in blob(size):
        talk.sock.sendall(b"%x;ext=1\r\n%b\r\n" % (len(piece), piece))
    talk.sock.sendall(b"0\r\n\r\n")
    assert json.loads(wire.read_reply(talk.sock).body) == {"size": size, "sha256": blob_sha256(size)}
    talk.sock.sendall(talk.head("GET", f"/bytes/{size}"))
    time.sleep(0.1)
    assert hashlib.sha256(wire.read_reply(talk.sock).body).hexdigest() == blob_sha256(size)


def test_expect_continue_and_early_hints_pass(talk, lab):
    talk.sock.sendall(talk.head("PUT", "/upload", {"Content-Length": 5, "Expect": "100-Continue"}))
    assert wire.read_until(talk.sock, b"\r\n\r\n").startswith(b"HTTP/1.1 100")
    talk.sock.sendall(b"12345")
    assert json.loads(wire.read_reply(talk.sock).body)["size"] == 5

    hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
    raw_route(lab, hints + b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    talk.sock.sendall(talk.head("GET", "/raw"))
    assert wire.read_exactly(talk.sock, len(hints)) == hints
    assert wire.read_reply(talk.sock).body == b"ok"


def test_trailers_pass_both_ways(talk, lab):
    body = b"2\r\nhi\r\n0\r\nChecksum: abc\r\nHost: bad.test\r\n\r\n"
    talk.sock.sendall(talk.head("POST", "/upload", {"Transfer-Encoding": "chunked"}) + body)
    assert wire.read_reply(talk.sock).status == 200
    assert lab.origin.requests[0].trailers == b"Checksum: abc\r\n"
    raw_route(lab, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nGrpc-Status: 5\r\n\r\n")
    talk.sock.sendall(talk.head("GET", "/raw"))
    assert wire.read_to_end(talk.sock).endswith(b"\r\n\r\n0\r\nGrpc-Status: 5\r\n\r\n")


def test_pipelined_requests_are_each_judged(talk, lab):
    third = wire.head("GET", f"{talk.prefix}/three", "bad.test")
    talk.sock.sendall(talk.head("GET", "/one") + b"\r\n" + talk.head("GET", "/two") + third)
    assert [wire.read_reply(talk.sock).status for _ in range(3)] == [200, 200, 403]
    assert [seen.target for seen in lab.origin.requests] == ["/one", "/two"]


def test_a_websocket_streams_both_ways(talk):
    assert talk.ask("GET", "/websocket", UPGRADE).status == 101
    message = next(blob(65536))
    for _ in range(200):
        talk.sock.sendall(message)
        assert wire.read_exactly(talk.sock, len(message)) == message


@pytest.mark.parametrize("headers", [{}, {"Connection": "Upgrade", "Upgrade": "h2c"}])
def test_a_101_that_was_not_asked_for_opens_nothing(talk, lab, headers):
    assert talk.ask("GET", "/websocket", headers).outcome == (403, "protocol_not_allowed")
    assert "Upgrade" not in lab.origin.requests[0].headers


def test_an_origin_cannot_plant_the_answer_to_the_next_request(guard, lab):
    ok = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"
    lab.origin.routes["/two"] = lambda handler: handler.wfile.write(ok + b"ok" + ok + b"no")
    talk = Conversation(guard, "plain")
    assert talk.ask("GET", "/two").body == b"ok"
    assert talk.ask("GET", "/").body == HELLO


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"SSH-2.0-lab\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nxx",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 70_000,
        b"HTTP/1.1 100\n\n" * 1000,
    ],
    ids=["none", "not http", "two lengths", "endless head", "endless interim responses"],
)
def test_a_bad_response_is_a_502(talk, lab, guard, response):
    raw_route(lab, response)
    reply = talk.ask("GET", "/raw")
    assert reply.outcome == (502, None)
    assert guard.record_of(reply)["reason"] == "connect_failure"


def test_a_response_cut_by_a_reset_does_not_look_whole(guard, lab):
    begun = threading.Event()

    def cut(connection):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\nhalf")
        begun.wait(10)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    port = lab.serve(cut).port
    guard.set_policy(f"allow: [{HOST}:{port}]")
    sock = guard.socket()
    sock.sendall(wire.head("GET", f"http://{HOST}:{port}/", HOST))
    wire.read_until(sock, b"half")
    begun.set()
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


def test_a_slow_first_byte_is_waited_for_up_to_the_idle_limit(guard, lab):
    lab.origin.routes["/slow"] = lambda handler: (
        time.sleep(float(handler.query["s"])),
        handler.reply(b"late"),
    )
    assert guard.fetch(f"http://{HOST}/slow?s=0.3").body == b"late"
    reply = guard.fetch(f"http://{HOST}/slow?s=8")
    assert reply.status == 504 and "idle_timeout" in reply.phrase


@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_a_client_that_half_closes_gets_its_answer(talk, size):
    talk.sock.sendall(talk.head("GET", f"/bytes/{size}"))
    socket.socket.shutdown(talk.sock, socket.SHUT_WR)
    assert len(wire.read_reply(talk.sock).body) == size
    # At the end, a newer Python's TLS tries to send an alert on the side that we shut.
    with suppress(BrokenPipeError):
        assert talk.sock.recv(1) == b""


def test_http_1_0_without_a_host_header_works(guard, lab):
    sock = guard.socket()
    sock.sendall(f"GET http://{HOST}?q HTTP/1.0\n\n".encode())
    assert wire.read_to_end(sock).endswith(HELLO)
    assert (lab.origin.requests[0].target, lab.origin.requests[0].headers["Host"]) == ("/?q", HOST)


def test_one_connection_may_serve_several_hosts(guard, lab):
    sock = guard.socket()
    for host in (HOST, "b.example.com", HOST):
        assert wire.ask(sock, "GET", f"http://{host}/", host).body == HELLO
    assert len(lab.origin.connections) == 3


@pytest.mark.parametrize(
    "framing",
    [
        {"Content-Length": 10**9},
        {"Transfer-Encoding": "chunked"},
        {"Content-Length": 5, "Expect": "100-continue"},
    ],
)
def test_a_refusal_does_not_wait_for_the_body(guard, lab, framing):
    sock = guard.socket()
    sock.sendall(wire.head("POST", "http://bad.test/", "bad.test", framing))
    assert wire.read_to_end(sock).startswith(b"HTTP/1.1 403 host_not_allowed")
    assert lab.origin.connections == []


def test_a_client_that_sends_a_large_body_first_still_reads_its_refusal(guard):
    assert guard.fetch("http://bad.test/", "POST", body=bytes(20_000_000)).reason == "host_not_allowed"


def test_https_in_absolute_form_is_served_over_verified_tls(guard, lab):
    sock = guard.socket()
    for url in (f"https://{HOST}/a", f"https://{HOST}/b", f"http://{HOST}/c"):
        assert wire.ask(sock, "GET", url, HOST).body == HELLO
    assert [port for _, port in lab.origin.connections] == [443, 80]
    assert guard.send(wire.head("GET", "https://bad.test/", "bad.test")).outcome == (403, "host_not_allowed")

    context = lab.pki.context_for("another.test")
    port = lab.serve(lambda connection: lab.origin.serve_https(connection, context)).port
    guard.set_policy(f"allow: [{HOST}:{port}]")
    reply = guard.send(wire.head("GET", f"https://{HOST}:{port}/", HOST))
    assert (reply.status, guard.record_of(reply)["reason"]) == (502, "upstream_tls_failure")
    assert len(lab.origin.requests) == 3


def test_http2_passes_through_a_plain_tunnel_and_is_not_offered_for_an_origin_that_lacks_it(guard, lab):
    context = lab.pki.context_for("b.example.com", "with-h2.test")
    context.set_alpn_protocols(["h2"])
    port = lab.serve(lambda connection: context.wrap_socket(connection, server_side=True).recv(1)).port
    guard.set_policy(POLICY + f"  - b.example.com:{port}\n")
    client = lab.pki.client_context()
    client.load_verify_locations(guard.bundle.with_name("ca.pem"))
    client.set_alpn_protocols(["h2", "http/1.1"])
    for host, target_port, agreed in (("b.example.com", port, "h2"), (HOST, 443, "http/1.1")):
        with client.wrap_socket(guard.tunnel(f"{host}:{target_port}"), server_hostname=host) as secured:
            assert secured.selected_alpn_protocol() == agreed


@pytest.mark.parametrize("notifies", [True, False])
def test_close_notify_reaches_the_client_only_if_the_origin_sent_it(guard, lab, notifies):
    def until_close(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nbody")
        handler.close_connection = True
        if notifies:
            handler.connection.unwrap()

    lab.origin.routes["/raw"] = until_close
    talk = Conversation(guard, "decrypted")
    talk.sock.suppress_ragged_eofs = False
    talk.sock.sendall(talk.head("GET", "/raw"))
    wire.read_until(talk.sock, b"body")
    with nullcontext() if notifies else pytest.raises(ssl.SSLEOFError):
        assert talk.sock.recv(1) == b""


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    "response",
    [
        OK + b"Content-Length: 99\r\nTransfer-Encoding: chunked\r\nA: b\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        OK + b"A : b\r\nContent-Length\t: 2\r\n\r\nok",
        OK + b"A: b\r\nContent-Length: 2\r\nContent-Length: 2, 2\r\n\r\nok",
        OK + b"A: b\r\nno colon\r\nbad name: c\r\nContent-Length: 2\r\n\r\nok",
        OK + b"A:\r\n b\x01\r\nTransfer-Encoding: identity\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.0  200\nA: b\nTransfer-Encoding: Chunked\n\n2 \nok\n0\n\n",
    ],
    ids=["length and chunks", "space before colon", "one length thrice", "odd lines", "identity", "bare LF"],
)
def test_a_response_whose_meaning_is_plain_is_passed_on_in_clean_form(talk, lab, response):
    raw_route(lab, response)
    reply = talk.ask("GET", "/raw")
    assert (reply.status, reply.body, reply.headers["A"], reply.headers.defects) == (200, b"ok", "b", [])
    framing = [name for name in reply.headers if name not in ("A", "Connection")]
    assert framing in (["Content-Length"], ["Transfer-Encoding"])


@pytest.mark.parametrize("greeting", [b"welcome\n", b"220 ", b"HTTP/1.1 fine\r\n"])
def test_an_origin_that_speaks_another_protocol_is_a_502_at_once(talk, lab, greeting):
    lab.origin.routes["/raw"] = lambda handler: (handler.wfile.write(greeting), handler.rfile.read(1))
    reply = talk.ask("GET", "/raw")
    assert reply.status == 502 and "status line" in reply.phrase
    assert b"retrying will not help" in reply.body and b"protocol: tcp" in reply.body


def test_te_is_for_one_hop(talk, lab):
    talk.ask("GET", "/", {"TE": "trailers, gzip"})
    assert "TE" not in lab.origin.requests[0].headers


@pytest.mark.parametrize("way", ["plain", "decrypted"])
def test_the_origin_is_told_when_a_websockets_client_closes(start_guard, lab, way):
    """On a guard of its own, where no short idle limit would end it anyway."""
    ended, echo = threading.Event(), lab.origin.routes["/websocket"]
    lab.origin.routes["/websocket"] = lambda handler: (echo(handler), ended.set())
    talk = Conversation(start_guard(POLICY), way)
    assert talk.ask("GET", "/websocket", UPGRADE).status == 101
    talk.sock.close()
    assert ended.wait(15)
