"""SIGUSR2."""

import json
import os
import re
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from bench.restarts import restart_under_load
from tests.lab import asking, http2, wire
from tests.lab.fleet import Issuer
from tests.lab.lab import HELLO
from tests.workers.conftest import edit


def refused_restart(guard):
    """What the guard says of it."""
    before = len(guard.output)
    guard.process.send_signal(signal.SIGUSR2)
    wire.wait_for(lambda: "was not restarted" in guard.output[before:], 60)
    return guard.output[before:]


def get(sock, host="a.test"):
    return wire.ask(sock, "GET", f"http://{host}/", host)


@pytest.mark.parametrize("workers", [1, 2])
def test_restarts_under_load_drop_nothing(lab, tmp_path, workers):
    checks = list(restart_under_load(lab, tmp_path, restarts=5, workers=workers))
    assert all(check.passed for check in checks), "\n".join(map(str, checks))


def test_the_code_now_installed_runs_and_its_presets_reach_the_old_workers(start, installed):
    package, env = installed
    (preset := package / "presets" / "lab.yaml").write_text("allow: [a.test, b.test]")
    guard = start("presets: [lab]", env=env, workers=None)
    kept, dropped = guard.tls("a.test:443"), guard.tls("b.test:443")
    edit(package / "__init__.py", '__version__ = "', '__version__ = "99.')
    edit(package / "core" / "wire" / "refusals.py", "is not in the egress policy", "is off the new list")
    preset.write_text("allow: [a.test]")
    guard.restart()
    assert guard.process.poll() is None and "restarted on egressguard 99." in guard.output
    assert "is off the new list" in guard.connect("c.test:443").phrase
    assert wire.read_to_end(dropped) == b""
    assert wire.ask(kept, "GET", "/", "a.test").body == HELLO


def test_code_that_cannot_start_leaves_the_old_serving(start, installed):
    package, env = installed
    guard = start(env=env)
    tunnel, workers = guard.tls("a.test:443"), guard.workers
    faults = [
        ("core/proxy/tunnel.py", "\nimport ", "\nimport not_installed, ", "No module named 'not_installed'"),
        ("tools/review/routes.py", "\nimport ", "\nimport not_there, ", "No module named 'not_there'"),
        ("serve/messages.py", "\nVERSION = ", "\nVERSION = 1 + ", "cannot take over from the running one"),
        ("cli/main.py", "\nimport click", "\nraise SystemExit(0)", "it ended with status 0"),
    ]
    for name, old, new, cause in faults:
        edit(package / name, old, new)
        assert cause in refused_restart(guard)
        edit(package / name, new, old)
        assert (guard.workers, guard.fetch("https://a.test/").body) == (workers, HELLO)
    guard.restart()
    assert wire.ask(tunnel, "GET", "/", "a.test").body == HELLO
    # The first fault's traceback was rightly shown.
    (guard.folder / "output.txt").write_text("")


def test_old_workers_serve_until_the_new_ones_can(start, installed):
    package, env = installed
    guard = start(env=env)
    edit(package / "serve" / "forking.py", "gc.freeze()", "os._exit(3)")
    guard.process.send_signal(signal.SIGUSR2)
    wire.wait_for(lambda: "another starts in 0.4 s" in guard.output, 60)
    assert (guard.fetch("https://a.test/").body, guard.admin("/healthz")[0]) == (HELLO, 200)


def test_what_the_guard_knows_survives(start):
    guard = start("allow: [{host: slow.test, rate_limit: 3/hour}]", ask=True)
    page = re.search(r"/\?token=\w+", wire.wait_for(lambda: "token=" in guard.output and guard.output))[0]
    assert [guard.fetch("http://slow.test/").status for _ in range(2)] == [200, 200]
    for verb, host in (("approve", "yes.test"), ("reject", "no.test")):
        sock = asking.held_get(guard, host)
        asking.person(guard, verb, host)
        refusal = wire.read_reply(sock)
    waiting = asking.held_get(guard, "later.test")
    assert guard.set_policy("allow: [")["result"] == "failed"
    decisions = guard.metric("egressguard_decisions_total")

    guard.restart()
    assert guard.metric("egressguard_decisions_total") == decisions == 4
    assert guard.admin(page)[0] == 200
    why = guard.fetch("http://egressguard.internal/why", headers={"Accept": "application/json"})
    assert [each["id"] for each in json.loads(why.body)["refusals"]] == [refusal.id]
    hosts = ("slow.test", "slow.test", "yes.test", "no.test")
    assert [guard.fetch(f"http://{host}/").status for host in hosts] == [200, 429, 200, 403]
    asking.question_about(guard, "later.test")
    asking.person(guard, "approve", "later.test", "--once")
    assert wire.read_reply(waiting).body == HELLO
    wire.wait_for(lambda: guard.metric("egressguard_policy_valid") == 0)
    assert guard.set_policy("allow: [a.test]")["result"] == "loaded"


def test_old_workers_follow_reloads_expiries_and_revocations_and_share_the_limits(start, tmp_path):
    issuer = Issuer(tmp_path)

    def policy(b="b.test", c="c.test", revoked=""):
        return f"""
            allow: [a.test, {b}, {c}]
            clients: {{evals: {{signed_by: {issuer.file}, revoked: [{revoked}]}}, default: {{}}}}
        """

    guard = start(policy(), limit=["client_connections=3"])
    kept, removed, expiring = (guard.tls(f"{name}.test:443") for name in "abc")
    signed = guard.tls("a.test:443", issuer.login("job"))
    guard.restart()
    assert "client_connections=3" in guard.connect("a.test:443").phrase
    soon = (datetime.now(UTC) + timedelta(seconds=3)).strftime("%Y-%m-%dT%H:%M:%SZ")
    guard.set_policy(policy("d.test", f"{{host: c.test, expires: '{soon}'}}", "job"))
    assert [wire.read_to_end(sock) for sock in (removed, signed, expiring)] == [b""] * 3
    assert wire.ask(kept, "GET", "/", "a.test").body == HELLO
    guard.close_sockets()
    wire.wait_for(lambda: len(guard.workers) == 2)


def test_a_keep_alive_connection_gets_its_answer_and_is_then_sent_to_a_new_worker(start):
    guard = start("allow: [a.test, {host: read.test, methods: [GET]}]", workers=1)
    plain, decrypted = guard.socket(), guard.tls("read.test:443")
    requests = (lambda: get(plain), lambda: wire.ask(decrypted, "GET", "/", "read.test"))
    assert [request().headers["Connection"] for request in requests] == [None, None]
    guard.restart()
    replies = [request() for request in requests]
    assert [(reply.body, reply.headers["Connection"]) for reply in replies] == [(HELLO, "close")] * 2
    guard.close_sockets()
    wire.wait_for(lambda: len(guard.workers) == 1)


def test_idle_connections_go_first_and_the_rest_at_handover_timeout(start, lab):
    http2.Origin(lab, "read.test", 7443)
    policy = "allow: [a.test, {host: read.test, ports: [7443], methods: [GET]}]"
    guard = start(policy, workers=1, limit=["handover_timeout=12s"])
    idle, peer, tunnel = guard.socket(), http2.connect(guard, "read.test:7443"), guard.tls("a.test:443")
    assert get(idle).body == peer.fetch("read.test:7443", "/").body == HELLO
    guard.restart()
    while peer.goaway is None:
        peer.step()
    assert peer.goaway == 0 and wire.read_to_end(idle) == b""
    assert wire.ask(tunnel, "GET", "/", "a.test").body == HELLO
    tunnel.settimeout(30)
    assert wire.read_to_end(tunnel) == b""
    wire.wait_for(lambda: len(guard.workers) == 1)
    assert len(guard.records("close", host="a.test")) == 2


def test_restarts_leave_no_descriptor_or_process_behind(start):
    guard = start(ask_command="sleep 100")
    page = re.search(r"\?token=\w+", wire.wait_for(lambda: "token=" in guard.output and guard.output))[0]
    pid = guard.process.pid

    def left():
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return len(children), len(os.listdir(f"/proc/{pid}/fd"))

    time.sleep(0.5)
    before = min(left() for _ in range(20))
    for _ in range(2):
        assert guard.admin(f"/review.json{page}")[0] == 200
        asking.held_get(guard, "new.test")
        guard.restart()
        guard.close_sockets()
        wire.wait_for(lambda: not asking.questions(guard))
    wire.wait_for(lambda: left()[0] == 2 and left() <= before)


# For each moment of a restart: a line of supervising.py, and the code that sends SIGTERM just before it.
MOMENTS = {
    "during the trial": ("print(handover.PASSED", "os.kill(os.getppid(), signal.SIGTERM)"),
    "before signals are blocked": (
        "signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)",
        "os.kill(os.getpid(), signal.SIGTERM)",
    ),
    "just before the exec": ("state = supervisor.save(silence)", "os.kill(os.getpid(), signal.SIGTERM)"),
    "while the new code starts": (
        "asyncio.run(_supervise(",
        "state and os.kill(os.getpid(), signal.SIGTERM)",
    ),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_sigterm_is_not_lost_in_a_restart(start, installed, moment):
    """The guard sends the signal itself, since no signal from outside can be timed to meet these moments."""
    package, env = installed
    line, send_signal = MOMENTS[moment]
    edit(package / "serve" / "supervising.py", line, f"import os; {send_signal}; {line}")
    guard = start(env=env)
    assert guard.fetch("http://a.test/").body == HELLO
    guard.process.send_signal(signal.SIGUSR2)
    assert guard.process.wait(60) == 0
    assert len(guard.records("start")) == len(guard.records("stop"))


def test_a_policy_that_keeps_changing_does_not_put_a_restart_off(start, installed):
    package, env = installed
    guard = start(env=env, workers=1)
    # So that a reload falls into every trial.
    edit(package / "cli" / "main.py", "\nimport click", "\nimport time; time.sleep(1)\nimport click")
    guard.process.send_signal(signal.SIGUSR2)

    def restarted():
        guard.write_policy(f"allow: [a.test, h{time.monotonic_ns()}.test]")
        return "restarted on" in guard.output

    wire.wait_for(restarted, 30)
    assert "reloaded" in guard.output.partition("restarted on")[0]
