"""/etc/hosts and /etc/resolv.conf. As with glibc, a line that cannot be read costs only that line."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass

from egressguard.core.policy.hosts import Address, socket_address

# An address, which may end in `%interface`, and a port.
type ServerAddress = tuple[str, int]


@dataclass(frozen=True, slots=True)
class ResolvConf:
    servers: tuple[ServerAddress, ...]
    # How long glibc would wait for a server, and how often it would ask one that reports a failure.
    timeout: int
    attempts: int
    use_tcp: bool
    edns: bool
    ask_for_ipv6: bool


def read_resolv_conf(text: str) -> ResolvConf:
    servers: list[ServerAddress] = []
    options: dict[str, str] = {}
    for line in text.split("\n"):
        match re.split("[#;]", line)[0].split():
            case ["nameserver", address, *_]:
                with suppress(OSError, ValueError):
                    # This accepts the spellings that glibc does, such as 127.1, and never sends a query.
                    socket.getaddrinfo(address, 53, flags=socket.AI_NUMERICHOST)
                    servers.append((address, 53))
            case ["options", *words]:
                options.update(word.partition(":")[::2] for word in words)

    def number(name: str, default: int, most: int) -> int:
        given = options.get(name, "")
        return max(1, min(int(given), most)) if re.fullmatch("[0-9]{1,9}", given) else default

    return ResolvConf(
        servers=tuple(dict.fromkeys(servers)),
        timeout=number("timeout", 5, 30),
        attempts=number("attempts", 2, 5),
        use_tcp="use-vc" in options,
        edns="edns0" in options,
        ask_for_ipv6="no-aaaa" not in options,
    )


def read_hosts_file(text: str) -> dict[str, tuple[Address, ...]]:
    hosts: dict[str, tuple[Address, ...]] = {}
    for line in text.split("\n"):
        with suppress(ValueError):
            first, *names = line.partition("#")[0].lower().split()
            address = socket_address(first)
            for name in (name.removesuffix(".") for name in names):
                if address not in hosts.get(name, ()):
                    hosts[name] = (*hosts.get(name, ()), address)
    return hosts
