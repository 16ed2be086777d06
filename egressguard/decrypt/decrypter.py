"""Where this package plugs into the proxy, and what all of its connections share."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache

from egressguard.core.grant import Transfer
from egressguard.core.net.stream import ByteStream, Stream
from egressguard.core.proxy import hooks
from egressguard.core.proxy.channel import Client
from egressguard.core.proxy.connection import Connection
from egressguard.core.proxy.context import Context
from egressguard.core.proxy.http1 import Http1Origin
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.core.wire.client_hello import HelloReader, offered_protocols
from egressguard.decrypt.decryption import HTTP1, HTTP2, Decryption
from egressguard.decrypt.resources import Resources
from egressguard.decrypt.spares import Group, Spares


@cache
def _exchange_hooks() -> Callable[
    [Context, Resources, Client, Attempt, Transfer | None], hooks.ExchangeHooks
]:
    """A run that only tunnels never needs the code that reads requests. See `serve/libraries.py`."""
    from egressguard.decrypt.exchange import ExchangeHooks

    return ExchangeHooks


class Decrypter:
    def __init__(self, tls: Decryption, resources: Resources) -> None:
        self._resources = resources
        self._tls = tls
        self._spares = Spares()

    def hooks_for(
        self, context: Context, client: Client, attempt: Attempt, tunnel: Transfer | None
    ) -> hooks.ExchangeHooks:
        return _exchange_hooks()(context, self._resources, client, attempt, tunnel)

    def to_origin(
        self, stream: Stream, transfer: Transfer, offers: Sequence[bytes] = ()
    ) -> Awaitable[ByteStream]:
        return self._tls.to_origin(stream, transfer, offers)

    async def serve_tunnel(
        self, connection: Connection, client: Stream, origin: Stream, tunnel: Transfer, hello: HelloReader
    ) -> None:
        grant = tunnel.grant
        key = (grant.attempt.sandbox_as(grant.client), grant.request.host, hello.fingerprint())
        with self._spares.among(key) as group:
            await self._serve(connection, client, origin, tunnel, hello.alpn, group)

    async def _serve(
        self,
        connection: Connection,
        client: Stream,
        origin: Stream,
        tunnel: Transfer,
        alpn: bytes,
        group: Group,
    ) -> None:
        attempt = tunnel.grant.attempt.nested(decrypted=True)
        # The origin's handshake comes first, so that the client is offered only what the origin speaks.
        offers, to_origin = offered_protocols(alpn), None
        context, host = connection.context, tunnel.grant.request.host
        if HTTP1 in offers and any(each.token_url.host == host for each in context.gate.policy.logins):
            # In HTTP/2 a refresh would end when its client left, and the rotated token would be lost.
            offers = [HTTP1]
        try:
            to_origin = await self._tls.to_origin(origin, tunnel, offers)
        except Refusal as failure:
            # A failed handshake tells the client little, so its first request gets the reason.
            attempt.deferred_refusal = failure
        http2 = to_origin.protocol == HTTP2 if to_origin else HTTP2 in offers and HTTP1 not in offers
        to_client = await self._tls.to_client(client, host, HTTP2 if http2 else HTTP1)
        connection.switch_to(to_client)
        try:
            if http2:
                from egressguard.decrypt.http2.session import Http2Session

                await Http2Session(
                    context, self._resources, to_client, to_origin, attempt, connection.flows, tunnel
                ).run()
            else:
                verified = Http1Origin(to_origin, context.limits) if to_origin else None
                await connection.serve_http1(to_client, attempt, tunnel, verified)
        finally:
            group.used |= to_client.heard
