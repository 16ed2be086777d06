"""The chained log, its key and the budget store that release 4c46bfa wrote, when `make-samples` ran it.

The key was made for this test, and protects nothing.
"""

import json
import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.lab import network


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parent / "4c46bfa/guard.tar.gz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


def test_a_guard_continues_the_log_with_its_key(start_guard, egressguard, stored, tmp_path):
    log, key = stored / "decisions.jsonl", tmp_path / "kept.pub"
    key.write_bytes((stored / "log.key.pub").read_bytes())
    released = log.read_bytes()
    guard = start_guard(None, policy_file=stored / "policy.yaml", log=log, state=stored)
    assert guard.fetch("http://later.test/").outcome == (403, "host_not_allowed")
    guard.process.terminate()
    assert guard.process.wait() == 0 and log.read_bytes().startswith(released)

    report = json.loads(egressguard("log", "--verify", "--json", "--log", log, "--key", key).stdout)
    assert (report["ok"], report["records"]) == (True, log.read_bytes().count(b"\n"))
    archive = tmp_path / "evidence.zip"
    assert egressguard("evidence", "--out", archive, "--log", log, "--state", stored).returncode == 0
    assert egressguard("evidence", "--verify", archive, "--key", key).returncode == 0

    log.write_bytes(log.read_bytes().replace(b"unlisted.test", b"innocent.test"))
    assert egressguard("log", "--verify", "--log", log, "--key", key).returncode == 1


def as_if_spent_just_now(store):
    now = int(time.time() * 1000)
    with closing(sqlite3.connect(store)) as db, db:
        for budget, spent, expires in db.execute("SELECT budget, spent, expires FROM accounts").fetchall():
            ledger = json.loads(spent)
            passed = now - ledger[-1][0]
            moved = json.dumps([[moment + passed, amount] for moment, amount in ledger])
            db.execute(
                "UPDATE accounts SET spent = ?, expires = ? WHERE budget = ?",
                (moved, expires + passed, budget),
            )


def test_what_an_entry_and_a_client_have_spent_still_counts(start_guard, lab, stored):
    """The sample used both of the entry's requests, and two of the client's three."""
    as_if_spent_just_now(stored / "budgets.db")
    lab.dns.records.update({"a.test": [network.PUBLIC], "b.test": [network.PUBLIC]})
    policy = (stored / "policy.yaml").read_text().replace("127.0.0.1", network.PUBLIC)
    guard = start_guard(policy, store=stored / "budgets.db")
    statuses = [guard.fetch(f"http://{host}/").status for host in ("a.test", "b.test", "b.test")]
    assert statuses == [429, 200, 429]
