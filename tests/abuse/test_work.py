"""Messages that are costly to decode, parse, search or filter, in either direction.

Each guard here has a cap on its memory and its processor time, and the kernel kills it past either. What is
asserted is order and outcome. `python -m bench.neighbour` measures the delays.
"""

import gzip
import hashlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import brotli
import pytest

from tests.lab import costly, wire
from tests.lab.costly import GZIPPED_JSON, JSON, PUSH, ZSTD
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

CAPS = ["prlimit", f"--data={1 << 30}", "--cpu=90"]
TOO_COSTLY, REFUSED = (413, "invalid_request"), (403, "operation_not_allowed")
HOSTILE = {"Proxy-Authorization": "Bearer hostile"}
HOSTILE_SHA256 = hashlib.sha256(b"hostile").hexdigest()
# With this, only a departure or a revocation can end the work on a bomb within a test.
UNBOUNDED = {"limit": ["work_time=10s"]}


def policy(*, without="nothing", hostile=""):
    entries = ", ".join(each for each in costly.ENTRIES if without not in each)
    clients = f"default: {{}}, hostile: {{token_sha256: {HOSTILE_SHA256}, {hostile}}}"
    return f"{{allow: [good.test, {entries}], secrets: [], clients: {{{clients}}}}}"


@pytest.fixture
def start(start_guard, lab):
    def capped(text=None, carrier="serve", **flags):
        lab.origin.routes |= costly.ROUTES
        guard = start_guard(text or policy(), carrier, env={"KEY": costly.KEY}, wrapper=CAPS, **flags)
        started.append((guard, guard.serving_pid))
        return guard

    started = []
    yield capped
    for guard, pid in started:
        assert guard.serving_pid == pid and "Traceback" not in guard.output, guard.output


def send(guard, url, headers, body, method="POST"):
    """The hostile client's connection, with a request on its way."""
    scheme, _, host, path = url.split("/", 3)
    if scheme == "https:":
        sock, target = guard.tls(f"{host}:443", HOSTILE), f"/{path}"
    else:
        sock, target, headers = guard.socket(), url, headers | HOSTILE
    sock.settimeout(90)
    sock.sendall(wire.head(method, target, host, {"Content-Length": len(body)} | headers) + body)
    return sock


def processor_ticks(guard):
    fields = Path(f"/proc/{guard.serving_pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def wait_until_busy(guard):
    enough = processor_ticks(guard) + os.sysconf("SC_CLK_TCK") // 5
    wire.wait_for(lambda: processor_ticks(guard) > enough, 60, "the work to begin")


def graphql(query):
    return gzip.compress(json.dumps({"query": query}).encode())


REQUESTS = {
    "dashes in refs": ("git.test/a/git-receive-pack", PUSH, lambda: costly.DASHES, {REFUSED}),
    "slashes in many refs": (
        "git.test/a/git-receive-pack",
        PUSH | {"Content-Encoding": "gzip"},
        lambda: gzip.compress(costly.push(f"refs/{n}{'/a' * 500}" for n in range(19_000))),
        {REFUSED, TOO_COSTLY},
    ),
    "zstd": ("seen.test/", ZSTD, costly.zstd_bomb, {TOO_COSTLY}),
    "zstd in Brotli": (
        "seen.test/",
        {"Content-Encoding": "zstd, br"},
        lambda: brotli.compress(costly.zstd_bomb(512), quality=2),
        {TOO_COSTLY},
    ),
    "empty streams that decode to nothing": (
        "seen.test/",
        {"Content-Encoding": "gzip, gzip, gzip"},
        lambda: gzip.compress(gzip.compress(gzip.compress(b"") * 500_000) * 500),
        {TOO_COSTLY},
    ),
    "escapes": (
        "seen.test/",
        {"Content-Encoding": "gzip"},
        lambda: gzip.compress(b"%25\\u0025 " * 1_000_000) * 30,
        {TOO_COSTLY},
    ),
    "a compressed gRPC message": (
        "seen.test/",
        {"Content-Type": "application/grpc-web", "Grpc-Encoding": "zstd"},
        lambda: b"\1" + len(costly.zstd_bomb()).to_bytes(4) + costly.zstd_bomb(),
        {TOO_COSTLY},
    ),
    "zstd to a reader": ("llm.test/v1/messages", JSON | ZSTD, costly.zstd_bomb, {REFUSED, TOO_COSTLY}),
    "too many values": ("llm.test/v1/x", GZIPPED_JSON, lambda: costly.many_values(9_000_000), {REFUSED}),
    "a long key": (
        "llm.test/v1/messages",
        GZIPPED_JSON,
        lambda: gzip.compress(b'{"%b":1}' % (b"a-" * 10_000_000)),
        {REFUSED},
    ),
    "long numbers": (
        "mcp.test/mcp",
        GZIPPED_JSON,
        lambda: gzip.compress(b"[%b1]" % ((b"9" * 4000 + b",") * 8000)),
        {REFUSED, TOO_COSTLY},
    ),
    "many tokens": ("graphql.test/graphql", GZIPPED_JSON, lambda: graphql("{" + "a " * 400_000), {REFUSED}),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_costly_request_is_refused_with_a_record(start, lab, bystander, carrier):
    guard = start(carrier=carrier)
    with bystander(guard):
        for name, (url, headers, body, outcomes) in REQUESTS.items():
            reply = wire.read_reply(send(guard, f"https://{url}", headers, body()))
            assert reply.outcome in outcomes, name
            assert guard.record_of(reply)["reason"] == reply.reason
            assert reply.outcome != TOO_COSTLY or "work_time" in reply.phrase
    assert {seen.headers["Host"] for seen in lab.origin.requests} == {"good.test"}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_costly_response_is_cut_with_a_record(start, lab, bystander, carrier):
    def cut(sock, cause):
        size = 0
        with pytest.raises(OSError):
            while data := sock.recv(1 << 20):
                size += len(data)
            raise ConnectionResetError
        assert cause in guard.records(client="hostile")[-1]["detail"]
        return size

    guard = start(carrier=carrier)
    with bystander(guard):
        assert cut(send(guard, "https://keyed.test/bomb", {}, b"", "GET"), "work_time") < 8 << 30
        assert cut(send(guard, "https://mcp.test/mcp", JSON, costly.LIST_TOOLS), "1,000,000 values") < 1000
        listing = costly.tool_listing(490_000)
        lab.origin.routes["/mcp"] = lambda handler: handler.reply(listing, headers=GZIPPED_JSON)
        assert cut(send(guard, "https://mcp.test/mcp", JSON, costly.LIST_TOOLS), "work_time") < 1000


def test_large_honest_messages_stay_within_the_bound(start, lab):
    guard = start()
    text = Path(wire.__file__).read_text()
    turns = [{"role": "user", "content": [{"type": "text", "text": text}]}] * 3000
    request = json.dumps({"messages": turns}).encode()
    assert len(request) > 15e6
    assert guard.fetch("https://llm.test/v1/messages", "POST", JSON, request).body == HELLO
    assert guard.fetch("https://seen.test/", "POST", {}, os.urandom(1 << 20) * 200).body == HELLO
    zeros = gzip.compress(bytes(50 << 20))
    assert guard.fetch("https://seen.test/", "POST", {"Content-Encoding": "gzip"}, zeros).body == HELLO
    listing = costly.tool_listing(2000)
    lab.origin.routes["/mcp"] = lambda handler: handler.reply(listing, headers=GZIPPED_JSON)
    reply = guard.fetch("https://mcp.test/mcp", "POST", JSON, costly.LIST_TOOLS)
    assert json.loads(reply.body)["result"]["tools"] == [{"name": "search"}]


def test_a_request_that_ends_with_a_half_close_is_answered(start):
    sock = send(start(), "http://llm.test/v1/messages", JSON, b'{"messages": []}')
    sock.shutdown(socket.SHUT_WR)
    assert wire.read_reply(sock).body == HELLO


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_work_stops_when_the_client_leaves(start, scheme):
    guard = start(**UNBOUNDED)
    body = brotli.compress(costly.zstd_bomb(512), quality=2)
    sock = send(guard, f"{scheme}://seen.test/", {"Content-Encoding": "zstd, br"}, body)
    wait_until_busy(guard)
    sock.close()
    (record,) = wire.wait_for(lambda: guard.records(reason="invalid_request"), 60)
    assert "the client closed" in record["detail"]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_work_stops_when_its_host_is_removed(start, scheme):
    guard = start(**UNBOUNDED)
    sock = send(guard, f"{scheme}://seen.test/", ZSTD, costly.zstd_bomb(64)[:200_000])
    wait_until_busy(guard)
    guard.set_policy(policy(without="seen.test"))
    wire.read_to_end(sock)
    assert [record["reason"] for record in guard.records(decision="deny")] == ["host_not_allowed"]


def test_another_clients_request_does_not_wait_for_a_queue_of_costly_ones(start):
    guard = start(**UNBOUNDED)
    assert (
        wire.read_reply(send(guard, "http://llm.test/v1/x", GZIPPED_JSON, costly.many_values())).body == HELLO
    )
    for _ in range(20):
        send(guard, "http://llm.test/v1/messages", GZIPPED_JSON, costly.many_values())
    wait_until_busy(guard)
    before = len(guard.records(client="hostile"))
    for body in (b'{"messages": []}', json.dumps({"system": "x" * 2_000_000}).encode()):
        assert guard.fetch("https://llm.test/v1/messages", "POST", JSON, body).body == HELLO
    assert before < 10 and len(guard.records(client="hostile")) < before + 5


def test_a_clients_other_work_does_not_prolong_its_hold_on_a_parser_slot(start):
    guard = start(limit=["work_time=2s"])
    for _ in range(8):
        send(guard, "http://seen.test/", ZSTD, costly.zstd_bomb(64)[:200_000])
    reply = wire.read_reply(send(guard, "http://llm.test/v1/x", GZIPPED_JSON, costly.many_values(300_000)))
    # With an equal part of the turns, the bombs would each have had as long as the document, and more.
    assert reply.body == HELLO and not guard.records(reason="invalid_request")


def test_a_window_that_yields_nothing_counts_as_a_held_body(start):
    guard, endless_comment = start(), b"\x1f\x8b\x08\x10" + bytes(6) + b"x" * (17 << 20)
    body = brotli.compress(endless_comment, quality=2, lgwin=24)
    for _ in range(8):
        send(guard, "http://seen.test/", {"Content-Encoding": "gzip, br", "Content-Length": 10**5}, body[:-1])
    wire.wait_for(lambda: guard.records(reason="too_many_connections"))


def test_many_requests_that_expand_at_once_stay_within_the_memory_cap(start):
    guard, body = start(), costly.many_values(10_000_000)
    socks = [send(guard, "http://llm.test/v1/messages", GZIPPED_JSON, body) for _ in range(60)]
    with ThreadPoolExecutor(len(socks)) as pool:
        outcomes = {reply.outcome for reply in pool.map(wire.read_reply, socks)}
    assert (503, "too_many_connections") in outcomes <= {REFUSED, TOO_COSTLY, (503, "too_many_connections")}


def test_the_windows_of_responses_that_nobody_reads_count_as_held_bodies(start, lab):
    guard, body = start(), brotli.compress(bytes(200 << 20), quality=2, lgwin=24)
    lab.origin.routes["/br"] = lambda handler: handler.reply(body, headers={"Content-Encoding": "br"})
    for _ in range(8):
        sock, size = send(guard, "https://keyed.test/br", {}, b"", "GET"), 0
        try:
            while size < 20 << 20 and (data := sock.recv(1 << 20)):
                size += len(data)
        except OSError:
            break
    assert guard.records(reason="too_many_connections")


@pytest.mark.parametrize(
    ("limit", "outcome"),
    [
        ("rate_limit: 1/hour", (429, "rate_limit_exceeded")),
        ("upload_limit: 2KB/hour", (403, "upload_limit_exceeded")),
    ],
)
def test_limits_are_checked_before_a_body_is_asked_for(start, limit, outcome):
    guard = start(policy(hostile=limit))
    assert wire.read_reply(send(guard, "https://llm.test/v1/messages", JSON, b"{}")).body == HELLO
    sock = send(guard, "http://llm.test/v1/x", JSON | {"Expect": "100-continue", "Content-Length": 2400}, b"")
    assert wire.read_until(sock, b"\r\n").startswith(b"HTTP/1.1 %d %b" % (outcome[0], outcome[1].encode()))


def test_a_request_that_is_refused_for_its_body_counts_against_the_rate_limit(start):
    guard = start(policy(hostile="rate_limit: 1/hour"))
    replies = [wire.read_reply(send(guard, "http://llm.test/v1/messages", JSON, b"[")) for _ in range(2)]
    assert [reply.status for reply in replies] == [403, 429]
