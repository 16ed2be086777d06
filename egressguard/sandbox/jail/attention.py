"""Telling the user that something was refused or is waiting, without drawing on the command's screen."""

import os
import subprocess
import time
from contextlib import suppress
from html import escape
from pathlib import Path

from egressguard.policy.text import printable
from egressguard.sandbox.jail.terminal import Terminal

_SECONDS_BETWEEN_NOTIFICATIONS = 30


class Attention:
    """Uses the window's title and, on a desktop, `notifier`, which is `notify-send`."""

    def __init__(self, run: str, notifier: Path | None) -> None:
        self._run = run
        self._notifier = notifier if os.environ.get("DBUS_SESSION_BUS_ADDRESS") else None
        self._notifying: subprocess.Popen[bytes] | None = None
        self._quiet_until = 0.0
        self._notified = ""

    def show(self, terminal: Terminal | None, status: str, urgent: bool) -> None:
        """Called at every tick. `status` is empty while there is nothing to tell."""
        status = printable(status)
        if terminal:
            terminal.set_title(status and f"egressguard: {status}", ring=urgent)
        if not (status and terminal and self._notifier) or status == self._notified:
            return
        if time.monotonic() < self._quiet_until or (self._notifying and self._notifying.poll() is None):
            return
        self._notified, self._quiet_until = status, time.monotonic() + _SECONDS_BETWEEN_NOTIFICATIONS
        with suppress(OSError):
            self._notifying = subprocess.Popen(
                [self._notifier, "--", f"egressguard run {self._run}", escape(status)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
