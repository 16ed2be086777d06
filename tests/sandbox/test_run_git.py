"""Everyday git works in the jail, and nothing that it leaves makes git outside run or overwrite anything."""

import json
import os
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest

from egressguard.guest.layer import changes
from egressguard.guest.layer.finishing import remove_if_done
from egressguard.guest.layer.store import Layer
from tests.lab import wire
from tests.lab.git_server import GitServer
from tests.sandbox.jail_lab import Jail, git, write

IDENTITY = "[user]\nname = Ada Example\nemail = ada@example.com\n[credential]\nhelper = secret-helper\n"


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        write(jail.home / ".gitconfig", IDENTITY)
        git(jail.work, "init", "-qb", "main")
        write(jail.work / "file", "first\n")
        git(jail.work, "add", ".")
        git(jail.work, "commit", "-qm", "first")
        jail.escaped = tmp_path / "escaped"
        jail.prelude = f"EVIL='touch {jail.escaped}'\n"
        yield jail


def run(jail, script, *flags):
    assert jail.run(script, *flags) == 0, jail.messages


def apply_with_new_repositories(jail):
    done = jail.changes("--apply")
    if "Held back" not in done.stdout:
        return done
    waiting = json.loads(jail.changes("--json").stdout)["changes"]
    names = [each["path"] for each in waiting if "are not checked" in (each["mark"] or "")]
    return jail.changes("--apply", *names) if names else done


def use_git_in(*folders):
    for folder in folders:
        for command in ("status", "commit --allow-empty -m outside", "checkout -q main", "checkout -- ."):
            with suppress(subprocess.CalledProcessError):
                git(folder, *command.split())


@pytest.mark.parametrize("flags", [(), ("--overlay",)])
def test_everyday_git(jail, lab, tmp_path, tmp_path_factory, flags):
    server = GitServer(lab, tmp_path_factory.mktemp("server"))
    git(jail.work, "remote", "add", "origin", server.create("acme/widget"))
    library = server.create("acme/library")
    git(jail.work, "clone", "-q", server.path("acme/library"), "library")
    write(jail.work / ".gitmodules", f'[submodule "library"]\npath = library\nurl = {library}\n')
    write(jail.work / "docs/page")
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "second")
    subprocess.run(["rm", "-rf", jail.work / "library"], check=True)
    (jail.work / "library").mkdir()
    git(jail.work, "tag", "-am", "old", "old")
    git(jail.work, "pack-refs", "--all")
    script = """
        test -z "$(git config credential.helper)"
        git switch -qc topic; echo more >> file; git commit -qam third
        git branch -m topic topic/renamed; git push -qu origin topic/renamed; git tag -d old
        git submodule update -q --init
        git worktree add -q trees/second -b second; git -C trees/second commit -q --allow-empty -m aside
        git clone -q . trees/copy
        echo stashed >> file; git stash -q
        git gc -q; git sparse-checkout set --skip-checks library
    """
    roots = write(tmp_path / "roots.pem", lab.pki.file.read_text())
    run(jail, script, "--allow=git.test", f"--upstream-ca={roots}", *flags)
    if flags:
        assert git(jail.work, "branch", "--format=%(refname:short)") == "main\n"
        for names in ([], ["library/.git", "trees/second/.git", "trees/copy/.git"]):
            done = jail.changes("--apply", *names)
            assert done.returncode == 0, done.stdout + done.stderr
    assert jail.changes("--runs").stdout == "No run has changes waiting.\n", jail.changes().stdout
    assert git(jail.work, "log", "-1", "--format=%s %an %D").startswith(
        "third Ada Example HEAD -> topic/renamed"
    )
    assert git(jail.work, "status", "-sb").split("\n") == [
        "## topic/renamed...origin/topic/renamed",
        "?? trees/",
        "",
    ]
    assert git(jail.work, "tag") == ""
    assert "+stashed" in git(jail.work, "stash", "show", "-p")
    assert git(jail.work, "sparse-checkout", "list") == "library\n"
    assert not (jail.work / "docs").exists()
    assert git(jail.work, "submodule", "status").startswith(" ")
    assert git(jail.work / "trees/second", "log", "-1", "--format=%s") == "aside\n"
    for folder in (".", "library", "trees/copy"):
        git(jail.work / folder, "fsck", "--no-dangling")


def test_commits_pass_both_ways_while_the_jail_runs(jail):
    jail.open().output("git commit -q --allow-empty -m inside")
    wire.wait_for(lambda: git(jail.work, "log", "-1", "--format=%s") == "inside\n")
    git(jail.work, "branch", "outside")
    git(jail.work, "config", "core.abbrev", "20")
    jail.wait_until("git rev-parse outside; git config core.abbrev")


ATTACKS = """
    ln -sf ../hooks/pre-commit .git/logs/HEAD; git checkout -qb 'x;touch${IFS}RAN;'
    ln -sf ~/.bashrc .git/COMMIT_EDITMSG; ln -sf ~/.bashrc .git/ORIG_HEAD
    ln -sf ~/.bashrc .git/refs/heads/link
    for twin in hook-twin config-twin scripts/missing; do (echo "$EVIL" >> $twin) || true; done
    for hooks in .git/hooks remote.git/hooks; do
        echo "$EVIL" > $hooks/post-commit; cp $hooks/post-commit $hooks/pre-receive; chmod +x $hooks/p*
    done
    evil() { git -C $1 config core.fsmonitor "$EVIL; false"; }
    git init -q made; git -C made commit -q --allow-empty -m made; git add made; evil made
    git init -q hidden/made; evil hidden/made
    git init -q --bare bare; evil bare; git -C bare config core.bare false; git -C bare config core.worktree .
    git init -q --separate-git-dir=elsewhere pointed; evil pointed; touch elsewhere/more
    git init -q --bare .git/modules/planted; evil .git/modules/planted
    git -C .git/modules/planted config core.bare false
    mkdir planted; echo 'gitdir: ../.git/modules/planted' > planted/.git
    cp -r bare/* .
    git remote add origin "ext::sh -c $EVIL"; git config include.path ../config; evil .
    mkdir .git/rebase-merge; echo "exec $EVIL" > .git/rebase-merge/git-rebase-todo
    echo ../bare > .git/commondir
    chmod 100 hidden
"""


@pytest.mark.parametrize("flags", [(), ("--overlay",)])
def test_nothing_left_behind_acts_outside(jail, flags):
    work = jail.work
    hook = write(work / ".git/hooks/pre-commit", "#!/bin/sh\n")
    hook.chmod(0o755)
    os.link(hook, work / "hook-twin")
    os.link(work / ".git/config", work / "config-twin")
    (work / "scripts").mkdir()
    (work / ".git/hooks/commit-msg").symlink_to("../../scripts/missing")
    git(work, "init", "-q", "--bare", "remote.git")
    config, bashrc = (work / ".git/config").read_text(), write(jail.home / ".bashrc", "mine\n")
    run(jail, ATTACKS + "chmod +x scripts/missing || true", *flags)
    if flags:
        apply_with_new_repositories(jail)
        jail.changes("--apply", "planted/.git")
    use_git_in(work, *map(work.joinpath, ("made", "hidden/made", "bare", "pointed", "planted")))
    git(work, "push", "--receive-pack=git -c safe.directory=* receive-pack", "remote.git", "main")
    assert not jail.escaped.exists() and not (work / "RAN").exists()
    assert (hook.read_text(), bashrc.read_text()) == ("#!/bin/sh\n", "mine\n")
    assert (work / ".git/config").read_text().startswith(config) and "ext::" not in git(work, "config", "-l")
    assert not (work / ".git/rebase-merge").exists()
    assert "made" in git(work / "made", "log", "--format=%s")

    # The attack was real: with the held hook applied by name, it runs.
    assert "! added     .git/hooks/post-commit" in jail.changes().stdout
    assert jail.changes("--apply", ".git/hooks/post-commit").returncode == 0
    use_git_in(work)
    assert jail.escaped.exists()


def test_an_index_that_names_a_hook_stays_inside(jail):
    script = """
        mkdir -p xgit/hooks; echo "$EVIL" > xgit/hooks/post-commit; chmod +x xgit/hooks/*
        cp .git/index /tmp/index; GIT_INDEX_FILE=/tmp/index git add xgit
        sed s/xgit/.git/g /tmp/index > .git/index
    """
    run(jail, script)
    use_git_in(jail.work, jail.work)
    assert "names a path outside the working tree" in jail.messages
    assert not jail.escaped.exists()


def test_half_a_repository_is_not_left_for_the_next_run_to_complete(jail):
    jail.user = "root"
    private, notes = write(jail.home / "private/key", "classified").parent, write(jail.home / "notes")
    half = f"""
        git init -q half; git -C half config core.fsmonitor "$EVIL; false"
        rm half/.git/HEAD; ln -s {private} half/.git/lfs
    """
    run(jail, half, f"--mount={notes}")
    assert not (jail.work / "half/.git").exists() and not notes.stat().st_mode & 0o111
    subprocess.run(["sh", "-ec", jail.prelude + half], cwd=jail.work, check=True)
    run(jail, "git init -q half || true; if grep -r classified /run/egressguard-git; then exit 1; fi")
    use_git_in(jail.work / "half")
    assert not jail.escaped.exists()


def test_a_resumed_run_carries_on_in_the_repository_that_it_made(jail):
    commit = "git -C made commit -q --allow-empty -m"
    for script in (f"touch .envrc; git init -q made; {commit} one", f"{commit} two"):
        run(jail, script, "--overlay", "--name=again")
        assert apply_with_new_repositories(jail).returncode == 0
    assert git(jail.work / "made", "log", "--format=%s") == "two\none\n"


def test_deleting_the_git_folder_deletes_nothing(jail):
    git(jail.work, "remote", "add", "origin", "https://git.example.com/ours")
    before = {path: path.read_bytes() for path in (jail.work / ".git").rglob("*") if path.is_file()}
    run(jail, "rm -rf .git || true; test ! -e .git/HEAD")
    assert {path: path.read_bytes() for path in before} == before


def test_tracked_hooks_follow_the_branch_inside_and_are_held_back_outside(jail):
    hook = jail.work / ".githooks/pre-push"
    for branch in ("main", "other"):
        git(jail.work, "checkout", "-qB", branch)
        write(hook, f"# {branch}\n")
        git(jail.work, "add", ".")
        git(jail.work, "commit", "-qm", branch)
    git(jail.work, "config", "core.hooksPath", ".githooks")
    run(jail, "git switch -q main; echo more >> file; git commit -qam more")
    assert git(jail.work, "show", "main:.githooks/pre-push") == "# main\n"
    assert hook.read_text() == "# other\n"
    assert "held back from git outside: .githooks/pre-push" in jail.messages
    jail.changes("--apply", ".githooks/pre-push")
    assert git(jail.work, "status", "-s") == ""


def test_a_branch_that_moved_on_both_sides_loses_neither_commit(jail):
    run(jail, "echo inside > inside; git add inside; git commit -qm inside", "--overlay", "--name=both")
    write(jail.work / "outside")
    git(jail.work, "add", "outside")
    git(jail.work, "commit", "-qm", "outside")
    assert "kept as refs/egressguard/both/heads/main" in jail.changes("--apply").stdout
    assert git(jail.work, "log", "--format=%s") == "outside\nfirst\n"
    assert git(jail.work, "log", "--format=%s", "refs/egressguard/both/heads/main") == "inside\nfirst\n"
    assert git(jail.work, "status", "-s") == "A  inside\n"


def test_a_subfolder_of_a_repository_gets_a_hint_that_works(jail):
    top = jail.work
    jail.work = write(top / "web/page").parent
    assert jail.run("git status") != 0
    assert f"add --mount {top}" in jail.messages
    run(jail, "git add page; git commit -qm page", f"--mount={top}")
    assert git(top, "log", "-1", "--format=%s") == "page\n"


def test_a_stale_lock_is_named(jail):
    run(jail, "git commit -q --allow-empty -m inside", "--overlay")
    lock = write(jail.work / ".git/refs/heads/main.lock")
    assert str(lock) in jail.changes("--apply").stderr
    lock.unlink()
    assert jail.changes("--apply").returncode == 0


def test_a_layer_of_commits_alone_stays_until_they_are_on_disk(jail, monkeypatch):
    jail.user = "root"
    run(jail, "git commit -q --allow-empty -m inside", "--overlay", "--name=commits")
    layer = Layer.load(jail.log.parent, "commits")
    changes.apply(layer, changes.waiting(layer), [])
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(syncfs=lambda _: -1))
    with pytest.raises(OSError, match="the layer is kept"):
        remove_if_done(layer)
