"""What the jail prints, without any sequence that could read or set the clipboard.

Terminals disagree about malformed sequences, and each has commands of its own for the clipboard. So only
whole, well-formed sequences pass, and of those that carry a string, only the kinds listed here. The terminal
is therefore never left inside a sequence, and `run` can write its own at any time.
"""

import codecs
import re

_HARMLESS_STRING = re.compile(
    r"""
      \] (?: [0-2] | 7 | 8 | 22 | 133 ) (?: ;.* )?                # titles, folder, links, pointer, prompts
    | \] (?: 4 | 1[0-9] | 104 | 11[0-9] ) (?: ;.* )?              # colours
    | \] (?: 9;(?![0-9]+(?:;|$)) | 9;4; | 99; | 777;notify; ) .*  # notifications and progress
    | P (?: [$+]q | [0-9;]*q ) .*                                 # queries, and sixel pictures
    | _G .*                                                       # kitty's pictures
    """,
    re.VERBOSE,
)
# The terminal would get these from a file of the host's, send its owner's answerback text, leave UTF-8 (after
# which a part of any character can start a command), or change how it selects and pastes.
_HARMFUL = re.compile(r"\x1b(?:_G[^;]*\bt=(?!d)|%|\[\?(?:[0-9]*;)*0*(?:104[014]|5522)(?:;[0-9;]*)?h)")
# The single-character forms of ESC ] and ESC \ count both in UTF-8 and as bare bytes.
_SPECIAL = re.compile(
    r"""
      (?: \x1b(?P<kind>[]P_^X]) | [\x9d\udc9d](?=[0-9]|\Z) ) (?P<text>[^\a\x18\x1a\x1b\x9c\udc9c]*+)
        (?: (?P<end>\a|\x1b\\) | (?P<open_string>\x1b?\Z) | [\x9c\udc9c]? )
    | (?P<whole> \x1b (?: \[[0-?]*+[ -/]*+[@-~] | (?!\[)[ -/]*+[0-~] ) )
    | (?P<open> \x1b (?: \[[0-?]*+ )? [ -/]*+ \Z )
    | [\x05\x1b\x80-\x9f\udc80-\udc9f]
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
        if _HARMFUL.match(found[0]):
            return ""
        if found["whole"]:
            self._note_modes(found[0])
            return found[0]
        if found["kind"] and found["end"] and not _CONTROL.search(found["text"]):
            # BEL ends only the strings that start with ESC ].
            end = found["end"] if found["kind"] == "]" else "\x1b\\"
            if _HARMLESS_STRING.fullmatch(found["kind"] + found["text"]):
                return f"\x1b{found['kind']}{found['text']}{end}"
        return ""

    def _note_modes(self, sequence: str) -> None:
        if change := _MODES.fullmatch(sequence):
            modes, is_set = set(change[1].split(";")), change[2] == "h"
            if modes & {"47", "1047", "1049"}:
                self.on_alternate_screen = is_set
            if "25" in modes:
                self.cursor_is_hidden = not is_set
