"""When a worker, the supervisor or the whole guard is stopped for a while.

The deadlines here only tell a guard that acts at once from one that waits 10 s or more for a stopped process.
"""

import fcntl
import json
import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.lab import asking, wire
from tests.lab.lab import HELLO
from tests.workers.conftest import edit
from tests.workers.test_deaths import has_ended

PROMPT = 6


@contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
        wire.wait_for(lambda pid=pid: ") T " in Path(f"/proc/{pid}/stat").read_text())
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def is_cut(sock, seconds=PROMPT):
    sock.settimeout(seconds)
    return wire.read_to_end(sock) == b""


def test_reloads_reach_the_other_workers_and_are_logged_in_order(start):
    guard = start("allow: [a.test, b.test, c.test]")
    with stopped(guard.workers[0]):
        first, second = guard.tls("a.test:443"), guard.tls("b.test:443")
        guard.write_policy("allow: [b.test, c.test]")
        assert is_cut(first)
        guard.write_policy("allow: [c.test]")
        assert is_cut(second)
        guard.write_policy("allow: [")
        wire.wait_for(lambda: "was not reloaded" in guard.output)
    wire.wait_for(lambda: len(guard.records("policy")) == 4)
    assert [record["entries"] for record in guard.records("policy")] == [3, 2, 1, None]
    assert len({record["file_sha256"] for record in guard.records("policy")}) == 4


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_that_continues_serves_nothing_by_the_policy_from_before(start, socket_to, workers):
    guard = start(workers=workers)
    worker, first = guard.workers[0], guard.records("policy")[0]["policy"]
    kept = socket_to(guard, worker)
    assert wire.ask(kept, "GET", "http://a.test/", "a.test").status == 200
    with stopped(worker):
        guard.write_policy("allow: [b.test]")
        wire.wait_for(lambda: guard.metric("egressguard_policy_info", sha256=first) is None)
        socks = [kept, guard.socket()]
        for sock in socks:
            sock.sendall(wire.head("GET", "http://a.test/", "a.test"))
    assert [wire.read_reply(sock).status for sock in socks] == [403, 403]
    assert len(guard.records(decision="allow")) == 1 and worker in guard.workers


def test_metrics_why_and_questions_do_not_wait_for_a_stopped_worker(start):
    guard = start(ask=True)
    stuck, other = guard.workers
    with stopped(stuck):
        held = asking.held_get(guard, "new.test")
        asking.person(guard, "approve", "new.test")
        assert wire.read_reply(held).body == HELLO
        # Thirty waits of 2 s each would outlast the stopped worker, which is killed after 30 s.
        for _ in range(15):
            assert guard.fetch("http://egressguard.internal/why").status == 200
            assert guard.admin("/healthz")[0] == 200
        # The other worker would end by now, if the supervisor had stopped talking to it.
        time.sleep(10)
        assert guard.workers == [stuck, other]
        assert guard.metric("egressguard_decisions_total", decision="allow") == 16


def test_the_others_log_and_revoke_while_the_lock_on_standard_output_is_held(start, tmp_path):
    """The test takes the lock itself, since no signal can be timed to stop a worker inside it."""
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    guard = start("allow: [a.test, b.test]", log="-", wrapper=["sh", "-c", 'exec "$@" >"$0"', pipe])
    descriptors = Path(f"/proc/{guard.process.pid}/fd").iterdir()
    (shared_line,) = (
        path
        for path in descriptors
        if "memfd:egressguard" in os.path.realpath(path) and not path.stat().st_size
    )
    with shared_line.open("r+b") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        tunnel = guard.tls("a.test:443")
        assert [guard.fetch("http://b.test/").status for _ in range(40)] == [200] * 40
        guard.write_policy("allow: [b.test]")
        assert is_cut(tunnel)
    records = [json.loads(line) for line in os.read(reader, 2**20).splitlines()]
    assert sum(record.get("decision") == "allow" for record in records) == 41
    os.close(reader)


def test_no_worker_can_hold_a_lock_on_the_store(start, through_each, tmp_path):
    guard = start("allow: [{host: a.test, rate_limit: 3/hour}]", store=(store := tmp_path / "budgets.db"))
    assert [reply.status for reply in through_each(guard, "a.test")] == [200, 200]
    for worker in guard.workers:
        assert str(store) not in map(os.path.realpath, Path(f"/proc/{worker}/fd").iterdir())
    guard.restart()
    with stopped(guard.workers[-1]):
        assert [guard.fetch("http://a.test/").status for _ in range(2)] == [200, 429]


def test_workers_fail_closed_under_a_stopped_supervisor_and_come_back_on_the_new_policy(start):
    guard = start()
    tunnel, workers = guard.tls("a.test:443"), guard.workers
    with stopped(guard.process.pid):
        guard.write_policy("allow: [b.test]")
        assert is_cut(tunnel, 30)
        wire.wait_for(lambda: all(map(has_ended, workers)))
        waiting = guard.socket()
        waiting.sendall(wire.head("GET", "http://a.test/", "a.test"))
    assert wire.read_reply(waiting).status == 403
    assert guard.fetch("http://b.test/").body == HELLO
    wire.wait_for(lambda: len(guard.workers) == 2)


def test_a_guard_that_is_stopped_as_a_whole_loses_nothing(start):
    guard = start()
    tunnel, workers = guard.tls("a.test:443"), guard.workers
    with stopped(*workers, guard.process.pid):
        time.sleep(12)
    assert wire.ask(tunnel, "GET", "/", "a.test").body == HELLO
    assert guard.workers == workers


def test_workers_outlast_a_slow_reload_and_a_slow_restart(start, installed):
    package, env = installed
    slow = "        import time; time.sleep(10 if b'slow' in content else 0)\n"
    edit(
        package / "serve" / "reload.py",
        "        self.file_sha256 = hash",
        f"{slow}        self.file_sha256 = hash",
    )
    guard = start(env=env)
    tunnel = guard.tls("a.test:443")
    guard.write_policy("allow: [a.test, slow.test]")
    wire.wait_for(lambda: len(guard.records("policy")) == 2, 60)
    guard.restart()
    assert wire.ask(tunnel, "GET", "/", "a.test").body == HELLO
