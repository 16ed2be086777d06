"""What the proxy asks of the packages outside `core`. None of them dials."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Protocol

from egressguard.core.features import Inspection
from egressguard.core.grant import Transfer
from egressguard.core.net.stream import ByteStream, Stream
from egressguard.core.policy.identity import Identity
from egressguard.core.proxy.channel import Body, Client, Origin
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.core.wire.client_hello import HelloReader
from egressguard.core.wire.messages import RequestHead, ResponseHead

if TYPE_CHECKING:
    from egressguard.core.proxy.connection import Connection
    from egressguard.core.proxy.context import Context


class RequestInspection(Inspection, Protocol):
    # What is to be sent once the gate has granted the request. It gives out again what has been read.
    body: Body


class ExchangeHooks(Protocol):
    """From `decrypt`. It looks into one request and its response."""

    def inspection(self, head: RequestHead, body: Body) -> RequestInspection | None:
        """None if the policy looks into no request."""

    async def outgoing(self, transfer: Transfer, origin: Origin, head: RequestHead, body: Body) -> Body:
        """Add credentials to a request that is about to leave. Returns the body to send."""

    @property
    def outlives_client(self) -> bool:
        """Whether the response must be read even if the client has left, since it holds a rotated token."""

    async def response(
        self, request: RequestHead, head: ResponseHead, body: Body
    ) -> tuple[ResponseHead, Body]:
        """The response as the client may see it."""

    async def refused(self, refusal: Refusal) -> None:
        """Called before the client is told that the gate has refused its request."""

    def close(self) -> None: ...


class Decrypter(Protocol):
    """From `decrypt`."""

    def hooks_for(
        self, context: Context, client: Client, attempt: Attempt, tunnel: Transfer | None
    ) -> ExchangeHooks: ...

    def to_origin(
        self, stream: Stream, transfer: Transfer, offers: Sequence[bytes] = ()
    ) -> Awaitable[ByteStream]:
        """Start TLS on a connection that has been dialled, and verify it against the granted host."""

    async def serve_tunnel(
        self, connection: Connection, client: Stream, origin: Stream, tunnel: Transfer, hello: HelloReader
    ) -> None:
        """End the client's TLS, and serve each request inside it as an `Exchange`."""


class OwnPages(Protocol):
    """From `serve`: what the guard itself answers, such as the caller's recent refusals."""

    def serves(self, path: str | None) -> bool: ...

    async def answer(self, attempt: Attempt, identity: Identity) -> tuple[ResponseHead, Body]: ...
