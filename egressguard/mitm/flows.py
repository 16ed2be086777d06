"""Showing traffic to mitmproxy and its other addons, as flows with the usual hooks.

The gate has judged a request before any hook sees it. A refusal is shown only after the fact, so no addon can
change it. If an addon edits an allowed request, the exchange has the gate judge the result.
"""

import asyncio
import time
from functools import partial
from typing import Any

from mitmproxy import ctx, hooks, http
from mitmproxy.addonmanager import safecall
from mitmproxy.connection import Client, Server
from mitmproxy.flow import Error
from mitmproxy.proxy.layers.http import _hooks as http_hooks
from mitmproxy.utils import asyncio_utils

from egressguard.core.net.quota import Quota
from egressguard.core.proxy.channel import Body, Killed
from egressguard.core.wire import refusals
from egressguard.core.wire.attempt import Attempt, RecordedRefusal
from egressguard.core.wire.http1 import write_response_head
from egressguard.core.wire.messages import RequestHead, ResponseHead
from egressguard.decrypt.codings import BadCoding
from egressguard.decrypt.resources import Resources
from egressguard.mitm import messages
from egressguard.mitm.bodies import FlowBody
from egressguard.mitm.withholding import Withheld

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
        resources: Resources,
        client: Client,
        attempt: Attempt,
        head: RequestHead | None,
        flow: http.HTTPFlow | None = None,
    ) -> None:
        """A replay brings its own `flow`."""
        self._held = held
        self._resources = resources
        self._attempt = attempt
        self._head = head
        self._flow = flow or http.HTTPFlow(client, Server(address=None))
        self._flow.live = True
        self._bodies: list[FlowBody] = []
        self._request_shown = self._response_shown = False
        self._from_request: Withheld | None = None

    def _describe(self, head: RequestHead | None) -> http.HTTPFlow:
        flow = self._flow
        if not flow.is_replay:
            flow.request = messages.to_request(self._attempt, head)
            target = head.target if head else b""
            url = (
                target
                if b"://" in target.partition(b"?")[0]
                else (self._attempt.asked or "").encode() + target
            )
            self._from_request = self._withhold(flow.request, url)
            flow.server_conn.address = (flow.request.host, flow.request.port)
        flow.metadata["egressguard"] = self._record()
        self._request_shown = True
        return flow

    async def _hook(self, event: hooks.Hook | None) -> None:
        """Waits while the flow is intercepted. Raises Killed."""
        if event:
            await ctx.master.addons.handle_lifecycle(event)
        # `wait_for_resume` is not woken by a kill.
        give_up_at = time.monotonic() + self._resources.limits.idle_timeout
        while self._flow.intercepted:
            if time.monotonic() > give_up_at:
                raise Killed
            await asyncio.sleep(_POLL_SECONDS)
        if self._flow.error:
            raise Killed

    @property
    def _account(self) -> str:
        client = (self._attempt.record or {}).get("client") or ""
        return f"{client}/{self._attempt.sandbox}" if self._attempt.sandbox else client

    def _withhold(self, message: http.Message, url: bytes = b"") -> Withheld | None:
        """Takes the policy's secrets out of a head, if the policy has any."""
        if not (tripwire := self._resources.tripwire):
            return None
        # A body that takes too long to search is left out, like one that cannot be decoded.
        new_work = partial(self._resources.work_for, self._account, BadCoding)
        withheld = Withheld(tripwire.all_secrets(), new_work, self._resources.bodies.share(self._account))
        withheld.hide(message, url)
        return withheld

    def _watch(self, body: Body, message: http.Message, withheld: Withheld | None) -> FlowBody:
        self._bodies.append(FlowBody(body, message, self._held.share(self._account), withheld))
        return self._bodies[-1]

    def _record(self) -> dict[str, Any]:
        """A copy of the record, in types that mitmproxy can save."""
        record = self._attempt.record or {}
        if record and self._from_request and self._from_request.spans_url:
            record = record | dict.fromkeys(("asked", "host", "path"))
        return {name: str(value) if isinstance(value, str) else value for name, value in record.items()}

    def _refusal(self, refusal: RecordedRefusal) -> http.Response:
        """A refusal repeats the host, and can quote the start of other things that the client sent."""
        head, content = refusals.response(refusal)
        response, record = messages.to_response(head, content), self._attempt.record or {}
        if withheld := self._withhold(response):
            quotes_secret = (refusal.detail and not record.get("detail")) or (
                self._from_request and self._from_request.hid_anything
            )
            if quotes_secret or withheld.holds_secret(content):
                response.reason, response.text = str(refusal.reason), f"{refusal.reason}\n"
        return response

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
        return messages.from_request(
            _restored(flow.request, self._from_request), self._attempt.http_version or "1.1", 0
        )

    async def request(self, head: RequestHead, body: Body) -> tuple[RequestHead | None, Body]:
        flow = self._describe(head)
        before = _state(flow.request)
        await self._hook(http_hooks.HttpRequestHeadersHook(flow))
        watched = self._watch(body, flow.request, self._from_request)
        await watched.hold(head)
        # mitmproxy would run this hook only after streaming a long body. We run it before, so that it can
        # always refuse.
        await self._hook(http_hooks.HttpRequestHook(flow))
        edited = watched.edited()
        if not edited and _state(flow.request) == before:
            return None, watched
        body = edited or watched
        return messages.from_request(
            _restored(flow.request, self._from_request), head.version, body.size
        ), body

    def answer(self) -> tuple[ResponseHead, Body] | None:
        response = self._flow.response
        return (messages.from_response(response), Body(response.raw_content or b"")) if response else None

    async def response(self, head: ResponseHead, body: Body) -> tuple[ResponseHead, Body]:
        if not self._request_shown:
            # The guard's own answer, such as `why`.
            self._flow.response = messages.to_response(head)
            return head, self._watch(body, self._flow.response, self._withhold(self._flow.response))
        flow = self._flow
        flow.metadata["egressguard"] = self._record()
        flow.response = original = messages.to_response(head)
        withheld = self._withhold(original)
        await self._hook(http_hooks.HttpResponseHeadersHook(flow))
        watched = self._watch(body, original, withheld)
        if head.status != 101 and flow.response is original and await watched.hold(head):
            self._response_shown = True
            await self._hook(http_hooks.HttpResponseHook(flow))
        if head.status == 101 or not flow.response:
            return head, body
        edited = watched.edited() if flow.response is original else Body(flow.response.raw_content or b"")
        head = messages.from_response(_restored(flow.response, withheld))
        return head, Body() if head.has_no_body(self._attempt.method or "") else edited or watched

    def end(self, error: BaseException | None) -> None:
        flow, events = self._flow, list[hooks.Hook]()
        for body in self._bodies:
            body.release()
        is_connect = self._head is None and self._attempt.method == "CONNECT" and not flow.is_replay
        start = () if self._request_shown else (http_hooks.HttpRequestHeadersHook, http_hooks.HttpRequestHook)
        if start:
            self._describe(self._head)
        flow.metadata["egressguard"] = self._record()
        flow.live = flow.intercepted = False
        flow.request.timestamp_end = flow.request.timestamp_end or time.time()

        if isinstance(error, RecordedRefusal) and not self._response_shown:
            flow.response = self._refusal(error)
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


def _restored[M: http.Message](message: M, withheld: Withheld | None) -> M:
    return withheld.restored(message) if withheld else message


def _state(request: http.Request) -> tuple[object, ...]:
    data = request.data
    return data.method, data.scheme, data.host, data.port, data.authority, data.path, data.headers.fields
