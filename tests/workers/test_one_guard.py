"""However many workers serve, a sandbox and an operator see one guard."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import egressguard
from tests.lab import asking, network, shared_budgets, wire
from tests.lab.fleet import Issuer
from tests.lab.guard import BIN, clean_environment
from tests.lab.lab import HELLO


def statuses(replies):
    return [reply.status for reply in replies]


def connect(sock, host="a.test", headers=None):
    return wire.ask(sock, "CONNECT", f"{host}:443", None, headers)


def wakings(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0])


def test_the_flag_and_its_variable(start, egressguard):
    cores = len(os.sched_getaffinity(0))
    assert len(start(workers=None).workers) == 1
    assert len(start(workers=None, env={"EGRESSGUARD_WORKERS": "auto"}).workers) == cores
    alone = start(workers=0)
    alone.process.send_signal(signal.SIGUSR2)
    wire.wait_for(lambda: "cannot restart" in alone.output)
    assert (alone.workers, alone.fetch("http://a.test/").body) == ([], HELLO)
    result = egressguard("serve", "--workers", "many")
    assert result.returncode == 2 and "not a number of workers" in result.stderr


def test_the_python_api_takes_workers(lab):
    with egressguard.Guard(allow=["a.test"], workers=2) as guard:
        for host in ("a.test", "b.test"):
            with wire.connect(int(guard.url.rpartition(":")[2])) as sock:
                connect(sock, host)
    assert [each.decision for each in guard.decisions()] == ["allow", "deny"]
    with pytest.raises(egressguard.Error, match="not a number of workers"):
        egressguard.Guard(workers=-1)


def test_connections_spread_and_each_wakes_few_workers(start):
    guard = start(workers=8)
    workers = guard.workers

    def refusals(count):
        for _ in range(count):
            with wire.connect(guard.port) as sock:
                connect(sock, "b.test")

    refusals(50)
    before = sum(map(wakings, workers))
    refusals(400)
    # A worker wakes up to three times for a connection of its own. A herd would add seven.
    assert sum(map(wakings, workers)) - before < 400 * 6
    served = Counter(record["writer"] for record in guard.records())
    assert len({record["id"] for record in guard.records()}) == 450
    assert len(served) == 8 and max(served.values()) < 450 / 2


def test_metrics_why_and_the_log_hold_every_workers_part(start, through_each, egressguard):
    guard = start()
    assert statuses(through_each(guard, "a.test", path="/bytes/1000")) == [200, 200]
    assert guard.metric("egressguard_open_connections") == 2
    refused = [reply.id for reply in through_each(guard, "b.test")]
    assert len({record["writer"] for record in guard.records(decision="deny")}) == 2
    assert guard.metric("egressguard_decisions_total", decision="deny") == 2
    assert guard.metric("egressguard_connect_seconds_count") == 2
    moved = sum(record["bytes_down"] for record in guard.records("close"))
    assert guard.metric("egressguard_bytes_total", direction="down") == moved > 2000
    for reply in through_each(guard, "egressguard.internal", {"Accept": "application/json"}, "/why"):
        assert [each["id"] for each in json.loads(reply.body)["refusals"]] == refused
    assert len(guard.records("policy")) == 1
    guard.close_sockets()
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    assert len(guard.records("start")) == len(guard.records("stop")) == 3
    assert (
        egressguard("log", "--verify", "--log", guard.log_file, "--state", guard.flags["state"]).returncode
        == 0
    )


@pytest.mark.parametrize("limit", ["connections", "client_connections"])
def test_connection_limits_hold_for_all_workers_together(start, socket_to, limit):
    guard = start(limit=[f"{limit}=4"])
    first, second = guard.workers
    held = [socket_to(guard, pid) for pid in (first, first, first, second)]
    assert statuses(map(connect, held)) == [200] * 4
    for pid in (first, second):
        assert f"the limit {limit}=4" in connect(socket_to(guard, pid)).phrase
    held[0].close()
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 3)
    assert connect(socket_to(guard, second)).status == 200


@pytest.mark.parametrize(
    ("others", "shares"),
    [("", [30, 7, 2, 1, 0]), (", default: {}", [22, 6, 1, 1, 0])],
    ids=["alone", "several"],
)
def test_a_clients_sandboxes_leave_room_for_each_other_and_for_other_clients(start, tmp_path, others, shares):
    issuer = Issuer(tmp_path)
    clients = f"evals: {{signed_by: {issuer.file}}}{others}"
    guard = start(f"{{allow: [a.test], clients: {{{clients}}}}}", limit=["connections=40"])

    def take_all(login):
        count = 0
        with suppress(ConnectionError):
            while connect(sock := guard.socket(), headers=login).status == 200:
                count += 1
        sock.close()
        held.append(count)
        wire.wait_for(lambda: guard.metric("egressguard_open_connections") == sum(held))

    held = []
    for sandbox in range(5):
        take_all(issuer.login(f"job{sandbox}"))
    assert held == shares
    if others:
        take_all(None)
        assert held[-1] == 7


@pytest.mark.parametrize("store", [None, "budgets.db"])
def test_budgets_hold_for_all_workers_together(start, lab, socket_to, through_each, tmp_path, store):
    sink = shared_budgets.Sink(lab)
    guard = start(shared_budgets.POLICY, store=store and tmp_path / store)
    replies = [reply for _ in range(8) for reply in through_each(guard, "slow.test")]
    assert Counter(statuses(replies)) == {200: 10, 429: 6}
    before = shared_budgets.sent(guard)
    uploads = [
        threading.Thread(target=shared_budgets.upload_until_refused, args=(guard, "raw.test", sock))
        for sock in [socket_to(guard, pid) for pid in guard.workers * 2]
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for upload in uploads:
            step(upload)
    assert len({record["writer"] for record in guard.records(host="raw.test")}) == 2
    assert 0.9 * shared_budgets.LIMIT < shared_budgets.sent(guard) - before <= shared_budgets.LIMIT
    assert sink.received <= shared_budgets.LIMIT


def test_one_question_and_one_answer_for_all_workers(start, socket_to, through_each):
    guard = start(ask=True)
    held = [asking.send_get(guard, "new.test", socket_to(guard, pid)) for pid in guard.workers]
    asking.question_about(guard, "new.test", waiting=2)
    assert len(asking.questions(guard)) == len(guard.records("question")) == 1
    assert asking.person(guard, "approve", "new.test").exit_code == 0
    assert [wire.read_reply(sock).body for sock in held] == [HELLO, HELLO]

    os.kill(victim := guard.workers[0], signal.SIGKILL)
    wire.wait_for(lambda: len(set(guard.workers) - {victim}) == 2)
    tunnels = [socket_to(guard, pid) for pid in guard.workers]
    assert statuses(wire.ask(sock, "CONNECT", "new.test:80", None) for sock in tunnels) == [200, 200]
    assert asking.person(guard, "reject", "new.test").exit_code == 0
    assert statuses(map(wire.read_reply, tunnels)) == [403, 403]
    assert statuses(through_each(guard, "new.test")) == [403, 403]
    assert len(guard.records("question")) == 1


def test_an_edit_and_sighup_reach_every_worker(start, socket_to, through_each):
    guard = start()
    tunnels = [socket_to(guard, pid) for pid in guard.workers]
    assert statuses(map(connect, tunnels)) == [200, 200]
    guard.set_policy("allow: [b.test, {host: read.test, methods: [GET]}]")
    assert statuses(through_each(guard, "a.test") + through_each(guard, "b.test")) == [403, 403, 200, 200]
    assert statuses(map(wire.read_reply, tunnels)) == [403, 403]
    assert [guard.fetch("https://read.test/").body for _ in range(4)] == [HELLO] * 4
    workers = guard.workers

    def hang_up_on_all():
        for pid in (guard.process.pid, *workers):
            os.kill(pid, signal.SIGHUP)

    assert guard.after_load(hang_up_on_all)["result"] == "loaded"
    assert guard.workers == workers


def test_lines_on_standard_output_stay_whole_and_the_page_has_them(lab, tmp_path):
    """A terminal takes part of a line when it is nearly full, and this one is read slowly."""
    port, admin = network.free_port(), network.free_port()
    ours, theirs = os.openpty()
    command = [BIN / "egressguard", "serve", "--workers=3", "--log=-", f"--listen={port}", f"--admin={admin}"]
    output, reasons = bytearray(), Counter()

    def read():
        with suppress(OSError):
            while piece := os.read(ours, 512):
                output.extend(piece)
                time.sleep(0.005)

    def flood(host):
        for _ in range(100):
            with wire.connect(port) as sock:
                reasons[wire.ask(sock, "GET", f"http://{host}/{'x' * 200}", host).reason] += 1

    environment = clean_environment(tmp_path)
    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=subprocess.PIPE) as guard:
        try:
            os.close(theirs)
            token = next(line for line in guard.stderr if b"token=" in line).split(b"?")[1].strip().decode()
            (reader := threading.Thread(target=read)).start()
            floods = [threading.Thread(target=flood, args=(f"h{number}.test",)) for number in range(6)]
            for step in (threading.Thread.start, threading.Thread.join):
                for thread in floods:
                    step(thread)
            with wire.connect(admin, 60) as sock:
                page = wire.ask(sock, "GET", f"/review.json?{token}", "localhost").body
        finally:
            guard.terminate()
    reader.join()
    os.close(ours)
    records = [json.loads(line) for line in output.split(b"\n")[:-1]]
    assert reasons["log_unavailable"], "the terminal was never full"
    assert sum(record["event"] == "decision" for record in records) >= reasons["host_not_allowed"] > 0
    assert b".test" in page


def test_a_flood_of_why_does_not_queue_up_between_worker_and_supervisor(start):
    """Another sandbox's answer would wait behind it, and so would a new policy."""
    guard = start(workers=1)
    guard.process.send_signal(signal.SIGSTOP)
    socks = [guard.socket() for _ in range(100)]
    socks.append(guard.keep(socket.create_connection(("127.0.0.1", guard.port), 30, ("127.0.0.2", 0))))
    for sock in socks:
        sock.sendall(wire.head("GET", "http://egressguard.internal/why", "egressguard.internal"))
    assert guard.connect("b.test:443").status == 403
    guard.process.send_signal(signal.SIGCONT)
    assert statuses(map(wire.read_reply, socks)) == [200] * 101
    answered = [record["peer"].partition(":")[0] for record in guard.records(host="egressguard.internal")]
    assert answered.index("127.0.0.2") < 10


def test_questions_are_listed_while_a_worker_has_yet_to_drop_their_client(start):
    guard = start("{allow: [a.test], clients: {gone: {from: [127.0.0.1]}}}", ask=True, workers=1)
    held = asking.held_get(guard, "new.test")
    before = guard.metric("egressguard_policy_info", sha256=(first := guard.records("policy")[0]["policy"]))
    os.kill(worker := guard.workers[0], signal.SIGSTOP)
    guard.write_policy("allow: [a.test, new.test]")
    wire.wait_for(lambda: guard.metric("egressguard_policy_info", sha256=first) != before)
    listed = asking.person(guard, "asks")
    os.kill(worker, signal.SIGCONT)
    assert listed.exit_code == 0 and "new.test" in listed.output
    assert wire.read_reply(held).body == HELLO
