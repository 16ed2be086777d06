"""Finding out which user of this machine opened a TCP connection to the guard.

Every user can connect to a port on loopback. Unless the operator chose the address, the guard therefore adds
a credential only for its own user and for root.
"""

import os
import socket
import struct

from egressguard.core.policy.hosts import socket_address

# These follow the manual page sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES = _NO_COOKIE = 0xFFFF_FFFF
# nlmsghdr and inet_diag_req_v2.
_REQUEST = struct.Struct("=IHH8x BB2xI HH16s16s4xII")
# From nlmsghdr and inet_diag_msg: the message's type, and the socket's remote port, user and inode.
_REPLY = struct.Struct("=4xH10x 4x 2xH44x 12xII")

# As the socket module gives it: an address, a port and, for IPv6, two more numbers.
type SocketName = tuple[str, int, *tuple[int, ...]]


def _owner(client: SocketName, server: SocketName) -> int | None:
    """The user who owns the client's socket, or None if no process on this machine holds it."""
    source, destination = socket_address(client[0]), socket_address(server[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    server_port = socket.htons(server[1])
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ALL_STATES),
        *(socket.htons(client[1]), server_port, source.packed, destination.packed, _NO_COOKIE, _NO_COOKIE),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, remote_port, user, inode = _REPLY.unpack_from(reply.ljust(_REPLY.size, b"\0"))
    # A socket that the client has closed has no inode, and the kernel may report it as root's. If there is no
    # such connection at all, the kernel answers with any socket that listens on the client's port.
    return int(user) if kind == _SOCK_DIAG_BY_FAMILY and inode and remote_port == server_port else None


class OwnUserCheck:
    """Says whether a connection is from the guard's own user or root. Only the first call asks the kernel."""

    def __init__(self, client: SocketName, server: SocketName) -> None:
        self._ends = (client, server)
        self._answer: bool | None = None

    def __call__(self) -> bool:
        if self._answer is None:
            try:
                self._answer = hasattr(socket, "AF_NETLINK") and _owner(*self._ends) in (0, os.geteuid())
            except OSError:
                self._answer = False
        return self._answer
