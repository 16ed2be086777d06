"""The guard's files, its code and git's, when they lie in a real folder that is shared with the jail."""

import os
import shutil
import site
import sys
import venv

import pytest

from tests.lab.git_server import AUTHOR
from tests.lab.guard import ROOT
from tests.sandbox.jail_lab import Jail, git, write

POLICY = """
allow:
  - {host: kept.test, credential: {from_file: ../deep/keys/token.txt}}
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


@pytest.fixture(scope="module", params=["root", "user"])
def jail(request, whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("files"), request.param) as jail:
        work = jail.work
        install_guard_in(jail)
        make_repository(jail)
        jail.policy = write(work / "rules/policy.yaml", POLICY)
        jail.log = work / "logs/decisions.jsonl"
        write(work / "logs/other.txt")
        write(work / f"logs/{ROTATED}.gz", "secret history")
        write(work / "deep/keys/token.txt", "secret-kept")
        (work / "link").symlink_to(".")
        os.link(jail.policy, work / "policy-twin")
        os.link(work / "deep/keys/token.txt", work / "token-twin")
        os.link(work / "vendor/src/egressguard/__init__.py", work / "code-twin")
        # What an earlier run could have left, for the next to run outside the jail.
        planted = f"#!/bin/sh\ntouch {jail.folder}/escaped\n"
        for name in ("bwrap", "git"):
            write(work / "planted" / name, planted).chmod(0o755)
        write(work / "click.py", f"open('{jail.folder}/escaped', 'w')")
        jail.environment["PATH"] = f"{work}/planted:{jail.environment['PATH']}"
        jail.open(
            *(
                "--no-overlay",
                "--policy=link/rules/policy.yaml",
                "--log=logs/decisions.jsonl",
                "--state=var/state",
            ),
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
    attempts = [
        *changes("rules/policy.yaml"),
        "echo >> policy-twin",
        "ln rules/policy.yaml other",
        "ln -sfn /tmp link",
    ]
    assert jail.successes(*attempts, "umount rules", "unshare -Urm true") == []
    assert jail.policy.read_text() == POLICY


def test_the_policies_texts_can_be_neither_read_nor_changed(jail):
    [text] = (jail.work / "logs/decisions.jsonl.policies").iterdir()
    assert text.read_text() == POLICY
    assert jail.successes(f"cat {text}", f"touch {text}", f"mv {text.parent} logs/moved") == []


def test_the_log_the_secrets_and_the_key_cannot_be_read(jail):
    assert jail.successes("mv deep moved", "mv var moved", "mv var/state moved", "mv logs moved") == []
    assert jail.sh('grep -rlE \'secret[- ](kept|history)|"event":"policy|BEGIN PRIVATE\' .').stdout == ""
    assert jail.output("cat logs/decisions.jsonl* 2>/dev/null || true; ls var/state; ls deep/keys") == ""
    assert jail.successes(*changes("logs/decisions.jsonl"), "touch var/state/ca-key.pem") == []
    assert jail.records(event="policy")
    assert (jail.work / "var/state/ca-key.pem").exists()


def test_a_rotated_secret_stays_hidden(jail):
    jail.save(jail.work / "deep/keys/token.txt", "secret-kept-2")
    assert jail.successes("test -e deep/keys/token.txt") == []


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


def test_git_can_be_read_and_none_of_its_folders_can_be_changed(jail):
    assert jail.output("git log -1 --format=%s") == "first"
    attempts = changes("modules/library/.git", "trees/second/.git")
    attempts += [f"mv {folder} moved" for folder in (".git", "nested", "modules")]
    attempts += [f"touch {each}/planted" for each in (".git", "nested/.git", ".git/modules/modules/library")]
    assert jail.successes(*attempts, "git commit --allow-empty -m second") == []


def test_verify_finds_nothing_writable(jail, lab):
    assert f"{jail.policy} cannot be written" in " ".join(jail.output("egressguard verify").split())


def test_a_policy_saved_by_rename_applies_and_stays_protected(jail, lab):
    jail.save(jail.policy, POLICY + "  - added.test\n")
    assert jail.successes(*changes("rules/policy.yaml")) == []
    jail.wait_until("curl -fsS http://added.test/")


@pytest.mark.parametrize("loose", ["the policy", "the log", "the store", "a secret"])
def test_a_loose_file_of_the_guards_stops_a_run_in_the_real_folder(lab, tmp_path, loose):
    with Jail(tmp_path, "user") as jail:
        secret = write(jail.work / "token" if loose == "a secret" else jail.home / "token", "secret")
        text = f"allow: [{{host: a.test, credential: {{from_file: {secret}}}}}]"
        flags = [
            f"--policy={write((jail.work if loose == 'the policy' else jail.home) / 'policy.yaml', text)}"
        ]
        flags += ["--log=log"] * (loose == "the log")
        jail.environment |= {"EGRESSGUARD_STORE": "budgets.db"} if loose == "the store" else {}
        assert jail.run("touch ran", "--no-overlay", *flags) == 125
        assert f"{loose}, {jail.work}" in jail.messages and "Move it to a folder" in jail.messages
        assert not (jail.work / "ran").exists() and not (jail.work / "log").exists()
        assert jail.run('test -z "$(ls)"', *flags) == 0, jail.messages


def test_a_writable_search_path_is_told_of(lab, tmp_path):
    with Jail(tmp_path) as jail:
        jail.program = [sys.executable, "-m", "egressguard"]
        assert jail.run("true", "--no-overlay") == 0
        assert f"Python looks for modules in {jail.work}" in jail.messages


def test_a_guard_that_is_installed_in_the_project_works_in_a_workspace(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        install_guard_in(jail)
        write(jail.work / ".gitignore", ".venv\n__pycache__\n")
        script = "egressguard why; touch .venv/bin/more; echo '# edit' >> vendor/src/egressguard/__main__.py"
        assert jail.run(script) == 0, jail.messages
        assert "__main__.py  (egressguard itself runs it)" in jail.changes().stdout
        assert not (jail.work / ".venv/bin/more").exists()
