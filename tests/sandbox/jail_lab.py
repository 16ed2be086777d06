"""A real `egressguard run` in the lab. A start is slow, so a jail stays open for many commands."""

import json
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from tests.lab import wire
from tests.lab.git_server import AUTHOR
from tests.lab.guard import BIN, ROOT, clean_environment
from tests.lab.programs import need
from tests.sandbox import jail_user

# For `Jail.prelude`.
NO_PROXY_VARIABLES = """
unset $(env | cut -d= -f1 | grep -i proxy)
"""
_SHELL_SERVER = """
import json, subprocess, sys
for line in sys.stdin:
    done = subprocess.run(
        ["sh", "-ec", json.loads(line)], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=90
    )
    print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def git(folder, *arguments):
    environment = clean_environment(folder, GIT_CONFIG_NOSYSTEM=1, **AUTHOR)
    command = [
        need("git"),
        "-c",
        "safe.directory=*",
        "-c",
        "protocol.file.allow=always",
        *map(str, arguments),
    ]
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, capture_output=True, text=True
    ).stdout


class Jail:
    """`work` is the working directory, and lies in `home`, as a user's projects do."""

    def __init__(self, folder, user="root"):
        need("bwrap")
        self.folder = folder
        self.user = user
        self.home = folder / "home"
        self.work = self.home / "project"
        self.work.mkdir(parents=True, exist_ok=True)
        self.log = self.home / ".local/state/egressguard/decisions.jsonl"
        self.program = [BIN / "egressguard"]
        self.environment = clean_environment(self.home)
        self.process = None
        # Comes before each script.
        self.prelude = ""

    def give_to_user(self, *paths):
        if self.user != "root" and jail_user.can_switch_users():
            subprocess.run(
                ["chown", "-hR", "--from=0", f"{jail_user.USER}:{jail_user.USER}", *paths], check=True
            )

    def command(self, *arguments, action="run"):
        return self.as_user(*self.program, action, *arguments)

    def as_user(self, *command):
        if self.user != "root":
            reach = (self.folder, ROOT, sys.prefix, sys.base_prefix)
            command = [sys.executable, jail_user.__file__, *reach, "--", *command]
        return list(map(str, command))

    def launch(self, *arguments, **options):
        self.give_to_user(self.folder)
        self._messages = self.folder / f"messages-{id(self)}.txt"
        with self._messages.open("w") as messages:
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": messages} | options
            self.process = subprocess.Popen(
                self.command(*arguments), cwd=self.work, env=self.environment, text=True, **options
            )
        return self

    def run(self, script, *flags):
        return self.launch(*flags, "--", "sh", "-ec", self.prelude + script).finish()

    def changes(self, *arguments):
        self.give_to_user(self.folder)
        command = self.command(*arguments, action="changes")
        return subprocess.run(command, cwd=self.work, env=self.environment, capture_output=True, text=True)

    def outside(self, script):
        """The output of a script that the user runs in their own folder."""
        self.give_to_user(self.folder)
        command = self.as_user("/bin/sh", "-ec", script)
        done = subprocess.run(command, cwd=self.work, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def open(self, *flags, **options):
        """Returns at once. The first `sh` waits."""
        return self.launch(*flags, "--", sys.executable, "-Ic", _SHELL_SERVER, **options)

    def sh(self, script):
        self.process.stdin.write(json.dumps(self.prelude + script) + "\n")
        self.process.stdin.flush()
        answer = self.process.stdout.readline()
        assert answer, f"the jail has ended:\n{self.messages}"
        return subprocess.CompletedProcess(script, *json.loads(answer))

    def output(self, script):
        done = self.sh(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def python(self, program):
        return self.output(f"{sys.executable} -I - <<'END'\n{textwrap.dedent(program)}\nEND")

    def successes(self, *scripts):
        return [script for script in scripts if self.sh(script).returncode == 0]

    def wait_until(self, script):
        wire.wait_for(lambda: self.sh(script).returncode == 0, what=script)

    def save(self, path, text):
        """By rename, as most editors do."""
        fresh = write(path.with_name(".being-saved"), text)
        self.give_to_user(fresh)
        fresh.replace(path)

    def records(self, **wanted):
        records = map(json.loads, self.log.read_bytes().split(b"\n")[:-1])
        return [record for record in records if wanted.items() <= record.items()]

    @property
    def messages(self):
        return self._messages.read_text()

    def finish(self):
        self.process.communicate(timeout=60)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.wait(60)


def descendants(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        # A thread or a child may end meanwhile.
        with suppress(FileNotFoundError, ProcessLookupError):
            for child in map(int, (task / "children").read_text().split()):
                found.append(child)
                found += descendants(child)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
