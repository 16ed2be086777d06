"""Rewriting a response: masking credentials, and taking the tools that may not be called out of a listing.

All of it runs through the response's `Work`.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from egressguard.core.grant import Grant
from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.model import Policy, Scope
from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Request
from egressguard.core.policy.secrets import SHORTEST
from egressguard.core.policy.verdict import Need
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.messages import UNKNOWN_SIZE, UNTIL_CLOSE, Headers, RequestHead, ResponseHead
from egressguard.core.wire.refusals import costly_response, unreadable_response
from egressguard.decrypt.bodies import Allowance, EarningBody, Filter, FilteredBody
from egressguard.decrypt.codings import BadCoding, Decoder, decoder_for_all
from egressguard.decrypt.operations.mcp import ToolListFilter
from egressguard.decrypt.resources import Resources
from egressguard.decrypt.secrets.masking import Masker
from egressguard.decrypt.secrets.reading import forms_to_mask
from egressguard.decrypt.secrets.search import Scanner, SecretSet


class ResponseFiltering:
    def __init__(
        self,
        resources: Resources,
        account: str,
        credentials: set[bytes],
        login: list[bytes],
        permits_tool: Callable[[str], bool] | None,
    ) -> None:
        self._credentials = credentials
        self._login = login
        self._permits_tool = permits_tool
        self._most = resources.limits.body_size
        self._work = resources.work_for(account, costly_response)
        self._window = Allowance(resources.bodies.share(account))
        self._listing = Allowance(resources.bodies.share(account))

    def mask_too(self, secrets: set[bytes]) -> None:
        self._credentials |= secrets

    async def apply(self, request: RequestHead, head: ResponseHead, body: Body) -> tuple[ResponseHead, Body]:
        """Raises Refusal."""
        # A short password would turn up by chance in downloads, and masking it would damage them.
        login = [each for each in self._login if len(each) >= SHORTEST or head.status >= 400]
        in_messages = head.status == 101 or head.is_message_stream
        masker = Masker([*self._credentials, *login], waits=not in_messages)
        shown = await self._work.run(partial(_masked_head, masker, head))
        if head.has_no_body(request.method) and head.status != 101:
            return shown, body
        codings, filters = head.codings, list[Filter]([masker])
        if codings and not (self._credentials or self._permits_tool) and head.status < 400:
            # All plain HTTP may pass the parent. A download such as a .tar.gz must arrive as it was sent.
            with suppress(BadCoding):
                filters.insert(0, _SearchedCopy(decoder_for_all(codings, self._window.add), tuple(login)))
            codings = []
        try:
            decoder = decoder_for_all(codings, self._window.add) if codings else Decoder()
        except BadCoding as error:
            raise unreadable_response(str(error)) from None
        if self._permits_tool:
            tools = ToolListFilter(self._permits_tool, events=head.media_type == b"text/event-stream")
            filters.insert(0, _Bounded(tools, self._listing, self._most))
        size = body.size
        if codings or self._permits_tool:
            shown.drop(b"content-encoding")
            size = UNTIL_CLOSE if size == UNTIL_CLOSE or request.version == "1.0" else UNKNOWN_SIZE
        body, trailers = EarningBody(body, self._work), partial(_masked, masker)
        return shown, FilteredBody(body, size, decoder, filters, trailers, self._work)

    def close(self) -> None:
        self._work.close()
        self._window.resize(0)
        self._listing.resize(0)


def filtering_for(
    resources: Resources,
    policy: Policy,
    grant: Grant,
    outgoing: RequestHead,
    sent: set[bytes],
    lists_tools: bool,
    asks: bool,
) -> ResponseFiltering | None:
    """None if the response may pass as it is. `sent` are secrets that go with `outgoing`, and tokens."""
    request = grant.request
    scope = grant.identity.scope(policy, request)
    credentials = sent | {
        form
        for group in scope.allow_index.covering(request.host)
        for rule in group.rules
        for credential in rule.credentials
        for secret in resources.secrets.known(credential.source)
        for form in forms_to_mask(credential, secret)
    }
    login = grant.parent.secrets if grant.parent and grant.sends_parent_login else []
    if not (credentials or login or lists_tools or (grant.rule and grant.rule.for_login)):
        return None
    if credentials or lists_tools:
        # A compressed response is decoded all the same, but a range of one could not be.
        outgoing.drop(b"accept-encoding")
        outgoing.set_headers([*outgoing.headers, (b"Accept-Encoding", b"identity")])
    permits_tool = partial(_permits_tool, scope, request, asks) if lists_tools else None
    return ResponseFiltering(resources, grant.account, credentials, login, permits_tool)


def _permits_tool(scope: Scope, request: Request, asks: bool, tool: str) -> bool:
    """A tool that a person can release stays in the list, or the agent would never call it."""
    call = replace(request, operations=(Operation(Action.TOOL, tool),), judged_by=None, approved=None)
    verdict = decide(scope, call, time.time(), Known(asks=asks))
    return verdict.passes or verdict.need is Need.RELEASE


def _masked(masker: Masker, headers: Headers) -> Headers:
    return [(masker.mask(name), masker.mask(value)) for name, value in headers]


def _masked_head(masker: Masker, head: ResponseHead) -> ResponseHead:
    return ResponseHead(head.version, _masked(masker, head.headers), head.status, masker.mask(head.phrase))


@lru_cache(maxsize=1)
def _search_for(login: tuple[bytes, ...]) -> SecretSet:
    return SecretSet([("the upstream proxy's login", each) for each in login])


class _SearchedCopy:
    """A filter that passes a compressed body on as it is, and cuts it before a piece that holds the login."""

    def __init__(self, decoder: Decoder, login: tuple[bytes, ...]) -> None:
        self._decoder: Decoder | None = decoder
        self._scanner = Scanner(_search_for(login))

    def feed(self, chunk: bytes) -> bytes:
        try:
            for piece in self._decoder.feed(chunk) if self._decoder else ():
                if found := self._scanner.find(piece):
                    raise Refusal(Reason.CONNECT_FAILURE, f"its response holds {found}")
        except BadCoding:
            # A range of a compressed file, for one, cannot be decoded.
            self._decoder = None
        return chunk

    def flush(self) -> bytes:
        return b""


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
        # A whole message counts until the client has taken it, which is when the next piece is fed.
        self._allowance.resize(len(self._tools.held) + len(passed))
        return passed
