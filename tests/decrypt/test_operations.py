"""The readers of git, GraphQL, MCP and model API requests."""

import gzip
import json
import zlib
from urllib.parse import urlencode

import brotli
import pytest
import zstandard

from egressguard.core.policy.operations import Action
from egressguard.decrypt.operations.git import GitReader
from egressguard.decrypt.operations.graphql import GraphqlReader
from egressguard.decrypt.operations.mcp import McpReader, ToolListFilter
from egressguard.decrypt.operations.model_api import ModelApiReader
from egressguard.decrypt.operations.reader import Head

UNREADABLE = ["unreadable"]
OLD, NEW, NONE = "1" * 40, "2" * 40, "0" * 40
PUSH = "/acme/app.git/git-receive-pack"


def start(kind, target, method="POST", most=1 << 20, **headers):
    headers = {"content_type": "application/json"} | headers
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return kind(Head(method, target, pairs), most)


def outcome(reader, body, step=7):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    any(reader.feed(body[at : at + step]) for at in range(0, len(body), step))
    return sorted(
        "unreadable" if each.action is Action.UNREADABLE else f"{each.action} {each.name}".strip()
        for each in reader.finish()
    )


def packets(*lines):
    return b"".join(b"%04x%s" % (len(line) + 4, line.encode()) for line in lines) + b"0000"


def pusher(**headers):
    return start(GitReader, PUSH, content_type="application/x-git-receive-pack-request", **headers)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (packets(f"{OLD} {NEW} refs/heads/a\0 report-status") + b"PACK", ["push refs/heads/a"]),
        (
            packets(f"shallow {OLD}\n", f"{OLD} {NEW} refs/heads/a\0 x", f"{OLD} {NONE} refs/tags/b\n"),
            ["delete refs/tags/b", "push refs/heads/a"],
        ),
        (packets(f"{'1' * 64} {'0' * 64} refs/heads/a"), ["delete refs/heads/a"]),
        (b"0000", ["push"]),
        (b"", UNREADABLE),
        (packets(f"{OLD} {NEW} refs/heads/a")[:-4], UNREADABLE),
        (b"0001" + packets(f"{OLD} {NEW} refs/heads/a"), UNREADABLE),
        (packets(f"{OLD} {NEW} refs/heads/a/../main"), UNREADABLE),
        (packets(f"{OLD} {NEW} refs/heads/a\n{OLD} {NEW} refs/heads/main"), UNREADABLE),
        (packets(f"{OLD} {NEW} refs/heads/a\0x\n{OLD} {NEW} refs/heads/main"), UNREADABLE),
        (packets(f"{OLD} {NEW} HEAD"), UNREADABLE),
        (packets(f"{OLD} {'0' * 64} refs/heads/a"), UNREADABLE),
        (packets("push-cert\0 report-status", f"{OLD} {NEW} refs/heads/main\n"), UNREADABLE),
    ],
)
def test_a_push_is_read_as_its_ref_commands(body, expected):
    assert outcome(pusher(), body) == expected
    assert outcome(pusher(content_encoding="gzip"), gzip.compress(body)) == expected


def test_a_push_is_judged_before_its_pack():
    assert pusher(most=200).feed(packets(f"{OLD} {NEW} refs/heads/a") + bytes(100_000))


@pytest.mark.parametrize(
    ("method", "target", "expected"),
    [
        ("GET", "/a/info/refs?service=git-upload-pack", ["fetch"]),
        ("GET", "/a/info/refs?service=git-receive-pack", ["push"]),
        ("GET", "/a/info/refs?service=git-upload-pack&service=git-receive-pack", UNREADABLE),
        ("GET", "/a/info/refs", UNREADABLE),
        ("POST", "/a/git-upload-pack", ["fetch"]),
        ("POST", "/a/git-upload-pack?service=git-receive-pack", UNREADABLE),
        ("PUT", "/a/git-upload-pack", UNREADABLE),
    ],
)
def test_gits_other_requests(method, target, expected):
    reader = start(GitReader, target, method, content_type="application/x-git-upload-pack-request")
    assert outcome(reader, b"") == expected


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("{ viewer { mutation } }", ["query"]),
        ('query { a(b: "mutation { x }") } # mutation { y }', ["query"]),
        ("mutation { createPullRequest: createGist { id } }", ["mutation createGist"]),
        (
            "mutation { ...A } fragment A on M { ... on M { a ...B } } fragment B on M { b ...A }",
            ["mutation a", "mutation b"],
        ),
        ("query A { a } mutation B { b @skip(if: true) __typename }", ["mutation b", "query"]),
        ("subscription { a }", ["subscription"]),
        ('mutation { a(b: """two\nlines""") }', ["mutation a"]),
        ("mutation { ...A } fragment A on M { a } fragment A on M { b }", UNREADABLE),
        ("mutation { ...Missing }", UNREADABLE),
        ("mutation { a #\r b \n }", UNREADABLE),
        ("mutation { a #\u2028 b \n }", UNREADABLE),
        ('mutation { a(b: """x\\""") b(c: """) }', UNREADABLE),
        ("type Query { a: Int }", UNREADABLE),
        ("{a" * 3000 + "}" * 3000, UNREADABLE),
        ("", UNREADABLE),
    ],
    ids=lambda value: str(value)[:40],
)
def test_graphql_is_read_the_same_however_it_is_sent(query, expected):
    assert outcome(start(GraphqlReader, "/graphql"), {"query": query, "operationName": "A"}) == expected
    assert outcome(start(GraphqlReader, "/graphql"), [{"query": query}]) == expected
    assert outcome(start(GraphqlReader, f"/graphql?{urlencode({'query': query})}", "GET"), b"") == expected
    assert outcome(start(GraphqlReader, "/", content_type="application/graphql"), query.encode()) == expected


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/graphql", b'{"query": "{a}", "query": "mutation{b}"}'),
        ("/graphql", b'{"query": "{a}", "\\u0071uery": "mutation{b}"}'),
        ("/graphql", b'{"query": "mutation{b}", "query": "{a(b\\u003a 1)}"}'),
        ("/graphql", {"query": "{a}", "Query": "mutation{b}"}),
        ("/graphql", {"query": "{a}", "documentId": "1"}),
        ("/graphql", {"query": "{a}", "extensions": {"persistedQuery": {"sha256Hash": "1"}}}),
        ("/graphql", {"query": ["{a}"]}),
        ("/graphql", b'{"query": "{a}"} {"query": "mutation{b}"}'),
        ("/graphql", '{"query": "{a}"}'.encode("utf-16")),
        ("/graphql", []),
        ("/graphql?query=mutation{b}", {"query": "{a}"}),
    ],
)
def test_graphql_with_two_readings(target, body):
    assert outcome(start(GraphqlReader, target), body) == UNREADABLE


@pytest.mark.parametrize("query", ["query={a}&query=mutation{b}", "query={a}&variables=1;query=mutation{b}"])
def test_a_get_with_two_queries(query):
    assert outcome(start(GraphqlReader, f"/graphql?{query}", "GET"), b"") == UNREADABLE


@pytest.mark.parametrize("kind", ["application/x-www-form-urlencoded", "application/json; charset=utf-7", ""])
def test_json_must_be_declared_as_json(kind):
    assert outcome(start(GraphqlReader, "/graphql", content_type=kind), {"query": "{a}"}) == UNREADABLE


@pytest.mark.parametrize(
    ("coding", "compress"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstandard.compress)],
)
def test_compressed_bodies(coding, compress):
    def read(body, step=7):
        return outcome(start(GraphqlReader, "/graphql", content_encoding=coding), body, step)

    body = compress(b'{"query": "mutation{a}"}')
    assert read(body) == ["mutation a"]
    assert read(body + body) == read(body + body, len(body)) == read(body[:-1]) == UNREADABLE
    assert read(compress(b'{"query": "{a}"}' + b" " * (2 << 20))) == UNREADABLE


@pytest.mark.parametrize("coding", ["br", "compress", "gzip, gzip"])
def test_other_codings_are_refused(coding):
    body = brotli.compress(b'{"query": "{a}"}')
    assert outcome(start(GraphqlReader, "/graphql", content_encoding=coding), body) == UNREADABLE


def call(name="search", **changes):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}} | changes


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (call(), {"mcp_method": "tools/call", "mcp_name": "search"}, ["tool search"]),
        ([call(), call("drop")], {}, ["tool drop", "tool search"]),
        (call(method="tools/list"), {}, []),
        ({"jsonrpc": "2.0", "id": 1, "result": {}}, {}, []),
        (call(), {"mcp_name": "drop"}, UNREADABLE),
        (call(method="ping"), {"mcp_method": "tools/call"}, UNREADABLE),
        (call(method="Tools/Call"), {}, UNREADABLE),
        (call(method="ping", Method="tools/call"), {}, UNREADABLE),
        ({"id": 1, "result": {}, "METHOD": "tools/call"}, {}, UNREADABLE),
        (call(params={"name": "search", "Name": "drop"}), {}, UNREADABLE),
        (call(params=["drop"]), {}, UNREADABLE),
        (call("drop\0_get"), {}, UNREADABLE),
        ([[call()]], {}, UNREADABLE),
    ],
)
def test_mcp(body, headers, expected):
    assert outcome(start(McpReader, "/mcp", **headers), body) == expected


@pytest.mark.parametrize("step", [1, 5, 1000])
def test_a_tool_list_loses_the_other_tools_and_no_event_waits(step):
    listing = json.dumps({"id": 1, "result": {"tools": [{"name": "search"}, {"name": "drop"}]}}).encode()
    stream = b": ping\r\n\r\nid: 7\r\ndata: " + listing + b"\r\n\r\n"
    events = ToolListFilter("search".__eq__, events=True)
    passed = b"".join(events.feed(stream[at : at + step]) for at in range(0, len(stream), step))
    assert b'id: 7\ndata: {"id": 1, "result": {"tools": [{"name": "search"}]}}\n\n' in passed
    assert passed.startswith(b": ping\r\n\r") and b"drop" not in passed + events.flush()

    whole = ToolListFilter("search".__eq__, events=False)
    assert json.loads(whole.feed(listing) + whole.flush())["result"]["tools"] == [{"name": "search"}]


def said(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


URL = "https://elsewhere.test/x"
IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCHES = ["hosted_tool web_search_20250305"]
SCHEMA = {"properties": {"tools": {"type": "array"}, "url": {"default": URL}, "URL": {}}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"tools": [{"name": "f", "input_schema": SCHEMA}, {"type": "bash_20250124", "name": "bash"}]}, []),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}, []),
        ({"tools": [{"functionDeclarations": [{"name": "f", "parameters": SCHEMA}]}]}, []),
        ({"tools": [{"type": "shell", "environment": {"type": "local"}}], "mcp_servers": []}, []),
        (said({"type": "tool_use", "input": {"url": URL, "tools": [SEARCH]}}, {"text": URL}), []),
        (said({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}), []),
        ({"contents": [{"parts": [{"functionResponse": {"response": {"url": URL}}}]}]}, []),
        ({"contents": [{"parts": [{"fileData": {"fileUri": "files/abc"}}]}]}, []),
        ({"tools": [SEARCH]}, SEARCHES),
        ({"TOOL\u017f": [SEARCH]}, SEARCHES),
        ({"tools": SEARCH}, SEARCHES),
        ({"requests": [{"params": {"tools": [SEARCH]}}]}, SEARCHES),
        (
            said({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH}}),
            SEARCHES,
        ),
        ({"input": [{"type": "additional_tools", "tools": [SEARCH]}]}, SEARCHES),
        ({"input": [{"type": "configuration_update", "tools": {"add": [SEARCH]}}]}, SEARCHES),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [SEARCH]}]}, SEARCHES),
        ({"tools": [{"type": "bash_next"}]}, ["hosted_tool bash_next"]),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, ["hosted_tool shell"]),
        ({"tools": [{"type": "mcp", "server_url": URL}]}, ["hosted_tool mcp"]),
        ({"mcp_servers": [{"type": "url", "url": URL}]}, ["hosted_tool mcp_servers"]),
        ({"web_search_options": {}}, ["hosted_tool web_search_options"]),
        ({"model": "gpt-4o-search-preview"}, ["hosted_tool web_search"]),
        ({"prompt": {"id": "p"}}, ["hosted_tool stored_prompt"]),
        ({"agent": "deep-research"}, ["hosted_tool agents"]),
        ({"tools": [{"functionDeclarations": [], "urlContext": {}}]}, ["hosted_tool urlContext"]),
        ({"tools": [{"name": "f", "google_search": {}}]}, ["hosted_tool google_search"]),
        ({"request": {"tools": {"newThing": {}}}}, ["hosted_tool newThing"]),
        (said(IMAGE), ["remote_url"]),
        (said({"type": "tool_result", "content": [IMAGE]}), ["remote_url"]),
        (said({"type": "image_url", "image_url": {"url": URL}}), ["remote_url"]),
        (
            {"type": "tool_use", "input": [{"content": [{"type": "input_file", "file_url": URL}]}]},
            ["remote_url"],
        ),
        ({"contents": [{"parts": [{"file_data": {"file_uri": URL}}]}]}, ["remote_url"]),
        ({"tools": [], "Tools": [SEARCH]}, UNREADABLE),
        ({"tools": [{"type": "function", "TYPE": "web_search"}]}, UNREADABLE),
        ({"tools": ["web_search"]}, UNREADABLE),
        ({"tools": json.dumps([SEARCH])}, UNREADABLE),
        ({"input_file_id": "file-1", "endpoint": "/v1/responses"}, UNREADABLE),
        ({"batch": {"inputConfig": {"fileName": "files/1"}}}, UNREADABLE),
        (b"[" * 100_000, UNREADABLE),
        ({"urls": [URL] * 20_001}, UNREADABLE),
    ],
    ids=lambda value: str(value)[:50],
)
def test_model_requests(body, expected):
    assert outcome(start(ModelApiReader, "/v1/messages?beta=true"), body, 1000) == expected


@pytest.mark.parametrize(
    ("method", "target", "expected"),
    [
        ("GET", "/v1/models?limit=5", []),
        ("POST", "/openai/deployments/x/chat/completions?api-version=1", []),
        ("POST", "/v1/sessions", ["hosted_tool sessions"]),
        ("POST", "/v1/%73essions/1/events", ["hosted_tool sessions"]),
        ("POST", "/v1/messages/../sessions", UNREADABLE),
        ("GET", "/v1beta/models/x:generateContent?$httpMethod=POST", UNREADABLE),
        ("POST", "/v1beta/models/x:generateContent?tools.googleSearch=", UNREADABLE),
        ("POST", "/v1beta/interactions?webhook_config.uris=x", UNREADABLE),
        ("POST", "/v1beta/interactions?agent=deep-research", UNREADABLE),
        ("POST", "/v1beta/models/x:streamGenerateContent?alt=sse&key=k", []),
        ("GET", "/v1/chat/completions?model=x", []),
    ],
)
def test_model_endpoints(method, target, expected):
    assert outcome(start(ModelApiReader, target, method), b"") == expected


@pytest.mark.parametrize(
    ("target", "purpose", "expected"),
    [("/v1/files", "user_data", []), ("/v1/files", "batch", UNREADABLE), ("/v1/responses", "x", UNREADABLE)],
)
def test_uploads(target, purpose, expected):
    body = f'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\n{purpose}\r\n--b--\r\n'.encode()
    assert (
        outcome(start(ModelApiReader, target, content_type="multipart/form-data; boundary=b"), body)
        == expected
    )


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ('name="image[]"; filename="a b.html"\r\nContent-Type: text/html\r\n\r\n<input name="url">', []),
        ("name=file; filename=a.txt; filename*=utf-8''a.txt\r\n\r\ntext", []),
        ("name=image_url\r\n\r\nx", UNREADABLE),
        ('name="images[0][image_url]"\r\n\r\nx', UNREADABLE),
        ("name*=utf-8''image_%75rl\r\n\r\nx", UNREADABLE),
        ('name="a"; name="image_url"\r\n\r\nx', UNREADABLE),
        ('name="a"\r\n ; name="image_url"\r\n\r\nx', UNREADABLE),
        ('name="purpose"\r\nContent-Type: text/plain\r\n\r\nbatch', UNREADABLE),
    ],
)
def test_a_forms_fields_are_known_however_they_are_written(rest, expected):
    reader = start(ModelApiReader, "/v1/images/edits", content_type="multipart/form-data; boundary=b")
    assert outcome(reader, f"--b\r\nContent-Disposition: form-data; {rest}\r\n--b--\r\n".encode()) == expected


def test_the_names_that_outlive_a_body_are_bounded():
    assert outcome(start(McpReader, "/mcp", most=4 << 20), call("x" * (3 << 20)), 1 << 20) == UNREADABLE


@pytest.mark.parametrize("shift", range(6))
def test_only_values_outside_strings_count_against_the_bound(shift):
    text = json.dumps(" " * shift + '\\",[' * 1_000_000 + "\\")
    for values, expected in ((999_000, []), (1_000_000, UNREADABLE)):
        body = f'{{"system": {text}, "metadata": [{"null," * values} null]}}'.encode()
        assert outcome(start(ModelApiReader, "/v1/messages", most=32 << 20), body, 1 << 20) == expected
