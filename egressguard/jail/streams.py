"""The user's standard streams."""

import os
import stat
from contextlib import suppress

from egressguard.core.policy.text import printable
from egressguard.jail import JailError


def say(message: str) -> None:
    """Paths and hosts in a message may be the jail's choice. The terminal may be raw."""
    end = "\r\n" if os.isatty(2) else "\n"
    text = end.join(map(printable, f"egressguard: {message}".split("\n"))) + end
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def check_streams() -> None:
    for number in range(3):
        try:
            mode = os.fstat(number).st_mode
        except OSError:
            # Otherwise the next file that we open would take its number, and enter the jail.
            os.open(os.devnull, os.O_RDWR)
            continue
        if stat.S_ISDIR(mode):
            raise JailError("a standard stream is a folder, which would be a way out. Use --mount instead.")
