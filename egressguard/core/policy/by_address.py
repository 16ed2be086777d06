"""The second half of the decision: which of the addresses may be dialled."""

from collections.abc import Sequence

from egressguard.core.policy.addresses import (
    AddressClass,
    Machine,
    classify,
    judged_as,
    needs_exact_entry,
)
from egressguard.core.policy.by_name import deny_rule_for
from egressguard.core.policy.hosts import Address
from egressguard.core.policy.model import Scope
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import (
    Request,
)
from egressguard.core.policy.rules import Rule
from egressguard.core.policy.verdict import Verdict


def address_class(scope: Scope, address: Address, machine: Machine) -> AddressClass:
    kind, inner = classify(address), judged_as(address)
    if inner in machine.addresses:
        return AddressClass.PRIVATE if kind is AddressClass.PUBLIC else kind
    if kind is AddressClass.PUBLIC or needs_exact_entry(address):
        return kind
    return AddressClass.PUBLIC if any(inner in network for network in scope.treat_as_public) else kind


def judge_addresses(
    scope: Scope, request: Request, verdict: Verdict, addresses: Sequence[Address], machine: Machine
) -> Verdict:
    """Keep the addresses that one of the verdict's rules lets us dial, or refuse."""
    if not verdict.passes:
        return verdict
    denial = None
    candidates = []
    for address in addresses:
        if denied := deny_rule_for(scope, address, request.port):
            denial = denied
        elif not machine.listens_on(address, request.port):
            candidates.append((address, address_class(scope, address, machine)))

    matching_rules: Sequence[Rule | None] = verdict.matching_rules or (None,)
    for rule in matching_rules:
        if passed := [
            (address, kind) for address, kind in candidates if _allows_address(rule, address, kind)
        ]:
            return Verdict(
                verdict.decision,
                verdict.reason,
                rule or verdict.rule,
                (rule,) if rule else (),
                tuple([address for address, _ in passed]),
                passed[0][1],
                verdict.read_for,
                verdict.detail,
            )

    unlisted_address = not isinstance(request.host, str) and not verdict.matching_rules
    reason = verdict.reason if unlisted_address else Reason.ADDRESS_NOT_ALLOWED
    kinds = [address_class(scope, address, machine) for address in addresses]
    worst = max(kinds, key=list(AddressClass).index, default=None)
    return Verdict(Decision.DENY, reason, denial or verdict.rule, (), addresses, worst)


def _allows_address(rule: Rule | None, address: Address, kind: AddressClass) -> bool:
    """An entry without `addresses` allows only public ones. No range covers a metadata address."""
    networks = rule.addresses if rule else None
    if rule and not isinstance(rule.pattern, str):
        networks = (rule.pattern,)
    if networks is None:
        return kind is AddressClass.PUBLIC
    exact = needs_exact_entry(address)
    inner = judged_as(address)
    return any(
        (address in network or inner in network) and (not exact or network.num_addresses == 1)
        for network in networks
    )


def judge_literal(scope: Scope, request: Request, verdict: Verdict, machine: Machine) -> Verdict:
    """Finish the verdict on a target that is an address. Refused or not, it is logged with its class."""
    address = request.host
    if isinstance(address, str):
        raise ValueError("the target is a name")
    if verdict.passes:
        return judge_addresses(scope, request, verdict, (address,), machine)
    return verdict._replace(addresses=(address,), address_class=address_class(scope, address, machine))


def judge_unresolved(verdict: Verdict) -> Verdict:
    """Finish the verdict on a name that a parent proxy will resolve. `addresses` cannot be checked then."""
    if not verdict.passes or not verdict.matching_rules:
        return verdict
    for rule in verdict.matching_rules:
        if rule.addresses is None:
            return verdict._replace(rule=rule, matching_rules=(rule,))
    return Verdict(Decision.DENY, Reason.ADDRESS_NOT_ALLOWED, verdict.rule)
