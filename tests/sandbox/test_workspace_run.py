"""`run` and its workspace, in a real jail."""

import os
import signal

import pytest

from tests.lab import wire
from tests.sandbox.jail_lab import Jail, write
from tests.sandbox.workspace_lab import LINES, Developer, contents


@pytest.fixture
def dev(lab, tmp_path):
    with Developer(tmp_path) as dev:
        yield dev


def test_work_can_be_taken_while_the_run_goes_on_and_outlives_a_kill(dev):
    dev.open("--name=first").output(
        "echo edit >> main.py; git commit -qam Edit; touch draft; chmod 0 draft src"
    )
    assert "(still running)" in dev.said() and "+edit" in dev.said("--diff")
    dev.follow(dev.said("--apply", status=2))
    assert dev.outside("git diff --name-only main egressguard/first") == "draft\nmain.py"
    with Jail(dev.folder, "user") as second:
        assert second.run("test ! -e draft") == 0 and "gets its own workspace" in second.messages
    dev.output("touch later")
    dev.process.send_signal(signal.SIGKILL)
    dev.finish()
    wire.wait_for(lambda: "running" not in dev.said("--runs"))
    assert "continuing the work that waits in first" in dev.does("test -e later")


def test_a_run_that_cannot_continue_lists_choices_that_work(dev):
    dev.does("echo jail >> main.py")
    dev.outside("echo user >> main.py")
    assert dev.run("true") == 125
    assert "main.py" in dev.messages and "--fresh" in dev.messages and "--name" in dev.messages
    dev.follow(dev.messages, r"egressguard changes \S+ --branch")
    dev.does("grep user main.py")


def test_run_apply_is_for_scripts(dev):
    assert dev.run("touch failed; exit 3", "--apply") == 3
    dev.does("test ! -e failed; touch made .mcp.json", "--apply")
    assert (dev.has("made"), dev.has("failed"), dev.has(".mcp.json")) == (True, False, False)
    dev.open("--apply").output("echo jail >> main.py")
    dev.outside("echo user >> main.py")
    assert dev.finish() == 1 and dev.read("main.py") == LINES + "user\n"


def test_dependency_folders_are_copy_on_write_and_last_between_runs(dev):
    write(dev.work / ".gitignore", "target\nnode_modules\ndata\n")
    for name in ("target/app", "web/node_modules/a/index.js", "data/set"):
        write(dev.work / name, "old\n")
    before = contents(dev.work)
    said = dev.does("test ! -e data; echo new > target/app; rm -r web/node_modules/a")
    assert "only ignored files changed" in said and contents(dev.work) == before
    dev.does("grep new target/app; test ! -e web/node_modules/a; grep old data/set", "--include=data")
    dev.said("--apply", "target/app")
    assert dev.read("target/app") == "new\n" and dev.has("web/node_modules/a/index.js")
    assert "MB  (nothing waiting)" in dev.said("--runs")


def test_mounts_within_a_workspace_are_the_real_folders(dev):
    write(dev.work / "notes", "mine")
    dev.does("echo real > src/new; ! touch notes", "--mount=src", "--mount=notes:ro")
    assert dev.read("src/new") == "real\n"
    dev.does("grep real src/new; grep mine notes")
    assert dev.run("true", "--mount=.:/second") == 125 and "writable at another place" in dev.messages
    assert dev.run("true", "--include=missing") == 125 and "nothing of that name" in dev.messages


def test_the_real_folder_takes_commits_only_with_a_mount(dev):
    dev.does("echo edit >> main.py; ! git commit -qam Edit", "--no-overlay")
    dev.does("git commit -qam Edit", "--no-overlay", "--mount=.git")
    assert dev.subjects == ["Edit", "first"] and "no workspaces" in dev.said("--runs")


def test_on_a_terminal_the_user_is_offered_the_work(dev):
    master, terminal = os.openpty()
    dev.launch("--", "sh", "-c", "echo edit >> main.py", stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    seen = b""
    for count, answer in enumerate((b"s\n", b"a\n"), 1):
        while seen.count(b"[k] ") < count:
            seen += os.read(master, 1000)
        os.write(master, answer)
    assert dev.finish() == 0
    os.close(master)
    assert b"+edit" in seen and dev.read("main.py") == LINES + "edit\n"


def test_a_git_that_is_too_old_is_named(dev):
    old = write(dev.folder / "old-git", "#!/bin/sh\necho git version 2.34.1\n")
    old.chmod(0o755)
    (dev.home / "bin/git").unlink()
    hide = "".join(f"mount --bind {old} {path} || true; " for path in ("/usr/bin/git", "/usr/local/bin/git"))
    command = dev.command
    dev.command = lambda *words: ["unshare", "-m", "sh", "-c", hide + 'exec "$@"', "sh", *command(*words)]
    assert dev.run("true") == 125 and "needs git 2.38 or later" in dev.messages
    dev.does("true", "--no-overlay")


def test_runs_that_start_together_each_get_a_workspace(dev):
    dev.does("true")
    jails = [Jail(dev.folder, "user") for _ in range(3)]
    for jail in jails:
        jail.open()
    for number, jail in enumerate(jails):
        jail.output(f"test ! -e mine; echo {number} > mine")
    assert [jail.finish() for jail in jails] == [0, 0, 0]
    assert dev.said("--runs").count("work waiting") == 3
