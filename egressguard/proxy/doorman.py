"""Letting a new connection in, or turning it away when a limit is reached."""

from contextlib import suppress
from functools import lru_cache

from egressguard.config.sockets import socket_address
from egressguard.gate.gate import Gate
from egressguard.gate.passage import Caller, Passage
from egressguard.gate.poller import Socket
from egressguard.policy.hosts import authority
from egressguard.policy.identity import Source
from egressguard.proxy.closing import Farewell
from egressguard.proxy.refusals import http_refusal

# Those turned away have no seat, so their number needs a bound of its own.
_MOST_LINGERING = 32


@lru_cache(maxsize=1024)
def _source(listener: str, host: str) -> tuple[Source, str]:
    address = socket_address(host)
    return Source(listener, address), authority(address)


def caller_at(listener: str, peer: object) -> Caller:
    """`peer` is what `accept` gave: a tuple for TCP, and nothing of use for a Unix socket."""
    if isinstance(peer, tuple):
        source, shown = _source(listener, peer[0])
        return Caller(source, f"{shown}:{peer[1]}")
    return Caller(Source(listener, None), listener if listener.startswith("unix:") else f"unix:{listener}")


class Doorman:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._lingering: list[Farewell] = []

    def let_in(self, sock: Socket, caller: Caller) -> bool:
        """If not, the connection has been refused and is no longer the caller's to close."""
        try:
            self._gate.seat(caller)
        except Exception as error:
            self.turn_away(sock, caller, error)
            return False
        return True

    def turn_away(self, sock: Socket, caller: Caller, error: Exception, *, linger: bool = True) -> None:
        gate = self._gate
        answer = http_refusal(gate.refuse(Passage(caller), error))
        if linger:
            self._lingering.append(Farewell(gate, sock, answer, caller))
            if len(self._lingering) > _MOST_LINGERING:
                self._lingering.pop(0).abort()
            return
        with suppress(OSError):
            sock.send(answer)
            sock.recv(gate.limits.head_size)
        gate.poller.close_socket(sock)
