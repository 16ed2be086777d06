"""Bytes both ways, unread: an undecrypted tunnel, or a WebSocket."""

from mitmproxy.connection import Connection
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, Layer

from egressguard.gate.passage import Objection, Passage
from egressguard.mitm.session import Expired, Session
from egressguard.policy.reasons import Reason
from egressguard.proxy.head import too_slow
from egressguard.proxy.hello_retry import RetryWatch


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
        self.retry: RetryWatch | None = None

    def time_retry(self) -> None:
        if self.retry and self.retry.holding:
            self._session.expect_within(self._session.gate.limits.head_timeout)
        else:
            self._session.relax()

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        session, client, origin = self._session, self.context.client, self.context.server
        if isinstance(event, events.DataReceived):
            retry = self.retry if self.retry and not self.retry.over else None
            if event.connection is client:
                yield from send_up(
                    session, self._passage, retry.from_client(event.data) if retry else event.data
                )
            else:
                if retry:
                    retry.from_origin(event.data)
                yield commands.SendData(client, event.data)
            if retry:
                self.time_retry()
        elif isinstance(event, Expired):
            if self.retry and self.retry.holding:
                raise too_slow()
        elif isinstance(event, events.ConnectionClosed):
            self._ended.add(event.connection)
            session.cutting = event.connection is origin and session.origin_was_reset
            if not session.cutting:
                other = origin if event.connection is client else client
                yield commands.CloseTcpConnection(other, half_close=True)
            if len(self._ended) == 2 or session.cutting:
                yield commands.CloseConnection(client)
