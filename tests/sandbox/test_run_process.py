"""`run` as a process: streams, signals, exit codes, the terminal, and several at once."""

import os
import select
import shlex
import signal
import subprocess
import sys
import termios
import time

import pytest

from tests.lab import wire
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, descendants, is_running, write

CLIENTS = """
clients:
  builder: {from: ["listener:build"], allow: [cache.test]}
  default: {}
"""


def test_several_at_once_each_print_their_own_refusals(lab, tmp_path):
    policy = write(tmp_path / "policy/policy.yaml", CLIENTS)
    with Jail(tmp_path) as first, Jail(tmp_path) as second, Jail(tmp_path) as builder:
        first.open("--policy", policy)
        second.open("--policy", policy, "--report")
        builder.open("--policy", policy, "--client", "builder", "--name", "quiet")
        first.output("curl -s http://cache.test/ http://cache.test/ 'http://[2001:db8::5]/'")
        second.output("curl -fs http://reported.test/")
        builder.output("curl -fs http://cache.test/")
        first.log.rename(first.log.with_name("moved-by-logrotate"))
        first.output("curl -s http://after-rotation.test/")
        assert [jail.finish() for jail in (first, second, builder)] == [0, 0, 0]

    assert [line.split() for line in first.messages.splitlines() if "host_not_allowed" in line] == [
        ["2", "host_not_allowed", "cache.test:80"],
        ["1", "host_not_allowed", "[2001:db8::5]:80"],
        ["1", "host_not_allowed", "after-rotation.test:80"],
    ]
    assert "refused 4 requests" in first.messages
    assert "would have refused 1 request " in second.messages
    assert "cache.test" not in second.messages
    assert builder.messages == ""


def test_streams_arguments_and_the_exit_code_pass_through_and_nothing_lingers(lab, tmp_path):
    with Jail(tmp_path) as jail:
        script = 'sleep 100 & cat; printf %s "$1"; echo complaint >&2; yes | head -0; exit 42'
        odd = os.fsdecode(b"--help \xff")
        jail.launch(
            "--name=quiet", "--allow", "a.test", "sh", "-c", script, "sh", odd, errors="surrogateescape"
        )
        # The pipe closes only once the `sleep` is gone too.
        assert jail.process.communicate("typed\r", timeout=60)[0] == "typed\n" + odd
        assert (jail.process.returncode, jail.messages) == (42, "complaint\n")


def test_a_missing_command_is_127(lab, tmp_path):
    with Jail(tmp_path) as jail:
        assert jail.launch("--", "no-such-command").finish() == 127
        assert "cannot run no-such-command: it is not found in the jail" in jail.messages


def test_signals_reach_the_command_and_not_the_guard(lab, tmp_path):
    with Jail(tmp_path) as jail:
        script = "trap 'curl -s http://a.test/' INT; echo ready; while :; do sleep 0.05; done"
        jail.launch("--allow", "a.test", "--", "sh", "-c", script, process_group=0)
        assert jail.process.stdout.readline() == "ready\n"
        os.killpg(jail.process.pid, signal.SIGINT)
        assert jail.process.stdout.readline() == "hello from the origin\n"
        jail.process.terminate()
        assert jail.finish() == 128 + signal.SIGTERM


def test_everything_dies_with_run(lab, tmp_path):
    with Jail(tmp_path).open() as jail:
        jail.output("true")
        family = descendants(jail.process.pid)
        assert len(family) >= 5
        jail.process.kill()
        wire.wait_for(lambda: not any(map(is_running, family)), what="the guard and the jail to end")


def test_a_bubblewrap_that_fails_is_explained_and_the_command_is_not_run(lab, tmp_path):
    with Jail(tmp_path) as jail:
        complaint = "bwrap: setting up uid map: Permission denied"
        write(tmp_path / "bin/bwrap", f"#!/bin/sh\necho '{complaint}' >&2; exit 1").chmod(0o755)
        swap = f'mount --bind {tmp_path}/bin/bwrap {need("bwrap")}; exec "$@"'
        jail.program = [need("unshare"), "--mount", "sh", "-ec", swap, "sh", *jail.program]
        assert jail.launch("--", "touch", "ran").finish() == 125
        assert complaint in jail.messages
        assert "namespaces" in jail.messages
        assert not (jail.work / "ran").exists()


def test_a_guard_that_cannot_start_is_explained_and_the_command_is_not_run(lab, tmp_path):
    with Jail(tmp_path) as jail:
        assert jail.launch("--log", write(tmp_path / "file") / "log", "--", "touch", "ran").finish() == 125
        assert "the guard did not start: cannot open the decision log" in jail.messages
        assert not (jail.work / "ran").exists()


class Console:
    """An interactive shell on a terminal, at which the test types."""

    def __init__(self, jail):
        self.master, self.line = os.openpty()
        termios.tcsetwinsize(self.master, (24, 200))
        self.unread = ""
        self.shell = subprocess.Popen(
            [need("setsid"), "--ctty", need("bash"), "--norc", "--noediting", "-i"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.line),
            cwd=jail.work,
            env=jail.environment | {"PS1": "outside> "},
        )
        self.expect("outside> ")

    def type(self, keys, expected):
        os.write(self.master, keys.encode())
        return self.expect(expected)

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self.unread:
            assert time.monotonic() < deadline, f"no {text!r} in {self.unread!r}"
            if select.select([self.master], [], [], 1)[0]:
                self.unread += os.read(self.master, 4096).decode()
        before, _, self.unread = self.unread.partition(text)
        return before

    def close(self):
        os.close(self.master)
        os.close(self.line)
        self.shell.wait(60)


INTERACTIVE = """
import fcntl, os, signal, sys, termios
def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
signal.signal(signal.SIGWINCH, lambda *_: say("size", *termios.tcgetwinsize(1)))
signal.signal(signal.SIGINT, lambda *_: say("interrupted"))
signal.signal(signal.SIGCONT, lambda *_: say("continued"))
try:
    fcntl.ioctl(open("/dev/tty"), termios.TIOCSTI, b"x")
except PermissionError:
    say("cannot push")
say("device", os.fstat(0).st_dev, "size", *termios.tcgetwinsize(1))
for line in sys.stdin:
    say(line.strip().upper())
sys.exit(7)
"""


@pytest.fixture
def console(lab, tmp_path):
    jail = Jail(tmp_path)
    write(jail.work / "interactive.py", INTERACTIVE)
    console = Console(jail)
    yield console
    console.close()


def test_an_interactive_program(console):
    modes = termios.tcgetattr(console.line)
    console.type(f"egressguard run -- {shlex.quote(sys.executable)} interactive.py\n", "cannot push\r\n")
    assert console.expect(" size 24 200\r\n") != f"device {os.fstat(console.line).st_dev}"
    console.type("hello\r", "hello\r\nHELLO\r\n")
    termios.tcsetwinsize(console.master, (50, 132))
    console.expect("size 50 132")
    console.type("\x03", "interrupted")

    assert "Stopped" in console.type("\x1a", "outside> ")
    assert termios.tcgetattr(console.line) == modes
    console.type("fg\n", "continued")
    console.type("again\r", "AGAIN")

    console.type("\x04", "outside> ")
    assert termios.tcgetattr(console.line) == modes
    console.type("echo status $?\n", "status 7")


def test_a_jail_in_the_background_gets_none_of_what_is_typed(console):
    # What we wait for must be in neither the echo of a command nor the job's pid, which the shell prints.
    console.type(
        "egressguard run -- sh -c 'echo jail-$((1+1)); head -1 > /tmp/stolen; cat /tmp/stolen' &\n", "jail-2"
    )
    console.type("echo shell-$((1+1))\n", "shell-2")
    console.type("fg\n", "cat /tmp/stolen'\r\n")
    wire.wait_for(lambda: not termios.tcgetattr(console.line)[3] & termios.ICANON)
    assert console.type("meant for it\r", "outside> ").endswith("meant for it\r\n" * 2)


def test_it_works_on_a_python_built_for_an_old_c_library(lab, tmp_path):
    """conda-forge's, which `make install` falls back to, lacks these functions."""
    start = "import os, signal; del os.memfd_create, os.pidfd_open, signal.pidfd_send_signal; "
    with Jail(tmp_path) as jail:
        if hasattr(os, "memfd_create"):
            jail.program = [sys.executable, "-Ic", start + "from egressguard.cli.main import main; main()"]
        assert jail.launch("--", "sh", "-c", "exit 7").finish() == 7, jail.messages
