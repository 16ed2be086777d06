"""Two replicas on a real Valkey and a real Redis, which fail in mid-upload."""

import select
import signal
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from egressguard.limits.store.claims import Claim
from egressguard.limits.store.redis import RedisStore
from tests.lab import wire
from tests.lab.fleet import STORE_SERVERS, StoreServer
from tests.lab.shared_budgets import LIMIT, POLICY, Sink, sent, start_upload, upload_until_refused


@pytest.fixture(params=STORE_SERVERS)
def store(request, lab, tmp_path):
    if not STORE_SERVERS[request.param].exists():
        pytest.skip(f"{request.param} is missing: run .ci/install-clients")
    server = StoreServer(STORE_SERVERS[request.param], tmp_path).start()
    yield server
    server.kill()


def until(guard, url, status):
    wire.wait_for(lambda: guard.fetch(url).status == status, 30, f"{status} for {url}")


def test_one_rate_limit_holds_across_replicas_and_their_restarts(store, start_guard):
    guards = [start_guard(POLICY, store=store.url) for _ in range(2)]
    assert [guard.fetch("http://slow.test/").status for guard in guards * 6] == [200] * 10 + [429] * 2
    for guard in guards:
        guard.stop()
    reply = start_guard(POLICY, store=store.url).fetch("http://slow.test/")
    assert reply.outcome == (429, "rate_limit_exceeded")
    assert 3400 < int(reply.headers["Retry-After"]) <= 3604


@pytest.mark.parametrize(
    ("failure", "host"),
    [
        ("killed", "raw.test"),
        ("cut off", "http.test"),
        ("restarted from an old snapshot", "http.test"),
        ("emptied", "raw.test"),
    ],
)
def test_no_limit_is_passed_when_the_store_fails_in_mid_upload(store, start_guard, lab, failure, host):
    sink = Sink(lab)
    busy, other = guards = [start_guard(POLICY, store=store.url) for _ in range(2)]
    until(other, "http://slow.test/", 200)
    if failure == "restarted from an old snapshot":
        assert store.ask("SAVE") == "+OK"
    unlimited = other.tunnel("free.test:80")
    send, upload = start_upload(busy, host)
    for _ in range(60):
        send()
    wire.wait_for(lambda: sink.received == 600_000)

    if failure in ("killed", "cut off"):
        store.kill() if failure == "killed" else store.process.send_signal(signal.SIGSTOP)
        for guard in guards:
            until(guard, "http://http.test/", 503)
            assert guard.fetch("http://slow.test/").outcome == (503, "store_unavailable")
            assert guard.fetch("http://free.test/").status == 200
            assert guard.admin("/healthz")[0] == 200
        send()
        wire.read_to_end(upload)
        assert sink.received == 600_000
        assert busy.records(host=host)[-1]["reason"] == "store_unavailable"
        store.start() if failure == "killed" else store.process.send_signal(signal.SIGCONT)
    elif failure == "emptied":
        assert store.ask("FLUSHALL") == "+OK"
    else:
        store.kill()
        store.start()

    # `other` has spent nothing of this budget, so only the store can tell it that most is gone.
    wire.wait_for(lambda: upload_until_refused(other, host) or sent(*guards) > 0.9 * LIMIT, 30)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(upload_until_refused, guards, [host] * 2))
    assert sink.received <= LIMIT
    # This count includes the framing of chunks, which is not charged.
    assert sent(*guards) <= 1.01 * LIMIT
    assert wire.ask(unlimited, "GET", "/", "free.test").status == 200
    for guard in guards:
        assert "Traceback" not in guard.output and store.PASSWORD not in guard.output


class Forwarder(socketserver.ThreadingTCPServer):
    """Like a Kubernetes Service: a new connection goes to `target`, and an open one stays where it is."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target = self.reached = target
        self.url = target.url.replace(f":{target.port}/", f":{self.server_address[1]}/")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _address):
        self.reached = self.target
        with suppress(OSError), wire.connect(self.target.port) as server:
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if ready is client else client).sendall(data)

    def server_close(self):
        self.shutdown()
        super().server_close()


@pytest.fixture
def replica(store, request, tmp_path):
    (folder := tmp_path / "replica").mkdir()
    server = StoreServer(STORE_SERVERS[request.node.callspec.params["store"]], folder).start()
    for each in (store, server):
        assert each.ask(f"CONFIG SET masterauth {store.PASSWORD} repl-diskless-sync-delay 0") == "+OK"
    assert server.ask(f"REPLICAOF 127.0.0.1 {store.port}") == "+OK"
    yield server
    server.kill()


def test_a_planned_failover_fails_no_request_and_keeps_the_budget(store, replica, start_guard):
    with Forwarder(store) as address:
        guard = start_guard(POLICY, store=address.url)
        assert [guard.fetch("http://slow.test/").status for _ in range(6)] == [200] * 6
        address.target = replica
        # The command is refused until the replica has caught up.
        wire.wait_for(lambda: store.ask("FAILOVER") == "+OK", 30)
        wire.wait_for(lambda: store.ask("SET probe 1").startswith("-READONLY"), 30)
        # The guard moves by itself, before a request makes it write.
        wire.wait_for(lambda: address.reached is replica, 10)
        assert [guard.fetch("http://slow.test/").status for _ in range(6)] == [200] * 4 + [429] * 2


def test_a_store_that_is_a_replica_is_named_as_the_cause(store, replica, start_guard):
    guard = start_guard(POLICY, store=replica.url)
    assert guard.fetch("http://slow.test/").outcome == (503, "store_unavailable")
    wire.wait_for(lambda: "it is a replica, and the guard needs the primary" in guard.output)


def test_a_guard_starts_before_its_store(store, start_guard):
    store.kill()
    guard = start_guard(POLICY, store=store.url)
    assert [guard.fetch(f"http://{host}.test/").status for host in ("free", "slow")] == [200, 503]
    assert guard.metric("egressguard_dependency_failures_total", dependency="store") > 0
    store.start()
    until(guard, "http://slow.test/", 200)


def test_a_late_call_cannot_undo_a_newer_one_and_accounts_expire(store):
    one, other = RedisStore(store.url), RedisStore(store.url)
    wire.wait_for(lambda: one.settle([]).granting)

    def free(client, spent, window=60_000):
        return client.settle([Claim(f"key{window}", 100, window, spent, 0, 1, 0)]).each[0].free

    assert (free(one, [(0, 70)]), free(other, [])) == (30, 30)
    one._calls = iter([0, 1])
    free(one, [(0, 10)])
    assert free(other, []) == 30
    free(one, [(0, 10)], window=300)
    wire.wait_for(lambda: store.ask("EXISTS egressguard:1:key300") == ":0")
