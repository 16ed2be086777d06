"""`--log-budget` holds whichever processes write."""

from bench.soak_checks import log_records
from egressguard.log.rotation import rotated_files
from tests.lab import wire
from tests.lab.fleet import Issuer


def test_the_budget_holds_with_idle_workers_and_an_idle_second_guard(start, egressguard, tmp_path):
    issuer, log, state = Issuer(tmp_path), tmp_path / "log" / "decisions.jsonl", tmp_path / "state"
    policy = f"{{allow: [a.test], clients: {{evals: {{signed_by: {issuer.file}}}}}}}"
    flags = {"log": log, "state": state, "log_rotate": "10KB", "log_budget": "60KB"}
    guard, idle = start(policy, workers=3, **flags), start(policy, workers=1, **flags)
    kept = guard.socket()
    # Each request is another sandbox's, so none is counted as a flood.
    for number in range(1000):
        assert wire.ask(kept, "GET", "http://a.test/", "a.test", issuer.login(f"job{number}")).status == 200

    def fits():
        try:
            return sum(path.stat().st_size for path in (log, *rotated_files(log))) <= 60_000
        except FileNotFoundError:
            return False

    wire.wait_for(fits, 30)
    assert idle.fetch("http://a.test/", proxy_headers=issuer.login("late")).status == 200
    for each in (guard, idle):
        each.close_sockets()
        each.process.terminate()
        assert each.process.wait(30) == 0
    sandboxes = {record.get("sandbox") for record in log_records(log)}
    assert {"job999", "late"} <= sandboxes and "job0" not in sandboxes
    result = egressguard("log", "--verify", "--log", log, "--state", state)
    assert result.returncode == 0, result.stdout
