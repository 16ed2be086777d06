"""HTTP/2 on decrypted entries: each stream is judged, recorded and refused on its own."""

import subprocess
import time
from contextlib import suppress

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame

from tests.lab import http2, network, programs, wire
from tests.lab.lab import HELLO
from tests.lab.origin import BLOCK

HOST, PORT = "h2.example.com", 7010
TARGET = f"{HOST}:{PORT}"
POLICY = f"""
allow:
  - host: {HOST}
    ports: [{PORT}]
    methods: [GET, POST]
    paths: [/pub/**, /endless, /deaf]
    credential: {{header: x-api-key, from_env: KEY}}
"""
FLAGS = {"env": {"KEY": "s3cr3t"}}


@pytest.fixture
def origin(lab):
    return http2.Origin(lab, HOST, PORT)


@pytest.fixture
def client(guard, origin):
    return http2.connect(guard, TARGET)


def test_each_stream_is_judged_and_recorded_on_its_own(guard, origin, client):
    numbers = [
        client.request(TARGET, "/pub/a?q=1", more=[("x-api-key", "mine"), ("te", "trailers")]),
        client.request(TARGET, "/admin"),
        client.request(TARGET, "/pub/a", "DELETE"),
        client.request("bad.test", "/pub/a"),
        client.request(TARGET, "/pub/b"),
    ]
    reasons = [None, "path_not_allowed", "method_not_allowed", "host_mismatch", None]
    assert [client.finished(number).outcome[1] for number in numbers] == reasons
    assert client.streams[numbers[-1]].body == HELLO
    assert [seen.headers[":path"] for seen in origin.requests] == ["/pub/a?q=1", "/pub/b"]
    assert origin.requests[0].headers.items() >= {"x-api-key": "s3cr3t", "te": "trailers"}.items()
    tunnel, *streams = guard.records(id=client.streams[numbers[1]].headers["x-egressguard-id"])
    assert (tunnel["method"], tunnel["stream"]) == ("CONNECT", None)
    assert [(r["http_version"], r["stream"], r["reason"]) for r in streams] == [
        ("2", *pair) for pair in zip(numbers, reasons, strict=True)
    ]


@pytest.mark.parametrize(
    ("path", "method", "more"),
    [
        ("/pub/a", "GET", [("host", "bad.test")]),
        ("/pub/a", "GET", [("host", "bad.test"), ("host", TARGET)]),
        ("/pub/a", "GET", [(":path", "/admin")]),
        ("/pub/a", "GET", [("a", "b"), (":authority", "bad.test")]),
        ("/pub/a", "GET", [(":protocol", "websocket")]),
        ("/pub/a", "GET", [("a", "b\r\nx-api-key: mine")]),
        ("/pub/a", "GET", [("X-Upper", "b")]),
        ("/pub/a", "GET", [("transfer-encoding", "chunked")]),
        ("/pub/a", "POST", [("content-length", "5")]),
        ("/pub/a HTTP/1.1", "GET", []),
        ("/pub/a", "GET /admin", []),
        ("https://bad.test/pub/a", "GET", []),
        ("", "CONNECT", []),
    ],
)
def test_a_head_with_two_readings_costs_only_its_stream(origin, client, path, method, more):
    assert client.fetch(TARGET, path, method, more).outcome[0] in (400, 403)
    assert client.fetch(TARGET, "/pub/next").body == HELLO
    assert [seen.headers[":path"] for seen in origin.requests] == ["/pub/next"]


def test_bodies_and_trailers_pass_both_ways(origin, client):
    def answer(peer, number):
        peer.h2.send_headers(number, [(":status", "103"), ("link", "</a.css>")])
        peer.h2.send_headers(number, [(":status", "200")])
        peer.h2.send_headers(number, [("checksum", "down")], end_stream=True)

    origin.routes["/pub/up"] = answer
    number, data = client.request(TARGET, "/pub/up", "POST", end=False), BLOCK * 3
    while data := data[client.send(number, data) :]:
        client.step()
    client.h2.send_headers(number, [("checksum", "up"), ("x-api-key", "mine")], end_stream=True)
    client.flush()
    assert client.finished(number).trailers == {"checksum": "down"}
    assert (origin.requests[0].body == BLOCK * 3, origin.requests[0].trailers) == (True, {"checksum": "up"})


def test_a_stalled_download_stops_at_its_window_and_holds_up_no_other(origin, client):
    client.stalled.add(stalled := client.request(TARGET, "/endless"))
    moving = client.request(TARGET, "/endless")
    while len(client.streams[moving].body) < 30_000_000:
        client.step()
    assert len(client.streams[stalled].body) == 65535
    assert client.fetch(TARGET, "/pub/a").body == HELLO
    assert origin.sent - len(client.streams[moving].body) < 12_000_000


def test_a_stalled_upload_stops_at_its_window_and_holds_up_no_other(origin, client):
    number, sent = client.request(TARGET, "/deaf", "POST", end=False), 0
    for _ in range(100):
        sent += client.send(number, BLOCK)
        assert client.fetch(TARGET, "/pub/a").body == HELLO
    assert sent < 3_000_000


def test_resets_pass_both_ways(origin, client):
    origin.routes["/pub/reset"] = lambda peer, number: peer.h2.reset_stream(number, ErrorCodes.REFUSED_STREAM)
    assert client.fetch(TARGET, "/pub/reset").reset == ErrorCodes.REFUSED_STREAM
    client.stalled.add(number := client.request(TARGET, "/endless"))
    wire.wait_for(lambda: origin.sent)
    client.h2.reset_stream(number, ErrorCodes.CANCEL)
    client.flush()
    assert wire.wait_for(lambda: origin.requests[-1].reset) == ErrorCodes.CANCEL


def test_streams_under_way_finish_after_the_origins_goaway(guard, origin):
    def leave(peer, number):
        peer.sock.sendall(GoAwayFrame(0, number).serialize())
        time.sleep(0.1)
        peer.h2.send_headers(number, [(":status", "200")])
        peer.h2.send_data(number, b"last one", end_stream=True)

    origin.routes["/pub/leave"] = leave
    url = f"https://{TARGET}/pub"
    result = programs.run(
        "curl", "-sS", "--http2", f"{url}/leave", f"{url}/a", env=guard.client_environment()
    )
    assert result.stdout.encode() == b"last one" + HELLO, result.stderr
    assert len(origin.server.connections) == 2


def test_an_origin_that_dies_is_a_502(guard, origin, client):
    origin.routes["/pub/die"] = lambda peer, _: peer.sock.close()
    assert client.fetch(TARGET, "/pub/die").outcome == (502, None)
    assert guard.records()[-1]["reason"] == "connect_failure"


@pytest.mark.parametrize("flood", ["resets", "pings", "settings", "window updates", "empty data"])
def test_a_flood_of_frames_ends_the_connection(guard, origin, client, flood):
    number, before = client.request(TARGET, "/pub/a", "POST", end=False), len(guard.records())
    with suppress(OSError):
        for _ in range(500):
            for _ in range(50):
                if flood == "resets":
                    client.h2.reset_stream(client.request(TARGET, "/deaf", "POST", end=False))
                elif flood == "pings":
                    client.h2.ping(bytes(8))
                elif flood == "window updates":
                    client.h2.increment_flow_control_window(1)
                elif flood == "settings":
                    client.h2.update_settings({})
                else:
                    client.h2.send_data(number, b"")
            client.flush()
    wire.read_to_end(client.sock)
    assert any("flood" in (record["detail"] or "") for record in guard.records()[before:])
    assert len(origin.requests) < 3000


def test_a_reload_ends_only_the_streams_that_it_forbids(guard, origin, client):
    client.stalled.add(doomed := client.request(TARGET, "/endless"))
    wire.wait_for(lambda: origin.sent)
    guard.set_policy(POLICY.replace("/endless, ", ""))
    assert client.finished(doomed).reset is not None or client.streams[doomed].outcome[0] == 403
    assert client.fetch(TARGET, "/pub/a").body == HELLO
    guard.set_policy("allow: []")
    wire.read_to_end(client.sock)


def test_an_unverified_origin_gets_no_stream_and_no_secret(guard, lab):
    origin = http2.Origin(lab, "another.test", PORT)
    result = programs.run("curl", "-sS", "--http2", f"https://{TARGET}/pub/a", env=guard.client_environment())
    assert "upstream_tls_failure" in result.stdout and "--upstream-ca" in result.stdout
    assert origin.requests == []


def test_the_credential_stays_out_of_the_header_table(origin, client):
    """There, a client could test guesses at it."""
    tables = []

    def look(peer, number):
        tables.append(dict(peer.h2.decoder.header_table.dynamic_entries))
        peer.h2.send_headers(number, [(":status", "204")], end_stream=True)

    origin.routes["/pub/a"] = look
    assert client.fetch(TARGET, "/pub/a", more=[("x-other", "1")]).outcome == (204, None)
    assert origin.requests[0].headers["x-api-key"] == "s3cr3t"
    assert tables == [{}]


def test_a_client_may_shrink_its_header_table_more_than_once(client):
    for _ in range(2):
        client.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    assert client.fetch(TARGET, "/pub/a").body == HELLO


def test_curl_gets_the_version_that_it_asks_for(guard, origin):
    for flag, version in (("--http2", "2"), ("--http1.1", "1.1")):
        command = ["curl", "-sS", flag, "-w", "%{http_version}", f"https://{TARGET}/pub/a"]
        assert programs.run(*command, env=guard.client_environment()).stdout == HELLO.decode() + version
        assert guard.records()[-1]["http_version"] == version


def test_nghttp_fetches_many_files_at_once_from_nghttpd(guard, lab, tmp_path):
    """nghttp knows no proxies, so a forwarder makes the tunnel."""
    (tmp_path / "pub").mkdir()
    (tmp_path / "pub" / "blob").write_bytes(BLOCK)
    lab.pki.ca.issue_cert("127.0.0.1", network.PUBLIC).private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "pem"
    )
    guard.set_policy(f"allow: [{{host: {network.PUBLIC}, ports: [{PORT}], paths: [/pub/*]}}]")
    target = f"{network.PUBLIC}:{PORT}"
    with network.world():
        serve = [
            programs.need("nghttpd"),
            "-a",
            network.PUBLIC,
            "-d",
            tmp_path,
            str(PORT),
            *[tmp_path / "pem"] * 2,
        ]
        server = subprocess.Popen(serve)
    try:
        wire.wait_for(lambda: guard.connect(target).status == 200)
        with wire.forwarded(lambda: guard.tunnel(target)) as port:
            urls = [f"https://127.0.0.1:{port}/{path}" for path in ("pub/blob", "secret")]
            command = [programs.need("nghttp"), "-ns", "-m", "20", "-H", f":authority: {target}", *urls]
            lines = programs.run(*command, env={}).stdout.splitlines()
    finally:
        server.kill()
        server.wait()
    assert [line.split()[-3:-1] for line in lines if line.endswith("/pub/blob")] == [["200", "1M"]] * 20
    assert [line.split()[-3] for line in lines if line.endswith("/secret")] == ["403"] * 20


def test_a_body_that_trailers_cut_short_is_not_passed_on_as_whole(origin, client):
    number = client.request(TARGET, "/pub/a", "POST", [("content-length", "500")], end=False)
    client.send(number, b"x=")
    client.h2.send_headers(number, [("checksum", "1")], end_stream=True)
    client.flush()
    assert client.finished(number).outcome == (400, "invalid_request")
    assert client.fetch(TARGET, "/pub/next").body == HELLO
    assert [seen.ended for seen in origin.requests if seen.headers[":path"] == "/pub/a"] in ([], [False])


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (b"\xff\xff\xff\0\0\0\0\0\1", "frame is too large"),
        (b"\0\0\0\1\0\0\0\0\1" + (b"\0\x40\0\x09\0\0\0\0\1" + bytes(2**14)) * 9, "head_size"),
    ],
    ids=["frame", "header block"],
)
def test_what_is_too_large_is_refused_before_it_is_buffered(guard, client, frames, cause):
    client.sock.sendall(frames)
    wire.read_to_end(client.sock)
    assert cause in guard.records()[-1]["detail"]


def test_a_busy_client_that_pings_with_each_request_is_no_flood(origin, client):
    for _ in range(30):
        numbers = [client.h2.ping(bytes(8)) or client.request(TARGET, "/pub/a") for _ in range(50)]
        for _ in numbers:
            client.h2.ping(bytes(8))
        assert {bytes(client.finished(number).body) for number in numbers} == {HELLO}
