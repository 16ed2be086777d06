"""Entries that cover the same host. A restriction is never loosened unless an entry says `override`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from egressguard.policy.index import HostIndex
from egressguard.policy.patterns import Pattern
from egressguard.policy.problems import Problem
from egressguard.policy.rules import Origin, Rule


class Group(NamedTuple):
    """The rules of one pattern, in the order in which they are tried."""

    rules: tuple[Rule, ...]
    # Holds a restricted rule, so wider patterns add nothing.
    closed: bool


def combine(rules: Iterable[Rule], problems: list[Problem]) -> dict[Pattern, Group]:
    by_pattern: dict[Pattern, list[Rule]] = {}
    for rule in rules:
        by_pattern.setdefault(rule.pattern, []).append(rule)
    groups = {pattern: _group(same_host, problems) for pattern, same_host in by_pattern.items()}
    closed = {pattern: group for pattern, group in groups.items() if group.closed}
    if closed:
        index = HostIndex(closed)
        for pattern, group in list(groups.items()):
            if wider := index.wider_than(pattern):
                if kept := _check_under(group, wider, problems):
                    groups[pattern] = Group(kept, group.closed)
                else:
                    del groups[pattern]
    return groups


def _group(rules: list[Rule], problems: list[Problem]) -> Group:
    if len(rules) == 1:
        return Group((rules[0],), rules[0].restricted)
    # Among equals the rule that grants more goes first, as one rule carries a whole connection.
    rules = sorted(rules, key=lambda rule: (-rule.origin, not rule.override, not rule.raw_tcp))
    restricted = [rule for rule in rules if rule.restricted]
    if not restricted:
        return Group(tuple(sorted(rules, key=lambda rule: (not rule.inspect, not rule.raw_tcp))), False)

    for rule in rules:
        if not rule.override:
            _check_beside(rule, restricted, problems)
    users = [rule for rule in restricted if rule.origin > Origin.PRESET]
    # A preset must not widen what the user narrowed.
    if any(not rule.override for rule in users):
        restricted = users
    _check_agreement([rule for rule in restricted if not rule.override], problems)
    overrides = [rule for rule in rules[: _position(restricted[0], rules)] if rule.override]
    return Group((*overrides, *restricted), True)


def _position(wanted: Rule, rules: list[Rule]) -> int:
    return next(position for position, rule in enumerate(rules) if rule is wanted)


def _check_beside(rule: Rule, restricted: list[Rule], problems: list[Problem]) -> None:
    """`rule` against the restricted rules of its own pattern."""
    if rule.restricted:
        earlier = [other for other in restricted if other.origin < rule.origin]
        nearest = [other for other in earlier if other.origin == earlier[0].origin]
        if nearest and not any(grants_no_more(rule, other) for other in nearest):
            problems.append(_loosens(rule, nearest[0]))
    elif rule.origin == Origin.PRESET:
        if restricted[0].origin == Origin.PRESET:
            problems.append(_loosens(rule, restricted[0]))
    elif not any(other.override and other.origin > rule.origin for other in restricted):
        problems.append(_loosens(rule, restricted[0]))


def _check_agreement(rules: list[Rule], problems: list[Problem]) -> None:
    rules = list(dict.fromkeys(rules))
    for rule in rules[1:]:
        first = rules[0]
        if any(each.methods is None and each.paths is None for each in (first, rule)):
            message = f"{rule.label} is also restricted at {first.place}, and one has no methods or paths"
            problems.append(Problem(rule.place, message, "Merge them, or give each `methods` or `paths`"))
        elif replace(rule, methods=first.methods, paths=first.paths, inspect=first.inspect) != first:
            message = f"{rule.label} disagrees with its entry at {first.place}"
            mend = "Entries for one restricted host may differ only in `methods`, `paths` and `note`"
            problems.append(Problem(rule.place, message, mend))


def _check_under(group: Group, wider: list[Group], problems: list[Problem]) -> tuple[Rule, ...]:
    """The rules of `group` that stay, given the restricted wildcards or ranges over it."""
    limits = [rule for rule in wider[0].rules if rule.restricted]
    users = any(rule.origin > Origin.PRESET for each in wider for rule in each.rules if rule.restricted)
    kept = []
    for rule in group.rules:
        if rule.origin == Origin.PRESET and not rule.restricted and users:
            continue
        if not rule.override and not any(grants_no_more(rule, limit) for limit in limits):
            problems.append(_loosens(rule, limits[0]))
        kept.append(rule)
    return tuple(kept)


def grants_no_more(rule: Rule, limit: Rule) -> bool:
    """Whether `limit` surely allows all that `rule` does, for a host that both match."""
    if limit.methods is not None and (rule.methods is None or not rule.methods <= limit.methods):
        return False
    if limit.paths is not None and (
        rule.paths is None or not all(any(wide.contains(path) for wide in limit.paths) for path in rule.paths)
    ):
        return False
    # Another pattern has a meter of its own, which would add to the budget.
    if limit.upload_limit and (rule.upload_limit != limit.upload_limit or rule.pattern != limit.pattern):
        return False
    if limit.expires is not None and (rule.expires is None or rule.expires > limit.expires):
        return False
    return (
        rule.ports <= limit.ports
        and rule.addresses == limit.addresses
        and (limit.raw_tcp or not rule.raw_tcp)
        and (limit.websocket or not limit.decrypts or not rule.websocket)
        and limit.credential in (None, rule.credential)
    )


def _loosens(rule: Rule, limit: Rule) -> Problem:
    mend = {
        Origin.PRESET: "Drop the preset, or write your own restricted entry for this host",
        Origin.FLAG: "To mean that, add the entry to the policy file with `override: true`",
    }.get(rule.origin, "Remove it, restrict it as much, or say `override: true` to mean that")
    return Problem(
        rule.place, f"{rule.label} would loosen the restricted entry {limit.label} at {limit.place}", mend
    )
