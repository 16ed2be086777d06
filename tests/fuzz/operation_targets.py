"""Properties of the readers of operations and of the secret scanner, each with a lax second opinion."""

import gzip
import json
import re
from base64 import b64encode
from contextlib import suppress

from egressguard.core.policy.operations import Action, Operation
from egressguard.decrypt.operations.git import GitReader
from egressguard.decrypt.operations.graphql import GraphqlReader
from egressguard.decrypt.operations.mcp import McpReader, ToolListFilter
from egressguard.decrypt.operations.model_api import ModelApiReader
from egressguard.decrypt.operations.reader import Head
from egressguard.decrypt.secrets.masking import Masker
from egressguard.decrypt.secrets.search import Scanner, SecretSet
from tests.fuzz.cutting import cuts

SECRET = b"s3cret/value+42"
_SECRETS = SecretSet([("SOURCE", SECRET)])
_OID = b"1" * 40


def _packet(line):
    return b"%04x%s" % (len(line) + 4, line)


PUSHES = [
    _packet(b"%s %s refs/heads/a\0 report-status side-band-64k" % (_OID, _OID)) + b"0000PACK",
    _packet(b"shallow " + _OID) + _packet(b"%s %s refs/tags/b\n" % (_OID, b"0" * 40)) + b"0000",
]
QUERIES = [
    b'{"query": "mutation M { x: a(b: \\"c\\") { id } ...F } fragment F on T { d }", "variables": {}}',
    b'[{"query": "{ a }"}, {"query": "subscription { b } # c", "extensions": {}}]',
]
CALLS = [
    b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {}}}',
    b'[{"id": "x", "method": "tools/list"}, {"id": 2, "result": {}}]',
    b'id: 1\r\ndata: {"result": {"tools": [{"name": "a"}, {"name": "b"}]}}\r\n\r\n',
]
MODEL_REQUESTS = [
    b'{"tools": [{"type": "function", "name": "f"}, {"type": "web_search"}], "prompt": {"id": "p"}}',
    b'{"messages": [{"content": [{"type": "image", "source": {"url": "data:,"}}]}], "tools": []}',
    b'{"contents": [{"parts": [{"fileData": {"fileUri": "files/a"}}]}], "tools": [{"urlContext": {}}]}',
]
LEAKS = [b"a=" + SECRET, b"%73" + SECRET[1:], b64encode(b"x" + SECRET), SECRET[:9] + b"\n"]
WORDS = (
    *(b"null", b"[]", b"{}", b"1e999", b"\\u0000", b"\\ud800", b'\\"\\"\\"', b"\\r", b"...", b"0000", b"\0"),
    *(
        b'"tools":',
        b'"type":',
        b'"Name":',
        b'"query":',
        b'"method":',
        b'"url":',
        b"mutation",
        b"refs/",
        SECRET,
    ),
)


def _read(kind, target, data, content_type=b"application/json"):
    """The operations, or None if it is unreadable. Neither the cuts nor compression may change them."""
    verdicts = []
    ways = [(pieces, b"identity") for pieces in cuts(data)] + [([gzip.compress(data, 1)], b"gzip")]
    for pieces, coding in ways:
        headers = [(b"content-type", content_type), (b"content-encoding", coding)]
        reader = kind(
            Head("POST", target, [*headers, (b"accept", b"application/x-git-receive-pack-result")]), 4096
        )
        any(map(reader.feed, pieces))
        operations = reader.finish()
        assert all(str(each).isprintable() for each in operations)
        reader.refusal("refused\nbecause", {})
        verdicts.append(None if any(each.action is Action.UNREADABLE for each in operations) else operations)
    assert all(verdict == verdicts[0] for verdict in verdicts), verdicts
    return verdicts[0]


def _lax_json(data):
    """As Go reads it: keys in any letter case, and the last one wins."""
    return json.loads(data, object_pairs_hook=lambda pairs: {key.casefold(): value for key, value in pairs})


def git(data):
    operations = _read(GitReader, "/a/git-receive-pack", data, b"application/x-git-receive-pack-request")
    if operations is None:
        return
    refs = set()
    while length := int(data[:4], 16):
        line, data = data[4:length], data[length:]
        if not line.startswith(b"shallow "):
            refs.add(line.removesuffix(b"\n").partition(b"\0")[0].split(b" ", 2)[2].decode())
    assert refs == {each.name for each in operations} - {""}


def graphql(data):
    if (operations := _read(GraphqlReader, "/graphql", data)) is None:
        return
    document = _lax_json(data)
    for request in document if isinstance(document, list) else [document]:
        if first := re.match(
            r"\s*mutation\s*\w*\s*\{\s*(?:\w+\s*:\s*)?(\w+)\s*[({}]", request["query"], re.ASCII
        ):
            assert first[1] == "__typename" or Operation(Action.MUTATION, first[1]) in operations


def mcp(data):
    for events in (False, True):
        tools = ToolListFilter("a".__eq__, events=events)
        assert data.count(b'"b"') >= (tools.feed(data) + tools.flush()).count(b'"b"') or b"\\" in data
    if (operations := _read(McpReader, "/mcp", data)) is None:
        return
    document = _lax_json(data)
    for message in document if isinstance(document, list) else [document]:
        if str(message.get("method")).lower() == "tools/call":
            assert Operation(Action.TOOL, message["params"]["name"]) in operations


def model_api(data):
    if _read(ModelApiReader, "/v1/messages", data) != () or not data:
        return
    document = _lax_json(data)
    for tool in tools if isinstance(tools := document.get("tools"), list) else ():
        if isinstance(tool, dict):
            assert not str(tool.get("type")).startswith("web_") and tool.get("urlcontext") is None
    with suppress(LookupError, TypeError):
        url = document["messages"][0]["content"][0]["source"]["url"]
        assert not (isinstance(url, str) and "://" in url[:8] and not url.startswith("data:"))


def secrets(data):
    for pieces in cuts(data):
        scanner, masker = Scanner(_SECRETS), Masker([SECRET])
        assert any(map(scanner.find, pieces)) or SECRET not in data
        passed = b"".join(map(masker.feed, pieces)) + masker.flush()
        assert len(passed) == len(data) and SECRET not in passed
    # The first chunk is searched as a whole, wherever the secret stands in it.
    assert _SECRETS.find(data + b" " + b64encode(data + SECRET))
