"""The one reader of hosts: policy entries, targets, Host headers and SNI all pass through it."""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

import idna

from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted


class Hostname(str):
    """A name in canonical form: lower-case ASCII without a final dot. Made only by `read_host`."""

    __slots__ = ()


type Address = IPv4Address | IPv6Address
type Host = Hostname | Address
type Endpoint = tuple[Address, int]

# The guard answers `/why` under this name itself.
WHY_HOST = "egressguard.internal"
_LONGEST_NAME = 253
_LONGEST_SPELLING = 1024
_NAME = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_OCTAL = re.compile(r"0[0-7]*")
_IPV6 = re.compile(r"[0-9A-Fa-f:.]+")
_PORT = re.compile(r"0{0,5}[0-9]{1,5}")


def _bad_host(text: str, why: str) -> BadValue:
    return BadValue(
        f"{quoted(text)} is not a valid host: {why}", "Write a name such as api.example.com, or an address"
    )


def read_host(text: str) -> Host:
    """The name or address that `text` denotes. Raises BadValue on any doubt."""
    if len(text) > _LONGEST_SPELLING:
        raise _bad_host(text, "it is too long")
    if text.startswith("[") and text.endswith("]"):
        return _read_ipv6(text[1:-1], text)
    if ":" in text:
        return _read_ipv6(text, text)
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    if not _NAME.fullmatch(name):
        raise _bad_host(text, "each label must be 1 to 63 letters, digits, hyphens or underscores")
    # Resolvers and browsers take 0x7f.1 and 2130706433 as addresses, so they must never pass as names.
    if _NUMBER.fullmatch(name, name.rfind(".") + 1):
        return _read_ipv4(name, text)
    if len(name) > _LONGEST_NAME:
        raise _bad_host(text, "it is too long")
    return Hostname(name)


def _to_ascii(text: str) -> str:
    try:
        labels = idna.uts46_remap(text, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except (ValueError, IndexError):
        raise _bad_host(text, "it has a character that no domain name may have") from None


def _read_ipv4(name: str, text: str) -> IPv4Address:
    *leading, last = (_read_ipv4_part(part, text) for part in name.split("."))
    if len(leading) > 3 or any(part > 255 for part in leading) or last >= 256 ** (4 - len(leading)):
        raise _bad_host(text, "it ends in a number but is not an IPv4 address")
    return IPv4Address(sum(part << (24 - 8 * position) for position, part in enumerate(leading)) + last)


def _read_ipv4_part(part: str, text: str) -> int:
    if _OCTAL.fullmatch(part):
        return int(part, 8)
    if _NUMBER.fullmatch(part):
        if part.startswith("0x"):
            return int(part[2:] or "0", 16)
        if not part.startswith("0"):
            return int(part)
    raise _bad_host(text, "it ends in a number but is not an IPv4 address")


def _read_ipv6(literal: str, text: str) -> Address:
    try:
        if _IPV6.fullmatch(literal):
            return unmapped(IPv6Address(literal))
    except ValueError:
        pass
    raise _bad_host(text, "brackets and colons belong to an IPv6 address, without a zone")


def socket_address(text: str) -> Address:
    return unmapped(ip_address(text.partition("%")[0]))


@lru_cache(maxsize=4096)
def address_text(address: Address) -> str:
    return str(address)


def unmapped(address: Address) -> Address:
    """The IPv4 address that a socket would reach for ::ffff:a.b.c.d; any other address as it is."""
    if isinstance(address, IPv6Address) and address.ipv4_mapped is not None:
        return address.ipv4_mapped
    return address


def is_this_machine(host: Host) -> bool:
    """Whether the host means whichever machine it is used on."""
    if isinstance(host, str):
        return host.rpartition(".")[2] == "localhost"
    return unmapped(host).is_loopback or unmapped(host).is_unspecified


def read_port(text: str) -> int:
    if not _PORT.fullmatch(text) or not 0 < int(text) < 65536:
        raise BadValue(f"{quoted(text)} is not a port", "Write a number from 1 to 65535")
    return int(text)


def split_authority(text: str) -> tuple[str, str | None]:
    """The host and port of `host[:port]`, as written."""
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text, None
    return host, port


@lru_cache(maxsize=4096)
def read_authority(text: str) -> tuple[Host, int | None]:
    """`host[:port]` as it stands in a URL, a CONNECT line or a Host header."""
    host, port = split_authority(text)
    if ":" in host and not host.startswith("["):
        raise _bad_host(text, "an IPv6 address needs brackets")
    return read_host(host), None if port is None else read_port(port)


def authority(host: Host, port: int | None = None) -> str:
    """The reverse of `read_authority`."""
    shown = f"[{host}]" if isinstance(host, IPv6Address) else str(host)
    return shown if port is None else f"{shown}:{port}"
