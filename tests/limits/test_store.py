"""`--store FILE`. Valkey and Redis are in tests/clients/test_store_servers.py."""

import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jwt
import pytest

from egressguard.limits.store import sqlite
from egressguard.limits.store.claims import LEASE_MS, Claim
from tests.lab import http2, wire
from tests.lab.fleet import Issuer, login
from tests.lab.shared_budgets import LIMIT, POLICY, PORT, Sink, sent, upload_until_refused


@pytest.fixture(scope="module")
def guards(start_module_guard, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "new folder" / "budgets.db"
    return [start_module_guard(POLICY, carrier, store=store) for carrier in ("serve", "mitmdump")]


@pytest.mark.parametrize("host", ["raw.test", "http.test"])
def test_two_guards_pass_one_upload_limit_together(guards, lab, host):
    sink, before = Sink(lab), sent(*guards)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(upload_until_refused, guards * 3, [host] * 6))
    assert sent(*guards) - before > 0.8 * LIMIT
    assert 0 < sink.received <= LIMIT
    assert all(guard.records(host=host, reason="upload_limit_exceeded") for guard in guards)


def test_two_guards_pass_one_rate_limit_together(guards, lab):
    replies = [guard.fetch("http://slow.test/") for guard in guards * 6]
    assert [reply.status for reply in replies] == [200] * 10 + [429] * 2
    assert 3400 < int(replies[-1].headers["Retry-After"]) <= 3604


def test_http2_streams_wait_for_their_leases_and_each_is_counted(guards, lab):
    origin, guard = http2.Origin(lab, "h2.test", 7443), guards[0]
    entry = "{host: h2.test, ports: [7443], inspect: true, upload_limit: 100KB/hour, rate_limit: 3/hour}"
    guard.set_policy(f"{POLICY}  - {entry}\n")
    peer = http2.connect(guard, "h2.test:7443")
    numbers = [peer.request("h2.test:7443", "/", "POST", end=False) for _ in range(3)]
    for number in numbers:
        assert peer.send(number, bytes(20_000)) == 20_000
        peer.h2.end_stream(number)
    peer.flush()
    assert [peer.finished(number).outcome[0] for number in numbers] == [200] * 3
    assert len(origin.requests) == 3
    assert peer.fetch("h2.test:7443", "/").outcome == (429, "rate_limit_exceeded")


def test_a_budget_outlives_a_restart_and_waiting_for_a_lease_loses_no_byte(start_guard, lab, tmp_path):
    sink, store = Sink(lab), tmp_path / "budgets.db"
    first = start_guard(POLICY, store=store)
    sock = first.tunnel(f"raw.test:{PORT}")
    sock.sendall(bytes(600_000))
    sock.shutdown(socket.SHUT_WR)
    assert (wire.read_to_end(sock), sink.received) == (b"end", 600_000)
    first.process.terminate()
    assert first.process.wait() == 0

    second = start_guard(POLICY, store=store)
    upload_until_refused(second, "raw.test")
    # The first guard gave its lease back. Each also spent the name that it looked up.
    assert sent(second) == LIMIT - 600_000 - 2 * len("raw.test")

    store.unlink()
    wire.wait_for(lambda: second.fetch("http://http.test/").outcome == (503, "store_unavailable"))
    assert second.fetch("http://free.test/").status == 200


def test_accounts_leave_the_file_with_their_window(tmp_path, monkeypatch):
    now = 1000.0
    monkeypatch.setattr(sqlite.time, "time", lambda: now)
    one, other = (sqlite.SqliteStore(tmp_path / "budgets.db") for _ in range(2))

    def granted(store, spent, most):
        return store.settle([Claim("key", 100, 60_000, spent, 0, 1, most)]).each[0].granted

    assert (granted(one, [(30_000, 40)], 10), granted(other, [], 100)) == (10, 50)
    now += 30
    assert granted(other, [], 100) == 90
    now += 60 + LEASE_MS / 1000
    one.settle([])
    with closing(sqlite3.connect(tmp_path / "budgets.db")) as db:
        assert db.execute("SELECT count(*) FROM accounts").fetchone() == (0,)


def test_guards_that_start_together_all_open_a_new_file(tmp_path):
    def start(path, together):
        together.wait()
        sqlite.SqliteStore(path).settle([])

    with ThreadPoolExecutor(4) as pool:
        for number in range(10):
            list(pool.map(start, [tmp_path / f"{number}.db"] * 4, [threading.Barrier(4)] * 4))
    assert len(list(tmp_path.glob("*.db"))) == 10


def test_a_store_that_cannot_be_used_stops_the_start_and_is_left_alone(lab, egressguard, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but somebody's notes\n")
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE things (name)")
    before = [(tmp_path / name).read_bytes() for name in ("notes.txt", "other.db")]
    for store, cause in (
        (tmp_path / "notes.txt", "not a database"),
        (tmp_path / "other.db", "another program's"),
        ("postgres://user:hunter2@db.test/x", "redis://"),
        ("db.test:6379", "redis://"),
        ("redis://user:hunter2@db.test:port/0", "port"),
    ):
        result = egressguard("serve", "--listen", "127.0.0.1:0", "--admin", "off", "--store", store)
        assert result.returncode and cause in result.stderr and "hunter2" not in result.stderr
    assert before == [(tmp_path / name).read_bytes() for name in ("notes.txt", "other.db")]


def test_no_name_leaves_for_a_token_that_expired_during_the_wait_for_the_store(start_guard, lab, tmp_path):
    issuer, store = Issuer(tmp_path), tmp_path / "budgets.db"
    client = f"{{signed_by: {issuer.file}, allow: [late.test], rate_limit: 9/hour}}"
    guard = start_guard(f"clients: {{evals: {client}}}", store=store)
    with closing(sqlite3.connect(store, isolation_level=None)) as db, ThreadPoolExecutor(1) as pool:
        db.execute("BEGIN IMMEDIATE")
        claims = {"sub": "job", "aud": "egressguard:evals", "exp": time.time() + 0.5}
        reply = pool.submit(
            guard.connect, "late.test:443", login(jwt.encode(claims, issuer.private, "EdDSA"))
        )
        time.sleep(0.6)
        db.execute("ROLLBACK")
    assert reply.result().reason in ("client_not_allowed", "store_unavailable")
    assert "late.test" not in str(lab.dns.queries)
