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
        ("filter.tidy.clean", "sh -e 'tools/it' %f", "$EVIL; cat"),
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
