"""Joining the user's terminal to the jail's own.

The user's never enters the jail, which so cannot push input into it, nor read it from the background.
"""

import fcntl
import os
import re
import select
import termios
import tty
from contextlib import suppress
from typing import Any

_PIECE = 64 * 1024
_SAVE_TITLE, _RESTORE_TITLE, _BELL = b"\x1b[22;0t", b"\x1b[23;0t", b"\a"
# Output that stops inside an escape sequence or a character. Ours must not come between its halves.
_UNFINISHED = re.compile(rb"(?:\x1b(?:\[[ -?]*|[]P_^X][^\a\x1b]*\x1b?|[ -/]*)|[\x80-\xff])\Z")


def terminal_streams() -> list[int]:
    return [number for number in range(3) if os.isatty(number)]


def in_foreground(stream: int) -> bool:
    try:
        return os.tcgetpgrp(stream) == os.getpgrp()
    except OSError:
        # Not our controlling terminal, so job control does not apply.
        return True


class Terminal:
    """`master` and `inner` are the two ends of the jail's terminal."""

    def __init__(self, master: int, inner: int) -> None:
        self.master = master
        # Held open, so that the master never reports a hang-up while the jail runs.
        self.inner = inner
        self.typed = b""
        self._streams = terminal_streams()
        self._screen = next((number for number in self._streams if number), 0)
        self._has_keyboard = 0 in self._streams
        self._saved: list[Any] | None = None
        self._changed = False
        self._title = ""
        self._title_was_replaced = False
        self._tail = b""
        os.set_blocking(master, False)
        with suppress(termios.error):
            modes = termios.tcgetattr(self._streams[0])
            if not self._has_keyboard or 1 not in self._streams:
                # The user's terminal goes on translating line ends.
                modes[tty.OFLAG] &= ~termios.OPOST
            # In the background, the modes that we see are those of the shell's line editor.
            if in_foreground(self._streams[0]):
                termios.tcsetattr(inner, termios.TCSANOW, modes)
        self.resize()

    @property
    def holds_keyboard(self) -> bool:
        return self._saved is not None and self._has_keyboard

    def resize(self) -> None:
        with suppress(OSError):
            size = fcntl.ioctl(self._screen, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def take_keyboard(self) -> None:
        """Called often, since a shell's `fg` sends no signal to a job that is running."""
        if not self._has_keyboard:
            return
        if not in_foreground(0):
            self._saved = None
        elif self._saved is None:
            with suppress(termios.error):
                self._saved = termios.tcgetattr(0)
                raw = termios.tcgetattr(0)
                tty.cfmakeraw(raw)
                if 1 not in self._streams:
                    # The rest of a pipeline writes to the terminal too.
                    raw[tty.OFLAG] = self._saved[tty.OFLAG]
                termios.tcsetattr(0, termios.TCSADRAIN, raw)
                # Another run may have made it raw already, and will put it back.
                self._changed = termios.tcgetattr(0) != self._saved
            self.resize()

    def release_keyboard(self) -> None:
        saved, self._saved = self._saved, None
        if saved and self._changed and in_foreground(0):
            with suppress(termios.error):
                # Drops unread input: it may be the terminal's answer to something that the jail printed.
                termios.tcsetattr(0, termios.TCSAFLUSH, saved)

    def read_keys(self) -> None:
        try:
            keys = os.read(0, _PIECE)
        except BlockingIOError:
            return
        except OSError:
            keys = b""
        self.typed += keys
        self._has_keyboard = bool(keys)
        self.pass_keys()

    def pass_keys(self) -> None:
        with suppress(OSError):
            self.typed = self.typed[os.write(self.master, self.typed) :]

    def show_output(self) -> bool:
        """Whether there was any."""
        try:
            output = os.read(self.master, _PIECE)
        except OSError:
            return False
        if output:
            self._tail = (self._tail + output)[-1024:]
            self._title_was_replaced |= b"\x1b]0;" in output or b"\x1b]2;" in output
        self._write(output)
        return bool(output)

    def set_title(self, title: str, *, ring: bool) -> None:
        """Agents set the title too, so ours is put back. It waits for a gap in the output."""
        if _UNFINISHED.search(self._tail) or os.environ.get("TERM", "dumb") in ("dumb", "linux"):
            return
        if not title:
            self.restore_title()
        elif (title != self._title or self._title_was_replaced) and in_foreground(self._screen):
            text = b"\x1b]2;%b\x1b\\" % title.encode("ascii", "backslashreplace")
            self._write(_SAVE_TITLE * (not self._title) + text + _BELL * (ring and title != self._title))
            self._title, self._title_was_replaced = title, False

    def restore_title(self) -> None:
        if self._title:
            self._write(_RESTORE_TITLE)
            self._title = ""

    def _write(self, rest: bytes) -> None:
        with suppress(OSError):
            while rest:
                select.select([], [self._screen], [])
                with suppress(BlockingIOError):
                    rest = rest[os.write(self._screen, rest) :]
