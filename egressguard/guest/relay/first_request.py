"""Reading the head of a client's first request, which decides where its connection goes and as whom."""

from __future__ import annotations

import re
import socket
import time

from egressguard.guest.relay.links import PATIENCE, PIECE, Link, Relay
from egressguard.guest.relay.loop import READ, End
from egressguard.guest.relay.text import MOST_HEAD

# The whole of a request line, or its beginning.
_REQUEST_LINE = re.compile(rb"\s*[A-Za-z][^\n]*(?:\Z| HTTP/1\.[01]\r\n)")
_OWN_LOGIN = re.compile(rb"(?i)\r\nproxy-authorization:[^\r\n]*")
_WEBSOCKET = re.compile(rb"(?i)\r\nupgrade:\s*websocket")


def _may_be_head(text: bytes) -> bool:
    # After a bare line feed, the guard might see the head end sooner, and take our token for the body.
    has_bare_line_feed = text.count(b"\n") != text.count(b"\r\n")
    return len(text) <= MOST_HEAD and not has_bare_line_feed and bool(_REQUEST_LINE.match(text))


class ProxyLink(Link):
    """Serves a client that speaks to the proxy. It dials only the guard, so `run` uses it outside too."""

    def __init__(self, relay: Relay, client: socket.socket) -> None:
        super().__init__(relay, client)
        self._held = b""
        self.loop.watch(self.client, READ, self._read_head)

    def _read_head(self, client: End, _events: int) -> None:
        if (data := self.receive(PIECE)) is None:
            return
        self._held += data
        head, blank, rest = self._held.partition(b"\r\n\r\n")
        is_http = _may_be_head(head + blank)
        if is_http and data and not blank:
            return
        self.loop.watch(client, 0, self._read_head)
        held, self._held = self._held, b""
        if is_http and blank:
            self.serve(head, rest)
        elif held:
            # SOCKS5, or a broken request. The guard answers either.
            self.send_to_guard(held)
        else:
            self.close()

    def serve(self, head: bytes, rest: bytes) -> None:
        """`head` lacks its last line break and the blank line."""
        if self._relay.replaces_logins:
            head = self.with_login(head)
        self.send_to_guard(head + b"\r\n\r\n" + rest)

    def with_login(self, head: bytes) -> bytes:
        if not (login := self._relay.login()):
            return head
        # A second request on this connection would have no token, so the client must open another.
        if not (head.startswith(b"CONNECT ") or _WEBSOCKET.search(head)):
            login += "Connection: close\r\n"
        return _OWN_LOGIN.sub(b"", head) + f"\r\n{login.rstrip()}".encode()

    def send_to_guard(self, data: bytes) -> None:
        self._held, self._deadline = data, time.monotonic() + PATIENCE
        self.dial()

    def connected(self) -> None:
        self.server.owed, self._held = self._held, b""
        self._write(self.server)
        self.copy()
