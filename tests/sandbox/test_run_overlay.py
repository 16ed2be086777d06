"""`run --overlay` and `egressguard changes`."""

import json
import os
import random
import shutil
import signal
import stat
import subprocess
from contextlib import suppress
from itertools import count

import pytest

from egressguard.guest.layer import changes, files
from egressguard.guest.layer.store import Layer
from tests.lab import wire
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, descendants, write

NAMES = ("a", "b", "'c d'", "$(printf '\\377')", "a/a", "a/b", "b/a", "a/a/a", "a/b/b")
STEPS = (
    *("echo {n} > {x}", "echo {n} >> {x}", "printf '\\0\\377{n}' > {x}", ": > {x}", "touch {x}"),
    *("mkdir -p {x}", "mkdir -p {x}", "rm -rf {x}", "rm -rf {x}; mkdir {x}", "rm -rf {x}; echo {n} > {x}"),
    *("mv -T {x} {y}", "cp -RT {x} {y}", "rm -rf {x}; ln -s nowhere/{n} {x}"),
    *("chmod 750 {x}", "chmod 700 {x}", "chmod 755 {x}"),
)


def random_script(chance, folders, steps):
    lines = []
    for folder in range(folders):
        lines.append(f'mkdir -p "$TOP/{folder}"; cd "$TOP/{folder}"')
        for _ in range(chance.randint(0, steps)):
            step = chance.choice(STEPS).format(
                x=chance.choice(NAMES), y=chance.choice(NAMES), n=chance.randint(0, 3)
            )
            lines.append(f"({step}) 2>/dev/null")
    return "\n".join(["set +e; umask 022; TOP=$PWD", *lines, "true"])


def tree(root):
    found = {}
    for path in root.rglob("*"):
        mode = path.lstat().st_mode
        content = os.readlink(path) if stat.S_ISLNK(mode) else path.is_file() and path.read_bytes()
        found[path.relative_to(root)] = (oct(mode), content)
    return found


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        for name in ("kept", "edited", "deleted", "folder/inner"):
            write(jail.work / name, f"{name}\n")
        yield jail


def run(jail, script, *flags):
    assert jail.run(script, "--overlay", *flags) == 0, jail.messages


def listed(jail):
    return {row["path"]: row for row in json.loads(jail.changes("--json").stdout)["changes"]}


@pytest.mark.parametrize("seed", range(int(os.environ.get("OVERLAY_SEEDS", "2"))))
def test_random_changes_apply_to_the_same_tree_as_making_them_directly(jail, tmp_path, seed):
    chance, direct = random.Random(seed), tmp_path / "direct"
    subprocess.run(["sh", "-c", random_script(chance, 60, 20)], cwd=jail.work, check=True)
    shutil.copytree(jail.work, direct, symlinks=True)
    before, script = tree(jail.work), random_script(chance, 60, 14)
    subprocess.run(["sh", "-c", script], cwd=direct, check=True)
    run(jail, script)
    assert tree(jail.work) == before != tree(direct)
    assert jail.changes("--diff").returncode == 0
    done = jail.changes("--apply")
    assert done.returncode == 0, done.stderr
    assert tree(jail.work) == tree(direct)
    assert listed(jail) == {}


def test_listing_diffing_and_discarding(jail):
    before = tree(jail.work)
    run(
        jail,
        r"printf 'new\033[2J\n' >> edited; rm -r deleted folder; touch kept $(printf 'a\033b')",
        "--name=one",
    )
    assert "5 changes are waiting" in jail.messages
    assert {path: row["status"] for path, row in listed(jail).items()} == {
        "a\x1bb": "added",
        "edited": "modified",
        **dict.fromkeys(("deleted", "folder", "folder/inner"), "deleted"),
    }
    diff = jail.changes("one", "--diff").stdout
    assert " edited\n+new\\x1b[2J\n" in diff and "\x1b" not in diff + jail.changes().stdout
    assert "no run named 'two'" in jail.changes("two", "--apply").stderr
    assert "no change at 'kept'" in jail.changes("--apply", "edited", "kept").stderr
    assert jail.changes("--discard").returncode == 0
    assert (tree(jail.work), list((jail.log.parent / "runs").iterdir())) == (before, [])


def test_what_runs_by_itself_is_held_back_until_it_is_named(jail):
    marked = (
        ".envrc",
        "web/.vscode/tasks.json",
        ".claude/settings.json",
        ".github/workflows/ci.yml",
        ".mcp.json",
    )
    links = {"out": "../.ssh", "absolute": "/etc", "sly": "here/..", ".forgejo": "folder", "back": ".envrc"}
    script = "".join(f"mkdir -p $(dirname {name}); echo x > {name}\n" for name in marked)
    script += "".join(f"ln -s {target} {name}\n" for name, target in {**links, "here": "."}.items())
    run(jail, script + "echo x > plain; chmod 4755 plain; mkfifo pipe")
    assert all(listed(jail)[name]["mark"] for name in (marked[0], *links))
    assert jail.changes("--apply", ".").returncode == 0
    assert [name for name in (*marked, *links, "here", "pipe") if os.path.lexists(jail.work / name)] == [
        "here"
    ]
    assert stat.S_IMODE((jail.work / "plain").stat().st_mode) == 0o755
    assert jail.changes("--apply", ".envrc", "out", "web/.vscode").returncode == 0
    assert [name for name in (*marked, *links) if os.path.lexists(jail.work / name)] == [*marked[:2], "out"]


def test_the_file_behind_a_marked_link_is_held_back(jail):
    links = {
        "web/.vscode/tasks.json": "../../kept",
        ".idea": "folder",
        "folder/more": "../edited",
        ".github": "ci",
    }
    for name, target in links.items():
        (jail.work / name).parent.mkdir(parents=True, exist_ok=True)
        (jail.work / name).symlink_to(target)
    write(jail.work / "ci/workflows/test.yml")
    run(jail, "for name in kept edited deleted ci/workflows/test.yml; do echo x > $name; done")
    assert [name for name, row in listed(jail).items() if not row["mark"]] == ["deleted"]
    assert len(listed(jail)) == 4


def test_a_named_pipe_made_during_the_run_leads_nowhere(jail):
    jail.open("--overlay").output("true")
    os.mkfifo(pipe := jail.work / "pipe")
    jail.give_to_user(pipe)
    with open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as reader:
        jail.output("test -p pipe; echo text 1<> pipe")
        assert reader.read(100) is None


def test_what_changed_outside_is_never_overwritten(jail):
    work, private = jail.work, write(jail.home / "private/file", "private\n")
    for name in ("gone", "moved/file", "other/file", "linked/file"):
        write(work / name, f"{name}\n")
    run(
        jail,
        "for f in edited new kept gone moved/file linked/file; do echo jail > $f; done; rm -r deleted folder",
    )
    for name in ("edited", "new", "deleted", "folder/added"):
        write(work / name, "mine\n")
    os.utime(work / "edited", (0, 0))
    (work / "gone").unlink()
    for name in ("moved", "linked"):
        shutil.rmtree(work / name)
    (work / "other").rename(work / "moved")
    (work / "linked").symlink_to(private.parent)
    done = jail.changes("--apply")
    assert done.returncode == 1 and "changed outside: edited" in done.stderr
    assert {(work / name).read_text() for name in ("edited", "new", "deleted", "folder/added")} == {"mine\n"}
    assert [path.read_text() for path in (work / "kept", work / "moved/file", private)] == [
        *("jail\n", "other/file\n", "private\n")
    ]
    assert not (work / "gone").exists()
    assert "+jail" in jail.changes("--diff", "edited").stdout


def test_a_layer_outlives_a_crash_and_a_run_of_that_name_carries_on(jail):
    jail.open("--overlay", "--name=day").output("echo first > new")
    assert "still going" in jail.changes("--apply").stderr
    jail.process.kill()
    wire.wait_for(lambda: "running" not in jail.changes("--runs").stdout)
    run(jail, "echo second >> new", "--name=day")
    assert jail.changes("--apply").returncode == 0
    assert (jail.work / "new").read_text() == "first\nsecond\n"


def test_a_full_disk_loses_nothing(jail):
    jail.user = "root"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "small", jail.work], check=True)
    try:
        write(jail.work / "old", "x" * 600_000)
        run(jail, "mv old new")
        done = jail.changes("--apply")
        assert done.returncode == 1 and "No space left" in done.stderr
        assert os.listdir(jail.work) == ["old"]
        subprocess.run(["mount", "-o", "remount,size=4m", jail.work], check=True)
        assert jail.changes("--apply").returncode == 0
        assert (os.listdir(jail.work), (jail.work / "new").read_text()) == (["new"], "x" * 600_000)
    finally:
        subprocess.run(["umount", "-l", jail.work], check=True)


def test_applying_can_be_cut_off_at_any_step_and_done_again(lab, tmp_path, monkeypatch):
    script = (
        "mv file renamed; rm -r folder; echo x > folder; rm other; mkdir -m 750 other; echo x > other/new"
    )
    with Jail(tmp_path) as jail:
        direct = tmp_path / "direct"
        for name in ("file", "folder/inner", "other"):
            write(direct / name, write(jail.work / name, name).read_text())
        subprocess.run(["sh", "-c", script], cwd=direct, check=True)
        run(jail, script, "--name=cut")
    reach = files.reach

    def crashing(*arguments, **options):
        if next(calls) == limit:
            raise KeyboardInterrupt
        return reach(*arguments, **options)

    # Each attempt gets one step further than the last, and meets what that left.
    for limit in count():  # noqa: B007
        layer = Layer.load(jail.log.parent, "cut")
        waiting, calls = changes.waiting(layer), count()
        with monkeypatch.context() as patch:
            patch.setattr(files, "reach", crashing)
            try:
                outcome = changes.apply(layer, waiting, [])
                break
            except KeyboardInterrupt:
                assert (jail.work / "file").exists() or (jail.work / "renamed").exists()
    assert limit > 3 and not outcome.clashes
    assert tree(jail.work) == tree(direct)


def test_mounts_and_covers_below_the_overlay_hold(jail):
    policy, cache = write(jail.work / "rules/policy.yaml", "allow: []"), write(jail.work / "cache/old").parent
    script = "touch cache/new; test ! -w folder; test ! -w rules; test ! -s kept"
    run(
        jail,
        script + "; test ! -e /run/egressguard-staging",
        f"--policy={policy}",
        "--mount=cache",
        "--mount=folder:ro",
        "--hide=kept",
    )
    assert (cache / "new").exists()
    assert "the run changed nothing" in jail.messages


def test_a_run_in_another_folder_is_applied_or_discarded_only_by_name(jail):
    run(jail, "touch new", "--name=other")
    other, jail.work = jail.work, write(jail.home / "second/file").parent
    assert [jail.changes(flag).returncode for flag in ("--apply", "--discard")] == [2, 2]
    assert list(listed(jail)) == ["new"]
    assert jail.changes("other", "--apply").returncode == 0
    assert (other / "new").exists()


def test_after_a_power_cut_applying_sees_to_the_run_that_was_cut_off(jail):
    run(jail, "touch unread")
    jail.open().output("git init -q made; touch made/.git/hooks/post-commit")
    jail.process.send_signal(signal.SIGSTOP)
    for pid in reversed(descendants(jail.process.pid)):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    jail.process.kill()
    wire.wait_for(lambda: "running" not in jail.changes("--runs").stdout)
    assert jail.changes("--apply").returncode == 0
    assert not (jail.work / "made/.git/hooks/post-commit").exists()
    assert not (jail.work / "unread").exists()


def test_a_run_with_no_room_for_its_layer_says_so(jail):
    for number in range(1000):
        (jail.work / f"{number:0200}").mkdir()
    jail.program = [need("prlimit"), "--fsize=300000", *jail.program]
    assert jail.run("true", "--overlay") == 125
    assert "start.sqlite" in jail.messages and "Traceback" not in jail.messages


def test_what_is_left_in_a_new_read_only_folder_can_be_applied_later(jail):
    run(jail, "mkdir closed; touch closed/plain closed/.envrc; chmod 555 closed")
    assert jail.changes("--apply").returncode == 0
    done = jail.changes("--apply", "closed/.envrc")
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(jail.work / "closed")) == [".envrc", "plain"]
    assert stat.S_IMODE((jail.work / "closed").stat().st_mode) == 0o555


def test_the_overlay_cannot_be_written_at_a_second_place(jail):
    jail.work = jail.work / "folder"
    assert jail.run("true", "--overlay", "--mount=..:/elsewhere") == 125
    assert "/elsewhere/folder" in jail.messages
    run(jail, "test -s /elsewhere/kept", "--mount=..:/elsewhere:ro")


def test_a_reader_that_leaves_early_is_no_error_to_report(jail):
    assert jail.launch("--overlay", "--", "sh", "-c", "seq 50000 > new").finish() == 0
    pipeline = ["sh", "-c", '"$@" | head -1', "sh", *jail.command("--diff", action="changes")]
    done = subprocess.run(pipeline, cwd=jail.work, env=jail.environment, capture_output=True, text=True)
    assert (done.stdout.count("\n"), done.stderr) == (1, "")
