"""Real guards leave a log that `log --verify` passes, however they end."""

import json

from tests.lab.guard import CARRIERS


def test_guards_share_a_log_that_verifies_after_a_stop_and_a_kill(start_guard, egressguard, tmp_path):
    shared = {"log": tmp_path / "log", "state": tmp_path / "state", "log_rotate": "10KB"}
    guards = [start_guard("allow: [a.test]", carrier, **shared) for carrier in (*CARRIERS, "serve")]
    for _ in range(10):
        for guard in guards:
            assert [guard.fetch(f"http://{host}/").status for host in ("a.test", "b.test")] == [200, 403]
    # A supervisor and each of its workers are writers. The workers of one that is killed still stop properly.
    writers = sum(1 + len(guard.workers) for guard in guards)
    guards.pop().stop()
    for guard in guards:
        guard.close_sockets()
        guard.process.terminate()
        guard.process.wait(30)

    done = egressguard("log", "--verify", "--json", "--log", shared["log"], "--state", shared["state"])
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"]) == (0, [])
    assert (report["writers"], len(report["without_stop"])) == (writers, 1)
    assert list(tmp_path.glob("log.2*"))


def test_standard_output_verifies_without_a_usable_state_folder(start_guard, egressguard):
    guard = start_guard("allow: []", log="-", state="/dev/null/state", workers=1)
    assert guard.fetch("http://a.test/").status == 403
    guard.process.terminate()
    guard.process.wait(30)
    key = guard.output.partition("--key ")[2].split()[0]
    done = egressguard("log", "--verify", "--log", "-", "--key", key, input=guard.output)
    assert done.returncode == 0 and "of 2 writers" in done.stdout and "Without" not in done.stdout, (
        done.stdout
    )
