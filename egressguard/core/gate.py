"""The gate: the only code that says yes.

`admit` takes an attempt through these steps, in order, and skips none:

1. Identify the client and, by a signed token, its sandbox. Then search the name for the policy's secrets.
2. Judge the name, the port and the request. A name that is refused here is never looked up.
   Under --ask, an unlisted one first waits for a person, whose approval counts like an entry.
3. If the policy looks into requests, check the rate and upload limits now, since that is cheap. Only then
   search the request for secrets and read its operations, and judge it again with those.
4. Resolve the name.
5. Judge each address. What passes becomes a `Grant`.
6. Check the rate and upload limits, and write the record.

Any error on the way is a refusal. While a grant is in use, `recheck` judges it again whenever the policy
changes or its entry or token expires.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, cast

from egressguard.asking.approvals import ApprovedRule, Subject, subject_of
from egressguard.asking.questions import Holder
from egressguard.config.settings import Settings
from egressguard.core.grant import Grant, Transfer
from egressguard.core.net.stream import Disconnected, Idle
from egressguard.core.net.tasks import drop_tracebacks
from egressguard.core.policy.addresses import Machine
from egressguard.core.policy.decision import (
    ECHOING_METHODS,
    Request,
    Verdict,
    judge_addresses,
    judge_literal,
    judge_name,
    judge_unresolved,
)
from egressguard.core.policy.hosts import Address, Hostname
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.model import Policy
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.rules import Rule
from egressguard.core.resolver import LookupFailed, Resolver
from egressguard.core.wire.attempt import Attempt, RecordedRefusal, Refusal, invalid
from egressguard.core.wire.opening import Content
from egressguard.core.wire.refusals import lasting, not_own_user
from egressguard.decrypt.secrets.search import SecretSet
from egressguard.decrypt.secrets.store import SecretStore
from egressguard.decrypt.secrets.tripwire import Tripwire
from egressguard.limits.budgets import Budgets
from egressguard.limits.connections import ConnectionLimits
from egressguard.log.recorder import Recorder
from egressguard.tokens.identities import Identities, TokenRefused

logger = logging.getLogger(__name__)


class _Denied(Refusal):
    """A refusal by the policy. Its verdict has the entry and the addresses, for the record."""

    def __init__(self, verdict: Verdict, subject: Subject | None = None) -> None:
        super().__init__(verdict.reason or Reason.INTERNAL_ERROR, verdict.detail)
        self.verdict = verdict
        self.subject = subject


class Inspector(Protocol):
    """Looks into an HTTP request for the gate."""

    def prepare(self, identity: Identity, verdict: Verdict) -> None:
        """Choose how the request will be read, which also decides how a refusal is worded."""

    async def read(self, secrets: SecretSet | None) -> None:
        """Search it for `secrets` and fill in its operations. Raises Refusal or Disconnected."""


class Gate:
    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        recorder: Recorder,
        secrets: SecretStore,
        identities: Identities,
        budgets: Budgets,
        connections: ConnectionLimits,
        questions: Holder | None,
    ) -> None:
        self.settings = settings
        self.secrets = secrets
        self.identities = identities
        self.budgets = budgets
        self.machine = Machine()
        self.recorder = recorder
        self.connections = connections
        self.resolver = Resolver(
            settings.dns, settings.limits.dns_timeout, recorder.metrics.dns_seconds.observe
        )
        # In order of age.
        self.transfers: dict[Transfer, None] = {}
        self.questions = questions
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        self.policy = policy
        self.tripwire = self.recorder.tripwire = (
            Tripwire(policy.secrets, self.secrets, self.settings.upstream_proxy)
            if policy.searches_requests
            else None
        )

    @property
    def inspects(self) -> bool:
        """Under --ask, a reload may add `secrets` while a request waits."""
        return self.tripwire is not None or self.policy.reads_requests or self.questions is not None

    async def admit(
        self, attempt: Attempt, tunnel: Transfer | None = None, inspector: Inspector | None = None
    ) -> Grant:
        """Raises RecordedRefusal or Disconnected. A request in a `tunnel` is judged at its address."""
        verdict = secrets = None
        try:
            if self.tripwire and attempt.request:
                self.identify(attempt)
                secrets = await self.tripwire.watched_at(attempt.request.host)
                if source := secrets.find_in_name(str(attempt.request.host)):
                    raise Refusal(Reason.SECRET_IN_REQUEST, source)
            if (
                self.questions
                and not (tunnel or attempt.deferred_refusal)
                and (subject := self.to_ask(attempt))
            ):
                self.connections.assign(attempt.caller, self.identify(attempt))
                await self.questions.hold(subject, attempt)
                # A person takes time, in which the secrets may have changed.
                secrets = await self.tripwire.watched_at(subject.host) if self.tripwire else None
            identity, request, verdict = self._judge_name(attempt, unread=inspector is not None)
            if attempt.deferred_refusal:
                raise attempt.deferred_refusal
            self.connections.assign(attempt.caller, identity)
            if inspector:
                inspector.prepare(identity, verdict)
                await self._check_limits(attempt, tunnel, identity, verdict)
                await self._inspect(attempt, tunnel, inspector, secrets, verdict)
                identity, request, verdict = self._judge_name(attempt)
            addresses = tunnel.addresses if tunnel else self._known_addresses(request)
            if addresses is None:
                addresses = await self._look_up(attempt, identity, request, verdict)
                # The policy may have changed meanwhile.
                identity, request, verdict = self._judge_name(attempt)
            grant = self._judge_addresses(attempt, identity, request, verdict, addresses)
            verdict = grant.verdict
            if tunnel and grant.budget:
                tunnel.pay_for_first(attempt)
            while grant.budget and (renewal := grant.budget.admit(attempt)):
                await renewal
                # The policy may also have changed while we waited for the store.
                grant = self._judge(attempt, addresses)
                verdict = grant.verdict
            self.record(attempt, grant.client, verdict)
        except Disconnected:
            raise
        except Exception as error:
            raise self.refuse(attempt, error, verdict) from None
        return grant

    async def _check_limits(
        self, attempt: Attempt, tunnel: Transfer | None, identity: Identity, verdict: Verdict
    ) -> None:
        """The request counts against a rate limit even if what it holds is then refused."""
        if budget := self.budgets.of(self.policy, identity, verdict.rule):
            if tunnel:
                tunnel.pay_for_first(attempt)
            while renewal := budget.admit(attempt):
                await renewal

    async def _inspect(
        self,
        attempt: Attempt,
        tunnel: Transfer | None,
        inspector: Inspector,
        secrets: SecretSet | None,
        verdict: Verdict,
    ) -> None:
        try:
            await inspector.read(secrets)
        except (Disconnected, asyncio.CancelledError) as error:
            # Work was done for it, so it gets a record. A timeout and a revocation make their own.
            if not (isinstance(error, Idle) or (tunnel and tunnel.revoked)):
                self.refuse(attempt, invalid("the client left before it was judged"), verdict)
            raise

    def recheck_unread(self, attempt: Attempt) -> None:
        """For a request that is still being inspected. Raises Refusal if the policy now forbids it."""
        self._judge_name(attempt, unread=True)

    def identify(self, attempt: Attempt) -> Identity:
        """Raises Refusal."""
        try:
            identity = self.identities.of(self.policy, attempt.caller.source, attempt.token)
        except Refusal as refusal:
            verdict = Verdict(Decision.DENY, refusal.reason, detail=refusal.detail)
            if attempt.request and not isinstance(attempt.request.host, str):
                # An attempt on the metadata address must show as one, whoever made it.
                verdict = judge_literal(self.policy.top, attempt.request, verdict, self.machine)
            raise _Denied(verdict) from None
        attempt.sandbox = identity.sandbox
        return identity

    def to_ask(self, attempt: Attempt) -> Subject | None:
        """The question whose yes would overrule the attempt's refusal, if there is one."""
        try:
            self._judge_name(attempt)
        except _Denied as denied:
            return denied.subject
        return None

    def _judge_name(self, attempt: Attempt, *, unread: bool = False) -> tuple[Identity, Request, Verdict]:
        """All that needs no look-up. For a bare address, that is everything.

        With `unread`, the request's operations are left out. No grant may be made from that verdict.
        """
        identity, request = self.identify(attempt), attempt.request
        if request is None:
            raise ValueError("the attempt has no destination")
        if unread:
            request = replace(request, operations=(), read_as=None, judged_by=None)
        scope, now, subject = identity.scope(self.policy, request), time.time(), None
        verdict = judge_name(scope, request, now)
        if self.questions and (
            subject := subject_of(attempt.sandbox_as(identity.client), scope, request, verdict)
        ):
            verdict = self.questions.approvals.judge(subject, attempt, verdict, now)
        if not isinstance(request.host, str):
            verdict = judge_literal(scope, request, verdict, self.machine)
        if not verdict.passes:
            raise _Denied(verdict, subject)
        return identity, request, verdict

    def _known_addresses(self, request: Request) -> Sequence[Address] | None:
        """None if the name must leave this machine to be resolved."""
        host = request.host
        if not isinstance(host, str):
            return (host,)
        return None if self.settings.parent_resolves(host) else self.resolver.known(host)

    async def _look_up(
        self, attempt: Attempt, identity: Identity, request: Request, verdict: Verdict
    ) -> Sequence[Address]:
        name = cast(Hostname, request.host)
        # The name is about to leave, in a query or to the parent, and it can carry data. So the log must
        # be working, and the name is charged like an upload.
        if not self.recorder.log.writable:
            raise Refusal(Reason.LOG_UNAVAILABLE)
        if budget := self.budgets.of(self.policy, identity, verdict.rule):
            await budget.admit_lookup(attempt, name)
            # The policy may have changed, or the token expired, while we waited for the store.
            self._judge_name(attempt)
        if self.settings.parent_resolves(name):
            return ()
        entry = verdict.rule.label if verdict.rule else ""
        try:
            return await asyncio.shield(self.resolver.look_up(name, entry, identity.account))
        except asyncio.CancelledError:
            # The name has left, so it goes into the log although nobody waits for the answer.
            self.refuse(attempt, LookupFailed("the connection ended during the look-up"), verdict)
            raise

    def _judge(self, attempt: Attempt, addresses: Sequence[Address]) -> Grant:
        """The whole decision, by the policy in force now. Raises Refusal."""
        identity, request, verdict = self._judge_name(attempt)
        return self._judge_addresses(attempt, identity, request, verdict, addresses)

    def _judge_addresses(
        self,
        attempt: Attempt,
        identity: Identity,
        request: Request,
        verdict: Verdict,
        addresses: Sequence[Address],
    ) -> Grant:
        """Call it straight after `_judge_name`, with no wait between. Raises Refusal."""
        if isinstance(request.host, str):
            if self.settings.parent_resolves(request.host):
                verdict = judge_unresolved(verdict)
            else:
                verdict = judge_addresses(
                    identity.scope(self.policy, request), request, verdict, addresses, self.machine
                )
        if not verdict.passes:
            raise _Denied(verdict)
        rule: Rule | None = verdict.matching_rules[0] if verdict.matching_rules else None
        # A tunnel gets no credential. Each request inside it is judged here in its turn.
        if rule and rule.credential and request.path is not None:
            check = attempt.caller.may_use_credentials
            if check and not check():
                raise not_own_user()
        passed = tuple(verdict.addresses)
        parent = self.settings.parent_for(request.host, passed)
        budget = self.budgets.of(self.policy, identity, verdict.rule)
        grant = Grant(attempt, identity, request, verdict, rule, passed, parent, budget)
        if grant.sends_parent_login and request.method.upper() in ECHOING_METHODS:
            raise Refusal(Reason.METHOD_NOT_ALLOWED, "its answer would hold the upstream proxy's login")
        return grant

    def record(self, attempt: Attempt, client: str, verdict: Verdict, cause: Refusal | None = None) -> None:
        """Nothing passes without its record. Raises RecordedRefusal if that cannot be written."""
        if not self.recorder.decision(attempt, client, verdict, self.policy.sha256, cause):
            raise RecordedRefusal(attempt, Refusal(Reason.LOG_UNAVAILABLE))

    def refuse(self, attempt: Attempt, error: Exception, verdict: Verdict | None = None) -> RecordedRefusal:
        """Record any error as a no, once. Never raises: whatever else is broken, the client is refused."""
        if isinstance(error, RecordedRefusal):
            return error
        refusal = _as_refusal(error)
        drop_tracebacks(error)
        try:
            verdict = error.verdict if isinstance(error, _Denied) else verdict or Verdict()
            verdict = verdict.overruled(refusal.reason.decision, refusal.reason)
            identity = self._whose(attempt)
            client, attempt.sandbox = (identity.client, identity.sandbox) if identity else (None, None)
            if not self.recorder.decision(attempt, client, verdict, self.policy.sha256, refusal):
                refusal = Refusal(Reason.LOG_UNAVAILABLE)
        except Exception:
            logger.exception("a refusal could not be recorded")
            refusal = Refusal(Reason.INTERNAL_ERROR)
        return RecordedRefusal(attempt, refusal)

    def _whose(self, attempt: Attempt) -> Identity | None:
        """For a refusal's record: the token's holder or, with a wrong token, the connection's."""
        try:
            return self.identities.of(self.policy, attempt.caller.source, attempt.token)
        except Refusal as refusal:
            signed = refusal.identity if isinstance(refusal, TokenRefused) else None
            return signed or self.connections.identity(attempt.caller, self.policy)

    def open(self, grant: Grant, on_revoke: Callable[[RecordedRefusal], None]) -> Transfer:
        """Call it straight after `admit`, with no wait between, so that no change of policy is missed."""
        transfer = Transfer(grant, on_revoke)
        self.transfers[transfer] = None
        return transfer

    def recheck(self, transfer: Transfer) -> None:
        """Judge an open transfer by the policy now in force, and revoke it if that forbids it."""
        if transfer not in self.transfers or transfer.revoked:
            return
        old = transfer.grant
        try:
            grant = self._judge(old.attempt, transfer.addresses)
            # A dial that is under way could still reach an address that no longer passes.
            if len(grant.addresses) < len(transfer.addresses):
                raise Refusal(Reason.ADDRESS_NOT_ALLOWED)
            unread = transfer.content in (Content.TLS, Content.RAW)
            if (unread and grant.rule and grant.rule.decrypts) or (
                transfer.content is Content.RAW and not grant.allows_raw_bytes
            ):
                raise Refusal(Reason.PROTOCOL_NOT_ALLOWED)
            transfer.grant = grant
        except Exception as error:
            if isinstance(error, Refusal) and not (old.identity.sandbox and error.detail):
                error.detail = (
                    "the approval ended, or the policy changed"
                    if isinstance(old.rule, ApprovedRule)
                    else "the policy changed, or the entry expired"
                )
            transfer.revoked = self.refuse(old.attempt, error, old.verdict)
            transfer.on_revoke(transfer.revoked)

    def close(self, transfer: Transfer) -> None:
        if transfer in self.transfers:
            del self.transfers[transfer]
            # The callback's owner holds the transfer, and a cycle would wait for the garbage collector.
            transfer.on_revoke = _ignore
            # A request in a tunnel has its bytes counted with the tunnel's.
            if transfer.connected and not transfer.grant.attempt.in_tunnel:
                self.recorder.close(transfer)


def _ignore(_refusal: RecordedRefusal) -> None:
    """A transfer that is closed has nothing left to revoke."""


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, LookupFailed):
        advice = lasting("Check the name, or the guard's --dns.") if error.lasting else None
        return Refusal(Reason.DNS_FAILURE, str(error), 504 if error.timed_out else 502, advice)
    logger.error("internal error: the request was refused", exc_info=error)
    return Refusal(Reason.INTERNAL_ERROR)
