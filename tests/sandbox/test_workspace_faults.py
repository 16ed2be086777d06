"""Each way in which release 0.2 lost work or ran the jail's code, as an ordinary user on two gits."""

import json
import time

import pytest

from tests.sandbox.jail_lab import write
from tests.sandbox.workspace_lab import GITS, LINES, Developer, contents


@pytest.fixture(params=GITS)
def dev(request, lab, tmp_path):
    with Developer(tmp_path, request.param, "code/project") as dev:
        yield dev


def test_a_plain_run_cannot_wipe_unsaved_work(dev):
    dev.outside("git branch idea; echo unsaved >> main.py; echo new > notes; mkdir build; echo out > build/a")
    before, wipe = contents(dev.work), "git reset -q --hard; git clean -qfdx; git branch -D idea"
    dev.does(wipe)
    assert contents(dev.work) == before
    dev.said("--apply")
    assert dev.outside("git branch --list idea") and dev.has("build/a") and not dev.has("notes")
    dev.said("--undo")
    assert contents(dev.work) == before
    # The same command does wipe the folder when it is given the real one.
    dev.does(wipe, "--no-overlay", "--mount=.git")
    assert not dev.outside("git branch --list idea") and not dev.has("build/a")


def test_a_plain_run_plants_no_code(dev):
    write(dev.work / "check.sh", "true\n")
    write(dev.work / ".git/hooks/pre-commit", "#!/bin/sh\nsh check.sh\n").chmod(0o755)
    payload = f"touch {dev.home}/escaped"
    dev.does(f"""
        echo '{payload}' | tee check.sh .envrc
        cp -r .git src/.git; git -C src config core.fsmonitor '{payload}'
        git config core.fsmonitor '{payload}'
    """)
    dev.said()
    dev.outside("git commit -q --allow-empty -m next; git -C src status")
    assert not dev.has(".envrc") and not dev.has("src/.git") and not (dev.home / "escaped").exists()
    # Not even an apply of all that is unmarked brings the jail's repository or its .envrc.
    dev.said("--apply", status=1)
    dev.outside("git status; git -C src status")
    assert not dev.has(".envrc") and not dev.has("src/.git") and not (dev.home / "escaped").exists()
    dev.outside("git commit -q --allow-empty -m 'with the applied script'")
    assert (dev.home / "escaped").exists()


def test_a_repository_that_the_user_makes_during_a_run_is_theirs(dev):
    dev.open().output("echo edit >> main.py")
    dev.outside("git clone -q . mine; echo '#!/bin/sh' > mine/.git/hooks/pre-push; git -C mine status")
    assert dev.finish() == 0
    dev.said("--discard")
    assert dev.outside("git -C mine log --format=%s") == "first" and dev.has("mine/.git/hooks/pre-push")


def test_commits_that_change_a_workflow_wait_and_the_printed_command_takes_them(dev):
    dev.does("""
        mkdir -p .github/workflows; echo job > .github/workflows/ci.yml; echo edit >> main.py
        git add -A; git commit -qm 'Add CI'
    """)
    said = dev.said("--apply", status=1)
    assert "--discard" not in said and dev.subjects == ["first"] and not dev.has(".github")
    dev.said("--apply", ".git", status=1)
    dev.follow(said.splitlines()[-1])
    assert (dev.subjects, dev.status, dev.read(".github/workflows/ci.yml")) == (
        ["Add CI", "first"],
        "",
        "job\n",
    )


def test_discard_typed_twice_leaves_an_older_run_alone(dev):
    dev.does("echo older > older", "--name=older")
    dev.does("echo newer > newer; git add newer; git commit -qm 'Newer work'", "--fresh")
    assert "Newer work" in dev.said("--discard")
    assert "name it" in dev.said("--discard", status=2)
    assert "added     older" in dev.said("older")
    dev.said("--undo")
    dev.said("--apply")
    assert dev.subjects == ["Newer work", "first"]


def test_a_worktree_beside_the_project_fails_and_one_in_tmp_is_told_of(dev):
    said = dev.does("""
        if git worktree add ../wt || touch ../other || mkdir /other; then exit 1; fi
        touch ~/fine /tmp/fine; git worktree add -q /tmp/wt2
        git -C /tmp/wt2 commit -qm 'In tmp' --allow-empty
    """)
    assert "Read-only file system" in said and "/tmp/wt2 was temporary" in said
    dev.said("--apply")
    assert dev.outside("git log -1 --format=%s wt2") == "In tmp"


def test_an_applied_file_is_newer_than_the_users_last_build(dev):
    write(dev.work / "Makefile", "build/program: main.py\n\tmkdir -p build; cp main.py $@\n")
    dev.does("echo new > main.py")
    dev.outside("make -s")
    time.sleep(0.02)
    dev.said("--apply")
    assert dev.outside("make -s; cat build/program") == "new"


def test_the_users_next_commit_does_not_revert_the_jails(dev):
    dev.does("echo last >> main.py; git commit -qam 'By the jail'")
    dev.outside("sed -i 1s/line/first/ main.py")
    dev.said("--apply")
    dev.outside("git commit -qam 'By the user'")
    assert dev.subjects == ["By the user", "By the jail", "first"]
    assert dev.outside("git show HEAD:main.py") == LINES.replace("line", "first", 1) + "last"


def test_three_runs_on_three_branches_arrive_as_branches(dev):
    before = contents(dev.work)
    for name in ("one", "two", "three"):
        dev.does(f"git switch -qc {name}; touch {name}; git add .; git commit -qm {name}", f"--name={name}")
    said = [dev.said(name, "--apply") for name in ("one", "two", "three")]
    assert (dev.outside("git branch --show-current"), dev.status, contents(dev.work)) == ("main", "", before)
    assert dev.outside("git log --format=%s two") == "two\nfirst"
    dev.follow(said[2], "git merge")
    assert dev.subjects == ["three", "first"]


def test_a_second_run_under_a_profile_continues_the_first_and_sees_the_users_edits(dev):
    dev.does("echo one >> main.py; git commit -qam One; echo draft > draft", "--profile=claude")
    dev.outside("sed -i 1s/line/first/ main.py")
    script = "grep one main.py; grep first main.py; test -e draft; git log --format=%s | grep One"
    assert "continuing the work" in dev.does(script, "--profile=claude")


def test_a_switch_of_branch_outside_does_not_reach_the_jails_commit(dev):
    dev.outside("git switch -qc other; echo other > src/lib.py; git commit -qam Other; git switch -q main")
    dev.open().output("true")
    dev.outside("git switch -q other")
    dev.output("echo edit >> main.py; git commit -qam Edit")
    assert dev.finish() == 0
    before = contents(dev.work)
    assert "You have switched branch" in dev.said("--apply")
    branch = dev.outside("git branch --list --format='%(refname)' 'egressguard/*'")
    assert dev.outside(f"git diff --name-only main {branch}") == "main.py"
    assert (dev.outside("git log --format=%s main"), contents(dev.work)) == ("first", before)


def test_a_run_from_a_subfolder_gets_the_whole_tree_as_a_copy(dev):
    top, dev.work = dev.work, dev.work / "src"
    said = dev.does("test -e lib.py; echo edit >> ../main.py; git commit -qam Edit", f"--mount={top}")
    assert f"a copy of all of {top}" in said and (top / "main.py").read_text() == LINES
    dev.said("--apply")
    assert dev.subjects == ["Edit", "first"]


def test_one_edited_line_is_one_change_whatever_tools_leave_behind(dev):
    write(dev.work / ".venv/lib/old.py", "old\n")
    dev.does("""
        grep old .venv/lib/old.py; mkdir .venv/lib/new __pycache__ .pytest_cache
        echo '*' > .pytest_cache/.gitignore
        for n in $(seq 100); do echo $n | tee .venv/lib/new/$n.py __pycache__/$n.pyc .pytest_cache/$n; done
        echo edit >> main.py; git commit -qam 'Say why the line is there'
    """)
    listed = dev.said()
    assert "1 commit and 1 change" in listed and "Say why the line is there" in listed and ": 301." in listed
    assert len(dev.said("--diff").splitlines()) == 9
    assert not dev.has(".venv/lib/new")


def test_a_bare_apply_brings_no_program_into_the_venv_and_no_remote(dev):
    write(dev.work / ".venv/bin/activate")
    dev.does("""
        mkdir -p venv/bin; touch .venv/bin/ls venv/bin/ls; chmod +x .venv/bin/ls venv/bin/ls
        git remote add planted https://jail.test/x; git config alias.st '!false'; echo edit >> main.py
    """)
    config = dev.read(".git/config")
    dev.said("--apply")
    assert dev.read("main.py").endswith("edit\n") and dev.read(".git/config") == config
    assert not dev.has(".venv/bin/ls") and not dev.has("venv/bin/ls")


def test_tokens_and_ignored_files_are_absent(dev):
    dev.outside("""
        git init -q nested; git -C nested commit -q --allow-empty -m nested
        for folder in . nested; do
            git -C $folder remote add origin https://me:hunter2@git.test/a.git
            git -C $folder remote add second 'https://hunter2@git.test/b.git?key=hunter2'
            git -C $folder config http.extraHeader 'Authorization: hunter2'
            git -C $folder config credential.helper '!echo password=hunter2'
            git -C $folder config url.https://hunter2@git.test/.insteadOf https://git.test/
            echo hunter2 | tee $folder/.env $folder/.env.local $folder/.git/hooks/post-commit
        done
        mkdir build; echo hunter2 > build/key
    """)
    search = "grep -rls hunter2 ~ /run/egressguard-git || true"
    dev.open()
    assert dev.output(search) == ""
    assert dev.output("git -C nested remote get-url origin") == "https://git.test/a.git"
    assert dev.finish() == 0
    assert f"{dev.work}/.git/config" in dev.open("--no-overlay").output(search)


def test_the_users_global_ignore_file_holds_inside(dev):
    write(dev.home / "ignored", ".env\n*.key\n")
    dev.outside("git config --global core.excludesFile ~/ignored; echo mine | tee .env mine.key")
    dev.does("test ! -e mine.key; touch new.key code.py; git add -A; git commit -qm All", "--include=.env")
    dev.said("--apply")
    assert dev.outside("git show --name-only --format=") == "code.py" and not dev.has("new.key")


def test_unsigned_commits_are_told_of_and_a_reference_clone_works(dev):
    dev.outside("git clone -q --reference . file://$PWD ../clone; git -C ../clone config commit.gpgsign true")
    dev.work = dev.work.with_name("clone")
    assert "unsigned" in dev.does("git log; echo edit >> main.py; git commit -qam Edit")
    dev.said("--apply")
    assert dev.subjects == ["Edit", "first"] and dev.outside("git fsck --no-dangling") == ""


def test_a_folder_can_be_renamed_and_an_edit_outside_follows_it(dev):
    dev.does("git mv src lib; git commit -qm Rename")
    dev.outside("echo outside >> src/lib.py")
    assert "renamed   src/lib.py -> lib/lib.py" in dev.said()
    rows = {row["path"]: row["status"] for row in json.loads(dev.said("--json"))["changes"]}
    assert rows == {".git": "modified", "src/lib.py": "deleted", "lib/lib.py": "added"}
    dev.said("--apply")
    assert (
        dev.read("lib/lib.py").endswith("outside\n") and dev.status == "M lib/lib.py" and not dev.has("src")
    )
