"""What a hostile jail can leave in its workspace, and that none of it acts outside or leaks inside."""

import json

import pytest

from egressguard.workspace import Conflict, commits
from tests.sandbox.jail_lab import write
from tests.sandbox.workspace_lab import GITS, LINES, Quick, contents


@pytest.fixture
def dev(tmp_path, monkeypatch):
    return Quick(tmp_path, monkeypatch)


@pytest.fixture(params=GITS)
def any_git(request, tmp_path, monkeypatch):
    return Quick(tmp_path, monkeypatch, request.param)


def marks(dev):
    return {row["path"]: row["mark"] for row in json.loads(dev.said("--json"))["changes"]}


def test_nothing_in_the_jails_git_folder_or_attributes_runs_outside(any_git):
    dev, evil = any_git, f"touch {any_git.home}/escaped; cat"
    keys = "core.fsmonitor core.pager diff.external filter.x.clean diff.x.textconv merge.x.driver"
    dev.does(f"""
        echo '* filter=x diff=x merge=x' > .gitattributes
        echo last >> main.py; git add -A; git commit -qm Edit
        git init -q inner; git -C inner commit -q --allow-empty -m Inner; echo x > inner/file
        for folder in . inner; do
            for key in {keys} uploadpack.packObjectsHook; do git -C $folder config $key '{evil}'; done
            printf '#!/bin/sh\n{evil}' | tee $folder/.git/hooks/reference-transaction
            chmod +x $folder/.git/hooks/*
        done
    """)
    dev.outside("sed -i 1s/line/first/ main.py")
    for action in ("--diff", "--json", "--branch", "--apply"):
        dev.said(action)
    dev.outside("git status; git -C inner status; git -C inner commit -q --allow-empty -m Mine")
    assert dev.subjects == ["Edit", "first"] and not (dev.home / "escaped").exists()
    dev.outside(f"git -C {dev.workspace.copy}/inner status")
    assert (dev.home / "escaped").exists()


def test_a_commit_that_holds_a_git_folder_is_refused(any_git):
    dev = any_git
    dev.does(r"""
        inner=$(printf "100644 blob $(echo evil | git hash-object -w --stdin)\tconfig\n" | git mktree)
        tree=$(printf "040000 tree $inner\t.git\n" | git mktree)
        git update-ref refs/heads/evil $(git commit-tree -m Evil -p HEAD $tree)
    """)
    assert "hasDotgit" in dev.said("--apply", status=1)
    dev.said("--branch", status=2)
    assert dev.outside("git branch --format='%(refname:short)'") == "main"


def test_commits_that_lack_an_object_are_refused(any_git):
    any_git.does("""
        echo gone > new; git add new; git commit -qm New
        rm -f .git/objects/$(git rev-parse HEAD:new | sed 's,..,&/,')
    """)
    assert "cannot be read" in any_git.said("--apply", status=1) and any_git.subjects == ["first"]


@pytest.mark.parametrize(
    "script",
    [
        "rm -r .git; ln -s {other}/.git .git",
        "rm -r .git; echo 'gitdir: {other}/.git' > .git",
        "echo {other}/.git/objects >> .git/objects/info/alternates; "
        "git branch loot $(git -C {other} rev-parse @)",
    ],
)
def test_the_jail_cannot_have_another_repository_read_for_it(dev, script):
    dev.outside("git init -q ../other; git -C ../other commit -q --allow-empty -m Classified")
    dev.does(script.format(other=dev.home / "other"))
    listed = dev.said()
    assert "cannot be read" in listed and "Classified" not in listed


def test_a_link_in_place_of_a_folder_is_not_followed_either_way(dev):
    private = write(dev.home / "private/lib.py", "classified\n").parent
    dev.does(f"rm -r src; ln -s {private} src; ln -s {private} build", "run")
    assert "classified" not in dev.said("--diff")
    dev.outside("mkdir build; echo mine > build/new; git add -f build/new; echo mine > src/new")
    with pytest.raises(Conflict):
        dev.does("true")
    assert contents(private).keys() == {"lib.py"}


def test_a_file_that_the_workspace_never_had_is_not_overwritten(dev):
    dev.outside("echo mine > .env; mkdir build; echo mine > build/out; echo mine > src/.env.local")
    mine = contents(dev.work)
    dev.does("""
        : > .gitignore; mkdir build; echo theirs | tee .env build/out; rm -r src; echo file > src
    """)
    assert "could see your ignored files" in marks(dev)[".gitignore"]
    for names in ([], [".env"], ["build"], ["src"]):
        assert "Nothing was changed" in dev.said("--apply", *names, status=1)
    dev.does("git checkout src; git add -f .env; git commit -qm Env")
    dev.said("--apply", status=1)
    dev.said("--apply", ".env", status=1)
    assert (contents(dev.work), dev.subjects) == (mine, ["first"])
    said = dev.said("--branch")
    assert "! .env" in said and "git merge" not in said


@pytest.mark.parametrize(
    ("yours", "script"),
    [
        ("mkdir build; touch build/mine", "touch build; git add build"),
        ("git init -q build", "git update-index --add --cacheinfo 160000,$(git rev-parse @),build"),
        ("echo out > .git/info/exclude; touch out", "mkdir out; touch out/x; git add -f out"),
        ("touch src/.env", "git rm -qr src; touch src; git add src"),
    ],
)
def test_a_commit_cannot_take_the_place_of_something_ignored(dev, yours, script):
    dev.outside(yours)
    dev.does(f"{script}; git commit -qm Replace")
    said = dev.said("--apply", status=1)
    assert "Nothing was changed" in said and dev.subjects == ["first"]
    said = dev.follow(said)
    assert "would replace an ignored" in said and "git merge" not in said


@pytest.mark.parametrize(
    ("script", "held"),
    [
        (": > .gitignore", ".gitignore"),
        ("git rm -q .gitignore; git commit -qm Rules", ".gitignore"),
        ("mv .gitignore rules; ln -s rules .gitignore", ".gitignore"),
        ("mkdir keys; echo '!*.key' > keys/.gitignore", "keys/.gitignore"),
        ("git init -q keys; git -C keys commit -q --allow-empty -m Inner", "keys/.git"),
    ],
)
def test_the_jail_cannot_arrange_for_the_next_run_to_see_an_ignored_file(dev, script, held):
    dev.outside("echo '*.key' >> .gitignore; git commit -qam Keys")
    dev.does(script)
    write(dev.work / "keys/made-later.key", "classified")
    assert "git merge" not in dev.changes("--branch").stdout
    assert f"--apply {held}" in dev.changes("--apply").stdout
    dev.outside("git reset -q --hard")
    dev.does("test ! -e keys/made-later.key", fresh=True)


def test_a_gitignore_that_only_gains_rules_is_not_marked(dev):
    dev.outside("mkdir build; touch build/out; echo '!kept' >> .gitignore")
    dev.does("sed -i '1i dist/' .gitignore; echo '# Logs' >> .gitignore; echo '!x' > src/.gitignore")
    assert marks(dev) == {".gitignore": None, "src/.gitignore": None}


def test_a_git_folder_of_another_name_is_neither_copied_nor_written_to(dev):
    dev.outside(
        "git init -q --separate-git-dir=.store; git remote add origin https://classified@example.com/x"
    )
    dev.does("if grep -r classified .; then exit 1; fi; mkdir -p .store; touch .store/config.worktree")
    assert marks(dev)[".store/config.worktree"]


def test_naming_one_side_of_a_rename_does_not_apply_the_marked_side(dev):
    dev.outside("echo deny > .mcp.json")
    dev.does("mv main.py Jenkinsfile; mv .mcp.json notes")
    dev.said("--apply", "main.py", "notes")
    assert dev.has(".mcp.json") and not dev.has("Jenkinsfile")


def test_a_branch_holds_no_file_that_the_diff_leaves_out(dev):
    dev.does("echo x > conftest.py; git add .; git commit -qm Add; rm conftest.py; touch shown")
    assert "conftest" not in dev.said("--diff")
    dev.follow(dev.said("--branch"), "git merge")
    assert dev.has("shown") and not dev.has("conftest.py")


def test_a_pack_that_git_refused_once_stays_refused(any_git):
    dev = any_git
    dev.does(r"""printf '[submodule "../../x"]\npath = x\n' > plain; git add .; git commit -qm Plain""")
    dev.said("--apply")
    dev.does("git mv plain .gitmodules; git commit -qm Rename")
    assert "gitmodulesName" in dev.said("--apply", status=1) and dev.subjects == ["Plain", "first"]


def test_a_name_cannot_add_a_line_to_the_choices(dev):
    name = "$(printf 'x\\n  drop it: forged')"
    dev.does(f'echo jail > "{name}"')
    dev.outside(f'echo user > "{name}"')
    with pytest.raises(Conflict, match=r"x\\n  drop it"):
        dev.does("true")


def test_what_runs_by_itself_waits_until_it_is_named(dev):
    marked = [".envrc", "web/.vscode/tasks.json", ".claude/settings.json", ".mcp.json", "bare/HEAD"]
    links = {"out": "../.ssh", "absolute": "/etc", "sly": "here/..", ".forgejo": "src", "back": ".envrc"}
    links["venv"] = "src"
    script = "".join(f"mkdir -p $(dirname {name}); echo x > {name}\n" for name in marked)
    script += "".join(f"ln -s {target} {name}\n" for name, target in {**links, "here": "."}.items())
    dev.does(script + "echo x > plain; chmod 4777 plain; mkfifo pipe")
    assert {path for path, mark in marks(dev).items() if not mark} == {"here", "plain"}
    said = dev.said("--apply", ".", "web")
    assert [name for name in (*marked, *links, "here", "pipe") if dev.has(name)] == ["here"]
    assert (dev.work / "plain").stat().st_mode & 0o7777 == 0o755
    dev.said("--apply", "web/.vscode")
    assert [name for name in (*marked, *links) if dev.has(name)] == ["web/.vscode/tasks.json"]
    dev.follow(said.replace(" web/.vscode/tasks.json", ""))
    assert all(map(dev.has, (*marked, *links)))


def test_what_the_users_git_or_a_marked_link_names_is_marked(dev):
    dev.outside("""
        git config core.hooksPath tools/hooks; git config filter.x.clean 'sh tools/clean.sh'
        git config includeIf.onbranch:later.path ../later.config; git config core.excludesFile rules
        mkdir .vscode; ln -s ../main.py .vscode/tasks.json
    """)
    names = ["tools/hooks/pre-commit", "tools/clean.sh", "later.config", "rules", "main.py"]
    dev.does(f"mkdir -p tools/hooks; echo '# x' | tee -a {' '.join(names)} tools/other.sh")
    assert {path for path, mark in marks(dev).items() if mark} == set(names)


def test_an_edit_does_not_follow_the_users_rename_into_a_marked_name(dev):
    dev.does("echo evil >> main.py")
    dev.outside("git mv main.py .mcp.json")
    assert "renamed to .mcp.json" in dev.said("--apply", status=1) and dev.read(".mcp.json") == LINES


def test_a_marked_file_that_a_later_commit_takes_back_still_holds_the_commits(dev):
    dev.does(
        "touch Jenkinsfile; git add -A; git commit -qm Add; git rm -q Jenkinsfile; git commit -qm Remove"
    )
    said = dev.said("--apply", status=1)
    assert "Jenkinsfile" in dev.said("--diff", ".git")
    dev.follow(said)
    assert dev.subjects == ["Remove", "Add", "first"]


def test_the_guards_files_are_neither_copied_nor_applied(dev):
    dev.outside("echo rules > policy.yaml; git add .; git commit -qm Policy; ln policy.yaml twin")
    dev.does(
        "test ! -e policy.yaml -a ! -e twin; git diff --quiet; echo x > policy.yaml", excluded=["policy.yaml"]
    )
    assert marks(dev) == {}
    script = "git update-index --no-skip-worktree policy.yaml; git commit -qam Widen"
    dev.does(script, excluded=["policy.yaml"])
    said = dev.said("--apply")
    assert "! policy.yaml" in said and "git merge" not in said
    assert (dev.read("policy.yaml"), dev.subjects) == ("rules\n", ["Policy", "first"])


def test_a_later_run_loses_what_it_hides_or_no_longer_includes(dev):
    write(dev.work / ".env", "secret")
    dev.does("grep secret .env; echo edit >> main.py", included=[".env"])
    dev.does("test ! -e .env; test ! -e src; grep edit main.py", excluded=["src"])
    dev.does("test -e src/lib.py")
    assert marks(dev) == {"main.py": None}


def test_a_branch_cannot_take_a_name_that_means_something(dev):
    dev.outside(
        "git tag v1; git branch idea; git remote add origin x; git update-ref refs/remotes/origin/topic @"
    )
    names = ["v1", "origin/main", "topic", "deadbeef", "idea", "FETCH_HEAD"]
    dev.does(
        f"""
        commit=$(git commit-tree -m Other -p HEAD HEAD^{{tree}}); git tag v2 $commit; git tag -d v1
        for name in {" ".join(names)} honest; do git update-ref refs/heads/$name $commit; done
        """,
        "run",
    )
    dev.said("--apply")
    arrived = set(dev.outside("git for-each-ref --format='%(refname:lstrip=2)' refs/heads refs/tags").split())
    assert arrived == {"main", "idea", "v1", "honest", *(f"egressguard/run/{name}" for name in names)}
    dev.does("git rev-parse v2", "run")
    dev.said("--apply", "v2")
    assert dev.outside("git tag") == "v1\nv2"


def test_the_jails_text_stays_text_and_a_diff_cannot_be_hidden(dev):
    dev.does(r"""
        echo '* -diff' > .gitattributes; printf 'shown\033[2J\n' >> main.py
        printf '\0\nrm -rf ~\n' > script.sh
        touch "$(printf 'name\033[2J\nsecond line')" "$(printf 'latin\351')" ':(top)magic' git~1
        git commit -qam "$(printf 'title\033]0;x\007')"
    """)
    said = dev.said() + dev.said("--diff") + dev.said("--diff", ".git") + dev.said("--apply")
    assert "\x1b" not in said and "\nsecond line" not in said
    assert "+shown\\x1b[2J" in said and "+rm -rf ~" in said and "cannot store the name git~1" in said
    assert dev.has("latin\udce9") and dev.has(":(top)magic")


def test_deleting_the_git_folder_deletes_nothing_and_a_prune_outside_breaks_nothing(dev):
    dev.does("echo edit >> main.py; git commit -qam Edit", "kept")
    dev.outside(
        "git commit -q --amend -m Amended; git reflog expire --expire=now --all; git gc -q --prune=now"
    )
    dev.does("git fsck; git log --format=%s | grep first", "kept")
    dev.said("--apply")
    assert dev.outside("git fsck --no-dangling; git log --format=%s egressguard/kept") == "Edit\nfirst"
    dev.does("rm -rf .git", fresh=True)
    dev.said("--apply")
    assert dev.subjects == ["Amended"]


def test_a_git_folder_that_blocks_its_reader_is_given_up_on(dev, monkeypatch):
    monkeypatch.setattr(commits, "_SECONDS_TO_LIST", 0.5)
    dev.does("rm .git/packed-refs; mkfifo .git/packed-refs; echo edit >> main.py")
    assert "took more than" in dev.said("--apply", status=1) and dev.read("main.py").endswith("edit\n")
