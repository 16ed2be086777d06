"""Keeping every name and address of "this machine" inside the sandbox.

NO_PROXY cannot list them all in a way that every program understands. Through the guard they would mean the
guard's machine, so the relay itself carries a proxy request for one of them.
"""

from __future__ import annotations

import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from ipaddress import IPv6Address, ip_address

from egressguard.guest.relay.first_request import ProxyLink
from egressguard.guest.relay.loop import End
from egressguard.guest.relay.text import joined

_LOOPBACK = ("127.0.0.1", "::1")
_CONNECT_SECONDS = 2
_REQUEST = re.compile(
    rb"(?:CONNECT |(?P<method>[A-Z-]+ )(?i:http|ws)://(?:[^/?@ ]*@)?)"
    # httpx leaves out the brackets of [::], which is the address that many servers print.
    rb"(?P<host>[\w.-]{1,254}|\[[0-9A-Fa-f:.]+\]|::)(?::(?P<port>[0-9]{1,5}))?(?=[/? ])/?"
)
_FOR_THE_PROXY = re.compile(rb"(?i)\r\nproxy-(?:authorization|connection):[^\r\n]*")
_CONNECTION = re.compile(rb"(?i)\r\nconnection:[^\r\n]*")


# A hosts file that blocks advertisements has the same address on a hundred thousand lines.
@lru_cache(maxsize=16)
def _own_address(text: str) -> str | None:
    """The address in its usual spelling, if it is loopback, or else 0.0.0.0 or ::, which lead there."""
    try:
        address = ip_address(text if ":" in text else socket.inet_aton(text))
    except (OSError, ValueError):
        return None
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return str(address) if address.is_loopback or address.is_unspecified else None


def own_entries(hosts: str) -> Iterator[tuple[str, str]]:
    """Each address and name that means this machine, given the text of a hosts file."""
    machine = socket.gethostname().lower()
    for line in hosts.lower().splitlines():
        address, *names = line.partition("#")[0].split() or [""]
        if own := _own_address(address) or (_LOOPBACK[0] if machine in names else None):
            yield from ((own, name) for name in names)
    yield from ((address, "localhost") for address in _LOOPBACK)
    yield from ((_LOOPBACK[0], name) for name in (machine, f"{machine}.local", "localhost.localdomain"))


@cache
def _own_names() -> dict[str, list[str]]:
    hosts = ""
    with suppress(OSError), open("/etc/hosts", encoding="utf-8-sig", errors="replace") as file:
        hosts = file.read()
    names: dict[str, list[str]] = {}
    for address, name in dict.fromkeys(own_entries(hosts)):
        names.setdefault(name, []).append(address)
    return names


def own_addresses(host: str) -> list[str]:
    """Where a name or an address leads inside the sandbox. Empty for any other host."""
    host = host.lower().rstrip(".")
    if address := _own_address(host):
        return [address]
    return _own_names().get(host) or (list(_LOOPBACK) if host.endswith(".localhost") else [])


class SandboxLink(ProxyLink):
    """Dials the loopback too, so it must be used only inside a sandbox."""

    def serve(self, head: bytes, rest: bytes) -> None:
        if request := _REQUEST.match(head):
            host, port = request["host"].decode().strip("[]"), int(request["port"] or 80)
            if port < 65536 and own_addresses(host):
                self._connect(host, port, head, rest)
                return
        super().serve(head, rest)

    def _connect(self, host: str, port: int, head: bytes, rest: bytes) -> None:
        for address in own_addresses(host):
            # Loopback answers at once.
            with suppress(OSError):
                server = socket.create_connection((address, port), _CONNECT_SECONDS)
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                break
        else:
            self.refuse(_nothing_listens(joined(host, port)))
            return
        self.server = End(server)
        if head.startswith(b"CONNECT "):
            self.client.owed, self.server.owed = b"HTTP/1.1 200 Connection established\r\n\r\n", rest
        else:
            self.server.owed = _for_the_server(head) + rest
        self.copy()


def _for_the_server(head: bytes) -> bytes:
    head = _FOR_THE_PROXY.sub(b"", _REQUEST.sub(rb"\g<method>/", head, count=1))
    if b"\r\nupgrade:" not in head.lower():
        # The client would send its next request on this connection, whatever host that is for.
        head = _CONNECTION.sub(b"", head) + b"\r\nConnection: close"
    return head + b"\r\n\r\n"


def _nothing_listens(target: str) -> bytes:
    summary = f"nothing in this sandbox listens on {target}"
    body = f"{summary}\nThat is the sandbox's own address, so the egress policy has no part in this.\n"
    return (
        f"HTTP/1.1 502 {summary}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()
