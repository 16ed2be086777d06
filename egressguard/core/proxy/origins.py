"""The origin connection behind a client's HTTP/1 requests."""

from collections.abc import Sequence

from egressguard.core.grant import Transfer
from egressguard.core.net.stream import Stream
from egressguard.core.policy.hosts import Address, authority
from egressguard.core.proxy.context import Context
from egressguard.core.proxy.http1 import Http1Origin


class OriginPool:
    """Holds one connection, the latest, for as long as it can take more requests."""

    def __init__(self, context: Context, client: Stream | None, origin: Http1Origin | None = None) -> None:
        """Inside a tunnel, `origin` is the connection that was dialled for the tunnel."""
        self.origin = origin
        self._context = context
        self._client = client
        self._key: object = None
        self._addresses: Sequence[Address] = ()

    async def origin_for(self, transfer: Transfer) -> Http1Origin:
        """Raises Refusal."""
        grant, request = transfer.grant, transfer.grant.request
        if grant.attempt.in_tunnel:
            if not self.origin:
                raise RuntimeError("the tunnel has no origin connection")
            if request.approved:
                await self._dial_again(self.origin, transfer)
            return self.origin
        # A connection may carry one client's login, so another client never gets it.
        key = (grant.account, request.host, request.port, request.secure, grant.parent_takes_request)
        if self.origin and key == self._key and all(each in grant.addresses for each in self._addresses):
            self.origin.stream.raw.counts = transfer
            transfer.mark_connected(self._addresses)
            return self.origin

        self.close()
        sock, self._addresses = await self._context.dialer.dial(grant)
        transfer.mark_connected(self._addresses)
        stream = self._context.origin_stream(sock, self._client, transfer)
        limits, parent = self._context.limits, grant.parent if grant.parent_takes_request else None
        if request.secure:
            self.origin = Http1Origin(await self._context.decrypter.to_origin(stream, transfer), limits)
        else:
            judged = authority(request.host, None if request.port == 80 else request.port)
            self.origin = Http1Origin(stream, limits, parent, judged)
        self._key = key
        return self.origin

    async def _dial_again(self, old: Http1Origin, transfer: Transfer) -> None:
        """An origin may close an idle connection sooner than a person answers. The tunnel ends afterwards."""
        old.keeps_alive = False
        stream = await self._context.dial_again(transfer, old.stream.raw)
        secured = await self._context.decrypter.to_origin(stream, transfer) if old.verified else stream
        self.close()
        self.origin = Http1Origin(secured, self._context.limits)

    def close(self) -> None:
        if self.origin:
            self.origin.stream.raw.close()
            self.origin = None
