"""Inside allowed hosts: methods, paths, credentials and upload limits."""

import base64
import json
import queue
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trustme

from tests.lab import servers, wire
from tests.lab.lab import HELLO

SECRET = "s3cr3t-value"
PORT = 7002
POLICY = f"""
allow:
  - "*.example.com:8080"
  - plain.example.com
  - {{host: code.example.com, methods: [GET, HEAD], paths: ["/pub/*", "/acme/**"]}}
  - {{host: code.example.com, methods: [POST], paths: [/acme/*/git-upload-pack]}}
  - host: llm.example.com
    ports: [80, 443, {PORT}]
    credential:
      {{header: Authorization, format: "Bearer {{secret}}", from_env: LLM_KEY, strip: [x-api-key, cookie]}}
  - {{host: key.example.com, credential: {{header: X-Api-Key, from_env: LLM_KEY}}}}
  - {{host: git.example.com, credential: {{username: x-access-token, from_env: LLM_KEY}}}}
"""
FLAGS = {"env": {"LLM_KEY": SECRET}}


@pytest.fixture(params=["http", "https"])
def code(request):
    return f"{request.param}://code.example.com"


def test_only_entries_that_ask_for_it_are_decrypted(guard):
    def issuer(host):
        return str(guard.tls(f"{host}:443").getpeercert()["issuer"])

    assert "egressguard" in issuer("code.example.com")
    assert "egressguard" not in issuer("plain.example.com")


def test_methods_and_paths_hold_as_pairs(guard, lab, code):
    allowed = [
        ("GET", "/pub/a?x=../../admin"),
        ("HEAD", "/acme"),
        ("GET", "/acme/@demo%2fwidget/dir%2Ffile"),
        ("POST", "/acme/repo/git-upload-pack"),
    ]
    refused = [
        ("DELETE", "/pub/a", "method_not_allowed"),
        ("get", "/pub/a", "method_not_allowed"),
        ("POST", "/acme/repo/git-receive-pack", "path_not_allowed"),
        ("GET", "/admin", "path_not_allowed"),
        ("GET", "/pub/a/b", "path_not_allowed"),
        ("GET", "/pub/a%2fb", "path_not_allowed"),
        ("GET", "/pub/../admin", "path_not_allowed"),
        ("GET", "/pub/%2e%2e/admin", "path_not_allowed"),
        ("GET", "/pub/..%2fadmin", "path_not_allowed"),
        ("GET", "/acme/%252e%252e/admin", "path_not_allowed"),
        ("GET", "/acme/..\\admin", "path_not_allowed"),
        ("GET", "/acme/..;/admin", "path_not_allowed"),
    ]
    for method, path in allowed:
        assert guard.fetch(code + path, method).status == 200, path
    for method, path, reason in refused:
        assert guard.fetch(code + path, method).outcome == (403, reason), path
    assert [(seen.method, seen.target) for seen in lab.origin.requests] == allowed


@pytest.mark.parametrize(
    ("headers", "body", "reason"),
    [
        ({"X-HTTP-Method-Override": "DELETE"}, None, "method_not_allowed"),
        ({"X_Method_Override": "DELETE"}, None, "method_not_allowed"),
        ({"X.HTTP.Method.Override": "DELETE"}, None, "method_not_allowed"),
        ({"X-Original-URL": "/admin"}, None, "path_not_allowed"),
        ({}, wire.head("DELETE", "/admin", "code.example.com"), "method_not_allowed"),
        ({"Connection": "Upgrade", "Upgrade": "websocket"}, None, "protocol_not_allowed"),
        ({"Transfer-Encoding": "chunked"}, b"0\r\n\r\n", "invalid_request"),
    ],
)
def test_there_is_no_way_round_a_restriction(guard, lab, code, headers, body, reason):
    assert guard.fetch(f"{code}/pub/a", "GET", headers, body).reason == reason
    assert lab.origin.requests == []


def test_a_restricted_host_gets_nothing_from_a_wider_entry(guard):
    assert guard.fetch("http://other.example.com:8080/").body == HELLO
    assert guard.fetch("http://code.example.com:8080/pub/a").reason == "port_not_allowed"


def test_a_body_for_a_refused_path_goes_nowhere(guard, lab, code):
    assert guard.fetch(f"{code}/admin", "POST", body=bytes(3_000_000)).reason == "path_not_allowed"
    assert lab.origin.requests == []


def test_target_sni_and_host_must_agree(guard, lab):
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        guard.tls("code.example.com:443", server_name="plain.example.com")
    for target, host in (
        ("/pub/a", "plain.example.com"),
        ("https://plain.example.com/pub/a", "code.example.com"),
    ):
        assert wire.ask(guard.tls("code.example.com:443"), "GET", target, host).reason == "host_mismatch"
    assert lab.origin.requests == []


def test_raw_bytes_do_not_pass_a_decrypted_entry(guard, lab):
    for sock in (guard.tunnel("code.example.com:443"), guard.tls("code.example.com:443")):
        sock.sendall(b"hello\n")
        assert wire.read_reply(sock).status in (400, 403)
    assert lab.origin.requests == []


@pytest.mark.parametrize(
    ("host", "header", "value"),
    [
        ("llm", "Authorization", f"Bearer {SECRET}"),
        ("key", "X-Api-Key", SECRET),
        ("git", "Authorization", "Basic " + base64.b64encode(f"x-access-token:{SECRET}".encode()).decode()),
    ],
)
def test_the_credential_replaces_whatever_the_client_sent(guard, lab, host, header, value):
    sent = {header: "mine", header.upper().replace("-", "_"): "mine", "Connection": header}
    assert guard.fetch(f"https://{host}.example.com/", headers=sent).body == HELLO
    headers = lab.origin.requests[0].headers
    assert headers.get_all(header) == [value]
    assert "mine" not in str(headers)


def test_other_logins_are_stripped_from_headers_and_trailers(guard, lab):
    sock = guard.tls("llm.example.com:443")
    headers = {
        "Cookie": "mine",
        "X-API-Key": "mine",
        "X-Forwarded-Host": "mine",
        "Transfer-Encoding": "chunked",
    }
    sock.sendall(
        wire.head("POST", "/upload", "llm.example.com", headers) + b"0\r\nAuthorization: mine\r\n\r\n"
    )
    assert wire.read_reply(sock).status == 200
    (seen,) = lab.origin.requests
    assert "mine" not in f"{seen.headers}{seen.trailers}"


def test_the_secret_goes_nowhere_else(guard, lab):
    replies = [
        guard.fetch("http://llm.example.com/"),
        wire.ask(guard.tunnel("llm.example.com:443"), "GET", "/", "llm.example.com"),
        guard.fetch("https://llm.example.com/", "TRACE"),
        guard.fetch("https://llm.example.com/", "trace"),
        guard.fetch("https://llm.example.com:8443/"),
        guard.fetch("https://code.example.com/pub/a"),
    ]
    reasons = ["protocol_not_allowed"] * 2 + ["method_not_allowed"] * 2 + ["port_not_allowed", None]
    assert [reply.reason for reply in replies] == reasons
    visible = [guard.log_file.read_text(), guard.output, guard.admin("/metrics")[1], str(replies)]
    assert SECRET not in "".join(visible + [str(seen.headers) for seen in lab.origin.requests])


@pytest.mark.parametrize("fault", ["another name", "unknown root", "not tls"])
def test_the_origin_is_verified_against_the_connect_host(guard, lab, fault):
    context = lab.pki.context_for("plain.example.com")
    if fault == "unknown root":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("llm.example.com").configure_cert(context)
    if fault == "not tls":
        lab.serve(lambda connection: connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"), port=PORT)
    else:
        lab.serve(lambda connection: lab.origin.serve_https(connection, context), port=PORT)
    reply = guard.fetch(f"https://llm.example.com:{PORT}/")
    assert reply.outcome == (502, None)
    assert guard.record_of(reply)["reason"] == "upstream_tls_failure"
    assert (b"--upstream-ca" in reply.body) == (fault != "not tls")
    assert fault == "not tls" or b"retrying will not help" in reply.body
    assert lab.origin.requests == []


def test_a_secret_file_can_be_rotated_and_must_exist(guard, lab):
    secret = guard.policy_file.with_name("token")
    record = guard.set_policy("allow: [{host: llm.example.com, credential: {from_file: token}}]")
    assert "the secret for llm.example.com is missing" in record["errors"][0]
    assert guard.after_load(lambda: secret.write_text("first\n"))["result"] == "loaded"
    sock = guard.tls("llm.example.com:443")
    wire.ask(sock, "GET", "/", "llm.example.com")
    secret.write_text("second\r\n")
    wire.ask(sock, "GET", "/", "llm.example.com")
    secret.unlink()
    assert wire.ask(sock, "GET", "/", "llm.example.com", {"Authorization": "mine"}).status == 503
    assert [seen.headers["Authorization"] for seen in lab.origin.requests] == [
        "Bearer first",
        "Bearer second",
    ]


def test_report_mode_reports_methods_and_paths_but_guards_credentials(guard):
    guard.set_policy("""
        mode: report
        allow:
          - {host: code.example.com, methods: [GET], paths: [/pub/*]}
          - {host: llm.example.com, methods: [GET], credential: {from_env: LLM_KEY}}
    """)
    assert guard.fetch("https://code.example.com/pub/a", "POST").status == 200
    assert guard.fetch("https://code.example.com/admin").status == 200
    assert [r["reason"] for r in guard.records(decision="would_deny")] == [
        "method_not_allowed",
        "path_not_allowed",
    ]
    assert guard.fetch("https://llm.example.com/", "POST").reason == "method_not_allowed"
    assert guard.fetch("https://llm.example.com:8443/").reason == "port_not_allowed"


@pytest.mark.parametrize(("scheme", "more"), [("http", ""), ("https", ""), ("https", ", inspect: true")])
def test_parallel_uploads_share_one_limit_and_downloads_are_free(guard, lab, name, scheme, more):
    guard.set_policy(f"allow: [{{host: {name}, upload_limit: 1MB/hour{more}}}]")
    prefix = f"http://{name}" if scheme == "http" else ""
    socks = [guard.socket() if scheme == "http" else guard.tls(f"{name}:443") for _ in range(21)]
    download = socks.pop()
    download.sendall(wire.head("GET", f"{prefix}/bytes/30000000", name))
    wire.wait_for(lambda: lab.origin.requests)

    def upload(sock):
        with suppress(OSError):
            sock.sendall(wire.head("POST", f"{prefix}/upload", name, {"Transfer-Encoding": "chunked"}))
            for _ in range(200):
                sock.sendall(b"2710\r\n" + bytes(10_000) + b"\r\n")
        wire.read_to_end(sock)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(upload, socks))
    assert len(wire.read_reply(download).body) == 30_000_000
    assert 0 < sum(seen.body_size for seen in lab.origin.requests) <= 1_000_000
    assert len(guard.records(host=name, reason="upload_limit_exceeded")) == 20

    guard.set_policy(f"allow: [other.test, {{host: {name}, upload_limit: 1MB/hour, note: edited{more}}}]")
    assert guard.fetch(f"{scheme}://{name}/").outcome == (403, "upload_limit_exceeded")


def test_a_spent_limit_lets_no_name_out_through_dns(guard, lab, name):
    guard.set_policy(f'allow: [{{host: "*.{name}", upload_limit: 100/day}}]')
    statuses = [guard.connect(f"{'x' * 40}{number}.{name}:443").status for number in range(3)]
    assert statuses == [200, 403, 403]
    assert len({asked for asked, _ in lab.dns.queries}) == 1


def test_bytes_that_are_not_utf_8_and_bodies_on_options_are_refused(guard, lab):
    guard.set_policy("allow: [{host: code.example.com, methods: [GET, OPTIONS], paths: [/pub/**]}]")
    overlong = wire.head("GET", "http://code.example.com/pub/DOTS/admin", "code.example.com")
    assert guard.send(overlong.replace(b"DOTS", b"\xc0\xae\xc0\xae")).reason == "path_not_allowed"
    assert guard.fetch("http://code.example.com/pub/a", "OPTIONS", body=b"x").reason == "method_not_allowed"
    assert guard.fetch("http://code.example.com/pub/a", "OPTIONS").status == 200


def test_an_origin_is_not_heard_while_the_client_stalls_its_handshake(guard, lab):
    outcome = queue.Queue()

    def flood(connection):
        connection = lab.pki.context_for("llm.example.com").wrap_socket(connection, server_side=True)
        connection.settimeout(0.5)
        with connection, suppress(TimeoutError):
            for _ in range(200):
                connection.sendall(bytes(1_000_000))
            outcome.put("swallowed")
        outcome.put("pushed back")

    lab.serve(flood, port=PORT)
    guard.tunnel(f"llm.example.com:{PORT}").sendall(wire.real_hello("llm.example.com"))
    assert outcome.get(timeout=30) == "pushed back"


def test_an_upload_that_cannot_fit_is_refused_before_it_starts(guard, lab, name):
    guard.set_policy(f"allow: [{{host: {name}, upload_limit: 10KB/day}}]")
    assert guard.fetch(f"http://{name}/upload", "PUT", body=bytes(10_001)).reason == "upload_limit_exceeded"
    assert json.loads(guard.fetch(f"http://{name}/upload", "PUT", body=bytes(9000)).body)["size"] == 9000
    assert len(lab.origin.requests) == 1


def test_a_limit_added_by_a_reload_governs_tunnels_that_are_open(guard, lab, name):
    lab.serve(servers.echo, port=PORT)
    entry = f"host: {name}, ports: [{PORT}], protocol: tcp"
    guard.set_policy(f"allow: [{{{entry}}}]")
    sock = guard.tunnel(f"{name}:{PORT}")
    sock.sendall(b"x")
    assert sock.recv(1) == b"x"
    guard.set_policy(f"allow: [{{{entry}, upload_limit: 100/minute}}]")
    sock.sendall(bytes(101))
    assert len(wire.read_to_end(sock)) <= 100
    assert guard.records()[-1]["reason"] == "upload_limit_exceeded"


def test_https_without_connect_is_under_the_entrys_rules(guard, lab):
    def ask(host, method, path):
        return guard.send(wire.head(method, f"https://{host}{path}", host))

    assert ask("code.example.com", "GET", "/admin").reason == "path_not_allowed"
    assert ask("key.example.com", "GET", "/").body == HELLO
    assert [seen.headers["X-Api-Key"] for seen in lab.origin.requests] == [SECRET]
    assert lab.origin.connections[0][1] == 443


@pytest.mark.parametrize("way", ["tunnel", "http"])
def test_at_an_upload_limit_no_more_is_charged_than_is_sent(guard, lab, name, way):
    lab.serve(wire.read_to_end, port=PORT)
    guard.set_policy(f"allow: [{{host: {name}, ports: [{PORT}], protocol: tcp, upload_limit: 1000/day}}]")
    if way == "tunnel":
        sock = guard.tunnel(f"{name}:{PORT}")
        sock.sendall(bytes(2000))
    else:
        sock = guard.socket()
        head = wire.head("PUT", f"http://{name}:{PORT}/", name, {"Transfer-Encoding": "chunked"})
        sock.sendall(head + b"7d0\r\n" + bytes(2000) + b"\r\n")
    wire.read_to_end(sock)
    refusal = guard.records(host=name, reason="upload_limit_exceeded")[0]
    (closed,) = wire.wait_for(lambda: guard.records("close", id=refusal["id"]))
    # The look-up took the name's length. HTTP's framing, which the guard writes, is not charged.
    assert 0 <= closed["bytes_up"] - (1000 - len(name)) <= (0 if way == "tunnel" else 60)
