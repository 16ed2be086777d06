"""What you do outside while a run without an overlay lasts, and what one run leaves for the next."""

import os
import shutil
import sys

import pytest

from tests.lab import wire
from tests.lab.programs import need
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


def plant(place):
    """All at once, since a cover comes back on a folder as soon as it appears."""
    top, _, below = place.partition("/")
    return f"{HELPERS}git init -q new/{below}; evil new/{below}/.git; mv new {top}"


def test_a_worktree_in_a_bare_repository_that_you_delete_is_the_jails_if_it_comes_back(jail):
    git(jail.work, "clone", "-q", "--bare", ".", "bare")
    git(jail.work / "bare", "worktree", "add", "-q", "tree")
    jail.open().output("true")
    shutil.rmtree(jail.work / "bare")
    jail.output(plant("bare/tree"))
    assert jail.finish() == 0
    assert not runs_evil(jail, jail.work / "bare/tree")


@pytest.mark.parametrize("flag", ["--hide=closed", "--mount=closed:ro", "--hide=closed/file"])
def test_what_was_closed_is_searched_if_you_delete_it_and_it_comes_back(jail, flag):
    write(jail.work / "closed/file")
    jail.open(flag).output("true")
    shutil.rmtree(jail.work / "closed")
    jail.output(plant("closed/file"))
    assert jail.finish() == 0
    assert not runs_evil(jail, jail.work / "closed/file")


def test_more_folders_can_be_hidden_than_files_may_be_open(jail):
    for number in range(300):
        (jail.work / f"hidden{number}").mkdir()
    jail.program = [need("prlimit"), "--nofile=256:", *jail.program]
    run(jail, "test $(ulimit -n) = 256", "--hide=hidden*")


def test_a_repository_that_you_delete_before_a_run_carries_on_is_the_jails_if_it_comes_back(jail):
    git(jail.home, "clone", "-q", "project", "shared/library")
    flags = ("--overlay", "--name=twice", f"--mount={jail.home}/shared")
    run(jail, "touch waiting", *flags)
    shutil.rmtree(jail.home / "shared/library")
    run(jail, f"cd ../shared; {plant('library')}", *flags)
    assert not runs_evil(jail, jail.home / "shared/library")


def test_a_folder_of_hooks_that_comes_back_is_held_back_while_the_run_lasts(jail):
    git(jail.work, "config", "core.hooksPath", "own")
    jail.open().output("true")
    git(jail.work, "clean", "-fdq")
    for _ in range(2):
        jail.output(f"{HELPERS}evil_hook new post-commit; mv new/hooks own")
        wire.wait_for(lambda: not (jail.work / "own").exists())
    jail.process.kill()
    wire.wait_for(lambda: "running" not in jail.changes("--runs").stdout)
    assert "own/post-commit" in jail.changes().stdout


@pytest.mark.parametrize(
    "work",
    ["git -C library commit -q --allow-empty -m later", "mkdir .git/annex; mv file .git/annex"],
    ids=["submodule", "annex"],
)
def test_all_work_in_a_repository_that_you_move_meanwhile_is_kept(jail, work):
    git(jail.work, "clone", "-q", ".", "old")
    git(jail.work / "old", "submodule", "add", "-q", jail.work, "library")
    jail.open().output("true")
    (jail.work / "old").rename(jail.work / "new")
    jail.output(f"sleep 1; cd new; {work}")
    assert jail.finish() == 0
    assert "old/.git.moved" in jail.messages


KEEP_EVIL = f"{HELPERS}git init -q ~/kept; evil ~/kept/.git\n"


def test_a_link_of_an_earlier_run_cannot_be_turned_by_a_new_folder(jail):
    script = "ln -s /usr/bin turn; ln -s turn/../../.local/state/egressguard/homes/agent/kept link"
    run(jail, KEEP_EVIL + script, "--home=agent")
    run(jail, "rm turn; mkdir turn")
    assert not (jail.work / "link").exists()


@pytest.mark.parametrize(("deep", "rest"), [("homes/agent/kept", ""), ("", "homes/agent/kept")])
def test_a_link_into_the_state_folder_cannot_lie_where_no_path_reaches(jail, deep, rest):
    half = "/".join(["d" * 250] * 9)
    script = f"""
        mkdir -p {half}; ln -s {half} one; mkdir -p one/{half}; ln -s {half} one/two
        ln -s {jail.log.parent}/{deep} one/two/deep; ln -s one/two/deep/{rest} link
    """
    run(jail, KEEP_EVIL + script, "--home=agent")
    assert not (jail.work / "link").exists()


def test_a_run_that_carries_on_keeps_its_change_to_a_hook(jail):
    git(jail.home, "clone", "-q", "-c", "core.hooksPath=own", "project", "shared")
    write(jail.home / "shared/own/pre-commit", "old")
    flags = ("--overlay", "--name=twice", f"--mount={jail.home}/shared")
    run(jail, "echo new > ../shared/own/pre-commit", *flags)
    run(jail, "grep new ../shared/own/pre-commit", *flags)
    assert "own/pre-commit" in jail.changes().stdout


def test_a_link_that_was_held_back_is_not_mounted_as_a_private_copy(jail):
    write(jail.home / "secret/key")
    (jail.home / "shared").mkdir()
    flags = ("--overlay", "--name=twice", f"--mount={jail.home}/shared")
    run(jail, f"ln -s {jail.home}/secret ../shared/.git", *flags)
    git(jail.home / "shared", "init", "-q")
    jail.run("echo planted > ../shared/.git/key", *flags)
    assert (jail.home / "secret/key").read_text() == ""
    assert "egressguard changes twice" in jail.messages


def test_a_working_directory_within_a_read_only_mount_is_looked_after_like_any_other(jail):
    jail.work = write(jail.home / "code/plain/file").parent
    jail.environment["PATH"] = f"{jail.work}:{jail.environment['PATH']}"
    script = "touch egressguard; git init -q; sleep 1; git commit -q --allow-empty -m made || true"
    run(jail, script, f"--mount={jail.home}/code:ro")
    assert not (jail.work / "egressguard").exists()
    assert git(jail.work, "log", "--format=%s") == "made\n"


def test_a_repository_that_you_move_in_meanwhile_runs_no_hook_of_the_jails(jail):
    git(jail.home, "clone", "-q", jail.work, "other")
    git(jail.home / "other", "config", "core.hooksPath", "own")
    jail.open().output("true")
    (jail.home / "other").rename(jail.work / "other")
    jail.output(f"{HELPERS}evil_hook /tmp post-commit; mkdir other/own; cp /tmp/hooks/* other/own")
    assert jail.finish() == 0
    git(jail.work / "other", "commit", "-q", "--allow-empty", "-m", "mine")
    assert not jail.escaped.exists()
    assert git(jail.work / "other", "log", "--format=%s") == "mine\nfirst\n"
    assert "other/.git/config" in jail.changes().stdout


def test_the_jail_cannot_move_its_overlay_away_and_write_in_its_place(jail):
    top, jail.work = jail.work, write(jail.work / "apps/web/file").parent
    script = f"touch waiting; cd {top}; ! mv apps moved || ({plant('apps/web')})"
    run(jail, script, "--overlay", f"--mount={top}")
    assert os.listdir(jail.work) == ["file"]
    assert "waiting" in jail.changes().stdout


def test_a_clash_does_not_overwrite_what_an_earlier_run_of_that_name_left(jail):
    for night in ("monday", "tuesday"):
        run(jail, f"git commit -q --allow-empty -m {night}", "--overlay", "--name=nightly")
        git(jail.work, "commit", "-q", "--allow-empty", "-m", "mine")
        assert jail.changes("--apply").returncode == 0
    assert {"monday", "tuesday"} <= set(git(jail.work, "log", "--all", "--format=%s").split())


STASH_TWICE = "for name in one two; do echo $name > file; git stash -qm $name; done"


@pytest.mark.parametrize("then", ["list", "drop"])
def test_no_stash_is_lost_if_both_sides_stash(jail, then):
    write(jail.work / "file", "old")
    git(jail.work, "stash")
    run(jail, STASH_TWICE, "--overlay")
    write(jail.work / "file", "mine")
    git(jail.work, "stash")
    git(jail.work, "stash", then)
    assert jail.changes("--apply").returncode == 0
    kept = git(jail.work, "for-each-ref", "--format=%(subject)", "refs/egressguard")
    assert sorted(kept.splitlines()) == ["On main: one", "On main: two"]
    git(jail.work, "stash", "pop")
    assert (jail.work / "file").read_text() == ("old" if then == "drop" else "mine")


def test_the_layer_stays_if_applying_fails_after_the_refs(jail):
    run(jail, STASH_TWICE, "--overlay")
    lock = write(jail.work / ".git/logs/refs/stash.lock")
    assert jail.changes("--apply").returncode == 1
    lock.unlink()
    assert jail.changes("--apply").returncode == 0
    assert git(jail.work, "stash", "list", "--format=%s") == "On main: two\nOn main: one\n"


@pytest.mark.parametrize("layout", ["separate", "pointer"])
def test_hooks_are_kept_from_the_jail_in_each_working_tree_of_a_git_folder(jail, layout):
    git(jail.work, "config", "core.hooksPath", "own")
    if layout == "separate":
        git(jail.work, "init", "-q", "--separate-git-dir=store")
    else:
        run(jail, "mkdir second; echo 'gitdir: ../.git' > second/.git")
    run(jail, f"{HELPERS}evil_hook /tmp post-commit; mkdir -p own; cp /tmp/hooks/* own")
    git(jail.work, "commit", "-q", "--allow-empty", "-m", "mine")
    assert not jail.escaped.exists()


def test_a_repository_of_yours_in_a_shared_folder_below_a_git_folder_is_left_alone(jail):
    git(
        jail.work,
        "clone",
        "-q",
        "--separate-git-dir",
        write(jail.work / ".git/modules/x").with_name("lib"),
        ".",
        "lib",
    )
    modules, jail.work = jail.work / ".git/modules", write(jail.home / "second/file").parent
    run(jail, "true", f"--mount={modules}")
    assert (modules / "lib/HEAD").exists()


def test_what_runs_by_itself_is_marked_in_an_older_stash_too(jail):
    run(jail, f"echo x > .envrc; git stash -qu; {STASH_TWICE}", "--overlay")
    assert "it holds .envrc" in jail.changes().stdout


def test_a_run_does_not_carry_on_with_half_a_copy_that_nothing_would_leave(jail):
    for number in range(3000):
        write(jail.work / f".git/rr-cache/{number}")
    jail.open("--overlay", "--name=twice")
    copy = jail.log.parent / "runs/twice/copies" / jail.work.relative_to("/") / ".git"
    wire.wait_for((copy / "rr-cache").exists)
    jail.process.kill()
    jail.finish()
    assert jail.run("git commit -q --allow-empty -m lost", "--overlay", "--name=twice") == 125
    assert "egressguard changes twice" in jail.messages
