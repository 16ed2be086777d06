"""What you do outside while a run without an overlay lasts, and what one run leaves for the next."""

import shutil
import sys

import pytest

from tests.sandbox.jail_lab import git, write
from tests.sandbox.test_run_git import jail, run  # noqa: F401
from tests.sandbox.test_run_git_live import runs_evil
from tests.sandbox.test_run_git_tricks import HELPERS, attempt

# ruff: noqa: F811


def test_a_worktree_and_a_submodule_that_you_add_meanwhile_stay_whole(jail):
    jail.open().output("true")
    git(jail.home, "init", "-q", "library")
    git(jail.home / "library", "commit", "-q", "--allow-empty", "-m", "first")
    git(jail.work, "worktree", "add", "-q", "trees/mine")
    git(jail.work, "submodule", "add", "-q", jail.home / "library", "library")
    assert jail.finish() == 0
    for folder in (jail.work / "trees/mine", jail.work / "library"):
        assert git(folder, "rev-parse", "--show-toplevel") == f"{folder}\n"
    assert "held back" not in jail.messages


@pytest.mark.parametrize("how", ["clone -q .", "worktree add -q"])
def test_a_repository_that_you_delete_is_the_jails_if_it_comes_back(jail, how):
    git(jail.work, *how.split(), "build/dependency")
    jail.open().output("true")
    shutil.rmtree(jail.work / "build")
    script = "git init -q new; git -C new commit -q --allow-empty -m again; evil new/.git"
    jail.output(f"{HELPERS}{script}; mkdir build; mv new build/dependency")
    assert jail.finish() == 0
    assert not runs_evil(jail, jail.work / "build/dependency")
    assert git(jail.work / "build/dependency", "log", "--format=%s") == "again\n"


def test_commits_in_a_repository_that_you_move_meanwhile_are_kept(jail):
    git(jail.work, "clone", "-q", ".", "old")
    jail.open().output("true")
    (jail.work / "old").rename(jail.work / "new")
    jail.output("sleep 1; git -C new commit -q --allow-empty -m later")
    assert jail.finish() == 0
    assert not (jail.work / "old").exists() and "old/.git.moved" in jail.messages
    assert git(jail.work / "new", "log", "--format=%s") == "first\n"


def test_a_folder_of_hooks_that_you_delete_is_held_back_if_it_comes_back(jail):
    git(jail.work, "config", "core.hooksPath", "own")
    jail.open().output("true")
    git(jail.work, "clean", "-fdq")
    jail.output(f"{HELPERS}evil_hook /tmp post-commit; mkdir -p own; cp /tmp/hooks/* own")
    assert jail.finish() == 0
    git(jail.work, "commit", "-q", "--allow-empty", "-m", "mine")
    assert not jail.escaped.exists()
    assert "own/post-commit" in jail.changes().stdout


BURY = """
import os, sys
for _ in range(18):
    os.makedirs("d" * 250, exist_ok=True)
    os.chdir("d" * 250)
os.rename(*sys.argv[1:])
"""


def test_a_repository_cannot_wait_for_the_next_run_where_no_path_reaches(jail):
    bury = f"{sys.executable} -I {write(jail.work / 'bury.py', BURY)}"
    run(jail, f"{HELPERS}git init -q made; evil made/.git; {bury} $PWD/made made")
    run(jail, f"{bury} made $PWD/made")
    assert not runs_evil(jail, jail.work / "made")


def test_a_link_of_an_earlier_run_cannot_be_moved_to_lead_into_the_state_folder(jail):
    script = "git init -q ~/kept; evil ~/kept/.git; mkdir -p a/b\n"
    run(jail, f"{HELPERS}{script}ln -s ../../.local/state/egressguard/homes/agent/kept a/b", "--home=agent")
    run(jail, "mv a/b b")
    assert not (jail.work / "b/kept").exists()


def test_git_status_does_not_fetch_from_where_the_jail_chose(jail):
    git(jail.work, "config", "--file", jail.home / "ssh", "core.sshCommand", f"touch {jail.escaped}; false")
    script = """
        git init -q made; cd made; echo x > x; git add x; git commit -qm made
        tree=$(git rev-parse HEAD^{tree}); rm -f .git/objects/$(echo $tree | sed 's,..,&/,') .git/index
        git remote add origin ssh://what-the-jail-read.test/x; git config remote.origin.promisor true
    """
    run(jail, script)
    attempt(jail.work / "made", "-c", f"include.path={jail.home}/ssh", "status")
    assert not jail.escaped.exists()


def test_a_file_that_moves_into_the_annex_is_not_lost(jail):
    write(jail.work / "data", "the only copy\n")
    run(jail, "mkdir -p .git/annex/objects; mv data .git/annex/objects")
    assert jail.changes("--apply", ".git/annex/objects/data").returncode == 0
    assert (jail.work / ".git/annex/objects/data").read_text() == "the only copy\n"
