"""Rules for operations, and secrets, as a raw client meets them."""

import gzip
import json
import sys
import threading
from base64 import b64encode

import brotli
import pytest
import zstandard

from tests.lab import wire
from tests.lab.lab import HELLO
from tests.lab.origin import BLOCK

KEY, PASSWORD = "sk-the-real-key-0123", "correct-horse-battery"
JSON = {"Content-Type": "application/json"}
REFUSED, LEAK = (403, "operation_not_allowed"), (403, "secret_in_request")
COMMAND = "import sys; f = open(sys.argv[1], 'a'); print('command-token-%d' % f.tell()); f.write('x')"
POLICY = """
allow:
  - {host: api.test, graphql: {path: /graphql, mutations: [createPullRequest]}}
  - {host: api.test, methods: [GET, POST], websocket: true}
  - {host: only.test, graphql: {}}
  - {host: llm.test, model_api: {hosted_tools: ["web_search_*"]}, websocket: true}
  - {host: keyed.test, credential: {username: me, from_env: KEY}}
  - {host: vault.test, credential: {from_command: [PYTHON, -c, "COMMAND", RUNS], ttl: 1h}}
  - {host: broken.test, credential: {from_command: [PYTHON, -c, "print('half-a-secret'); exit(3)"]}}
  - {host: seen.test, inspect: true}
  - {host: admin.test, inspect: true}
  - "*.open.test"
secrets:
  - {from_env: PASSWORD, except: [admin.test]}
  - {from_file: CANARY}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "canary").write_text("first-canary-value\n")
    return folder


@pytest.fixture(scope="module")
def watching(start_module_guard, folder):
    policy = POLICY.replace("PYTHON", sys.executable).replace("COMMAND", COMMAND)
    policy = policy.replace("RUNS", str(folder / "runs")).replace("CANARY", str(folder / "canary"))
    return start_module_guard(policy, env={"KEY": KEY, "PASSWORD": PASSWORD}, limit=["body_size=100KB"])


@pytest.fixture
def guard(watching, lab):
    yield watching
    watching.close_sockets()
    assert not any(secret in watching.log_file.read_text() + watching.output for secret in (KEY, PASSWORD))


def graphql(guard, query, url="https://api.test/graphql", headers=JSON):
    return guard.fetch(url, "POST", headers, json.dumps({"query": query}).encode())


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_mutation_must_be_listed_whatever_a_wider_entry_allows(guard, lab, scheme):
    url = f"{scheme}://api.test/graphql"
    reply = graphql(guard, "mutation { createPullRequest: createGist { id } }", url)
    assert reply.outcome == REFUSED and "createGist" in json.loads(reply.body)["errors"][0]["message"]
    assert guard.record_of(reply)["detail"] == "mutation 'createGist'"
    assert guard.fetch(f"{url}?query=mutation%7BcreateGist%7D").outcome == REFUSED
    assert not lab.origin.requests
    assert graphql(guard, "mutation { createPullRequest { id } }", url).body == HELLO
    assert guard.fetch(f"{scheme}://api.test/other", "POST", body=b"anything").body == HELLO


@pytest.mark.parametrize(
    "path",
    ["/graphql/", "/GraphQL", "//graphql", "/graph%71l", "/a/../graphql", "/graphql;a", "/graphql.json"],
)
def test_another_spelling_of_the_path_is_no_way_round(guard, lab, path):
    assert graphql(guard, "mutation { createGist }", f"https://api.test{path}").outcome == REFUSED
    assert not lab.origin.requests


def test_nor_is_a_header_that_names_another_path(guard, lab):
    headers = JSON | {"X-Original-URL": "/graphql"}
    assert graphql(guard, "mutation { createGist }", "https://api.test/other", headers).status == 403
    assert not lab.origin.requests


def test_an_entry_allows_its_own_requests_and_nothing_else(guard):
    assert graphql(guard, "{ a }", "https://only.test/graphql").body == HELLO
    assert guard.fetch("https://only.test/other").outcome == REFUSED


@pytest.mark.parametrize("url", ["https://api.test/graphql?query=%7Ba%7D", "https://llm.test/websocket"])
def test_an_upgrade_is_refused_where_its_messages_would_not_be_judged(guard, lab, url):
    assert guard.fetch(url, headers={"Connection": "Upgrade", "Upgrade": "websocket"}).outcome == REFUSED
    assert not lab.origin.requests


def test_a_body_past_the_limit_is_refused(guard, lab):
    reply = graphql(guard, "{ a }" + " " * 100_000)
    assert reply.outcome == REFUSED and b"body_size" in reply.body and not lab.origin.requests


def test_a_held_body_arrives_whole_however_it_was_sent(guard, lab):
    body = gzip.compress(b'{"tools": [{"type": "web_search_20250305"}]}', mtime=0)
    sock = guard.tls("llm.test:443")
    headers = JSON | {"Content-Encoding": "gzip", "Transfer-Encoding": "chunked", "Expect": "100-continue"}
    sock.sendall(wire.head("POST", "/upload", "llm.test", headers))
    assert b" 100 " in wire.read_until(sock, b"\r\n\r\n") and not lab.origin.requests
    sock.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
    assert json.loads(wire.read_reply(sock).body)["size"] == len(body)
    again = wire.ask(sock, "POST", "/upload", "llm.test", JSON, b'{"tools": [{"type": "web_fetch"}]}')
    assert again.outcome == REFUSED and len(lab.origin.requests) == 1


@pytest.mark.parametrize(
    ("target", "headers", "body"),
    [
        (f"/{PASSWORD}", {}, None),
        (f"/?q={PASSWORD.encode().hex()}", {}, None),
        ("/", {"Authorization": "Basic " + b64encode(f"me:{PASSWORD}".encode()).decode()}, None),
        ("/", {PASSWORD: "x"}, None),
        ("/", {}, f"a={PASSWORD.replace('-', '%2d')}".encode()),
        ("/", {"Content-Encoding": "gzip"}, gzip.compress(PASSWORD.encode() * 9, mtime=0)),
    ],
)
@pytest.mark.parametrize("origin", ["https://seen.test", "http://a.open.test"])
def test_a_secret_does_not_leave(guard, lab, origin, target, headers, body):
    reply = guard.fetch(origin + target, "POST", headers, body)
    assert reply.outcome == LEAK and not lab.origin.requests
    assert guard.record_of(reply)["detail"] == "the variable PASSWORD"
    assert PASSWORD.encode().hex() not in guard.log_file.read_text()
    assert guard.fetch(f"https://admin.test{target}", "POST", headers, body).body == HELLO


@pytest.mark.parametrize("host", [f"{PASSWORD}.open.test", f"{PASSWORD}.unlisted.test"])
def test_a_secret_in_a_host_name_is_not_looked_up(guard, lab, host):
    assert guard.connect(f"{host}:443").outcome == guard.fetch(f"http://{host}/").outcome == LEAK
    assert not lab.dns.queries


@pytest.mark.parametrize("ending", [b"1\r\ny\r\n0\r\n\r\n", b"0\r\nX-A: %s\r\n\r\n" % PASSWORD.encode()])
def test_a_long_upload_is_cut_before_the_secret(guard, lab, ending):
    received, done = bytearray(), threading.Event()

    def keep(handler):
        try:
            while piece := handler.rfile.read1(65536):
                received.extend(piece)
        finally:
            done.set()

    lab.origin.routes["/keep"] = keep
    sock = guard.tls("seen.test:443")
    sock.sendall(wire.head("POST", "/keep", "seen.test", {"Transfer-Encoding": "chunked"}))
    sock.sendall(b"%x\r\n%s\r\n" % (len(BLOCK), BLOCK))
    wire.wait_for(lambda: len(received) > len(BLOCK) / 2)
    sock.sendall(b"14\r\n%s\r\n" % PASSWORD[:-1].encode())
    sock.sendall(ending)
    assert wire.read_reply(sock).outcome == LEAK
    assert done.wait(15) and b"correct" not in received


def test_a_decoders_window_counts_as_a_held_body(guard, lab):
    def post(size):
        body = brotli.compress(bytes(size), quality=4, lgwin=24)
        return guard.fetch("https://seen.test/", "POST", {"Content-Encoding": "br"}, body)

    assert post(16 << 20).outcome == (503, "too_many_connections") and not lab.origin.requests
    assert post(8 << 20).body == post(8 << 20).body == HELLO


def test_a_credential_counts_except_at_its_own_host(guard):
    assert guard.fetch(f"https://seen.test/?{KEY}").outcome == LEAK
    assert guard.fetch(f"https://keyed.test/?{KEY}").body == HELLO


def test_a_secret_that_may_pass_is_still_kept_out_of_the_log(guard):
    assert guard.fetch(f"https://keyed.test/{KEY}").body == HELLO
    assert guard.fetch(f"http://unlisted.test/{KEY}").status == 403


def test_a_rotated_file_counts_at_once(guard, folder):
    assert guard.fetch("https://seen.test/second-canary-value").body == HELLO
    (folder / "canary").write_text("second-canary-value\n")
    assert guard.fetch("https://seen.test/second-canary-value").outcome == LEAK


@pytest.mark.parametrize(
    ("coding", "compress"),
    [("identity", bytes), ("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstandard.compress)],
)
def test_an_echoed_credential_is_masked(guard, lab, coding, compress):
    def echo(handler):
        sent = handler.headers["Authorization"]
        body = compress(f"{sent} {KEY} {KEY[:5]}".encode())
        handler.wfile.write(
            f"HTTP/1.1 200 {KEY}\r\nX-Echo: {sent}\r\nContent-Encoding: {coding}\r\n".encode()
        )
        handler.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n")
        for byte in body:
            handler.wfile.write(b"1\r\n%c\r\n" % byte)
        handler.wfile.write(b"0\r\n\r\n")

    lab.origin.routes["/echo"] = echo
    reply = guard.fetch("https://keyed.test/echo", headers={"Accept-Encoding": coding})
    basic = "Basic " + "*" * len(b64encode(f"me:{KEY}".encode()))
    assert reply.body.decode() == f"{basic} {'*' * len(KEY)} {KEY[:5]}"
    assert reply.headers["X-Echo"] == basic and KEY not in reply.phrase


def test_a_decoded_response_is_not_chunked_for_an_old_client(guard, lab):
    body = gzip.compress(KEY.encode(), mtime=0)
    lab.origin.routes["/old"] = lambda handler: handler.reply(body, headers={"Content-Encoding": "gzip"})
    sock = guard.tls("keyed.test:443")
    sock.sendall(b"GET /old HTTP/1.0\r\n\r\n")
    assert wire.read_to_end(sock).endswith(b"\r\n\r\n" + b"*" * len(KEY))


def test_a_response_that_cannot_be_masked_is_not_passed_on(guard, lab):
    lab.origin.routes["/odd"] = lambda handler: handler.reply(b"x", headers={"Content-Encoding": "compress"})
    assert guard.fetch("https://keyed.test/odd").status == 502


def test_a_commands_output_is_kept_and_watched(guard, lab):
    # Each worker runs the command for itself, and gets another token. A connection stays with one worker.
    sock = guard.socket()
    for _ in range(2):
        assert wire.ask(sock, "GET", "https://vault.test/", "vault.test").body == HELLO
    first, second = (seen.headers["Authorization"].removeprefix("Bearer ") for seen in lab.origin.requests)
    assert first == second and first.startswith("command-token-")
    assert wire.ask(sock, "GET", f"https://seen.test/{first}", "seen.test").outcome == LEAK


def test_a_command_that_fails_refuses_its_own_host_only(guard, lab):
    reply = guard.fetch("https://broken.test/")
    assert reply.status == 503 and not lab.origin.requests
    wire.wait_for(lambda: "exited with 3" in guard.output)
    assert "half-a-secret" not in guard.log_file.read_text()


def test_a_credential_that_a_reload_takes_away_during_its_command_is_not_sent(start_guard, lab, tmp_path):
    script = f"cd {tmp_path}; touch began; timeout 25 sh -c 'until [ -e go ]; do sleep .1; done'; echo {KEY}"
    guard = start_guard(f'allow: [{{host: a.test, credential: {{from_command: [sh, -c, "{script}"]}}}}]')
    sock = guard.tls("a.test:443")
    sock.sendall(wire.head("GET", "/", "a.test", {}))
    wire.wait_for((tmp_path / "began").exists)
    guard.set_policy("allow: [{host: a.test, inspect: true}]")
    (tmp_path / "go").touch()
    assert wire.read_reply(sock).status == 503 and not lab.origin.requests
    assert guard.fetch("https://a.test/").body == HELLO


def test_a_request_with_many_operations_is_judged_whole_and_cut_if_its_rule_changes(start_guard, lab):
    def mutations(*names):
        body = json.dumps({"query": f"mutation {{ {' '.join(names)} }}"}).encode()
        return wire.head("POST", "/graphql", "api.test", JSON | {"Content-Length": len(body)}) + body

    rule, many = (
        'allow: [{{host: api.test, graphql: {{mutations: ["{}"]}}}}{}]',
        [f"ok{n}" for n in range(50)],
    )
    guard, answer = start_guard(rule.format("ok*", "")), threading.Event()
    lab.origin.routes["/graphql"] = lambda handler: answer.wait(30)
    refused, waiting = guard.tls("api.test:443"), guard.tls("api.test:443")
    refused.sendall(mutations(*many, "drop"))
    assert guard.record_of(wire.read_reply(refused))["detail"] == "mutation 'drop'"
    waiting.sendall(mutations(*many))
    wire.wait_for(lambda: lab.origin.requests)
    guard.set_policy(rule.format("ok*", ", other.test"))
    assert guard.fetch("http://other.test/").body == HELLO and len(guard.records(decision="deny")) == 1
    guard.set_policy(rule.format("ok1*", ""))
    assert wire.read_reply(waiting).outcome == REFUSED
    answer.set()
