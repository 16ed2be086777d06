"""Showing traffic to mitmproxy and its other addons, as flows with the usual hooks.

The gate has judged a request before any hook sees it. A refusal is shown only after the fact, so no addon can
change it. If an addon edits an allowed request, the exchange has the gate judge the result.
"""

import asyncio
import time
from typing import Any

from mitmproxy import ctx, hooks, http
from mitmproxy.addonmanager import safecall
from mitmproxy.connection import Client, Server
from mitmproxy.flow import Error
from mitmproxy.proxy.layers.http import _hooks as http_hooks
from mitmproxy.utils import asyncio_utils

from egressguard.addon import messages
from egressguard.addon.bodies import FlowBody
from egressguard.net.quota import Quota
from egressguard.protocols import refusals
from egressguard.protocols.attempt import Attempt, RecordedRefusal
from egressguard.protocols.http1 import write_response_head
from egressguard.protocols.messages import RequestHead, ResponseHead
from egressguard.proxy.channel import Body, Killed

# These of mitmproxy's addons listen only to request and response hooks, so they get those for a CONNECT too.
# Other addons do not: they would take it for a request that they can answer or rewrite.
_RECORDERS = ("view", "intercept", "save", "savehar")
_POLL_SECONDS = 0.1


def publish(*events: hooks.Hook, recorded: tuple[hooks.Hook, ...] = ()) -> None:
    """Run hooks that nothing waits for."""

    async def run() -> None:
        for event in events:
            await ctx.master.addons.handle_lifecycle(event)
        await _show_to_recorders(*recorded)

    asyncio_utils.create_task(run(), name="egressguard hooks", keep_ref=True)


async def _show_to_recorders(*events: hooks.Hook, names: tuple[str, ...] = _RECORDERS) -> None:
    addons: Any = ctx.master.addons
    for event in events:
        for addon in filter(lambda found: found is not None, map(addons.get, names)):
            with safecall():
                await addons.invoke_addon(addon, event)


class HookedFlow:
    def __init__(
        self,
        held: Quota,
        idle_timeout: float,
        client: Client,
        attempt: Attempt,
        head: RequestHead | None,
        flow: http.HTTPFlow | None = None,
    ) -> None:
        """A replay brings its own `flow`."""
        self._held = held
        self._idle_timeout = idle_timeout
        self._attempt = attempt
        self._head = head
        self._flow = flow or http.HTTPFlow(client, Server(address=None))
        self._flow.live = True
        self._bodies: list[FlowBody] = []
        self._request_shown = self._response_shown = False

    def _describe(self, head: RequestHead | None) -> http.HTTPFlow:
        flow = self._flow
        if not flow.is_replay:
            flow.request = messages.to_request(self._attempt, head)
            flow.server_conn.address = (flow.request.host, flow.request.port)
        flow.metadata["egressguard"] = _plain(self._attempt)
        self._request_shown = True
        return flow

    async def _hook(self, event: hooks.Hook | None) -> None:
        """Waits while the flow is intercepted. Raises Killed."""
        if event:
            await ctx.master.addons.handle_lifecycle(event)
        # `wait_for_resume` is not woken by a kill.
        give_up_at = time.monotonic() + self._idle_timeout
        while self._flow.intercepted:
            if time.monotonic() > give_up_at:
                raise Killed
            await asyncio.sleep(_POLL_SECONDS)
        if self._flow.error:
            raise Killed

    def _watch(self, body: Body, message: http.Message) -> FlowBody:
        client = (self._attempt.record or {}).get("client") or ""
        account = f"{client}/{self._attempt.sandbox}" if self._attempt.sandbox else client
        self._bodies.append(FlowBody(body, message, self._held.share(account)))
        return self._bodies[-1]

    async def connect(self) -> RequestHead | None:
        flow = self._describe(None)
        flow.request.raw_content = b""
        before = (flow.request.host, flow.request.port)
        await self._hook(http_hooks.HttpConnectHook(flow))
        await _show_to_recorders(http_hooks.HttpRequestHeadersHook(flow), http_hooks.HttpRequestHook(flow))
        await ctx.master.addons.trigger_event(hooks.UpdateHook([flow]))
        await self._hook(None)
        if flow.response and flow.response.status_code >= 300:
            head = write_response_head(messages.from_response(flow.response), closing=True)
            raise Killed(head + (flow.response.raw_content or b""))
        if (flow.request.host, flow.request.port) == before:
            return None
        return messages.from_request(flow.request, self._attempt.http_version or "1.1", 0)

    async def request(self, head: RequestHead, body: Body) -> tuple[RequestHead | None, Body]:
        flow = self._describe(head)
        before = _state(flow.request)
        await self._hook(http_hooks.HttpRequestHeadersHook(flow))
        watched = self._watch(body, flow.request)
        await watched.hold(head)
        # mitmproxy runs this hook after it has streamed a long body. Here it is always in time to say no.
        await self._hook(http_hooks.HttpRequestHook(flow))
        edited = watched.edited()
        if not edited and _state(flow.request) == before:
            return None, watched
        body = edited or watched
        return messages.from_request(flow.request, head.version, body.size), body

    def answer(self) -> tuple[ResponseHead, Body] | None:
        response = self._flow.response
        return (messages.from_response(response), Body(response.raw_content or b"")) if response else None

    async def response(self, head: ResponseHead, body: Body) -> tuple[ResponseHead, Body]:
        if not self._request_shown:
            # The guard's own answer, such as `why`.
            self._flow.response = messages.to_response(head)
            return head, self._watch(body, self._flow.response)
        flow = self._flow
        flow.metadata["egressguard"] = _plain(self._attempt)
        flow.response = original = messages.to_response(head)
        await self._hook(http_hooks.HttpResponseHeadersHook(flow))
        watched = self._watch(body, original)
        if head.status != 101 and flow.response is original and await watched.hold(head):
            self._response_shown = True
            await self._hook(http_hooks.HttpResponseHook(flow))
        if head.status == 101 or not flow.response:
            return head, body
        edited = watched.edited() if flow.response is original else Body(flow.response.raw_content or b"")
        head = messages.from_response(flow.response)
        return head, Body() if head.has_no_body(self._attempt.method or "") else edited or watched

    def end(self, error: BaseException | None) -> None:
        flow, events = self._flow, list[hooks.Hook]()
        for body in self._bodies:
            body.release()
        is_connect = self._head is None and self._attempt.method == "CONNECT" and not flow.is_replay
        start = () if self._request_shown else (http_hooks.HttpRequestHeadersHook, http_hooks.HttpRequestHook)
        if start:
            self._describe(self._head)
        flow.metadata["egressguard"] = _plain(self._attempt)
        flow.live = flow.intercepted = False
        flow.request.timestamp_end = flow.request.timestamp_end or time.time()

        if isinstance(error, RecordedRefusal) and not self._response_shown:
            flow.response = messages.to_response(*refusals.response(error))
            events += [http_hooks.HttpResponseHeadersHook(flow), http_hooks.HttpResponseHook(flow)]
        elif error and not (isinstance(error, Killed) and error.response):
            cause = error.reason if isinstance(error, RecordedRefusal) else "the connection ended"
            flow.error = flow.error or Error(str(cause))
            events += (
                []
                if self._response_shown and not isinstance(error, Killed)
                else [http_hooks.HttpErrorHook(flow)]
            )
        elif not self._response_shown:
            if is_connect and not error:
                flow.response = messages.to_response(
                    ResponseHead("1.1", [], 200, b"Connection established"), b""
                )
            events.append(http_hooks.HttpResponseHook(flow))

        events[:0] = [hook(flow) for hook in start]
        if not is_connect:
            publish(*events)
            return
        outcome = http_hooks.HttpConnectErrorHook if error else http_hooks.HttpConnectedHook
        publish(*([http_hooks.HttpConnectHook(flow)] if start else []), outcome(flow), recorded=tuple(events))


def _state(request: http.Request) -> tuple[object, ...]:
    data = request.data
    return data.method, data.scheme, data.host, data.port, data.authority, data.path, data.headers.fields


def _plain(attempt: Attempt) -> dict[str, Any]:
    """A copy of the record, in types that mitmproxy can save."""
    record = attempt.record or {}
    return {name: str(value) if isinstance(value, str) else value for name, value in record.items()}
