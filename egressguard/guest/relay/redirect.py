"""Having the kernel send this network namespace's outside connections to the relay.

It needs NET_ADMIN, and speaks netlink so that no program need be installed. It does what these would:

    ip address add 127.0.0.53/8 dev lo                    # and fe80::1
    ip route add local default dev lo src 127.0.0.1       # and for IPv6
    table ip egressguard {                                # and ip6, without the first two rules
        chain redirect { type nat hook output priority -100
            ip daddr 127.0.0.1 accept                     # unless resolv.conf names it
            udp dport 53 redirect to :PORT
            ip daddr 127.0.0.0/8 accept
            meta l4proto tcp redirect to :PORT }
        chain refuse { type filter hook output priority 0
            ip daddr 127.0.0.0/8 accept
            drop }
    }

None of this contains the sandbox. That is done by its having no interface but loopback.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from typing import NamedTuple

from egressguard.guest.relay.text import RESOLVER

# From linux/netlink.h, rtnetlink.h and netfilter/nf_tables.h. Attributes are numbered as there.
_REQUEST, _ACK, _EXCLUSIVE, _CREATE, _APPEND = 0x1, 0x4, 0x200, 0x400, 0x800
_NESTED = 0x8000
_NETLINK_ROUTE, _NETLINK_NETFILTER = 0, 12
_NEW_ADDRESS, _NEW_ROUTE = 20, 24
_MAIN_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE = 254, 4, 254, 2
_BATCH_BEGIN, _BATCH_END, _NFTABLES = 16, 17, 10
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 2, 3, 6
_OUTPUT_HOOK, _DROP, _ACCEPT = 3, 0, 1
_VERDICT_REGISTER, _REGISTER = 0, 1
_NETWORK_HEADER, _TRANSPORT_HEADER, _META_L4PROTO = 1, 2, 16
_LOOPBACK_INDEX = 1
_TABLE = b"egressguard\0"


class _Family(NamedTuple):
    number: int
    loopback: str
    # With AI_ADDRCONFIG, glibc looks up no name of a family in which loopback is the only address.
    extra: str
    extra_prefix: int
    destination_offset: int
    # The leading bytes of addresses that are the sandbox's own.
    own: tuple[bytes, ...]


_IPV4 = _Family(2, "127.0.0.1", RESOLVER, 8, 16, (b"\x7f",))
_IPV6 = _Family(10, "::1", "fe80::1", 128, 24, (ip_address("::1").packed, ip_address("fe80::1").packed))


def _attribute(kind: int, value: bytes | int) -> bytes:
    data = struct.pack("!i", value) if isinstance(value, int) else value
    return struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def _nested(kind: int, *parts: bytes) -> bytes:
    return _attribute(kind | _NESTED, b"".join(parts))


def _send(protocol: int, messages: Sequence[tuple[int, int, bytes]], sockets: ExitStack) -> None:
    """Each message is a type, flags and a body. Raises the first error that the kernel reports."""
    kernel = sockets.enter_context(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol))
    kernel.settimeout(10)
    kernel.send(
        b"".join(
            struct.pack("IHHII", 16 + len(body), kind, flags | _REQUEST, number, 0) + body
            for number, (kind, flags, body) in enumerate(messages)
        )
    )
    for _ in range(sum(bool(flags & _ACK) for _, flags, _ in messages)):
        if code := -struct.unpack_from("i", kernel.recv(1 << 16), 16)[0]:
            raise OSError(code, os.strerror(code))


def _route_to_loopback(family: _Family, sockets: ExitStack) -> None:
    address = struct.pack("BBBBI", family.number, family.extra_prefix, 0, _HOST_SCOPE, _LOOPBACK_INDEX)
    address += _attribute(2, ip_address(family.extra).packed)
    route = struct.pack("8BI", family.number, 0, 0, 0, _MAIN_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE, 0)
    route += _attribute(4, struct.pack("I", _LOOPBACK_INDEX))
    route += _attribute(7, ip_address(family.loopback).packed)
    for kind, body in ((_NEW_ADDRESS, address), (_NEW_ROUTE, route)):
        # An earlier relay may have added it.
        with suppress(FileExistsError):
            _send(_NETLINK_ROUTE, [(kind, _ACK | _CREATE | _EXCLUSIVE, body)], sockets)


def _expression(name: bytes, *attributes: bytes) -> bytes:
    return _nested(1, _attribute(1, name + b"\0"), _nested(2, *attributes))


def _equals(value: bytes) -> bytes:
    return _expression(b"cmp", _attribute(1, _REGISTER), _attribute(2, 0), _nested(3, _attribute(1, value)))


def _field_is(header: int, offset: int, value: bytes) -> bytes:
    place = (_attribute(kind, each) for kind, each in enumerate((_REGISTER, header, offset, len(value)), 1))
    return _expression(b"payload", *place) + _equals(value)


def _protocol_is(protocol: int) -> bytes:
    load = _expression(b"meta", _attribute(1, _REGISTER), _attribute(2, _META_L4PROTO))
    return load + _equals(bytes([protocol]))


def _verdict(code: int) -> bytes:
    verdict = _nested(2, _nested(2, _attribute(1, code)))
    return _expression(b"immediate", _attribute(1, _VERDICT_REGISTER), verdict)


def _redirect_to(port: int) -> bytes:
    load = _expression(
        b"immediate", _attribute(1, _REGISTER), _nested(2, _attribute(1, port.to_bytes(2, "big")))
    )
    return load + _expression(b"redir", _attribute(1, _REGISTER))


def _table(family: _Family, port: int, name_servers: Sequence[str]) -> Iterator[tuple[int, bytes]]:
    def destination_is(start: bytes) -> bytes:
        return _field_is(_NETWORK_HEADER, family.destination_offset, start)

    is_dns = _protocol_is(socket.IPPROTO_UDP) + _field_is(_TRANSPORT_HEADER, 2, (53).to_bytes(2, "big"))
    # At any address, as resolv.conf may change. Only 127.0.0.1 is left for a DNS server of the sandbox's own.
    dns = [is_dns + _redirect_to(port)] if name_servers else []
    if dns and family.loopback not in name_servers:
        dns.insert(0, destination_is(ip_address(family.loopback).packed) + _verdict(_ACCEPT))
    own = [destination_is(start) + _verdict(_ACCEPT) for start in family.own]
    tcp = _protocol_is(socket.IPPROTO_TCP) + _redirect_to(port)
    table = _attribute(1, _TABLE)
    # Made, deleted and made again, so that it replaces an earlier relay's, if there is one.
    yield from ((_NEW_TABLE, table), (_DELETE_TABLE, table), (_NEW_TABLE, table))
    for name, kind, priority, rules in (
        (b"redirect\0", b"nat\0", -100, [*dns, *own, tcp]),
        # A packet that is dropped on its way out fails the call that sent it, so QUIC gives up at once.
        (b"refuse\0", b"filter\0", 0, [*own, _verdict(_DROP)]),
    ):
        hook = _nested(4, _attribute(1, _OUTPUT_HOOK), _attribute(2, priority))
        yield _NEW_CHAIN, table + _attribute(3, name) + hook + _attribute(7, kind)
        for rule in rules:
            yield _NEW_RULE, table + _attribute(2, name) + _nested(4, rule)


def _add_rules(family: _Family, port: int, name_servers: Sequence[str], sockets: ExitStack) -> None:
    batch, header = struct.pack("!BBH", 0, 0, _NFTABLES), struct.pack("!BBH", family.number, 0, 0)
    changes = [
        (_NFTABLES << 8 | kind, _ACK | (0 if kind == _DELETE_TABLE else _CREATE | _APPEND), header + body)
        for kind, body in _table(family, port, name_servers)
    ]
    _send(_NETLINK_NETFILTER, [(_BATCH_BEGIN, 0, batch), *changes, (_BATCH_END, 0, batch)], sockets)


def redirect(port: int, name_servers: Sequence[str], sockets: ExitStack) -> bool:
    """Returns False if the kernel lacks nftables: then only the route is there. Raises OSError.

    The rules are in force when it returns. It leaves its `sockets` open, because closing one waits several
    milliseconds for the kernel to tidy up, and the caller may have better things to do first.
    """
    _route_to_loopback(_IPV4, sockets)
    try:
        _add_rules(_IPV4, port, name_servers, sockets)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EOPNOTSUPP, errno.EPROTONOSUPPORT, errno.EINVAL):
            return False
        raise
    # Where IPv6 is off, a connection to such an address fails at once, for want of a route.
    with suppress(OSError):
        _add_rules(_IPV6, port, (), sockets)
        _route_to_loopback(_IPV6, sockets)
    return True
