"""Entries that do nothing: expired, repeated, or shadowed by others."""

from collections.abc import Iterable, Iterator
from itertools import chain

from egressguard.core.policy.denials import request_denials
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.model import Group, Scope
from egressguard.core.policy.problems import Problem
from egressguard.core.policy.rules import DenyRule, Origin, Rule
from egressguard.tools.authoring.editing.spelling import time_text
from egressguard.tools.authoring.lint.coverage import Denials, ending, groups_over

# The longest-lived plain entry for each kind of access. With these tables, thousands of entries for one
# host are not compared pair by pair.
type Grants = dict[tuple[object, ...], Rule]


def idle_entries(
    scope: Scope, denials: Denials, grants: dict[int, Grants], origin: Origin, now: float
) -> Iterator[Problem]:
    """The entries from `origin` that could be removed without changing any decision."""
    in_force = {id(rule) for rule in scope.own_in_force}
    first: dict[Rule, Rule] = {}
    for rule in chain.from_iterable(group.written for group in scope.own_groups.values()):
        original = first.setdefault(rule, rule)
        if rule.origin != origin:
            continue
        if rule.expires is not None and rule.expires <= now:
            keeps_shut = "Renew it, or remove it if wider entries may then apply to this host"
            message = f"{rule.label} expired at {time_text(rule.expires)}"
            yield Problem(rule.place, message, keeps_shut if rule.restricted else "Remove it, or renew it")
        elif original is not rule:
            yield Problem(rule.place, f"{rule.label} repeats the entry at {original.place}", "Remove one")
        elif denial := denials.of_all(rule.pattern, rule.ports):
            message = f"{rule.label} is shadowed by `{denial.label}` at {denial.place}, which always wins"
            yield Problem(rule.place, message, "Remove one of them")
        elif denial := _stops_raw_bytes(scope, rule):
            message = (
                f"`protocol: tcp` does nothing here, since `{denial.label}` at {denial.place} reads requests"
            )
            yield Problem(rule.place, message, "Give that entry the `ports` that speak HTTP")
        elif id(rule) not in in_force:
            yield Problem(rule.place, f"{rule.label} is shadowed by a restricted entry for it", "Remove it")
        elif wider := _covered(scope, rule, grants):
            message = f"{rule.label} is shadowed by {wider.label} at {wider.place}, which allows as much"
            yield Problem(rule.place, message, "Remove it, or narrow the other")


def _stops_raw_bytes(scope: Scope, rule: Rule) -> DenyRule | None:
    if not (rule.raw_tcp and scope.denies_requests):
        return None
    host = Hostname(rule.pattern) if isinstance(rule.pattern, str) else rule.pattern[0]
    return next((each for port in rule.ports for each in request_denials(scope, [host], port)), None)


def _covered(scope: Scope, rule: Rule, tables: dict[int, Grants]) -> Rule | None:
    if rule.restricted or rule.inspect or rule.override:
        return None
    cover: dict[int, Rule] = {}
    for group in groups_over(scope, rule.pattern):
        if group.rules == (rule,):
            continue
        if id(group) not in tables:
            tables[id(group)] = _grants(group)
        for port in rule.ports:
            other = tables[id(group)].get((port, rule.raw_tcp, rule.addresses))
            if other and other != rule and ending(other) >= ending(rule):
                cover.setdefault(port, other)
    return cover[min(cover)] if len(cover) == len(rule.ports) else None


def _grants(group: Group) -> Grants:
    table: Grants = {}
    for rule in sorted(group.rules, key=lambda rule: (-ending(rule), -len(rule.ports), not rule.raw_tcp)):
        if not rule.restricted and not rule.inspect:
            for port in rule.ports:
                for raw_tcp in {False, rule.raw_tcp}:
                    table.setdefault((port, raw_tcp, rule.addresses), rule)
    return table


def idle_denials(denials: Denials, rules: Iterable[DenyRule]) -> Iterator[Problem]:
    for rule in rules:
        if other := denials.of_all(rule.pattern, rule.ports or (None,), besides=rule):
            relation = "repeats the entry" if other == rule else f"is shadowed by `{other.label}`"
            yield Problem(rule.place, f"`{rule.label}` {relation} at {other.place}", "Remove it")
