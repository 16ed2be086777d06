"""Turning a direct connection into a CONNECT, and a refusal into an error that the program can read."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from egressguard.guest.relay.first_request import ProxyLink
from egressguard.guest.relay.links import PATIENCE, PIECE, Link, Relay, reset_on_close
from egressguard.guest.relay.local import SandboxLink
from egressguard.guest.relay.loop import READ, End, listen_on
from egressguard.guest.relay.names import StandIns, answer, read_range
from egressguard.guest.relay.text import GUARD_HOST, MOST_HEAD, RESOLVER, joined

# Without nftables, these are captured by listening on them.
FALLBACK_PORTS = (22, 80, 443)
FALLBACK_NOTICE = (
    "this kernel lacks nftables, so only the ports 22, 80 and 443 are captured, and nothing in the sandbox "
    "can listen on them. Other ports need the proxy variables."
)

_SO_ORIGINAL_DST = 80
_HTTP_REQUEST = re.compile(rb"[A-Z-]+ (?:/|\* HTTP/1|http://)")
_TLS = b"\x16"
_TLS_ACCESS_DENIED, _TLS_INTERNAL_ERROR = b"\x15\x03\x03\x00\x02\x02\x31", b"\x15\x03\x03\x00\x02\x02\x50"
# How long a refused client gets to show its protocol. One that waits for the server shows none.
_FIRST_BYTES_SECONDS = 0.25
# How long the guard gets to answer for a client that has stopped sending.
_HALF_CLOSED_SECONDS = 5.0


class Tunnel(Link):
    """Asks the guard for `host` and `port`, and holds the client's bytes until it has the answer."""

    def __init__(self, relay: Relay, client: socket.socket, host: str, port: int) -> None:
        super().__init__(relay, client)
        target = joined(host, port)
        self._request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{relay.login()}\r\n".encode()
        self._port = port
        self._answer = self._held = b""
        self._answered = False

    def connected(self) -> None:
        # A guard that has closed already may have said why.
        with suppress(OSError):
            self.server.sock.send(self._request)
        self.loop.watch(self.server, READ, self._read_answer)
        self.loop.watch(self.client, READ, self._hold)

    def _hold(self, client: End, _events: int) -> None:
        """Keeps reading while the guard decides.

        That shows when the program leaves, so that a question to the user can be withdrawn.
        """

        def give_up() -> None:
            if self._answered:
                return
            if time.monotonic() < deadline:
                self.loop.later.append(give_up)
            else:
                self.reset()

        if (data := self.receive(MOST_HEAD)) is None:
            return
        self._held += data
        if not data or len(self._held) >= MOST_HEAD:
            self.loop.watch(client, 0, self._hold)
        if not data:
            # The program may only have finished sending, and still want the answer. In the middle of a TLS
            # handshake, it has left.
            deadline = time.monotonic() + (0 if self._held.startswith(_TLS) else _HALF_CLOSED_SECONDS)
            give_up()

    def _read_answer(self, guard: End, _events: int) -> None:
        try:
            data = guard.sock.recv(PIECE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._answer += data
        head, whole, rest = self._answer.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)\ncontent-length: *(\d{1,9})", head)
        if whole and head[9:10] == b"2":
            self._answered = True
            self.client.owed, self.server.owed = rest, self._held
            self._answer = self._held = b""
            self.copy()
        elif not data or len(self._answer) > MOST_HEAD or (whole and length and len(rest) >= int(length[1])):
            self.drop_guard()
            self.refuse(self._answer)

    def refuse(self, answer: bytes) -> None:
        waiting = self._answered = True

        def reply(client: End, _events: int) -> None:
            nonlocal waiting
            waiting, first = False, self._held
            with suppress(OSError):
                first += client.sock.recv(64)
            if first.startswith(_TLS):
                Link.refuse(self, _TLS_ACCESS_DENIED if answer[9:10] == b"4" else _TLS_INTERNAL_ERROR)
            elif answer and _HTTP_REQUEST.match(first):
                head, blank, body = answer.partition(b"\r\n\r\n")
                Link.refuse(self, head + blank + (b"" if first.startswith(b"HEAD ") else body))
            else:
                self.reset()

        def expire() -> None:
            if waiting and not self._held and time.monotonic() < deadline:
                self.loop.later.append(expire)
            elif waiting:
                reply(self.client, READ)

        # On the web's ports the client always speaks first, though a JVM may take a second to.
        deadline = time.monotonic() + (PATIENCE if self._port in (80, 443) else _FIRST_BYTES_SECONDS)
        self.loop.watch(self.client, READ, reply)
        expire()


class _GuardRequest(ProxyLink):
    """The guard answers for its own name only to a proxy request, whose target is a whole URL."""

    def serve(self, head: bytes, rest: bytes) -> None:
        head = head.replace(b" /", f" http://{GUARD_HOST}/".encode(), 1)
        self.send_to_guard(self.with_login(head) + b"\r\n\r\n" + rest)


def _original_destination(client: socket.socket) -> tuple[str, int]:
    """Where the client was connecting before the kernel redirected it."""
    try:
        if client.family == socket.AF_INET6:
            found = client.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
            packed = found[8:24]
        else:
            found = client.getsockopt(socket.IPPROTO_IP, _SO_ORIGINAL_DST, 16)
            packed = found[4:8]
    except OSError:
        host, port = client.getsockname()[:2]
        return host, port
    return socket.inet_ntop(client.family, packed), int.from_bytes(found[2:4], "big")


def capture(
    relay: Relay, port: int, stand_ins: StandIns, name_servers: Sequence[str], nftables: bool
) -> None:
    """Serve the proxy on 127.0.0.1:`port`, and all that `redirect` sends there. Raises OSError."""

    def accept(client: socket.socket) -> None:
        address, wanted = _original_destination(client)
        own = address.startswith("127.") or address == "::1"
        host = stand_ins.host(address)
        if own and wanted == port:
            SandboxLink(relay, client)
        elif (host, wanted) == (GUARD_HOST, 80):
            _GuardRequest(relay, client)
        elif host and not own:
            Tunnel(relay, client, host, wanted).dial()
        else:
            reset_on_close(client)
            client.close()

    def resolve(end: End, _events: int) -> None:
        with suppress(OSError):
            query, asker = end.sock.recvfrom(4096)
            if reply := answer(query, stand_ins):
                end.sock.sendto(reply, asker)

    for address in [("127.0.0.1", port)] if nftables else [(each, 53) for each in name_servers]:
        resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        resolver.bind(address)
        relay.watch(End(resolver), READ, resolve)
    if nftables:
        with suppress(OSError):
            relay.serve(listen_on("::1", port), accept)
    else:
        for each in FALLBACK_PORTS:
            relay.serve(listen_on("0.0.0.0", each), accept)
    # Last, since a health check takes this listener to mean that all is ready.
    relay.serve(listen_on("127.0.0.1", port), accept)


def forward(relay: Relay, port: int) -> None:
    """Make the guard's 127.0.0.1:`port` appear here. Raises OSError."""

    def accept(client: socket.socket) -> None:
        Tunnel(relay, client, "127.0.0.1", port).dial()

    relay.serve(listen_on("127.0.0.1", port), accept)
    # `localhost` is this first, and some clients try no second address.
    with suppress(OSError):
        relay.serve(listen_on("::1", port), accept)


def serve_sandbox(relay: Relay, port: int, stand_ins: str, forwarded: Sequence[int], nftables: bool) -> None:
    """Serves all that a sandbox of `run` gets. Without a range of `stand_ins`, nothing is captured."""
    if stand_ins:
        capture(relay, port, StandIns(read_range(stand_ins)), [RESOLVER], nftables)
    else:
        relay.serve(listen_on("127.0.0.1", port), partial(SandboxLink, relay))
    for each in forwarded:
        forward(relay, each)
