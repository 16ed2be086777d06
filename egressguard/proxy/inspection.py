"""The steps of an exchange that look into its messages. With no rule that asks for them, they do nothing.

Before the gate is asked, `request` searches the request for secrets and reads what it would do. The gate
then judges those operations with the rest, so a refused request gets no connection and no credential.
`response` masks the host's credentials, and takes the tools that may not be called out of an MCP listing.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from egressguard.config.secrets import as_sent
from egressguard.gate.grant import Grant
from egressguard.net.stream import Disconnected
from egressguard.policy.decision import Request, judge_name
from egressguard.policy.identity import Identity
from egressguard.policy.operations import Action, Operation, OperationRule
from egressguard.policy.rules import Credential
from egressguard.protocols import forwarding
from egressguard.protocols.attempt import Attempt, Refusal
from egressguard.protocols.codings import BadCoding, Decoder, decoder_for
from egressguard.protocols.messages import UNKNOWN_SIZE, UNTIL_CLOSE, Head, Headers, RequestHead, ResponseHead
from egressguard.protocols.operations import reader_for
from egressguard.protocols.operations.git import GitReader
from egressguard.protocols.operations.mcp import McpReader, ToolListFilter
from egressguard.protocols.operations.reader import Reader
from egressguard.protocols.refusals import unreadable_response
from egressguard.protocols.secrets import Masker, SecretSet
from egressguard.proxy.bodies import (
    Allowance,
    Filter,
    FilteredBody,
    HeldBody,
    WatchedBody,
    header_text,
    refuse_if_found,
)
from egressguard.proxy.channel import Body, Client
from egressguard.proxy.context import Context

# A body that declares no more than this is searched whole before any of it is sent.
_SEARCHED_FIRST = 1024 * 1024
# What is slow to parse goes to a thread, so that other connections go on. One thread, to bound the memory.
_parser = ThreadPoolExecutor(1, "egressguard-parser")
# Streams of binary messages. They have no line's end, so to wait for more could stall them.
_MESSAGE_STREAMS = (b"application/grpc", b"application/connect+", b"application/vnd.amazon.eventstream")


class Inspection:
    def __init__(self, context: Context, client: Client) -> None:
        self._context = context
        self._gate = context.gate
        self._client = client
        self._allowances: list[Allowance] = []
        self._reader: Reader | None = None
        self._held: HeldBody | None = None
        self._masked: set[bytes] = set()
        self._permits_tool: Callable[[str], bool] | None = None

    async def request(self, attempt: Attempt, head: RequestHead, body: Body) -> tuple[RequestHead, Body]:
        """Fills in the request's operations, or the attempt's flaw. Returns what is to be sent."""
        request, gate = attempt.request, self._gate
        if request is None or not (gate.tripwire or gate.policy.reads_requests):
            return head, body
        who = gate.identify(attempt)
        try:
            if gate.tripwire:
                secrets = await gate.tripwire.watched_at(request.host)
                body = _watched(head, body, secrets, self._allowance(who))
            if not attempt.flaw:
                head, body = await self._hold(attempt, request, who, head, body)
        except Refusal as refusal:
            attempt.flaw = refusal
        if attempt.flaw:
            # The gate raises it, unless the destination itself is refused.
            request.operations = ()
        return head, body

    async def _hold(
        self, attempt: Attempt, request: Request, who: Identity, head: RequestHead, body: Body
    ) -> tuple[RequestHead, Body]:
        gate = self._gate
        # No body is read for a request that is refused anyway. This only looks ahead: the gate decides.
        foreseen = judge_name(who.scope(gate.policy, request), replace(request, operations=()), time.time())
        hold_all = isinstance(body, WatchedBody) and 0 < body.size <= _SEARCHED_FIRST
        if not (foreseen.passes and (foreseen.read_for or hold_all)):
            return head, body
        gate.connections.assign(attempt.caller, who)
        if head.tokens(b"expect") == [b"100-continue"] and body.size and head.version != "1.0":
            await self._client.send(ResponseHead(head.version, [], 100, b"Continue"), Body())
            head.set_headers(_without(head.headers, b"expect"))
        held = self._held = HeldBody(body, self._allowance(who))
        if foreseen.read_for:
            # As the origin will get it: `Connection: content-type` takes that header away.
            outgoing = forwarding.request_head(head, body.size, foreseen.carriers[0])
            request.read_as = foreseen.read_for.key
            request.operations = await self._read(attempt, who, foreseen.read_for, outgoing, held)
        while hold_all and await held.hold():
            pass
        return head, held

    async def _read(
        self, attempt: Attempt, who: Identity, rule: OperationRule, head: RequestHead, body: HeldBody
    ) -> tuple[Operation, ...]:
        reader = self._reader = reader_for(rule, head, self._context.limits.body_size)
        attempt.word_refusal = reader.refusal
        decoded = self._allowance(who)
        while (data := await body.hold()) and not reader.feed(data):
            decoded.resize(len(reader.body))
        decoded.resize(len(reader.body))
        if reader.is_quick():
            operations = reader.finish()
        else:
            operations = await asyncio.get_running_loop().run_in_executor(_parser, reader.finish)
        decoded.resize(0)
        return operations

    async def refused(self) -> None:
        """git reads no answer until it has sent its whole pack."""
        if self._held and isinstance(self._reader, GitReader):
            with suppress(Refusal, Disconnected):
                await self._held.discard()

    def prepare(self, grant: Grant, outgoing: RequestHead) -> None:
        """Choose what is done to the response. Call it once the credential has been fetched."""
        scope, request = grant.who.scope(self._gate.policy, grant.request), grant.request
        credentials = {
            rule.credential
            for group in scope.allow_index.covering(request.host)
            for rule in group.rules
            if rule.credential
        }
        for credential in credentials:
            for secret in self._gate.secrets.known(credential.source):
                self.mask(credential, secret)
        if isinstance(self._reader, McpReader) and self._reader.may_list_tools:
            self._permits_tool = lambda name: judge_name(scope, _calling(request, name), time.time()).passes
            self._listing = self._allowance(grant.who)
        if self._masked or self._permits_tool:
            # A compressed response is decoded all the same, but a range of one could not be.
            others = _without(outgoing.headers, b"accept-encoding")
            outgoing.set_headers([*others, (b"Accept-Encoding", b"identity")])

    def mask(self, credential: Credential, secret: bytes) -> None:
        self._masked |= {secret, as_sent(credential, secret)}

    def response(self, request: RequestHead, head: ResponseHead, body: Body) -> tuple[ResponseHead, Body]:
        """Raises Refusal."""
        if not (self._masked or self._permits_tool):
            return head, body
        in_messages = head.status == 101 or head.media_type.startswith(_MESSAGE_STREAMS)
        masker = Masker(self._masked, waits=not in_messages)

        def masked(headers: Headers) -> Headers:
            return [(masker.mask(name), masker.mask(value)) for name, value in headers]

        shown = ResponseHead(head.version, masked(head.headers), head.status, masker.mask(head.phrase))
        if head.has_no_body(request.method) and head.status != 101:
            return shown, body
        try:
            decoder = _decoder(head)
        except BadCoding as error:
            raise unreadable_response(str(error)) from None
        filters: list[Filter] = [masker]
        if self._permits_tool:
            tools = ToolListFilter(self._permits_tool, events=head.media_type == b"text/event-stream")
            filters.insert(0, _Bounded(tools, self._listing, self._context.limits.body_size))
        size = body.size
        if decoder or self._permits_tool:
            shown.set_headers(_without(shown.headers, b"content-encoding"))
            size = UNTIL_CLOSE if size == UNTIL_CLOSE or request.version == "1.0" else UNKNOWN_SIZE
        return shown, FilteredBody(body, size, decoder or Decoder(), filters, masked)

    def close(self) -> None:
        if self._reader:
            # The parser's queue may still hold a reader whose client has left.
            self._reader.body = bytearray()
        for allowance in self._allowances:
            allowance.resize(0)

    def _allowance(self, who: Identity) -> Allowance:
        self._allowances.append(Allowance(self._context.bodies.share(who.account)))
        return self._allowances[-1]


class _Bounded:
    """A filter whose unfinished message counts as a held body."""

    def __init__(self, tools: ToolListFilter, allowance: Allowance, most: int) -> None:
        self._tools = tools
        self._allowance = allowance
        self._most = most
        self.flush = tools.flush

    def feed(self, chunk: bytes) -> bytes:
        passed = self._tools.feed(chunk)
        if len(self._tools.held) > self._most:
            raise unreadable_response("a message is longer than the limit body_size")
        self._allowance.resize(len(self._tools.held))
        return passed


def _watched(head: RequestHead, body: Body, secrets: SecretSet, allowance: Allowance) -> Body:
    """Raises Refusal if the head holds a secret."""
    refuse_if_found(
        secrets.find(b"%b %b\0%b" % (head.method.encode(), head.target, header_text(head.headers)))
    )
    decoder = None
    with suppress(BadCoding):
        decoder = _decoder(head)
    return WatchedBody(body, secrets, decoder, allowance, waits=not head.is_grpc) if body.size else body


def _decoder(head: Head) -> Decoder | None:
    """None if the body is not compressed. Raises BadCoding."""
    codings = [coding for coding in head.tokens(b"content-encoding") if coding not in (b"", b"identity")]
    if not codings:
        return None
    decoder = decoder_for(b",".join(codings).decode("latin-1"))
    decoder.concatenated = True
    return decoder


def _calling(request: Request, tool: str) -> Request:
    return replace(request, operations=(Operation(Action.TOOL, tool),))


def _without(headers: Headers, name: bytes) -> Headers:
    return [header for header in headers if header[0].lower() != name]
