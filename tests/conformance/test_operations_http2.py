"""Operations and secrets over HTTP/2, and the bound on held bodies, under both carriers."""

import json
from contextlib import suppress

from tests.lab import http2, wire
from tests.lab.lab import HELLO
from tests.lab.origin import BLOCK

HOST, PORT = "llm.example.com", 7011
TARGET = f"{HOST}:{PORT}"
KEY, PASSWORD = "sk-the-real-key-0123", "correct-horse-battery"
POLICY = f"""
allow:
  - {{host: "{TARGET}", model_api: {{}}, credential: {{from_env: KEY}}}}
  - {{host: llm.test, model_api: {{}}}}
  - {{host: "seen.example.com:{PORT}", inspect: true}}
secrets: [{{from_env: PASSWORD}}]
"""
FLAGS = {"env": {"KEY": KEY, "PASSWORD": PASSWORD}, "limit": ["body_size=4MiB"]}
JSON = {"Content-Type": "application/json"}


def post(client, target, *pieces):
    number = client.request(target, "/v1/messages", "POST", [("content-type", "application/json")], end=False)
    for piece in pieces:
        while piece := piece[client.send(number, piece) :]:
            client.step()
    client.h2.end_stream(number)
    client.flush()
    return client.finished(number)


def test_each_stream_is_read_and_refused_on_its_own(guard, lab):
    origin = http2.Origin(lab, HOST, PORT)
    client = http2.connect(guard, TARGET)
    refused = post(client, TARGET, b'{"tools": [{"type": "web_', b'search"}]}')
    assert refused.outcome == (403, "operation_not_allowed")
    assert "web_search" in json.loads(refused.body)["error"]["message"]
    leak = post(client, TARGET, b'{"a": "correct-', b'horse-battery"}')
    assert leak.outcome == (403, "secret_in_request") and not origin.requests

    # Longer than a stream's window, so holding it must not wait for the origin.
    honest = json.dumps({"system": "words " * 300_000}).encode()
    assert post(client, TARGET, honest).body == HELLO
    assert [bytes(seen.body) for seen in origin.requests] == [honest]


def test_a_stream_is_cut_before_a_secret(guard, lab):
    origin, target = http2.Origin(lab, "seen.example.com", PORT), f"seen.example.com:{PORT}"
    leak = post(http2.connect(guard, target), target, BLOCK * 2, b"correct-", b"horse-battery")
    assert leak.outcome == (403, "secret_in_request")
    assert not any(b"correct" in seen.body or seen.ended for seen in origin.requests)


def test_a_credential_is_masked_in_frames_and_trailers(guard, lab):
    def echo(peer, number):
        peer.h2.send_headers(number, [(":status", "200"), ("x-echo", KEY)])
        for piece in (KEY[:7], KEY[7:]):
            peer.h2.send_data(number, piece.encode())
        peer.h2.send_headers(number, [("x-late", KEY)], end_stream=True)

    http2.Origin(lab, HOST, PORT).routes["/echo"] = echo
    reply = http2.connect(guard, TARGET).fetch(TARGET, "/echo")
    assert reply.headers["x-echo"] == reply.body.decode() == reply.trailers["x-late"] == "*" * len(KEY)


def test_a_header_that_the_origin_would_not_get_does_not_count(guard, lab):
    reply = guard.fetch("https://llm.test/", "POST", JSON | {"Connection": "content-type"}, b"{}")
    assert reply.reason == "operation_not_allowed" and not lab.origin.requests


def test_held_bodies_are_bounded_and_their_room_comes_back(guard, lab):
    def fetch():
        return guard.fetch("https://llm.test/", "POST", JSON, b"{}" + b" " * 3 * len(BLOCK))

    def is_crowded_out():
        """If the fetch overtakes the stalled body, that one is refused instead. So each try has its own."""
        with guard.tls("llm.test:443") as stalled, suppress(OSError):
            stalled.sendall(wire.head("POST", "/", "llm.test", JSON | {"Content-Length": 4 * len(BLOCK)}))
            stalled.sendall(b" " * (4 * len(BLOCK) - 1))
            return any(fetch().outcome == (503, "too_many_connections") for _ in range(3))

    wire.wait_for(is_crowded_out)
    wire.wait_for(lambda: fetch().body == HELLO)
