"""The screen behind Ctrl-], and what a jail cannot do with the user's terminal."""

import subprocess
import sys

import pytest

from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import Jail, write
from tests.sandbox.terminal_lab import CTRL_BRACKET, Window

# It keeps every byte that reaches its terminal in `heard`, and runs each line that starts with a $.
PROGRAM = r"""
import os, signal, subprocess, termios, tty
tty.setraw(0)
signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"redrawn at %d\r\n" % termios.tcgetwinsize(1)[1]))
os.write(1, b"ready\r\n")
line = b""
with open("heard", "wb", buffering=0) as heard:
    while not line.endswith(b"$exit\r"):
        line += (key := os.read(0, 1))
        heard.write(key)
        if key == b"\r" and b"$" in line and not line.endswith(b"$exit\r"):
            subprocess.Popen(line.partition(b"$")[2].strip(), shell=True, stdin=subprocess.DEVNULL)
            line = b""
"""
PRESS = r"""
import fcntl, os, termios
for key in (b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~", b"\x1b]2;\x1d\a\x1b[21t", b"\x1bP1;1|17/1d\x1b\\"):
    for handle in (1, os.open("/dev/tty", os.O_RDWR)):
        os.write(handle, key)
        try:
            fcntl.ioctl(handle, termios.TIOCSTI, key[:1])
        except OSError:
            pass
print("tried")
"""
BODY = HELLO.decode().strip()


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        write(jail.work / "program.py", PROGRAM)
        yield jail


def start(jail, *flags):
    window = Window(jail, "run", "--name=n", *flags, "--", sys.executable, "-I", "program.py")
    window.expect("ready")
    return window


def heard(jail):
    (path,) = jail.log.parent.glob("**/heard")
    return path.read_bytes()


def test_the_user_answers_on_a_screen_that_the_jail_can_neither_open_nor_hear(jail, lab):
    write(jail.work / "press.py", PRESS)
    with start(jail, "--ask") as window:
        commands = f"${sys.executable} press.py; echo x > made; curl -s http://10.0.0.1/ http://new.test/\r"
        window.type(commands)
        window.wait_until(lambda: b"new.test:80 is waiting: press Ctrl-]" in window.printed)
        assert "tried" in window.text and b"Enter goes back" not in window.printed
        assert b"\x1b]2;\x1d" not in window.printed and b"\x1bP1;1|" not in window.printed

        window.type("\x1b[93;5u")
        window.expect(
            r"(?s)Refused\n.*10\.0\.0\.1:80.*Changes\n.*added +made.*Question\n +new\.test:80.*\[y\]es"
        )
        # Neither the terminal's replies nor pasted text answer, and a key alone does not.
        window.type("\x1b[?2026;2$y\x1b]ly\r\x1b\\\x1b[200~y\r\x1b[201~nx\x7f")
        window.expect(r"kip\? n\n|kip\? n$")
        assert not lab.dns.asked("new.test") and not jail.records(event="approval")
        window.type("\x15y\r")
        window.expect("Approved new.test:80")
        window.wait_until(lambda: jail.records(event="close", host="new.test"))
        window.type("z")
        window.expect("> z")
        assert BODY.encode() not in window.printed

        window.type(CTRL_BRACKET)
        window.expect(BODY)
        window.expect("redrawn at 100")
        window.type("\x1b")
        window.wait_until(lambda: heard(jail).endswith(b"\x1b"))
        assert heard(jail) == commands.encode() + b"\x1b"


def test_an_answer_is_for_the_question_that_was_shown_and_a_refusal_can_be_taken_back(jail, lab):
    stop = write(jail.home / "signals/wait").parent
    with start(jail, "--ask", f"--mount={stop}:ro") as window:
        swap = f"while test -e {stop}/wait; do sleep 0.05; done; kill $!; curl -s http://second.test/"
        window.type(f"$curl -s http://first.test/ & {swap}\r")
        window.wait_until(lambda: b"first.test:80 is waiting" in window.printed)
        window.type(CTRL_BRACKET)
        window.expect("Question\n +first.test:80")
        (stop / "wait").unlink()
        window.expect(r"(?s)1 more after it\n +first.test:80.*withdrawn")
        window.type("y\r")
        window.expect(r"(?s)no question.*Question\n +second.test:80")
        assert not lab.dns.asked("second.test")
        window.type("n\r")
        window.expect("Rejected second.test:80")
        window.type("always second.test:80\r")
        window.expect("(?s)Approved second.test:80.*Added at")
        assert "second.test:80" in (jail.home / ".config/egressguard/policy.yaml").read_text()
        window.type("\r$curl -s http://second.test/\r")
        window.expect(BODY)


def test_a_held_request_can_be_read_whole(jail, lab):
    policy = "allow: [{host: api.test, methods: [GET], ask: true}]"
    write(jail.home / ".config/egressguard/policy.yaml", policy)
    with start(jail, "--ask") as window:
        window.type("$seq 60 | curl -s -X PUT --data-binary @- http://api.test/it\r")
        window.wait_until(lambda: b"is waiting" in window.printed)
        window.type(CTRL_BRACKET)
        window.expect(r"(?s)\[m\]ore.*\| 60\n.*PUT http://api.test\S*/it.*Send this request")
        window.type("m\r")
        window.expect(r"\| 20\n")
        assert not lab.origin.requests
        window.type("y\r")
        window.wait_until(lambda: any(seen.method == "PUT" for seen in lab.origin.requests))


def test_the_outcome_of_an_answer_does_not_push_the_next_question_out_of_sight(jail):
    policy = "allow: [{host: api.test, methods: [GET], ask: true}]"
    write(jail.home / ".config/egressguard/policy.yaml", policy)
    with start(jail, "--ask") as window:
        window.type("$curl -s -X PUT http://api.test/$(seq -s- 900); curl -s http://new.test/\r")
        window.wait_until(lambda: b"is waiting" in window.printed)
        window.type(CTRL_BRACKET)
        window.expect("Send this request")
        window.type("n\r")
        window.expect(r"(?s)run n\.\n.*Question\n +new\.test:80.*\[a\]lways")


def test_where_the_jail_can_draw_through_a_pipe_an_answer_must_name_its_host(jail, lab):
    arguments = ("run", "--name=n", "--ask", "--", "curl", "-s", "http://new.test/")
    with Window(jail, *arguments, stdout=subprocess.PIPE) as window:
        window.wait_until(lambda: b"is waiting" in window.printed)
        window.type(CTRL_BRACKET)
        window.expect("new.test:80")
        window.type("y\r")
        assert window.expect("answers nothing|Approved")[0] != "Approved" and not lab.dns.asked("new.test")
        window.type("yes new.test\r")
        window.expect("Approved new.test:80")
        with window.process.stdout as piped:
            assert piped.read(len(HELLO)) == HELLO


def test_the_guards_messages_wait_until_the_screen_is_closed(jail):
    policy = write(jail.home / ".config/egressguard/policy.yaml", "allow: []")
    with start(jail) as window:
        window.type(CTRL_BRACKET)
        window.expect("This run does not ask")
        jail.save(policy, "allow: [{hots: api.test}]")
        window.wait_until(lambda: jail.records(event="policy", result="failed"))
        window.type("z")
        window.wait_until(lambda: b"> z" in window.printed)
        window.type(CTRL_BRACKET)
        window.wait_until(lambda: b"hots" in window.printed and b"\x1b[?1049l" in window.printed)
        assert b"hots" not in window.printed.partition(b"\x1b[?1049l")[0]


def test_what_is_said_after_the_run_can_be_read(jail):
    script = r"touch made; printf 'one\n\033[8m\033(0\033[1;2r\033[9H'"
    with Window(jail, "run", "--name=n", "--", "sh", "-c", script) as window:
        window.expect(r"(?s)one\n.*\[k\]eep it")
        after = window.printed.partition(b"\x1b[9H")[2].partition(b"egressguard")[0]
        assert all(undoing in after for undoing in (b"\x1b[m", b"\x1b(B", b"\x1b[r"))


def test_the_screen_outlasts_the_command_and_a_jail_that_reads_nothing_cannot_block_it(jail):
    stop = write(jail.home / "signals/wait").parent
    script = rf"""stty raw -echo; touch made; printf '\033[?1049h\033[?25lready'
        while test -e {stop}/wait; do sleep 0.05; done"""
    with Window(jail, "run", "--name=n", f"--mount={stop}:ro", "--", "sh", "-c", script) as window:
        window.expect("ready")
        window.type("x" * 100_000 + CTRL_BRACKET)
        window.expect("This run does not ask")
        (stop / "wait").unlink()
        # At the prompt that follows the run, this would apply its work.
        window.type("a\r")
        window.expect("That answers nothing here")
        window.type("\r")
        window.expect(r"\[k\]eep it")
        window.type("\r")
        assert window.finish() == 0 and not (jail.work / "made").exists()
        assert b"\x1b[?1049l" not in window.printed and window.screen.cursor.hidden


@pytest.mark.parametrize("terminal", ["stdout", "stderr"])
def test_the_clipboard_is_out_of_reach_when_only_an_output_is_a_terminal(jail, terminal):
    streams = {name: subprocess.DEVNULL for name in ("stdin", "stdout", "stderr") if name != terminal}
    script = rf"""for out in /dev/{terminal} /dev/tty; do
        printf 'a\033]5' > $out; sleep 0.1; printf '2;c;?\007\033[1mb' > $out; done"""
    with Window(jail, "run", "--name=n", "--", "sh", "-ec", script, **streams) as window:
        assert window.finish() == 0
        assert b"a\x1b[1mb" * 2 in window.printed and b"\x1b]" not in window.printed
        assert b"c;?" not in window.printed
