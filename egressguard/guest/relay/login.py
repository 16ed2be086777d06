"""Sending a token for the sandbox's programs. It comes from a file, so it can change while they run."""

from __future__ import annotations

from contextlib import suppress

from egressguard.guest.relay.proxy import login_header
from egressguard.guest.relay.text import MOST_HEAD, escaped, explain


class TokenFile:
    """A file that holds the token. Raises ValueError, whose message never holds the token."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._login = self._read()

    def _read(self) -> str:
        try:
            with open(self._path, encoding="utf-8-sig") as file:
                words = file.read(MOST_HEAD).split()
        except OSError as error:
            raise ValueError(f"cannot read {escaped(self._path)}: {explain(error)}") from None
        except UnicodeError:
            raise ValueError(f"{escaped(self._path)} is not UTF-8 text") from None
        if len(words) != 1:
            raise ValueError(f"{escaped(self._path)} must hold one token and nothing else")
        return login_header(f"relay:{words[0]}".encode())

    def login(self) -> str:
        """The header line with the token. While the file is being rewritten, the previous token is used."""
        with suppress(ValueError):
            self._login = self._read()
        return self._login
