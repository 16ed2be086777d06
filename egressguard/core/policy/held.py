"""`ask: true`: which refused requests a person may release, one at a time.

A yes lifts only an entry's methods, paths and operations. It never lifts a `deny`, and nobody is asked about
a request that could do something other than what the question would show.
"""

from collections.abc import Sequence
from dataclasses import replace

from egressguard.core.policy.by_name import (
    covering_rules,
    entries_for,
    judge_name,
    might_allow,
    with_index_rules,
)
from egressguard.core.policy.denials import judge_denials
from egressguard.core.policy.model import Scope
from egressguard.core.policy.operations import Action, GitRule, Operation, OperationRule
from egressguard.core.policy.packages import package_rules
from egressguard.core.policy.paths import readings
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import ECHOING_METHODS, METHOD_OVERRIDES, PATH_OVERRIDES, Request
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.verdict import Need, Verdict

# A record's `detail` starts with this if a person released the request.
APPROVED = "approved by a person"
_LIFTED = (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED, Reason.OPERATION_NOT_ALLOWED)


def judge_held(
    scope: Scope, request: Request, refusal: Verdict, now: float, denials: Sequence[DenyRule], unread: bool
) -> Verdict:
    """The verdict under --ask on a request that `judge_name` has refused."""
    if refusal.reason not in _LIFTED or not isinstance(refusal.rule, Rule) or request.path is None:
        return refusal
    # The refusal may be that of the push which this request opens, so its own path has yet to meet `deny`.
    if denials and (denied := judge_denials(denials, request)):
        return denied
    if not (released := _if_released(scope, request, request.path, now)):
        return refusal
    if unread:
        return released
    names_no_ref = request.operations == (Operation(Action.PUSH),)
    if request.opens_git_push or names_no_ref:
        # A push begins with requests that name no ref and change nothing. The question is about what follows.
        rest = replace(request, opens_git_push=False, operations=() if names_no_ref else request.operations)
        opening = judge_name(scope, rest, now, enforce=True)
        if opening.passes:
            return opening
    if request.approved is None:
        return refusal._replace(read_for=released.read_for, need=Need.RELEASE)
    outcome = APPROVED if request.approved else "it was held, and nobody approved it"
    detail = f"{outcome}: {refusal.detail}" if refusal.detail else outcome
    return (released if request.approved else refusal)._replace(detail=detail)


def _if_released(scope: Scope, request: Request, path: str, now: float) -> Verdict | None:
    """What a yes would make of the request. None if nobody may be asked."""
    rules = entries_for(scope, request, now)
    if not any(rule.ask for rule in rules) or not _is_what_it_shows(request, path):
        return None
    owners = _owners(rules, request, path)
    # Another protocol's credential is used for this request only if no other entry asks.
    candidates = sorted(rules, key=lambda rule: bool(rule.protocols)) if owners is None else owners.keys()
    if not (rule := next((each for each in candidates if each.ask), None)):
        return None
    if rule.credentials and (not request.secure or request.method.upper() in ECHOING_METHODS):
        return None
    checks = [owners[rule]] if owners else []
    registries = with_index_rules(scope, package_rules(owners.values() if owners else ()), request, now)
    if (package := request.package) and any(each.denies(package) for each in registries):
        return None
    if checks and not _was_read(request, checks[0]):
        return None
    return Verdict(Decision.ALLOW, None, rule, (rule,), read_for=checks)


def _is_what_it_shows(request: Request, path: str) -> bool:
    overrides = request.header_names & (METHOD_OVERRIDES | PATH_OVERRIDES)
    return not (request.upgrade or overrides or request.could_hide_request) and readings(path) is not None


def _owners(rules: list[Rule], request: Request, path: str) -> dict[Rule, OperationRule] | None:
    """The entries that judge this request's operations. Only they may ask. None if no entry reads it."""
    covering = covering_rules(rules, path)
    if not covering:
        models = {rule: rule.model_api for rule in rules if rule.model_api}
        return {rule: each for rule, each in models.items() if might_allow(rule, request, path)} or None
    if len({each.key for _, each in covering}) > 1:
        return {}
    if owners := [(rule, each) for rule, each in covering if each.owns(path)]:
        return dict(owners)
    # A repository that no entry lists can be asked about, but another spelling of a path cannot.
    return {rule: each for rule, each in covering if isinstance(each, GitRule) and GitRule().owns(path)}


def _was_read(request: Request, check: OperationRule) -> bool:
    if request.operations is None or request.read_as not in (None, check.key):
        return False
    return all(each.action is not Action.UNREADABLE for each in request.operations)
