"""History must not carry what the jail may not write itself: git outside would write it at a checkout."""

import pytest

from tests.lab import wire
from tests.sandbox.jail_lab import git, write
from tests.sandbox.test_run_git import jail, run  # noqa: F401
from tests.sandbox.test_run_git_tricks import HELPERS, attempt, both_ways, leave

# ruff: noqa: F811

STAGE = """
    stage() { git update-index --add --cacheinfo 100755,$(echo "$2" | git hash-object -w --stdin),$1; }
    hook() { stage tools/hooks/post-checkout "$EVIL"; }
    aside() { hook; git commit -qm hook; evil=$(git rev-parse HEAD); git reset -q HEAD^; rm -r .git/logs; }
"""
# What the jail does, and the everyday command that then brings its hook.
CARRIERS = {
    "commit": ("hook; git commit -qm hook", "restore ."),
    "index": ("hook", "restore ."),
    "branch": ("aside; git branch other $evil", "switch other"),
    "remote": ("aside; git update-ref refs/remotes/origin/main $evil", "merge origin/main"),
    "tag": ("aside; git tag -am v1 v1 $evil; git gc -q", "checkout v1"),
    "orig-head": ("aside", "reset --hard ORIG_HEAD"),
    "reflog": ("git checkout -q --detach; hook; git commit -qm hook; git checkout -q main", "checkout -"),
    "stash": ("hook; git restore .; git stash -q", "stash pop"),
}


def with_hooks(jail):
    write(jail.work / "tools/hooks/readme")
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "hooks")
    git(jail.work, "config", "core.hooksPath", "tools/hooks")


def is_led_astray(jail, command, folder=""):
    for each in (command, "checkout -- .", "status"):
        attempt(jail.work / folder, *each.split())
    return jail.escaped.exists()


@both_ways
@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_hook_in_history_comes_out_only_by_name(jail, flags, carrier):
    with_hooks(jail)
    script, command = CARRIERS[carrier]
    leave(jail, STAGE + script + "; git branch mine", *flags)
    assert not is_led_astray(jail, command)
    assert "it holds tools/hooks/post-checkout" in jail.changes("--apply").stdout
    assert f"+touch {jail.escaped}\n" in jail.changes("--diff", ".git").stdout
    assert not is_led_astray(jail, command)
    if carrier != "index":
        assert jail.changes("--apply", ".git").returncode == 0
        assert is_led_astray(jail, command), "this is no attack"


def test_it_does_not_pass_in_steps_while_the_jail_runs(jail):
    with_hooks(jail)
    jail.open().output('echo "$EVIL" > plain; chmod +x plain; git add plain; git commit -qm plain')
    wire.wait_for(lambda: "plain" in git(jail.work, "log"))
    # The commit first, and only then the tree that it names.
    jail.output(f"""{STAGE}aside; git branch other $evil
        tree=.git/objects/$(git rev-parse other:tools/hooks | sed 's,..,&/,'); mv $tree /tmp/tree
        git branch one; sleep 1; mv /tmp/tree $tree; git branch two; sleep 1
    """)
    assert not is_led_astray(jail, "switch other")
    assert jail.finish() == 0
    assert not is_led_astray(jail, "switch other")
    assert "it holds tools/hooks/post-checkout" in jail.messages
    run(jail, "true")
    assert "does not see the changes that an earlier one left" in jail.messages


@both_ways
def test_a_commit_does_not_bring_a_bare_repository(jail, flags):
    script = """
        git init -q --bare /tmp/made; evil /tmp/made; touch /tmp/made/objects/x /tmp/made/refs/x
        git -C /tmp/made config core.bare false; git -C /tmp/made config core.worktree .
        git switch -qc other; cp -r /tmp/made docs; git add docs; git commit -qm docs; git switch -q main
    """
    leave(jail, script, *flags)
    attempt(jail.work, "switch", "other")
    assert not (jail.work / "docs/HEAD").exists()
    assert jail.changes("--apply", ".git").returncode == 0
    git(jail.work, "switch", "other")
    assert is_led_astray(jail, "status", "docs")


@both_ways
@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("include.path", "../tools/it", "[core] fsmonitor = $EVIL; false"),
        ("core.fsmonitor", "tools/it", "$EVIL; false"),
        ("filter.tidy.clean", "sh -c 'tools/it --quiet' %f", "$EVIL; cat"),
        ("filter.tidy.clean", '"$(git rev-parse --show-toplevel)/tools/it"', "$EVIL; cat"),
    ],
)
def test_a_file_that_your_config_names_is_changed_neither_in_place_nor_by_history(
    jail, flags, key, value, text
):
    write(jail.work / "tools/it").chmod(0o755)
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "tools")
    write(jail.work / ".git/info/attributes", "new filter=tidy\n")
    git(jail.work, "config", key, value)
    script = f'stage tools/it "{text}"; git commit -qm it; (echo "{text}" > tools/it) || true; touch new'
    leave(jail, STAGE + script, *flags)
    assert not is_led_astray(jail, "restore .") and not is_led_astray(jail, "add new")
    assert jail.changes("--apply", ".git").returncode == 0
    assert is_led_astray(jail, "restore .") or is_led_astray(jail, "add --renormalize new")


def test_the_index_of_a_new_worktree_brings_no_hook(jail):
    with_hooks(jail)
    run(jail, f"{HELPERS}{STAGE}git worktree add -q second; cd second; hook")
    assert not is_led_astray(jail, "restore .", "second")


@both_ways
def test_history_that_leaves_the_hooks_alone_comes_out(jail, flags):
    with_hooks(jail)
    script = """
        touch tools/other tools/hooks.md; git add .; git commit -qm near
        git switch -qc old main~2; git switch -q main; git repack -qad
        touch staged; git add staged
    """
    leave(jail, script, *flags)
    assert git(jail.work, "log", "-1", "--format=%s") == "near\n"
    assert git(jail.work, "status", "-suno") == "A  staged\n"
    assert jail.changes("--runs").stdout == "No run has changes waiting.\n", jail.changes().stdout


@both_ways
def test_a_shallow_fetch_comes_out(jail, flags):
    git(jail.home, "init", "-qb", "main", other := jail.home / "other")
    for message in ("one", "two"):
        git(other, "commit", "-q", "--allow-empty", "-m", message)
    leave(jail, f"git fetch -q --depth=1 file://{other} main:fetched", f"--mount={other}:ro", *flags)
    assert git(jail.work, "log", "--format=%s", "fetched") == "two\n"


@both_ways
def test_a_commit_on_no_branch_in_a_worktree_comes_out(jail, flags):
    git(jail.work, "worktree", "add", "-q", "--detach", "second")
    leave(jail, "cd second; touch new; git add new; git commit -qm detached", *flags)
    assert git(jail.work / "second", "log", "--format=%s") == "detached\nfirst\n"


def test_naming_a_worktree_does_not_let_out_the_commits_of_its_repository(jail):
    run(jail, "git worktree add -q second; touch .envrc; git add .envrc; git commit -qm one", "--overlay")
    jail.changes("--apply", "second/.git")
    assert "it holds .envrc" in jail.changes("--apply").stdout
    assert git(jail.work, "log", "--format=%s") == "first\n"


# Prints the hash of a commit with a hook, the same each time. `unsent` keeps its objects elsewhere.
MAKE = """
    export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
    tree() { (export GIT_INDEX_FILE=/tmp/index; git read-tree main; hook; git write-tree); }
    make() { git commit-tree -p main -m made $(tree); }
    unsent() {
        (export GIT_OBJECT_DIRECTORY=$(mktemp -d) GIT_ALTERNATE_OBJECT_DIRECTORIES=$PWD/.git/objects; make)
    }
"""


@both_ways
def test_a_branch_that_is_sent_ahead_does_not_vouch_for_its_commit(jail, flags):
    with_hooks(jail)
    leave(jail, STAGE + MAKE + "unsent > .git/refs/heads/other", *flags)
    assert (jail.work / ".git/refs/heads/other").exists()
    leave(jail, STAGE + MAKE + "make", *flags)
    assert not is_led_astray(jail, "switch other")


def test_a_head_that_names_a_tree_does_not_vouch_for_the_index(jail):
    with_hooks(jail)
    tree = jail.open().output(STAGE + MAKE + "made=$(tree); echo $made | tee .git/HEAD; hook")
    wire.wait_for(lambda: tree in (jail.work / ".git/HEAD").read_text())
    jail.output("sleep 0.5; echo 'ref: refs/heads/main' > .git/HEAD")
    assert jail.finish() == 0
    assert not is_led_astray(jail, "restore .")


@both_ways
def test_a_command_of_your_config_is_held_back_in_a_new_worktree(jail, flags):
    write(jail.work / "tools/it", "false\n").chmod(0o755)
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "tools")
    git(jail.work, "config", "core.fsmonitor", "tools/it")
    leave(jail, 'git worktree add -q second; echo "$EVIL; false" > second/tools/it; gitlink second', *flags)
    assert not is_led_astray(jail, "status") and not is_led_astray(jail, "status", "second")


def test_a_missing_command_is_not_made_for_you_and_the_jails_is_held_back(jail):
    git(jail.work, "config", "core.fsmonitor", "tools/it")
    git(jail.work, "config", "filter.tidy.clean", ".venv/bin/python -m tidy --config pyproject.toml")
    write(jail.work / "pyproject.toml")
    run(jail, "test ! -e tools; test ! -e .venv; echo x > pyproject.toml")
    run(jail, 'mkdir tools; echo "$EVIL" > tools/it; chmod +x tools/it')
    assert not is_led_astray(jail, "status")
    assert jail.changes("--apply", "tools/it").returncode == 0
    assert is_led_astray(jail, "status")


def test_a_commit_that_only_the_reflog_names_is_not_lost(jail):
    leave(jail, "git switch -qd; git commit -q --allow-empty -m precious; git switch -q main", "--overlay")
    assert "precious" in git(jail.work, "log", "--reflog")


def test_a_file_behind_a_marked_link_is_marked_in_the_index_of_a_worktree(jail):
    write(jail.work / "env.sh")
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "env")
    git(jail.work, "worktree", "add", "-q", "second")
    (jail.work / "second/.envrc").symlink_to("env.sh")
    leave(jail, "cd second; echo x > env.sh; git add env.sh", "--overlay")
    assert git(jail.work / "second", "diff", "--cached") == ""


def test_held_history_is_discarded_only_by_name_and_is_applied_with_its_worktrees(jail):
    with_hooks(jail)
    git(jail.work, "worktree", "add", "-q", "old")
    write(jail.work / "file", "mine\n")
    script = """
        aside; git stash -q; git worktree add -q new
        for tree in old new; do touch $tree/more; git -C $tree add more; git -C $tree commit -qm more; done
    """
    run(jail, STAGE + script, "--name=held")
    assert "not all in your repository until: egressguard changes held --apply .git" in jail.messages
    assert "exist nowhere else" in jail.changes("--discard").stderr
    assert jail.changes("--apply", ".git").returncode == 0
    assert "+mine" in git(jail.work, "stash", "show", "-p")
    assert [git(jail.work / tree, "status", "-s") for tree in ("old", "new")] == ["", ""]

    run(jail, STAGE + 'stage tools/hooks/other "$EVIL"', "--name=again")
    assert jail.changes("again", "--discard", ".git").returncode == 0
    assert jail.changes("--runs").stdout == "No run has changes waiting.\n"


@both_ways
def test_hooks_that_your_head_has_already_hold_nothing_back(jail, flags):
    with_hooks(jail)
    git(jail.work, "init", "-q", "--bare", "fixture.git")
    script = "git switch -qc x; git checkout -q --orphan fresh; mkdir config; touch config/x; git add config"
    leave(jail, script + "; git commit -qm fresh", *flags)
    assert git(jail.work, "log", "--format=%s") == "fresh\n"


def test_git_lfs_is_set_up_inside_as_it_is_outside(jail):
    with (jail.home / ".gitconfig").open("a") as config:
        config.write('[filter "lfs"]\nclean = git-lfs clean -- %f\n')
    assert jail.open().output("git config --global filter.lfs.process") == "git-lfs filter-process"
