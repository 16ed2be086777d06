"""Sending a token for the sandbox's programs. It comes from a file, so it can change while they run."""

from __future__ import annotations

import re
import socket
from contextlib import suppress

from egressguard.guest.relay.links import PIECE, Link, Relay
from egressguard.guest.relay.loop import READ, End
from egressguard.guest.relay.proxy import login_header
from egressguard.guest.relay.text import MOST_HEAD, escaped, explain

_OWN_LOGIN = re.compile(rb"(?i)\r\nproxy-authorization:[^\r\n]*")
_WEBSOCKET = re.compile(rb"(?i)\r\nupgrade:\s*websocket")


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


class LoginLink(Link):
    """Puts the relay's token into the first request of a client that speaks to the proxy itself."""

    def __init__(self, relay: Relay, client: socket.socket) -> None:
        super().__init__(relay, client)
        self._held = b""

    def connected(self) -> None:
        self.loop.watch(self.client, READ, self._read_head)

    def _read_head(self, _client: End, _events: int) -> None:
        if (data := self.receive(PIECE)) is None:
            return
        self._held += data
        head, blank, rest = self._held.partition(b"\r\n\r\n")
        is_http = head.lstrip()[:1].isalpha()
        if is_http and blank:
            self._pass_on(self._with_login(head) + rest)
        elif not (is_http and data) or b"\n\n" in head or len(head) > MOST_HEAD:
            # SOCKS5, or a broken request. The guard answers either.
            self._pass_on(self._held)

    def _with_login(self, head: bytes) -> bytes:
        added = self._relay.login()
        # A second request on this connection would have no token, so the client must open another.
        if not (head.startswith(b"CONNECT ") or _WEBSOCKET.search(head)):
            added += "Connection: close\r\n"
        return _OWN_LOGIN.sub(b"", head) + f"\r\n{added}\r\n".encode()

    def _pass_on(self, data: bytes) -> None:
        self.server.owed, self._held = data, b""
        self.copy()
