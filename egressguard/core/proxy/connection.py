"""One connection from a sandbox, from accept to close. `serve` and the addon both start here.

1. Count it against the limits.
2. Read where it wants to go: a CONNECT, a SOCKS5 request or a redirected connection's first bytes. Plain
   HTTP requests before that are each an exchange of their own.
3. Ask the gate, and dial what it grants.
4. Hand both sockets to a `Tunnel`, which checks the first bytes and then only moves them.
5. If the tunnel holds HTTP, or TLS that must be decrypted, take the sockets back and serve its requests.

Whatever is raised on the way ends in `_run`, which records it and tells the client.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from egressguard.config.settings import Endpoint
from egressguard.core.grant import Transfer
from egressguard.core.net.closing import LingeringClose
from egressguard.core.net.poller import Socket
from egressguard.core.net.stream import Disconnected, Stream
from egressguard.core.net.tasks import Interrupter, drop_tracebacks, start
from egressguard.core.proxy.channel import Flows, Killed
from egressguard.core.proxy.context import Context
from egressguard.core.proxy.handshakes import Socks5, Transparent
from egressguard.core.proxy.http1 import Http1Origin
from egressguard.core.proxy.http1_session import Http1Session
from egressguard.core.proxy.tunnel import Tunnel
from egressguard.core.wire import socks5
from egressguard.core.wire.attempt import Attempt, Caller, RecordedRefusal, Refusal, too_slow
from egressguard.core.wire.client_hello import HelloReader, offered_protocols
from egressguard.core.wire.opening import Content, Opening
from egressguard.core.wire.requests import read_connect
from egressguard.decrypt.decryption import HTTP1, HTTP2
from egressguard.limits.connections import REFUSED_CONNECTIONS

if TYPE_CHECKING:
    from egressguard.decrypt.tls import TlsStream

logger = logging.getLogger(__name__)


class ClientProtocol(Protocol):
    """The protocol that the client is speaking to us."""

    attempt: Attempt
    # What tells the client that its tunnel is open.
    accepted: bytes

    async def read_destination(self, deadline: float) -> bool:
        """Whether the client asked for a tunnel, which `attempt` then describes."""

    def answer(self, refusal: RecordedRefusal | None) -> bytes | None:
        """The last bytes for the client, or None if the connection must be reset."""


class Connection:
    __slots__ = ("_caller", "_client", "_context", "_flows", "_on_close", "_transfer", "_way_in")

    def __init__(
        self,
        context: Context,
        caller: Caller,
        flows: Flows | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self._context = context
        self._caller = caller
        self._flows = flows
        self._on_close = on_close
        # None while a Tunnel has the sockets.
        self._client: Stream | TlsStream | None = None
        self._protocol: ClientProtocol | None = None
        self._transfer: Transfer | None = None

    def start(self, sock: Socket, early: bytes = b"", original: Endpoint | None = None) -> None:
        """`early` has been read already. `original` is where a redirected connection was going."""
        self._caller.fd = sock.fileno()
        client = self._client = self._context.stream(sock)
        client.unread(early)
        start(self._run(client, partial(self._serve, client, original)))

    async def _serve(self, client: Stream, original: Endpoint | None, interrupter: Interrupter) -> None:
        context, gate, attempt = self._context, self._context.gate, Attempt(self._caller)
        deadline = time.monotonic() + context.limits.head_timeout
        self._protocol = Http1Session(context, client, attempt, self._flows)
        gate.connections.open(self._caller, gate.policy, interrupter.interrupt)
        if original:
            self._protocol = Transparent(client, attempt, original, context.limits.head_size)
        elif await _first_byte(client, deadline) == socks5.VERSION:
            self._protocol = Socks5(client, attempt)
        if await self._protocol.read_destination(deadline):
            await self._open_tunnel(client, self._protocol, interrupter)

    async def _open_tunnel(self, client: Stream, protocol: ClientProtocol, interrupter: Interrupter) -> None:
        gate, attempt = self._context.gate, protocol.attempt
        flow = self._flows(attempt, None) if self._flows else None
        try:
            transfer = self._transfer = gate.open(await gate.admit(attempt), interrupter.interrupt)
            if flow and (edited := await flow.connect()):
                gate.close(transfer)
                self._transfer = None
                read_connect(attempt, edited)
                transfer = self._transfer = gate.open(await gate.admit(attempt), interrupter.interrupt)
            origin, addresses = await self._context.dialer.dial(transfer.grant)
        except BaseException as error:
            is_refusal = isinstance(error, Exception) and not isinstance(error, Disconnected)
            failure = self._record(attempt, cast(Exception, error)) if is_refusal else error
            if flow:
                flow.end(failure)
            raise failure from None
        transfer.mark_connected(addresses)
        early = client.read_now() if client.has_unread else None
        tunnel = Tunnel(self._context, self, transfer, client.sock, origin)
        # What the tunnel no longer needs is let go, to keep an idle one small.
        self._client = self._protocol = None
        if flow:
            flow.end(None)
        attempt.record = None
        tunnel.start(client.detach()[1] + protocol.accepted, early or b"")

    def serve_requests(
        self, client_sock: Socket, origin_sock: Socket, transfer: Transfer, opening: Opening
    ) -> None:
        """Take the sockets back from a tunnel whose first bytes are HTTP, or TLS to decrypt."""
        client = self._client = self._context.stream(client_sock)
        client.unread(opening.data)
        origin = self._context.origin_stream(origin_sock, client, transfer)
        # Until now their events went to the tunnel.
        client.watch()
        origin.watch()
        start(self._run(client, partial(self._serve_requests, client, origin, transfer, opening.hello)))

    async def _serve_requests(
        self, client: Stream, origin: Stream, tunnel: Transfer, hello: HelloReader, interrupter: Interrupter
    ) -> None:
        context, tunnel.on_revoke = self._context, interrupter.interrupt
        attempt = tunnel.grant.attempt.nested(decrypted=tunnel.content is Content.DECRYPTED)
        try:
            if not attempt.decrypted:
                to_origin = Http1Origin(origin, context.limits)
                self._protocol = Http1Session(context, client, attempt, self._flows, tunnel, to_origin)
                await self._protocol.read_destination(math.inf)
                return
            grant = tunnel.grant
            key = (grant.attempt.sandbox_as(grant.client), grant.request.host, hello.fingerprint())
            with context.decryption.spares.among(key) as group:
                try:
                    await self._serve_decrypted(client, origin, tunnel, attempt, hello.alpn)
                finally:
                    secured = self._client
                    group.used |= secured is not None and not isinstance(secured, Stream) and secured.heard
        finally:
            if tunnel.revoked:
                origin.abort()
            else:
                origin.close()

    async def _serve_decrypted(
        self, client: Stream, origin: Stream, tunnel: Transfer, attempt: Attempt, alpn: bytes
    ) -> None:
        context = self._context
        # The origin's handshake comes first, so that the client is offered only what the origin speaks.
        offers, secured = offered_protocols(alpn), None
        try:
            secured = await context.decryption.to_origin(origin, tunnel, offers)
        except Refusal as failure:
            # A failed handshake tells the client little, so its first request gets the reason.
            attempt.deferred_refusal = failure
        http2 = secured.protocol == HTTP2 if secured else HTTP2 in offers and HTTP1 not in offers
        self._client = await context.decryption.to_client(
            client, tunnel.grant.request.host, HTTP2 if http2 else HTTP1
        )
        if http2:
            from egressguard.decrypt.http2.session import Http2Session

            await Http2Session(context, self._client, secured, attempt, self._flows, tunnel).run()
        else:
            verified = Http1Origin(secured, context.limits) if secured else None
            self._protocol = Http1Session(context, self._client, attempt, self._flows, tunnel, verified)
            await self._protocol.read_destination(math.inf)

    async def _run(self, client: Stream, serve: Callable[[Interrupter], Awaitable[None]]) -> None:
        last_bytes: bytes | None = None
        interrupter = Interrupter()
        try:
            with interrupter:
                await serve(interrupter)
            last_bytes = b""
        except Exception as error:
            last_bytes = self._answer(error)
            drop_tracebacks(error)
        finally:
            # After a hand-over, the client's socket is no longer this run's to close.
            if self._client and self._client.raw is client:
                self._close(self._client, last_bytes)

    def _answer(self, error: Exception) -> bytes | None:
        """The last bytes for the client, or None if the connection must be reset."""
        try:
            if isinstance(error, Killed) and isinstance(self._protocol, Http1Session) and error.response:
                return error.response
            refusal = None if isinstance(error, Disconnected) else self.refuse(error)
            return self._protocol.answer(refusal) if self._protocol else b""
        except Exception:
            logger.exception("internal error: a connection was cut")
            return None

    def refuse(self, error: Exception) -> RecordedRefusal:
        """Record a failure of whatever the client is asking for now."""
        if isinstance(error, RecordedRefusal):
            return error
        tunnel = self._transfer.grant.attempt if self._transfer else None
        attempt = self._protocol.attempt if self._protocol else tunnel or Attempt(self._caller)
        refusal = self._record(attempt, error)
        if self._flows:
            self._flows(attempt, None).end(refusal)
        return refusal

    def _record(self, attempt: Attempt, error: Exception) -> RecordedRefusal:
        return self._context.gate.refuse(
            attempt, error, self._transfer.grant.verdict if self._transfer else None
        )

    def _close(self, client: Stream | TlsStream, last_bytes: bytes | None) -> None:
        self._client = self._protocol = None
        self.end_transfer()
        if last_bytes is None:
            client.raw.abort()
            self.release()
            return
        client.write(last_bytes)
        if not isinstance(client, Stream):
            client.notify_close()
        if client.raw.at_eof and not client.raw.unsent:
            client.raw.close()
            self.release()
            return
        context = self._context
        counted = context.gate.connections.is_identified(self._caller)
        closing = LingeringClose(
            context.poller, *client.raw.detach(), context.limits.idle_timeout, self.release
        )
        if not counted:
            # No client's limit covers these, so their number needs a bound of its own.
            context.gate.connections.close(self._caller)
            context.turned_away.append(closing)
            if len(context.turned_away) > REFUSED_CONNECTIONS:
                context.turned_away.popleft().abort()

    def end_transfer(self) -> None:
        if self._transfer:
            self._context.gate.close(self._transfer)
            self._transfer = None

    def release(self) -> None:
        """The last socket is closed."""
        self._context.gate.connections.close(self._caller)
        if on_close := self._on_close:
            self._on_close = None
            on_close()


async def _first_byte(stream: Stream, deadline: float) -> int:
    try:
        data = stream.read_now()
        data = await stream.read(deadline) if data is None else data
    except TimeoutError:
        raise too_slow() from None
    if not data:
        # A health check, or a connection that was opened in case it is needed.
        raise Disconnected
    stream.unread(data)
    return data[0]
