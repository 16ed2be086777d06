"""The gate: identify, judge the name, resolve, judge the addresses, record, dial. Any error is a no."""

import asyncio
import errno
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from egressguard.config.settings import Settings
from egressguard.gate.dialler import Attempt, DirectRoute, Outcome, Race
from egressguard.gate.judge import Judge, addresses_of, require
from egressguard.gate.meters import Meters
from egressguard.gate.parent import ParentRoute
from egressguard.gate.passage import Caller, Carrier, Objection, Passage, Refusal
from egressguard.gate.poller import Poller, Socket
from egressguard.gate.recorder import Recorder
from egressguard.gate.resolver import LookupFailed, Resolver
from egressguard.gate.seats import Seats
from egressguard.policy.addresses import Machine
from egressguard.policy.decision import Verdict
from egressguard.policy.hosts import Address, Host, Hostname
from egressguard.policy.identity import identify
from egressguard.policy.model import Policy
from egressguard.policy.reasons import Decision, Reason
from egressguard.policy.rules import Rule

logger = logging.getLogger(__name__)

_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)


class Gate:
    def __init__(self, settings: Settings, policy: Policy, recorder: Recorder, poller: Poller) -> None:
        self.settings = settings
        self.limits = settings.limits
        self.judge = Judge(policy, Machine(), settings.upstream_resolves)
        self.recorder = recorder
        self.poller = poller
        self.seats = Seats(self.limits)
        self.resolver = Resolver(settings.dns, self.limits.dns_timeout, recorder.metrics.dns_seconds.observe)
        # Every passage that has had a yes and is not yet closed.
        self.open: dict[Passage, None] = {}
        self._meters = Meters()
        direct = DirectRoute(poller)
        self._direct: Attempt[Address] = direct.attempt
        self._parent: Attempt[Host] | None = None
        if parent := settings.upstream_proxy:
            self._parent = ParentRoute(parent, direct, self.resolver, self.limits.connect_timeout).attempt

    @property
    def policy(self) -> Policy:
        return self.judge.policy

    def change(self, policy: Policy, machine: Machine) -> None:
        if policy is not self.judge.policy or machine != self.judge.machine:
            self.judge = Judge(policy, machine, self.settings.upstream_resolves)

    def seat(self, caller: Caller) -> None:
        """Count a new connection. Raises Objection."""
        client = identify(self.judge.policy, caller.source, None)
        caller.client = None if type(client) is Reason else client
        # Counted as `default` before its token is read, it could be locked out by `default`.
        self.seats.take(
            caller, caller.client if caller.client and not self.judge.has_tokens else caller.source
        )

    def admit(self, passage: Passage, carrier: Carrier, connection: Passage | None = None) -> None:
        """Answer through `carrier`. `connection` is an earlier passage whose socket could be used again."""
        passage.carrier = carrier
        try:
            self._admit(passage, connection)
        except Exception as error:
            self._tell(passage, error)

    def _admit(self, passage: Passage, connection: Passage | None) -> None:
        judge, request = self.judge, passage.request
        assert request
        host = request.host
        ruling = judge.precedent(passage)
        if ruling and (ruling.answer is None or self.resolver.still_answers(host, ruling.answer)):
            passage.ruling = ruling
            self._dial(passage, ruling.verdict)
            return

        verdict = judge.name(passage)
        if not verdict.passes:
            judge.remember(passage, verdict, None)
        require(passage, verdict)
        if passage.objection:
            raise passage.objection
        if connection:
            again = judge.addresses(passage, verdict, addresses_of(connection))
            if again.passes or passage.tunnel:
                self._grant(passage, again)
                passage.address, passage.connected = connection.address, True
                self._open(passage, None)
                return
        if not isinstance(host, str) or self.settings.upstream_resolves:
            self._dial(passage, judge.addresses(passage, verdict, ()))
        elif answer := self.resolver.known(host):
            verdict = judge.addresses(passage, verdict, answer)
            judge.remember(passage, verdict, answer)
            self._dial(passage, verdict)
        else:
            self._look_up(passage, host, verdict)

    def _look_up(self, passage: Passage, name: Hostname, verdict: Verdict) -> None:
        """A query carries the name out, so it needs a working log and is charged like an upload."""
        if not self.recorder.log.writable:
            raise Objection(Reason.LOG_UNAVAILABLE)
        self._attach_meter(passage)
        if passage.meter and passage.meter.take(len(name)) < len(name):
            raise Objection(Reason.UPLOAD_LIMIT_EXCEEDED)
        lookup = self.resolver.look_up(name, verdict.rule.label if verdict.rule else "")
        passage.looking_up = True
        lookup.add_done_callback(partial(self._resolved, passage))

    def _resolved(self, passage: Passage, lookup: asyncio.Future[Sequence[Address]]) -> None:
        passage.looking_up = False
        if lookup.cancelled():
            self._tell(passage, LookupFailed("the look-up was cancelled"))
            return
        try:
            answer = lookup.result()
            if passage.carrier:
                # The policy may have changed while we waited.
                self._dial(passage, self.judge.addresses(passage, self.judge.name(passage), answer))
        except Exception as error:
            self._tell(passage, error)

    def _grant(self, passage: Passage, verdict: Verdict) -> None:
        require(passage, verdict)
        assert passage.client
        if passage.caller.share != passage.client:
            self.seats.take(passage.caller, passage.client)
        self._attach_meter(passage)
        if passage.meter and passage.meter.left() < max(1, passage.declared_size):
            raise Objection(Reason.UPLOAD_LIMIT_EXCEEDED)
        self.note(passage, verdict)
        passage.started = time.monotonic()
        self.open[passage] = None

    def _attach_meter(self, passage: Passage) -> None:
        # In report mode an unlisted port has no carrying rule, but the host's limit still holds.
        rule = passage.verdict.rule if passage.verdict else None
        passage.meter = self._meters.of(passage.client or "", rule) if type(rule) is Rule else None

    def note(self, passage: Passage, verdict: Verdict) -> None:
        """Record something that is let through. Raises Objection if it cannot be written."""
        if not self.recorder.decision(passage, verdict, self.judge.policy.sha256):
            passage.refusal = _refusal(passage, Objection(Reason.LOG_UNAVAILABLE))
            raise Objection(Reason.LOG_UNAVAILABLE)

    def _dial(self, passage: Passage, verdict: Verdict) -> None:
        self._grant(passage, verdict)
        request = passage.request
        assert request
        port, timeout, done = request.port, self.limits.connect_timeout, partial(self._dialled, passage)
        race: Race[Host] | Race[Address]
        if self._parent:
            targets = (request.host,) if self.settings.upstream_resolves else verdict.addresses
            race = Race(self._parent, targets, port, timeout, done)
        else:
            race = Race(self._direct, verdict.addresses, port, timeout, done)
        passage.cancel = race.cancel
        race.start_next()

    def _dialled(self, passage: Passage, target: Host | None, outcome: Outcome) -> None:
        passage.cancel = None
        try:
            if isinstance(outcome, Exception):
                raise _dial_objection(outcome)
            passage.address, passage.connected = None if isinstance(target, str) else target, True
            self.recorder.metrics.connect_seconds.observe(time.monotonic() - passage.started)
            self._open(passage, outcome)
        except Exception as error:
            self._tell(passage, error)

    def _open(self, passage: Passage, origin: Socket | None) -> None:
        assert passage.carrier
        passage.carrier.opened(passage, origin)

    def recheck(self, passage: Passage) -> None:
        """Judge an open passage by the policy now in force, and end it if that forbids it."""
        if passage not in self.open:
            return
        try:
            self.judge.again(passage)
            self._attach_meter(passage)
        except Objection as objection:
            self._tell(passage, Objection(objection.reason, "the policy changed, or the entry expired"))
        except Exception as error:
            self._tell(passage, error)

    def _tell(self, passage: Passage, error: Exception) -> None:
        if carrier := passage.carrier:
            carrier.refused(passage, self.refuse(passage, error))

    def refuse(self, passage: Passage, error: Exception) -> Refusal:
        """Record a no, once. Never raises: whatever else is broken, the client is still refused."""
        if passage.refusal:
            return passage.refusal
        if isinstance(error, Objection):
            objection = error
        elif isinstance(error, LookupFailed):
            objection = Objection(Reason.DNS_FAILURE, str(error), 504 if error.timed_out else 502)
        else:
            logger.error("internal error: the request was refused", exc_info=error)
            objection = Objection(Reason.INTERNAL_ERROR)
        try:
            if passage.cancel:
                passage.cancel()
            passage.client = passage.client or passage.caller.client
            reason = objection.reason
            verdict = passage.verdict or Verdict()
            if verdict.reason is not reason or verdict.decision is not Decision.DENY:
                verdict = replace(verdict, decision=reason.decision, reason=reason)
            if not self.recorder.decision(passage, verdict, self.judge.policy.sha256, objection.detail):
                objection = Objection(Reason.LOG_UNAVAILABLE)
        except Exception:
            logger.exception("a refusal could not be recorded")
            objection = Objection(Reason.INTERNAL_ERROR)
        passage.refusal = _refusal(passage, objection)
        return passage.refusal

    def close(self, passage: Passage) -> None:
        """The carrier is done with a passage, whatever became of it."""
        if passage.cancel:
            passage.cancel()
        passage.carrier = passage.cancel = None
        if passage.looking_up:
            # The name has left in a query, so it must be in the log whatever became of the client.
            self.refuse(passage, LookupFailed("the connection ended during the look-up"))
        if passage in self.open:
            del self.open[passage]
            # A request in a tunnel has its bytes counted with the tunnel's.
            if passage.connected and not passage.tunnel:
                try:
                    self.recorder.close(passage, time.monotonic() - passage.started)
                except Exception:
                    logger.exception("a connection's end could not be recorded")

    def note_raw_bytes(self, passage: Passage) -> None:
        """Report mode let an unlisted destination through, and its entry would need `protocol: tcp`."""
        assert passage.verdict
        reason = Reason.PROTOCOL_NOT_ALLOWED
        self.note(passage, replace(passage.verdict, decision=Decision.WOULD_DENY, reason=reason))


def _refusal(passage: Passage, objection: Objection) -> Refusal:
    return Refusal(
        passage.id,
        objection.reason,
        objection.status,
        objection.detail,
        passage.request,
        passage.method,
        passage.wants_json,
    )


def _dial_objection(error: Exception) -> Exception:
    if isinstance(error, TimeoutError):
        return Objection(Reason.CONNECT_FAILURE, "no answer within connect_timeout", 504)
    if not isinstance(error, OSError):
        return error
    if error.errno in _OUT_OF_FILES:
        return Objection(Reason.TOO_MANY_CONNECTIONS, "the guard is out of file descriptors")
    return Objection(Reason.CONNECT_FAILURE, error.strerror)
