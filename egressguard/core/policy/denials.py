"""`deny` entries with `methods` or `paths`. They refuse whatever some server could take for a match."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from egressguard.core.policy.addresses import embedded
from egressguard.core.policy.hosts import Host
from egressguard.core.policy.model import Scope
from egressguard.core.policy.paths import LoosePath
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import METHOD_OVERRIDES, PATH_OVERRIDES, Request
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.verdict import Verdict


def request_denials(scope: Scope, hosts: Iterable[Host], port: int) -> list[DenyRule]:
    """`hosts` are the request's host and the addresses that it leads to."""
    found: list[DenyRule] = []
    for host in hosts:
        inner = None if isinstance(host, str) else embedded(host)
        for each in (host,) if inner is None else (host, inner):
            for rules in scope.request_deny_index.covering(each):
                found += [rule for rule in rules if not rule.ports or port in rule.ports]
    return found


def judge_denials(denials: Sequence[DenyRule], request: Request) -> Verdict | None:
    """The refusal, if there is one. A tunnel gets none, because each request in it is judged."""
    if request.path is None:
        return None
    if request.could_hide_request:
        return Verdict(Decision.DENY, Reason.METHOD_NOT_ALLOWED, denials[0])
    path = LoosePath(request.path)
    for rule in denials:
        if rule.methods and not _might_use(rule.methods, request):
            continue
        if not rule.paths:
            return Verdict(Decision.DENY, Reason.METHOD_NOT_ALLOWED, rule)
        if request.header_names & PATH_OVERRIDES or path.might_match(rule.paths):
            return Verdict(Decision.DENY, Reason.PATH_NOT_ALLOWED, rule)
    return None


def _might_use(methods: frozenset[str], request: Request) -> bool:
    method = request.method.upper()
    # Servers answer a HEAD by running the code for a GET.
    as_get = method == "HEAD" and "GET" in methods
    return method in methods or as_get or bool(request.header_names & METHOD_OVERRIDES)


def with_decryption(verdict: Verdict, denial: DenyRule) -> Verdict:
    """A passing verdict whose entries carry nothing unread, so that `denial` sees every request."""
    # A host that only report mode lets through has no entry.
    rules = verdict.matching_rules or [Rule(denial.pattern, denial.place)]
    return verdict._replace(matching_rules=[replace(rule, inspect=True, raw_tcp=False) for rule in rules])
