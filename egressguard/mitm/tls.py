"""Decryption, on mitmproxy's TLS layer: towards the client with our leaf, towards the origin verified."""

import re
from collections.abc import Callable
from contextlib import suppress

from mitmproxy.connection import Connection
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, Layer
from mitmproxy.proxy.layers.tls import TLSLayer
from mitmproxy.proxy.tunnel import TunnelState
from OpenSSL import SSL

from egressguard.gate.passage import Objection
from egressguard.mitm.session import Expired, Refused, Session
from egressguard.policy.reasons import Reason
from egressguard.proxy.head import too_slow

_DISTRUST = re.compile(r"unknown ca|bad certificate|certificate unknown|decrypt error")


class _Tls(TLSLayer):
    def __init__(self, session: Session, connection: Connection, tls: SSL.Connection, child: Layer) -> None:
        super().__init__(session.context, connection)
        self._session = session
        self._failed = False
        self.tls = tls
        self.child_layer = child

    def start_handshake(self) -> CommandGenerator[None]:
        yield from self.receive_handshake_data(b"")

    def receive_data(self, data: bytes) -> CommandGenerator[None]:
        # After a close_notify or an error, mitmproxy would go on collecting input that is never read.
        if self._failed or self.tls.get_shutdown() & SSL.RECEIVED_SHUTDOWN:
            return
        error = None
        for command in super().receive_data(data):
            if isinstance(command, commands.Log):
                # What was decrypted before the error is still to come.
                error = command.message
            else:
                yield command
        if error:
            self._failed = True
            yield from self._broke(error)

    def receive_close(self) -> CommandGenerator[None]:
        if not self._failed:
            self._session.tls_was_cut |= not self.tls.get_shutdown() & SSL.RECEIVED_SHUTDOWN
            yield from super().receive_close()

    def send_close(self, command: commands.CloseConnection) -> CommandGenerator[None]:
        # close_notify tells a whole stream from a cut one, so it is passed on only if it came.
        if not self._session.tls_was_cut:
            with suppress(SSL.Error):
                self.tls.shutdown()
        yield from self.tls_interact()
        yield command

    def _broke(self, error: str) -> CommandGenerator[None]:
        raise NotImplementedError


class ClientTls(_Tls):
    def start_handshake(self) -> CommandGenerator[None]:
        # Until a handshake is over, mitmproxy queues all else that arrives, without a limit.
        self._session.holding_origin = True
        self._session.expect_within(self._session.gate.limits.head_timeout)
        yield from super().start_handshake()

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, Expired) and not self.conn.tls_established:
            raise too_slow()
        yield from super()._handle_event(event)

    def on_handshake_error(self, err: str) -> CommandGenerator[None]:
        yield from self._broke(err)

    def _broke(self, error: str) -> CommandGenerator[None]:
        yield from self.tls_interact()
        if _DISTRUST.search(error):
            detail = "the client does not trust the guard's CA: give it the bundle (see `egressguard env`)"
        elif self.conn.tls_established:
            detail = "the client's TLS stream is broken"
        else:
            detail = "the client gave up the TLS handshake; it may not trust the guard's CA"
        raise Objection(Reason.CLIENT_TLS_FAILURE, detail)


class OriginTls(_Tls):
    """A failed handshake is kept in `server.error`, to be the answer to the client's first request."""

    def start_handshake(self) -> CommandGenerator[None]:
        session = self._session
        session.holding_client, session.holding_origin = True, False
        session.relax()
        session.expect_within(session.gate.limits.connect_timeout)
        yield from super().start_handshake()

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if self.tunnel_state is TunnelState.ESTABLISHING:
            if isinstance(event, Expired):
                raise Objection(Reason.UPSTREAM_TLS_FAILURE, "no handshake within connect_timeout", 504)
            if isinstance(event, Refused):
                self.tunnel_state = TunnelState.CLOSED
        yield from super()._handle_event(event)

    def _handshake_finished(self, err: str | None) -> CommandGenerator[None]:
        self._session.relax()
        yield from super()._handshake_finished(err)

    def on_handshake_error(self, err: str) -> CommandGenerator[None]:
        verification = err.startswith("Certificate verify failed")
        self.conn.error = err.lower() if verification else "the TLS handshake failed"
        self._session.drop_origin()
        yield from ()

    def send_data(self, data: bytes) -> CommandGenerator[None]:
        assert self.conn.tls_established and not self.conn.error
        yield from super().send_data(data)

    def _broke(self, error: str) -> CommandGenerator[None]:
        """An alert may follow a whole response, so it counts as the origin closing."""
        self._session.tls_was_cut = True
        yield from self.event_to_child(events.ConnectionClosed(self.conn))


def decrypting_layer(
    session: Session, to_client: SSL.Connection, to_origin: SSL.Connection, inner: Callable[[Session], Layer]
) -> Layer:
    """The origin's handshake starts after the client's, and uses nothing of the client's hello."""
    context = session.context
    return ClientTls(
        session, context.client, to_client, OriginTls(session, context.server, to_origin, inner(session))
    )
