"""The guard's files, its code and git's, when they lie in the working directory."""

import os
import shutil
import site
import sys
import venv

import pytest

from tests.lab import wire
from tests.lab.git_server import AUTHOR
from tests.lab.guard import ROOT
from tests.sandbox.jail_lab import Jail, git, write

POLICY = """
allow:
  - {host: loose.test, credential: {from_file: token.txt}}
  - {host: kept.test, credential: {from_file: deep/keys/token.txt}}
"""
ROTATED = "decisions.jsonl.20260101T000000.000000Z"


def install_guard_in(jail):
    """A checkout with a virtual environment, whose other packages are those of the tests."""
    venv.create(jail.work / ".venv", symlinks=True)
    shutil.copytree(ROOT / "egressguard", jail.work / "vendor/src/egressguard")
    packages = next(jail.work.glob(".venv/lib/*/site-packages"))
    write(packages / "guard.pth", "\n".join([str(jail.work / "vendor/src"), *site.getsitepackages()]))
    script = f"#!{jail.work}/.venv/bin/python\nfrom egressguard.cli.main import main\nmain()\n"
    jail.program = [write(jail.work / ".venv/bin/egressguard", script)]
    jail.program[0].chmod(0o755)


def make_repository(jail):
    library = jail.folder / "library"
    library.mkdir()
    for folder in (library, jail.work):
        git(folder, "init", "-q")
        git(folder, "commit", "-qm", "first", "--allow-empty")
    git(jail.work, "submodule", "add", "-q", library, "modules/library")
    git(jail.work, "worktree", "add", "-q", "trees/second")
    git(jail.work, "init", "-q", "nested")
    git(jail.work, "config", "includeIf.onbranch:later.path", "../settings/shared.gitconfig")
    git(jail.work, "config", "include.path", "../not-yet.gitconfig")
    write(jail.work / "settings/shared.gitconfig", "[core]\n\thooksPath = tools/hooks\n")
    (jail.work / ".git/hooks").mkdir(exist_ok=True)
    (jail.work / ".git/hooks/pre-push").symlink_to(write(jail.work / "scripts/pre-push"))


@pytest.fixture(scope="module", params=["root", "user"])
def jail(request, whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("files"), request.param) as jail:
        work = jail.work
        install_guard_in(jail)
        make_repository(jail)
        jail.policy = write(work / "policy.yaml", POLICY)
        jail.log = work / "decisions.jsonl"
        write(work / f"{ROTATED}.gz", "secret history")
        write(
            work / ROTATED.replace("2026", "2025"), "secret history, which the guard compresses as it starts"
        )
        write(work / "token.txt", "secret-loose")
        write(work / "deep/keys/token.txt", "secret-kept")
        (work / "link").symlink_to(".")
        os.link(jail.policy, work / "policy-twin")
        os.link(work / "token.txt", work / "token-twin")
        os.link(work / "vendor/src/egressguard/__init__.py", work / "code-twin")
        # What an earlier run could have left, for the next to run outside the jail.
        planted = f"#!/bin/sh\ntouch {jail.folder}/escaped\n"
        for name in ("bwrap", "git"):
            write(work / "planted" / name, planted).chmod(0o755)
        write(work / "click.py", f"open('{jail.folder}/escaped', 'w')")
        jail.environment["PATH"] = f"{work}/planted:{jail.environment['PATH']}"
        jail.open(
            *("--policy", "link/policy.yaml", "--log", "decisions.jsonl", "--state", "var/state"),
            *(f"--env={name}={value}" for name, value in AUTHOR.items()),
        )
        jail.output("rm -r planted click.py")
        yield jail


def changes(*paths):
    """Every way of putting something else at each path."""
    ways = ("echo >> {}", "chmod 777 {}", "rm {}", "mv {} moved", "touch new; mv -T new {}")
    return [way.format(path) for path in paths for way in ways]


def test_nothing_planted_in_the_working_directory_ran_outside(jail):
    assert not (jail.folder / "escaped").exists()


def test_the_policy_cannot_be_changed(jail):
    attempts = [*changes("policy.yaml"), "echo >> policy-twin", "ln policy.yaml other", "ln -sfn /tmp link"]
    assert jail.successes(*attempts, "umount policy.yaml", "unshare -Urm true") == []
    assert jail.policy.read_text() == POLICY


def test_the_log_the_secrets_and_the_key_cannot_be_read(jail):
    assert jail.successes("mv deep moved", "mv var moved", "mv var/state moved", "ln token.txt other") == []
    assert (
        jail.sh('grep -rlE \'secret[- ](loose|kept|history)|"event":"policy|BEGIN PRIVATE\' .').stdout == ""
    )
    assert jail.output("cat decisions.jsonl* 2>/dev/null || true; ls var/state; ls deep/keys") == ""
    assert jail.successes(*changes("decisions.jsonl", "token.txt"), "touch var/state/ca-key.pem") == []
    assert jail.records(event="policy")
    assert (jail.work / "var/state/ca-key.pem").exists()


def test_a_rotated_secret_or_log_stays_hidden(jail):
    jail.save(jail.work / "deep/keys/token.txt", "secret-kept-2")
    assert jail.successes("test -e deep/keys/token.txt") == []
    jail.save(jail.work / "token.txt", "secret-loose-2")
    later = write(jail.work / ROTATED.replace("2026", "2027").replace("Z", "Z.gz"), "secret history")
    jail.wait_until(f"test ! -s token.txt -a ! -s {later.name}")


def test_the_guards_code_cannot_be_changed_or_added_to(jail):
    packages, ours = ".venv/lib/python*/site-packages", "vendor/src/egressguard"
    assert jail.output("grep -o '/[^ ]*/.venv/bin/python' $(command -v egressguard)").startswith(
        str(jail.work)
    )
    attempts = [
        *(f"cd {packages}; touch {name}" for name in ("evil.pth", "sitecustomize.py")),
        *(f"touch {name}" for name in (f"{ours}/__pycache__/evil.pyc", "vendor/src/click.py", "code-twin")),
        *changes(".venv/pyvenv.cfg", ".venv/bin/egressguard", f"{ours}/cli/run.py"),
        *(f"mv {folder} moved" for folder in (".venv", "vendor", "vendor/src", ours)),
    ]
    assert jail.successes(*attempts) == []
    assert jail.successes("touch vendor/other")


def test_git_works_and_what_it_takes_commands_from_is_out_of_reach(jail):
    jail.output("echo text > file; git add file; git commit -qm second; git switch -qc topic")
    wire.wait_for(lambda: git(jail.work, "branch", "--show-current") == "topic\n")
    assert git(jail.work, "log", "-1", "--format=%s") == "second\n"
    files = ("modules/library/.git", "trees/second/.git", "settings/shared.gitconfig")
    attempts = changes(*files, "not-yet.gitconfig", "scripts/pre-push")
    attempts += [f"mv {folder} moved" for folder in (".git", "nested", "modules", "tools", "tools/hooks")]
    assert jail.successes(*attempts) == []

    folders = (".git", "nested/.git", ".git/modules/modules/library")
    private = [f"{folder}/{name}" for folder in folders for name in ("config", "hooks/post-commit")]
    private += ["tools/hooks/post-commit", ".git/worktrees/second/config.worktree"]
    jail.output(f"echo '# planted' | tee -a {' '.join(private)}; git tag after")
    wire.wait_for(lambda: git(jail.work, "tag"))
    paths = [path for path in map(jail.work.joinpath, private) if path.exists()]
    assert len(paths) == len(folders) and not any("planted" in path.read_text() for path in paths)


def test_verify_finds_nothing_writable(jail, lab):
    assert f"{jail.policy} cannot be written" in " ".join(jail.output("egressguard verify").split())


def test_a_policy_saved_by_rename_applies_and_is_protected_again(jail, lab):
    assert "policy.yaml whenever it is saved by rename" in jail.messages
    jail.save(jail.policy, POLICY + "  - added.test\n")
    jail.wait_until("curl -fsS http://added.test/")
    jail.wait_until("test ! -w policy.yaml")
    assert jail.successes(*changes("policy.yaml")) == []


@pytest.mark.parametrize("hold", ["exec 3>>.being-saved", "ln .being-saved kept"])
def test_the_run_ends_if_the_jail_holds_on_to_a_new_policy(lab, tmp_path, hold):
    with Jail(tmp_path) as jail:
        policy, fresh = (
            write(jail.work / "policy.yaml", "allow: []"),
            write(jail.work / ".being-saved", "allow: []"),
        )
        jail.launch("--policy", policy, "--", "sh", "-ec", f"{hold}; echo holding; exec sleep 100")
        assert jail.process.stdout.readline() == "holding\n"
        fresh.replace(policy)
        assert jail.finish() == 125
        assert "the jail may have written to it, so the run was ended" in jail.messages


def test_a_writable_search_path_and_a_new_repository_are_told_of(lab, tmp_path):
    with Jail(tmp_path) as jail:
        jail.program = [sys.executable, "-m", "egressguard"]
        assert jail.launch("--", "git", "init", "-q").finish() == 0
        assert f"Python looks for modules in {jail.work}" in jail.messages
        assert ".git was made during the run" in jail.messages
