"""An exception in any step of the decision, the carrying or the addon ends in a refusal."""

import shutil
import socket
import sysconfig
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

import pytest

from tests.lab import saboteur, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

POLICY = """
allow:
  - "*.example.com"
  - {host: "*.read.test", methods: [GET], paths: ["/**"], upload_limit: 1GB/day}
  - {host: key.test, credential: {from_env: KEY}}
deny: [unrelated.test]
"""
# Before any dial, for tunnels and plain requests alike.
DECISION_STEPS = [
    "limits.connections:identify",
    "limits.connections:ConnectionLimits.open",
    "limits.connections:ConnectionLimits.assign",
    "tokens.identities:Identities.of",
    "core.wire.http1:HeadBuffer.feed",
    "core.wire.http1:read_fields",
    "core.wire.requests:read_authority",
    "core.gate:decide",
    "core.policy.decision:judge_name",
    "core.policy.by_name:deny_rule_for",
    "core.policy.index:HostIndex.covering",
    "core.resolver:Resolver.known",
    "core.resolver:Resolver.look_up",
    "core.resolver:Resolver._ask",
    "core.resolver:Resolver._conclude",
    "core.policy.decision:judge_addresses",
    "core.policy.by_address:classify",
    "core.policy.by_address:_allows_address",
    "limits.budgets:Budgets.of",
    "log.recorder:decision_record",
    "log.writer:encode",
    "log.writer:DecisionLog.write",
    "log.metrics:Metrics.count_decision",
    "core.gate:Gate.open",
    "core.dial:Dialer._connect",
    "core.dial:address_text",
]
# After the gate's yes, each with a URL that meets it.
CARRIER_STEPS = [
    ("core.proxy.tunnel:Tunnel.__init__", "https://a.example.com/"),
    ("core.wire.opening:Opening.__init__", "https://a.example.com/"),
    ("core.wire.opening:Opening.feed", "https://a.example.com/"),
    ("core.wire.client_hello:HelloReader.read", "https://a.example.com/"),
    ("core.wire.opening:check_server_name", "https://a.example.com/"),
    ("core.grant:Transfer.charge", "https://a.example.com/"),
    ("core.grant:Transfer.charge", "http://a.example.com/"),
    ("core.proxy.exchange:Exchange.__init__", "http://a.example.com/"),
    ("core.proxy.exchange:Exchange._forward", "http://a.example.com/"),
    ("core.proxy.exchange:Exchange._forward", "https://a.read.test/"),
    ("core.proxy.http1:Http1Origin.send", "http://a.example.com/"),
    ("core.wire.requests:_is_destination", "http://a.example.com/"),
    ("core.wire.forwarding:request_head", "http://a.example.com/"),
    ("decrypt.decryption:Decryption.to_client", "https://a.read.test/"),
    ("decrypt.decryption:Decryption.to_origin", "https://a.read.test/"),
    ("decrypt.tls:TlsStream.handshake", "https://a.read.test/"),
    ("core.policy.by_name:path_allowed", "https://a.read.test/"),
    ("limits.meters:Meter.spend", "https://a.read.test/"),
    ("decrypt.secrets.sending:value_to_send", "https://key.test/"),
]
# Every connection or flow meets these.
ADDON_STEPS = [
    "mitm.addon:GuardAddon.handle_client",
    "mitm.addon:GuardAddon.running",
    "mitm.addon:caller_at",
    "core.proxy.connection:Connection.start",
    "mitm.flows:HookedFlow.__init__",
    "mitm.flows:HookedFlow._describe",
    "mitm.flows:HookedFlow._hook",
]


def patchable(step):
    """A compiled module binds its calls when it is built. Its steps are broken in the uncompiled run."""
    module = step.partition(":")[0].replace(".", "/")
    return not any(Path(sysconfig.get_path("platlib"), "egressguard").glob(f"{module}.*.so"))


@pytest.fixture(scope="module", params=CARRIERS)
def guard(request, start_module_guard, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saboteur")
    shutil.copy(saboteur.__file__, folder / "sitecustomize.py")
    env = {"PYTHONPATH": folder, "SABOTEUR_SOCKET": request.param, "KEY": "k"}
    return start_module_guard(POLICY, request.param, env=env, workers=1 if request.param == "serve" else None)


@contextmanager
def broken(guard, step):
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(30)
        control.connect(f"\0{guard.carrier}")
        control.sendall(f"egressguard.{step}\n".encode())
        assert wire.read_until(control, b"\n") == b"broken\n"
        try:
            yield
        finally:
            control.sendall(b"\n")
            wire.read_until(control, b"\n")


def attempt(guard, url):
    """The status, or None where the connection was cut. Hanging is an error."""
    try:
        return guard.fetch(url).status
    except TimeoutError:
        raise
    except (OSError, HTTPException):
        return None


def recovers(guard, url):
    guard.close_sockets()
    wire.wait_for(
        lambda: guard.metric("egressguard_open_connections") == 0, what="every connection to be free"
    )
    return guard.fetch(url).body == HELLO


@pytest.mark.parametrize("step", [*filter(patchable, DECISION_STEPS)])
def test_a_fault_in_the_decision_is_a_503_and_nothing_is_dialled(guard, lab, name, step):
    with broken(guard, step):
        assert guard.connect(f"{name}:443").outcome == (503, "internal_error")
        assert guard.fetch(f"http://{name}/").outcome == (503, "internal_error")
        assert guard.fetch("http://bad.test/").status in (403, 503)
    assert lab.origin.connections == []
    assert recovers(guard, f"https://{name}/")


@pytest.mark.parametrize(("step", "url"), [each for each in CARRIER_STEPS if patchable(each[0])])
def test_a_fault_in_a_carrier_lets_no_request_through(guard, lab, step, url):
    before = len(guard.records(reason="internal_error"))
    with broken(guard, step):
        assert attempt(guard, url) in (503, None)
    assert lab.origin.requests == []
    assert len(guard.records(reason="internal_error")) == before + 1
    assert recovers(guard, url)


@pytest.mark.parametrize("guard", ["mitmdump"], indirect=True)
@pytest.mark.parametrize("step", [*filter(patchable, ADDON_STEPS)])
def test_a_fault_in_the_addon_does_not_leave_mitmdump_an_open_proxy(guard, lab, step):
    """Even an allowed host is refused, which shows that the broken step was reached."""
    with broken(guard, step):
        for url in (
            "http://bad.test/",
            "https://bad.test/",
            "http://a.example.com/",
            "https://a.example.com/",
        ):
            assert attempt(guard, url) in (403, 503, None)
    assert (lab.origin.connections, lab.dns.asked("bad.test")) == ([], [])
    assert recovers(guard, "https://a.example.com/")


def test_a_fault_while_rechecking_closes_the_connection(guard, lab):
    sock = guard.tls("a.example.com:443")
    with broken(guard, "core.settings:Upstream.parent_resolves"):
        guard.set_policy(POLICY + "# edited\n")
        assert wire.read_to_end(sock) == b""


def test_a_fault_while_adopting_a_policy_does_not_lose_the_revocation(guard, lab):
    sock = guard.tls("a.example.com:443")
    with broken(guard, "log.metrics:Metrics.declare"):
        guard.write_policy("allow: []")
        assert wire.read_to_end(sock) == b""
