"""What the kernel says of this network namespace. Nothing is sent."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from egressguard.guest.verify import system

_SIOCGIFFLAGS, _IFF_UP, _IFF_LOOPBACK = 0x8913, 0x1, 0x8
_RTM_GETROUTE, _DUMP_REQUEST, _NLMSG_ERROR, _NLMSG_DONE = 26, 0x301, 2, 3
_RTN_UNICAST, _RTN_LOCAL, _RTA_DST, _RTA_OIF = 1, 2, 1, 4
_MAIN_TABLE = 254
_TCP_LISTEN, _UDP_UNCONNECTED = "0A", "07"
# A loaded module puts its device in every namespace, where it leads nowhere.
_IDLE_DEVICES = (
    "tunl0 sit0 gre0 gretap0 erspan0 ip_vti0 ip6_vti0 ip6tnl0 ip6gre0 dummy0 bond0 teql0 ifb0 ifb1"
)


class Interface(NamedTuple):
    name: str
    up: bool
    loopback: bool


class Route(NamedTuple):
    network: IPv4Network | IPv6Network
    device: str

    def __str__(self) -> str:
        return f"{self.network if self.network.prefixlen else 'default'} on {self.device}"


class Listener(NamedTuple):
    protocol: str
    address: IPv4Address | IPv6Address
    port: int
    inode: str

    def __str__(self) -> str:
        host = f"[{self.address}]" if self.address.version == 6 else self.address
        return f"{host}:{self.port}/{self.protocol}"


def _interfaces() -> Iterator[Interface]:
    # Not from /sys, which shows the namespace of whoever mounted it.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for line in system.read("/proc/net/dev").split("\n")[2:-1]:
            name = line.partition(":")[0].strip()
            answer = fcntl.ioctl(sock, _SIOCGIFFLAGS, struct.pack("40s", os.fsencode(name)))
            (flags,) = struct.unpack_from("H", answer, 16)
            yield Interface(name, bool(flags & _IFF_UP), bool(flags & _IFF_LOOPBACK))


def outward_interfaces() -> list[Interface]:
    idle = _IDLE_DEVICES.split()
    return [each for each in _interfaces() if not each.loopback and (each.up or each.name not in idle)]


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and their attributes both start with a length and a type."""
    size = struct.calcsize(header)
    while len(data) >= size:
        length, kind = struct.unpack_from(header, data)
        yield kind, data[size:length]
        data = data[max(size, (length + 3) & ~3) :]


def _route_messages() -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(10)
        kernel.send(struct.pack("IHHII12x", 28, _RTM_GETROUTE, _DUMP_REQUEST, 1, 0))
        while True:
            for kind, body in _records(kernel.recv(1 << 16), "IH10x"):
                if kind == _NLMSG_DONE:
                    return
                if kind == _NLMSG_ERROR:
                    raise OSError("the kernel did not list its routes")
                yield body


def outward_routes() -> list[Route]:
    """The routes out, from every routing table.

    /proc/net/route has only the main table, and VPNs use others.
    """
    names = dict(socket.if_nameindex())
    loopbacks = {each.name for each in _interfaces() if each.loopback}
    routes = []
    for body in _route_messages():
        family, prefix, kind = struct.unpack_from("BB5xB", body)
        if kind != _RTN_UNICAST or family not in (socket.AF_INET, socket.AF_INET6):
            continue
        fields = dict(_records(body[12:], "HH"))
        start = ip_address(fields.get(_RTA_DST, bytes(4 if family == socket.AF_INET else 16)))
        device = names.get(int.from_bytes(fields.get(_RTA_OIF, b""), sys.byteorder), "several devices")
        if device not in loopbacks:
            routes.append(Route(ip_network(f"{start}/{prefix}", strict=False), device))
    return sorted(routes, key=lambda route: route.network.prefixlen)


def routes_all_to_loopback() -> bool:
    """Whether every IPv4 address counts as this machine's own, as under `relay --capture`."""
    # Sidecars that use TPROXY keep such a route in a table of their own, for marked packets only.
    wanted = (socket.AF_INET, 0, _MAIN_TABLE, _RTN_LOCAL)
    return any(struct.unpack_from("BB2xB2xB", body) == wanted for body in _route_messages())


def listeners() -> Iterator[Listener]:
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for line in system.read_if_there(f"/proc/net/{table}").split("\n")[1:-1]:
            row = line.split()
            if row[3] == (_TCP_LISTEN if table.startswith("tcp") else _UDP_UNCONNECTED):
                digits, port = row[1].split(":")
                words = (struct.pack("I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
                yield Listener(table[:3], ip_address(b"".join(words)), int(port, 16), row[9])


def visible_socket_inodes() -> set[str]:
    inodes = set()
    for link in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if (target := os.readlink(link)).startswith("socket:["):
                inodes.add(target[8:-1])
    return inodes


def name_servers() -> Iterator[IPv4Address | IPv6Address]:
    for line in system.read_if_there("/etc/resolv.conf").split("\n"):
        with suppress(ValueError):
            word, address = line.split()[:2]
            if word == "nameserver":
                yield ip_address(address.partition("%")[0])
