"""One allowed HTTP request and its response, streaming both ways at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from mitmproxy.proxy import commands
from mitmproxy.proxy.layer import CommandGenerator

from egressguard.gate.passage import Objection, Passage
from egressguard.mitm.relay import send_up
from egressguard.mitm.session import Session
from egressguard.policy.reasons import Reason
from egressguard.proxy import forwarding
from egressguard.proxy.bodies import Body, body_reader
from egressguard.proxy.head import CHUNKED, HeadBuffer, RequestHead, ResponseHead, read_response_head
from egressguard.proxy.requests import Forward

_MOST_INTERIM_RESPONSES = 100


@contextmanager
def _blaming_the_origin() -> Iterator[None]:
    try:
        yield
    except Objection as objection:
        raise Objection(Reason.CONNECT_FAILURE, f"its response cannot be read: {objection.detail}") from None


class Exchange:
    def __init__(self, session: Session, passage: Passage, head: RequestHead, forward: Forward) -> None:
        self._session = session
        self._passage = passage
        self._head = head
        self._forward = forward
        self._head_size = session.gate.limits.head_size
        self._response_head = HeadBuffer(self._head_size, request=False)
        trailers = forwarding.withheld_trailers(passage.rule) if forward.body == CHUNKED else frozenset()
        self.request_body = body_reader(forward.body, self._head_size, trailers)
        # None until the final response's head has been passed on. After that, a refusal can only be a cut.
        self.response_body: Body | None = None
        self.heard_from_origin = False
        self._interim_responses = 0
        self.keep_client = head.keeps_alive
        self.keep_origin = head.keeps_alive
        # The origin's first bytes after a 101.
        self.switched: bytes | None = None

    @property
    def answered(self) -> bool:
        return self.response_body is not None and self.response_body.done

    def start(self, secret: bytes | None) -> CommandGenerator[None]:
        passage = self._passage
        self._session.origin_may_send_chunks = True
        head = forwarding.request_head(self._head, self._forward, passage.rule, secret)
        # The secret is left out of the count, or the limit would give away its length.
        size = len(head) - len(secret or b"")
        if passage.meter and passage.meter.take(size) < size:
            raise Objection(Reason.UPLOAD_LIMIT_EXCEEDED)
        yield commands.SendData(self._session.context.server, head)

    def from_client(self, data: bytes) -> CommandGenerator[None]:
        session, body = self._session, self.request_body
        output = body.feed(data)
        if output or not body.mid_line:
            session.relax()
        if body.mid_line:
            session.expect_within(session.gate.limits.head_timeout)
        yield from send_up(session, self._passage, output)

    def from_origin(self, data: bytes) -> CommandGenerator[None]:
        self.heard_from_origin = True
        client = self._session.context.client
        while self.response_body is None:
            with _blaming_the_origin():
                head = self._response_head.feed(data)
                if head is None:
                    return
                response = read_response_head(head)
                size = forwarding.response_size(response, self._head.method)
            data = self._response_head.rest
            self._response_head = HeadBuffer(self._head_size, request=False)
            if passed_on := self._take_head(response, size):
                yield commands.SendData(client, passed_on)
            if response.status == 101:
                self.switched = data
                return
        body = self.response_body
        if body.done:
            body.rest = data
        else:
            with _blaming_the_origin():
                output = body.feed(data)
            if output:
                yield commands.SendData(client, output)
        # Bytes that no request asked for must not become the answer to the next one.
        if body.rest:
            self.keep_origin = False

    def _take_head(self, response: ResponseHead, size: int) -> bytes:
        if response.status == 101:
            asked = forwarding.wants_websocket(self._head) and self.request_body.done
            if not (asked and forwarding.wants_websocket(response)):
                raise Objection(
                    Reason.PROTOCOL_NOT_ALLOWED, "the origin switched to a protocol that was not offered"
                )
        elif response.status < 200:
            self._interim_responses += 1
            if self._interim_responses > _MOST_INTERIM_RESPONSES:
                raise Objection(Reason.CONNECT_FAILURE, "the origin sent too many interim responses")
            return forwarding.response_head(response, closing=False) if self._head.http11 else b""
        self.response_body = body = body_reader(size, self._head_size)
        self._session.origin_may_send_chunks = body.chunked
        whole = self.request_body.done and not body.ends_at_close
        self.keep_origin &= whole and response.keeps_alive
        # A tunnel has one origin connection, so it ends with it.
        self.keep_client &= self.keep_origin if self._passage.tunnel else whole
        return forwarding.response_head(response, closing=not self.keep_client)
