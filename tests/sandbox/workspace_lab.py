"""A user with a repository, on an old git and on a new one."""

import os
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

from egressguard.cli.changes import command
from egressguard.jail.seccomp import compile_filter
from egressguard.workspace import HISTORY_INSIDE
from egressguard.workspace.folders import Workspaces
from egressguard.workspace.review import Work
from egressguard.workspace.starting import Request, choose, prepare
from tests.lab.guard import ROOT
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, write

GITS = ("git-2.39", "git-newest")
LINES = "".join(f"line {number}\n" for number in range(1, 21))
_SETTINGS = """
[user]
name = Some One
email = one@example.com
[init]
defaultBranch = main
[protocol "file"]
allow = always
"""


@cache
def _installed_gits():
    found = [Path("/usr/bin/git"), Path("/usr/local/bin/git"), *ROOT.glob(".cache/clients/git*/bin/git")]
    said = {path: subprocess.check_output([path, "version"], text=True) for path in found if path.exists()}
    return {tuple(map(int, re.findall(r"\d+", text)[:2])): path for path, text in said.items()}


def find_git(which):
    gits = _installed_gits()
    version = (2, 39) if which == "git-2.39" else max(gits, default=(0, 0))
    if version not in gits or (which == "git-newest" and version < (2, 45)):
        pytest.skip(f"{which} is not installed: see .ci/install-clients")
    return gits[version]


class Developer(Jail):
    """An ordinary user, whose project has one commit and ignores `build/` and `.venv/`."""

    def __init__(self, folder, which_git="git-newest", place="project", user="user"):
        super().__init__(folder, user)
        self.work = self.home / place
        write(self.home / ".gitconfig", _SETTINGS)
        (self.home / "bin").mkdir()
        (self.home / "bin/git").symlink_to(find_git(which_git))
        self.environment["PATH"] = f"{self.home}/bin:{self.environment['PATH']}"
        write(self.work / "main.py", LINES)
        write(self.work / "src/lib.py", "library\n" * 5)
        write(self.work / ".gitignore", "build/\n.venv/\n__pycache__/\n")
        self.outside("git init -q; git add .; git commit -qm first")

    def does(self, script, *flags):
        """A run that must succeed. Returns what `run` said."""
        assert self.run(script, *flags) == 0, self.messages
        return self.messages

    def said(self, *arguments, status=0):
        """All that `changes` prints."""
        done = self.changes(*arguments)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def follow(self, text, start="egressguard changes"):
        """Runs the last command of that kind in `text`, exactly as it was printed."""
        return self.outside(re.findall(rf"{start}.*", text)[-1])

    def read(self, name):
        return (self.work / name).read_text()

    def has(self, name):
        return (self.work / name).exists() or (self.work / name).is_symlink()

    @property
    def subjects(self):
        return self.outside("git log --format=%s").splitlines()

    @property
    def status(self):
        return self.outside("git status --porcelain")


class Quick(Developer):
    """The same, many times faster: the workspace's code runs in this process, and a run starts no guard."""

    def __init__(self, folder, monkeypatch, which_git="git-newest"):
        super().__init__(folder, which_git, user="root")
        for name in list(os.environ):
            if name.startswith(("GIT_", "XDG_", "EGRESSGUARD_")):
                monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(self.work)
        self.workspaces = Workspaces(self.log.parent, compile_filter)

    def does(self, script, name=None, fresh=False, **request):
        said, chosen = [], name or f"run-{os.urandom(3).hex()}"
        self.workspace = workspace = choose(
            self.workspaces, self.work, chosen, said.append, named=bool(name), fresh=fresh
        )
        try:
            prepare(workspace, Request(insist=bool(name), **request), said.append)
            mounts = ["--dev-bind", "/", "/", "--tmpfs", "/run", "--bind", workspace.copy, self.work]
            mounts += ["--ro-bind", workspace.folder / "history", HISTORY_INSIDE, "--chdir", self.work]
            self.outside(shlex.join(map(str, [need("bwrap"), *mounts, "sh", "-ec", script])))
            with workspace.locked():
                Work(workspace).note_end_of_run()
        finally:
            workspace.release()
        return "\n".join(said)

    def changes(self, *arguments):
        done = CliRunner().invoke(command, arguments, catch_exceptions=False)
        return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


def contents(folder):
    """Every file below it, with its permissions, apart from git's own."""
    paths = (path for path in folder.rglob("*") if ".git" not in path.relative_to(folder).parts)
    return {
        str(path.relative_to(folder)): (
            str(path.readlink()) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode & 0o777)
        )
        for path in paths
        if path.is_symlink() or path.is_file()
    }
