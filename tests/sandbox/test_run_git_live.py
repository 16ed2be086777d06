"""Without an overlay, git outside is safe from the jail while it runs, and after `run` is killed."""

import os
import subprocess

import pytest

from tests.lab import wire
from tests.sandbox.jail_lab import git, write
from tests.sandbox.test_run_git import jail, run, use_git_in  # noqa: F401
from tests.sandbox.test_run_git_tricks import HELPERS, attempt

# ruff: noqa: F811

MADE = {
    "init": "git init -q; evil .git",
    "bare": "git init -q --bare; evil .; git config core.bare false; git config core.worktree .",
    "pointed": "git init -q --separate-git-dir=.elsewhere; evil .elsewhere",
    "linked": "git init -q; mv .git .real; ln -s .real .git; evil .real",
    "common": """git init -q; mv .git .common; evil .common; mkdir .git; mv .common/HEAD .git
        echo ../.common > .git/commondir""",
    "open-ended": "git init -q; evil .git; printf '[a]\\nb = \\\\' >> .git/config",
    "no-config": "git init -q; rm .git/config; git add -A; evil_hook .git post-index-change; touch *",
    "twin": "git init -q; evil .git; ln .git/config twin",
    "unlisted": "git init -q; evil .git; chmod 300 .",
}


def runs_evil(jail, folder):
    jail.escaped.unlink(missing_ok=True)
    attempt(folder, "status")
    return jail.escaped.exists()


def test_a_repository_in_a_folder_of_yours_is_blocked_outside_and_works_inside(jail):
    for name in MADE:
        write(jail.work / name / "file")
    jail.open()
    for name, script in MADE.items():
        subprocess.run(
            ["sh", "-ec", f"{jail.prelude}{HELPERS}cd $(mktemp -dp ..); touch file; {script}; git status"],
            cwd=jail.work,
            check=True,
        )
        assert jail.escaped.exists(), f"{name} is no attack"
        jail.output(f"{HELPERS}cd {name}; {script}")
        wire.wait_for(lambda name=name: not runs_evil(jail, jail.work / name), what=name)
    with pytest.raises(subprocess.CalledProcessError) as caught:
        git(jail.work / "init", "status")
    assert "git-waits-for-the-run-to-end" in caught.value.stderr

    jail.output(
        "cd init; git config --unset core.fsmonitor; git add .; git commit -qm made; mv ../init ../moved"
    )
    assert jail.finish() == 0
    assert git(jail.work / "moved", "log", "--format=%s") == "made\n"
    assert "moved/.git" not in jail.changes().stdout
    assert not any(runs_evil(jail, jail.work / name) for name in MADE if name != "init")


def test_killing_run_leaves_no_repository_or_program_of_the_jails(jail):
    jail.work = write(jail.home / "plain/file").parent
    jail.environment["PATH"] = f"{jail.work}:{jail.environment['PATH']}"
    script = """
        git init -q; git commit -q --allow-empty -m made; touch egressguard
        (while :; do evil .git || true; done) > /dev/null 2>&1 &
    """
    jail.open().output(HELPERS + script)
    jail.process.kill()
    wire.wait_for(lambda: "running" not in jail.changes("--runs").stdout)
    assert not runs_evil(jail, jail.work) and not (jail.work / "egressguard").exists()
    assert git(jail.work, "log", "--format=%s") == "made\n"


@pytest.mark.parametrize("how", ["git init -q sub", "git init -q --separate-git-dir=elsewhere sub"])
def test_nothing_reaches_the_folder_of_a_submodule_until_the_run_ends(jail, how):
    git(jail.work, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub")
    (jail.work / "sub").mkdir()
    jail.open().output(f"{HELPERS}{how}; echo x > sub/x; evil $(git -C sub rev-parse --absolute-git-dir)")
    assert jail.successes("mv sub aside", "rm -r sub/x; rmdir sub") == []
    jail.output("echo x > sub/x; git -C sub add x; git -C sub commit -qm made")
    assert os.listdir(jail.work / "sub") == []
    assert jail.finish() == 0
    assert (jail.work / "sub/x").exists() and not runs_evil(jail, jail.work)
    if "elsewhere" in how:
        assert "sub/.git" in jail.changes().stdout
    else:
        assert git(jail.work / "sub", "log", "--format=%s") == "made\n"


def test_a_link_does_not_lead_to_a_repository_in_the_state_folder(jail):
    state = jail.log.parent
    (mine := jail.work / "mine").symlink_to(state / "homes")
    links = {
        "direct": f"{state}/runs/named/copies{jail.work}/.git",
        "home": f"{state}/homes/agent/kept",
        "sub/.git": "../pointer",
        "chained": "above/state/egressguard/homes/agent/kept",
        "sly": "/proc/self/cwd/../.local/state/egressguard/homes/agent/kept",
    }
    script = f"mkdir sub; echo 'gitdir: {links['home']}/.git' > pointer\n"
    script += "".join(f"ln -s {target} {name}\n" for name, target in links.items())
    script += "ln -s ~/.local above; mkdir runs; ln -s runs latest"
    jail.open("--name=named", "--home=agent").output(
        HELPERS + "git init -q ~/kept; evil ~/kept/.git\n" + script
    )
    assert runs_evil(jail, state / "homes/agent/kept")
    wire.wait_for(lambda: not any(os.path.lexists(jail.work / name) for name in links))
    jail.output(f"ln -s {links['home']} late; ln -s {links['home']} home")
    assert jail.finish() == 0
    assert [
        path.name
        for path in (mine, jail.work / "latest", jail.work / "late", jail.work / "home")
        if path.is_symlink()
    ] == ["mine", "latest"]


def test_blocking_does_not_get_in_the_way_of_git_inside(jail):
    source, jail.work = jail.work, jail.home / "empty"
    jail.work.mkdir()
    script = f"""
        git clone -q {source} .
        until grep -q git-waits .git/config; do sleep 0.1; done
        for n in $(seq 12); do
            git clone -q . one; git -C one worktree add -q ../two -b two
            git -C two commit -q --allow-empty -m two
            git -C one config test.n $n; cp -r one three; git -C three gc -q; rm -rf one two three
        done
        git init -q /tmp/own; git -C /tmp/own commit -q --allow-empty -m own
        git -C /tmp/own worktree add -q $PWD/own; sleep 0.5; git -C own status -s; rm -r own
        git remote remove origin; git commit -q --allow-empty -m second
    """
    run(jail, script, f"--mount={source}:ro")
    assert git(jail.work, "log", "--format=%s") == "second\nfirst\n"
    assert "include" not in (jail.work / ".git/config").read_text()
    assert jail.changes("--runs").stdout == "No run has changes waiting.\n", jail.messages
