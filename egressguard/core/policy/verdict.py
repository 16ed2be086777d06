"""The result of the decision."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from egressguard.core.policy.addresses import AddressClass
from egressguard.core.policy.hosts import Address
from egressguard.core.policy.operations import OperationRule
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.rules import DenyRule, Rule


class Need(Enum):
    """What the decision must be told before it is final."""

    # A person's answer. Without an approval, the refusal stands.
    APPROVAL = auto()
    # A person's answer about this one request, under `ask: true`. Without a yes, the refusal stands.
    RELEASE = auto()
    # What the request holds and would do.
    BODY = auto()
    # When the release of a package was made.
    DATE = auto()
    # What the name resolves to.
    ADDRESSES = auto()


class Verdict(NamedTuple):
    """With no arguments, it is the refusal for an internal error."""

    decision: Decision = Decision.DENY
    reason: Reason | None = Reason.INTERNAL_ERROR
    # The entry that decided, for the log.
    rule: Rule | DenyRule | None = None
    # The entries that could allow the request. Once the addresses are judged, only the one that does is left.
    # There are none for a destination that only report mode lets through.
    matching_rules: Sequence[Rule] = ()
    # The addresses that passed or, in a refusal, those that did not.
    addresses: Sequence[Address] = ()
    address_class: AddressClass | None = None
    # The rules that judge what the request does. They are all for one protocol.
    read_for: Sequence[OperationRule] = ()
    # Which operation was refused.
    detail: str | None = None
    # None if the verdict is final.
    need: Need | None = None

    @property
    def passes(self) -> bool:
        """Whether nothing that is known so far refuses the request."""
        return self.decision is Decision.ALLOW or self.decision is Decision.WOULD_DENY

    @property
    def allowing_rule(self) -> Rule | None:
        return self.matching_rules[0] if self.matching_rules else None

    def overruled(self, decision: Decision, reason: Reason) -> "Verdict":
        """The same findings, with another outcome, which is final."""
        if decision is self.decision and reason is self.reason and not self.need:
            return self
        return self._replace(decision=decision, reason=reason, need=None)
