"""Telling the keys that the user presses from what the terminal sends by itself, such as its replies."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

CTRL_BRACKET = "\x1d"

_PIECE = re.compile(
    rb"""
      (?P<open> \x1b (?: \[M.{0,2} | \[[0-?]*+[ -/]*+ | []P_^X][^\a\x1b]*+\x1b? | O )? \Z )
    | \x1b (?: \[M... | \[[0-?]*+[ -/]*+[@-~] | []P_^X][^\a\x1b]*+(?:\a|\x1b\\)? | O?[ -~] )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
# A program can ask for keys in these encodings. `latin` is the key's meaning on an English keyboard.
_KITTY_KEY = re.compile(
    rb"\x1b\[(?P<code>\d{1,7})(?::\d*(?::(?P<latin>\d{1,7}))?)?"
    rb"(?:;(?P<modifiers>\d{0,3})(?::(?P<event>\d))?(?:;[\d:]*)?)?u"
)
_XTERM_KEY = re.compile(rb"\x1b\[27;(?P<modifiers>\d{1,3});(?P<code>\d{1,7})~")
_SHIFT, _CTRL, _LOCKS = 1, 4, 64 | 128
_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
_LONGEST_SEQUENCE = 64 * 1024
_LONGEST_GAP_IN_A_PASTE = 5


class Input(NamedTuple):
    raw: bytes
    # The ASCII character that was typed. Empty for anything else, such as a reply, the mouse or pasted text.
    key: str = ""
    # False when kitty reports that the key is held down or let go.
    is_press: bool = True


class Keys:
    def __init__(self) -> None:
        self.unfinished = b""
        self._read_at = 0.0
        self._pasting = False

    def feed(self, data: bytes) -> Iterator[Input]:
        # The end of a paste can get lost, and Ctrl-] must not then stay out of use.
        self._pasting &= time.monotonic() < self._read_at + _LONGEST_GAP_IN_A_PASTE
        data, self.unfinished, self._read_at = self.unfinished + data, b"", time.monotonic()
        for piece in _PIECE.finditer(data):
            if piece["open"] and len(piece[0]) <= _LONGEST_SEQUENCE:
                self.unfinished = piece[0]
                continue
            if piece[0] in (_PASTE_START, _PASTE_END):
                self._pasting = piece[0] == _PASTE_START
            yield Input(piece[0]) if self._pasting else _read_key(piece[0])

    def give_up_after(self, seconds: float) -> bytes:
        """What looked like the start of a sequence, but was a key such as Esc."""
        if time.monotonic() < self._read_at + seconds:
            return b""
        rest, self.unfinished = self.unfinished, b""
        return rest


def _read_key(raw: bytes) -> Input:
    if len(raw) == 1:
        return Input(raw, raw.decode("ascii", "ignore"))
    if not (found := _KITTY_KEY.fullmatch(raw) or _XTERM_KEY.fullmatch(raw)):
        return Input(raw)
    parts = found.groupdict()
    code, modifiers = int(parts["code"]), (int(parts["modifiers"] or 1) - 1) & ~_LOCKS
    if code > 127:
        code = int(parts.get("latin") or code)
    if code > 127 or modifiers not in (0, _SHIFT, _CTRL):
        return Input(raw)
    if modifiers == _CTRL:
        if code < ord("@"):
            return Input(raw)
        code &= 0x1F
    return Input(raw, chr(code), parts.get("event") in (None, b"1"))
