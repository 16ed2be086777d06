"""The sandbox's resolver. It answers every name with a stand-in address, and asks nobody."""

from __future__ import annotations

import os
import re
import struct
from collections import OrderedDict
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

from egressguard.guest.relay.local import own_addresses

# Agents' fetch tools refuse private and reserved addresses, so this is a public range. It belongs to the
# US Department of Defense, which serves nothing public from it.
DEFAULT_RANGE = IPv4Network("28.0.0.0/8")
# The first MOST_NAMES names are kept for good. Of later names, only the latest MOST_NAMES are kept.
MOST_NAMES = 16_384

_A, _IN = 1, 1
_NO_ERROR, _FORMAT_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = range(4)
_TTL = 60
# Only these characters reach a CONNECT line, so a name cannot add a header or a port to it.
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")
_COUNT = b"%10d\n"


def read_range(text: str) -> IPv4Network:
    """Reads the range of stand-in addresses. Raises ValueError."""
    try:
        network = IPv4Network(text.strip())
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 range like {DEFAULT_RANGE}") from None
    if network.prefixlen > 24:
        raise ValueError(f"{network} is too small: give a /24 or more")
    if any(network.overlaps(IPv4Network(each)) for each in ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3")):
        raise ValueError(f"{network} holds loopback, multicast or other addresses that take no connection")
    return network


def name_servers() -> list[str]:
    """The IPv4 addresses at which programs here look for a resolver."""
    text = b""
    with suppress(FileNotFoundError), open("/etc/resolv.conf", "rb") as file:
        text = file.read()
    named = re.findall(rb"(?m)^nameserver[ \t]+([0-9a-fA-F:.]+)", text) or [b"127.0.0.1"]
    return [each.decode() for each in dict.fromkeys(named) if b":" not in each]


class StandIns:
    """Gives each name a stand-in address.

    No address is given twice, so none can come to mean another name.
    """

    def __init__(self, network: IPv4Network = DEFAULT_RANGE) -> None:
        self._network = network
        self._given = 0
        self._numbers: dict[str, int] = {}
        self._kept: list[str] = []
        self._latest: OrderedDict[int, str] = OrderedDict()
        self._file: int | None = None

    def keep_in(self, path: str, sandbox: str) -> None:
        """Carry on from an earlier relay of the same sandbox, whose programs still hold its addresses.

        The file has a heading, the count of addresses given, and the names that are kept, one a line.
        """
        self._heading = f"egressguard stand-ins 1 {self._network} {sandbox}\n".encode()
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with open(self._file, "r+b", closefd=False) as file:
            first = file.readline()
            if first == self._heading:
                self._given = int(file.readline())
                self._kept = file.read().decode().split("\n")[:-1]
                self._numbers = {name: number for number, name in enumerate(self._kept, 1)}
            elif first and not first.startswith(b"egressguard stand-ins "):
                raise ValueError(f"{path} holds something else than stand-in addresses")
            else:
                file.seek(0)
                file.truncate()
                file.write(self._heading + _COUNT % 0)

    def address(self, name: str) -> IPv4Address | None:
        """The name's address, or None once the range is used up.

        Raises OSError if the file cannot be written.
        """
        if name not in self._numbers:
            number = self._given + 1
            if number >= self._network.num_addresses - 1:
                return None
            for_good = number <= MOST_NAMES and len(self._kept) == self._given
            if self._file is not None:
                os.pwrite(self._file, _COUNT % number, len(self._heading))
            self._given = number
            if for_good:
                if self._file is not None:
                    os.pwrite(self._file, f"{name}\n".encode(), os.fstat(self._file).st_size)
                self._kept.append(name)
            else:
                self._latest[number] = name
                if len(self._latest) > MOST_NAMES:
                    del self._numbers[self._latest.popitem(last=False)[1]]
            self._numbers[name] = number
        return self._network.network_address + self._numbers[name]

    def host(self, address: str) -> str | None:
        """The name that an address stands for, or else the address. None if the name has been dropped."""
        number = 0 if ":" in address else int(IPv4Address(address)) - int(self._network.network_address)
        if not 0 < number <= self._given:
            return address
        if number <= len(self._kept):
            return self._kept[number - 1]
        if number in self._latest:
            self._latest.move_to_end(number)
        return self._latest.get(number)


def answer(query: bytes, stand_ins: StandIns) -> bytes | None:
    """The reply to a DNS message. Only the type A has records, so clients connect over IPv4."""
    if len(query) < 12 or query[2] & 0x80:
        return None
    labels, at = [], 12
    while at < len(query) and 0 < query[at] < 64:
        labels.append(query[at + 1 : at + 1 + query[at]])
        at += 1 + query[at]
    question = query[12 : at + 5]

    def reply(code: int, record: bytes = b"") -> bytes:
        asked = b"" if code == _FORMAT_ERROR else question
        flags = 0x8480 | (query[2] & 1) << 8 | code
        return query[:2] + struct.pack("!5H", flags, bool(asked), bool(record), 0, 0) + asked + record

    if query[2] & 0x78 or query[4:6] != b"\0\1" or at + 5 > len(query) or query[at] or at > 12 + 254:
        return reply(_FORMAT_ERROR)
    if not labels or not all(map(_LABEL.fullmatch, labels)):
        return reply(_NO_SUCH_NAME)
    if struct.unpack("!HH", question[-4:]) != (_A, _IN):
        return reply(_NO_ERROR)
    name = b".".join(labels).decode().lower()
    own = ["127.0.0.1" if ":" in each else each for each in own_addresses(name)]
    try:
        address = IPv4Address(own[0]) if own else stand_ins.address(name)
    except OSError:
        address = None
    if address is None:
        return reply(_SERVER_FAILURE)
    # 0xC00C points at the question's name.
    return reply(_NO_ERROR, struct.pack("!HHHIH", 0xC00C, _A, _IN, _TTL, 4) + address.packed)
