"""Telling the user that something was refused or is waiting, without drawing on the command's screen."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from html import escape
from pathlib import Path

from egressguard.asking import socket_client as ask_sockets
from egressguard.config.places import command_line
from egressguard.core.policy.text import printable
from egressguard.jail.terminal import Terminal

# An agent can be refused without end, and ask for up to 20 hosts at once.
_SECONDS_AFTER_A_REFUSAL, _SECONDS_AFTER_A_QUESTION = 30, 5
_SECONDS_BETWEEN_LOOKS = 0.3


class Attention:
    """Uses the window's title and, on a desktop, `notifier`, which is `notify-send`.

    `state` is the state folder if the guard asks.
    """

    def __init__(self, run: str, notifier: Path | None, state: Path | None) -> None:
        self._run, self._state = run, state
        self._asks_command = command_line("asks", state=state)
        self._notifier = notifier if os.environ.get("DBUS_SESSION_BUS_ADDRESS") else None
        self._notifying: subprocess.Popen[bytes] | None = None
        self._notified, self._notified_at = "", -float("inf")
        self._questions: list[ask_sockets.Message] = []
        self._told: set[str] = set()
        self._over = threading.Event()

    def start(self) -> None:
        if self._state:
            threading.Thread(target=self._watch_questions, args=(self._state,), daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def _watch_questions(self, state: Path) -> None:
        """In a thread, so that a busy guard does not hold up the keyboard."""
        others: set[Path] = set()
        while not self._over.wait(_SECONDS_BETWEEN_LOOKS):
            questions: list[ask_sockets.Message] = []
            with suppress(OSError):
                for path in set(ask_sockets.sockets(state)) - others:
                    with suppress(ask_sockets.NoReply):
                        reply = ask_sockets.call(path, {"do": "list"})
                        if not reply or reply["run"] != self._run:
                            others.add(path)
                        else:
                            questions += reply["questions"]
            self._questions = questions

    def questions(self) -> list[ask_sockets.Message]:
        """This run's open questions, oldest first."""
        return self._questions

    def show(self, terminal: Terminal | None, refused: str) -> list[str]:
        """Called at every tick. Returns lines for standard error, where there is no terminal to spoil."""
        waiting = [f"{each['host']}:{each['port']}" for each in self._questions]
        new, self._told = [each for each in waiting if each not in self._told], set(waiting)
        if not terminal:
            return [f"{each} is waiting for an answer: see `{self._asks_command}`." for each in new]
        how = "press Ctrl-]" if terminal.holds_keyboard else self._asks_command
        question = waiting and f"{waiting[0]}{' and more' * (len(waiting) > 1)} is waiting: {how}"
        status = printable(question or refused)
        terminal.set_title(status and f"egressguard: {status}", ring=bool(waiting))
        self._notify(status, _SECONDS_AFTER_A_QUESTION if waiting else _SECONDS_AFTER_A_REFUSAL)
        return []

    def _notify(self, status: str, pause: float) -> None:
        if (
            not self._notifier
            or status in ("", self._notified)
            or time.monotonic() < self._notified_at + pause
        ):
            return
        if self._notifying and self._notifying.poll() is None:
            return
        self._notified, self._notified_at = status, time.monotonic()
        with suppress(OSError):
            self._notifying = subprocess.Popen(
                [self._notifier, "--", f"egressguard run {self._run}", escape(status)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
