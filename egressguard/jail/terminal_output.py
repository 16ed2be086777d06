"""What the jail prints, with only the sequences that ordinary programs need.

Each terminal has commands of its own that reach the clipboard, make it type, or hide what `run` draws later.
Terminals also disagree about malformed sequences. So only whole, well-formed sequences of the kinds listed
here pass. The terminal is therefore never left inside a sequence, and `run` can write its own at any time.
"""

import codecs
import re

# After ESC.
_HARMLESS_SEQUENCE = re.compile(
    r"""
      [78=>DEHMc] | [()*+][0AB]                          # the cursor, the keypad, a reset, line drawing
    | \[ [0-9;:]* [@A-MPSTXZ`a-gmnrsu]                   # moving, erasing, scrolling, styles, reports
    | \[ [0-9;]* (?: [ ][@Aq] | \$[pvxz] | !p )          # the cursor's shape, rectangles, a soft reset
    | \[ [<=>?] [0-9;]* (?: [JKSWcmnqu] | \$p )          # the encoding of keys, and queries
    | \[ 4 [hl]                                          # inserting
    | \[ (?: 1[4689] | 2[23] ) (?: ;[0-9] )* t           # asking for the size, and saving the title
    """,
    re.VERBOSE,
)
_HARMLESS_MODE = re.compile(
    r"""
      1 | 66 | 1034 | 2004 | 7727                        # keys and pasting
    | 9 | 100[023467] | 101[56]                          # the mouse and the focus
    | 5 | 7 | 12 | 25 | 45 | 69 | 202[67]                # drawing
    | 47 | 104[789]                                      # the alternate screen
    | 80 | 1070 | 8452                                   # sixel pictures
    | 2031 | 2048                                        # news of a new theme or size
    """,
    re.VERBOSE,
)
# The colours of text can be read and reset but not set, since black on black would hide our own words.
_HARMLESS_STRING = re.compile(
    r"""
      \] (?: [0-2] | 7 | 8 | 22 | 133 ) (?: ;.* )?                # titles, folder, links, pointer, prompts
    | \] (?: 4 (?: ;[0-9]+;\? )+ | 1[0-9] (?: ;\? )+ )            # asking for colours
    | \] (?: 12;[^;]* | (?: 104 | 11[0-9] ) (?: ;[0-9]* )* )      # the cursor's colour, and resets
    | \] (?: 9;(?![0-9]+(?:;|$)) | 9;4; | 99; | 777;notify; ) .*  # notifications and progress
    | P (?: \$q.{1,3} | \+q[0-9A-Fa-f;]* | [0-9;]*q.* )           # queries, and sixel pictures
    | _G (?! [^;]*\bt=(?!d) ) .*                                  # kitty's pictures, but not from a file
    """,
    re.VERBOSE,
)
# The single-character forms of ESC ] and ESC \ count both in UTF-8 and as bare bytes.
# ENQ makes a terminal type its answerback text, and CAN starts a file transfer in some.
_SPECIAL = re.compile(
    r"""
      (?: \x1b(?P<kind>[]P_^X]) | [\x9d\udc9d](?=[0-9]|\Z) ) (?P<text>[^\a\x18\x1a\x1b\x9c\udc9c]*+)
        (?: (?P<end>\a|\x1b\\) | (?P<open_string>\x1b?\Z) | [\x9c\udc9c]? )
    | (?P<whole> \x1b (?: \[[0-?]*+[ -/]*+[@-~] | (?!\[)[ -/]*+[0-~] ) )
    | (?P<open> \x1b (?: \[[0-?]*+ )? [ -/]*+ \Z )
    | [\x05\x18\x1b\x80-\x9f\udc80-\udc9f]
    """,
    re.VERBOSE,
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\udc80-\udcff]")
_MODES = re.compile(r"\x1b\[\?([0-9;]+)([hl])")
_LONGEST_SEQUENCE = 2 * 1024 * 1024


class OutputFilter:
    """It also notes the two modes that `run` has to put back after showing its own screen."""

    def __init__(self) -> None:
        self.on_alternate_screen = False
        self.cursor_is_hidden = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._unfinished = ""

    def feed(self, output: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(output), ""
        return _SPECIAL.sub(self._replacement, text).encode(errors="surrogateescape")

    def _replacement(self, found: re.Match[str]) -> str:
        if found["open"] or found["open_string"] is not None:
            self._unfinished = found[0] if len(found[0]) <= _LONGEST_SEQUENCE else ""
            return ""
        if change := _MODES.fullmatch(found[0]):
            return self._change_modes(change[1].split(";"), change[2])
        if found["whole"]:
            if found[0] == "\x1bc":
                self.on_alternate_screen = self.cursor_is_hidden = False
            return found[0] if _HARMLESS_SEQUENCE.fullmatch(found[0], 1) else ""
        if found["kind"] and found["end"] and not _CONTROL.search(found["text"]):
            # BEL ends only the strings that start with ESC ].
            end = found["end"] if found["kind"] == "]" else "\x1b\\"
            if _HARMLESS_STRING.fullmatch(found["kind"] + found["text"]):
                return f"\x1b{found['kind']}{found['text']}{end}"
        return ""

    def _change_modes(self, asked: list[str], final: str) -> str:
        modes = list(filter(_HARMLESS_MODE.fullmatch, asked))
        if {"47", "1047", "1049"}.intersection(modes):
            self.on_alternate_screen = final == "h"
        if "25" in modes:
            self.cursor_is_hidden = final == "l"
        return f"\x1b[?{';'.join(modes)}{final}" if modes else ""
