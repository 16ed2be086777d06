"""The policy in force, applied to a passage."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence

from egressguard.gate.passage import Content, Objection, Passage, Ruling
from egressguard.policy.addresses import Machine
from egressguard.policy.decision import Verdict, judge_addresses, judge_literal, judge_name, judge_unresolved
from egressguard.policy.hosts import Address
from egressguard.policy.identity import identify
from egressguard.policy.model import Policy
from egressguard.policy.reasons import Reason

_MOST_RULINGS = 2048


class Judge:
    """Stands for one policy on one machine. When either changes, a new judge with no rulings takes over."""

    def __init__(self, policy: Policy, machine: Machine, parent_resolves: bool) -> None:
        self.policy = policy
        self.machine = machine
        self.has_tokens = any(client.token_sha256 for client in policy.clients.values())
        self._parent_resolves = parent_resolves
        self._rulings: dict[tuple[str | None, str | None, int], Ruling] = {}
        self._next_expiry = -math.inf

    def client(self, passage: Passage) -> str:
        """Raises Objection."""
        client = identify(self.policy, passage.caller.source, passage.token)
        if type(client) is Reason:
            if passage.request and not isinstance(passage.request.host, str):
                passage.verdict = judge_literal(self.policy.top, passage.request, Verdict(), self.machine)
            raise Objection(client)
        passage.client = client
        return client

    def precedent(self, passage: Passage) -> Ruling | None:
        """The last ruling on the same CONNECT from the same client, unless an entry has expired since."""
        client, request, now = self.client(passage), passage.request, time.time()
        if now >= self._next_expiry:
            self._rulings.clear()
            expiries = (*self.policy.expiries, math.inf)
            self._next_expiry = expiries[bisect_right(expiries, now)]
        assert request
        return self._rulings.get((client, passage.asked, request.port)) if request.path is None else None

    def remember(self, passage: Passage, verdict: Verdict, answer: Sequence[Address] | None) -> None:
        """To be called after `precedent`, in the same turn of the loop."""
        request = passage.request
        if request and request.path is None:
            if len(self._rulings) >= _MOST_RULINGS:
                self._rulings.clear()
            passage.ruling = self._rulings[passage.client, passage.asked, request.port] = Ruling(
                verdict, answer
            )

    def name(self, passage: Passage) -> Verdict:
        """All that needs no look-up. For an address, that is everything."""
        request = passage.request
        assert request
        scope = self.policy.scope(self.client(passage))
        verdict = judge_name(scope, request, time.time())
        return (
            verdict if isinstance(request.host, str) else judge_literal(scope, request, verdict, self.machine)
        )

    def addresses(self, passage: Passage, verdict: Verdict, addresses: Sequence[Address]) -> Verdict:
        request = passage.request
        assert request and passage.client
        if not isinstance(request.host, str):
            return verdict
        if self._parent_resolves:
            return judge_unresolved(verdict)
        return judge_addresses(self.policy.scope(passage.client), request, verdict, addresses, self.machine)

    def again(self, passage: Passage) -> None:
        """Judge a passage that is open already. Raises Objection."""
        assert passage.verdict
        addresses = addresses_of(passage) if passage.connected else passage.verdict.addresses
        verdict = require(passage, self.addresses(passage, self.name(passage), addresses))
        # A dial that is under way could still reach an address that no longer passes.
        if len(verdict.addresses) < len(addresses):
            raise Objection(Reason.ADDRESS_NOT_ALLOWED)
        rule, content = passage.rule, passage.content
        unread = content in (Content.TLS, Content.RAW)
        if rule and ((unread and rule.decrypts) or (content is Content.RAW and not rule.raw_tcp)):
            raise Objection(Reason.PROTOCOL_NOT_ALLOWED)


def require(passage: Passage, verdict: Verdict) -> Verdict:
    """Make `verdict` the passage's own, and raise Objection unless it passes."""
    passage.verdict = verdict
    passage.rule = verdict.carriers[0] if verdict.carriers else None
    if not verdict.passes:
        raise Objection(verdict.reason or Reason.INTERNAL_ERROR)
    return verdict


def addresses_of(connected: Passage) -> Sequence[Address]:
    return () if connected.address is None else (connected.address,)
