"""The addresses in a DNS reply. It stands apart from `messages` because dnspython is slow to load."""

import struct

import dns.exception
import dns.flags
import dns.message
import dns.rcode

from egressguard.core.policy.hosts import socket_address
from egressguard.core.resolver.messages import Answer

_MOST_ADDRESSES_OF_A_FAMILY = 16
# Parsing all of a 64 KB reply would hold up every client.
_MOST_RECORDS = 64


def read_reply(reply: bytes, kind: int) -> Answer | None:
    """Like glibc, read only the answer section, and take its addresses however long the chain of aliases."""
    flags, questions, records = struct.unpack_from("!3H", reply, 2)
    code = flags & 0x0F
    if code == dns.rcode.NXDOMAIN:
        return Answer()
    if code != dns.rcode.NOERROR:
        return None
    counts = struct.pack("!4H", questions, min(records, _MOST_RECORDS), 0, 0)
    try:
        message = dns.message.from_wire(
            reply[:4] + counts + reply[12:], one_rr_per_rrset=True, ignore_trailing=True
        )
    except dns.exception.DNSException:
        return None
    found = [each[0] for each in message.answer if each.rdtype == kind and each.rdclass == 1 and each]
    if not found:
        return Answer(final=bool(records or flags & (dns.flags.AA | dns.flags.RA)))
    addresses = tuple(socket_address(record.address) for record in found[:_MOST_ADDRESSES_OF_A_FAMILY])
    return Answer(addresses, min(each.ttl for each in message.answer))
