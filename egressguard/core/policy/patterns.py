"""Host patterns: a name, a wildcard, an address or a range."""

import re
from ipaddress import IPv4Address, ip_network

from egressguard.core.policy.addresses import Network
from egressguard.core.policy.hosts import Hostname, read_host, read_port, split_authority
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted


class Wildcard(str):
    """`*.example.org`: any depth below the suffix, and not the suffix itself."""

    __slots__ = ()

    @property
    def suffix(self) -> Hostname:
        return Hostname(self[2:])


# A single address is a network of one.
type Pattern = Hostname | Wildcard | Network

SCHEME_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_PREFIX_LENGTH = re.compile(r"[0-9]{1,3}")


def show(pattern: Pattern) -> str:
    if isinstance(pattern, str):
        return str(pattern)
    return str(pattern.network_address if pattern.num_addresses == 1 else pattern)


def read_pattern(text: str, *, port_of_scheme: bool = True) -> tuple[Pattern, int | None]:
    """An entry's host, and the port if one is written with it or, unless told not to, implied by a URL."""
    text = text.strip()
    if "@" in text:
        # The value is left out because it may hold a password.
        raise BadValue("an entry holds a user name or password", "Write only the host")
    if "://" in text:
        return _read_url(text, port_of_scheme)
    if "/" in text:
        address, _, rest = text.partition("/")
        length, colon, port_text = rest.partition(":")
        return read_network(f"{address}/{length}"), read_port(port_text) if colon else None
    bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    host, port = (text, None) if bare_ipv6 else split_authority(text)
    return _read_host_pattern(host), None if port is None else read_port(port)


def _read_url(text: str, port_of_scheme: bool) -> tuple[Pattern, int | None]:
    scheme, _, rest = text.partition("://")
    rest = rest.removesuffix("/")
    if scheme.lower() not in SCHEME_PORTS:
        raise BadValue(
            f"{quoted(text)} is not an http or https URL",
            "For other protocols write {host: NAME, ports: [PORT], protocol: tcp}",
        )
    if any(mark in rest for mark in "/?#"):
        raise BadValue(
            f"{quoted(text.partition('?')[0])} has a path or a query, but would match the whole host",
            "Write only the host, and list paths under `paths`",
        )
    host, port = split_authority(rest)
    implied = SCHEME_PORTS[scheme.lower()] if port_of_scheme else None
    return _read_host_pattern(host), implied if port is None else read_port(port)


def _read_host_pattern(text: str) -> Pattern:
    if text in ("*", "*.", "**"):
        raise BadValue(
            f"{quoted(text)} would match every host",
            "List the hosts; to find out which are needed, use `mode: report`",
        )
    if text.startswith("."):
        raise BadValue(
            f"{quoted(text)} is ambiguous: tools disagree on whether it includes the domain itself",
            f"Write {quoted('*' + text)} for subdomains, {quoted(text[1:])} for the domain, or both",
        )
    name = text.removeprefix("*.")
    if "*" in name:
        raise BadValue(
            f"{quoted(text)} has a misplaced star", 'A wildcard is one leading label, as in "*.example.org"'
        )
    host = read_host(name)
    if isinstance(host, Hostname):
        return host if name == text else Wildcard(f"*.{host}")
    if name != text:
        raise BadValue(f"{quoted(text)} is a wildcard over an address", "Write a range such as 10.0.0.0/24")
    return ip_network(host)


def read_network(text: str) -> Network:
    """An address or a CIDR range."""
    address_text, slash, length_text = text.strip().partition("/")
    address = read_host(address_text)
    if isinstance(address, Hostname) or (slash and not _PREFIX_LENGTH.fullmatch(length_text)):
        raise BadValue(
            f"{quoted(text)} is not an address or a range",
            "Write a range like 10.0.0.0/24. A path goes under `paths`",
        )
    if not slash:
        return ip_network(address)
    length = int(length_text)
    if isinstance(address, IPv4Address):
        if ":" in address_text:
            length -= 96
        elif address_text != str(address):
            # Routers read 10.1/16 as 10.1.0.0/16; inet_aton reads 10.1 as 10.0.0.1.
            raise BadValue(f"{quoted(text)} is ambiguous", "Write all four parts of the address, in decimal")
    if length == 0:
        raise BadValue(f"{quoted(text)} would match every address", "Write the ranges that are needed")
    if not 0 < length <= address.max_prefixlen:
        raise BadValue(f"{quoted(text)} has an impossible prefix length", "Write a range like 10.0.0.0/24")
    network = ip_network((address, length), strict=False)
    if network.network_address != address:
        raise BadValue(
            f"{quoted(text)} has bits set beyond its prefix",
            f"Write {network} for the range, or {address} for the one address",
        )
    return network
