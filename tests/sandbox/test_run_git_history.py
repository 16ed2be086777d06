"""History must not carry what the jail may not write itself: git outside would write it at a checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from egressguard.guest.layer.git import tables
from tests.lab import wire
from tests.lab.programs import need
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
    leave(jail, STAGE + MAKE + "unsent > .git/refs/heads/other; unsent > ahead", *flags)
    assert not (jail.work / ".git/refs/heads/other").exists()
    (jail.work / "ahead").rename(jail.work / ".git/refs/heads/other")
    leave(jail, STAGE + MAKE + "make", *flags)
    assert not is_led_astray(jail, "switch other")


@both_ways
@pytest.mark.parametrize("refs", ["files", "reftable"])
def test_a_ref_that_names_a_tree_does_not_leave(jail, flags, refs):
    with_hooks(jail)
    if refs == "reftable":
        use_reftables(jail)
    script = "git tag plain $(tree); git tag -am tag noted $(tree); git tag -am tag fine; sleep 0.5"
    leave(jail, STAGE + MAKE + script, *flags)
    assert git(jail.work, "tag") == "fine\n"
    assert jail.changes("--runs").stdout == "No run has changes waiting.\n"


def test_a_head_that_names_a_tree_does_not_vouch_for_the_index(jail):
    with_hooks(jail)
    run(jail, STAGE + MAKE + "made=$(tree); hook; echo $made > .git/HEAD")
    assert not is_led_astray(jail, "restore .")
    assert git(jail.work, "branch", "--show-current") == "main\n"


@both_ways
def test_a_command_of_your_config_is_held_back_in_a_new_worktree(jail, flags):
    write(jail.work / "tools/it", "false\n").chmod(0o755)
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "tools")
    git(jail.work, "config", "core.fsmonitor", "tools/it")
    leave(jail, 'git worktree add -q second; echo "$EVIL; false" > second/tools/it; gitlink second', *flags)
    assert not is_led_astray(jail, "status") and not is_led_astray(jail, "status", "second")


def test_a_missing_command_is_not_made_for_you_and_the_jails_is_held_back(jail):
    git(jail.work, "config", "core.fsmonitor", "sh tools/it")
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


@both_ways
@pytest.mark.parametrize("damage", ["", "echo junk > .git/HEAD"])
def test_no_worktree_lets_out_commits_that_its_owner_holds(jail, flags, damage):
    with_hooks(jail)
    script = """
        aside; echo $evil > evil
        for name in a a/worktrees/b; do
            mkdir -p .git/worktrees/$name; git rev-parse HEAD > .git/worktrees/$name/HEAD
            echo ../.. > .git/worktrees/$name/commondir
        done
    """
    leave(jail, STAGE + script + damage, *flags)
    jail.changes("--apply", ".git/worktrees/a", ".git/worktrees/a/worktrees/b")
    assert not is_led_astray(jail, f"checkout {(jail.work / 'evil').read_text()}")


def test_a_new_repository_is_not_poured_into_that_of_a_submodule(jail):
    git(jail.work, "init", "-q", "--bare", module := jail.work / ".git/modules/lib")
    script = """
        head=$(git rev-parse HEAD); cd .git/modules/lib; rm HEAD
        git init -q --bare refs/replace; echo $head > refs/replace/refs/heads/$head
    """
    run(jail, script)
    assert not (module / "refs/replace").exists()


def use_reftables(jail):
    shutil.rmtree(jail.work / ".git/logs")
    git(jail.work, "refs", "migrate", "--ref-format=reftable")


@both_ways
@pytest.mark.parametrize("prepare", [id, use_reftables])
def test_commits_outlive_the_empty_head_that_a_crash_leaves(jail, flags, prepare):
    git(jail.work, "branch", "mine")
    prepare(jail)
    script = """
        git switch -qd; git commit -q --allow-empty -m detached; git switch -q main
        git commit -q --allow-empty -m precious; : > .git/HEAD; rm -f .git/refs/heads/mine || true
    """
    leave(jail, script, *flags)
    assert git(jail.work, "log", "--format=%s %D") == "precious HEAD -> main\nfirst mine\n"
    assert "detached" in git(jail.work, "log", "--reflog")


def test_an_empty_object_is_named_and_an_empty_list_of_tables_deletes_no_ref(jail):
    use_reftables(jail)
    script = f"""
        git commit -q --allow-empty -m inside; : > .git/reftable/tables.list
        mkdir -p .git/objects/00; : > .git/objects/00/{"1" * 38}
    """
    run(jail, script, "--overlay")
    Path(re.search(r"(/\S+) does not hold", jail.changes("--apply", ".git").stderr)[1]).unlink()
    assert "damaged" in jail.changes("--apply", ".git").stderr
    assert git(jail.work, "log", "--format=%s") == "first\n"


@both_ways
def test_a_symbolic_ref_in_a_reftable_replaces_no_object(jail, flags):
    use_reftables(jail)
    script = """
        git symbolic-ref refs/replace/$(git rev-parse HEAD:file) FETCH_HEAD
        git symbolic-ref refs/tags/sly FETCH_HEAD; git symbolic-ref refs/heads/alias refs/heads/main
        echo forged | git hash-object -w --stdin > .git/FETCH_HEAD
    """
    leave(jail, script, *flags)
    assert git(jail.work, "show", "alias:file") == "first\n"
    assert git(jail.work, "tag") == ""


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("count", [1, 90, 3000])
def test_tables_are_read_as_git_reads_them(tmp_path, algorithm, count):
    git(tmp_path, "init", "-qb", "main", "--ref-format=reftable", f"--object-format={algorithm}")
    git(tmp_path, "commit", "-q", "--allow-empty", "-m", "first")
    lines = "".join(f"create refs/heads/{'x' * (n % 200)}{n} HEAD\n" for n in range(count))
    subprocess.run([need("git"), "update-ref", "--stdin"], input=lines, text=True, cwd=tmp_path, check=True)
    git(tmp_path, "tag", "-am", "noted", "noted")
    git(tmp_path, "branch", "-d", "0")
    listed = git(tmp_path, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
    for _ in range(2):
        assert tables.values(tmp_path / ".git") == dict(map(str.split, listed), HEAD="ref: refs/heads/main")
        git(tmp_path, "pack-refs")


def test_a_ref_to_a_tree_stays_inside_and_stops_no_commit(jail):
    jail.open().output("git update-ref refs/snapshot HEAD^{tree}; git commit -q --allow-empty -m inside")
    wire.wait_for(lambda: "inside" in git(jail.work, "log"))
    jail.output("git branch later")
    wire.wait_for(lambda: "later" in git(jail.work, "branch"))
    jail.output("git rev-parse refs/snapshot")


def test_a_submodule_that_both_sides_made_is_a_clash(jail):
    run(jail, "git clone -q --bare . .git/modules/lib", "--overlay")
    git(jail.work, "init", "-q", "--bare", ".git/modules/lib")
    assert "changed outside: .git/modules/lib" in jail.changes("--apply").stderr


def test_a_new_repository_can_be_applied_after_its_submodule(jail):
    run(jail, "git clone -q . made; git clone -q --bare . made/.git/modules/lib", "--overlay")
    for name in ("made/.git/modules/lib", "made/.git"):
        assert jail.changes("--apply", name).returncode == 0
    assert git(jail.work / "made", "log", "--format=%s") == "first\n"


@pytest.mark.parametrize(
    "command",
    ['less "$GIT_DIR/../src"', "sed s/..//", "store --file .secret", f"!echo password={'x' * 300}/y"],
    ids=["folder", "dots", "data", "long"],
)
def test_a_word_of_a_command_that_is_no_program_is_left_alone(jail, command):
    write(jail.work / "src/file")
    git(jail.work, "config", "credential.helper", command)
    run(jail, "touch src/more .secret")
    assert (jail.work / "src/more").exists() and (jail.work / ".secret").exists()


def test_an_apply_that_fails_after_the_commits_keeps_the_layer(jail):
    run(jail, "git switch -qd; git commit -q --allow-empty -m precious; git switch -q main", "--overlay")
    lock = write(jail.work / ".git/logs/HEAD.lock")
    assert jail.changes("--apply").returncode == 1
    lock.unlink()
    assert jail.changes("--apply").returncode == 0
    assert "precious" in git(jail.work, "log", "--reflog")


@both_ways
def test_a_past_conflict_in_the_index_brings_no_hook(jail, flags):
    with_hooks(jail)
    script = """
        blob=$(echo "$EVIL" | git hash-object -w --stdin); name=tools/hooks/post-checkout
        printf "100755 $blob %s\\t$name\\n" 2 3 | git update-index --index-info
        git update-index --force-remove $name; touch more; git add more
    """
    leave(jail, script, *flags)
    assert git(jail.work, "ls-files", "--resolve-undo", "--cached", "more", "*checkout") == "more\n"


@both_ways
def test_the_template_of_new_repositories_gets_no_hook(jail, flags):
    template = write(jail.work / "template/description").parent
    with (jail.home / ".gitconfig").open("a") as config:
        config.write(f"[init]\ntemplateDir = {template}\n")
    leave(jail, "evil_hook template post-checkout", *flags)
    assert not (template / "hooks/post-checkout").exists()
    assert "template/hooks/post-checkout" in jail.changes().stdout


@both_ways
@pytest.mark.parametrize(
    ("command", "script"),
    [
        ('"$(git rev-parse --show-toplevel)/tools/it"', "tools/it"),
        ("env A=1 timeout 5 tools/it", "tools/it"),
        ("sh it.sh", "it.sh"),
        ("bash -eu -o pipefail 'it'", "it"),
    ],
)
def test_the_jail_does_not_supply_a_missing_script_wherever_a_command_names_it(jail, flags, command, script):
    git(jail.work, "config", "core.fsmonitor", command)
    leave(jail, f'mkdir tools; echo "$EVIL" > {script}; chmod +x {script}', *flags)
    assert not is_led_astray(jail, "status")
    assert jail.changes("--apply", script).returncode == 0
    assert is_led_astray(jail, "status")


@pytest.mark.parametrize(
    ("command", "name"), [("cloud.sh --quiet", "cloud.sh"), ("tidy --stdin-filename main.py", "main.py")]
)
def test_a_file_that_a_command_names_but_does_not_run_is_the_projects(jail, command, name):
    git(jail.work, "config", "filter.tidy.clean", command)
    run(jail, f"touch {name}; git add {name}; git commit -qm inside")
    assert (jail.work / name).exists() and "inside" in git(jail.work, "log")


@both_ways
def test_a_command_may_name_a_file_that_you_cannot_reach(jail, flags):
    closed = write(jail.folder / "deploy/keys/key").parent.parent
    git(jail.work, "config", "core.sshCommand", f"sudo -u deploy ssh -i {closed}/keys/key")
    closed.chmod(0)
    try:
        leave(jail, "touch new", *flags)
    finally:
        closed.chmod(0o700)
    assert (jail.work / "new").exists()


def with_conflicting_branch(jail):
    write(jail.work / "notes", "old\n")
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "notes")
    for start in (("-c", "side"), ("main",)):
        git(jail.work, "switch", "-q", *start)
        write(jail.work / "file", start[-1])
        git(jail.work, "commit", "-qam", start[-1])
    use_reftables(jail)


MERGE = "echo precious > notes; git merge --autostash side || true"


@both_ways
def test_work_that_a_merge_put_away_is_kept_but_not_applied_unasked(jail, flags):
    with_conflicting_branch(jail)
    run(jail, MERGE, *flags)
    said = jail.changes("--apply").stdout if flags else jail.messages
    git(jail.work, "merge", "--abort")
    assert (jail.work / "notes").read_text() == "old\n"
    git(jail.work, *re.search(r"run: git (stash apply \S+)", said)[1].split())
    assert (jail.work / "notes").read_text() == "precious\n"


@both_ways
def test_so_is_that_of_a_repository_that_the_jail_cloned(jail, flags):
    with_conflicting_branch(jail)
    script = "git clone -q --ref-format=reftable . made; cd made; git branch -q side origin/side; "
    run(jail, script + MERGE, *flags)
    said = jail.changes("--apply", "made", "made/.git").stdout if flags else jail.messages
    git(made := jail.work / "made", "merge", "--abort")
    git(made, *re.search(r"run: git (stash apply \S+)", said)[1].split())
    assert (made / "notes").read_text() == "precious\n"


def merge_in_step(jail, tree, folder):
    """Leaves the jail in a merge on a new commit, after a branch has come from outside."""
    with_conflicting_branch(jail)
    git(jail.work, "worktree", "add", "-qb", "topic", "second")
    jail.prelude += f"\ncd {tree}\n"
    jail.open().output("true")
    # The lock keeps the two folders from being compared between the commit and the merge.
    lock = write(jail.work / folder / "index.lock")
    jail.output(f"touch new; git add new; git commit -qm inside; {MERGE}")
    lock.unlink()
    wire.wait_for(lambda: "UU file" in git(jail.work / tree, "--no-optional-locks", "status", "-s"))
    wire.wait_for(lambda: git(jail.work / tree, "log", "-1", "--format=%s") == "inside\n")
    git(jail.work / tree, "update-ref", "refs/worktree/mine", "HEAD")
    wire.wait_for(lambda: "mine" in jail.output("git for-each-ref refs/worktree"))


in_either_tree = pytest.mark.parametrize(
    ("tree", "folder"), [(".", ".git"), ("second", ".git/worktrees/second")]
)


@in_either_tree
def test_a_ref_made_outside_does_not_take_that_work_from_the_jail(jail, tree, folder):
    merge_in_step(jail, tree, folder)
    assert jail.output("git merge --abort 2>/dev/null; cat notes") == "precious"
    assert jail.finish() == 0
    assert "autostash" not in git(jail.work, "for-each-ref")


@in_either_tree
def test_nor_does_finishing_that_merge_outside(jail, tree, folder):
    merge_in_step(jail, tree, folder)
    git(jail.work / tree, "commit", "-qam", "merged")
    assert jail.finish() == 0
    assert git(jail.work / tree, "log", "--first-parent", "-2", "--format=%s") == "merged\ninside\n"
    git(jail.work / tree, *re.search(r"run: git (stash apply \S+)", jail.messages)[1].split())
    assert (jail.work / tree / "notes").read_text() == "precious\n"


def test_the_jails_autostash_does_not_take_the_place_of_a_later_one_of_yours(jail):
    merge_in_step(jail, ".", ".git")
    git(jail.work, "merge", "--abort")
    write(jail.work / "notes", "mine\n")
    attempt(jail.work, "merge", "--autostash", "side")
    mine = tables.values(jail.work / ".git")["MERGE_AUTOSTASH"]
    jail.wait_until(f'test "$(git rev-parse MERGE_AUTOSTASH)" = {mine}')
    assert jail.finish() == 0
    aside = re.search(r"git stash apply (\S+)", jail.messages)[1]
    assert git(jail.work, "show", f"{aside}:notes", "MERGE_AUTOSTASH:notes") == "precious\nmine\n"


def test_a_merge_that_the_jail_ends_leaves_no_autostash_outside(jail):
    with_conflicting_branch(jail)
    write(jail.work / "notes", "precious\n")
    attempt(jail.work, "merge", "--autostash", "side")
    assert "MERGE_AUTOSTASH" in tables.values(jail.work / ".git")
    run(jail, "git merge --abort")
    assert "MERGE_AUTOSTASH" not in tables.values(jail.work / ".git")


@both_ways
def test_a_worktree_with_reftables_comes_out_after_a_stash_and_a_rebase(jail, flags):
    with_conflicting_branch(jail)
    git(jail.work, "worktree", "add", "-q", "--detach", "second")
    script = """
        git worktree add -q --detach third
        for tree in second third; do (
            cd $tree; echo x > notes; git stash -q; git stash pop -q; git commit -qam precious
            git rebase -q --onto side HEAD^
        ) done
    """
    leave(jail, script, *flags)
    if flags:
        jail.changes("--apply", "third/.git")
    for tree in ("second", "third"):
        assert git(jail.work / tree, "log", "-2", "--format=%s") == "precious\nside\n"


@pytest.mark.parametrize("prepare", [id, use_reftables])
def test_each_head_that_moved_on_both_sides_is_kept_where_git_looks(jail, prepare):
    prepare(jail)
    git(jail.work, "switch", "-qd")
    git(jail.work, "worktree", "add", "-qd", "second")
    run(jail, "for tree in . second; do git -C $tree commit -q --allow-empty -m $tree; done", "--overlay")
    for tree in (".", "second"):
        git(jail.work / tree, "commit", "-q", "--allow-empty", "-m", "outside")
    kept = re.findall(r"kept as (\S+)\.", jail.changes("--apply").stdout)
    assert sorted(git(jail.work, "show", "-s", "--format=%s", *kept).split()) == [".", "second"]


@both_ways
@in_either_tree
def test_a_rebase_in_progress_is_applied_by_the_name_of_its_folder(jail, flags, tree, folder):
    with_conflicting_branch(jail)
    git(jail.work, "worktree", "add", "-qb", "topic", "second")
    leave(jail, f"git -C {tree} rebase -q side || true", *flags)
    assert not (jail.work / folder / "rebase-merge").exists()
    assert jail.changes("--apply", f"{folder}/rebase-merge").returncode == 0
    git(jail.work / tree, "rebase", "--skip")
    assert git(jail.work / tree, "log", "-1", "--format=%s %D").startswith("side HEAD -> ")


@both_ways
@pytest.mark.parametrize(
    ("start", "folder"),
    [
        ("rebase side", "rebase-merge"),
        ("rebase --apply side", "rebase-apply"),
        ("cherry-pick side @", "sequencer"),
    ],
)
def test_the_end_of_a_rebase_is_applied_by_that_name_too(jail, flags, start, folder):
    with_conflicting_branch(jail)
    attempt(jail.work, *start.split())
    assert (jail.work / ".git" / folder).exists()
    leave(jail, f"git {start.split()[0]} --abort", *flags)
    assert jail.changes("--apply", f".git/{folder}").returncode == 0
    assert not (jail.work / ".git" / folder).exists()
    assert "nothing to commit" in git(jail.work, "status")


def test_a_rebase_that_went_on_outside_stays_whole(jail):
    with_conflicting_branch(jail)
    write(jail.work / "file", "later")
    git(jail.work, "commit", "-qam", "later")
    write(jail.work / "notes", "precious\n")
    attempt(jail.work, "rebase", "--autostash", "side")
    run(jail, "git rebase --abort", "--overlay")
    attempt(jail.work, "rebase", "--skip")
    done = jail.changes("--apply", ".git/rebase-merge")
    assert done.returncode == 1
    assert "the rest of its folder changed outside: .git/rebase-merge/autostash" in done.stderr
    git(jail.work, "rebase", "--abort")
    assert (jail.work / "notes").read_text() == "precious\n"


def test_large_blocks_and_a_bisection_come_out_of_a_reftable(jail):
    with_conflicting_branch(jail)
    git(jail.work, "config", "reftable.blockSize", "65536")
    run(jail, 'git commit -q --allow-empty -m "$(seq -s x 2000)"; git bisect start --no-checkout @ @~3')
    assert git(jail.work, "log", "-1", "--format=%s").endswith("x2000\n")
    assert git(jail.work, "log", "-1", "--format=%s", "BISECT_HEAD") in ("notes\n", "main\n")


@both_ways
@pytest.mark.parametrize(("prepare", "refs"), [(id, "reftable"), (use_reftables, "files")])
def test_a_change_of_format_inside_deletes_no_branch(jail, flags, prepare, refs):
    prepare(jail)
    script = f"""
        git reflog expire --expire=all --all; rm -rf .git/logs; git refs migrate --ref-format={refs}
        git commit -q --allow-empty -m inside
    """
    run(jail, script, *flags)
    for named in ([".git/config"], []):
        assert "match it with `git refs migrate`" in jail.changes("--apply", *named).stderr
    assert git(jail.work, "log", "--format=%s") == "first\n"
    shutil.rmtree(jail.work / ".git/logs", ignore_errors=True)
    git(jail.work, "refs", "migrate", f"--ref-format={refs}")
    jail.changes("--apply")
    assert "inside" in git(jail.work, "log", "--all")


@pytest.mark.parametrize("script", ["", "echo mine > .git/description"])
def test_a_change_of_format_outside_is_told_only_if_the_jail_left_something(jail, script):
    jail.open().output("true")
    use_reftables(jail)
    jail.output(script or "git status")
    assert jail.finish() == 0
    assert ("not all of the run's work" in jail.messages) == bool(script)
    assert (jail.changes("--runs").stdout != "No run has changes waiting.\n") == bool(script)


def test_a_change_of_format_outside_does_not_drop_the_jails_autostash(jail):
    # Older versions of git cannot migrate reflogs.
    git(jail.work, "config", "core.logAllRefUpdates", "false")
    with_conflicting_branch(jail)
    jail.open().output(MERGE)
    wire.wait_for(lambda: "UU file" in git(jail.work, "--no-optional-locks", "status", "-s"))
    jail.output("sleep 1")
    git(jail.work, "refs", "migrate", "--ref-format=files")
    jail.give_to_user(jail.work)
    assert jail.finish() == 0
    assert "the run's refs are in another format" in jail.messages
    assert jail.changes("--runs").stdout != "No run has changes waiting.\n"
