"""A client's HTTP/1 requests, one after another: on the proxy port, in a tunnel, or in decrypted TLS."""

import math
from functools import partial

from egressguard.core.grant import Transfer
from egressguard.core.net.stream import ByteStream, Disconnected
from egressguard.core.net.tasks import Interrupter
from egressguard.core.proxy.channel import Flows
from egressguard.core.proxy.context import Context
from egressguard.core.proxy.exchange import Exchange
from egressguard.core.proxy.http1 import Http1Client, Http1Origin, read_request_head
from egressguard.core.proxy.origins import OriginPool
from egressguard.core.wire.attempt import Attempt, RecordedRefusal, Unused
from egressguard.core.wire.refusals import http1_response
from egressguard.core.wire.requests import read_connect


class Http1Session:
    accepted = b"HTTP/1.1 200 Connection established\r\n\r\n"

    def __init__(
        self,
        context: Context,
        stream: ByteStream,
        attempt: Attempt,
        flows: Flows | None,
        tunnel: Transfer | None = None,
        origin: Http1Origin | None = None,
    ) -> None:
        """`attempt` is blank, for the first request. In a `tunnel`, requests go to its `origin`."""
        self.attempt = attempt
        self._context = context
        self._stream = stream
        self._flows = flows
        self._tunnel = tunnel
        self._pool = OriginPool(context, stream.raw, origin)
        self._client: Http1Client | None = None
        self._between_requests: Interrupter | None = None
        self._was_idle = False

    async def read_destination(self, deadline: float) -> bool:
        """Serves requests until one is a CONNECT, which is then in `attempt`. False if none was."""
        context, stream, pool, tunnel = self._context, self._stream, self._pool, self._tunnel
        first = True
        try:
            while True:
                waiting = Interrupter()
                with waiting:
                    self._between_requests = None if first else waiting
                    if pool.origin:
                        # A client must see its tunnel end with the origin's connection, or it would reuse it.
                        pool.origin.when_closed(
                            partial(waiting.interrupt, Disconnected()) if tunnel else pool.close
                        )
                    head = await read_request_head(stream, context.limits, deadline)
                if not head:
                    if first and self.attempt.decrypted:
                        raise Unused
                    return False
                if head.method == "CONNECT":
                    read_connect(self.attempt, head)
                    return True

                client = self._client = Http1Client(
                    stream, head, context.limits, pool.origin if tunnel else None
                )
                client.keeps_alive &= not context.retiring
                await Exchange(context, self.attempt, client, pool.origin_for, tunnel, self._flows).run(head)
                self._client, stream.raw.on_input, deadline, first = None, None, math.inf, False
                if pool.origin and not pool.origin.keeps_alive:
                    pool.close()
                if not client.keeps_alive or (tunnel and not pool.origin):
                    return False
                self.attempt = self._next_attempt()
                context.sessions.add(self)
        finally:
            context.sessions.discard(self)
            pool.close()

    def wind_down(self, urgent: bool) -> None:
        """Close the connection if it is idle. A busy client is told to reconnect in its next response."""
        if self._between_requests and not self._client:
            if self._was_idle:
                self._between_requests.interrupt(Disconnected())
            self._was_idle = True

    def _next_attempt(self) -> Attempt:
        if self._tunnel:
            return self._tunnel.grant.attempt.nested(decrypted=self.attempt.decrypted)
        return Attempt(self.attempt.caller)

    def answer(self, refusal: RecordedRefusal | None) -> bytes | None:
        if self._client and self._client.responding:
            return None
        return http1_response(refusal) if refusal else b""
