"""The one question that the guard asks of DNS (RFC 1035, section 4.1), and what it keeps of a reply."""

import struct
from dataclasses import dataclass

from egressguard.core.policy.hosts import Address

A, AAAA, _OPT = 1, 28, 41
_INTERNET = 1
_TRUNCATED, _RECURSION_DESIRED = 0x200, 0x100
# An OPT record that allows replies of 1,200 bytes, as glibc sends it.
_EDNS = b"\0" + struct.pack("!HHIH", _OPT, 1200, 0, 0)


@dataclass(frozen=True, slots=True)
class Answer:
    addresses: tuple[Address, ...] = ()
    ttl: int = 0
    # False from a server that neither holds the zone nor looks names up, so that another may know more.
    final: bool = True


def question(name: str, kind: int, edns: bool) -> bytes:
    """`name` has passed `read_host`, which bounds its labels. The id is left for the socket to fill in."""
    labels = b"".join(bytes([len(label)]) + label for label in name.lower().encode().split(b"."))
    header = struct.pack("!6H", 0, _RECURSION_DESIRED, 1, 0, 0, int(edns))
    return header + labels + struct.pack("!BHH", 0, kind, _INTERNET) + (_EDNS if edns else b"")


def is_truncated(reply: bytes) -> bool:
    return bool(int.from_bytes(reply[2:4]) & _TRUNCATED)
