"""Other addons see the guard's traffic as flows, and nothing that they do lets something out."""

import json
import re
import socket
from http.client import HTTPException
from pathlib import Path

import pytest
from mitmproxy import io

from tests.lab import http2, network, programs, wire
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO

SECRET = "s3cr3t-value"
POLICY = """
allow:
  - a.test
  - b.test
  - moved.test
  - blocked.test
  - {host: read.test, ports: [443, 7012], methods: [GET, POST], paths: [/pub/**], credential: {from_env: KEY}}
"""


@pytest.fixture(scope="module")
def module_guard(start_module_guard, tmp_path_factory):
    hooks_file = tmp_path_factory.mktemp("hooks") / "hooks.jsonl"
    env = {"KEY": SECRET, "HOOKS_FILE": hooks_file}
    guard = start_module_guard(
        POLICY, "mitmdump", env=env, extra=["-s", Path(__file__).with_name("meddler.py")]
    )
    guard.hooks_file = hooks_file
    return guard


@pytest.fixture
def guard(module_guard, lab):
    module_guard.hooks_file.write_text("")
    yield module_guard
    module_guard.close_sockets()


def hooks(guard, until, **wanted):
    """What the other addon noted, once the hook `until` has run."""

    def noted():
        entries = map(json.loads, guard.hooks_file.read_text().split("\n")[:-1])
        found = [entry for entry in entries if wanted.items() <= entry.items()]
        return found if any(entry["hook"] == until for entry in found) else None

    return wire.wait_for(noted, what=f"the hook {until}")


def names(entries):
    return [entry["hook"] for entry in entries]


@pytest.mark.parametrize("url", ["http://a.test/pub/a", "https://read.test/pub/a"])
def test_a_request_gets_the_usual_hooks_with_its_record_and_no_secret(guard, lab, url):
    assert guard.fetch(url, "POST", {"Proxy-Authorization": "Bearer a-token"}, b"12345").body == HELLO
    entries = hooks(guard, "response", path="/pub/a")
    assert names(entries) == ["requestheaders", "request", "responseheaders", "response"]
    logged = guard.records(path="/pub/a")[-1]
    assert entries[0]["record"] == {name: logged[name] for name in logged.keys() - {"writer", "seq", "prev"}}
    # The other addon has rewritten the client's address, to no effect.
    assert entries[0]["record"]["peer"].startswith("127.0.0.1:")
    assert entries[-1]["sizes"] == [5, len(HELLO)]
    assert lab.origin.requests[0].headers["Authorization"] == (f"Bearer {SECRET}" if "read" in url else None)
    assert not re.search(f"{SECRET}|a-token", guard.hooks_file.read_text())


def test_http2_streams_are_flows(guard, lab):
    origin = http2.Origin(lab, "read.test", 7012)
    client = http2.connect(guard, "read.test:7012")
    assert client.fetch("read.test:7012", "/pub/rewrite").body == b"rewritten"
    assert client.fetch("read.test:7012", "/pub/path=pub").body == HELLO
    assert client.fetch("read.test:7012", "/pub/path=admin").outcome == (403, "path_not_allowed")
    assert [seen.headers[":path"] for seen in origin.requests] == ["/pub/rewrite", "/pub"]
    assert "HTTP/2.0" in hooks(guard, "response", path="/pub/rewrite")[0]["state"]


def test_a_connect_is_a_flow_and_an_edit_of_it_is_judged(guard, lab):
    assert guard.connect("a.test:443").status == 200
    assert names(hooks(guard, "http_connected", host="a.test")) == ["http_connect", "http_connected"]
    lab.origin.connections.clear()
    assert (
        guard.connect("bad.test:443").reason == guard.connect("moved.test:443").reason == "host_not_allowed"
    )
    assert hooks(guard, "http_connect_error", status=403)
    assert guard.connect("blocked.test:443").body == b"not today"
    assert (lab.origin.connections, lab.dns.asked("bad.test")) == ([], [])


@pytest.mark.parametrize("action", ["host=a.test", "raise", "answer", "rewrite"])
def test_a_refusal_is_a_flow_that_no_addon_can_change(guard, lab, action):
    assert guard.fetch(f"http://bad.test/{action}").outcome == (403, "host_not_allowed")
    first, *_ = hooks(guard, "response")
    assert (first["status"], first["record"]["reason"]) == (403, "host_not_allowed")
    assert (lab.origin.connections, lab.dns.queries) == ([], [])


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("http://a.test/host=bad.test", "host_not_allowed"),
        (f"http://a.test/host={network.METADATA}", "host_not_allowed"),
        ("http://a.test/split", "invalid_request"),
        ("https://read.test/pub/host=a.test", "host_mismatch"),
        ("https://read.test/pub/path=admin", "path_not_allowed"),
        ("https://read.test/pub/method=DELETE", "method_not_allowed"),
        ("https://read.test/pub/body=x", "method_not_allowed"),
    ],
)
def test_what_an_addon_leaves_is_judged_again(guard, lab, url, reason):
    reply = guard.fetch(url)
    assert (reply.reason, guard.record_of(reply)["reason"]) == (reason, reason)
    assert (lab.origin.requests, lab.decoy.connections, lab.dns.asked("bad.test")) == ([], [], [])


def test_edits_that_the_policy_allows_take_effect(guard, lab):
    assert guard.fetch("http://a.test/host=b.test").body == HELLO
    assert lab.origin.requests[0].headers["Host"] == "b.test"
    assert json.loads(guard.fetch("http://a.test/upload/body=ab", "POST", body=b"1").body)["size"] == 6
    assert guard.fetch("http://a.test/rewrite").body == b"rewritten"
    assert guard.fetch("http://a.test/raise").body == HELLO
    lab.origin.routes["/upper"] = lambda handler: handler.reply(b"".join(handler.body()))
    assert guard.fetch("http://a.test/upper", "POST", body=b"quiet").body == b"QUIET"


def test_an_addon_can_answer_kill_and_block(guard, lab):
    assert guard.fetch("http://a.test/answer").body == b"from the addon"
    with pytest.raises((HTTPException, OSError)):
        guard.fetch("http://a.test/kill")
    assert hooks(guard, "error", path="/kill")
    with socket.create_connection(("127.0.0.1", guard.port), 10, ("127.0.0.66", 0)) as sock:
        assert wire.read_to_end(sock) == b""
    assert lab.origin.connections == []


def test_a_flow_holds_a_body_of_up_to_a_mebibyte(guard):
    for size, held in ((2**20, 2**20), (2**20 + 1, None)):
        assert len(guard.fetch(f"http://a.test/bytes/{size}").body) == size
        assert hooks(guard, "response", path=f"/bytes/{size}")[-1]["sizes"][1] == held


@pytest.mark.parametrize(("host", "status"), [("read.test", 200), ("bad.test", 403), (network.METADATA, 403)])
def test_a_replay_is_judged_like_any_request(guard, lab, host, status):
    guard.fetch("https://read.test/pub/first", "POST", body=b"123")
    hooks(guard, "response", path="/pub/first")
    guard.hooks_file.write_text("")
    guard.fetch("http://a.test/replay=first", headers={"X-Replay-To": host})
    assert hooks(guard, "response", path="/pub/first")[-1]["status"] == status
    sent = [
        (seen.body_size, seen.headers["Authorization"])
        for seen in lab.origin.requests
        if "pub" in seen.target
    ]
    assert sent == [(3, f"Bearer {SECRET}")] * (2 if status == 200 else 1)
    assert lab.decoy.connections == []


def test_mitmproxys_own_dial_fails_whatever_the_hooks_say(guard, lab):
    assert guard.fetch(f"http://a.test/dial={network.PUBLIC_DECOY}").body == b"only egressguard's gate dials"
    assert lab.decoy.connections == []


def test_the_documented_addon_runs_and_flows_are_saved_and_exported(start_guard, lab, egressguard, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "addon.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    extra = [
        "-s",
        tmp_path / "example.py",
        "-w",
        tmp_path / "flows",
        "--set",
        f"hardump={tmp_path}/flows.har",
    ]
    script = egressguard("addon").stdout.strip()
    guard = start_guard(POLICY, "mitmdump", env={"KEY": SECRET}, script=script, extra=extra)
    for url in ("http://a.test/", "https://read.test/pub/a", "https://bad.test/"):
        guard.fetch(url)
    wire.wait_for(lambda: "refused bad.test: host_not_allowed" in guard.output)
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    expected = [("GET", 200), ("CONNECT", 200), ("GET", 200), ("CONNECT", 403)]
    with (tmp_path / "flows").open("rb") as file:
        saved = list(io.FlowReader(file).stream())
    assert [(flow.request.method, flow.response.status_code) for flow in saved] == expected
    assert (saved[2].response.content, saved[3].metadata["egressguard"]["decision"]) == (HELLO, "deny")
    har = (tmp_path / "flows.har").read_text()
    assert [
        (e["request"]["method"], e["response"]["status"]) for e in json.loads(har)["log"]["entries"]
    ] == expected
    assert SECRET not in har + (tmp_path / "flows").read_text("latin-1")
    assert lab.origin.requests[0].headers["X-Sandbox"] == "default"
    assert "Traceback" not in guard.output


def test_the_socks5_and_transparent_modes(start_guard, lab):
    socks, transparent = network.free_port(), network.free_port()
    modes = ["regular", f"socks5@127.0.0.1:{socks}", f"transparent@127.0.0.1:{transparent}"]
    policy = f"{POLICY}  - {{host: {network.PUBLIC}, ports: [7013], protocol: tcp}}\n"
    guard = start_guard(policy, "mitmdump", env={"KEY": SECRET}, extra=[f"--mode={mode}" for mode in modes])
    lab.serve(lambda connection: connection.sendall(b"banner"), port=7013)
    env = {"PATH": guard.client_environment()["PATH"], "CURL_CA_BUNDLE": str(guard.bundle)}

    def curl(*arguments):
        return programs.run("curl", "-sS", *arguments, env=env).stdout

    assert curl("-x", f"socks5h://127.0.0.1:{socks}", "https://a.test/") == HELLO.decode()
    assert curl("-x", f"socks5h://127.0.0.1:{socks}", "https://bad.test/") == ""

    # Only connections from these source ports are redirected, so the guard's own are not.
    rule = f"ip daddr != 127.0.0.0/8 tcp sport 19000-19999 redirect to :{transparent}"
    table = f"table ip sandbox {{ chain out {{ type nat hook output priority -100; {rule}; }}; }}"
    assert programs.run(programs.need("nft"), table, env=env).returncode == 0
    try:
        # The client aims at a decoy. The guard goes where the name leads instead.
        aimed = ["--local-port", "19000-19900", "--connect-to", f"::{network.PUBLIC_DECOY}:"]
        for url in ("http://a.test/", "https://a.test/", "https://read.test/pub/a"):
            assert curl(*aimed, url) == HELLO.decode()
        assert curl(*aimed, "http://bad.test/").startswith("host_not_allowed")
        assert curl(*aimed, "https://bad.test/") == curl(*aimed[:2], f"https://{network.METADATA}/") == ""
        with socket.create_connection((network.PUBLIC, 7013), 10, ("", 19950)) as sock:
            assert sock.recv(6) == b"banner"
    finally:
        programs.run(programs.need("nft"), "delete table ip sandbox", env=env)
    assert [r["host"] for r in guard.records(decision="deny")] == ["bad.test"] * 3 + [network.METADATA]
    assert (lab.decoy.connections, lab.dns.asked("bad.test")) == ([], [])
