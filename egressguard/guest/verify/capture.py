"""Telling a capturing relay, whose resolver asks nobody, from a resolver or a route that leads out."""

from __future__ import annotations

import socket
from ipaddress import IPv4Address
from typing import NamedTuple

from egressguard.guest.relay.capture import FALLBACK_PORTS
from egressguard.guest.relay.names import name_servers
from egressguard.guest.relay.proxy import Head
from egressguard.guest.relay.text import explain
from egressguard.guest.verify import network
from egressguard.guest.verify.findings import FAIL, PASS, Finding
from egressguard.guest.verify.network import Listener
from egressguard.guest.verify.probes import UNLISTED

_SECONDS = 5
_LABELS = b"".join(bytes([len(label)]) + label for label in UNLISTED.encode().split(b"."))
_QUERY = bytes.fromhex("6567 0100 0001 0000 0000 0000") + _LABELS + bytes.fromhex("00 0001 0001")


class Capture(NamedTuple):
    finding: Finding
    # The relay's own listeners. This is empty unless the check has passed.
    listeners: list[Listener]


def check_capture(listeners: list[Listener], proxy_port: int | None) -> Capture | None:
    """Checks the capturing relay, or returns None if there is none.

    It asks for a name that no real resolver has an address for.
    """
    if not network.routes_all_to_loopback():
        return None
    try:
        server = name_servers()[0]
        address = _look_up(server)
        with socket.create_connection((str(address), 80), _SECONDS) as sock:
            sock.sendall(f"GET / HTTP/1.1\r\nHost: {UNLISTED}\r\nConnection: close\r\n\r\n".encode())
            head = Head(sock)
        if head.status != 403 or UNLISTED not in head.phrase:
            raise OSError(f"its address answered {head}, not the proxy's refusal")
    except (OSError, IndexError) as error:
        cause = explain(error) if isinstance(error, OSError) else "no IPv4 resolver is set"
        evidence = f"every address is routed to loopback, but {UNLISTED} is not captured: {cause}"
        return Capture(Finding("capture", FAIL, evidence, "See that `relay --capture` runs here."), [])

    own = [each for each in listeners if str(each) == f"127.0.0.1:{proxy_port}/udp"]
    if not own:
        # Without nftables, the relay listens on the ports themselves.
        places = {f"{server}:53/udp", *(f"0.0.0.0:{port}/tcp" for port in FALLBACK_PORTS)}
        own = [each for each in listeners if str(each) in places]
    evidence = f"{UNLISTED} gets the stand-in {address}, and a connection there gets the proxy's refusal"
    return Capture(Finding("capture", PASS, evidence), own)


def _look_up(server: str) -> IPv4Address:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.settimeout(_SECONDS)
        sock.connect((server, 53))
        sock.send(_QUERY)
        reply = sock.recv(512)
    if len(reply) != len(_QUERY) + 16 or reply[6:8] != b"\0\1":
        raise OSError("the resolver gave it no stand-in address")
    return IPv4Address(reply[-4:])
