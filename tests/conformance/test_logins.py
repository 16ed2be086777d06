"""A login's real tokens reach its own hosts, for its own caller, and nothing else."""

import gzip
import hashlib
import json
import socket
import ssl
import struct
import tempfile
import threading
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import pytest

from tests.lab import http2, wire
from tests.lab.fleet import Issuer
from tests.lab.sign_in import CODE, REAL, SignInServer

_KEYS = tempfile.TemporaryDirectory()
ISSUER = Issuer(Path(_KEYS.name))
TOKEN_URL, REVOKE_URL = "https://auth.test/oauth/token", "https://auth.test/oauth/revoke"
POLICY = f"""
allow: ["*.wide.test", auth.test, "tcp://api.test:443", "h2.test:9443", {{host: other.test, inspect: true}}]
logins:
  lab:
    token_url: {TOKEN_URL}
    revoke_url: {REVOKE_URL}
    hosts: [api.test, api.wide.test, unlisted.test]
  second: {{token_url: "https://h2.test:9443/token", hosts: ["h2.test:9443"]}}
clients:
  default: {{}}
  evals: {{signed_by: {ISSUER.file}}}
  reporting: {{token_sha256: {hashlib.sha256(b"stranger").hexdigest()}, mode: report}}
"""
STRANGER = {"Proxy-Authorization": "Basic " + b64encode(b"x:stranger").decode()}
JSON, FORM = {"Content-Type": "application/json"}, {"Content-Type": "application/x-www-form-urlencoded"}
SIGN_IN = {"grant_type": "authorization_code", "code": CODE.partition("#")[0]}


@pytest.fixture
def server(lab):
    return SignInServer(lab.origin)


def post(guard, fields, url=TOKEN_URL, headers=JSON, **options):
    body = urlencode(fields) if headers == FORM else json.dumps(fields)
    return guard.fetch(url, "POST", headers, body.encode(), **options)


def sign_in(guard):
    reply = post(guard, SIGN_IN)
    assert reply.status == 200 and REAL.encode() not in reply.body
    return json.loads(reply.body)


def refresh(guard, tokens, **options):
    return post(guard, {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}, **options)


def whoami(guard, tokens, host="api.test", **options):
    headers = {"Authorization": f"Bearer {tokens['access_token']}"}
    return guard.fetch(f"https://{host}/whoami", headers=headers, **options)


def stored(guard):
    return [path for path in (guard.folder / "state/logins").rglob("*") if path.is_file()]


def echo(handler):
    handler.server.echoed = f"{handler.path} {handler.headers} {b''.join(handler.body()).decode()}"
    handler.reply(
        handler.server.echoed.encode(), headers={"X-Echo": handler.headers.get("Authorization", "")}
    )


@pytest.mark.parametrize("headers", [JSON, FORM], ids=["json", "form"])
def test_a_client_signs_in_refreshes_and_signs_out_with_stand_ins(guard, server, headers):
    before = set(stored(guard))
    tokens = sign_in(guard)
    assert b"ada@example.com" in b64decode(tokens["id_token"].split(".")[1] + "==")
    assert [whoami(guard, tokens, host).status for host in ("api.test", "api.wide.test")] == [200, 200]
    (file,) = set(stored(guard)) - before
    assert (file.stat().st_mode & 0o777, json.loads(file.read_bytes())["version"]) == (0o600, 1)

    for _ in range(2):
        server.expire()
        assert whoami(guard, tokens).status == 401
        again = json.loads(refresh(guard, tokens, headers=headers).body)
        assert [again[key] for key in ("access_token", "refresh_token")] == list(tokens.values())[:2]
        assert whoami(guard, tokens).status == 200

    assert post(guard, {"token": tokens["refresh_token"]}, REVOKE_URL, headers).status == 200
    assert server.events == ["sign-in", "refresh", "refresh", "sign-out"]
    assert not file.exists()
    assert REAL not in guard.log_file.read_text() + guard.output


def test_a_stand_in_is_worthless_anywhere_else(guard, lab, server):
    tokens = sign_in(guard)
    access, bearer = tokens["access_token"], {"Authorization": f"Bearer {tokens['access_token']}"}
    lab.origin.routes["/echo"] = echo

    def real_token_arrives(url, method="GET", headers=bearer, body=None, **options):
        lab.origin.echoed = None
        reply = guard.fetch(url, method, headers, body, **options)
        assert reply.status == 200 and REAL not in f"{reply.headers}{reply.body}"
        return REAL in lab.origin.echoed

    assert real_token_arrives("https://api.test/echo")
    for url in ("https://other.test", "https://auth.test", "https://www.wide.test", "http://api.wide.test"):
        assert not real_token_arrives(f"{url}/echo")
    assert not real_token_arrives("https://api.test/echo", proxy_headers=STRANGER)
    assert not real_token_arrives("https://api.test/echo", "TRACE")
    assert not real_token_arrives(f"https://api.test/echo?access_token={access}", headers={"X-Key": access})
    assert not real_token_arrives("https://api.test/echo", "POST", JSON, json.dumps(tokens).encode())
    values = [f"Bearer {tokens['refresh_token']}", f"Bearer {access} and more"]
    # An error that quotes the header decoded, or cut off, could not be masked.
    values += [f"{scheme} {access}" for scheme in ("Basic", "Negotiate", "A" * 200, "Bearer" + " " * 200)]
    for value in values:
        assert not real_token_arrives("https://api.test/echo", headers={"Authorization": value})

    assert refresh(guard, tokens, proxy_headers=STRANGER).status == 400
    post(guard, {"token": tokens["refresh_token"]}, REVOKE_URL, proxy_headers=STRANGER)
    post(guard, {"grant_type": "exchange", "subject_token": tokens["id_token"]})
    assert server.events == ["sign-in"]


def test_a_sandbox_cannot_use_the_stand_in_of_another_of_its_client(guard, server):
    own, other = ISSUER.login("one"), ISSUER.login("two")
    tokens = json.loads(post(guard, SIGN_IN, proxy_headers=own).body)
    assert [whoami(guard, tokens, proxy_headers=each).status for each in (own, other, None)] == [
        200,
        401,
        401,
    ]


def test_git_sends_a_stand_in_as_a_password(guard, lab, server):
    login = b64encode(f"git:{sign_in(guard)['access_token']}".encode()).decode()
    guard.fetch("https://api.test/", headers={"Authorization": f"Basic {login}"})
    sent = lab.origin.requests[-1].headers["Authorization"]
    assert b64decode(sent.removeprefix("Basic ")).decode() == f"git:{server.sessions[0].access}"
    padded = "Basic " + b64encode(b"x" * 200 + b64decode(login)).decode()
    guard.fetch("https://api.test/", headers={"Authorization": padded})
    assert lab.origin.requests[-1].headers["Authorization"] == padded


def test_a_token_is_masked_in_the_response_to_a_request_without_it(guard, lab, server):
    sign_in(guard)
    token = server.sessions[0].refresh.encode()
    lab.origin.routes["/debug"] = lambda handler: handler.reply(token)
    assert guard.fetch("https://api.test/debug").body == b"*" * len(token)


def test_a_login_allows_nothing_even_in_report_mode(guard, lab):
    assert guard.fetch("https://unlisted.test/").outcome == (403, "host_not_allowed")
    assert guard.fetch("https://unlisted.test/", proxy_headers=STRANGER).outcome == (403, "host_not_allowed")
    assert lab.origin.connections == []
    assert guard.fetch("https://elsewhere.test/", proxy_headers=STRANGER).status == 200


def test_a_sign_in_never_replaces_another(guard, server):
    first, second = sign_in(guard), sign_in(guard)
    own = first["refresh_token"]
    for fields in (
        [*SIGN_IN.items(), ("refresh_token", own)],
        [*SIGN_IN.items(), ("grant_type", "refresh_token"), ("refresh_token", own)],
        [("grant_type", "refresh_token"), ("refresh_token", "theirs"), ("refresh_token", own)],
        [("grant_type", "refresh_token"), ("refresh_token", own), ("Refresh_Token", "theirs")],
    ):
        assert post(guard, fields, headers=FORM).outcome == (400, "invalid_request")
    assert refresh(guard, first, url=f"{TOKEN_URL}?refresh_token=theirs").status == 400
    assert [json.loads(whoami(guard, each).body)["session"] for each in (first, second)] == [0, 1]


@pytest.mark.parametrize("url", [TOKEN_URL, REVOKE_URL])
def test_a_body_with_a_real_token_can_be_read_in_only_one_way(guard, lab, server, url):
    stand_in = sign_in(guard)["refresh_token"]
    lab.origin.routes["/oauth/token"] = lab.origin.routes["/oauth/revoke"] = echo
    # Read as a form, this signs in to another account. Read as UTF-16, the token would not be masked.
    fields = {"note": f"&{urlencode(SIGN_IN)}&", "grant_type": "refresh_token", "refresh_token": stand_in}
    headers = {"Content-Type": "application/json; charset=utf-16", "content-type": FORM["Content-Type"]}
    post(guard, fields, url, headers | {"Content_Type": "text/plain", "Range": "bytes=9-"})
    sent, body = lab.origin.requests[-1].headers, lab.origin.echoed.rpartition("\n")[2].strip()
    assert (sent.get_all("Content-Type"), sent["Content_Type"]) == (["application/json"], None)
    assert sent["Range"] is None and "code" not in dict(parse_qsl(body))
    # Nothing that the sandbox chooses comes first, so it cannot move the token to where a quotation is cut.
    assert body.startswith(f'{{"refresh_token": "{REAL}')
    assert json.loads(body)["note"] == fields["note"]


def test_a_refresh_must_be_a_post(guard, server):
    """The answer to a HEAD would not have the rotated token."""
    fields = {"grant_type": "refresh_token", "refresh_token": sign_in(guard)["refresh_token"]}
    assert guard.fetch(TOKEN_URL, "HEAD", JSON, json.dumps(fields).encode()).status == 400
    assert server.events == ["sign-in"]


@pytest.mark.parametrize(("status", "start"), [(400, "bad scope="), (200, "error=bad scope ")])
def test_an_error_that_repeats_the_request_plants_no_token(guard, lab, server, status, start):
    def complain(handler):
        handler.reply((start + json.loads(b"".join(handler.body()))["scope"]).encode(), status)

    tokens = sign_in(guard)
    lab.origin.routes["/oauth/token"] = complain
    fields = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
    post(guard, fields | {"scope": "x&access_token=of-another-account"})
    assert whoami(guard, tokens).status == 200


@pytest.mark.parametrize(
    "more",
    [
        {"session_token": REAL},
        {"user": [{"accessToken": REAL}]},
        {"apiKeys": [REAL]},
        {"device_secret": REAL},
    ],
    ids=str,
)
def test_any_other_secret_in_a_token_answer_is_masked_and_the_token_is_kept(guard, lab, server, more):
    def with_more(handler):
        b"".join(handler.body())
        handler.reply(json.dumps({"access_token": "the-rotated-token", **more}).encode())

    tokens = sign_in(guard)
    lab.origin.routes["/oauth/token"] = with_more
    reply = refresh(guard, tokens)
    assert reply.status == 200 and REAL.encode() not in reply.body
    whoami(guard, tokens)
    assert lab.origin.requests[-1].headers["Authorization"] == "Bearer the-rotated-token"


@pytest.mark.parametrize("reset", [False, True], ids=["close", "reset"])
def test_a_client_that_leaves_during_a_refresh_loses_no_token(guard, lab, server, reset):
    tokens, arrived, left = sign_in(guard), threading.Event(), threading.Event()
    server.before_refresh = lambda: (arrived.set(), left.wait())
    context = ssl.create_default_context(cafile=guard.bundle)
    sock = context.wrap_socket(guard.tunnel("auth.test:443"), server_hostname="auth.test")
    body = json.dumps({"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}).encode()
    sock.sendall(wire.head("POST", "/oauth/token", "auth.test", JSON | {"Content-Length": len(body)}) + body)
    try:
        wire.wait_for(arrived.is_set)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        sock.close()
        # By the time that this is answered, the guard has seen the client leave.
        assert whoami(guard, tokens).status == 200
    finally:
        left.set()
    assert refresh(guard, tokens).status == 200
    assert server.events == ["sign-in", "refresh", "refresh"]


def test_a_token_host_speaks_http1_if_the_client_can(guard, lab):
    """In HTTP/2, a refresh would end with its client."""
    http2.Origin(lab, "h2.test", 9443)
    context = ssl.create_default_context(cafile=guard.bundle)
    context.set_alpn_protocols(["h2", "http/1.1"])
    with context.wrap_socket(guard.tunnel("h2.test:9443"), server_hostname="h2.test") as sock:
        assert sock.selected_alpn_protocol() == "http/1.1"


def test_a_token_that_overlaps_another_does_not_uncover_it(guard, lab, server):
    sign_in(guard)
    token = server.sessions[0].access
    guess = "x" * 100 + token[0]
    lab.origin.routes["/oauth/token"] = lambda handler: (
        b"".join(handler.body()),
        handler.reply(json.dumps({"access_token": guess}).encode()),
    )
    sign_in(guard)
    lab.origin.routes["/debug"] = lambda handler: handler.reply(f"{guess[:-1]}{token}".encode())
    assert set(guard.fetch("https://api.test/debug").body) == set(b"*")


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("https://auth.test/oauth/token/", JSON),
        ("https://auth.test/oauth//%74oken", JSON),
        ("https://auth.test/OAuth/token;x", JSON),
        ("https://auth.test/oauth/token.json", JSON),
        ("http://auth.test/oauth/token", JSON),
        ("https://auth.test/other", JSON | {"X-Original-URL": "/oauth/token"}),
        (TOKEN_URL, JSON | {"X-Original-URL": "/other"}),
    ],
)
def test_no_other_way_leads_to_the_token_url(guard, lab, server, url, headers):
    assert post(guard, SIGN_IN, url, headers).outcome == (403, "path_not_allowed")
    assert lab.origin.requests == []


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, f'{{"data": {{"access_token": "{REAL}"}}}}', 502),
        (200, f'{{"access_token": "{REAL}", "access_token": "second-token"}}', 502),
        (200, f'{{"access_token": ["{REAL}"]}}', 502),
        (200, f'{{"token": "{REAL}"}}', 502),
        (200, f'{{"access_token": "{REAL}"', 502),
        (200, f'{{"access_token": "{REAL}", "more": "{"x" * 200_000}"}}', 502),
        (200, f"<access_token>{REAL}</access_token>", 502),
        (302, "", 502),
        (206, f"ken={REAL}&refresh_token=second-token", 502),
        (401, f'<a href="{REAL}">', 401),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_answer_that_cannot_be_read_is_refused(guard, lab, status, body, expected):
    def answer(handler):
        b"".join(handler.body())
        handler.reply(body.encode(), status, {"Location": f"/#{REAL}"})

    lab.origin.routes["/oauth/token"] = answer
    reply = post(guard, SIGN_IN)
    assert (reply.status, b"cannot be read" in reply.body) == (expected, True)
    assert REAL not in f"{reply.headers}{reply.body}{guard.log_file.read_text()}"


def test_a_stored_sign_in_of_a_later_release_is_refused_and_kept(guard, server):
    before, tokens = set(stored(guard)), sign_in(guard)
    (file,) = set(stored(guard)) - before
    file.write_text(later := json.dumps(json.loads(file.read_bytes()) | {"version": 2}))
    assert [whoami(guard, tokens).status, refresh(guard, tokens).status] == [503, 503]
    wire.wait_for(lambda: "written by a later release" in guard.output)
    assert whoami(guard, sign_in(guard)).status == 200
    assert file.read_text() == later


def test_a_compressed_form_is_read_and_a_pending_sign_in_passes(guard, lab):
    answers = [b"error=authorization_pending", f"access_token={REAL}&scope=repo&copy={REAL}".encode()]

    def answer(handler):
        b"".join(handler.body())
        headers = {"Content-Encoding": "gzip", "Set-Cookie": f"session={REAL[:-1]}"}
        handler.reply(gzip.compress(answers.pop(0)), headers=headers)

    lab.origin.routes["/oauth/token"] = answer
    assert post(guard, SIGN_IN).body == b"error=authorization_pending"
    reply = post(guard, SIGN_IN)
    assert REAL[:-1] not in f"{reply.headers}{reply.body}"
    stand_in = dict(parse_qsl(reply.body.decode()))["access_token"]
    guard.fetch("https://api.test/", headers={"Authorization": f"token {stand_in}"})
    assert lab.origin.requests[-1].headers["Authorization"] == f"token {REAL}"


def test_a_login_works_over_http2(guard, lab):
    def issue(peer, number):
        peer.h2.send_headers(number, [(":status", "200")])
        answer = {"access_token": f"{REAL}-{number}", "refresh_token": f"{REAL}-refresh"}
        peer.h2.send_data(number, json.dumps(answer).encode(), end_stream=True)

    def ask(fields):
        number = peer.request(
            "h2.test:9443", "/token", "POST", [("content-type", "application/json")], end=False
        )
        peer.h2.send_data(number, json.dumps(fields).encode(), end_stream=True)
        peer.flush()
        return json.loads(peer.finished(number).body)

    origin = http2.Origin(lab, "h2.test", 9443)
    origin.routes["/token"] = issue
    peer = http2.connect(guard, "h2.test:9443", offers=["h2"])
    tokens = ask(SIGN_IN)
    assert ask({"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}) == tokens
    assert json.loads(origin.requests[-1].body)["refresh_token"] == f"{REAL}-refresh"
    peer.fetch("h2.test:9443", "/", more=[("authorization", f"Bearer {tokens['access_token']}")])
    assert origin.requests[-1].headers["authorization"] == f"Bearer {REAL}-3"
    # It is of no use under the other login.
    whoami(guard, tokens)
    assert lab.origin.requests[-1].headers["Authorization"] == f"Bearer {tokens['access_token']}"


def test_two_guards_that_refresh_at_the_same_moment_both_keep_working(guard, server, start_guard):
    other = start_guard(POLICY, state=guard.folder / "state", workers=2)
    tokens, both_sent = sign_in(guard), threading.Event()
    server.before_refresh = both_sent.wait

    def token_requests():
        return sum(len(each.records(path="/oauth/token")) for each in (guard, other))

    before = token_requests()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(refresh, each, tokens) for each in (guard, other, guard, other)]
        try:
            wire.wait_for(lambda: token_requests() == before + len(replies))
        finally:
            both_sent.set()
    assert [each.result().status for each in replies] == [200] * 4
    assert server.events == ["sign-in", *["refresh"] * 4]
    assert [whoami(each, tokens).status for each in (guard, other)] == [200, 200]
