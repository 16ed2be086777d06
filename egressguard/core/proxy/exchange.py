"""One HTTP request and its response, in any HTTP version, plain or decrypted.

1. Read the request and ask the gate, which has it inspected for secrets and operations.
2. Under mitmproxy, show it to the other addons. If they change it, do step 1 again.
3. Get a connection to the origin, and add the credential.
4. Send the request while the response comes back. All that leaves is charged first.
5. Mask the credential in the response, before any addon or the client sees it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from egressguard.core.grant import Transfer
from egressguard.core.net.stream import Disconnected, Idle
from egressguard.core.net.tasks import Interrupter, start
from egressguard.core.policy.hosts import WHY_HOST
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.verdict import Verdict
from egressguard.core.proxy.channel import Body, Client, Flow, Flows, Origin
from egressguard.core.proxy.context import Context
from egressguard.core.wire import forwarding
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.core.wire.messages import UNTIL_CLOSE, Headers, RequestHead, ResponseHead
from egressguard.core.wire.refusals import unreadable_response
from egressguard.core.wire.requests import read_request

# Python's http.client gives up at 100 interim responses, and would then miss our refusal.
_MOST_INTERIM_RESPONSES = 99


class Exchange:
    def __init__(
        self,
        context: Context,
        attempt: Attempt,
        client: Client,
        connect: Callable[[Transfer], Awaitable[Origin]],
        tunnel: Transfer | None,
        flows: Flows | None,
    ) -> None:
        self._context = context
        self._gate = context.gate
        self._attempt = attempt
        self._client = client
        self._connect = connect
        self._tunnel = tunnel
        self._flows = flows
        self._flow: Flow | None = None
        self._transfer: Transfer | None = None
        self._interrupter = Interrupter()
        self._hooks = context.decrypter.hooks_for(context, client, attempt, tunnel)
        self._answered = False

    async def run(self, head: RequestHead) -> None:
        """Raises RecordedRefusal, which the caller passes on to the client, or Disconnected."""
        failure: BaseException | None = None
        try:
            try:
                self._flow = self._flows(self._attempt, head) if self._flows else None
                with self._interrupter:
                    await self._serve(head)
            except BaseException as error:
                failure = self._recorded(error)
            if isinstance(failure, Refusal) and not self._transfer:
                await self._hooks.refused(failure)
            if failure:
                raise failure from None
        finally:
            self._hooks.close()
            if self._transfer:
                self._gate.close(self._transfer)
            if self._flow:
                self._flow.end(failure)

    def _recorded(self, error: BaseException) -> BaseException:
        if isinstance(error, Idle) and not self._answered:
            error = Refusal(Reason.CONNECT_FAILURE, "nothing moved within idle_timeout", 504)
        if isinstance(error, Disconnected) or not isinstance(error, Exception):
            return error
        return self._gate.refuse(
            self._attempt, error, self._transfer.grant.verdict if self._transfer else None
        )

    async def _serve(self, head: RequestHead) -> None:
        head = read_request(self._attempt, head)
        if _is_for_the_guard(self._attempt, self._context):
            # It is recorded like any request, but nothing is dialled for it.
            identity = self._gate.identify(self._attempt)
            page = await self._context.own_pages.answer(self._attempt, identity)
            self._gate.record(self._attempt, identity.client, Verdict(Decision.ALLOW, None))
            await self._respond(head, *page)
            return
        transfer, body = await self._admit(head, self._client.body(self._attempt.body_size))

        if self._flow:
            edited, body = await self._flow.request(head, body)
            if answer := self._flow.answer():
                await self._respond(head, *answer)
                return
            if edited:
                self._gate.close(transfer)
                self._transfer = None
                head = read_request(self._attempt, edited)
                transfer, body = await self._admit(head, body)

        origin = await self._connect(transfer)
        try:
            await self._forward(head, body, origin, transfer)
        finally:
            origin.release()

    async def _admit(self, head: RequestHead, body: Body) -> tuple[Transfer, Body]:
        """Also returns the body to send, which gives out again what the inspection has read."""
        inspection = self._hooks.inspection(head, body)
        grant = await self._gate.admit(self._attempt, self._tunnel, inspection)
        self._transfer = self._gate.open(grant, self._interrupter.interrupt)
        return self._transfer, inspection.body if inspection else body

    async def _forward(self, head: RequestHead, body: Body, origin: Origin, transfer: Transfer) -> None:
        outgoing = forwarding.request_head(head, body.size, transfer.grant.rule)
        # The credential is not charged, or the limit would give away its length.
        await transfer.spend(len(head.method) + len(head.target) + _size(outgoing.headers), whole=True)
        body = await self._hooks.outgoing(transfer, origin, outgoing, _ChargedBody(body, transfer))

        upload: asyncio.Task[None] | None = None
        try:
            if body.size:
                upload = self._start_upload(origin, outgoing, body)
            else:
                await self._upload(origin, outgoing, body)
            response, content = await self._receive(origin, head)
            self._gate.features.log.response(transfer, response.status)
            if response.status == 101:
                if not (outgoing.is_websocket and response.is_websocket) or (upload and not upload.done()):
                    detail = "the origin switched to a protocol that was not offered"
                    raise Refusal(Reason.PROTOCOL_NOT_ALLOWED, detail)
                self._answered = True
                upload = self._start_upload(
                    origin, None, _ChargedBody(self._client.body(UNTIL_CLOSE), transfer)
                )
            await self._respond(head, response, content)
            if upload and not upload.done():
                # An origin may answer first and read the rest of the body afterwards.
                origin.when_closed(upload.cancel)
                await asyncio.wait([upload])
        finally:
            if upload:
                upload.cancel()

    def _start_upload(self, origin: Origin, head: RequestHead | None, body: Body) -> asyncio.Task[None]:
        task = start(self._upload(origin, head, body))
        self._interrupter.watch(task)
        return task

    async def _upload(self, origin: Origin, head: RequestHead | None, body: Body) -> None:
        await origin.send(head, body)
        if not self._hooks.outlives_client:
            self._client.when_closed(partial(self._client_closed, origin))

    def _client_closed(self, origin: Origin, may_be_listening: bool) -> None:
        """The origin sees the client's end as it is, and can stop work that nobody waits for."""
        if may_be_listening:
            origin.half_close()
        else:
            self._interrupter.interrupt(Disconnected())

    async def _receive(self, origin: Origin, request: RequestHead) -> tuple[ResponseHead, Body]:
        """The final response. Interim ones are passed on as they come."""
        interim = 0
        while True:
            response, content = await self._hooks.response(request, *await origin.receive(request.method))
            if response.status >= 200 or response.status == 101:
                return response, content
            if (interim := interim + 1) > _MOST_INTERIM_RESPONSES:
                raise unreadable_response("it sent too many interim responses")
            if request.version != "1.0":
                await self._client.send(forwarding.response_head(response, 0, request.method), content)

    async def _respond(self, request: RequestHead, response: ResponseHead, content: Body) -> None:
        if self._flow:
            response, content = await self._flow.response(response, content)
        await self._client.send(forwarding.response_head(response, content.size, request.method), content)
        self._answered = True


class _ChargedBody(Body):
    """A request's body on its way out."""

    def __init__(self, body: Body, transfer: Transfer) -> None:
        super().__init__()
        self.size = body.size
        self._body = body
        self._transfer = transfer

    @property
    def ready(self) -> bool:
        return self._body.ready

    async def read(self) -> bytes:
        if data := self._data or await self._body.read():
            # Kept here, in case the wait for the store is cancelled.
            self._data = data
            fits = await self._transfer.spend(len(data))
            self._data = data[fits:]
            return data[:fits]
        if self._body.trailers:
            self.trailers = forwarding.request_trailers(self._body.trailers, self._transfer.grant.rule)
            await self._transfer.spend(_size(self.trailers), whole=True)
        return b""


def _is_for_the_guard(attempt: Attempt, context: Context) -> bool:
    request = attempt.request
    return (
        request is not None
        and request.host == WHY_HOST
        and (request.port, request.method) == (80, "GET")
        and context.own_pages.serves(request.path)
        and not attempt.deferred_refusal
    )


def _size(headers: Headers) -> int:
    """As HTTP/1 writes them, so that a limit means the same in each version."""
    return sum([len(name) + len(value) + 4 for name, value in headers])
