"""An apply gives what git's own merge gives or changes nothing, can be undone, and survives any failure."""

import errno
import os
import subprocess
import sys
from itertools import count
from random import Random

import pytest

from tests.sandbox.jail_lab import write
from tests.sandbox.workspace_lab import GITS, LINES, Quick, contents

NAMES = [f"{folder}{name}" for folder in ("", "a/", "a/b/", "c/") for name in ("x", "y y", "-z")]


def random_script(chance, side, may_commit):
    """Some steps fail, as when their file is gone. They fail alike wherever the script runs."""
    steps = []
    for number in range(chance.randint(1, 5)):
        one, other = (f"'./{name}'" for name in chance.sample(NAMES, 2))
        choices = [
            *[f"sed -i '{chance.randint(1, 20)}s/$/ {side} {number}/' {one}"] * 5,
            f"mv -T {one} {one}-{side}",
            f"mv -T {one} {other}",
            f"mv -T {chance.choice(['a', 'a/b', 'c'])} moved-by-{side}",
            f"chmod +x {one}",
            f"rm {one}",
            f"rm {one}; mkdir {one}; echo {side} > {one}/inner",
            f"printf '{side}\\r\\n\\0' > {one}-new",
            f"ln -sfT x {one}-link",
            *["git add -A; git commit -qm step"] * (3 * may_commit),
        ]
        steps.append(f"({chance.choice(choices)}) 2>&1 || true")
    return "\n".join(steps)


def merged_by_git(dev, jails, users):
    """The files after `git merge` in a clone, or None if that conflicts."""
    dev.outside(f"""
        git clone -q . ../reference; cd ../reference; git switch -qc jail
        {jails}
        git add -A; git commit -qm jail --allow-empty; git switch -q main
        {users}
        git add -A; git commit -qm user --allow-empty
        git merge -q jail || touch ../conflict
    """)
    return None if (dev.home / "conflict").exists() else contents(dev.home / "reference")


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKSPACE_SEEDS", 20))))
def test_random_work_on_both_sides_merges_as_in_git_and_is_undone_exactly(tmp_path, monkeypatch, seed):
    dev, chance = Quick(tmp_path, monkeypatch, GITS[seed % 2]), Random(seed)
    for name in NAMES:
        write(dev.work / name, LINES.replace("line", name))
    dev.outside("git add .; git commit -qm files")
    jails, users = (random_script(chance, side, chance.random() < 0.6) for side in ("jail", "user"))
    expected = merged_by_git(dev, jails, users)
    dev.does(jails, "run")
    dev.outside(users)

    def state():
        return contents(dev.work), dev.outside("git show-ref --head; git ls-files --stage")

    before, done = state(), dev.changes("--apply")
    if "on the branch" in done.stdout:
        assert (done.returncode, contents(dev.work)) == (0, before[0])
        dev.outside("git clone -q -b egressguard/run . ../delivered")
        assert contents(dev.home / "delivered") == contents(dev.workspace.copy)
    elif expected is None:
        assert (done.returncode, state()) == (1, before) and "--branch" in done.stderr
    else:
        assert (done.returncode, contents(dev.work)) == (0, expected), done.stdout + done.stderr
    if dev.changes("--undo").returncode == 0 and "on the branch" not in done.stdout:
        assert state() == before
        dev.said("--apply")
        assert contents(dev.work) == expected
    else:
        assert state() == before


def failing_at(step, how, dev, action):
    """Runs `changes` in a child that fails at that step. Returns False if it had fewer steps."""
    steps = count()

    def hook(event, arguments):
        changing = {"checkout-index", "index-pack", "update-ref", "-i"}
        is_step = event == "os.rename" or (
            event == "subprocess.Popen" and changing.intersection(arguments[1])
        )
        if (is_step or (event == "os.remove" and str(arguments[0]).startswith("/proc"))) and next(
            steps
        ) == step:
            if how == "crash":
                os._exit(1)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if not (child := os.fork()):
        try:
            sys.addaudithook(hook)
            dev.changes(action)
        finally:
            os._exit(int(next(steps) > step))
    return bool(os.waitpid(child, 0)[1])


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("how", "which_git"), [("crash", GITS[0]), ("full disk", GITS[1])])
def test_a_failure_at_any_step_of_an_apply_or_an_undo_loses_nothing(tmp_path, monkeypatch, how, which_git):
    dev = Quick(tmp_path, monkeypatch, which_git)
    dev.does("echo last >> main.py; git commit -qam Jail; rm -r src; echo file > src")
    dev.outside("sed -i 1s/line/first/ main.py")
    before = contents(dev.work)
    dev.said("--apply")
    after = contents(dev.work)
    dev.said("--undo")
    for step in count():
        failed = []
        for action, wanted, subjects in (
            ("--apply", after, ["Jail", "first"]),
            ("--undo", before, ["first"]),
        ):
            failed.append(failing_at(step, how, dev, action))
            for name, content in contents(dev.work).items():
                assert name.startswith(".egressguard-staging") or content in (
                    before.get(name),
                    after.get(name),
                )
            dev.changes(action)
            assert (contents(dev.work), dev.subjects) == (wanted, subjects), (step, action)
            assert dev.outside("git diff --cached --name-only") == ""
        if not any(failed):
            break
    assert step > 10


def test_a_disk_that_is_really_full_changes_nothing(lab, tmp_path, monkeypatch):
    (small := tmp_path / "home/project").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "small", small], check=True)
    try:
        dev = Quick(tmp_path, monkeypatch)
        write(dev.work / "old", "x" * 600_000)
        before = contents(dev.work)
        dev.does("mv old new; echo edit >> main.py")
        assert "Nothing is lost" in dev.said("--apply", status=1)
        assert contents(dev.work) == before
        subprocess.run(["mount", "-o", "remount,size=4m", small], check=True)
        dev.said("--apply")
        assert dev.read("new") == "x" * 600_000 and not dev.has("old")
    finally:
        subprocess.run(["umount", "-l", small], check=True)


def test_an_undo_keeps_later_edits_and_permissions_and_stops_at_a_conflict(tmp_path, monkeypatch):
    dev = Quick(tmp_path, monkeypatch)
    dev.outside("chmod 600 main.py src/lib.py")
    dev.does("echo last >> main.py; rm src/lib.py")
    dev.said("--apply")
    dev.outside("sed -i s/last/mine/ main.py")
    before = contents(dev.work)
    assert "nothing was changed" in dev.said("--undo", status=1) and contents(dev.work) == before
    dev.outside("sed -i 's/mine/last/; 1s/line/first/' main.py")
    dev.said("--undo")
    assert contents(dev.work)["main.py"] == (LINES.replace("line", "first", 1).encode(), 0o600)
    assert contents(dev.work)["src/lib.py"][1] == 0o600
    dev.said("--undo", status=2)


def test_what_the_user_has_staged_survives_an_apply_and_an_undo(tmp_path, monkeypatch):
    dev = Quick(tmp_path, monkeypatch)
    dev.outside("echo staged >> main.py; git add main.py")
    dev.does("echo more >> main.py; git commit -qam Both")
    dev.outside("echo other >> src/lib.py; git add src")
    dev.said("--apply")
    assert dev.status == "M  src/lib.py"
    dev.said("--undo")
    assert dev.status == "M  main.py\nM  src/lib.py"
    dev.outside("sed -i 1s/line/only-staged/ main.py; git add main.py; sed -i 1s/only-staged/line/ main.py")
    assert "exists nowhere else" in dev.said("--apply", status=1)


@pytest.mark.parametrize("which_git", GITS)
def test_a_project_can_lose_its_last_file_and_gain_one_again(tmp_path, monkeypatch, which_git):
    with Quick(tmp_path, monkeypatch, which_git) as dev:
        dev.does("rm -r main.py src .gitignore")
        dev.said("--apply")
        assert contents(dev.work) == {}
        dev.does("echo again > main.py")
        write(dev.work / "yours", "yours")
        dev.said("--apply")
        assert (set(contents(dev.work)), dev.read("main.py")) == ({"main.py", "yours"}, "again\n")


@pytest.mark.parametrize(
    ("script", "named", "first"),
    [
        ("git tag v1", ["v1"], "The tag v1 has arrived."),
        ("git branch idea $(git commit-tree -m Idea @^{tree})", [], "The run's branch idea has arrived"),
        ("git commit -qm Empty --allow-empty", [], "main is now at"),
        ("echo {} > .mcp.json", [], "Nothing was applied"),
    ],
)
def test_an_apply_that_writes_no_file_says_what_it_did(tmp_path, monkeypatch, script, named, first):
    dev = Quick(tmp_path, monkeypatch)
    dev.does(script)
    assert dev.said("--apply", *named).startswith(first)
