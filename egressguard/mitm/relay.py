"""Bytes both ways, unread: an undecrypted tunnel, or a WebSocket."""

from mitmproxy.connection import Connection
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, Layer

from egressguard.gate.passage import Objection, Passage
from egressguard.mitm.session import Session
from egressguard.policy.reasons import Reason


def send_up(session: Session, passage: Passage, data: bytes) -> CommandGenerator[None]:
    """Send a client's bytes to the origin, as far as its upload limit goes."""
    allowed = passage.meter.take(len(data)) if passage.meter else len(data)
    if allowed < len(data):
        raise Objection(Reason.UPLOAD_LIMIT_EXCEEDED)
    if data:
        yield commands.SendData(session.context.server, data)


class RelayLayer(Layer):
    def __init__(self, session: Session, passage: Passage) -> None:
        super().__init__(session.context)
        self._session = session
        self._passage = passage
        self._ended: set[Connection] = set()

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        client, origin = self.context.client, self.context.server
        if isinstance(event, events.DataReceived):
            if event.connection is client:
                yield from send_up(self._session, self._passage, event.data)
            else:
                yield commands.SendData(client, event.data)
        elif isinstance(event, events.ConnectionClosed):
            self._ended.add(event.connection)
            yield commands.CloseTcpConnection(
                origin if event.connection is client else client, half_close=True
            )
            if len(self._ended) == 2 or self._session.origin_was_reset:
                yield commands.CloseConnection(client)
