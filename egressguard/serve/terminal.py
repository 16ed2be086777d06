"""What `serve` prints while it runs. A terminal that stops reading must not stop the guard."""

import logging
import os
import queue
import select
import signal
import sys
import threading
import time
from contextlib import suppress

import click

from egressguard.core.policy.text import printable
from egressguard.log.record import Record

_MOST_QUEUED = 256
_SECONDS_TO_FINISH = 1
_MOST_REFUSALS_A_SECOND = 20
_COLOURS = {"deny": "red", "would_deny": "yellow", "error": "magenta"}


class Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.shows_refusals = os.isatty(2) and logging.getLogger("egressguard").isEnabledFor(logging.INFO)
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_QUEUED)
        self._second = 0
        self._shown = 0
        self._dropped = 0
        # Python would print its warnings straight to standard error, and wait there.
        logging.captureWarnings(True)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def say(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._dropped += 1

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        self.say(level + "\n".join(map(printable, self.format(record).split("\n"))))

    def show_refusal(self, record: Record) -> None:
        second = int(time.monotonic())
        self._second, self._shown = second, self._shown + 1 if second == self._second else 1
        if self._shown > _MOST_REFUSALS_A_SECOND:
            if self._shown == _MOST_REFUSALS_A_SECOND + 1:
                self.say("... more in this second: see the decision log")
            return
        target = (
            f"{record['host']}:{record['port']}{record['path'] or ''}" if record["host"] else record["asked"]
        )
        facts = [record["reason"], record["method"], target, record["detail"] and f"({record['detail']})"]
        if record["address_class"] not in (None, "public"):
            facts.append(f"[{record['address_class']} address]")
        if record["client"] not in (None, "default"):
            facts.append(f"from {record['client']}")
        decision = str(record["decision"])
        if "NO_COLOR" not in os.environ:
            decision = click.style(decision, fg=_COLOURS[decision])
        self.say(f"{time.strftime('%H:%M:%S')} {decision} {printable(' '.join(filter(None, facts)))}")

    def _write(self) -> None:
        # A signal that this thread took just before a restart would be lost.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        reported = 0
        while (line := self._lines.get()) is not None:
            _print(line)
            if self._lines.empty() and (dropped := self._dropped - reported):
                reported += dropped
                _print(f"warning: {dropped:,} messages were dropped while standard error was not read")

    def finish(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        with suppress(queue.Full):
            self._lines.put(None, timeout=_SECONDS_TO_FINISH)
        self._writer.join(deadline - time.monotonic())


def take_over_terminal() -> Terminal:
    """From now on, all that this process logs goes through the result."""
    terminal = Terminal()
    terminal.setFormatter(logging.Formatter("%(message)s"))
    logging.root.handlers = [terminal]
    return terminal


def _print(line: str) -> None:
    """Not through `sys.stderr`, whose lock a stalled write would still hold when Python exits."""
    data = f"{line}\n".encode(errors="backslashreplace")
    with suppress(OSError):
        while data:
            try:
                data = data[os.write(sys.stderr.fileno(), data) :]
            except BlockingIOError:
                select.select([], [sys.stderr], [])
