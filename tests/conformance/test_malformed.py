"""Bad input gets a prompt refusal and one record, and the guard serves on."""

import socket
import time

import pytest

from tests.lab import wire
from tests.lab.lab import HELLO

POLICY = 'allow: ["*.example.com"]'
FLAGS = {"limit": ["head_timeout=1s", "head_size=8KiB"]}
HOST = "a.example.com"
GET = b"GET http://a.example.com/ HTTP/1.1\r\nHost: a.example.com\r\n"
POST = GET.replace(b"GET", b"POST")

BAD_TARGETS = [
    b"[bad.test]:443",
    b"[10.0.0.1]:443",
    b"[fe80::1%25lo]:443",
    b"[::1%a.example.com]:443",
    b"::1:443",
    b"bad.test\0.example.com:443",
    b"bad.test%00.example.com:443",
    b"bad.test\t.example.com:443",
    b"a.example.com\r:443",
    b"a..example.com:443",
    b"a.example.com..:443",
    b"\xff\xfe.example.com:443",
    b"\x1b[2J\xe2\x80\xae.example.com:443",
    b"1.2.3.4.5:443",
    b"a.example.0x7f:443",
    b"4294967296:443",
    b"09.0.0.1:443",
    b"a" * 64 + b".example.com:443",
    b"a.example.com",
    b"a.example.com:0",
    b"a.example.com:65536",
    b"a.example.com:+443",
    "a.example.com:٤٤٣".encode(),
    b"user:hunter2@a.example.com:443",
    b"a.example.com:443/?hunter2",
    b"/x",
]
BAD_REQUESTS = [
    *(b"CONNECT %b HTTP/1.1\r\n\r\n" % target for target in BAD_TARGETS),
    b"CONNECT a.example.com\n:443 HTTP/1.1\r\n\r\n",
    b"connect a.example.com:443 HTTP/1.1\r\n\r\n",
    b"CONNECT a.example.com:443 HTTP/2.0\r\n\r\n",
    b"GET http://user:hunter2@a.example.com/ HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
    b"GET http://a.example.com:0/?hunter2 HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
    b"GET http://a.example.com\\@bad.test/ HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
    b"GET ftp://a.example.com/ HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
    b"GET http://a.example.com/a b HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
    b"GET http://a.example.com/\x01?hunter2 HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    b"GET /\r\n",
    b"\0\0\0\0",
    wire.real_hello(HOST),
    GET + b"no colon hunter2\r\n\r\n",
    GET + b"Name : value\r\n\r\n",
    GET + b"A: b\r\n folded\r\n\r\n",
    GET + b"A: b\rHost: bad.test\r\n\r\n",
    GET + b"A: \0\r\n\r\n",
    POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
    POST + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\n",
    POST + b"Content-Length: +1\r\n\r\n",
    POST + b"Transfer-Encoding: gzip\r\n\r\n",
    POST + b"Transfer-Encoding: chunked, chunked\r\n\r\n",
    POST.replace(b"1.1", b"1.0") + b"Transfer-Encoding: chunked\r\n\r\n",
]


def test_each_malformed_request_gets_a_400_and_one_record(guard, lab):
    for request in BAD_REQUESTS:
        before = len(guard.records())
        reply = guard.send(request)
        assert reply.outcome == (400, "invalid_request"), request
        assert [(r["id"], r["decision"]) for r in guard.records()[before:]] == [(reply.id, "deny")], request
        assert b"hunter2" not in reply.body
    assert (lab.dns.queries, lab.origin.connections) == ([], [])
    log = guard.log_file.read_text()
    assert "hunter2" not in log
    assert log.isascii() and log.replace("\n", "").isprintable()
    assert guard.fetch(f"http://{HOST}/").body == HELLO


def test_long_fields_are_capped_in_the_log(guard):
    assert len(guard.record_of(guard.connect("é" * 1500 + ":443"))["asked"].encode()) <= 256
    assert len(guard.record_of(guard.fetch("http://bad.test/" + "x" * 3000))["path"]) == 512


@pytest.fixture(params=["first", "later", "in a tunnel"])
def sock(request, guard):
    """A connection on which a request may start."""
    if request.param == "in a tunnel":
        return guard.tunnel(f"{HOST}:80")
    sock = guard.socket()
    if request.param == "later":
        assert wire.ask(sock, "GET", f"http://{HOST}/", HOST).status == 200
    return sock


@pytest.mark.parametrize(
    "endless", [GET + b"A: " + b"a" * 100_000, GET + b"A: a\r\n" * 20_000, b"\r\n" * 50_000], ids=len
)
def test_an_endless_head_is_cut_off(sock, endless):
    sock.sendall(endless)
    reply = wire.read_reply(sock)
    assert reply.outcome == (431, "invalid_request") and "head_size" in reply.phrase


def drip_until_answered(sock):
    sock.settimeout(0.1)
    for _ in range(100):
        sock.sendall(b"a")
        try:
            sock.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            continue
        sock.settimeout(10)
        return wire.read_reply(sock)
    pytest.fail("dripping kept the connection open")


def test_dripping_does_not_extend_the_time_for_a_head(sock):
    sock.sendall(GET + b"A: ")
    reply = drip_until_answered(sock)
    assert reply.outcome == (408, "invalid_request") and "head_timeout" in reply.phrase


def test_a_chunk_line_is_bounded_in_size_and_time(guard):
    start = POST + b"Transfer-Encoding: chunked\r\n\r\n"
    for body, status in (
        (b"1;" + b"a" * 100_000, 431),
        (b"0\r\nA: " + b"a" * 100_000, 431),
        (b"zz\r\n", 400),
    ):
        assert guard.send(start.replace(b"/ ", b"/upload ") + body).outcome == (status, "invalid_request")
    sock = guard.socket()
    sock.sendall(start + b"1;")
    assert drip_until_answered(sock).outcome == (408, "invalid_request")


def test_an_origins_endless_chunk_line_ends_the_response(guard, lab):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;")
        for _ in range(1000):
            handler.wfile.write(b"~" * 1000)
            time.sleep(0.001)

    lab.origin.routes["/endless"] = endless
    sock = guard.socket()
    sock.sendall(wire.head("GET", f"http://{HOST}/endless", HOST))
    assert b"~" not in wire.read_to_end(sock)
    assert "head_size" in guard.records(reason="connect_failure")[-1]["detail"]


def test_a_request_cut_short_is_recorded_but_a_bare_connection_is_not(guard):
    before = len(guard.records())
    guard.socket().close()
    sock = guard.socket()
    sock.sendall(GET)
    sock.shutdown(socket.SHUT_WR)
    assert wire.read_reply(sock).outcome == (400, "invalid_request")
    assert len(guard.records()) == before + 1


def test_waiting_that_is_not_the_clients_fault_draws_no_408(guard, lab):
    """One client leaves a spare line end; the other is held inside a chunk line by a slow origin."""
    kept = guard.socket()
    kept.sendall(POST + b"Content-Length: 1\r\n\r\nx\r\n")
    assert wire.read_reply(kept).status == 200

    upload = lab.origin.routes["/upload"]
    lab.origin.routes["/upload"] = lambda handler: (time.sleep(2), upload(handler))
    sock = guard.socket()
    sock.sendall(POST.replace(b"/ ", b"/upload ") + b"Transfer-Encoding: chunked\r\n\r\n")
    sock.sendall((b"1388;" + b"x" * 5000 + b"\r\n" + bytes(5000) + b"\r\n") * 3000 + b"0\r\n\r\n")
    assert wire.read_reply(sock).status == 200
    assert wire.ask(kept, "GET", f"http://{HOST}/", HOST).status == 200
