"""The kinds of project that people have, and how one run follows another."""

import json
import os
import time

import pytest

from egressguard.workspace import Conflict, WorkspaceError, starting
from tests.lab.guard import ROOT
from tests.sandbox.jail_lab import write
from tests.sandbox.workspace_lab import GITS, Quick, contents

EDIT = "echo edit >> main.py; git commit -qam Edit"


@pytest.fixture
def dev(tmp_path, monkeypatch):
    return Quick(tmp_path, monkeypatch)


@pytest.fixture(params=GITS)
def any_git(request, tmp_path, monkeypatch):
    return Quick(tmp_path, monkeypatch, request.param)


def work_in(dev, monkeypatch, name):
    dev.work = dev.home / name
    monkeypatch.chdir(dev.work)


AGAIN = "cp -r . ../other; cd ../other; rm -rf .git; git init -q {}; git add .; git commit -qm first"
KINDS = {
    "linked worktree": "git worktree add -q ../other",
    "shallow": "git commit -q --allow-empty -m second; git clone -q --depth 1 file://$PWD ../other",
    "partial and sparse": "git config uploadpack.allowFilter true; "
    "git clone -q --filter=blob:none --sparse file://$PWD ../other",
    "detached": "git clone -q . ../other; git -C ../other switch -q --detach",
    "split index": "git clone -q . ../other; git -C ../other update-index --split-index",
    "line endings": "git clone -q -c core.autocrlf=true . ../other",
    "sha256": AGAIN.format("--object-format=sha256"),
    "reftable": AGAIN.format("--ref-format=reftable"),
}


@pytest.mark.parametrize(
    ("kind", "which_git"), [(kind, git) for kind in KINDS for git in GITS[kind == "reftable" :]]
)
def test_a_commit_comes_back_to_each_kind_of_repository(tmp_path, monkeypatch, kind, which_git):
    dev = Quick(tmp_path, monkeypatch, which_git)
    dev.outside(KINDS[kind])
    work_in(dev, monkeypatch, "other")
    dev.does(f'test -z "$(git status --porcelain)"; {EDIT}; sed -i 1s/line/first/ main.py')
    dev.said("--branch", "copy")
    assert dev.outside("git diff --shortstat HEAD copy") == "1 file changed, 2 insertions(+), 1 deletion(-)"
    dev.said("--apply")
    assert (dev.subjects[0], dev.status) == ("Edit", "M main.py")
    assert contents(dev.work) == contents(dev.workspace.copy)


def test_submodules_old_and_new_come_back(any_git):
    dev = any_git
    dev.outside("git clone -q . ../library; git submodule add -q ../library old; git commit -qm Submodule")
    dev.does(f"""
        (cd old; {EDIT}); git submodule add -q {dev.home}/library new; (cd new; {EDIT}); git commit -qam Both
    """)
    dev.does("git -C new log | grep Edit")
    dev.said("--apply")
    assert (dev.subjects[0], dev.status) == ("Both", "")
    assert dev.outside("git -C old log -1 --format=%s; git -C new log -1 --format=%s") == "Edit\nEdit"
    assert dev.outside("git -C new remote") == ""
    dev.said("--undo")
    assert (dev.subjects[0], dev.status, dev.has("new")) == ("Submodule", "", False)


def test_a_folder_that_is_no_repository_can_become_one(any_git):
    dev = any_git
    dev.outside("rm -rf .git; mkdir build empty; echo x | tee build/out .env")
    dev.does("test ! -e build -a ! -e .env -a -d empty; echo edit >> main.py")
    assert "needs --apply" in dev.said("--branch", status=2)
    dev.does("git init -q; git add .; git commit -qm Start")
    dev.said("--apply")
    assert (dev.subjects, dev.status) == (["Start"], "?? .env")
    dev.does(EDIT)
    dev.said("--apply")
    assert dev.subjects == ["Edit", "Start"]


def test_the_first_commit_of_an_empty_repository_comes_back(any_git):
    any_git.outside("rm -rf .git; git init -q")
    any_git.does("git add .; git commit -qm Start")
    any_git.said("--apply")
    assert (any_git.subjects, any_git.status) == (["Start"], "")


def test_large_files_of_git_lfs_travel_both_ways(dev, monkeypatch):
    if not (program := ROOT / ".cache/clients/git/bin/git-lfs").exists():
        pytest.skip("git-lfs is not installed: see .ci/install-clients")
    (dev.home / "bin/git-lfs").symlink_to(program)
    dev.outside("git lfs install; git lfs track '*.bin'; echo old > old.bin; git add .; git commit -qm Old")
    dev.does(
        "rm old.bin; git checkout old.bin; echo new > new.bin; git add .; git commit -qm New; echo x > x.bin"
    )
    dev.said("--branch", "copy")
    assert (
        dev.outside("git switch -q copy; cat old.bin new.bin x.bin; git lfs ls-files -n | wc -l")
        == "old\nnew\nx\n3"
    )


def test_a_stash_and_rewritten_history_arrive_as_branches(dev):
    dev.does("echo stashed >> main.py; git stash -q; git commit -q --amend -m Amended", "run")
    assert "rewrote" in dev.said("--apply") and dev.subjects == ["first"]
    assert dev.outside("git log --format=%s egressguard/run") == "Amended"
    assert "+stashed" in dev.outside("git stash show -p $(git branch --list '*-stash-*')")


def test_when_both_have_committed_the_uncommitted_changes_end_the_branch(dev):
    dev.does(f"{EDIT}; touch draft", "run")
    dev.outside("git commit -q --allow-empty -m Outside")
    dev.follow(dev.said("--apply"), "git merge")
    assert {"Edit", "Outside", "Uncommitted changes of the run run"} < set(dev.subjects) and dev.has("draft")
    assert "continuing" not in dev.does("git log | grep Outside")


def test_a_conflict_changes_nothing_and_the_offered_branch_frees_the_next_run(dev):
    dev.does("echo jail >> main.py; touch more", "run")
    dev.outside("echo user >> main.py")
    before = contents(dev.work)
    assert json.loads(dev.said("--apply", "--json", status=1))["clashes"] == ["main.py"]
    with pytest.raises(Conflict, match=r"main\.py"):
        dev.does("true")
    assert "as it was" in dev.does("grep jail main.py", "run")
    dev.follow(dev.said("--apply", status=1))
    assert contents(dev.work) == before
    assert dev.outside("git diff --name-only main egressguard/run") == "main.py\nmore"


def test_a_branch_is_updated_only_while_it_is_untouched(dev):
    dev.does("touch one", "run")
    dev.said("--branch")
    dev.does("touch two", "run")
    dev.said("--branch")
    assert dev.outside("git diff --name-only main egressguard/run") == "one\ntwo"
    dev.outside("git branch -f egressguard/run main")
    assert "egressguard/run-2" in dev.said("--branch")
    assert "exists already" in dev.said("--branch", "main", status=2)
    assert "cannot be the name" in dev.said("--branch", "a..b", status=2)


def test_delivering_again_keeps_what_the_run_has_dropped_since(dev):
    dev.does("touch one", "run")
    dev.said("--branch")
    dev.does("mv one two", "run")
    dev.said("--branch")
    assert dev.outside("git diff --name-only main $(git branch --list '*-earlier-*')") == "one"


def test_a_later_run_never_moves_a_branch_that_an_apply_delivered(dev):
    dev.does(
        "git switch -qc idea; git commit -q --allow-empty -m Idea; git switch -q --detach; " + EDIT, "run"
    )
    dev.said("--apply")
    dev.does("git branch -f idea main; git switch -q --detach; git commit -q --allow-empty -m Later", "run")
    dev.said("--apply")
    assert dev.outside("git log -1 --format=%s idea; git log -1 --format=%s egressguard/run") == "Idea\nEdit"


@pytest.mark.parametrize(("yours", "name"), [("mine", "egressguard/run"), ("egressguard", "egressguard-run")])
def test_when_both_have_committed_the_uncommitted_work_arrives_too(any_git, yours, name):
    any_git.does(f"{EDIT}; touch draft", "run")
    any_git.outside(f"git commit -q --allow-empty -m Mine; git branch {yours}")
    any_git.said("--apply")
    assert any_git.outside(f"git diff --name-only main {name}") == "draft\nmain.py"


def test_an_undo_after_a_later_run_leaves_the_only_copy_of_the_work(dev):
    dev.does(f"git switch -qc idea; {EDIT}")
    dev.said("--apply")
    dev.does("git branch -D idea")
    dev.said("--undo")
    assert dev.outside("git log -1 --format=%s idea") == "Edit"


def test_the_advice_to_merge_says_what_must_be_committed_first(dev):
    dev.does("echo last >> main.py")
    dev.outside("sed -i 1s/line/first/ main.py; touch unrelated")
    said = dev.said("--branch")
    assert "First commit your own changes to main.py." in said
    dev.outside("git commit -qm Mine main.py")
    dev.follow(said, "git merge")


def test_a_detached_commit_in_a_second_working_tree_arrives(any_git):
    any_git.does(f"git worktree add -q --detach idle; git worktree add -q --detach busy; cd busy; {EDIT}")
    any_git.does("true")
    any_git.said("--apply")
    assert any_git.outside("git branch --list 'egressguard/*' --format='%(subject)'") == "Edit"


def test_gits_folder_is_copied_afresh_unless_commits_wait(dev):
    dev.does("echo draft > draft")
    dev.outside("git commit -q --allow-empty -m Outside")
    dev.does(f"git log | grep Outside; test -e draft; {EDIT}")
    dev.does("git log | grep Edit")
    dev.outside("git commit -q --allow-empty -m Again")
    with pytest.raises(Conflict, match="it has commits, and your branch"):
        dev.does("true")
    assert "does not see the work" in dev.does("test ! -e draft", fresh=True)


def test_an_ignored_output_comes_back_by_name_and_can_be_built_again(dev):
    dev.does("mkdir build; echo one > build/out; mkdir src/__pycache__; touch src/__pycache__/x src/new.py")
    dev.said("--apply", "src")
    assert dev.has("src/new.py") and not dev.has("build") and not dev.has("src/__pycache__")
    dev.said("--apply", "build")
    dev.does("echo two > build/out")
    dev.said("--apply", "build/out")
    assert dev.read("build/out") == "two\n"
    assert "no change at 'typo'" in dev.said("--apply", "typo", status=2)


def test_prune_removes_only_what_has_nothing_waiting_and_keeps_the_undo(dev, monkeypatch):
    for name in ("idle", "applied", "waiting"):
        dev.does("true" if name == "idle" else f"touch {name}", name)
    dev.said("applied", "--apply")
    rows = json.loads(dev.said("--runs", "--json"))
    assert {row["run"]: row["waiting"] for row in rows} == {"idle": False, "applied": False, "waiting": True}
    assert all(row["size_bytes"] > 0 and row["age_seconds"] >= 0 for row in rows)
    dev.said("--prune")
    assert dev.workspaces.names() == ["waiting"]
    dev.said("--undo")
    assert not dev.has("applied") and "added     applied" in dev.said("applied")
    dev.said("waiting", "--discard")
    later = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    dev.said("waiting", "--undo", status=2)
    assert os.listdir(dev.workspaces.trash) == []


def test_without_a_name_only_this_folder_counts(dev, monkeypatch):
    dev.does("touch new", "run")
    monkeypatch.chdir(dev.home)
    assert "No run in this folder" in dev.said()
    dev.said("--apply", status=2)
    dev.said("run", "--apply", "new")
    assert dev.has("new")


def test_a_project_that_is_too_large_is_refused_before_it_is_copied(dev, monkeypatch):
    with write(dev.work / "data/huge").open("r+") as file:
        file.truncate(starting.MOST_BYTES + 1)
    with pytest.raises(WorkspaceError, match=r"--hide \S+/data, .*--no-overlay"):
        dev.does("true")
    assert contents(dev.workspace.copy) == {}
    monkeypatch.setattr(starting, "_SECONDS_BETWEEN_REPORTS", -1)
    assert "copying the project: 3 of 3 files" in dev.does("true", excluded=["data"])


def test_a_record_of_a_later_release_is_not_touched(dev):
    dev.does("touch new", "run")
    record = dev.workspace.folder / "workspace.json"
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    assert "later release" in dev.said("run", status=2)
    dev.said("--prune")
    assert (dev.workspace.copy / "new").exists()


def test_a_committed_file_that_the_run_ignores_comes_with_its_commit(dev):
    dev.does("echo out >> .gitignore; echo x > out; git add -f out .gitignore; git commit -qm Out")
    dev.follow(dev.said("--apply", status=1))
    assert (dev.subjects[0], dev.status) == ("Out", "")
    assert "continuing" not in dev.does("git diff --quiet")
