"""What passes between the jail and the user's terminal, however it is cut into reads."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressguard.jail.terminal_keys import CTRL_BRACKET, Keys
from egressguard.jail.terminal_output import OutputFilter

CLIPBOARD = {
    "set": b"\x1b]52;c;c2VjcmV0\a",
    "read": b"\x1b]52;c;?\x1b\\",
    "leading zero": b"\x1b]052;c;c2VjcmV0\a",
    "control in the number": b"\x1b]5\x002;c;c2VjcmV0\a",
    "control after a harmless number": b"\x1b]1\n337;Copy=:c2VjcmV0\a",
    "C1": b"\x9d52;c;c2VjcmV0\x9c",
    "C1 in UTF-8": b"\xc2\x9d52;c;c2VjcmV0\xc2\x9c",
    "tmux": b"\x1bPtmux;\x1b\x1b]52;c;c2VjcmV0\a\x1b\\",
    "screen": b"\x1bP\x1b]52;c;c2Vj\x1b\\\x1bPcmV0\a\x1b\\",
    "inside a title": b"\x1b]2;title\x1b]52;c;c2VjcmV0\a",
    "kitty": b"\x1b]5522;type=read;dGV4dC9wbGFpbg==\x1b\\",
    "kitty's paste events": b"\x1b[?5522h",
    "kitty's remote control": b'\x1bP@kitty-cmd{"cmd":"get-text"}\x1b\\',
    "kitty's picture from a file": b"\x1b_Ga=T,t=t;L3RtcC94\x1b\\",
    "iTerm2": b"\x1b]1337;Copy=:c2VjcmV0\a",
    "iTerm2, older": b"\x1b]50;CopyToClipboard=\a",
    "urxvt": b"\x1b]777;clipboard;copy\a",
    "ConEmu's macro": b"\x1b]9;6;Paste(0)\a",
    "leaving UTF-8": b"\x1b%@",
}
# Each would outlast the clearing of the screen, keep our drawing from it, or make the terminal type.
AGAINST_OUR_SCREEN = {
    "output goes to the printer": b"\x1b[5i",
    "output goes to the status line": b"\x1b[1$}",
    "output goes to the Tektronix window": b"\x1b[?38h",
    "VT52 mode": b"\x1b[?2l",
    "text that cannot be erased": b"\x1bV",
    "black text": b"\x1b]10;#000000\a",
    "black text after a query": b"\x1b]10;?;#ffffff\a",
    "a black red": b"\x1b]4;1;#000000\a",
    "a tiny window": b"\x1b[8;2;20t",
    "a locked keyboard": b"\x1b[2h",
    "Enter is sent twice": b"\x1b[20h",
    "keys in Windows' encoding": b"\x1b[?9001h",
    "the mouse's position as typed letters": b"\x1b[?1005h",
    "replies that look like typing": b"\x1b G",
    "titles in hex, which can hold any key": b"\x1b[>0t",
    "the title is typed": b"\x1b[21t",
    "rxvt's reply with a line end": b"\x1bG",
    "a request that is echoed": b"\x1bP$qyes evil.test\x1b\\",
    "the start of ZMODEM": b"\x18",
    "a name for screen's window, which swallows what follows": b"\x1bk",
}
HARMLESS = [
    "plain \u201dtext\u201d52; \u275d \u2510 \U0001f426\r\n\a".encode(),
    b"caf\xe9 au lait",
    b"\x1b[1;38:2::1:2:3m\x1b[?1049h\x1b[>1u\x1b[2 q\x1b7\x1b(0\x1b[c",
    "\x1b]0;\u2733 title\a\x1b]8;;https://example.com/\x1b\\\x1b]11;?\a\x1b]9;4;1;50\a\x1b]9;Done\a".encode(),
    b"\x1b[?1002;1006;2004h\x1b[>4;2m\x1b[?u\x1b[?2026$p\x1b[3;9r\x1bM\x1b[4h\x1b[22;0;0t\x1b[!p\x1b=\x1b[6n",
    b"\x1b]4;1;?\a\x1b]12;red\a\x1b]112\a\x1b]104\a\x1bP$q q\x1b\\\x1b[>q\x1bc",
    b"\x1bP+q544e\x1b\\\x1bP0;1q#0~~\x1b\\\x1b_Gf=100,t=d;AAAA\x1b\\",
]


def filtered(output, size):
    stream = OutputFilter()
    return b"".join(stream.feed(output[at : at + size]) for at in range(0, len(output), size))


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_clipboard_sequences_are_dropped_and_the_rest_passes_unchanged(size):
    for name, sequence in CLIPBOARD.items():
        assert filtered(b"a" + sequence + b"b", size).replace(b"\x1b\\", b"") == b"ab", name
    for output in HARMLESS:
        assert filtered(output, size) == output


@pytest.mark.parametrize("size", [1, 1000])
def test_nothing_passes_that_could_hide_our_screen_or_type_on_it(size):
    assert [name for name, sequence in AGAINST_OUR_SCREEN.items() if filtered(sequence, size)] == []
    assert filtered(b"\x1b[?1049;38;25h", size) == b"\x1b[?1049;25h"


def test_a_reset_leaves_the_alternate_screen():
    stream = OutputFilter()
    stream.feed(b"\x1b[?1049h\x1b[?25l\x1bc")
    assert not stream.on_alternate_screen and not stream.cursor_is_hidden


PARTS = (
    b"\x1b ] P _ [ \\ 52 5 2 0 ; ? \a \0 \n \x7f \x18 \x9d \x90 \x9c \xc2 \xe2 tmux; \x1b]52; \x1b]2; \x1b\\"
)


@given(st.lists(st.sampled_from(PARTS.split(b" "))), st.integers(1, 9))
def test_no_mixture_leaves_anything_that_a_lenient_terminal_could_take_for_one(parts, size):
    output = b"".join(parts)
    shown = filtered(output, size)
    assert shown == filtered(output, 10_000)
    text = re.sub(r"[\0\n\x7f]", "", shown.decode(errors="surrogateescape"))
    assert not re.search(r"\x1b\]0*52|\x1bPtmux|\x1b\x1b|\x1b\Z|[\x80-\x9f\udc80-\udc9f]", text)


def keys(data, size):
    reader = Keys()
    inputs = [each for at in range(0, len(data), size) for each in reader.feed(data[at : at + size])]
    assert b"".join(each.raw for each in inputs) == data
    return "".join(each.key for each in inputs if each.is_press)


@pytest.mark.parametrize("size", [1, 1000])
def test_ctrl_bracket_is_known_in_each_encoding(size):
    for key in ("93;5u", "93;5:1u", "93;133u", "93:125;69u", "1098::93;5u", "27;5;93~"):
        assert keys(f"\x1b[{key}".encode(), size) == CTRL_BRACKET, key
    assert keys(b"\x1d\x1b[121u\x1b[121;1:3u\x1b[13u", size) == "\x1dy\r"


@pytest.mark.parametrize("size", [1, 1000])
def test_replies_pasted_text_and_other_keys_are_not_typing(size):
    for data in (
        b"\x1b]ly\r\x1d\x1b\\",
        b"\x1bP1$ry\r\x1b\\",
        b"\x1b[?2026;2$y\x1b[0n\x1b[24;80R\x1b[?1u\x1b[I\x1bOA",
        b"\x1b[M y\x1d\x1b[<0;1;1M",
        b"\x1b[200~y\r\x1d\x1b[201~",
        b"\x1b[93;7u\x1b[93;5:3u\x1b[93;5:2u",
    ):
        assert keys(data, size) == "", data
