"""The ways in which a secret, a credential or the parent proxy's login could get out."""

import gzip
import html
import json
import zlib
from base64 import b64encode
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import quote

import brotli
import pytest
import zstandard

from tests.lab import network, wire
from tests.lab.lab import HELLO
from tests.lab.origin import BLOCK

PASSWORD, KEY = "correct&horse?battery<9>", "sk-real/key+0123&45="
LEAK = (403, "secret_in_request")
POLICY = """
allow:
  - {host: seen.test, inspect: true}
  - {host: keyed.test, credential: {from_env: KEY}}
  - {host: tools.test, mcp: {tools: [search]}}
  - {host: llm.test, model_api: {}}
secrets:
  - {from_env: PASSWORD, except: [tools.test]}
"""
FLAGS = {"env": {"KEY": KEY, "PASSWORD": PASSWORD}}
TEXT = f"Text that compresses: {PASSWORD[:-1]} {PASSWORD[1:]} {PASSWORD}. ".encode() * 3


def as_go_writes(text):
    return json.dumps(text).replace("&", "\\u0026").replace("<", "\\u003c").replace(">", "\\u003e")


def grpc(message):
    return b"\0\0\0\0\2hi\1" + len(message).to_bytes(4) + message


def with_a_large_window(data):
    stream = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=27)
    ).compressobj()
    return stream.compress(data) + stream.flush()


@pytest.mark.parametrize(
    ("headers", "encode"),
    [
        ({}, lambda data: as_go_writes(data.decode()).encode()),
        ({"Content-Encoding": "br"}, brotli.compress),
        ({"Content-Encoding": "zstd"}, lambda data: zstandard.compress(b"a") + zstandard.compress(data)),
        ({"Content-Encoding": "deflate"}, zlib.compress),
        ({"Content-Encoding": "deflate"}, lambda data: zlib.compress(data, wbits=-15)),
        ({"Content-Encoding": "GZIP, identity, br"}, lambda data: brotli.compress(gzip.compress(data))),
        ({"Content-Encoding": "gzip, utf-8"}, gzip.compress),
        ({"Content-Type": "application/grpc-web", "Grpc-Encoding": "gzip"}, lambda d: grpc(gzip.compress(d))),
        (
            {"Content-Type": "application/connect+json", "Connect-Content-Encoding": "br"},
            lambda data: grpc(brotli.compress(data)),
        ),
    ],
    ids=lambda value: " ".join(value.values()) if isinstance(value, dict) else "",
)
def test_a_secret_is_found_however_its_body_is_coded(guard, lab, headers, encode):
    assert PASSWORD.encode() not in encode(TEXT)
    assert guard.fetch("https://seen.test/", "POST", headers, encode(TEXT)).outcome == LEAK
    assert not lab.origin.requests
    assert guard.fetch("https://seen.test/", "POST", headers, encode(TEXT.upper())).body == HELLO


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(TEXT, mtime=0)[:-8] + bytes(8)),
        ("zstd", with_a_large_window(TEXT.upper())),
        ("compress", b"\x1f\x9d\x90"),
        ("gzip," * 5, b"x"),
    ],
    ids=["a wrong checksum", "a large window", "compress", "five codings"],
)
def test_a_compressed_body_that_cannot_be_searched_is_refused(guard, lab, coding, body):
    reply = guard.fetch("https://seen.test/", "POST", {"Content-Encoding": coding}, body)
    assert reply.outcome == (400, "invalid_request") and not lab.origin.requests


@pytest.mark.parametrize("coding", ["aws-chunked", "aws-chunked, gzip", "snappy"])
def test_a_body_under_another_label_is_searched_as_it_is(guard, coding):
    headers = {"Content-Encoding": coding}
    assert guard.fetch("https://seen.test/", "PUT", headers, TEXT).outcome == LEAK
    assert guard.fetch("https://seen.test/", "PUT", headers, TEXT.upper()).body == HELLO


@pytest.mark.parametrize("kind", ["application/connect+proto", "application/grpc-web+proto"])
def test_a_streams_message_is_not_held_back(guard, lab, kind):
    message, arrived = b"\0\0\0\0\5hello", []
    lab.origin.routes["/stream"] = lambda handler: arrived.append(next(handler.body()))
    headers = {"Content-Type": kind, "Transfer-Encoding": "chunked"}
    sock = guard.tls("seen.test:443")
    sock.sendall(wire.head("POST", "/stream", "seen.test", headers) + b"a\r\n%b\r\n" % message)
    assert wire.wait_for(lambda: arrived) == [message]


def test_no_part_of_a_secret_that_straddles_a_cut_is_logged(guard):
    escaped = quote(PASSWORD)
    for before in (0, 490, 500, 506):
        for host in ("https://seen.test", "http://unlisted.test"):
            for secret in (PASSWORD, escaped, PASSWORD.encode().hex()):
                assert guard.fetch(f"{host}/{'x' * before}{secret}").status == 403
    assert guard.connect(f"{'x' * 250}{PASSWORD.encode().hex()}:443").status == 400
    call = {"id": 1, "method": "tools/call", "params": {"name": "x" * 105 + PASSWORD}}
    json_type = {"Content-Type": "application/json"}
    for message in (call, {"id": 1, "method": "x" * 60 + PASSWORD}):
        assert (
            guard.fetch("https://tools.test/mcp", "POST", json_type, json.dumps(message).encode()).status
            == 403
        )
    assert guard.fetch(f"http://{KEY}").status == 403
    log = guard.log_file.read_text()
    assert "sk-real" not in log and "key+0123" not in log
    assert "corre" not in log and "x" + b"cor".hex() not in log
    assert guard.record_of(guard.fetch(f"https://seen.test/kept?{escaped}"))["path"] == "/kept"


@pytest.mark.parametrize(
    "escape",
    [as_go_writes, html.escape, quote, lambda text: json.dumps(as_go_writes(text).replace("/", "\\/"))],
)
def test_an_echoed_credential_is_masked_however_it_is_escaped(guard, lab, escape):
    lab.origin.routes["/echo"] = lambda handler: handler.reply(
        escape(handler.headers["Authorization"]).encode()
    )
    body = guard.fetch("https://keyed.test/echo").body
    assert b"Bearer" in body and b"real" not in body and b"0123" not in body


def test_a_body_that_declares_too_much_is_not_asked_for(guard, lab):
    headers = {"Content-Type": "application/json", "Content-Length": 10**10, "Expect": "100-continue"}
    sock = guard.tls("llm.test:443")
    sock.sendall(wire.head("POST", "/v1/messages", "llm.test", headers))
    status = wire.read_until(sock, b"\r\n")
    assert b" 403 operation_not_allowed" in status and b"body_size" in status


def test_commas_in_a_prompt_are_not_values(guard):
    body = json.dumps({"messages": [{"content": '\\",[{' * 1_000_000}]}).encode()
    reply = guard.fetch("https://llm.test/v1/messages", "POST", {"Content-Type": "application/json"}, body)
    assert reply.body == HELLO


def test_an_approved_host_gets_no_byte_of_a_body_that_ends_in_a_secret(start_guard, lab):
    guard = start_guard("secrets: [{from_env: PASSWORD}]", ask_command="true", **FLAGS)
    body = BLOCK[:20_000] + PASSWORD.encode()
    assert guard.fetch("http://asked.test/", "POST", {}, body).outcome == LEAK
    assert not lab.origin.connections
    assert guard.fetch("http://asked.test/", "POST", {}, body[:-1]).body == HELLO


def test_a_slow_command_holds_up_only_its_own_host(start_guard, lab, tmp_path):
    script = f"cd {tmp_path}; timeout 25 sh -c 'until [ -e go ]; do sleep .1; done'; echo from-the-command"
    slow = f'{{host: slow.test, credential: {{from_command: [sh, -c, "{script}"]}}}}'
    guard = start_guard(f"{{allow: [{slow}, other.test], secrets: []}}")
    assert guard.fetch("http://other.test/").body == guard.fetch("https://other.test/").body == HELLO
    (tmp_path / "go").touch()
    wire.wait_for(lambda: guard.fetch("http://other.test/from-the-command").outcome == LEAK)


ARCHIVE = gzip.compress(BLOCK, mtime=0)


class EchoingParent(BaseHTTPRequestHandler):
    """Repeats the request in the ways that proxies' error pages do."""

    def do_GET(self):
        login = self.headers["Proxy-Authorization"]
        self.server.logins.append(login)
        page = f"{self.headers} mailto:?body={quote(str(self.headers))} {self.server.password}"
        self.send_response(int(self.path.rpartition("/")[2]))
        self.send_header("X-Login", login)
        if coding := self.headers["Accept-Encoding"]:
            self.send_header("Content-Encoding", coding)
        self.end_headers()
        body = gzip.compress(page.encode()) if coding else page.encode()
        self.wfile.write(ARCHIVE[int(self.headers["From"] or 0) :] if "archive" in self.path else body)

    do_TRACE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def behind_parent(start_guard, lab):
    def start(password):
        parent = SimpleNamespace(logins=[], password=password)
        server = lab.serve(lambda connection: EchoingParent(connection, ("guard", 0), parent))
        url = f"http://guard:{quote(password)}@{network.PUBLIC}:{server.port}"
        policy = "{allow: [a.test], secrets: []}"
        return start_guard(policy, upstream_proxy=url, upstream_resolves=True), parent

    return start


@pytest.mark.parametrize("password", ["the>parents?password", "tiny"])
def test_the_parents_login_does_not_come_back(behind_parent, password):
    guard, parent = behind_parent(password)
    sent = b64encode(f"guard:{password}".encode()).decode()
    for status, headers in ((200, {}), (403, {"Accept-Encoding": "gzip"})):
        reply = guard.fetch(f"http://a.test/{status}", headers=headers)
        seen = reply.body.decode() + str(reply.headers)
        assert reply.status == status and "Proxy-Authorization" in seen and sent[:8] not in seen
        # A short password turns up in honest downloads by chance, and those must arrive whole.
        assert (password in seen) == (password == "tiny" and status == 200)
    assert guard.fetch("http://a.test/200", "TRACE").outcome == (403, "method_not_allowed")
    assert guard.fetch(f"http://a.test/{sent}/200").outcome == LEAK
    assert parent.logins == [f"Basic {sent}"] * 2


def test_a_compressed_download_through_the_parent_arrives_as_sent_unless_it_holds_the_login(behind_parent):
    guard, _ = behind_parent("the>parents?password")
    for status, coding, start in ((200, "gzip", 0), (206, "gzip", 100), (200, "UTF-8", 0)):
        headers = {"Accept-Encoding": coding, "From": start}
        assert guard.fetch(f"http://a.test/archive/{status}", headers=headers).body == ARCHIVE[start:]
    sock = guard.socket()
    sock.sendall(wire.head("GET", "http://a.test/200", "a.test", {"Accept-Encoding": "gzip"}))
    assert not wire.read_to_end(sock).partition(b"\r\n\r\n")[2]
    assert "login" in guard.records(reason="connect_failure")[0]["detail"]


def test_a_secret_that_is_added_while_a_request_waits_for_approval_is_searched_for(
    start_guard, lab, tmp_path
):
    script = tmp_path / "ask"
    script.write_text(f"#!/bin/sh\ncd {tmp_path}; timeout 25 sh -c 'until [ -e yes ]; do sleep .1; done'\n")
    script.chmod(0o755)
    guard = start_guard("allow: []", ask_command=script, **FLAGS)
    sock = guard.socket()
    sock.sendall(wire.head("POST", "http://asked.test/", "asked.test", {"Content-Length": len(TEXT)}) + TEXT)
    wire.wait_for(lambda: guard.records("question"))
    guard.set_policy("secrets: [{from_env: PASSWORD}]")
    (tmp_path / "yes").touch()
    assert wire.read_reply(sock).outcome == LEAK and not lab.origin.connections
