"""Joining the user's terminal to the jail's own.

The user's never enters the jail, which so cannot push input into it, nor read it from the background.
"""

import fcntl
import os
import select
import termios
import time
import tty
from contextlib import suppress
from typing import Any

from egressguard.jail.screen import Screen
from egressguard.jail.streams import say
from egressguard.jail.terminal_keys import CTRL_BRACKET, Keys
from egressguard.jail.terminal_output import OutputFilter

_PIECE = 64 * 1024
_SAVE_TITLE, _RESTORE_TITLE, _BELL = b"\x1b[22;0t", b"\x1b[23;0t", b"\a"
_SAVE_CURSOR, _RESTORE_CURSOR = b"\x1b7", b"\x1b8"
_ENTER_ALTERNATE, _LEAVE_ALTERNATE, _CLEAR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[H\x1b[2J"
_SHOW_CURSOR, _HIDE_CURSOR = b"\x1b[?25h", b"\x1b[?25l"
_PLAIN_KEYS, _EARLIER_KEYS = b"\x1b[>0u", b"\x1b[<u"
# These undo what the jail could have left to garble our words. The first also moves the cursor. The second
# ends held-back drawing, cut-off lines, insert mode, hidden text and another character set.
_NO_MARGINS = b"\x1b[?69l\x1b[r"
_PLAIN_TEXT = b"\x1b[?2026l\x1b[?7h\x1b[4l\x1b[m\x1b(B\x0f"
# How long the rest of a sequence may take to arrive. The program must get Esc promptly, while on our screen
# the rest of a slow reply must not pass for typing.
SECONDS_FOR_A_KEY, _SECONDS_FOR_A_REPLY = 0.05, 2
_SECONDS_AT_ANOTHER_SIZE = 0.15
_MOST_TYPED = 1024 * 1024


def terminal_streams() -> list[int]:
    return [number for number in range(3) if os.isatty(number)]


def in_foreground(stream: int) -> bool:
    try:
        return os.tcgetpgrp(stream) == os.getpgrp()
    except OSError:
        # Not our controlling terminal, so job control does not apply.
        return True


class Terminal:
    """`master` and `inner` are the two ends of the jail's terminal. Ctrl-] opens `screen`."""

    def __init__(self, master: int, inner: int, screen: Screen) -> None:
        self.master = master
        # Held open, so that the master never reports a hang-up while the jail runs.
        self.inner = inner
        self.typed = b""
        self._streams = terminal_streams()
        self._output = next((number for number in self._streams if number), 0)
        self._has_keyboard = 0 in self._streams
        self._saved: list[Any] | None = None
        self._changed = False
        self._title = ""
        self._title_was_replaced = False
        self._may_be_garbled = False
        self._filter, self._keys = OutputFilter(), Keys()
        self._screen = screen
        # While our screen is open, the jail's output must be left unread.
        self.paused = False
        self._frame = b""
        self._unsaid: list[str] = []
        self._resize_at: float | None = None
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

    @property
    def wants_keys(self) -> bool:
        """Also while the jail reads none, or it could keep Ctrl-] from us."""
        return self.holds_keyboard and (self.paused or len(self.typed) < _MOST_TYPED)

    @property
    def awaits_rest_of_key(self) -> bool:
        return bool(self._keys.unfinished)

    def resize(self) -> None:
        self._frame = b""
        with suppress(OSError):
            size = fcntl.ioctl(self._output, termios.TIOCGWINSZ, bytes(8))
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
        self.close_screen()
        if self._may_be_garbled and in_foreground(self._output):
            self._write(_SAVE_CURSOR + _NO_MARGINS + _RESTORE_CURSOR + _PLAIN_TEXT)
            self._may_be_garbled = False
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
        self._has_keyboard = bool(keys)
        was_paused, for_jail = self.paused, bytearray()
        for each in self._keys.feed(keys):
            if self.paused:
                # What came together with Ctrl-] was sent before anyone could have read the screen.
                if was_paused and each.key and each.is_press and not self._screen.press(each.key):
                    self.close_screen()
            elif each.key == CTRL_BRACKET:
                if each.is_press:
                    self._open_screen()
            else:
                for_jail += each.raw
        self.typed += for_jail
        self.pass_keys()

    def catch_up(self) -> None:
        """Called after every event, and at least at every tick."""
        rest = self._keys.give_up_after(_SECONDS_FOR_A_REPLY if self.paused else SECONDS_FOR_A_KEY)
        if not self.holds_keyboard:
            self.close_screen()
        if self.paused:
            self._draw()
            return
        self.typed += rest
        if self._resize_at and time.monotonic() >= self._resize_at:
            self._resize_at = None
            self.resize()

    def _open_screen(self) -> None:
        self.paused, self._frame = True, b""
        self._screen.open()
        switch = _SAVE_CURSOR if self._filter.on_alternate_screen else _ENTER_ALTERNATE
        self._write(switch + _NO_MARGINS + _PLAIN_TEXT + _PLAIN_KEYS + _SHOW_CURSOR + _CLEAR)

    def _draw(self) -> None:
        rows = columns = 0
        with suppress(termios.error):
            rows, columns = termios.tcgetwinsize(self._output)
        lines = self._screen.frame(max(columns, 20) if columns else 80, rows or 24)
        frame = ("\x1b[H" + "\x1b[K\r\n".join(lines) + "\x1b[J").encode(errors="backslashreplace")
        if frame != self._frame:
            self._write(frame)
            self._frame = frame

    def close_screen(self) -> None:
        if not self.paused:
            return
        self.paused = False
        switch = _RESTORE_CURSOR if self._filter.on_alternate_screen else _LEAVE_ALTERNATE
        self._write(_CLEAR + _EARLIER_KEYS + switch + _HIDE_CURSOR * self._filter.cursor_is_hidden)
        # Programs redraw only if the size really changes, so it is one column off for a moment.
        rows, columns = termios.tcgetwinsize(self.master)
        termios.tcsetwinsize(self.master, (rows, abs(columns - 1)))
        self._resize_at = time.monotonic() + _SECONDS_AT_ANOTHER_SIZE
        while self._unsaid:
            say(self._unsaid.pop(0))

    def say(self, message: str) -> None:
        """On our screen, a message would scroll the question away, and would be lost at the next drawing."""
        if self.paused:
            self._unsaid.append(message)
        else:
            say(message)

    def pass_keys(self) -> None:
        with suppress(OSError):
            self.typed = self.typed[os.write(self.master, self.typed) :]

    def show_output(self) -> bool:
        """Whether there was any."""
        try:
            output = os.read(self.master, _PIECE)
        except OSError:
            return False
        shown = self._filter.feed(output)
        self._title_was_replaced |= b"\x1b]0;" in shown or b"\x1b]2;" in shown
        self._may_be_garbled |= b"\x1b" in shown or b"\x0e" in shown
        self._write(shown)
        return bool(output)

    def set_title(self, title: str, *, ring: bool) -> None:
        """Agents set the title too, so ours is put back."""
        if os.environ.get("TERM", "dumb") in ("dumb", "linux"):
            return
        if not title:
            self.restore_title()
        elif (title != self._title or self._title_was_replaced) and in_foreground(self._output):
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
                select.select([], [self._output], [])
                with suppress(BlockingIOError):
                    rest = rest[os.write(self._output, rest) :]
