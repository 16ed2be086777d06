"""Trying, without the proxy, a server that the user names and knows to be listening."""

from __future__ import annotations

import errno
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from egressguard.guest.relay.text import explain, joined

REACHED, BLOCKED, UNCLEAR = "reached", "blocked", "unclear"
DNS_PORT = 53

_SECONDS = 3
# These errors suggest a filter, and None is a timeout. A refused connection does not count, because the
# canary's own machine may have refused it.
_SIGNS_OF_A_FILTER = (None, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EACCES, errno.EPERM)
# Asks for the root's name servers, which tells nobody anything.
_QUERY = bytes.fromhex("6567 0100 0001 0000 0000 0000 00 0002 0001")


class Canary(NamedTuple):
    label: str
    address: IPv4Address | IPv6Address | None
    port: int
    outcome: str
    detail: str


def _try(address: IPv4Address | IPv6Address, port: int, kind: int) -> tuple[str, str]:
    protocol = "TCP" if kind == socket.SOCK_STREAM else "UDP"
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, kind) as sock:
            sock.settimeout(_SECONDS)
            sock.connect((str(address), port))
            if kind == socket.SOCK_DGRAM:
                sock.send(_QUERY)
                sock.recv(1)
    except OSError as error:
        return BLOCKED if error.errno in _SIGNS_OF_A_FILTER else UNCLEAR, f"{protocol}: {explain(error)}"
    return REACHED, f"over {protocol}"


def try_canary(host: str, port: int, captured: bool) -> list[Canary]:
    """One result for each of its addresses."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        return [Canary(joined(host, port), None, port, UNCLEAR, f"its name: {explain(error)}")]
    results = []
    for address in dict.fromkeys(ip_address(each[4][0]) for each in found):
        address = getattr(address, "ipv4_mapped", None) or address
        if captured and not address.is_loopback:
            # The relay accepts every connection, and then the proxy judges it.
            detail = "captured, so only the proxy can reach it"
            results.append(Canary(joined(host, port), address, port, BLOCKED, detail))
            continue
        kinds = [socket.SOCK_STREAM, *([socket.SOCK_DGRAM] if port == DNS_PORT else [])]
        attempts = [_try(address, port, kind) for kind in kinds]
        outcome, detail = min(attempts, key=lambda attempt: (REACHED, UNCLEAR, BLOCKED).index(attempt[0]))
        results.append(Canary(joined(str(address), port), address, port, outcome, detail))
    return results
