"""Address classes.

The table is our own because `ipaddress.is_global` changes between Python releases and calls several
metadata endpoints global. The ranges follow IANA's special-purpose address registries.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from egressguard.core.policy.hosts import Address, unmapped

type Network = IPv4Network | IPv6Network


class AddressClass(StrEnum):
    """From the least to the most dangerous."""

    PUBLIC = "public"
    RESERVED = "reserved"
    PRIVATE = "private"
    LINK_LOCAL = "link_local"
    LOOPBACK = "loopback"
    METADATA = "metadata"


_RANGES = {
    AddressClass.METADATA: """
        169.254.169.254 169.254.169.252 169.254.170.2 169.254.170.23 169.254.42.42 169.254.0.23
        168.63.129.16 100.100.100.200 100.96.0.96 100.80.80.80 192.0.0.192
        fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:42::42 fd00:a9fe:a9fe::1
        fd00:100::100:200 fe80::a9fe:a9fe""",
    AddressClass.LOOPBACK: "127.0.0.0/8 ::1",
    AddressClass.LINK_LOCAL: "169.254.0.0/16 fe80::/10",
    AddressClass.PRIVATE: "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
    AddressClass.RESERVED: """
        0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
        224.0.0.0/4 240.0.0.0/4
        2001::/23 2001:db8::/32 2002::/16 3fff::/20 ::/3 4000::/2 8000::/1""",
}
# The first row that holds an address decides.
_TABLE = [(ip_network(text), kind) for kind, ranges in _RANGES.items() for text in ranges.split()]
_DANGER = list(AddressClass)
_EXACT_ONLY = frozenset({AddressClass.LOOPBACK, AddressClass.LINK_LOCAL, AddressClass.METADATA})

_NAT64 = IPv6Network("64:ff9b::/96")
_ENDS_IN_IPV4 = (_NAT64, IPv6Network("::/96"), IPv6Network("::ffff:0:0:0/96"), IPv6Network("64:ff9b:1::/96"))
_ISATAP_MARKS = (0x0000_5EFE, 0x0200_5EFE)


def _is_isatap(address: IPv6Address) -> bool:
    return (int(address) >> 32) & 0xFFFF_FFFF in _ISATAP_MARKS


@lru_cache(maxsize=4096)
def embedded(address: Address) -> IPv4Address | None:
    """The IPv4 address that a translator or tunnel would deliver this address's packets to."""
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return None
    if address.sixtofour is not None:
        return address.sixtofour
    if address.teredo is not None:
        return address.teredo[1]
    if _is_isatap(address) or any(address in network for network in _ENDS_IN_IPV4):
        return IPv4Address(int(address) & 0xFFFF_FFFF)
    return None


def judged_as(address: Address) -> Address:
    """On a DNS64 network every IPv4 host is seen through NAT64, so the address inside is what counts."""
    if isinstance(address, IPv6Address) and address in _NAT64:
        return IPv4Address(int(address) & 0xFFFF_FFFF)
    return unmapped(address)


def _class_in_table(address: Address) -> AddressClass:
    return next((kind for network, kind in _TABLE if address in network), AddressClass.PUBLIC)


@lru_cache(maxsize=4096)
def classify(address: Address) -> AddressClass:
    address = judged_as(address)
    outer, inner = _class_in_table(address), embedded(address)
    return outer if inner is None else max(outer, _class_in_table(inner), key=_DANGER.index)


@lru_cache(maxsize=4096)
def needs_exact_entry(address: Address) -> bool:
    """Whether no range may allow this address. That includes 0.0.0.0 and ::, which reach loopback."""
    return classify(address) in _EXACT_ONLY or int(judged_as(address)) == 0


@dataclass(frozen=True, slots=True)
class Machine:
    """The guard's own addresses and listening sockets."""

    addresses: frozenset[Address] = frozenset()
    listeners: frozenset[tuple[Address, int]] = frozenset()

    def listens_on(self, address: Address, port: int) -> bool:
        for bound, bound_port in self.listeners:
            if bound_port != port:
                continue
            address = judged_as(address)
            if address == bound or address.is_unspecified:
                return True
            if bound.is_unspecified and (address.is_loopback or address in self.addresses):
                return True
        return False
