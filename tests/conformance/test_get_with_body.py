"""Search engines take a query in the body of a GET. Only an entry that restricts requests refuses that."""

import pytest

from tests.lab import http2, wire
from tests.lab.lab import HELLO

POLICY = """
allow:
  - {host: search.example.com, ports: [443, 7010], credential: {from_env: KEY}}
  - {host: methods.example.com, methods: [GET], credential: {from_env: KEY}}
  - {host: paths.example.com, paths: [/search], credential: {from_env: KEY}}
  - {host: model.example.com, model_api: {}, credential: {from_env: KEY}}
  - {host: key.example.com, credential: {from_env: KEY}}
  - {host: key.example.com, mcp: {tools: [search]}}
  - {host: limit.example.com, upload_limit: 1MB/hour}
  - {host: limit.example.com, upload_limit: 1MB/hour, mcp: {tools: [search]}, credential: {from_env: KEY}}
"""
FLAGS = {"env": {"KEY": "s3cr3t"}}


@pytest.mark.parametrize("method", ["GET", "OPTIONS"])
def test_it_passes_with_the_credential_if_the_entry_has_only_that(guard, lab, method):
    assert guard.fetch("https://search.example.com/search", method, body=b"{}").body == HELLO
    (seen,) = lab.origin.requests
    assert (seen.body_size, seen.headers["Authorization"]) == (2, "Bearer s3cr3t")


def test_it_passes_in_http2(guard, lab):
    origin = http2.Origin(lab, "search.example.com", 7010)
    client = http2.connect(guard, "search.example.com:7010")
    number = client.request("search.example.com:7010", "/search", end=False)
    client.h2.send_data(number, b"{}", end_stream=True)
    client.flush()
    assert (client.finished(number).body, origin.requests[0].body) == (HELLO, b"{}")


@pytest.mark.parametrize("host", ["methods", "paths", "model"])
def test_it_is_refused_if_the_entry_restricts_requests(guard, lab, host):
    assert guard.fetch(f"https://{host}.example.com/search", body=b"{}").reason == "method_not_allowed"
    assert lab.origin.requests == []


@pytest.mark.parametrize("host", ["key", "limit"])
def test_it_is_refused_if_another_entry_judges_operations_at_the_host(guard, lab, host):
    url, smuggled = f"https://{host}.example.com/search", b"POST /mcp HTTP/1.1\r\n"
    assert guard.fetch(url, body=smuggled).reason == "method_not_allowed"
    assert lab.origin.requests == []
    assert guard.fetch(url).body == guard.fetch(url, "POST", body=b"{}").body == HELLO


def test_an_origin_that_ignores_the_body_cannot_take_the_next_credential_for_data(guard, lab):
    lab.origin.routes["/deaf"] = lambda handler: handler.reply(HELLO)
    smuggled = b"POST /upload HTTP/1.1\r\nHost: search.example.com\r\nContent-Length: 500\r\n\r\n"
    sock = guard.tls("search.example.com:443")
    reply = wire.ask(sock, "GET", "/deaf", "search.example.com", body=smuggled)
    assert reply.body == HELLO
    assert lab.origin.requests[0].headers["Connection"] == "close"
    assert wire.read_to_end(sock) == b""
    assert [seen.target for seen in lab.origin.requests] == ["/deaf"]
