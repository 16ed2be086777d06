"""When a worker or the supervisor dies, hangs or is told to stop."""

import os
import re
import resource
import signal
import sys
from pathlib import Path

import pytest

from tests.lab import asking, wire
from tests.lab.lab import HELLO


def replaced(guard, victim):
    wire.wait_for(lambda: len(set(guard.workers) - {victim}) == 2 and victim not in guard.workers, 60)


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_a_dead_workers_connections_and_questions_go_and_its_counts_stay(start, socket_to):
    guard = start(limit=["connections=3"], ask=True)
    victim, other = guard.workers
    tunnel = socket_to(guard, victim)
    assert wire.ask(tunnel, "CONNECT", "a.test:80", None).status == 200
    assert wire.ask(tunnel, "GET", "/bytes/5000", "a.test").status == 200
    asking.send_get(guard, "new.test", socket_to(guard, victim))
    asking.question_about(guard, "new.test")
    names = ("egressguard_decisions_total", "egressguard_bytes_total", "process_cpu_seconds_total")
    before = [guard.metric(name) for name in names]
    os.kill(victim, signal.SIGKILL)
    replaced(guard, victim)
    assert other in guard.workers
    assert all(guard.metric(name) >= earlier > 0 for name, earlier in zip(names, before, strict=True))
    assert (guard.metric("egressguard_open_connections"), asking.questions(guard)) == (0, [])
    assert [guard.connect("a.test:443").status for _ in range(4)] == [200, 200, 200, 503]
    wire.wait_for(lambda: f"worker {victim} ended (Killed)" in guard.output)


def test_a_replacement_serves_the_policy_in_force_whatever_is_on_disk(start, through_each):
    guard = start()
    guard.set_policy("allow: [b.test]")
    assert guard.set_policy("allow: [a.test")["result"] == "failed"
    os.kill(victim := guard.workers[0], signal.SIGKILL)
    replaced(guard, victim)
    assert [reply.status for host in ("a.test", "b.test") for reply in through_each(guard, host)] == [
        403,
        403,
        200,
        200,
    ]


def test_a_worker_that_does_not_take_a_policy_is_replaced_before_that_counts_as_loaded(start, through_each):
    guard = start()
    os.kill(stuck := guard.workers[0], signal.SIGSTOP)
    guard.write_policy("allow: [b.test]")
    wire.wait_for(lambda: len(guard.records("policy")) == 2, 60)
    assert has_ended(stuck)
    replaced(guard, stuck)
    assert [reply.status for reply in through_each(guard, "a.test")] == [403, 403]


def test_workers_that_cannot_start_are_tried_ever_more_slowly(start):
    guard = start(workers=1)
    folder = guard.log_file.parent
    folder.rename(aside := folder.with_name("aside"))
    folder.touch()
    os.kill(guard.workers[0], signal.SIGKILL)
    wire.wait_for(lambda: "another starts in 0.8 s" in guard.output)
    assert re.findall(r"status 1\); another starts in (\S+) s", guard.output)[-2:] == ["0.4", "0.8"]
    assert "cannot open the decision log" in guard.output and guard.admin("/healthz")[0] == 503
    folder.unlink()
    aside.rename(folder)
    wire.wait_for(lambda: guard.admin("/healthz")[0] == 200, 30)
    assert guard.fetch("http://a.test/").body == HELLO


def test_killing_the_supervisor_ends_old_and_new_workers(start):
    guard = start()
    tunnels = [guard.tunnel("a.test:443")]
    guard.restart()
    tunnels.append(guard.tunnel("a.test:443"))
    workers = guard.workers
    guard.process.kill()
    wire.wait_for(lambda: all(map(has_ended, workers)))
    assert [wire.read_to_end(sock) for sock in tunnels] == [b"", b""]
    with pytest.raises(ConnectionRefusedError):
        guard.socket()


def test_sigterm_to_every_process_drains_old_and_new_workers(start, tmp_path):
    path = tmp_path / "proxy.sock"
    guard = start(limit=["drain_timeout=60s"], listen=[f"unix:{path}"], ask=True)
    tunnels = [guard.tls("a.test:443")]
    guard.restart()
    tunnels.append(guard.tls("a.test:443"))
    assert wire.ask(guard.socket(path), "GET", "http://a.test/", "a.test").body == HELLO
    wire.wait_for(lambda: len(guard.workers) == 3)
    for pid in (guard.process.pid, *guard.workers):
        os.kill(pid, signal.SIGTERM)
    wire.wait_for(lambda: "for 2 open" in guard.output)
    assert not path.exists()
    assert [wire.ask(sock, "GET", "/", "a.test").body for sock in tunnels] == [HELLO, HELLO]
    guard.close_sockets()
    assert guard.process.wait(30) == 0
    assert len(guard.records("start")) == len(guard.records("stop"))
    assert not list((guard.flags["state"] / "asks").iterdir())


def test_a_worker_is_replaced_also_if_the_guard_was_started_with_sigchld_ignored(start):
    ignore = (
        "import os, signal as s, sys; s.signal(s.SIGCHLD, s.SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    )
    guard = start(wrapper=[sys.executable, "-c", ignore])
    os.kill(victim := guard.workers[0], signal.SIGKILL)
    replaced(guard, victim)
    wire.wait_for(lambda: f"worker {victim} ended (Killed)" in guard.output)


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384, reason="with so low a `ulimit -n` the counts fit"
)
def test_too_little_address_space_for_the_shared_counts_is_named(start_guard):
    guard = start_guard("allow: []", start=False, workers=1, wrapper=["prlimit", f"--as={300 * 2**20}"])
    assert guard.launch().process.wait(60) == 1
    assert "the workers cannot share memory" in guard.output and "Traceback" not in guard.output
