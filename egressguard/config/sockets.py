"""Opening the guard's listening sockets, and knowing the machine's own addresses."""

import socket

import ifaddr

from egressguard.config.settings import StartError
from egressguard.core.policy.hosts import Address, Endpoint, authority, socket_address

BACKLOG = 4096


def listen_tcp(endpoint: Endpoint, flag: str) -> socket.socket:
    address, port = endpoint
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        both = family == socket.AF_INET6 and address.is_unspecified
        listener = socket.create_server(
            (str(address), port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise StartError(
            f"cannot listen on {authority(address, port)}: {cause}. Choose another address with {flag}."
        ) from None
    # Accepted sockets inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


def bound_endpoint(listener: socket.socket) -> Endpoint:
    host, port, *_ = listener.getsockname()
    return socket_address(host), port


def require_interface_addresses() -> None:
    """Raises StartError if this machine's addresses cannot be listed.

    Without that list, an allowed name could lead to a service on this machine's own public address.
    """
    try:
        interface_addresses()
    except OSError as error:
        raise StartError(
            f"cannot list this machine's own addresses, which the guard must protect: {error.strerror}. "
            "Let it open AF_NETLINK sockets. Under systemd, add AF_NETLINK to RestrictAddressFamilies."
        ) from None


def interface_addresses() -> frozenset[Address]:
    return frozenset(
        socket_address(each.ip if isinstance(each.ip, str) else each.ip[0])
        for adapter in ifaddr.get_adapters()
        for each in adapter.ips
    )
