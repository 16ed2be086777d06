"""Replaying a flow: an exchange like any other, whose response goes only into the flow."""

from collections.abc import Callable
from contextlib import closing, suppress

from mitmproxy import http

from egressguard.core.net.quota import Quota
from egressguard.core.net.stream import Disconnected
from egressguard.core.proxy.channel import Body
from egressguard.core.proxy.exchange import Exchange
from egressguard.core.proxy.origins import OriginPool
from egressguard.core.wire.attempt import Attempt, Caller, RecordedRefusal, Refusal
from egressguard.core.wire.messages import ResponseHead
from egressguard.mitm import messages
from egressguard.mitm.flows import HookedFlow
from egressguard.serve.traffic import Traffic


class Replay:
    """It is judged as coming from the flow's client. A flow holds no token, so it shows none."""

    def __init__(self, traffic: Traffic, caller: Caller, held: Quota, flow: http.HTTPFlow) -> None:
        self._context = traffic.context
        self._resources = traffic.resources
        self._attempt = Attempt(caller)
        self._held = held
        self._flow = flow
        self._content = flow.request.raw_content or b""

    async def replay(self) -> None:
        context, attempt, flow = self._context, self._attempt, self._flow
        hooked = HookedFlow(self._held, self._resources, flow.client_conn, attempt, None, flow)
        try:
            head = messages.from_request(flow.request, "1.1", len(self._content))
        except Refusal as refusal:
            hooked.end(context.gate.refuse(attempt, refusal))
            return
        try:
            with closing(OriginPool(context, None)) as pool, suppress(RecordedRefusal, Disconnected):
                await Exchange(context, attempt, self, pool.origin_for, None, lambda *_: hooked).run(head)
        finally:
            context.gate.features.connections.close(attempt.caller)

    def body(self, size: int) -> Body:
        return Body(self._content)

    async def send(self, head: ResponseHead, body: Body) -> None:
        while await body.read():
            pass

    def when_closed(self, callback: Callable[[bool], None]) -> None:
        """A replay has no caller that could disconnect."""
