"""The decision: first the name, port and request, then each address."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from egressguard.core.policy.addresses import (
    AddressClass,
    Machine,
    classify,
    embedded,
    judged_as,
    needs_exact_entry,
)
from egressguard.core.policy.hosts import Address, Host
from egressguard.core.policy.model import Mode, Scope
from egressguard.core.policy.operations import Operation, OperationRule, might_match, repository
from egressguard.core.policy.overlaps import Group
from egressguard.core.policy.paths import RequestPath, path_allowed
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.text import quoted

# Headers with which frameworks let a request claim another method or path than its first line.
METHOD_OVERRIDES = frozenset({"x-http-method-override", "x-http-method", "x-method-override"})
PATH_OVERRIDES = frozenset({"x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-uri"})
# These echo the request, and would hand the injected secret to the sandbox.
BODILESS_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
ECHOING_METHODS = frozenset({"TRACE", "TRACK"})
_MOST_NAMED = 3
REPORTABLE = frozenset(
    {Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED, Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED}
)
# Report mode lets this through too. It stands apart because a log does not hold enough to judge it again.
_REPORTED = REPORTABLE | {Reason.OPERATION_NOT_ALLOWED}
# Where several entries refuse a request, the one that came nearest explains it best.
_NEAREST_FIRST = (
    Reason.PROTOCOL_NOT_ALLOWED,
    Reason.PATH_NOT_ALLOWED,
    Reason.METHOD_NOT_ALLOWED,
    Reason.OPERATION_NOT_ALLOWED,
)


@dataclass(slots=True)
class Request:
    """What a client asks for. A tunnel has no path."""

    host: Host
    port: int
    method: str = "CONNECT"
    # As sent, without the query.
    path: str | None = None
    # It came in TLS that the guard ended, and will leave in TLS that the guard verified.
    secure: bool = False
    upgrade: bool = False
    has_body: bool = False
    # Lower case, with hyphens for all punctuation.
    header_names: frozenset[str] = frozenset()
    opens_git_push: bool = False
    # What its body would do. None until a reader has found out, and no rule for operations lets that pass.
    operations: tuple[Operation, ...] | None = None
    # The key of the rule that it was read for. A reload can put another protocol at its path.
    read_as: str | None = None
    # Set where the operations were too many to keep. These rules judged them all, and `operations` holds only
    # the first that they refused. No other rules let the request pass.
    judged_by: Sequence[OperationRule] | None = None


def opens_git_push(method: str, target: str) -> bool:
    """Whether this is the request with which git begins a push. `target` has its query."""
    return method == "GET" and target.endswith("/info/refs?service=git-receive-pack")


class Verdict:
    __slots__ = ("address_class", "addresses", "carriers", "decision", "detail", "read_for", "reason", "rule")

    def __init__(
        self,
        decision: Decision = Decision.DENY,
        reason: Reason | None = Reason.INTERNAL_ERROR,
        rule: Rule | DenyRule | None = None,
        matching_rules: Sequence[Rule] = (),
        addresses: Sequence[Address] = (),
        address_class: AddressClass | None = None,
        read_for: Sequence[OperationRule] = (),
        detail: str | None = None,
    ) -> None:
        self.decision = decision
        self.reason = reason
        # The entry that decided, for the log.
        self.rule = rule
        # The rules that could carry the request; after `judge_addresses`, the one that does. Empty for a
        # destination that only report mode lets through.
        self.matching_rules = matching_rules
        # The addresses that passed or, in a refusal, those that did not.
        self.addresses = addresses
        self.address_class = address_class
        # The rules that judge what the request does. They are all for one protocol.
        self.read_for = read_for
        # Which operation was refused.
        self.detail = detail

    def overruled(self, decision: Decision, reason: Reason) -> "Verdict":
        """The same findings, with another outcome."""
        kind = self.address_class
        return Verdict(
            decision, reason, self.rule, self.matching_rules, self.addresses, kind, self.read_for, self.detail
        )

    @property
    def passes(self) -> bool:
        return self.decision is Decision.ALLOW or self.decision is Decision.WOULD_DENY


def judge_name(scope: Scope, request: Request, now: float, *, enforce: bool = False) -> Verdict:
    """All that can be judged without a look-up. A verdict that passes still needs `judge_addresses`."""
    # git shows the reason for a refusal only at a push's first request, so the POST to come is judged now.
    if request.opens_git_push and request.path:
        path = request.path.removesuffix("info/refs") + "git-receive-pack"
        push = replace(request, method="POST", path=path, opens_git_push=False)
        if not (foreseen := judge_name(scope, push, now, enforce=enforce)).passes:
            return foreseen

    host = request.host
    if denial := _denial(scope, host, request.port):
        return Verdict(Decision.DENY, Reason.HOST_NOT_ALLOWED, denial)

    listed = _listed(scope.allow_index.covering(host), host)
    live = [rule for rule in listed if rule.expires is None or now < rule.expires]
    on_port = [rule for rule in live if request.port in rule.ports]
    if not on_port:
        verdict = Verdict(Decision.DENY, Reason.PORT_NOT_ALLOWED if live else Reason.HOST_NOT_ALLOWED)
    elif request.path is None:
        if len(on_port) > 1 and any(rule.protocols for rule in on_port):
            # An entry with only an `upload_limit` would carry the tunnel unread, past the rules beside it.
            on_port = [rule for rule in on_port if rule.decrypts or rule.override]
        return Verdict(Decision.ALLOW, None, on_port[0], on_port)
    elif (verdict := _judge_request(on_port, request, request.path)).passes:
        return verdict

    verdict.rule = verdict.rule or next(iter(on_port or live or listed), None)
    reporting = scope.mode is Mode.REPORT and not enforce
    if reporting and verdict.reason in _REPORTED and not any(rule.credential for rule in listed):
        verdict.decision, verdict.matching_rules = Decision.WOULD_DENY, on_port
    return verdict


def _judge_request(rules: list[Rule], request: Request, path: str) -> Verdict:
    """`rules` are those for the request's host and port."""
    # What `git`, `graphql` or `mcp` covers is theirs alone to allow, whatever a wider entry says.
    covering = [(rule, each) for rule in rules for each in rule.protocols if each.covers(path)]
    if covering:
        # With two protocols at one path, we cannot tell which of them the origin will speak.
        in_doubt = len({each.key for _, each in covering}) > 1
        owners = [(rule, each) for rule, each in covering if not in_doubt and each.owns(path)]
        if not owners:
            name = repository(path)
            return _refused_operation(
                f"repository {quoted(name)}" if name else "another spelling of the path"
            )
        rules = [rule for rule, _ in owners]

    request_path = RequestPath(path) if any(rule.paths for rule in rules) else None
    objections = [
        Reason.OPERATION_NOT_ALLOWED
        if rule.protocols and not covering
        else _objection(rule, request, request_path)
        for rule in rules
    ]
    willing = [rule for rule, objection in zip(rules, objections, strict=True) if not objection]
    if not willing:
        return Verdict(Decision.DENY, next(reason for reason in _NEAREST_FIRST if reason in objections))
    if request.header_names & PATH_OVERRIDES and any(rule.operation_rules for rule in rules):
        return _refused_operation("a header names another path")

    checks: list[OperationRule]
    if covering:
        # Entries add up only if they send the same credential, or one's token would serve another's rule.
        willing = [rule for rule in willing if rule.credential == willing[0].credential]
        checks = [each for rule, each in owners if rule in willing]
    else:
        checks = [rule.model_api for rule in willing if rule.model_api]
        # Another spelling of a model's request must not slip under a wider entry.
        checks = checks or [r.model_api for r in rules if r.model_api and _might_allow(r, request, path)]
    if checks and (detail := _unpermitted(checks, request)):
        return _refused_operation(detail, willing[0])
    return Verdict(Decision.ALLOW, None, willing[0], willing, read_for=checks)


def _might_allow(rule: Rule, request: Request, path: str) -> bool:
    """Whether some server could take the request for one that `rule` allows."""
    any_method = rule.methods is None or request.header_names & METHOD_OVERRIDES
    if not (any_method or request.method.upper() in (rule.methods or ())):
        return False
    return rule.paths is None or might_match(rule.paths, path)


def _unpermitted(checks: list[OperationRule], request: Request) -> str | None:
    if request.upgrade:
        return "an upgrade, whose messages would not be judged"
    if request.header_names & METHOD_OVERRIDES:
        return "a header names another method"
    read = request.read_as in (None, checks[0].key) and request.judged_by in (None, checks)
    if request.operations is None or not read:
        return "the request began before this rule"
    return ", ".join(map(str, first_refused(checks, request.operations))) or None


def first_refused(checks: Sequence[OperationRule], operations: Iterable[Operation]) -> tuple[Operation, ...]:
    refused = (each for each in operations if not any(check.permits(each) for check in checks))
    return tuple(islice(refused, _MOST_NAMED))


def _refused_operation(detail: str, rule: Rule | None = None) -> Verdict:
    return Verdict(Decision.DENY, Reason.OPERATION_NOT_ALLOWED, rule, detail=detail)


def _listed(groups: list[Group], host: Host) -> list[Rule]:
    """The rules that speak for a host, the most specific first. A restriction never falls through."""
    rules: list[Rule] = []
    for group in groups:
        rules += group.rules
        if group.closed:
            break
    if not isinstance(host, str) and needs_exact_entry(host):
        return [
            rule for rule in rules if not isinstance(rule.pattern, str) and rule.pattern.num_addresses == 1
        ]
    return rules


def _denial(scope: Scope, host: Host, port: int) -> DenyRule | None:
    if not scope.denies:
        return None
    covering = scope.deny_index.covering(host)
    if not isinstance(host, str) and (inner := embedded(host)) is not None:
        covering += scope.deny_index.covering(inner)
    return next((rule for rules in covering for rule in rules if not rule.ports or port in rule.ports), None)


def _objection(rule: Rule, request: Request, path: RequestPath | None) -> Reason | None:
    if not rule.decrypts:
        return None
    if rule.credential and not request.secure:
        return Reason.PROTOCOL_NOT_ALLOWED
    if rule.credential and request.method.upper() in ECHOING_METHODS:
        return Reason.METHOD_NOT_ALLOWED
    if rule.methods is not None and (
        request.method not in rule.methods or request.header_names & METHOD_OVERRIDES
    ):
        return Reason.METHOD_NOT_ALLOWED
    # A server that ignores the body of a GET would read it as the next request, which nobody has judged.
    restricted = rule.methods or rule.paths or rule.operation_rules
    if restricted and request.has_body and request.method.upper() in BODILESS_METHODS:
        return Reason.METHOD_NOT_ALLOWED
    if rule.paths is not None and (
        path is None or not path_allowed(rule.paths, path) or request.header_names & PATH_OVERRIDES
    ):
        return Reason.PATH_NOT_ALLOWED
    if request.upgrade and not (rule.websocket or rule.operation_rules):
        return Reason.PROTOCOL_NOT_ALLOWED
    return None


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
        if denied := _denial(scope, address, request.port):
            denial = denied
        elif not machine.listens_on(address, request.port):
            candidates.append((address, address_class(scope, address, machine)))

    matching_rules: Sequence[Rule | None] = verdict.matching_rules or (None,)
    for rule in matching_rules:
        if passed := [(address, kind) for address, kind in candidates if _unlocks(rule, address, kind)]:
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


def _unlocks(rule: Rule | None, address: Address, kind: AddressClass) -> bool:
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
    assert not isinstance(address, str)
    if verdict.passes:
        return judge_addresses(scope, request, verdict, (address,), machine)
    verdict.addresses = (address,)
    verdict.address_class = address_class(scope, address, machine)
    return verdict


def judge_unresolved(verdict: Verdict) -> Verdict:
    """Finish the verdict on a name that a parent proxy will resolve. `addresses` cannot be checked then."""
    if not verdict.passes or not verdict.matching_rules:
        return verdict
    for rule in verdict.matching_rules:
        if rule.addresses is None:
            verdict.rule, verdict.matching_rules = rule, (rule,)
            return verdict
    return Verdict(Decision.DENY, Reason.ADDRESS_NOT_ALLOWED, verdict.rule)
