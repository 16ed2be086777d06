"""The recipe of docs/microvm.md, in a real guest. Not named test_*, so that only `make test-vm` runs it."""

from contextlib import ExitStack

import pytest

from tests.lab import network
from tests.lab.lab import HELLO
from tests.lab.origin import blob_sha256
from tests.vm.guest import Guest, build_initramfs

POLICY = """
clients:
  vm1:
    from: ["listener:vm1"]
    allow: [api.example.com]
"""
FETCH = "curl -sS https://api.example.com/"
FETCHED = (0, HELLO.decode().strip())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vm")


@pytest.fixture(scope="module")
def guard(start_module_guard, folder):
    return start_module_guard(POLICY, listen=f"vm1=unix:{folder}/v.sock_3128")


@pytest.fixture(scope="module")
def guest(whole_lab, guard, folder):
    with ExitStack() as stack:
        yield Guest(stack, build_initramfs(folder, whole_lab.pki.file), folder / "v.sock")


def test_the_guest_has_no_network_card(guest, lab):
    assert guest.run("uname -r && python3 -V")[0] == 0
    assert guest.run("ls /sys/class/net") == (0, "lo")
    assert "host_not_allowed" in guest.run(f"curl -sS --noproxy '*' http://{network.PUBLIC_DECOY}/")[1]
    assert lab.decoy.connections == []


def test_an_allowed_fetch_works(guest, guard):
    assert guest.run(FETCH) == FETCHED
    assert guard.records(host="api.example.com", decision="allow", client="vm1")


def test_a_fetch_needs_no_proxy_setting_though_this_kernel_has_no_nftables(guest):
    assert guest.run(f"{FETCH} --noproxy '*'") == FETCHED


def test_large_transfers_arrive_whole(guest):
    digest = blob_sha256(8_000_000)
    assert digest in guest.run(f"{FETCH}bytes/8000000 -o /tmp/blob && sha256sum /tmp/blob")[1]
    assert digest in guest.run(f"{FETCH}upload -H Expect: -T /tmp/blob")[1]


def test_an_unlisted_host_is_refused_and_why_says_so(guest, lab):
    status, output = guest.run("curl -sS https://other.example.com/")
    assert (status, "403" in output) == (56, True)
    output = guest.run("curl -sS http://egressguard.internal/why")[1]
    assert "deny host_not_allowed CONNECT other.example.com:443" in output
    assert (lab.origin.connections, lab.dns.queries) == ([], [])


def test_verify_passes_without_a_warning(guest, lab):
    status, output = guest.run(
        "egressguard-verify --metadata --allowed https://api.example.com/ --protect /etc/egressguard.env"
    )
    assert status == 0
    assert "a microVM" in output
    assert output.endswith("0 warn, 0 fail.")
    assert lab.decoy.connections == []


def test_the_guest_carries_on_after_the_guard_restarts(guest, guard):
    guard.stop()
    assert (
        "guard_unavailable: cannot reach vsock port 3128" in guest.run("curl -sS http://api.example.com/")[1]
    )
    guard.start()
    assert guest.run(FETCH) == FETCHED
