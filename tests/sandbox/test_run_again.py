"""What one run leaves in the working directory, for the next run or for git outside to trust."""

import pytest

from tests.sandbox.jail_lab import Jail, git, write


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        git(jail.work, "init", "-q")
        yield jail


def run(jail, script, *flags):
    return jail.launch(*flags, "--", "sh", "-ec", script).finish()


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


def test_git_outside_is_not_left_a_bare_repository_in_place_of_the_real_one(jail):
    config = f"[core]\nrepositoryformatversion = 0\nworktree = .\nfsmonitor = touch {jail.folder}/escaped\n"
    write(jail.work / "config", config)
    assert run(jail, "cp -r .git/objects .git/refs .; mv .git/HEAD .") == 0
    assert git(jail.work, "rev-parse", "--git-dir") == ".git\n"
    git(jail.work, "status")
    assert not (jail.folder / "escaped").exists()
    assert "held back from git outside: HEAD" in jail.messages


def test_the_next_egressguard_on_path_is_not_the_jails(jail):
    jail.environment["PATH"] = f"{jail.work}/.venv/bin:tools:{jail.environment['PATH']}"
    script = "mkdir -p .venv/bin other; ln -s other tools; touch .venv/bin/egressguard tools/egressguard"
    script += "; chmod 555 other"
    assert run(jail, script) == 0
    assert list(jail.work.rglob("egressguard")) == []
    assert jail.messages.count("would have run in place of egressguard") == 2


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
