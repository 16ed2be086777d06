"""The gate: the only code that makes a `Grant`, without which nothing is dialled.

`admit` is a loop round `decide`. Each turn identifies the caller and decides afresh, by the policy in force.
While the verdict needs something, the gate supplies it and goes round again. So a change of policy during any
wait is seen, and there is no wait between the last decision and the grant.

Any error on the way is a refusal. While a grant is in use, `recheck` decides again whenever the policy
changes, or the grant's entry or token expires.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence

from egressguard.core.features import Features, Inspection, Names
from egressguard.core.grant import Grant, Transfer
from egressguard.core.net.stream import Disconnected
from egressguard.core.net.tasks import drop_tracebacks
from egressguard.core.policy.addresses import Machine
from egressguard.core.policy.by_address import judge_literal
from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.hosts import Address
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.model import Policy
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import ECHOING_METHODS, Content, Request
from egressguard.core.policy.rules import ApprovedRule
from egressguard.core.policy.signers import TokenHosts
from egressguard.core.policy.verdict import Need, Verdict
from egressguard.core.resolver import LookupFailed
from egressguard.core.settings import Upstream
from egressguard.core.wire.attempt import Attempt, RecordedRefusal, Refusal, TokenRefused
from egressguard.core.wire.refusals import lasting, not_own_user

logger = logging.getLogger(__name__)


class _Denied(Refusal):
    """A refusal by the policy. Its verdict has the entry and the addresses, for the record."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.reason or Reason.INTERNAL_ERROR, verdict.detail)
        self.verdict = verdict


class Gate:
    def __init__(
        self,
        policy: Policy,
        resolver: Names,
        clock: Callable[[], float],
        upstream: Upstream,
        features: Features,
    ) -> None:
        # A reload replaces it, and then calls `recheck` for each transfer.
        self.policy = policy
        self.resolver = resolver
        self.features = features
        self.machine = Machine()
        # From `Sandbox.restrict`. A request must be covered by each, whatever the policy or a person says.
        self.restrictions: list[TokenHosts] = []
        # Oldest first.
        self.transfers: dict[Transfer, None] = {}
        self._clock = clock
        self._upstream = upstream

    async def admit(
        self, attempt: Attempt, tunnel: Transfer | None = None, inspection: Inspection | None = None
    ) -> Grant:
        """Raises RecordedRefusal or Disconnected.

        A request inside a `tunnel` is judged against the address that the tunnel is connected to.
        """
        features, verdict = self.features, None
        addresses = tunnel.addresses if tunnel else None
        may_ask = features.questions is not None and not (tunnel or attempt.deferred_refusal)
        unread = inspection is not None
        try:
            request = _destination(attempt)
            if features.tripwire:
                self.identify(attempt)
                await features.tripwire.check_name(request.host)
            while True:
                identity = self.identify(attempt)
                may_ask = may_ask and not identity.probes
                resolved = self._cached_addresses(attempt, request) if addresses is None else addresses
                verdict = self._decide(attempt, identity, resolved, may_ask, unread)
                if not verdict.passes and verdict.need is None:
                    raise _Denied(verdict)
                if attempt.deferred_refusal:
                    raise attempt.deferred_refusal
                features.connections.assign(attempt.caller, identity)

                # Only the first turn may ask a person. A later question could outlast a change of the secrets
                # that the body has already been searched for.
                may_ask = False
                if verdict.need is Need.APPROVAL and features.questions:
                    if inspection:
                        await inspection.search_head(identity)
                    await features.questions.ask(attempt, identity)
                    # A person takes time, in which the secrets may have changed.
                    if features.tripwire:
                        await features.tripwire.check_name(request.host)
                elif verdict.need is Need.BODY and inspection:
                    await self._inspect(attempt, identity, verdict, tunnel, inspection)
                    unread = False
                elif verdict.need is Need.RELEASE and inspection and features.questions:
                    shown = await inspection.show(verdict)
                    request.approved = await features.questions.ask_about(shown, attempt, identity)
                    # Search again even if nobody approved. A reload during the wait may have both added a
                    # secret and allowed the request.
                    if features.tripwire:
                        await features.tripwire.check_name(request.host)
                        await inspection.search_again()
                elif verdict.need is Need.DATE and inspection:
                    request.release_date = await inspection.find_date(identity, verdict)
                elif verdict.need is Need.ADDRESSES:
                    addresses = await self._look_up(attempt, identity, verdict)
                else:
                    grant = self._grant(attempt, identity, verdict)
                    if tunnel and grant.budget:
                        tunnel.count_with_first(attempt)
                    if not (grant.budget and (renewal := grant.budget.admit(attempt))):
                        self.record(attempt, identity.client, verdict)
                        return grant
                    await renewal
        except Disconnected:
            raise
        except Exception as error:
            raise self.refuse(attempt, error, verdict) from None

    def identify(self, attempt: Attempt) -> Identity:
        """Raises Refusal."""
        try:
            identity = self.features.identities.of(self.policy, attempt.caller.source, attempt.token)
        except Refusal as refusal:
            raise _Denied(self._denial(attempt.request, refusal.reason, refusal.detail)) from None
        attempt.sandbox, attempt.is_probe = identity.sandbox, identity.probes
        attempt.verified = identity.verified
        return identity

    def _denial(self, request: Request | None, reason: Reason, detail: str | None) -> Verdict:
        """A refusal that does not come from the policy's entries."""
        verdict = Verdict(Decision.DENY, reason, detail=detail)
        if request and not isinstance(request.host, str):
            # An attempt on the metadata address must show as one, whoever made it.
            return judge_literal(self.policy.top, request, verdict, self.machine)
        return verdict

    def _decide(
        self,
        attempt: Attempt,
        identity: Identity,
        addresses: Sequence[Address] | None,
        may_ask: bool = False,
        unread: bool = False,
        content: Content = Content.UNKNOWN,
    ) -> Verdict:
        request, questions = _destination(attempt), self.features.questions
        for hosts in self.restrictions:
            if not hosts.cover(request.host, request.port):
                return self._denial(request, Reason.HOST_NOT_ALLOWED, "the sandbox has been restricted")
        approval = questions.approval_of(attempt, identity) if questions else None
        parent_resolves = self._upstream.parent_resolves(request.host)
        known = Known(
            self.machine,
            addresses,
            parent_resolves,
            approval,
            may_ask,
            unread,
            content,
            questions is not None,
        )
        return decide(identity.scope(self.policy, request), request, self._clock(), known)

    def _cached_addresses(self, attempt: Attempt, request: Request) -> Sequence[Address] | None:
        """The addresses from the hosts file or the cache, if it has any. No query is sent."""
        host = request.host
        if not isinstance(host, str) or attempt.deferred_refusal or self._upstream.parent_resolves(host):
            return None
        return self.resolver.known(host) or None

    async def _inspect(
        self,
        attempt: Attempt,
        identity: Identity,
        verdict: Verdict,
        tunnel: Transfer | None,
        inspection: Inspection,
    ) -> None:
        """The limits are checked first, since that is cheap and reading a body is not."""
        inspection.prepare(identity, verdict)
        if budget := self.features.budgets.of(self.policy, identity, verdict.rule):
            if tunnel:
                tunnel.count_with_first(attempt)
            while renewal := budget.admit(attempt):
                await renewal
        await inspection.read()

    async def _look_up(self, attempt: Attempt, identity: Identity, verdict: Verdict) -> Sequence[Address]:
        """The only way to a DNS query for a sandbox's name. `verdict` has passed that name."""
        name = _destination(attempt).host
        if not isinstance(name, str):
            raise ValueError("an address needs no look-up")
        parent_resolves = self._upstream.parent_resolves(name)
        if not parent_resolves and self.resolver.known(name) == ():
            raise LookupFailed.no_address()
        # The name is about to leave, in a query or to the parent, and it can carry data. So the log must
        # be working, and the name is charged like an upload.
        if not self.features.log.writable:
            raise Refusal(Reason.LOG_UNAVAILABLE)
        if budget := self.features.budgets.of(self.policy, identity, verdict.rule):
            await budget.admit_lookup(attempt, name)
            self.recheck_waiting(attempt)
        if parent_resolves:
            return ()
        entry = verdict.rule.label if verdict.rule else ""
        try:
            return await asyncio.shield(self.resolver.look_up(name, entry, identity.account))
        except asyncio.CancelledError:
            # The name has left, so it goes into the log although nobody waits for the answer.
            self.refuse(attempt, LookupFailed("the connection ended during the look-up"), verdict)
            raise

    def _grant(self, attempt: Attempt, identity: Identity, verdict: Verdict) -> Grant:
        """Raises Refusal, unless `verdict` is final and passes."""
        if not verdict.passes:
            raise _Denied(verdict)
        if verdict.need is Need.DATE:
            # A reload has added `min_age` for a download that is under way.
            raise Refusal(Reason.OPERATION_NOT_ALLOWED)
        if verdict.need:
            raise ValueError(f"the decision still needs {verdict.need}")
        request = _destination(attempt)
        parent = self._upstream.parent_for(request.host, verdict.addresses)
        budget = self.features.budgets.of(self.policy, identity, verdict.rule)
        grant = Grant(attempt, identity, request, verdict, parent, budget)
        # The next two checks depend on how the guard was started, which `decide` does not know.
        may_use_credentials = attempt.caller.may_use_credentials
        if may_use_credentials and grant.sends_credential and not may_use_credentials():
            raise not_own_user()
        if grant.sends_parent_login and request.method.upper() in ECHOING_METHODS:
            raise Refusal(Reason.METHOD_NOT_ALLOWED, "its answer would hold the upstream proxy's login")
        return grant

    def record(self, attempt: Attempt, client: str, verdict: Verdict, cause: Refusal | None = None) -> None:
        """Nothing passes without its record. Raises RecordedRefusal if that cannot be written."""
        if not self.features.log.decision(attempt, client, verdict, self.policy.sha256, cause):
            raise RecordedRefusal(attempt, Refusal(Reason.LOG_UNAVAILABLE))

    def refuse(self, attempt: Attempt, error: Exception, verdict: Verdict | None = None) -> RecordedRefusal:
        """Record any error as a refusal, once. It never raises, whatever else is broken."""
        if isinstance(error, RecordedRefusal):
            return error
        refusal = _as_refusal(error)
        drop_tracebacks(error)
        try:
            verdict = error.verdict if isinstance(error, _Denied) else verdict or Verdict()
            verdict = verdict.overruled(refusal.reason.decision, refusal.reason)
            identity = self._identity_for_record(attempt)
            client, attempt.sandbox = (identity.client, identity.sandbox) if identity else (None, None)
            attempt.is_probe = identity is not None and identity.probes
            attempt.verified = identity.verified if identity else None
            if not self.features.log.decision(attempt, client, verdict, self.policy.sha256, refusal):
                refusal = Refusal(Reason.LOG_UNAVAILABLE)
        except Exception:
            logger.exception("a refusal could not be recorded")
            refusal = Refusal(Reason.INTERNAL_ERROR)
        return RecordedRefusal(attempt, refusal)

    def _identity_for_record(self, attempt: Attempt) -> Identity | None:
        """Whom a refusal's record names: the token's owner if that is known, or else the connection's."""
        try:
            return self.features.identities.of(self.policy, attempt.caller.source, attempt.token)
        except Refusal as refusal:
            signed = refusal.identity if isinstance(refusal, TokenRefused) else None
            return signed or self.features.connections.identity(attempt.caller, self.policy)

    def open(self, grant: Grant, on_revoke: Callable[[RecordedRefusal], None]) -> Transfer:
        """Call it straight after `admit`, with no wait between, so that no change of policy is missed."""
        transfer = Transfer(grant, on_revoke)
        self.transfers[transfer] = None
        return transfer

    def close(self, transfer: Transfer) -> None:
        if transfer in self.transfers:
            del self.transfers[transfer]
            # The callback's owner holds the transfer, and a cycle would wait for the garbage collector.
            transfer.on_revoke = _ignore
            # A request in a tunnel has its bytes counted with the tunnel's.
            if transfer.connected and not transfer.grant.attempt.in_tunnel:
                self.features.log.close(transfer)

    def recheck(self, transfer: Transfer) -> None:
        """Decide on an open transfer by the policy now in force, and revoke it if that forbids it."""
        if transfer not in self.transfers or transfer.revoked:
            return
        old = transfer.grant
        try:
            identity = self.identify(old.attempt)
            verdict = self._decide(old.attempt, identity, transfer.addresses, content=transfer.content)
            grant = self._grant(old.attempt, identity, verdict)
            # A dial that is under way could still reach an address that no longer passes.
            if len(grant.addresses) < len(transfer.addresses):
                raise Refusal(Reason.ADDRESS_NOT_ALLOWED)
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

    def recheck_waiting(self, attempt: Attempt) -> None:
        """For a request that has no grant yet. Raises Refusal if the policy now in force forbids it."""
        verdict = self._decide(attempt, self.identify(attempt), None, unread=True)
        if not verdict.passes:
            raise _Denied(verdict)

    def still_needs_approval(self, attempt: Attempt, client: str, need: Need) -> bool:
        """Whether a request that waits for a person's answer as `client` has reason to go on waiting."""
        try:
            identity = self.identify(attempt)
        except Refusal:
            return False
        return identity.client == client and self._decide(attempt, identity, None, True).need is need


def _destination(attempt: Attempt) -> Request:
    if attempt.request is None:
        raise ValueError("the attempt has no destination")
    return attempt.request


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
