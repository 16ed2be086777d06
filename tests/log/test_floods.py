"""A sandbox that floods the log pushes out no other sandbox's records, and all its requests are counted."""

import json
import socket
from collections import Counter

import pytest

from bench.soak_checks import bookkeeping, log_records
from egressguard.core.policy.identity import Source
from egressguard.core.wire.attempt import Sandbox
from egressguard.jail.refusals import Refusals
from egressguard.log.kept import KeptRefusals
from egressguard.log.metrics import Metrics
from egressguard.log.recorder import Recorder
from egressguard.log.rotation import rotated_files
from egressguard.log.writer import DecisionLog
from tests.lab import network, wire
from tests.lab.fleet import Issuer

BUDGET = 60_000
# Written one by one, this many records would fill the budget twice over, even compressed.
FLOOD = 2000
SECRET = "sk-0123456789abcdefghij"
ALLOW = '[a.test, "*.wild.test", {host: read.test, paths: [/open]}]'


def get(guard, url, headers=None, source="127.0.0.1"):
    with socket.create_connection(("127.0.0.1", guard.port), 30, (source, 0)) as sock:
        return wire.ask(sock, "GET", url, url.split("/")[2], headers)


def decisions(guard):
    return [record for record in log_records(guard.log_file) if record["event"] == "decision"]


def stop(guard):
    guard.close_sockets()
    guard.process.terminate()
    assert guard.process.wait(30) == 0


def counted(records, **wanted):
    return sum(record.get("count", 1) for record in records if wanted.items() <= record.items())


@pytest.mark.parametrize(
    ("url", "status", "workers"),
    [
        ("http://b.test/", 403, 0),
        ("http://h{}.test/", 403, 2),
        ("http://a.test:1{}/", 403, 1),
        ("http://read.test/{}", 403, 1),
        ("http://a.test/bytes/{}", 200, 2),
        ("http://h{}.wild.test/", 200, 1),
    ],
)
def test_a_flood_leaves_the_others_records_and_is_counted_in_full(
    start_guard, lab, egressguard, tmp_path, url, status, workers
):
    lab.dns.records.update({f"h{number}.wild.test": [network.PUBLIC] for number in range(FLOOD)})
    issuer = Issuer(tmp_path)
    policy = f"{{allow: {ALLOW}, clients: {{evals: {{signed_by: {issuer.file}}}}}}}"
    guard = start_guard(policy, log_budget=BUDGET, workers=workers)
    calm, busy = issuer.login("calm"), issuer.login("busy")
    ids = [get(guard, "http://before.test/", calm).id]
    assert {get(guard, url.format(number), busy).status for number in range(FLOOD)} == {status}
    ids.append(get(guard, "http://after.test/", calm).id)
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0)
    metrics = guard.admin("/metrics")[1]
    stop(guard)

    assert [record["id"] for record in decisions(guard) if record["sandbox"] == "calm"] == ids
    assert counted(decisions(guard), sandbox="busy") == FLOOD
    assert sum(path.stat().st_size for path in (guard.log_file, *rotated_files(guard.log_file))) <= BUDGET
    checks = list(bookkeeping(log_records(guard.log_file), metrics, ids, reloads=False))
    assert all(check.passed for check in checks), "\n".join(map(str, checks))
    log = ("--log", guard.log_file)
    assert egressguard("log", "--verify", *log, "--state", guard.flags["state"]).returncode == 0
    summary = json.loads(egressguard("log", "--all", "--json", *log).stdout)
    assert sum(summary["decisions"].values()) == FLOOD + 2 and summary["bad_lines"] == 0
    assert sum(each["connections"] for each in summary["uploads"]) == (FLOOD if status == 200 else 0)
    assert all(each["host"] for each in summary["uploads"])
    lessons = json.loads(egressguard("learn", "--json", "--policy", guard.policy_file, *log).stdout)
    taught = sum(each["count"] for each in (*lessons["entries"], *lessons["warnings"]))
    assert taught == 2 + (FLOOD if status == 403 else 0)
    if status == 200:
        (stricter := tmp_path / "stricter.yaml").write_text("allow: []")
        replay = json.loads(egressguard("check", "--json", "--policy", stricter, "--against", log[1]).stdout)
        assert sum(each["count"] for each in (*replay["newly_refused"], *replay["unknown"])) >= FLOOD


def test_requests_in_a_tunnel_are_counted_and_no_response_lacks_its_decision(start_guard):
    guard = start_guard("allow: [{host: read.test, methods: [GET]}]", log_budget=BUDGET)
    sock = guard.tls("read.test:443")
    assert {wire.ask(sock, "GET", "/", "read.test").status for _ in range(500)} == {200}
    stop(guard)
    requests = [record for record in decisions(guard) if record["method"] == "GET"]
    responses = counted(log_records(guard.log_file), event="response")
    assert counted(requests) == 500
    assert responses == sum("count" not in record for record in requests) < 20


def test_no_flood_hides_metadata_or_a_secret(start_guard):
    policy = "{allow: [a.test], secrets: [{from_env: KEY}]}"
    guard = start_guard(policy, log_budget=BUDGET, env={"KEY": SECRET})
    for number in range(200):
        get(guard, f"http://h{number}.test/")
        get(guard, f"http://10.0.0.{number}/")
    urls = ("http://169.254.169.254/a", f"http://a.test/{SECRET}", f"http://elsewhere.test/{SECRET}")
    ids = [get(guard, url).id for url in urls]
    assert [record["id"] for record in decisions(guard) if "count" not in record][-3:] == ids
    for number in range(1, 200):
        get(guard, f"http://169.254.169.254:{number}/")
        get(guard, f"http://metadata.google.internal:{number}/")
    stop(guard)
    assert counted(decisions(guard), address_class="metadata", host="169.254.169.254") == 200
    assert counted(decisions(guard), host="metadata.google.internal") == 199


def test_a_flood_from_many_addresses_has_a_bound_too(start_guard):
    guard = start_guard("{allow: [], clients: {calm: {from: [127.0.0.1]}, default: {}}}", log_budget=BUDGET)
    first = get(guard, "http://before.test/").id
    for number in range(FLOOD):
        get(guard, f"http://h{number}.test/", source=f"127.1.{number // 250}.{number % 250 + 1}")
    stop(guard)
    assert decisions(guard)[0]["id"] == first
    assert counted(decisions(guard), client="default") == FLOOD > 10 * len(decisions(guard))


def test_a_flood_that_is_refused_by_many_entries_has_a_bound_too(start_guard):
    hosts = [f"h{number}.test" for number in range(FLOOD)]
    guard = start_guard(json.dumps({"allow": hosts}), log_budget=BUDGET)
    first = get(guard, "http://before.test/", source="127.0.0.2").id
    for host in hosts:
        assert get(guard, f"http://{host}:1/").reason == "port_not_allowed"
    stop(guard)
    assert decisions(guard)[0]["id"] == first
    assert counted(decisions(guard), reason="port_not_allowed") == FLOOD > 10 * len(decisions(guard))


def test_with_the_default_budget_counts_reach_the_log_the_page_and_why(start_guard, tmp_path):
    guard = start_guard("allow: [a.test]", run="busy", listen=[f"run=unix:{tmp_path}/s"], workers=1)
    refusals = Refusals(guard.log_file, "run", "busy")
    for _ in range(2 * FLOOD):
        with wire.connect(tmp_path / "s") as sock:
            last = wire.ask(sock, "GET", "http://b.test/", "b.test").id
    wire.wait_for(lambda: counted(guard.records()) == 2 * FLOOD)
    assert len(guard.records()) < 2 * FLOOD and guard.records()[-1]["id"] == last
    refusals.catch_up()
    assert refusals.status() == "4,000 refused, last b.test:80"
    token = guard.output.split("/?")[1].split()[0]

    def page():
        log = json.loads(guard.admin(f"/review.json?{token}")[1])["log"]
        return log if log["progress"] is None else None

    log = wire.wait_for(page, 60)
    sender = {"run": "busy", "sandbox": None, "count": 4000}
    assert [(row["count"], row["senders"]) for row in log["rows"]] == [(4000, [sender])]
    assert sum(point[-1] for point in log["charts"]["hour"]["points"]) == 4000
    host = "egressguard.internal"
    why = wire.ask(
        guard.socket(tmp_path / "s"), "GET", f"http://{host}/why", host, {"Accept": "application/json"}
    )
    assert json.loads(why.body)["refusals"][-1]["id"] == last


def test_a_repeat_is_refused_while_the_log_cannot_be_written(start_guard):
    guard = start_guard("allow: [a.test]", log_budget=BUDGET)
    for _ in range(50):
        get(guard, "http://a.test/")
    guard.log_file.parent.rename(aside := guard.log_file.parent.with_name("aside"))
    guard.log_file.parent.touch()
    wire.wait_for(lambda: guard.admin("/healthz")[0] == 503)
    assert get(guard, "http://a.test/").outcome == (503, "log_unavailable")
    guard.log_file.parent.unlink()
    aside.rename(guard.log_file.parent)
    wire.wait_for(lambda: counted(decisions(guard), decision="allow") == 50)


def test_a_sandbox_that_floods_the_log_with_questions_may_ask_no_more(tmp_path):
    recorder = Recorder(DecisionLog(tmp_path / "log", 10**9, BUDGET, tmp_path), Metrics(), None)
    busy, calm = (Sandbox("evals", Source("run", None), name) for name in ("busy", "calm"))
    asked = Counter(recorder.question({"text": "x" * 200}, busy) for _ in range(FLOOD))
    assert 10 < asked[True] < 30
    assert recorder.question({}, calm)


def test_what_is_kept_in_memory_for_why_and_the_page_gives_way_where_the_flood_is(tmp_path):
    recorder = Recorder(DecisionLog(tmp_path / "log", 10**9, None, tmp_path), Metrics(), None)
    kept, source = KeptRefusals(), Source("run", None)
    fields = ("time", "id", "reason", "method", "host", "port", "path", "detail", "address_class", "peer")
    refusal = dict.fromkeys(fields) | {"decision": "deny", "client": "evals"}
    recorder.remember(("calm", source, None), refusal)
    kept.add(refusal | {"sandbox": "calm"})
    for number in range(FLOOD):
        recorder.remember(("evals", source, f"job{number}"), refusal)
        kept.add(refusal | {"sandbox": "busy"})
    assert len(recorder.recent_refusals("calm", source)) == 1
    assert Counter(record["sandbox"] for record in kept.all()) == {"calm": 1, "busy": 499}
