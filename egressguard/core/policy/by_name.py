"""The first half of the decision: all that can be judged without a look-up."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from egressguard.core.policy.addresses import (
    embedded,
    needs_exact_entry,
)
from egressguard.core.policy.denials import judge_denials
from egressguard.core.policy.hosts import WHY_HOST, Host
from egressguard.core.policy.model import Group, Mode, Scope
from egressguard.core.policy.operations import Operation, OperationRule, ProtocolRule, repository
from egressguard.core.policy.packages import ANY_AGE, PackageRule, objection, package_rules
from egressguard.core.policy.paths import LoosePath, RequestPath, path_allowed
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import (
    ECHOING_METHODS,
    METHOD_OVERRIDES,
    PATH_OVERRIDES,
    Request,
)
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.text import quoted
from egressguard.core.policy.verdict import Need, Verdict

_MOST_NAMED = 3
REPORTABLE = frozenset(
    {Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED, Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED}
)
# Report mode lets a refused operation through too. That reason is not in REPORTABLE, because a log does not
# hold enough to judge an operation again.
_PASSED_IN_REPORT_MODE = REPORTABLE | {Reason.OPERATION_NOT_ALLOWED}
# Where several entries refuse a request, the one that came nearest explains it best.
_NEAREST_FIRST = (
    Reason.PROTOCOL_NOT_ALLOWED,
    Reason.PATH_NOT_ALLOWED,
    Reason.METHOD_NOT_ALLOWED,
    Reason.OPERATION_NOT_ALLOWED,
)
_NOT_OF_THE_REGISTRY = "only the index, under the entry's `path`, and the downloads may be read"
_NOT_AMONG_DOWNLOADS = "the entry's `downloads` does not list this path, so the release was not judged"
_UNLISTED = (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED)
# The guard's own name, and the one that `verify` asks for in order to be refused.
_NEVER_APPROVED = frozenset({WHY_HOST, "egressguard-verify.invalid"})


def judge_name(
    scope: Scope, request: Request, now: float, denials: Sequence[DenyRule] = (), *, enforce: bool = False
) -> Verdict:
    """Judge the name, the port and the HTTP request. The addresses are still to be judged.

    `denials` are the `deny` entries with methods or paths that cover the request's host.
    """
    # git shows the reason for a refusal only at a push's first request, so the POST to come is judged now.
    if request.opens_git_push and request.path:
        path = request.path.removesuffix("info/refs") + "git-receive-pack"
        push = replace(request, method="POST", path=path, opens_git_push=False)
        if not (foreseen := judge_name(scope, push, now, denials, enforce=enforce)).passes:
            return foreseen

    host = request.host
    if denial := deny_rule_for(scope, host, request.port):
        return Verdict(Decision.DENY, Reason.HOST_NOT_ALLOWED, denial)
    if denials and (refusal := judge_denials(denials, request)):
        return refusal

    listed = _listed(scope.allow_index.covering(host), host)
    live = [rule for rule in listed if rule.is_in_force(now)]
    on_port = [rule for rule in live if request.port in rule.ports]
    if not on_port:
        verdict = Verdict(Decision.DENY, Reason.PORT_NOT_ALLOWED if live else Reason.HOST_NOT_ALLOWED)
    elif request.path is None:
        if len(on_port) > 1 and any(rule.protocols for rule in on_port):
            # An entry with only an `upload_limit` would pass the tunnel unread, and skip the other rules.
            on_port = [rule for rule in on_port if rule.decrypts or rule.override]
        return Verdict(Decision.ALLOW, None, on_port[0], on_port)
    elif (verdict := _judge_request(scope, on_port, request, request.path, now)).passes:
        return verdict

    if listed and not verdict.rule:
        verdict = verdict._replace(rule=(on_port or live or listed)[0])
    reporting = scope.mode is Mode.REPORT and not enforce and not any(rule.credentials for rule in listed)
    if reporting and verdict.reason in _PASSED_IN_REPORT_MODE:
        return verdict._replace(decision=Decision.WOULD_DENY, matching_rules=on_port)
    return verdict


def entries_for(scope: Scope, request: Request, now: float) -> list[Rule]:
    """The entries in force for the request's host and port."""
    listed = _listed(scope.allow_index.covering(request.host), request.host)
    return [rule for rule in listed if rule.is_in_force(now) and request.port in rule.ports]


def can_be_approved(scope: Scope, request: Request, verdict: Verdict) -> bool:
    """Whether `verdict` is a refusal that a person may overrule. Approvals only fill gaps in the policy."""
    if verdict.passes or verdict.reason not in _UNLISTED or isinstance(verdict.rule, DenyRule):
        return False
    if not isinstance(request.host, str) or request.host in _NEVER_APPROVED:
        return False
    # Another port, or a fresh entry for an expired one, would be a way round the host's restrictions.
    return not any(group.closed for group in scope.allow_index.covering(request.host))


def _judge_request(scope: Scope, rules: list[Rule], request: Request, path: str, now: float) -> Verdict:
    """`rules` are those for the request's host and port."""
    # A path that a protocol's rule covers must pass that rule, whatever a wider entry says.
    covering = covering_rules(rules, path)
    if covering:
        # With two protocols at one path, we cannot tell which of them the origin will speak.
        in_doubt = len({each.key for _, each in covering}) > 1
        owners = [(rule, each) for rule, each in covering if not in_doubt and each.owns(path)]
        # A host may have several registries. If the path could be a download of one in another spelling, it
        # must not pass under the rules of another.
        if not owners or (len(owners) < len(covering) and isinstance(covering[0][1], PackageRule)):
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
    willing = [rule for rule, reason in zip(rules, objections, strict=True) if not reason]
    if not willing:
        reason = next(reason for reason in _NEAREST_FIRST if reason in objections)
        at_registry = not covering and any(package_rules(rule.protocols) for rule in rules)
        return Verdict(Decision.DENY, reason, detail=_NOT_OF_THE_REGISTRY if at_registry else None)
    if any(rule.operation_rules for rule in rules):
        # In these two ways, a request under a wider entry could reach a path whose operations are judged.
        if request.header_names & PATH_OVERRIDES:
            return _refused_operation("a header names another path")
        if request.could_hide_request:
            return Verdict(Decision.DENY, Reason.METHOD_NOT_ALLOWED)

    if covering and (registries := package_rules(each for _, each in owners)):
        return _judge_package(with_index_rules(scope, registries, request, now), willing, request, path, now)
    checks: list[OperationRule]
    if covering:
        # Entries add up only if they send the same credential, or one's token would serve another's rule.
        willing = [rule for rule in willing if rule.credentials == willing[0].credentials]
        checks = [each for rule, each in owners if rule in willing]
    else:
        checks = [rule.model_api for rule in willing if rule.model_api]
        # Another spelling of a model's request must not slip under a wider entry.
        checks = checks or [r.model_api for r in rules if r.model_api and might_allow(r, request, path)]
    if checks and (detail := _unpermitted(checks, request)):
        return _refused_operation(detail, willing[0])
    return Verdict(Decision.ALLOW, None, willing[0], willing, read_for=checks)


def covering_rules(rules: list[Rule], path: str) -> list[tuple[Rule, ProtocolRule]]:
    """The rules for protocols that judge a path, each with its entry."""
    covering = [(rule, each) for rule in rules for each in rule.protocols if each.covers(path)]
    if len(covering) < 2:
        return covering
    # Of a host's several registries the nearest judges. For one registry, an `override` replaces the others.
    nearest = max((each.nearness(path) for each in package_rules(each for _, each in covering)), default=0)
    replaced = {each.registry for rule, each in covering if rule.override and isinstance(each, PackageRule)}
    return [
        (rule, each)
        for rule, each in covering
        if not isinstance(each, PackageRule)
        or (each.could_be_as_near(path, nearest) and (rule.override or each.registry not in replaced))
    ]


def with_index_rules(
    scope: Scope, checks: list[PackageRule], request: Request, now: float
) -> list[PackageRule]:
    """At a host under `files`, every entry for the index judges too, also one that does not list the host."""
    found = list(checks)
    for check in checks:
        if check.index_at and (package := request.package):
            entries = entries_for(scope, Request(check.index_at[0], check.index_at[1]), now)
            covering = covering_rules(entries, check.ecosystem.index_path(package.name, check.path))
            for each in package_rules(each for _, each in covering):
                moved = replace(each, index_at=check.index_at, files=())
                if moved.registry == check.registry and moved not in found:
                    found.append(moved)
    return found


def _judge_package(
    checks: list[PackageRule], willing: list[Rule], request: Request, path: str, now: float
) -> Verdict:
    detail = _unpermitted(checks, request)
    need: Need | None = None
    if request.method not in ("GET", "HEAD"):
        detail = "the registry may only be read"
    elif len({each.ecosystem for each in checks}) > 1:
        detail = "the path could belong to two kinds of registry"
    elif not detail and (package := request.package):
        if package.is_file:
            if not (keepers := _keeping_files_at(path, checks, willing)):
                return _refused_operation(_NOT_AMONG_DOWNLOADS, willing[0])
            willing = keepers
        released = request.release_date
        detail = objection(checks, package, ANY_AGE if released is None else released, now)
        if released is None and package.version and any(each.needs_date(package.name) for each in checks):
            need = Need.DATE
    if detail:
        return _refused_operation(detail, willing[0])
    return Verdict(Decision.ALLOW, None, willing[0], willing, read_for=checks, need=need)


def _keeping_files_at(path: str, checks: list[PackageRule], rules: list[Rule]) -> list[Rule]:
    """The entries whose registry may have a file there. All the rules for that registry must agree."""
    registries = [(rule, each.registry) for rule in rules for each in package_rules(rule.protocols)]
    private = {registry for rule, registry in registries if rule.credentials}
    elsewhere = {each.registry for each in checks if not each.keeps_files_at(path, each.registry in private)}
    return [rule for rule, registry in registries if registry not in elsewhere]


def might_allow(rule: Rule, request: Request, path: str) -> bool:
    """Whether some server could take the request for one that `rule` allows."""
    any_method = rule.methods is None or request.header_names & METHOD_OVERRIDES
    if not (any_method or request.method.upper() in (rule.methods or ())):
        return False
    return rule.paths is None or LoosePath(path).might_match(rule.paths)


def _unpermitted(checks: Sequence[OperationRule], request: Request) -> str | None:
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
    """The entries for a host, the most specific first. A restricted entry hides all wider ones."""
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


def deny_rule_for(scope: Scope, host: Host, port: int) -> DenyRule | None:
    if not scope.denies:
        return None
    covering = scope.deny_index.covering(host)
    if not isinstance(host, str) and (inner := embedded(host)) is not None:
        covering += scope.deny_index.covering(inner)
    return next((rule for rules in covering for rule in rules if not rule.ports or port in rule.ports), None)


def _objection(rule: Rule, request: Request, path: RequestPath | None) -> Reason | None:
    if not rule.decrypts:
        return None
    if rule.credentials and not request.secure:
        return Reason.PROTOCOL_NOT_ALLOWED
    if rule.credentials and request.method.upper() in ECHOING_METHODS:
        return Reason.METHOD_NOT_ALLOWED
    if rule.methods is not None and (
        request.method not in rule.methods or request.header_names & METHOD_OVERRIDES
    ):
        return Reason.METHOD_NOT_ALLOWED
    if rule.limits_requests and request.could_hide_request:
        return Reason.METHOD_NOT_ALLOWED
    if rule.paths is not None and (
        path is None or not path_allowed(rule.paths, path) or request.header_names & PATH_OVERRIDES
    ):
        return Reason.PATH_NOT_ALLOWED
    if request.upgrade and not (rule.websocket or rule.operation_rules):
        return Reason.PROTOCOL_NOT_ALLOWED
    return None
