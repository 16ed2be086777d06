"""The screen that Ctrl-] opens: this run's refusals, changes and questions, and a line for an answer.

An answer and the list of changes are the work of the usual commands, which run beside it.
"""

import os
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from unicodedata import east_asian_width

from egressguard.asking.display import describe, prompt
from egressguard.asking.socket_client import Message
from egressguard.config.places import command_line
from egressguard.core.policy.text import printable
from egressguard.jail import own_code
from egressguard.jail.options import Options
from egressguard.jail.refusals import Refusals
from egressguard.jail.terminal_keys import CTRL_BRACKET

_ANSWERS = {
    "yes": ("approve",),
    "once": ("approve", "--once"),
    "always": ("approve", "--always"),
    "no": ("reject",),
}
_WORDS = {spelled: word for word in (*_ANSWERS, "skip", "more", "quit") for spelled in (word, word[0])}
_CTRL_C, _CTRL_D, _CTRL_U = "\x03", "\x04", "\x15"
_LONGEST_LINE = 300
_FEWEST_ROWS = 3
# The jail can redefine the colours, and could so make a coloured warning invisible.
_BOLD, _REVERSE, _PLAIN = "\x1b[1m", "\x1b[7m", "\x1b[m"


class _Command:
    """An `egressguard` command that runs outside the jail, while the screen stays responsive."""

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*own_code.python("egressguard"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env=variables,
            cwd="/",
            start_new_session=True,
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def lines(self) -> list[str]:
        if self.is_running:
            return ["..."]
        return os.pread(self._output.fileno(), 1024 * 1024, 0).decode(errors="replace").splitlines()


class Screen:
    """`variables` are for the commands, and have a PATH that the jail cannot write to."""

    def __init__(
        self,
        options: Options,
        run: str,
        refusals: Refusals,
        questions: Callable[[], list[Message]],
        variables: Mapping[str, str],
    ) -> None:
        self._options, self._run = options, run
        self._refusals, self._questions, self._variables = refusals, questions, variables
        self._asks = bool(options.ask or options.ask_command)
        # What reads a pipe, such as `tee`, goes on printing while this screen is open.
        self._is_piped = any(
            stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) for number in (1, 2)
        )
        self._changes: _Command | None = None
        self._reset()

    def _reset(self) -> None:
        self._typed = ""
        self._pages_up = 0
        self._answer: _Command | None = None
        self._complaint = ""
        # An answer is for the question that was drawn. Only the user moves on to another, because the jail
        # can withdraw one question and ask the next just before Enter is pressed.
        self._shown: Message | None = None
        self._passed: set[str] = set()

    def open(self) -> None:
        self._reset()
        if not self._options.no_overlay and not (self._changes and self._changes.is_running):
            self._changes = self._start("changes", self._run)

    def _start(self, name: str, *arguments: str) -> _Command | None:
        try:
            return _Command([name, f"--state={self._options.state}", *arguments], self._variables)
        except OSError as error:
            self._complaint = f"`egressguard {name}` cannot be started: {error.strerror}."
            return None

    def press(self, key: str) -> bool:
        """Whether the screen stays open."""
        if key in ("\r", "\n"):
            line, self._typed = self._typed, ""
            return self._obey(line.lower().split())
        if key in ("\x7f", "\b"):
            self._typed = self._typed[:-1]
        elif key == _CTRL_U:
            self._typed = ""
        elif key.isprintable():
            self._typed = (self._typed + key)[:_LONGEST_LINE]
        return key not in (CTRL_BRACKET, _CTRL_C, _CTRL_D)

    def _obey(self, words: list[str]) -> bool:
        if not words or (word := _WORDS.get(words[0])) == "quit":
            return False
        self._complaint = ""
        self._pages_up = self._pages_up + 1 if word == "more" else 0
        if word in _ANSWERS and len(words) == 2 and self._asks:
            self._answer = self._start(*_ANSWERS[word], f"--run={self._run}", "--", words[1])
        elif word in (*_ANSWERS, "skip") and len(words) == 1 and self._shown:
            question, self._shown = self._shown["id"], None
            self._passed.add(question)
            if word != "skip":
                self._answer = self._start(*_ANSWERS[word], question)
        elif word != "more":
            self._complaint = "That answers nothing here."
        return True

    def frame(self, columns: int, rows: int) -> list[str]:
        """The lines to draw. The question comes last, so that nothing can push it out of sight."""
        question = _wrapped(list(self._question_lines()), columns)
        if self._shown:
            question[0] = _BOLD + question[0] + _PLAIN
        bottom = [*_wrapped(self._outcome_lines(), columns), *question, ""]
        typing = (prompt(self._shown) if self._shown else "> ") + self._typed
        typing_lines = _wrapped([typing], columns)
        room = max(1, rows - 1 - len(typing_lines))
        each = max(_FEWEST_ROWS, (room - len(bottom)) // 2 - 2)
        body = [
            *_section("Refused", self._refusal_lines(), each, columns),
            *_section("Changes", self._change_lines(), each, columns),
            *bottom,
        ]
        if self._pages_up * room >= len(body):
            self._pages_up = 0
        end = len(body) - self._pages_up * room
        more = " [m]ore shows the rest." * (len(body) > room)
        title = f" egressguard: Enter goes back.{more} Run {self._run}"[: columns - 1].ljust(columns - 1)
        return [_REVERSE + title + _PLAIN, *body[max(0, end - room) : end], *typing_lines]

    def _refusal_lines(self) -> list[str]:
        if self._options.guard:
            return [f"  The shared guard's log has them, under --sandbox {self._run}."]
        return self._refusals.rows("deny") or ["  Nothing."]

    def _change_lines(self) -> list[str]:
        if self._options.no_overlay:
            return ["  The command writes to your real folder."]
        lines = self._changes.lines() if self._changes else []
        return [f"  {line}" for line in lines if not line.startswith("Next: ")]

    def _question_lines(self) -> Iterator[str]:
        if self._options.guard:
            return
        if not self._asks:
            yield "This run does not ask. To allow a host, run this in another terminal:"
            yield f"  {self._options.allow_command()} HOST[:PORT] --for 1h"
            return
        waiting = {each["id"]: each for each in self._questions() if each["id"] not in self._passed}
        if self._is_piped:
            yield from self._lines_for_a_pipe(list(waiting.values()))
            return
        if not self._shown and not self._typed:
            self._shown = next(iter(waiting.values()), None)
        if not self._shown:
            yield "No question is waiting. To allow a host that was refused, type: yes HOST"
            return
        others = len(waiting.keys() - {self._shown["id"]})
        yield f"Question, and {others} more after it" if others else "Question"
        yield from (f"  {line}" for line in describe(waiting.get(self._shown["id"], self._shown)).split("\n"))
        if self._shown["id"] not in waiting:
            yield "  It was answered elsewhere, withdrawn or timed out. Skip it."

    def _lines_for_a_pipe(self, waiting: list[Message]) -> Iterator[str]:
        """The jail could draw a harmless question over the real one, so a bare `y` must answer nothing."""
        for question in waiting:
            if not question.get("request"):
                yield from describe(question).split("\n")
        if any(question.get("request") for question in waiting):
            asks = command_line("asks", state=self._options.state)
            yield f"A request is held. Read and answer it in another terminal: {asks}"
        yield "The command's output is piped, and can draw here. So name the host: yes HOST, or no HOST"

    def _outcome_lines(self) -> list[str]:
        if self._complaint:
            return [self._complaint, ""]
        return [*self._answer.lines(), ""] if self._answer else []


def _section(heading: str, lines: list[str], most: int, columns: int) -> list[str]:
    shown = _wrapped(lines[: most + 1], columns)
    if len(shown) > most:
        shown[most - 1 :] = ["  ... and more"]
    return [_BOLD + heading + _PLAIN, *shown, ""]


def _wrapped(lines: Sequence[str], columns: int) -> list[str]:
    """A continued line is marked, so that the jail's text cannot pass for a line of ours."""
    rows = []
    for line in lines:
        row, width = "", 0
        for char in printable(line):
            cells = 2 if east_asian_width(char) in "WF" else 1
            if width + cells >= columns:
                rows.append(row)
                row, width = "    .. ", 7
            row, width = row + char, width + cells
        rows.append(row)
    return rows
