"""What one run leaves in a shared real folder, for the next run to trust."""

import contextlib
import socket

import pytest

from egressguard.limits.store.claims import StoreError
from egressguard.limits.store.sqlite import SqliteStore
from tests.sandbox.jail_lab import Jail, git, write


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        git(jail.work, "init", "-q")
        yield jail


def run(jail, script, *flags):
    return jail.launch(
        *([] if "--overlay" in flags else ["--no-overlay"]), *flags, "--", "sh", "-ec", script
    ).finish()


def test_a_folder_that_is_closed_to_the_search_stops_the_run(jail):
    jail.work.chmod(0o311)
    assert run(jail, "chmod 755 .; touch .git/hooks/pre-commit") == 125
    assert f"chmod u+rx {jail.work}" in jail.messages
    assert not (jail.work / ".git/hooks/pre-commit").exists()


def test_a_closed_folder_further_down_is_accepted_only_read_only(jail):
    git(jail.work, "init", "-q", "vendor/nested")
    (jail.work / "vendor").chmod(0o311)
    assert run(jail, "true") == 125
    assert run(jail, "! chmod 755 vendor", "--mount=vendor:ro") == 0


@pytest.mark.parametrize(
    ("link", "flag"),
    [("out/log", "--log=out/log"), ("out", "--log=out/log"), ("state/public", "--state=state")],
)
def test_a_planted_link_does_not_choose_what_the_guard_writes_or_shows(jail, link, flag):
    private = write(jail.home / "private/log", "mine\n")
    (jail.work / link).parent.mkdir(exist_ok=True)
    (jail.work / link).symlink_to(private if link == "out/log" else private.parent)
    status = run(jail, "cat /run/egressguard/trust/log >&2 || true", flag)
    assert "mine" not in jail.messages
    assert (list(private.parent.iterdir()), private.read_text()) == ([private], "mine\n")
    assert status == 125
    assert "a link that the jail can rewrite" in jail.messages


def test_the_store_is_where_the_user_meant_and_out_of_reach(jail):
    jail.environment["EGRESSGUARD_STORE"] = "store/budgets.db"
    write(jail.work / "store/other")
    script = "for f in store/budgets.db store/budgets.db-wal; do test ! -s $f; ! rm $f || exit 1; done"
    assert run(jail, script) == 0, jail.messages
    assert (jail.work / "store/budgets.db").read_bytes().startswith(b"SQLite")

    (jail.work / "planted.db").symlink_to(jail.home / ".bash_aliases")
    jail.environment["EGRESSGUARD_STORE"] = "planted.db"
    assert run(jail, "true") == 125
    with pytest.raises(StoreError, match="is a link"):
        SqliteStore(jail.work / "planted.db")
    assert not (jail.home / ".bash_aliases").exists()


def test_a_credentials_command_does_not_run_in_a_folder_of_the_jails(jail):
    policy = "allow: [{host: a.test, credential: {from_command: [python3, -m, vault]}}]"
    assert run(jail, "true", "--overlay", f"--policy={write(jail.work / 'policy.yaml', policy)}") == 125
    assert "where the jail could plant what it loads" in jail.messages
    apart = write(jail.work / "rules/policy.yaml", policy)
    assert run(jail, "! touch rules/vault.py", f"--policy={apart}") == 0, jail.messages
    assert (
        run(jail, "test ! -e rules; mkdir rules; touch rules/vault.py", "--overlay", f"--policy={apart}") == 0
    )
    assert jail.changes("--apply").returncode == 0 and not (jail.work / "rules/vault.py").exists()


def test_a_socket_in_the_real_folder_is_hidden_and_a_dead_one_can_be_removed(jail):
    with socket.socket(socket.AF_UNIX) as live, contextlib.chdir(jail.work):
        live.bind("live")
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind("dead")
        assert run(jail, "test -f live; test -S dead; rm dead") == 0, jail.messages
