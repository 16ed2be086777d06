"""A refresh spends a rotating token, so nothing that a sandbox does may lose or weaken its answer."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.test_logins import POLICY, refresh, sign_in, stored, whoami
from tests.lab import wire
from tests.lab.sign_in import SignInServer


@pytest.fixture
def server(lab):
    return SignInServer(lab.origin)


def test_no_token_is_spent_if_the_next_cannot_be_stored(start_guard, server):
    guard = start_guard(POLICY)
    tokens = sign_in(guard)
    (file,) = stored(guard)
    # Unlike a folder's mode, this stops root too.
    (obstacle := file.with_name("unfinished")).mkdir()
    assert (refresh(guard, tokens).status, server.events) == (503, ["sign-in"])
    obstacle.rmdir()
    assert [refresh(guard, tokens).status, whoami(guard, tokens).status] == [200, 200]


def test_a_guard_that_stops_finishes_one_refresh_and_begins_no_other(start_guard, server):
    guard = start_guard(POLICY, workers=0, limit=["drain_timeout=10ms"])
    tokens, arrived, stopping = sign_in(guard), threading.Event(), threading.Event()
    server.before_refresh = lambda: (arrived.set(), stopping.wait())

    def has_stopped_listening():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", guard.port)) != 0

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(refresh, guard, tokens)
            wire.wait_for(arrived.is_set)
            queued = pool.submit(refresh, guard, tokens)
            wire.wait_for(lambda: len(guard.records(event="decision", path="/oauth/token")) == 3)
            guard.process.terminate()
            wire.wait_for(has_stopped_listening)
            assert queued.result(10).status == 503
            wire.wait_for(lambda: "a login's new tokens" in guard.output)
        finally:
            stopping.set()
    assert guard.process.wait(30) == 0
    (file,) = stored(guard)
    assert server.events == ["sign-in", "refresh"]
    assert json.loads(file.read_bytes())["tokens"]["refresh_token"] == server.sessions[0].refresh
