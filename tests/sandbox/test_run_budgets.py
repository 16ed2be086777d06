"""Runs share their budgets through the state folder."""

import pytest

from tests.sandbox.jail_lab import Jail, write

LIMITED = "allow: [{host: a.test, upload_limit: 30KB/hour}]"
UPLOAD = "head -c 20000 /dev/zero | curl -fsS --data-binary @- http://a.test/upload"


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        yield jail


def reasons(jail):
    return [record["reason"] for record in jail.records(decision="deny")]


def test_a_second_run_gets_only_what_the_first_has_left(jail):
    policy = write(jail.folder / "policy/policy.yaml", LIMITED)
    assert jail.run(UPLOAD, "--policy", policy) == 0
    assert jail.run(UPLOAD, "--policy", policy) != 0
    assert jail.run(UPLOAD.replace("20000", "8000"), "--policy", policy) == 0
    assert reasons(jail) == ["upload_limit_exceeded"]


def test_runs_in_parallel_share_a_budget_that_a_reload_adds(jail):
    policy = write(jail.folder / "policy/policy.yaml", "allow: [a.test]")
    with Jail(jail.folder, "user") as other:
        for each in (jail, other):
            each.open("--policy", policy).output(UPLOAD)
        assert not (jail.log.parent / "budgets.db").exists()
        jail.save(policy, LIMITED.replace("[", "[b.test, "))
        for each in (jail, other):
            each.wait_until("curl -fs http://b.test/")
        assert [each.sh(UPLOAD).returncode == 0 for each in (jail, other)] == [True, False]
    assert reasons(jail)[-1] == "upload_limit_exceeded"


def test_the_jail_cannot_reach_the_budgets_even_in_a_shared_folder(jail):
    policy = write(jail.folder / "policy/policy.yaml", LIMITED)
    store = jail.folder / "shared/state/budgets.db"
    write(store.parent.with_name("decoy"))
    flags = ("--policy", policy, "--state", store.parent, "--mount", store.parent.parent)
    jail.open(*flags).output(f"{UPLOAD}; rm {store.parent.with_name('decoy')}")
    assert store.exists()
    assert jail.successes(f"cat {store}", f"rm {store}", f"touch {store}-journal") == []
    assert jail.finish() == 0
    assert jail.run(UPLOAD, *flags) != 0


def test_a_damaged_store_refuses_only_what_has_a_limit_and_says_why(jail):
    policy = write(jail.folder / "policy/policy.yaml", LIMITED.replace("[", "[b.test, "))
    store = write(jail.log.with_name("budgets.db"), "not a database" * 100)
    assert jail.run(f"curl -fs http://b.test/; ! ({UPLOAD}); sleep 0.3", "--policy", policy) == 0
    assert reasons(jail) == ["store_unavailable"]
    assert f"the store {store} failed" in jail.messages
