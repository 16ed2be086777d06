"""One connection from a sandbox, from accept to close. `serve` and the addon both start here.

1. Count it against the limits.
2. Read where it wants to go: a CONNECT, a SOCKS5 request or a redirected connection's first bytes. Plain
   HTTP requests before that are each an exchange of their own.
3. Ask the gate, and dial what it grants.
4. Hand both sockets to a `Tunnel`, which checks the first bytes and then only moves them.
5. If the tunnel holds HTTP, or TLS that must be decrypted, take the sockets back and serve its requests.

Whatever is raised on the way ends in `_run`, which records it and tells the client.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, cast

from egressguard.core.grant import Transfer
from egressguard.core.net.closing import LingeringClose
from egressguard.core.net.poller import Socket
from egressguard.core.net.stream import ByteStream, Disconnected, Stream
from egressguard.core.net.tasks import Interrupter, drop_tracebacks, start
from egressguard.core.policy.hosts import Endpoint
from egressguard.core.policy.request import Content
from egressguard.core.proxy.channel import Flows, Killed
from egressguard.core.proxy.context import REFUSED_CONNECTIONS, Context
from egressguard.core.proxy.handshakes import Socks5, Transparent
from egressguard.core.proxy.http1 import Http1Origin
from egressguard.core.proxy.http1_session import Http1Session
from egressguard.core.proxy.tunnel import Tunnel
from egressguard.core.wire import socks5
from egressguard.core.wire.attempt import Attempt, Caller, RecordedRefusal, too_slow
from egressguard.core.wire.client_hello import HelloReader
from egressguard.core.wire.opening import Opening
from egressguard.core.wire.requests import read_connect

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
    __slots__ = ("_caller", "_client", "_on_close", "_protocol", "_transfer", "context", "flows")

    def __init__(
        self,
        context: Context,
        caller: Caller,
        flows: Flows | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self.context = context
        self._caller = caller
        self.flows = flows
        self._on_close = on_close
        # None while a Tunnel has the sockets.
        self._client: ByteStream | None = None
        self._protocol: ClientProtocol | None = None
        self._transfer: Transfer | None = None

    def start(self, sock: Socket, early: bytes = b"", original: Endpoint | None = None) -> None:
        """`early` has been read already. `original` is where a redirected connection was going."""
        self._caller.fd = sock.fileno()
        client = self._client = self.context.stream(sock)
        client.unread(early)
        start(self._run(client, partial(self._serve, client, original)))

    async def _serve(self, client: Stream, original: Endpoint | None, interrupter: Interrupter) -> None:
        context, gate, attempt = self.context, self.context.gate, Attempt(self._caller)
        deadline = time.monotonic() + context.limits.head_timeout
        self._protocol = Http1Session(context, client, attempt, self.flows)
        gate.features.connections.open(self._caller, gate.policy, interrupter.interrupt)
        if original:
            self._protocol = Transparent(client, attempt, original, context.limits.head_size)
        elif await _first_byte(client, deadline) == socks5.VERSION:
            self._protocol = Socks5(client, attempt)
        if await self._protocol.read_destination(deadline):
            await self._open_tunnel(client, self._protocol, interrupter)

    async def _open_tunnel(self, client: Stream, protocol: ClientProtocol, interrupter: Interrupter) -> None:
        gate, attempt = self.context.gate, protocol.attempt
        flow = self.flows(attempt, None) if self.flows else None
        try:
            transfer = self._transfer = gate.open(await gate.admit(attempt), interrupter.interrupt)
            if flow and (edited := await flow.connect()):
                gate.close(transfer)
                self._transfer = None
                read_connect(attempt, edited)
                transfer = self._transfer = gate.open(await gate.admit(attempt), interrupter.interrupt)
            origin, addresses = await self.context.dialer.dial(transfer.grant)
        except BaseException as error:
            is_refusal = isinstance(error, Exception) and not isinstance(error, Disconnected)
            failure = self._record(attempt, cast(Exception, error)) if is_refusal else error
            if flow:
                flow.end(failure)
            raise failure from None
        transfer.mark_connected(addresses)
        early = client.read_now() if client.has_unread else None
        tunnel = Tunnel(self.context, self, transfer, client.sock, origin)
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
        client = self._client = self.context.stream(client_sock)
        client.unread(opening.data)
        origin = self.context.origin_stream(origin_sock, client, transfer)
        # Until now their events went to the tunnel.
        client.watch()
        origin.watch()
        start(self._run(client, partial(self._serve_requests, client, origin, transfer, opening.hello)))

    async def _serve_requests(
        self, client: Stream, origin: Stream, tunnel: Transfer, hello: HelloReader, interrupter: Interrupter
    ) -> None:
        tunnel.on_revoke = interrupter.interrupt
        try:
            if tunnel.content is Content.DECRYPTED:
                await self.context.decrypter.serve_tunnel(self, client, origin, tunnel, hello)
            else:
                attempt = tunnel.grant.attempt.nested(decrypted=False)
                await self.serve_http1(client, attempt, tunnel, Http1Origin(origin, self.context.limits))
        finally:
            if tunnel.revoked:
                origin.abort()
            else:
                origin.close()

    def switch_to(self, client: ByteStream) -> None:
        """From now on the client is spoken to in TLS, which a last refusal must use too."""
        self._client = client

    async def serve_http1(
        self, client: ByteStream, attempt: Attempt, tunnel: Transfer, origin: Http1Origin | None
    ) -> None:
        """Serve the requests inside a tunnel. They all go to the tunnel's one `origin`."""
        self._protocol = Http1Session(self.context, client, attempt, self.flows, tunnel, origin)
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
        if self.flows:
            self.flows(attempt, None).end(refusal)
        return refusal

    def _record(self, attempt: Attempt, error: Exception) -> RecordedRefusal:
        return self.context.gate.refuse(
            attempt, error, self._transfer.grant.verdict if self._transfer else None
        )

    def _close(self, client: ByteStream, last_bytes: bytes | None) -> None:
        self._client = self._protocol = None
        self.end_transfer()
        if last_bytes is None:
            client.raw.abort()
            self.release()
            return
        client.write(last_bytes)
        client.notify_close()
        if client.raw.at_eof and not client.raw.unsent:
            client.raw.close()
            self.release()
            return
        context = self.context
        counted = context.gate.features.connections.is_identified(self._caller)
        closing = LingeringClose(
            context.poller, *client.raw.detach(), context.limits.idle_timeout, self.release
        )
        if not counted:
            # A caller that was never identified counts against no client's limit, so the number of such
            # lingering connections has a bound of its own.
            context.gate.features.connections.close(self._caller)
            context.turned_away.append(closing)
            if len(context.turned_away) > REFUSED_CONNECTIONS:
                context.turned_away.popleft().abort()

    def end_transfer(self) -> None:
        if self._transfer:
            self.context.gate.close(self._transfer)
            self._transfer = None

    def release(self) -> None:
        """The last socket is closed."""
        self.context.gate.features.connections.close(self._caller)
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
