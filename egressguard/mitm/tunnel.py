"""A tunnel in the addon: check its first bytes, then choose the layer that carries the rest."""

from collections.abc import Callable

from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, Layer

from egressguard.gate.passage import Content, Passage
from egressguard.mitm.relay import RelayLayer
from egressguard.mitm.session import Expired, Refused, Session
from egressguard.proxy.head import too_slow
from egressguard.proxy.opening import Opening, allows_raw_bytes

# Makes the layer for a tunnel that holds HTTP, bare or in TLS that is to be decrypted.
type ReadingLayer = Callable[[Session], Layer]


class TunnelLayer(Layer):
    def __init__(self, session: Session, passage: Passage, reading_layer: ReadingLayer) -> None:
        super().__init__(session.context)
        self._session = session
        self._passage = passage
        self._reading_layer = reading_layer
        self._opening = Opening(session.gate, passage)
        # Until the client's first bytes are judged, it carries only what the origin says.
        self._relay = RelayLayer(session, passage)
        self._child: Layer | None = None

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        session, opening, client = self._session, self._opening, self.context.client
        if self._child:
            yield from self._child.handle_event(event)
        elif isinstance(event, events.Start):
            session.holding_client = False
            session.holding_origin = not allows_raw_bytes(self._passage)
            session.relax()
            if session.holding_origin:
                session.expect_within(session.gate.limits.head_timeout)
        elif isinstance(event, Refused):
            if not self._passage.bytes_down:
                yield commands.SendData(client, opening.answer(event.refusal))
                yield commands.CloseConnection(client)
        elif isinstance(event, Expired):
            if opening.data or not allows_raw_bytes(self._passage):
                raise too_slow()
        elif isinstance(event, events.ConnectionEvent) and event.connection is client:
            yield from self._inspect(event.data if isinstance(event, events.DataReceived) else b"")
        else:
            yield from self._relay.handle_event(event)

    def _inspect(self, data: bytes) -> CommandGenerator[None]:
        session, client = self._session, self.context.client
        content = self._opening.feed(data)
        if content is Content.UNKNOWN:
            if data:
                session.expect_within(session.gate.limits.head_timeout)
                return
            if not allows_raw_bytes(self._passage):
                yield commands.CloseConnection(client)
                return
            self._passage.content = Content.RAW
        session.holding_origin = False
        session.relax()
        child = self._reading_layer(session) if content in (Content.HTTP, Content.DECRYPTED) else self._relay
        if child is not self._relay:
            self._child = child
        yield from child.handle_event(events.Start())
        yield from child.handle_event(events.DataReceived(client, self._opening.data))
        self._child = child
        self._opening.data, self._relay.retry = b"", self._opening.retry
        if self._relay.retry:
            self._relay.time_retry()
        if not data:
            yield from child.handle_event(events.ConnectionClosed(client))
