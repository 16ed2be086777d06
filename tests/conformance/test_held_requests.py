"""`ask: true`: which requests are held, what a person sees, and what a yes releases."""

import gzip
import json
import socket

import pytest

from egressguard.asking import socket_client
from tests.lab import http2, releases, wire
from tests.lab.asking import person, question_about, questions
from tests.lab.lab import HELLO
from tests.lab.sign_in import CODE, REAL, SignInServer

H2_HOST, H2_PORT = "streams.example.com", 7031
H2 = f"{H2_HOST}:{H2_PORT}"
KEY, PASSWORD = "sk-the-real-key-0123", "correct-horse-battery"
POLICY = f"""
deny: [{{host: rest.test, paths: ["/admin/**"]}}]
secrets: [{{from_env: PASSWORD}}]
allow:
  - {{host: rest.test, methods: [GET], ask: true, credential: {{from_env: KEY}}}}
  - {{host: plain.test, paths: ["/open/**"], ask: true}}
  - {{host: api.test, graphql: {{path: /graphql, mutations: [addComment]}}, ask: true}}
  - {{host: api.test, mcp: {{path: /mcp, tools: [search]}}}}
  - {{host: git.test, git: {{repos: ["acme/*"], push: ["refs/heads/agent/**"]}}, ask: true}}
  - {{host: "{H2}", methods: [GET], ask: true}}
"""
FLAGS = {"ask": True, "env": {"KEY": KEY, "PASSWORD": PASSWORD, "LATER": "a-later-secret-456"}}
FLAGS["limit"] = ["body_size=1MB"]
JSON = {"Content-Type": "application/json"}
PUSH = {"Content-Type": "application/x-git-receive-pack-request"}


def hold(guard, host, path, body=b"{}", headers=JSON, sock=None):
    """A POST that waits, and its question."""
    sock, before = sock or guard.tls(f"{host}:443"), {each["id"] for each in questions(guard)}
    sock.sendall(wire.head("POST", path, host, headers | {"Content-Length": len(body)}) + body)
    return sock, wire.wait_for(lambda: [each for each in questions(guard) if each["id"] not in before])[0]


def test_a_yes_releases_the_request_that_was_shown_and_no_other(guard, lab):
    body, headers = b'{"to":\n\n   "\x7fboss"}', JSON | {"Cookie": "mine"}
    first, question = hold(guard, "rest.test", "/mail?now=1", body, headers)
    second, other = hold(guard, "rest.test", "/mail?now=1", body, headers)
    assert question["request"] == {
        "method": "POST",
        "url": "https://rest.test/mail?now=1",
        "headers": ["Host: rest.test", "Content-Type: application/json", "Cookie: ***", "Content-Length: 19"],
        "operations": [],
        "body": '{"to": "\\x7fboss"}',
        "truncated": False,
    }
    listing = person(guard, "asks").stdout
    assert "  POST https://rest.test/mail?now=1\n" in listing and f"approve {question['id']}" in listing

    by_host = person(guard, "approve", "rest.test")
    assert by_host.exit_code == 1 and "only its id releases it" in by_host.stderr
    assert person(guard, "approve", question["id"], "--always").exit_code == 2
    assert len(questions(guard)) == 2 and not lab.origin.requests

    assert "Approved POST https://rest.test/mail" in person(guard, "approve", question["id"]).stdout
    assert wire.read_reply(first).body == HELLO
    assert person(guard, "approve", question["id"]).exit_code == 1
    assert person(guard, "reject", other["id"]).exit_code == 0
    assert wire.read_reply(second).outcome == (403, "method_not_allowed")
    (seen,) = lab.origin.requests
    assert (seen.target, seen.body_size) == ("/mail?now=1", len(body)) and KEY in str(seen.headers)

    (answer,) = guard.records("approval", question=question["id"])
    (record,) = guard.records(id=answer["request_id"], method="POST")
    assert (record["decision"], record["detail"], answer["once"]) == ("allow", "approved by a person", True)
    # Neither answer is remembered.
    third, _ = hold(guard, "rest.test", "/mail?now=1", body, headers)
    assert person(guard, "reject", "rest.test").exit_code == 0
    assert wire.read_reply(third).status == 403


def test_a_mutation_is_shown_with_its_variables_even_if_compressed(guard, lab):
    query = "mutation($id: ID!) { addComment { id } harmless: deleteRepo(id: $id) { id } }"
    body = gzip.compress(json.dumps({"query": query, "variables": {"id": "acme/app"}}).encode())
    sock, question = hold(guard, "api.test", "/graphql", body, JSON | {"Content-Encoding": "gzip"})
    assert question["request"]["operations"] == ["mutation deleteRepo", "mutation addComment"]
    assert '"variables": {"id": "acme/app"}' in question["request"]["body"]
    person(guard, "approve", question["id"])
    assert wire.read_reply(sock).status == 200 and lab.origin.requests[0].body_size == len(body)


def test_a_body_that_is_not_shown_in_full_says_so(guard):
    sock, question = hold(guard, "rest.test", "/", b"x" * 100_000, {})
    assert question["request"]["truncated"] and "too long to show" in question["warnings"][0]
    sock.close()
    wire.wait_for(lambda: not questions(guard))


def test_nobody_is_asked_until_the_body_is_whole(guard, lab):
    sock = guard.socket()
    sock.sendall(wire.head("PUT", "http://plain.test/x", "plain.test", {"Transfer-Encoding": "chunked"}))
    # A whole line, since the search for secrets would hold back the end of any other piece.
    sock.sendall(b"5\r\nfine\n\r\n")
    assert guard.fetch("http://plain.test/open/").status == 200 and not questions(guard)
    sock.sendall(b"5\r\n, not\r\n0\r\nLate: yes\r\n\r\n")
    question = question_about(guard, "plain.test")
    assert (question["request"]["body"], question["request"]["headers"][-1]) == ("fine\n, not", "Late: yes")
    person(guard, "approve", question["id"])
    assert wire.read_reply(sock).status == 200 and lab.origin.requests[-1].body_size == 10


def test_what_a_yes_may_not_lift_is_refused_at_once(guard, lab):
    call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "wipe"}})
    before = guard.records("question")
    for url, method, headers, body, reason in [
        ("https://rest.test/admin/x", "POST", {}, b"", "path_not_allowed"),
        ("https://rest.test/", "POST", {}, PASSWORD.encode(), "secret_in_request"),
        ("https://rest.test/", "POST", {"X-HTTP-Method-Override": "DELETE"}, b"", "method_not_allowed"),
        ("https://rest.test/", "TRACE", {}, None, "method_not_allowed"),
        ("https://rest.test/", "GET", {}, b"hidden", "method_not_allowed"),
        ("https://rest.test/", "POST", {"Content-Encoding": "unknown"}, b"x", "invalid_request"),
        ("https://rest.test/", "POST", {"Content-Length": 2_000_000}, None, "invalid_request"),
        ("http://rest.test/", "POST", {}, b"", "protocol_not_allowed"),
        ("http://plain.test/open/../x", "GET", {}, None, "path_not_allowed"),
        ("http://plain.test/x", "GET", {"Upgrade": "websocket"}, None, "path_not_allowed"),
        ("https://api.test/graphql", "POST", JSON, b'{"query": "mutation {"}', "operation_not_allowed"),
        ("https://api.test/GraphQL", "POST", JSON, b'{"query": "mutation { a }"}', "operation_not_allowed"),
        # The entry that reads this path does not ask.
        ("https://api.test/mcp", "POST", JSON, call.encode(), "operation_not_allowed"),
    ]:
        assert guard.fetch(url, method, headers, body).reason == reason, (url, method, headers)
    assert guard.records("question") == before and not lab.origin.requests


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ('"/admin/**"', '"/**"', (403, "path_not_allowed")),
        ("ask: true, credential", "credential", (403, "method_not_allowed")),
        ("[GET], ask: true, credential", "[GET, POST], credential", (200, None)),
    ],
)
def test_a_reload_that_decides_the_request_ends_its_wait(guard, old, new, outcome):
    sock, _ = hold(guard, "rest.test", "/x")
    guard.set_policy(POLICY.replace(old, new))
    assert wire.read_reply(sock).outcome == outcome
    wire.wait_for(lambda: not questions(guard))


def test_a_secret_that_was_added_during_the_wait_does_not_leave(guard, lab):
    sock, question = hold(guard, "rest.test", "/x", b"a-later-secret-456")
    guard.set_policy(POLICY.replace("PASSWORD", "LATER"))
    person(guard, "approve", question["id"])
    assert wire.read_reply(sock).outcome == (403, "secret_in_request") and not lab.origin.requests


def test_a_yes_works_after_the_origin_has_closed_its_idle_connection(guard, lab):
    idle = []
    lab.origin.routes["/first"] = lambda handler: (idle.append(handler.connection), handler.reply())
    sock = guard.tls("rest.test:443")
    assert wire.ask(sock, "GET", "/first", "rest.test").status == 200
    _, question = hold(guard, "rest.test", "/x", sock=sock)
    idle[0].shutdown(socket.SHUT_RDWR)
    person(guard, "approve", question["id"])
    assert wire.read_reply(sock).body == HELLO


def test_one_http2_stream_waits_while_others_pass(guard, lab):
    origin, idle = http2.Origin(lab, H2_HOST, H2_PORT), []

    def remember(peer, number):
        idle.append(peer.sock)
        peer.h2.send_headers(number, [(":status", "204")], end_stream=True)

    origin.routes["/first"] = remember
    client = http2.connect(guard, H2)
    client.request(H2, "/one", "DELETE")
    question = question_about(guard, H2_HOST)
    assert question["request"]["url"] == f"https://{H2}/one"
    assert client.fetch(H2, "/first").outcome == (204, None)
    person(guard, "approve", question["id"])
    assert client.finished(1).body == HELLO

    again = client.request(H2, "/one", "DELETE")
    question = question_about(guard, H2_HOST)
    idle[0].shutdown(socket.SHUT_RDWR)
    person(guard, "approve", question["id"])
    assert client.finished(again).body == HELLO


def test_no_request_passes_unasked_by_ending_like_the_opening_of_a_push(guard, lab):
    target = "/graphql?query=mutation%7BdeleteRepo%7D%23/info/refs?service=git-receive-pack"
    sock = guard.tls("api.test:443")
    sock.sendall(wire.head("GET", target, "api.test"))
    wire.wait_for(lambda: lab.origin.requests or questions(guard))
    assert not lab.origin.requests
    assert question_about(guard, "api.test")["request"]["operations"] == ["mutation deleteRepo"]


def test_a_reload_that_allows_a_held_request_also_searches_it_for_new_secrets(guard, lab):
    sock, _ = hold(guard, "rest.test", "/x", b"a-later-secret-456")
    guard.set_policy(POLICY.replace("PASSWORD", "LATER").replace("[GET], ask", "[GET, POST], ask"))
    assert wire.read_reply(sock).outcome == (403, "secret_in_request") and not lab.origin.requests


def pushing(*refs, rest=b"PACK"):
    lines = [f"{'0' * 40} {'1' * 40} refs/heads/{ref}".encode() for ref in refs]
    return b"".join(b"%04x%b" % (len(line) + 4, line) for line in lines) + b"0000" + rest


def in_gzip_comment(hidden, visible):
    packed = gzip.compress(visible)
    return packed[:3] + b"\x10" + packed[4:10] + hidden + b"\0" + packed[10:]


PADDED = {"query": "mutation($id: ID!) { deleteRepo(id: $id) }", "variables": {"a": "x" * 40_000, "id": "1"}}
FORM = in_gzip_comment(b"&to=everyone&", b"to=boss")
LONG_OPTIONS = pushing("main", rest=(b"fff0" + b"x" * 65516) + b"0014ci.variable=evil0000PACK")


@pytest.mark.parametrize(
    ("host", "path", "headers", "body", "status"),
    [
        ("api.test", "/graphql", JSON, json.dumps(PADDED).encode(), 413),
        ("git.test", "/acme/app/git-receive-pack", PUSH, pushing(*range(100), "main"), 413),
        ("git.test", "/acme/app/git-receive-pack", PUSH, LONG_OPTIONS, 413),
        # Many servers ignore the header, and would find the field in the bytes as they are.
        ("rest.test", "/mail", {"Content-Encoding": "gzip"}, FORM, 400),
        ("rest.test", "/mail", {"Content_Encoding": "gzip"}, FORM, 400),
    ],
    ids=["arguments", "refs", "push options", "two readings", "another spelling"],
)
def test_nobody_is_asked_if_what_a_request_does_could_be_out_of_sight(
    guard, lab, host, path, headers, body, status
):
    sock, before = guard.tls(f"{host}:443"), guard.records(reason="invalid_request")
    sock.sendall(wire.head("POST", path, host, headers | {"Content-Length": len(body)}) + body)
    wire.wait_for(lambda: questions(guard) or guard.records(reason="invalid_request") != before)
    assert not questions(guard) and wire.read_reply(sock).outcome == (status, "invalid_request")


def test_only_a_push_has_a_pack_that_is_left_out(guard):
    headers = {"Content-Type": "application/x-git-upload-pack-request"}
    _, question = hold(guard, "git.test", "/other/app/git-upload-pack", b"0000PACK and a file", headers)
    assert question["request"]["body"] == "0000PACK and a file"


def test_json_that_is_not_utf8_is_shown_as_it_is(guard):
    assert hold(guard, "rest.test", "/", b'{"a": "\xff"}')[1]["request"]["body"] == '{"a": "\\xff"}'


def test_the_last_lines_of_a_long_question_say_what_it_does(guard):
    body = pushing("main", *(f"agent/{number}" for number in range(60)))
    sock, _ = hold(guard, "git.test", "/acme/app/git-receive-pack", body, PUSH)
    end = "\n".join(person(guard, "asks").stdout.splitlines()[-4:])
    assert "push refs/heads/main" in end and "61 operations" in end
    sock.close()
    wire.wait_for(lambda: not questions(guard))
    hold(guard, "rest.test", "/wipe?" + "x" * 5000)
    assert "POST 'https://rest.test/wipe?" in person(guard, "asks").stdout[-400:]


def test_a_yes_lifts_a_minimum_age_that_the_question_names_and_never_a_denied_package(guard, lab):
    mirror = releases.Mirror(lab)
    rules = "{kind: npm, path: /npm, min_age: 7d, deny: ['@lab/demo==1.0.0']}"
    guard.set_policy(f"allow: [{{host: mirror.test, packages: {rules}, ask: true}}]")
    download, sock = "/npm/@lab/demo/-/demo-{}.tgz", guard.tls("mirror.test:443")
    assert guard.fetch(f"https://mirror.test{download.format('1.0.0')}").status == 403
    target = download.format("1.2.0") + "?/info/refs?service=git-receive-pack"
    sock.sendall(wire.head("GET", target, "mirror.test"))
    wire.wait_for(lambda: mirror.asked_for(".tgz") or questions(guard))
    assert not mirror.asked_for(".tgz")
    question = question_about(guard, "mirror.test")
    assert "is younger than min_age" in question["request"]["operations"][0]
    person(guard, "approve", question["id"])
    assert wire.read_reply(sock).reason is None and len(mirror.asked_for(".tgz")) == 1


def test_a_yes_sends_nothing_once_the_client_has_left(guard, lab):
    sock, question = hold(guard, "plain.test", "http://plain.test/left", sock=guard.socket())
    (desk,) = socket_client.sockets(guard.flags["state"])
    sock.close()
    socket_client.call(desk, {"do": "approve", "id": question["id"], "seconds": 60})
    (record,) = wire.wait_for(lambda: guard.records(path="/left"))
    assert record["decision"] == "deny" and not lab.origin.requests


def test_a_logins_token_is_added_only_after_the_yes(guard, lab):
    SignInServer(lab.origin)
    guard.set_policy("""
        allow: [auth.test, {host: api.test, methods: [GET], ask: true}]
        logins: {lab: {token_url: "https://auth.test/oauth/token", hosts: [api.test]}}
    """)
    fields = json.dumps({"grant_type": "authorization_code", "code": CODE.partition("#")[0]}).encode()
    stand_in = json.loads(guard.fetch("https://auth.test/oauth/token", "POST", JSON, fields).body)[
        "access_token"
    ]
    sock, question = hold(guard, "api.test", "/x", headers={"Authorization": f"Bearer {stand_in}"})
    assert REAL not in json.dumps(question)
    person(guard, "approve", question["id"])
    assert wire.read_reply(sock).status == 200 and REAL in lab.origin.requests[-1].headers["Authorization"]
