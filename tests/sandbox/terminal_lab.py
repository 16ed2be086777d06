"""A user's terminal window, in which a test types and reads what a person would see."""

import os
import re
import select
import subprocess
import termios
import time
from contextlib import suppress

import pyte

from tests.lab.programs import need

CTRL_BRACKET = "\x1d"
# The emulator would print parts of these as text.
_UNKNOWN_TO_PYTE = re.compile(
    rb"\x1b\[[<=>?][0-9;]*[umq]|\x1b\[[0-9;]*:[0-9;:]*m|\x1b[P_].*?\x1b\\", re.DOTALL
)
_UNFINISHED = re.compile(rb"\x1b(\[[0-?]*|[P_][^\x1b]*\x1b?)?\Z")


class Window:
    """Runs `egressguard ARGUMENTS...` as the jail's user. `printed` holds every byte that it has printed."""

    def __init__(self, jail, *arguments, size=(30, 100), **streams):
        self.master, line = os.openpty()
        termios.tcsetwinsize(self.master, size)
        self.screen = pyte.Screen(size[1], size[0])
        self.screen.write_process_input = self.type
        self._stream, self._unfinished = pyte.ByteStream(self.screen), b""
        self.printed = b""
        jail.give_to_user(jail.folder)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), line) | streams
        self.process = subprocess.Popen(
            [
                need("setsid"),
                *["--ctty"] * (streams["stdin"] == line),
                *jail.as_user(*jail.program, *arguments),
            ],
            cwd=jail.work,
            env=jail.environment | {"TERM": "xterm-256color", "LANG": "C.UTF-8"},
            **streams,
        )
        os.close(line)

    def type(self, keys):
        os.write(self.master, keys.encode())

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def read(self, seconds=0.1):
        """False once nothing holds the terminal any more."""
        if not select.select([self.master], [], [], seconds)[0]:
            return True
        try:
            output = os.read(self.master, 65536)
        except OSError:
            return False
        self.printed += output
        output = _UNKNOWN_TO_PYTE.sub(b"", self._unfinished + output)
        cut = found.start() if (found := _UNFINISHED.search(output)) else len(output)
        self._stream.feed(output[:cut])
        self._unfinished = output[cut:]
        return True

    def wait_until(self, condition, what="a condition"):
        deadline = time.monotonic() + 90
        while not (result := condition()):
            assert self.read() and time.monotonic() < deadline, f"{what} never came:\n{self.text}"
        return result

    def expect(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.text), repr(pattern))

    def press_until(self, keys, condition):
        """Agents ignore a key that comes just after a screen is drawn, so it is pressed again if need be."""
        for _ in range(10):
            self._watch(0.3, lambda: False)
            self.type(keys)
            if self._watch(10, condition):
                return
        raise AssertionError(f"{keys!r} had no effect:\n{self.text}")

    def _watch(self, seconds, condition):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline and self.read():
            pass
        return condition()

    def finish(self):
        deadline = time.monotonic() + 120
        while self.read():
            assert time.monotonic() < deadline, f"the run never ended:\n{self.text}"
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()
