"""What all of a guard's connections share."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

from egressguard.core.dial import Dialer
from egressguard.core.gate import Gate
from egressguard.core.grant import Transfer
from egressguard.core.net.closing import LingeringClose
from egressguard.core.net.pacing import pacer_of
from egressguard.core.net.poller import Poller, Socket
from egressguard.core.net.quota import Quota
from egressguard.core.net.splice import Splicer
from egressguard.core.net.stream import Stream
from egressguard.decrypt.decryption import Decryption
from egressguard.decrypt.work import ParserSlots, Work
from egressguard.log.record import Record
from egressguard.log.recorder import Refused

_MIB = 1024 * 1024


class Session(Protocol):
    """A client's connection that can carry one request after another."""

    def wind_down(self, urgent: bool) -> None:
        """Called now and then after a restart: send the client to a new worker, if that fails no request."""


class Context:
    def __init__(self, gate: Gate, decryption: Decryption) -> None:
        self.gate = gate
        self.limits = limits = gate.settings.limits
        self.decryption = decryption
        self.poller = Poller()
        self.dialer = Dialer(
            self.poller, gate.resolver, limits.connect_timeout, gate.recorder.metrics.connect_seconds
        )
        self.splicer = Splicer()
        # Bytes that were read and could not yet be written. Past its share, a client gets small reads.
        self.buffers = Quota(16 * _MIB)
        # HTTP/2 streams, and what their windows have grown by.
        self.streams = Quota(2048)
        self.windows = Quota(64 * _MIB)
        # Bodies that are held to be judged. Each counts twice: as it was sent, and decoded.
        self.bodies = Quota(max(4 * limits.body_size, 16 * _MIB))
        self._parser_slots = ParserSlots()
        # Connections past the limits, kept open for a moment so that their refusals arrive.
        self.turned_away: deque[LingeringClose] = deque()
        # After a restart, an old worker's responses tell the client to use a new connection.
        self.retiring = False
        self.sessions: set[Session] = set()
        # In a worker: a caller's recent refusals, from all the workers.
        self.all_refusals: Callable[[Refused], Awaitable[list[Record]]] | None = None

    def work_for(
        self, account: str, too_much: Callable[[], Exception], check: Callable[[Work], None] | None = None
    ) -> Work:
        return Work(self.limits.work_time, pacer_of(account), self._parser_slots, too_much, check)

    def stream(self, sock: Socket) -> Stream:
        return Stream(self.poller, sock, self.limits.idle_timeout)

    def origin_stream(self, sock: Socket, client: Stream | None, transfer: Transfer) -> Stream:
        """The origin's end of a conversation with `client`."""
        origin = self.stream(sock)
        origin.account = account = transfer.grant.account
        origin.buffers, origin.counts = self.buffers.share(account), transfer
        if client:
            client.account = account
            client.partner, origin.partner = origin, client
            client.buffers = client.buffers or origin.buffers
        return origin
