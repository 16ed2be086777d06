"""The jail's network: capture, and the ports that lead in and out.

One process outside the jail enters its network namespace, sets that up, and carries the published ports. It
must be outside: whoever holds a socket of the host's network can disconnect it and dial anywhere with it.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import NoReturn

from egressguard.core.policy.hosts import read_port
from egressguard.core.policy.problems import BadValue
from egressguard.guest.relay.loop import Loop, listen_on
from egressguard.guest.relay.publish import publish
from egressguard.guest.relay.redirect import redirect
from egressguard.guest.relay.text import RESOLVER, explain
from egressguard.jail import PROXY, JailError, kernel

_NFTABLES, _NO_NFTABLES = b"1", b"0"
# Where a guard that `serve` started has its proxy and its review page.
_GUARD_PORTS = (3128, 9750)


def read_published(text: str) -> tuple[int, int]:
    """`[OUTSIDE:]PORT`."""
    outside, separator, inside = text.rpartition(":")
    try:
        ports = read_port(outside if separator else inside), read_port(inside)
    except BadValue:
        fix = "Write it like 3000 or 8080:3000. It is always on 127.0.0.1"
        raise BadValue(f"{text!r} is not [OUTSIDE:]PORT", fix) from None
    if ports[1] == PROXY[1]:
        raise BadValue(f"{PROXY[1]} is the guard's port in the jail", "Give the server another")
    return ports


def read_forwarded(text: str) -> int:
    if (port := read_port(text)) in _GUARD_PORTS:
        raise BadValue(f"{port} is one of the guard's own ports", "Give the server another")
    return port


@dataclass(frozen=True, slots=True)
class Network:
    # None without capture.
    stand_ins: IPv4Network | None
    published: Sequence[tuple[int, int]] = ()
    forwarded: Sequence[int] = ()

    def start(self, namespace: int) -> tuple[int, bool]:
        """Returns the helper's process id, and whether the kernel has nftables. Raises JailError."""
        listeners = [(listen_outside(outside), inside) for outside, inside in self.published]
        reader, writer = os.pipe()
        parent = os.getpid()
        if not (pid := os.fork()):
            self._serve(namespace, listeners, parent, writer)
        os.close(writer)
        for listener, _ in listeners:
            listener.close()
        with open(reader, "rb") as pipe:
            said = pipe.read()
        if said not in (_NFTABLES, _NO_NFTABLES):
            os.waitpid(pid, 0)
            raise JailError(f"the jail's network cannot be set up ({said.decode()}). Try --no-capture.")
        return pid, said == _NFTABLES

    def _serve(
        self, namespace: int, listeners: Sequence[tuple[socket.socket, int]], parent: int, report: int
    ) -> NoReturn:
        try:
            os.setsid()
            # Without capture, a kernel that forbids the rest still gives a jail.
            is_needed = self.stand_ins or listeners or self.forwarded
            with suppress(*(() if is_needed else (OSError,))):
                kernel.enter(namespace, os.CLONE_NEWNET)
                kernel.die_with(parent)
                # The jail has no capability, and its ports are its own. In a container this is read-only.
                with suppress(OSError):
                    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
                    Path("/proc/sys/net/ipv4/ping_group_range").write_text(f"{os.getgid()} {os.getgid()}")
            # `run` gets its answer first, so that it does not wait for these sockets to close.
            with ExitStack() as sockets:
                nftables = not self.stand_ins or redirect(PROXY[1], [RESOLVER], sockets)
                os.write(report, _NFTABLES if nftables else _NO_NFTABLES)
                os.close(report)
            if listeners:
                loop = Loop()
                for listener, port in listeners:
                    publish(loop, listener, port)
                loop.run()
        except OSError as error:
            os.write(report, explain(error).encode())
        finally:
            os._exit(0)


def listen_outside(port: int) -> socket.socket:
    try:
        return listen_on("127.0.0.1", port)
    except OSError as error:
        raise JailError(
            f"cannot publish on 127.0.0.1:{port} ({os.strerror(error.errno or 0)}). "
            "Choose another port with --publish OUTSIDE:PORT."
        ) from None
