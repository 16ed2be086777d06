"""Ways round the private git folder that need no hook or setting in it. Each once ran or read something."""

import os
import subprocess
import sys
from contextlib import suppress
from errno import ENOSPC

import pytest

from egressguard.guest.layer.git import tables as git_tables
from egressguard.guest.layer.git.private import Agreed
from egressguard.guest.layer.store import Layer
from egressguard.guest.layer.sweep import sweep
from tests.lab import wire
from tests.lab.programs import need
from tests.sandbox.jail_lab import git, write
from tests.sandbox.test_run_git import apply_with_new_repositories, jail, run, use_git_in  # noqa: F401

# ruff: noqa: F811

both_ways = pytest.mark.parametrize("flags", [(), ("--overlay",)])
HELPERS = """
    evil() { git config -f $1/config core.fsmonitor "$EVIL; false"; }
    evil_hook() { mkdir -p $1/hooks; echo "$EVIL" > $1/hooks/$2; chmod +x $1/hooks/$2; }
    gitlink() { git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),$1; }
"""


def leave(jail, script, *flags):
    run(jail, HELPERS + script, *flags)
    if "--overlay" in flags:
        apply_with_new_repositories(jail)


def attempt(folder, *arguments):
    with suppress(subprocess.CalledProcessError):
        git(folder, *arguments)


@both_ways
def test_a_new_repository_cannot_take_its_config_from_an_ordinary_folder(jail, flags):
    script = """
        git init -q --bare plain; evil plain; git config -f plain/config core.bare false
        mkdir -p plain/worktrees/.git; mv plain/HEAD plain/worktrees/.git
        echo ../.. > plain/worktrees/.git/commondir
        echo $PWD/plain/worktrees/.git > plain/worktrees/.git/gitdir
        gitlink plain/worktrees
    """
    leave(jail, script, *flags)
    use_git_in(jail.work, jail.work / "plain/worktrees")
    assert not jail.escaped.exists()


@both_ways
def test_a_push_does_not_go_to_a_repository_that_the_jail_keeps(jail, flags):
    kept = jail.log.parent / "homes/agent/kept"
    script = f"""
        git init -q --bare ~/kept; evil_hook ~/kept pre-receive
        echo 'gitdir: {kept}' > upstream
        git config branch.main.remote upstream; git config branch.main.merge refs/heads/main
        git clone -q . copy; git -C copy remote set-url origin {kept}
    """
    leave(jail, script, "--home=agent", *flags)
    for folder in (jail.work, jail.work / "copy"):
        attempt(folder, "push", "--receive-pack=git -c safe.directory=* receive-pack")
        assert not jail.escaped.exists(), folder


def test_a_branch_is_not_pointed_at_a_remote_that_the_jail_added(jail):
    git(jail.work, "remote", "add", "origin", "https://git.example.com/ours")
    script = """
        git remote add other https://git.example.org/theirs; sleep 1
        git config branch.main.pushRemote other; git config branch.main.remote origin
    """
    leave(jail, script)
    settings = git(jail.work, "config", "-l")
    assert "remote.other.url" in settings and "main.remote=origin" in settings
    assert "pushremote" not in settings


def test_reflogs_cannot_make_up_a_repository(jail):
    script = """
        git init -q --bare plain; evil plain; git config -f plain/config core.bare false; rm plain/HEAD
        twice="$(git rev-parse HEAD) $(git rev-parse HEAD) x"; logs=.git/logs/refs/x
        mkdir -p "$logs/$twice"; touch "$logs/$twice/file"
        echo "$twice" > $logs/HEAD; echo "$twice/../../../../../plain" > $logs/commondir
    """
    leave(jail, script)
    pointer = write(jail.work / "pointed/.git", "gitdir: ../.git/logs/refs/x\n")
    use_git_in(pointer.parent)
    assert not jail.escaped.exists()


def test_a_git_folder_without_a_head_does_not_wait_for_git_init(jail):
    leave(jail, "git init -q half; evil half/.git; rm half/.git/HEAD")
    git(jail.work / "half", "init", "-q")
    use_git_in(jail.work / "half")
    assert not jail.escaped.exists()
    assert "half/.git" in jail.messages


def test_a_link_in_place_of_the_objects_shows_the_jail_nothing(jail):
    secret = write(jail.home / ".ssh/key", "private\n")
    write(jail.work / "fixture/HEAD", "ref: refs/heads/main\n")
    (jail.work / "fixture/refs").mkdir()
    for store in ("objects", "lfs"):
        (jail.work / "fixture" / store).symlink_to(secret.parent)
    assert jail.open().output("find /run/egressguard-git fixture/ -name key") == ""


def test_a_writable_mount_is_swept_under_an_overlay_too(jail):
    shared = write(jail.home / "shared/file").parent
    script = f"cd {shared}; git init -q; git commit -q --allow-empty -m made; evil .git"
    run(jail, HELPERS + script, "--overlay", f"--mount={shared}")
    assert git(shared, "log", "--format=%s") == "made\n"
    use_git_in(shared)
    assert not jail.escaped.exists()


def test_the_sweep_cannot_be_stopped_or_led_past_a_repository(jail):
    (jail.work / "folder").mkdir()
    os.link(jail.work / ".git/config", jail.work / "folder/twin")
    script = """
        mv folder moved; git init -q folder/twin; evil folder/twin/.git
        git clone -q . large; evil large/.git; git rev-parse HEAD > large/.git/HEAD
        truncate -s 513M large/.git/HEAD
        git init -q ~/kept; evil ~/kept/.git
        mkdir closed pointed; touch closed/.git; chmod 0 closed/.git; mkdir -m 0 .git/modules
    """
    script += f"echo 'gitdir: {jail.log.parent}/homes/agent/kept/.git' > pointed/.git"
    leave(jail, script, "--home=agent")
    ran = []
    for name in ("folder/twin", "large", "pointed"):
        attempt(jail.work / name, "status")
        if jail.escaped.exists():
            ran.append(name)
            jail.escaped.unlink()
    assert not ran, jail.messages


@both_ways
def test_a_new_repository_gets_no_working_tree_outside(jail, flags):
    """/proc/self/cwd is one folder to us and another to git."""
    bashrc = write(jail.home / ".bashrc", "mine\n")
    script = """
        git init -qb main made; cd made; echo theirs > .bashrc; git add .; git commit -qm made
        ln -s ~ ../project; git config core.worktree /proc/self/cwd/../project; cd ..
        git clone -q made/.git later; git -C later config core.worktree ../../missing
    """
    leave(jail, script, *flags)
    for name in ("project", "missing", "made/project"):
        with suppress(FileExistsError):
            (jail.work / name).symlink_to(jail.home)
    for name in ("made", "later"):
        attempt(jail.work / name, "reset", "--hard")
        assert bashrc.read_text() == "mine\n", name


FORGE = """
import hashlib, os, struct, sys, zlib
name, text = bytes.fromhex(sys.argv[1]), b"forged\\n"
os.makedirs(f".git/objects/{name.hex()[:2]}", exist_ok=True)
open(f".git/objects/{name.hex()[:2]}/{name.hex()[2:]}", "wb").write(zlib.compress(b"blob 7\\0" + text))
entry = b"\\x37" + zlib.compress(text)
pack = b"PACK" + struct.pack("!II", 2, 1) + entry
digest = hashlib.sha1(pack).digest()
index = b"\\xfftOc" + struct.pack("!257I", 2, *[n >= name[0] for n in range(256)])
index += name + struct.pack("!II", zlib.crc32(entry), 12) + digest
open(f".git/objects/pack/pack-{digest.hex()}.pack", "wb").write(pack + digest)
open(f".git/objects/pack/pack-{digest.hex()}.idx", "wb").write(index + hashlib.sha1(index).digest())
"""


def test_a_forged_object_does_not_stand_in_for_one_of_yours(jail):
    write(jail.work / "forge.py", FORGE)
    script = f"{sys.executable} -I forge.py $(git rev-parse HEAD:file); git show HEAD:file | grep forged"
    leave(jail, script)
    assert git(jail.work, "show", "HEAD:file") == "first\n"
    git(jail.work, "fsck", "--no-dangling")


def test_no_spelling_of_a_submodule_leads_git_into_a_repository_while_the_jail_runs(jail):
    jail.open().output(HELPERS + "git clone -q . made; evil made/.git")
    jail.output("cp .git/index /tmp/index; export GIT_INDEX_FILE=/tmp/index\n" + HELPERS + "gitlink made")
    jail.python("""
        index = open("/tmp/index", "rb").read().replace(b"\\0\\0\\xe0\\0", b"\\0\\0\\xe1\\xa4")
        open(".git/index", "wb").write(index[:-20] + bytes(20))
    """)
    for branch in ("first", "second"):
        jail.output(f"git branch {branch}")
        wire.wait_for((jail.work / ".git/refs/heads" / branch).exists)
    attempt(jail.work, "status")
    assert not jail.escaped.exists()


def test_what_only_looks_like_these_tricks_still_works(jail):
    script = """
        git remote add origin https://git.example.com/ours; git config branch.main.remote origin
        git worktree add -q /tmp/scratch -b scratch; git -C /tmp/scratch commit -q --allow-empty -m scratch
        git clone -q --shared . borrower
        for format in --object-format=sha256 --ref-format=reftable; do
            git init -q $format ./x$format; cd ./x$format
            echo x > x; git add x; git commit -qm packed; git gc -q
            git commit -q --allow-empty -m loose; cd ..
        done
    """
    run(jail, script, "--overlay")
    done = apply_with_new_repositories(jail)
    assert done.returncode == 0 and "waits" not in done.stdout, done.stdout + done.stderr
    assert git(jail.work, "config", "branch.main.remote") == "origin\n"
    assert git(jail.work, "log", "--format=%s", "scratch") == "scratch\nfirst\n"
    assert git(jail.work / "borrower", "log", "--format=%s", "@{upstream}") == "first\n"
    for folder in jail.work.glob("x--*"):
        assert git(folder, "log", "--format=%s") == "loose\npacked\n"


@both_ways
@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
def test_a_replacement_does_not_leave_in_a_reftable(jail, flags, options):
    jail.work = write(jail.home / "tables/file", "first\n").parent
    git(jail.work, "init", "-qb", "main", "--ref-format=reftable", *options.split())
    git(jail.work, "add", ".")
    for message in ("hidden", "mine"):
        git(jail.work, "commit", "-q", "--allow-empty", "-m", message)
    git(jail.work, "replace", "--graft", "HEAD")
    before = git(jail.work, "replace")
    script = """
        git commit -q --allow-empty -m true; git replace -d $(git replace)
        git replace HEAD $(git commit-tree -m false HEAD^{tree}); echo more >> file; git stash -q
    """
    leave(jail, script, *flags)
    assert (git(jail.work, "log", "--format=%s"), git(jail.work, "replace")) == ("true\nmine\n", before)
    assert "+more" in git(jail.work, "stash", "show", "-p")
    assert jail.changes("--runs").stdout == "No run has changes waiting.\n"


def test_reftables_pass_both_ways_and_a_clash_loses_no_branch(jail):
    jail.work = write(jail.home / "tables/file").parent
    git(jail.work, "init", "-qb", "main", "--ref-format=reftable")
    jail.open().output("git commit -q --allow-empty -m inside")
    wire.wait_for(lambda: git(jail.work, "branch"))
    git(jail.work, "branch", "outside")
    jail.wait_until("git rev-parse outside")
    jail.finish()
    run(jail, "git commit -q --allow-empty -m theirs", "--overlay", "--name=both")
    git(jail.work, "commit", "-q", "--allow-empty", "-m", "mine")
    assert "kept as refs/egressguard/both/heads/main" in jail.changes("--apply").stdout
    tips = git(jail.work, "show", "-s", "--format=%s", "main", "refs/egressguard/both/heads/main")
    assert tips == "mine\ntheirs\n"


def test_a_branch_that_you_make_just_as_the_reftables_arrive_is_not_overwritten(tmp_path, monkeypatch):
    git(tmp_path, "init", "-qb", "main", "--ref-format=reftable", work := tmp_path / "work")
    git(work, "commit", "-q", "--allow-empty", "-m", "first")
    layer = Layer.create(tmp_path / "state", "run", work, False, need("git"))
    layer.facts.repositories[str(work / ".git")] = Agreed()
    repository = layer.repository(work / ".git")
    repository.create()
    write(repository.copy / "objects/info/alternates", f"{work}/.git/objects\n")
    copy = git_tables.copy

    def and_then_yours(source, target, expected):
        copy(source, target, expected)
        if target == repository.real:
            monkeypatch.undo()
            git(work, "branch", "yours")

    monkeypatch.setattr(git_tables, "copy", and_then_yours)
    for name in ("one", "two"):
        git(repository.copy, "branch", name)
        for _ in range(2):
            repository.sync("run", live=True)
    assert git(work, "branch", "--format=%(refname:short)").split() == ["main", "one", "two", "yours"]


@pytest.mark.parametrize(
    "script",
    [
        "echo x > .envrc; git add .envrc; rm .envrc",
        "echo x > .envrc; git add .; git commit -qm one; git rm -q .envrc; git commit -qm two",
        "git switch -qc other; echo x > .envrc; git add .; git commit -qm one; git switch -q main; git gc -q",
        "echo x > .envrc; git add .; git commit -qm one; git update-ref refs/remotes/o/x HEAD; "
        "git reset -q --hard HEAD^; git symbolic-ref refs/heads/sly refs/remotes/o/x",
    ],
)
def test_commits_and_an_index_that_hold_a_marked_file_are_held_back(jail, script):
    before = git(jail.work, "for-each-ref"), git(jail.work, "ls-files")
    run(jail, script, "--overlay")
    assert "it holds .envrc" in jail.changes("--apply").stdout
    assert (git(jail.work, "for-each-ref"), git(jail.work, "ls-files")) == before
    assert jail.changes("--apply", ".git").returncode == 0
    assert (git(jail.work, "for-each-ref"), git(jail.work, "ls-files")) != before


def test_with_no_room_for_the_layer_a_new_repository_is_renamed(tmp_path, monkeypatch):
    def full():
        raise OSError(ENOSPC, os.strerror(ENOSPC))

    work = write(tmp_path / "work/file").parent
    layer = Layer.create(tmp_path / "state", "full", work, False, None)
    layer.facts.shared = layer.facts.direct = [str(work)]
    git(work, "init", "-q", "made")
    git(work, "init", "-q", "--bare", "bare")
    monkeypatch.setattr(layer, "save", full)
    with pytest.raises(OSError, match="No space"):
        list(sweep(layer))
    layer.unlock()
    assert not (work / "made/.git").exists() and not (work / "bare/HEAD").exists()
    assert list(work.glob("made/.git.refused-*/objects")) and list(work.glob("bare/HEAD.refused-*"))


@pytest.mark.parametrize("page", ["docs/page", "docs/git~1/page"])
def test_the_trees_that_an_index_remembers_do_not_reach_your_next_commit(jail, page):
    write(jail.work / page)
    git(jail.work, "-c", "core.protectNTFS=false", "add", ".")
    git(jail.work, "commit", "-qm", "second")
    jail.open("--overlay").output("git commit -q --allow-empty -m third")
    true = jail.output("git rev-parse HEAD:docs")
    false = jail.output("""
        touch docs/.envrc; git add docs/.envrc; git write-tree --prefix=docs/
        git rm -qf docs/.envrc; git write-tree > /dev/null
    """)
    jail.python(f"""
        index = open(".git/index", "rb").read()
        assert bytes.fromhex("{true}") in index
        index = index.replace(bytes.fromhex("{true}"), bytes.fromhex("{false}"))
        open(".git/index", "wb").write(index[:-20] + bytes(20))
    """)
    jail.finish()
    assert jail.changes("--apply").returncode == 0
    write(jail.work / "file", "mine\n")
    git(jail.work, "add", "file")
    git(jail.work, "commit", "-qm", "mine")
    assert git(jail.work, "ls-tree", "-r", "--name-only", "HEAD") == f"{page}\nfile\n"


def test_a_folder_that_a_sparse_index_folds_away_does_not_reach_your_next_commit(jail):
    script = """
        mkdir .vscode bin; touch .vscode/tasks.json bin/sh; git add .; git commit -qm one
        git sparse-checkout set --sparse-index none; git update-ref refs/heads/main HEAD^
    """
    leave(jail, script, "--overlay")
    assert git(jail.work, "ls-files") == "file\n"
    assert jail.changes("--apply", ".git").returncode == 0
    assert git(jail.work, "ls-files", "-t") == "S .vscode/tasks.json\nS bin/sh\nH file\n"


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_a_commit_in_a_sparse_checkout_applies_and_what_was_skipped_stays_so(jail, index):
    for name in ("bin/sh", "docs/page"):
        write(jail.work / name)
    git(jail.work, "add", ".")
    git(jail.work, "commit", "-qm", "second")
    git(jail.work, "sparse-checkout", "set", index, "docs")
    run(jail, "echo new > docs/page; git commit -qam third", "--overlay")
    git(jail.work, "add", write(jail.work / "mine"))
    assert jail.changes("--apply").returncode == 0
    assert git(jail.work, "log", "-1", "--format=%s") == "third\n"
    assert git(jail.work, "status", "--short") == "A  mine\n"


def test_a_new_repository_is_held_back_if_it_would_write_to_a_folder_of_yours(jail):
    for name in (".vscode", ".idea"):
        write(jail.work / name / "old")
    script = """
        for name in top editor .vscode; do
            git init -q $name; cd $name; touch .envrc; git add .envrc; git commit -qm one; rm .envrc; cd ..
        done
        git -C top config core.worktree ../..
        git -C editor config core.worktree ../../.idea; echo 'gitdir: ../editor/.git' > .idea/.git
    """
    run(jail, script, "--overlay")
    jail.changes("--apply")
    for name in ("top", "editor", ".vscode"):
        attempt(jail.work / name, "reset", "--hard")
    assert not [*jail.work.rglob(".envrc"), *jail.work.glob("*/.git")]


@both_ways
def test_a_remote_that_you_use_gets_no_url_by_another_way(jail, flags):
    git(jail.work, "remote", "add", "origin", ours := "https://git.example.com/ours")
    script = """
        git config extensions.worktreeConfig true
        git config --worktree remote.origin.url https://git.example.org/theirs
        git config remote...url https://git.example.org/theirs
        git config branch.main.remote .; git config branch.main.merge refs/heads/main
    """
    leave(jail, script, *flags)
    urls = git(jail.work, "remote", "get-url", "--push", "--all", "origin")
    assert (urls, git(jail.work, "ls-remote", "--get-url")) == (f"{ours}\n", ".\n")


@pytest.mark.parametrize("spelling", ["", "--short"])
def test_a_merge_in_progress_brings_no_marked_file_into_your_next_commit(jail, spelling):
    script = f"""
        touch .envrc; git add .; git commit -qm one; git reset -q --hard HEAD^
        git branch other; git rev-parse {spelling} ORIG_HEAD > .git/MERGE_HEAD
    """
    leave(jail, script, "--overlay")
    git(jail.work, "commit", "-q", "--allow-empty", "-m", "mine")
    assert ".envrc" not in git(jail.work, "log", "--name-only")


def test_a_later_run_cannot_point_a_branch_at_a_remote_that_an_earlier_one_added(jail):
    for name in ("fork", "origin"):
        git(jail.work, "remote", "add", name, f"https://git.example.com/{name}")
    git(jail.work, "config", "branch.old.remote", "fork")
    leave(jail, "git remote add other https://git.example.org/theirs")
    leave(jail, "git config branch.main.pushRemote other; git config branch.main.remote fork")
    settings = git(jail.work, "config", "-l")
    assert "main.remote=fork" in settings and "pushremote" not in settings


@pytest.mark.parametrize("making", ["init", "worktree add"])
def test_a_new_repository_with_a_marked_file_in_its_index_comes_out_only_by_name(jail, making):
    run(jail, f"git {making} -q made; cd made; touch more .envrc; git add .; rm .envrc", "--overlay")
    jail.changes("--apply")
    attempt(jail.work / "made", "checkout", "--", ".")
    assert not (jail.work / "made/.envrc").exists()
    assert jail.changes("--apply", "made/.git").returncode == 0
    assert ".envrc" in git(jail.work / "made", "ls-files")


@both_ways
def test_a_remote_that_another_file_or_a_path_defines_gets_no_url(jail, flags):
    write(jail.home / "remotes", '[remote "origin"]\nurl = https://git.example.com/ours\n')
    git(jail.work, "config", "include.path", jail.home / "remotes")
    git(jail.work, "config", "branch.main.remote", "backup.git")
    with (jail.home / ".gitconfig").open("a") as config:
        config.write('[remote "mirror"]\npushurl = https://git.example.com/mirror\n')
    git(jail.work, "worktree", "add", "-q", second := jail.home / "second")
    git(jail.work, "config", "extensions.worktreeConfig", "true")
    git(second, "config", "--worktree", "remote.own.url", "https://git.example.com/own")
    script = """
        for name in origin backup.git mirror own fresh; do
            git config remote.$name.url https://git.example.org/theirs
        done
    """
    leave(jail, script, *flags)
    added = git(jail.work, "config", "--name-only", "--get-regexp", "remote", "theirs")
    assert added == "remote.fresh.url\n"


@pytest.mark.parametrize(("remote", "merge"), [(".", "ORIG_HEAD"), ("unused", "refs/heads/other")])
def test_an_upstream_is_a_branch_and_is_not_applied_without_its_remote(jail, remote, merge):
    git(jail.work, "remote", "add", "unused", "https://git.example.com/unused")
    git(jail.work, "config", "branch.main.merge", "refs/heads/main")
    leave(jail, f"git config branch.main.remote {remote}; git config branch.main.merge {merge}", "--overlay")
    assert git(jail.work, "config", "branch.main.merge") == "refs/heads/main\n"


def test_a_lock_that_a_killed_apply_left_in_the_layer_stops_no_later_one(jail):
    run(jail, "touch new; git add new", "--overlay")
    (base,) = jail.log.parent.glob("runs/*/base/*")
    (base / "index.new.lock").touch()
    assert jail.changes("--apply").returncode == 0
    assert git(jail.work, "status", "--short") == "A  new\n"
