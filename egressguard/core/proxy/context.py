"""What all of a guard's connections share."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from egressguard.core.dial import Dialer
from egressguard.core.gate import Gate
from egressguard.core.grant import Transfer
from egressguard.core.net.closing import LingeringClose
from egressguard.core.net.poller import Poller, Socket
from egressguard.core.net.quota import Quota
from egressguard.core.net.splice import Splicer
from egressguard.core.net.stream import Stream
from egressguard.core.proxy.hooks import Decrypter, OwnPages
from egressguard.core.settings import Limits

# The most connections that may be in `turned_away`.
REFUSED_CONNECTIONS = 16


class Session(Protocol):
    """A client's connection that can carry one request after another."""

    def wind_down(self, urgent: bool) -> None:
        """Called now and then after a restart: send the client to a new worker, if that fails no request."""


class Context:
    def __init__(
        self,
        gate: Gate,
        limits: Limits,
        decrypter: Decrypter,
        own_pages: OwnPages,
        observe_dial: Callable[[float], None],
    ) -> None:
        """`observe_dial` is told how many seconds each dial took."""
        self.gate = gate
        self.limits = limits
        self.decrypter = decrypter
        self.own_pages = own_pages
        self.poller = Poller()
        self.dialer = Dialer(self.poller, gate.resolver, limits.connect_timeout, observe_dial)
        self.splicer = Splicer()
        # Bytes that were read and could not yet be written. Past its share, a client gets small reads.
        self.buffers = Quota(16 * 1024 * 1024)
        # Connections past the limits, kept open for a moment so that their refusals arrive.
        self.turned_away: deque[LingeringClose] = deque()
        # After a restart, an old worker's responses tell the client to use a new connection.
        self.retiring = False
        self.sessions: set[Session] = set()

    def stream(self, sock: Socket) -> Stream:
        return Stream(self.poller, sock, self.limits.idle_timeout)

    async def dial_again(self, transfer: Transfer, old: Stream) -> Stream:
        """A new connection for a request in a tunnel. Its grant has only the address that `old` reached."""
        sock, _ = await self.dialer.dial(transfer.grant)
        origin = self.origin_stream(sock, None, transfer)
        origin.partner, origin.counts = old.partner, old.counts
        return origin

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
