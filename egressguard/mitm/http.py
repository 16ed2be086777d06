"""HTTP/1, judged request by request: on the proxy port, inside a tunnel, and inside decrypted TLS."""

import logging
from collections.abc import Callable
from pathlib import Path

from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, Layer

from egressguard.config.secrets import MissingSecret, header_value
from egressguard.gate.passage import Objection, Passage
from egressguard.mitm.exchange import Exchange
from egressguard.mitm.relay import RelayLayer
from egressguard.mitm.session import Expired, Opened, Refused, Session
from egressguard.policy.reasons import Reason
from egressguard.proxy.head import HeadBuffer, RequestHead, invalid, read_request_head, too_slow
from egressguard.proxy.refusals import ESTABLISHED, http_refusal
from egressguard.proxy.requests import Forward, read_connect, read_http
from egressguard.proxy.why import answer_why, asks_why

logger = logging.getLogger(__name__)


class HttpLayer(Layer):
    def __init__(
        self, session: Session, policy_folder: Path, tunnel_layer: Callable[[Session, Passage], Layer]
    ) -> None:
        super().__init__(session.context)
        self._session = session
        self._policy_folder = policy_folder
        self._tunnel_layer = tunnel_layer
        self._head = HeadBuffer(session.gate.limits.head_size)
        # The client's bytes that must wait for the gate, or for the end of the response before them.
        self._waiting = b""
        self._client_ended = False
        self._asking: tuple[RequestHead, Forward | None] | None = None
        self._exchange: Exchange | None = None
        # The passage that opened the origin connection, while that can take another request.
        self._connection = session.tunnel
        self._served = 0
        self._child: Layer | None = None

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if self._child:
            yield from self._child.handle_event(event)
            return
        if isinstance(event, events.ConnectionEvent):
            data = event.data if isinstance(event, events.DataReceived) else None
            if event.connection is not self.context.client:
                if event.connection is self.context.server:
                    yield from self._from_origin(data)
            elif data is None:
                self._client_ended = True
            else:
                self._waiting += data
        elif isinstance(event, Opened):
            yield from self._opened()
        elif isinstance(event, Refused):
            if not (self._exchange and self._exchange.response_body):
                yield from self._last_words(http_refusal(event.refusal))
            return
        elif isinstance(event, Expired):
            yield from self._expired()
            return
        yield from self._advance()

    def _last_words(self, data: bytes = b"") -> CommandGenerator[None]:
        self._waiting, self._child = b"", _Closed(self.context)
        if data:
            yield commands.SendData(self.context.client, data)
        yield commands.CloseConnection(self.context.client)

    def _advance(self) -> CommandGenerator[None]:
        """Do all that the bytes at hand allow."""
        while not self._child and not self._asking:
            exchange = self._exchange
            if not exchange:
                if self._waiting:
                    yield from self._read_head()
                    continue
                if self._client_ended and self._head:
                    raise invalid("the client closed before it was complete")
                if self._client_ended and self.context.client.tls_established and not self._served:
                    # GnuTLS clients, such as git and wget, check our certificate only after the handshake.
                    detail = "the client closed without a request; it may not trust the guard's CA"
                    raise Objection(Reason.CLIENT_TLS_FAILURE, detail)
                if self._client_ended:
                    yield from self._last_words()
                break
            if self._waiting and not exchange.request_body.done:
                data, self._waiting = self._waiting, b""
                yield from exchange.from_client(data)
                self._waiting = exchange.request_body.rest
            if exchange.switched is not None:
                assert self._session.request
                yield from self._become(RelayLayer(self._session, self._session.request), exchange.switched)
            elif exchange.answered and exchange.request_body.done:
                yield from self._end_exchange(exchange)
            else:
                if self._client_ended and not self._waiting:
                    # The client may be waiting for its answer or may be gone. The origin sees it as it is.
                    yield commands.CloseTcpConnection(self.context.server, half_close=True)
                    exchange.keep_origin = False
                    if exchange.answered:
                        yield from self._last_words()
                break
        if not self._child:
            self._session.holding_client = bool(self._asking or self._waiting)

    def _read_head(self) -> CommandGenerator[None]:
        session, gate = self._session, self._session.gate
        data, self._waiting = self._waiting, b""
        if not (whole := self._head.feed(data)):
            # A spare line end after a body starts no request.
            if self._head:
                session.expect_within(gate.limits.head_timeout)
            return
        self._waiting, self._head = self._head.rest, HeadBuffer(gate.limits.head_size)
        head = read_request_head(whole)
        passage = session.request = Passage(session.caller, session.tunnel)
        connection = None
        if head.method == "CONNECT":
            read_connect(passage, head)
            self._asking = (head, None)
        else:
            forward = read_http(passage, head)
            if asks_why(gate, passage):
                yield from self._last_words(answer_why(gate, passage))
                return
            passage.declared_size = max(0, forward.body)
            if self.context.server.error and not passage.objection:
                passage.objection = Objection(Reason.UPSTREAM_TLS_FAILURE, self.context.server.error)
            self._asking = (head, forward)
            connection = session.tunnel or self._reusable(passage)
        if not connection:
            self._connection = None
            session.drop_origin()
        session.relax()
        session.expect_within(
            gate.limits.dns_timeout + gate.limits.connect_timeout + gate.limits.head_timeout
        )
        gate.admit(passage, session, connection)

    def _reusable(self, passage: Passage) -> Passage | None:
        earlier, wanted = self._connection, passage.request
        assert wanted
        same = (
            earlier
            and earlier.request
            and (earlier.request.host, earlier.request.port) == (wanted.host, wanted.port)
        )
        # One client's connection may carry its login, so another client never gets it.
        return earlier if earlier and same and earlier.token == passage.token else None

    def _opened(self) -> CommandGenerator[None]:
        session, passage = self._session, self._session.request
        assert self._asking and passage
        (head, forward), self._asking = self._asking, None
        session.relax()
        if forward is None:
            session.tunnel, session.request = passage, None
            tunnel = self._tunnel_layer(session, passage)
            yield commands.SendData(self.context.client, ESTABLISHED)
            yield from self._become(tunnel, b"")
            return
        self._served = self._served + 1 if self._connection else 1
        self._connection = passage
        self._exchange = Exchange(session, passage, head, forward)
        yield from self._exchange.start(self._secret(passage))

    def _secret(self, passage: Passage) -> bytes | None:
        if not (passage.rule and passage.rule.credential):
            return None
        # The decision has seen to this. A secret is worth checking twice.
        assert passage.request and passage.request.secure and self.context.server.tls_established
        try:
            return header_value(passage.rule.credential, self._policy_folder)
        except MissingSecret as error:
            logger.error("the secret for %s is missing: %s", passage.rule.label, error)
            raise Objection(Reason.INTERNAL_ERROR, "the secret for this host is missing") from None

    def _become(self, child: Layer, from_origin: bytes) -> CommandGenerator[None]:
        self._child, self._exchange, self._session.holding_client = child, None, False
        data, self._waiting = self._waiting, b""
        yield from child.handle_event(events.Start())
        if from_origin:
            yield from child.handle_event(events.DataReceived(self.context.server, from_origin))
        if data:
            yield from child.handle_event(events.DataReceived(self.context.client, data))
        if self._client_ended:
            yield from child.handle_event(events.ConnectionClosed(self.context.client))

    def _end_exchange(self, exchange: Exchange) -> CommandGenerator[None]:
        self._exchange = None
        self._session.end_request()
        self._session.relax()
        if not exchange.keep_client:
            yield commands.CloseTcpConnection(self.context.server, half_close=True)
            yield from self._last_words()
        elif not exchange.keep_origin:
            yield from self._lose_origin()

    def _lose_origin(self) -> CommandGenerator[None]:
        self._connection = None
        self._session.drop_origin()
        if self._session.tunnel:
            yield from self._last_words()

    def _from_origin(self, data: bytes | None) -> CommandGenerator[None]:
        exchange = self._exchange
        if not exchange:
            if not self.context.server.error:
                yield from self._lose_origin()
        elif data is not None:
            yield from exchange.from_origin(data)
        elif body := exchange.response_body:
            if not body.done and (not body.ends_at_close or self._session.origin_was_reset):
                raise Objection(Reason.CONNECT_FAILURE, "the origin closed in the middle of its response")
            yield from self._last_words()
        elif self._served > 1 and not exchange.heard_from_origin:
            # It closed an idle connection just as we used it again. Clients know to retry after a bare close.
            yield from self._last_words()
        else:
            raise Objection(Reason.CONNECT_FAILURE, "the origin closed without a response")

    def _expired(self) -> CommandGenerator[None]:
        exchange = self._exchange
        if exchange and exchange.request_body.mid_line:
            raise too_slow()
        if exchange and not exchange.answered:
            raise Objection(Reason.CONNECT_FAILURE, "nothing moved within idle_timeout", 504)
        if self._head or self._asking or not (self._served or self._session.tunnel):
            raise too_slow()
        yield from self._last_words()


class _Closed(Layer):
    """Takes whatever still arrives once the last words are out."""

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        yield from ()
