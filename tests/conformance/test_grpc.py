"""grpcio through a decrypted entry that has `paths` and a `credential`."""

import hashlib
import queue
import subprocess
import sys

import grpc
import pytest

from tests.lab import network
from tests.lab.guard import ROOT

HOST, PORT = "rpc.example.com", 7011
POLICY = f"""
allow:
  - host: {HOST}
    ports: [{PORT}]
    paths: [/lab.Open/*]
    credential: {{header: authorization, format: "Bearer {{secret}}", from_env: KEY}}
"""
FLAGS = {"env": {"KEY": "s3cr3t"}}


@pytest.fixture(scope="module")
def server(whole_lab, tmp_path_factory):
    pem = tmp_path_factory.mktemp("grpc") / "server.pem"
    whole_lab.pki.ca.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    command = [sys.executable, "-m", "tests.lab.grpc_origin", str(PORT), pem]
    with network.world():
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process:
        assert process.stdout.readline() == b"ready\n"
        yield
        process.kill()


@pytest.fixture
def channel(guard, server):
    trust = grpc.ssl_channel_credentials(guard.bundle.read_bytes())
    with grpc.secure_channel(f"{HOST}:{PORT}", trust, [("grpc.http_proxy", guard.url)]) as channel:
        yield channel


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value


def test_a_unary_call_gets_the_credential_and_the_trailers(channel):
    login = channel.unary_unary("/lab.Open/Login")
    answer, call = login.with_call(b"", timeout=20, metadata=[("authorization", "mine")])
    assert answer == hashlib.sha256(b"Bearer s3cr3t").digest()
    assert dict(call.trailing_metadata())["note"] == "from the trailers"


def test_streams_pass_in_each_direction_and_in_both(channel):
    assert list(channel.unary_stream("/lab.Open/Count")(b"500", timeout=20))[-1] == b"499"
    assert channel.stream_unary("/lab.Open/Size")(iter([bytes(100_000)] * 100), timeout=20) == b"10000000"
    outgoing = queue.Queue()
    echoes = channel.stream_stream("/lab.Open/Echo")(iter(outgoing.get, None), timeout=20)
    for message in (b"one", b"two", bytes(1_000_000)):
        outgoing.put(message)
        assert next(echoes) == message
    outgoing.put(None)
    assert list(echoes) == []


def test_an_error_status_passes(channel):
    error = failure(lambda: channel.unary_unary("/lab.Open/Fail")(b"", timeout=20))
    assert (error.code(), error.details()) == (grpc.StatusCode.NOT_FOUND, "no such é")


def test_a_deadline_and_a_cancel_reach_the_server(channel):
    hang, saw_cancel = channel.unary_stream("/lab.Open/Hang"), channel.unary_unary("/lab.Open/SawCancel")
    call = hang(b"")
    assert next(call) == b"hanging"
    call.cancel()
    assert saw_cancel(b"", timeout=20) == b"1"
    assert failure(lambda: list(hang(b"", timeout=1))).code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert saw_cancel(b"", timeout=20) == b"1"


def test_a_refused_call_is_permission_denied_and_the_channel_goes_on(channel):
    error = failure(lambda: channel.unary_unary("/lab.Admin/Login")(b"", timeout=20))
    assert error.code() is grpc.StatusCode.PERMISSION_DENIED
    assert error.details().startswith(
        f"path_not_allowed: the egress policy does not allow this path on {HOST}"
    )
    assert list(channel.unary_stream("/lab.Open/Count")(b"1", timeout=20)) == [b"0"]


def test_an_upload_limit_ends_a_stream_with_its_reason(guard, channel):
    guard.set_policy(POLICY + "    upload_limit: 100KB/hour\n")
    outgoing = queue.Queue()
    echoes = channel.stream_stream("/lab.Open/Echo")(iter(outgoing.get, None), timeout=20)
    outgoing.put(b"fits")
    assert next(echoes) == b"fits"
    outgoing.put(bytes(200_000))
    error = failure(lambda: next(echoes))
    outgoing.put(None)
    assert error.code() is grpc.StatusCode.PERMISSION_DENIED and "upload_limit_exceeded" in error.details()
