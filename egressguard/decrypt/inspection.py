"""Looking into a request for the gate: searching it for secrets, and reading what it would do.

The gate asks for this only once the request has passed its cheap checks, and before it makes a grant. So a
refused request gets no connection and no credential. All of it runs through the request's `Work`.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from egressguard.core.features import HeldRequest
from egressguard.core.grant import Transfer
from egressguard.core.net.departures import departed
from egressguard.core.net.stream import Disconnected, Idle
from egressguard.core.policy.by_name import first_refused
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.operations import Operation
from egressguard.core.policy.packages import package_rules
from egressguard.core.policy.request import Request
from egressguard.core.policy.verdict import Verdict
from egressguard.core.proxy.channel import Body, Client
from egressguard.core.proxy.context import Context
from egressguard.core.wire import forwarding
from egressguard.core.wire.attempt import Attempt, Refusal, invalid
from egressguard.core.wire.messages import RequestHead, ResponseHead
from egressguard.core.wire.refusals import costly_request
from egressguard.decrypt.bodies import (
    Allowance,
    EarningBody,
    HeldBody,
    WatchedBody,
    discard,
    header_text,
    refuse_if_found,
)
from egressguard.decrypt.checkpoints import with_checkpoints
from egressguard.decrypt.operations import reader_for
from egressguard.decrypt.operations.git import GitReader
from egressguard.decrypt.operations.mcp import McpReader
from egressguard.decrypt.operations.reader import Reader
from egressguard.decrypt.resources import Resources
from egressguard.decrypt.secrets.search import SecretSet
from egressguard.decrypt.showing import MOST_LISTED, MOST_READ, shown
from egressguard.decrypt.work import Work

# A body that declares no more than this is searched whole before any of it is sent.
_SEARCHED_FIRST = 1024 * 1024
# The gate judges these again, outside the `Work`, whenever the policy changes. So there must be few.
_MOST_OPERATIONS_KEPT = 8
# A client that has closed its side may be gone, or may still wait for its answer: we cannot tell. Its request
# gets this part of the usual bound on work, which is enough for an ordinary one.
_PART_AFTER_CLOSE = 1 / 30


class RequestInspection:
    def __init__(
        self,
        context: Context,
        resources: Resources,
        client: Client,
        attempt: Attempt,
        tunnel: Transfer | None,
        head: RequestHead,
        body: Body,
    ) -> None:
        # What is to be sent, once `read` has returned.
        self.body = body
        self._unread = body
        self._context = context
        self._gate = context.gate
        self._resources = resources
        self._tunnel = tunnel
        self._client = client
        self._attempt = attempt
        self._head = head
        self._account = ""
        self._verdict = Verdict()
        self._work: Work | None = None
        self._reader: Reader | None = None
        self._held: HeldBody | None = None
        self._allowances: list[Allowance] = []
        self._judged = False
        # For a question. The request itself keeps only a few.
        self._operations: tuple[Operation, ...] = ()

    @property
    def may_list_tools(self) -> bool:
        return isinstance(self._reader, McpReader) and self._reader.may_list_tools

    async def search_head(self, identity: Identity) -> None:
        if secrets := self._watched():
            work = self._work = self._resources.work_for(identity.account, costly_request)
            await self._search_head(secrets, work)

    def _watched(self) -> SecretSet | None:
        tripwire, request = self._resources.tripwire, self._attempt.request
        return tripwire.watched_at(request.host) if tripwire and request else None

    async def _search_head(self, secrets: SecretSet, work: Work) -> None:
        head = self._head
        text = b"%b %b\0%b" % (head.method.encode(), head.target, header_text(head.headers))
        refuse_if_found(await work.run(partial(secrets.find, text)))

    def prepare(self, identity: Identity, verdict: Verdict) -> None:
        self._account, self._verdict = identity.account, verdict
        if verdict.read_for:
            # As the origin will get it: `Connection: content-type` takes that header away.
            outgoing = forwarding.request_head(self._head, self.body.size, verdict.matching_rules[0])
            self._reader = reader_for(verdict.read_for[0], outgoing, self._resources.limits.body_size)
            self._attempt.format_refusal = self._reader.refusal

    async def read(self) -> None:
        await self._recording_departure(self._read(self._watched()))

    async def find_date(self, identity: Identity, verdict: Verdict) -> float:
        from egressguard.decrypt.packages.lookup import release_date

        known, rules = self._resources.dates, package_rules(verdict.read_for)
        finding = release_date(self._context, known, identity, self._attempt, self._head, rules)
        return await self._recording_departure(finding)

    async def show(self, refusal: Verdict) -> HeldRequest:
        return await self._recording_departure(self._show(refusal))

    async def search_again(self) -> None:
        if (secrets := self._watched()) and self._work:
            # What is held becomes the start of a body that is searched, and held, afresh.
            self._held = None
            await self._watch(secrets, self._work)
            await self._recording_departure(self._hold_for_question())

    async def _recording_departure[T](self, reading: Awaitable[T]) -> T:
        try:
            return await reading
        except (Disconnected, asyncio.CancelledError) as error:
            # Work was done for it, so it gets a record. A timeout and a revocation make their own.
            if not (isinstance(error, Idle) or (self._tunnel and self._tunnel.revoked)):
                self._gate.refuse(
                    self._attempt, invalid("the client left before it was judged"), self._verdict
                )
            raise

    async def _read(self, secrets: SecretSet | None) -> None:
        request, reader, size = self._attempt.request, self._reader, self.body.size
        if request is None or not (secrets or reader):
            return
        work = self._begin_work()
        if secrets:
            await self._watch(secrets, work)
        if reader:
            if not reader.is_too_long(size):
                await self._feed(reader, work)
            await work.run(partial(self._find_operations, reader, request))
        if secrets and 0 < size <= _SEARCHED_FIRST:
            held = await self._hold()
            while await held.hold():
                pass
        self._judged = True

    def _begin_work(self) -> Work:
        self._work = self._resources.work_for(self._account, costly_request, self._check_wanted)
        self.body = EarningBody(self.body, self._work)
        return self._work

    async def _watch(self, secrets: SecretSet, work: Work) -> None:
        await self._search_head(secrets, work)
        if self.body.size:
            self.body = WatchedBody(self._head, self.body, secrets, work, self._allowance())

    async def _show(self, refusal: Verdict) -> HeldRequest:
        request, rule = self._attempt.request, self._verdict.allowing_rule
        if request is None:
            raise ValueError("the attempt has no destination")
        work = self._work or self._begin_work()
        body = bytes((await self._hold_for_question()).held)
        head = forwarding.request_head(self._head, self.body.size, rule)
        trailers = forwarding.request_trailers(self._unread.trailers, rule)
        window = self._allowance()
        held = await work.run(
            partial(shown, request, head, trailers, body, self._operations, refusal, window.add)
        )
        window.resize(0)
        return held

    async def _hold_for_question(self) -> HeldBody:
        """All of the body, so that none of it is chosen after the yes. Only a push's pack is left out."""
        most = self._resources.limits.body_size
        too_long = invalid(f"it cannot be held for a question: the limit body_size is {most:,} bytes", 413)
        pushes = isinstance(self._reader, GitReader) and self._head.target.endswith(b"/git-receive-pack")
        if self.body.size > most and not pushes:
            raise too_long
        held = await self._hold()
        while not (pushes and len(held.held) > MOST_READ) and await held.hold():
            if len(held.held) > most and not pushes:
                raise too_long
        return held

    async def _hold(self) -> HeldBody:
        if not self._held:
            head = self._head
            if self._expects_continue():
                await self._client.send(ResponseHead(head.version, [], 100, b"Continue"), Body())
                head.drop(b"expect")
            self.body = self._held = HeldBody(self.body, self._allowance())
        return self._held

    def _expects_continue(self) -> bool:
        head = self._head
        return head.tokens(b"expect") == [b"100-continue"] and self.body.size != 0 and head.version != "1.0"

    async def _feed(self, reader: Reader, work: Work) -> None:
        held, reader.on_growth = await self._hold(), self._allowance().resize
        while (data := await held.hold()) and not await work.run(partial(reader.feed, data)):
            pass

    def _find_operations(self, reader: Reader, request: Request) -> None:
        rules, operations = self._verdict.read_for, reader.finish()
        reader.on_growth(0)
        # A small compressed body can hold megabytes of names, and no allowance covers what is kept here.
        self._operations = operations[: MOST_LISTED + 1] if self._gate.features.questions else ()
        many = len(operations) > _MOST_OPERATIONS_KEPT
        request.operations = first_refused(rules, with_checkpoints(operations)) if many else operations
        request.read_as, request.judged_by = rules[0].key, rules if many else None

    def _check_wanted(self, work: Work) -> None:
        """Once there is a grant, a revocation ends the whole exchange."""
        if not self._judged:
            self._gate.recheck_waiting(self._attempt)
        if work.spent > work.allowed * _PART_AFTER_CLOSE and departed([self._attempt]):
            raise invalid("the client closed while it was being read")

    async def refused(self, refusal: Refusal) -> None:
        """git reads no answer until it has sent its whole pack, and shows only one that names its refs."""
        if not (isinstance(self._reader, GitReader) and refusal.status == 403) or self._expects_continue():
            return
        with suppress(Refusal, Disconnected):
            if not self._work:
                await self._read(None)
            self.close()
            await discard(self._unread)

    def close(self) -> None:
        if self._work:
            self._work.close()
        # The work refers back to this object, and that cycle would keep the bodies in memory.
        self._work, self.body, self._operations = None, self._unread, ()
        if self._held:
            self._held.forget()
            self._held = None
        if self._reader:
            self._reader.forget()
        for allowance in self._allowances:
            allowance.resize(0)

    def _allowance(self) -> Allowance:
        self._allowances.append(Allowance(self._resources.bodies.share(self._account)))
        return self._allowances[-1]
