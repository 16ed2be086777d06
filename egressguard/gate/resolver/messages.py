"""The one question that the guard asks of DNS, and the addresses in a reply (RFC 1035, section 4.1).

No name in a reply is needed, so no compression pointer is ever followed.
"""

import struct
from dataclasses import dataclass
from ipaddress import ip_address

from egressguard.policy.hosts import Address, unmapped

A, AAAA, _OPT = 1, 28, 41
_ADDRESS_BYTES = {A: 4, AAAA: 16}
_INTERNET = 1
_AUTHORITATIVE, _TRUNCATED, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x400, 0x200, 0x100, 0x80
_NO_SUCH_NAME = 3
_HEADER = struct.Struct("!6H")
# What follows a record's name: its kind, class, lifetime and size. A lifetime with the top bit set means 0.
_RECORD = struct.Struct("!HHiH")
_LONGEST_NAME, _LONGEST_LABEL, _POINTER = 255, 63, 0xC0
_MOST_ADDRESSES_OF_A_FAMILY = 16
# Parsing all of a 64 KB reply would hold up every client.
_MOST_RECORDS = 64
# An OPT record that allows replies of 1,200 bytes, as glibc sends it.
_EDNS = b"\0" + _RECORD.pack(_OPT, 1200, 0, 0)


@dataclass(frozen=True, slots=True)
class Answer:
    addresses: tuple[Address, ...] = ()
    ttl: int = 0
    # False from a server that neither holds the zone nor looks names up, so that another may know more.
    final: bool = True


def question(name: str, kind: int, edns: bool) -> bytes:
    """`name` has passed `read_host`, which bounds its labels. The id is left for the socket to fill in."""
    labels = b"".join(bytes([len(label)]) + label for label in name.lower().encode().split(b"."))
    header = _HEADER.pack(0, _RECURSION_DESIRED, 1, 0, 0, int(edns))
    return header + labels + struct.pack("!BHH", 0, kind, _INTERNET) + (_EDNS if edns else b"")


def is_truncated(reply: bytes) -> bool:
    return bool(int.from_bytes(reply[2:4]) & _TRUNCATED)


def read_reply(reply: bytes, kind: int) -> Answer | None:
    """None if the server failed, or its reply is garbled."""
    try:
        return _read_answers(reply, kind)
    except (IndexError, ValueError, struct.error):
        return None


def _read_answers(reply: bytes, wanted: int) -> Answer | None:
    """Like glibc, read only the answer section, and take its addresses however long the chain of aliases."""
    _, flags, questions, records, _, _ = _HEADER.unpack_from(reply)
    if (code := flags & 0x0F) == _NO_SUCH_NAME:
        return Answer()
    if code or questions != 1:
        return None
    at = _after_name(reply, _HEADER.size) + 4
    addresses, lifetimes = [], []
    for _ in range(min(records, _MOST_RECORDS)):
        start = _after_name(reply, at)
        kind, network, ttl, size = _RECORD.unpack_from(reply, start)
        at = start + _RECORD.size + size
        if at > len(reply):
            return None
        lifetimes.append(max(ttl, 0))
        if (kind, network) == (wanted, _INTERNET):
            if size != _ADDRESS_BYTES[wanted]:
                return None
            addresses.append(unmapped(ip_address(reply[at - size : at])))
    if not addresses:
        return Answer(final=bool(records or flags & (_AUTHORITATIVE | _RECURSION_AVAILABLE)))
    return Answer(tuple(addresses[:_MOST_ADDRESSES_OF_A_FAMILY]), min(lifetimes))


def _after_name(reply: bytes, start: int) -> int:
    """Raises IndexError or ValueError."""
    at = start
    while at - start < _LONGEST_NAME:
        if (size := reply[at]) == 0:
            return at + 1
        if size >= _POINTER:
            return at + 2
        if size > _LONGEST_LABEL:
            break
        at += 1 + size
    raise ValueError("this is not a name")
