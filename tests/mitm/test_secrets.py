"""No secret of the policy is in what mitmdump prints, saves or exports, whatever becomes of the request."""

import gzip
import json
import re
from base64 import b64encode

import pytest
from mitmproxy import io

from tests.lab import http2, wire
from tests.lab.lab import HELLO

# Each half is looked for on its own, in case a secret is cut or spread over two fields.
HALVES = ("Zebra-Crossing", "Quokka-Parade")
SECRET = "-".join(HALVES)
ENV = {"WORD": SECRET, "SLASHED": "/".join(HALVES), "COLON": ":".join(HALVES)}
POLICY = """
secrets:
  - {from_env: WORD, except: [admin.test]}
  - {from_env: SLASHED}
  - {from_env: COLON}
allow:
  - a.test
  - "*.example.com"
  - {host: admin.test, inspect: true}
  - {host: read.test, ports: [443, 7012], methods: [GET], paths: [/pub/**]}
  - {host: tools.test, mcp: {tools: [search]}}
"""
EDITOR = """
def request(flow):
    flow.request.headers["X-Edited"] = "yes"

def responseheaders(flow):
    flow.response.headers["X-Edited"] = "yes"
"""


@pytest.fixture
def guard(start_guard, tmp_path):
    (tmp_path / "editor.py").write_text(EDITOR)
    extra = ["-w", tmp_path / "flows", "--set", f"hardump={tmp_path}/har", "--flow-detail", "4"]
    return start_guard(POLICY, "mitmdump", env=ENV, extra=[*extra, "-s", tmp_path / "editor.py"])


def saved_flows(guard, folder):
    """Stops the guard, and checks that nothing it wrote has a secret."""
    guard.fetch("http://a.test/last")
    wire.wait_for(lambda: "a.test/last" in guard.output)
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    assert "Traceback" not in guard.output, guard.output
    with (folder / "flows").open("rb") as file:
        flows = list(io.FlowReader(file).stream())
    decoded = [str(flow.response.get_content(strict=False)) for flow in flows if flow.response]
    written = [guard.output, (folder / "flows").read_text("latin-1"), (folder / "har").read_text(), *decoded]
    for text in (*HALVES, b64encode(SECRET.encode()).decode()[:-4]):
        assert re.findall(f"(?is).{{0,60}}{text}.{{0,60}}", "".join(written)) == []
    return [flow for flow in flows if flow.request.method != "CONNECT" or flow.response.status_code != 200]


def test_a_refused_request_is_shown_without_its_secret(guard, lab, tmp_path):
    call = {"jsonrpc": "2.0", "id": SECRET, "method": "tools/call", "params": {"name": SECRET}}
    replies = [
        guard.fetch(f"http://a.test/{SECRET}"),
        guard.fetch(f"http://bad.test/?key={SECRET}"),
        guard.fetch(f"http://bad.test/{b64encode(SECRET.encode()).decode()}"),
        guard.fetch(f"https://read.test/private/{SECRET}"),
        guard.fetch(f"http://{SECRET}.example.com/"),
        guard.fetch(f"http://{'-.'.join(HALVES)}.bad.test/"),
        guard.fetch(f"https://{SECRET}.example.com/"),
        guard.connect(f"{SECRET}.bad.test:port"),
        guard.fetch("http://bad.test/", SECRET),
        guard.fetch("http://bad.test/", headers={"Authorization": f"Bearer {SECRET}", SECRET: "1"}),
        guard.fetch("http://bad.test/", headers=dict([HALVES])),
        guard.fetch("http://bad.test/", headers={f"X-{n}": "1" for n in range(200)} | {"X-Key": SECRET}),
        guard.fetch("http://a.test/", "POST", body=SECRET.encode()),
        guard.fetch("http://bad.test/", "POST", body=SECRET.encode()),
        guard.fetch(
            "https://tools.test/mcp", "POST", {"Content-Type": "application/json"}, json.dumps(call).encode()
        ),
        guard.send(wire.head("GET", f"http://{ENV['SLASHED']}", HALVES[0])),
        guard.send(wire.head("GET", f"/{SECRET}", "a.test")),
        guard.send(wire.head("GET", "http://a.test/", f"{SECRET}.test")),
    ]
    assert all(reply.status in (400, 403) for reply in replies)
    http2.Origin(lab, "read.test", 7012)
    assert http2.connect(guard, "read.test:7012").fetch(f"{SECRET}.test", f"/{SECRET}").outcome[0] == 403
    flows = saved_flows(guard, tmp_path)
    assert [flow.response.status_code for flow in flows] == [*(each.status for each in replies), 403, 200]
    assert flows[0].request.url.startswith("http://a.test/withheld-")
    assert flows[0].metadata["egressguard"]["reason"] == "secret_in_request"
    assert [seen.target for seen in lab.origin.requests] == ["/last"]


def test_a_secret_that_may_go_to_a_host_arrives_there_and_is_in_no_flow(guard, lab, tmp_path):
    def echo(handler):
        body = gzip.compress(b"".join(handler.body()) * 3)
        handler.reply(body, headers={"Content-Encoding": "gzip", "Location": handler.path})

    lab.origin.routes["/echo"] = echo
    reply = guard.fetch(f"https://admin.test/echo?{SECRET}", "POST", {"X-Key": SECRET}, SECRET.encode())
    assert gzip.decompress(reply.body).decode() == SECRET * 3
    assert (reply.headers["Location"], reply.headers["X-Edited"]) == (f"/echo?{SECRET}", "yes")
    seen = lab.origin.requests[0]
    assert (seen.target, seen.headers["X-Key"], seen.headers["X-Edited"]) == (
        f"/echo?{SECRET}",
        SECRET,
        "yes",
    )

    sock = guard.tls("admin.test:443")
    chunks = f"1\r\na\r\n0\r\nX-Key: {SECRET}\r\n\r\n".encode()
    sock.sendall(wire.head("POST", "/", "admin.test", {"Transfer-Encoding": "chunked"}) + chunks)
    assert wire.read_reply(sock, "POST").body == HELLO
    assert SECRET.encode() in lab.origin.requests[1].trailers

    assert guard.fetch("https://admin.test/echo", "POST", body=b"harmless").status == 200
    secret, _, harmless, _ = saved_flows(guard, tmp_path)
    assert (secret.request.raw_content, secret.response.raw_content) == (None, None)
    assert (harmless.request.content, harmless.response.content) == (b"harmless", b"harmless" * 3)


def test_a_body_is_decoded_for_the_search_even_if_its_coding_is_withheld(guard, tmp_path):
    headers = {f"X-{n}": "1" for n in range(100)} | {"X-Key": SECRET, "Content-Encoding": "gzip"}
    guard.fetch("https://admin.test/", "POST", headers, gzip.compress(SECRET.encode() * 3))
    assert saved_flows(guard, tmp_path)[0].request.raw_content is None


def test_a_body_that_expands_too_far_to_be_searched_passes_and_is_not_kept(guard, lab, tmp_path):
    bomb = gzip.compress(bytes(17 << 20) + SECRET.encode())
    lab.origin.routes["/bomb"] = lambda handler: handler.reply(bomb, headers={"Content-Encoding": "gzip"})
    assert guard.fetch("http://a.test/bomb").body == bomb
    assert saved_flows(guard, tmp_path)[0].response.raw_content is None
