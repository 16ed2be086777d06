"""Entries that cover the same host. A restriction is never loosened unless an entry says `override`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.model import Group
from egressguard.core.policy.operations import OperationRule
from egressguard.core.policy.patterns import Pattern
from egressguard.core.policy.problems import Problem
from egressguard.core.policy.rules import Origin, Rule
from egressguard.policy_file.fields import Findings
from egressguard.policy_file.sorted_patterns import SortedPatterns


class Groups:
    """Entries, combined by pattern. A client's are combined only with the `shared` ones that they touch."""

    def __init__(self, rules: Iterable[Rule], findings: Findings, shared: "Groups | None" = None) -> None:
        self.written: dict[Pattern, list[Rule]] = {}
        for rule in rules:
            self.written.setdefault(rule.pattern, []).append(rule)
        if shared:
            self._take_in(shared, findings)
        # A group is empty if a wider restriction replaces all its entries.
        self.by_pattern = {pattern: _group(same, findings) for pattern, same in self.written.items()}
        closed = {pattern: group for pattern, group in self.by_pattern.items() if group.closed}
        self._closed: HostIndex[Group] = HostIndex(closed, shared._closed if shared else None)
        if closed or shared:
            for pattern, group in self.by_pattern.items():
                if wider := self._closed.wider_than(pattern):
                    self.by_pattern[pattern] = group._replace(rules=_check_under(group, wider, findings))

    def _take_in(self, shared: "Groups", findings: Findings) -> None:
        """Adds the shared entries for our patterns, and those under a restricted wildcard or range."""
        for pattern, own in list(self.written.items()):
            touched = [pattern]
            if any(rule.restricted for rule in (*own, *shared.written.get(pattern, ()))):
                touched += shared._sorted.under(pattern)
                findings.count_comparisons(len(touched), own[0].place)
            for each in touched:
                self.written.setdefault(each, [])
        for pattern, own in self.written.items():
            own[:0] = shared.written.get(pattern, ())
            work = sum(4 + (len(rule.ports) + len(rule.addresses or ())) // 4 for rule in own)
            findings.count_comparisons(work, own[-1].place)

    @cached_property
    def _sorted(self) -> SortedPatterns:
        return SortedPatterns(self.written)


def _group(written: list[Rule], findings: Findings) -> Group:
    if len(written) == 1:
        return Group((written[0],), written[0].restricted, written)
    later = [rule for rule in written if rule.starts is not None]
    if 0 < len(later) < len(written):
        # A profile's entries are not compared with the temporary ones that replace them.
        first = _group([rule for rule in written if rule.starts is None], findings)
        then = _group(later, findings)
        return Group(first.rules + then.rules, first.closed or then.closed, written)
    # One rule decides for a whole connection, so of two rules of equal rank the wider goes first.
    rules = sorted(written, key=lambda rule: (-rule.origin, not rule.override, not rule.raw_tcp))
    restricted = [rule for rule in rules if rule.restricted]
    if not restricted:
        return Group(
            tuple(sorted(rules, key=lambda rule: (not rule.inspect, not rule.raw_tcp))), False, written
        )

    _check_beside(rules, restricted, findings)
    users = [rule for rule in restricted if rule.origin > Origin.PRESET]
    # A preset must not widen what the user narrowed.
    if any(not rule.override for rule in users):
        restricted = users
    _check_agreement([rule for rule in restricted if not rule.override], findings)
    overrides = [rule for rule in rules[: _position(restricted[0], rules)] if rule.override]
    return Group((*overrides, *restricted), True, written)


def _position(wanted: Rule, rules: list[Rule]) -> int:
    return next(position for position, rule in enumerate(rules) if rule is wanted)


def _check_beside(rules: list[Rule], restricted: list[Rule], findings: Findings) -> None:
    """Check that no rule of a pattern loosens a restricted one. The latest origin is first in `rules`."""
    by_origin: dict[Origin, list[Rule]] = {}
    for rule in restricted:
        by_origin.setdefault(rule.origin, []).append(rule)
    overridden_at = max((rule.origin for rule in restricted if rule.override), default=Origin.PRESET)
    for rule in rules:
        if rule.override:
            continue
        if rule.restricted:
            nearest = next((same for origin, same in by_origin.items() if origin < rule.origin), None)
            if nearest:
                _check_within(rule, nearest, findings)
        elif rule.origin == Origin.PRESET:
            if restricted[0].origin == Origin.PRESET:
                findings.add(_loosens(rule, restricted[0]))
        elif overridden_at <= rule.origin:
            findings.add(_loosens(rule, restricted[0]))


def _check_within(rule: Rule, limits: Sequence[Rule], findings: Findings) -> None:
    work = 1 + (len(rule.ports) + len(rule.addresses or ())) // 4
    work += sum(path.text.count("/") for path in rule.paths or ()) // 2
    if rule.protocols:
        # Only a protocol's rule can allow the paths that it covers, so it is compared with its own kind.
        findings.count_comparisons(len(limits), rule.place)
        subjects = set(map(subject_of, rule.protocols))
        limits = [each for each in limits if subjects.intersection(map(subject_of, each.protocols))] or limits
    for limit in limits:
        findings.count_comparisons(work, rule.place)
        if _grants_no_more(rule, limit):
            return
    findings.add(_loosens(rule, limits[0]))


def _check_agreement(rules: list[Rule], findings: Findings) -> None:
    rules = sorted(dict.fromkeys(rules), key=lambda rule: bool(rule.protocols))
    for rule in rules[1:]:
        first = rules[0]
        alike = replace(rule, methods=first.methods, paths=first.paths, inspect=first.inspect)
        alike = replace(
            alike, protocols=first.protocols, model_api=first.model_api, ask=first.ask, starts=first.starts
        )
        if rule.protocols:
            # No other entry allows a protocol's requests, so they may have a credential of their own.
            alike = replace(alike, credentials=first.credentials, websocket=first.websocket)
        elif any(each.methods is None and each.paths is None for each in (first, rule)):
            message = f"{rule.label} is also restricted at {first.place}, and one has no methods or paths"
            findings.add(Problem(rule.place, message, "Merge them, or give each `methods` or `paths`"))
            continue
        if alike != first:
            message = f"{rule.label} disagrees with its entry at {first.place}"
            fix = "Entries for one restricted host may differ only in `methods`, `paths` and `note`"
            if rule.protocols:
                fix = "Give both the same `ports`, `addresses`, `expires` and `upload_limit`"
            findings.add(Problem(rule.place, message, fix))


def _check_under(group: Group, wider: list[Group], findings: Findings) -> tuple[Rule, ...]:
    """The rules of `group` that stay, given the restricted wildcards or ranges over it."""
    findings.count_comparisons(sum(len(each.rules) for each in wider) // 4, group.rules[0].place)
    limits = [rule for rule in wider[0].rules if rule.restricted]
    users = any(rule.origin > Origin.PRESET for each in wider for rule in each.rules if rule.restricted)
    # The wider entries are not consulted for this host, so their rules for operations must be repeated.
    repeated = {subject_of(each) for rule in group.rules for each in rule.operation_rules}
    lost = [rule for rule in limits if not repeated.issuperset(map(subject_of, rule.operation_rules))]
    kept = []
    for rule in group.rules:
        if rule.origin == Origin.PRESET and not rule.restricted and users:
            continue
        if not rule.override:
            _check_within(rule, limits, findings)
            if lost and not rule.protocols:
                findings.add(_loosens(rule, lost[0]))
        kept.append(rule)
    return tuple(kept)


def subject_of(rule: OperationRule) -> tuple[str, object]:
    return rule.key, rule.fields().get("path")


def _grants_no_more(rule: Rule, limit: Rule) -> bool:
    """Whether `limit` surely allows all that `rule` does, for a host that both match."""
    if limit.operation_rules and not (
        rule.operation_rules
        and all(any(map(own.within, limit.operation_rules)) for own in rule.operation_rules)
    ):
        return False
    if limit.methods is not None and (rule.methods is None or not rule.methods <= limit.methods):
        return False
    if limit.paths is not None and (rule.paths is None or not all(map(limit.paths.covers, rule.paths))):
        return False
    if rule.ask and limit.limits_requests and not limit.ask:
        return False
    # Another pattern has a meter of its own, which would add to the budget.
    if limit.upload_limit and (rule.upload_limit != limit.upload_limit or rule.pattern != limit.pattern):
        return False
    if limit.rate_limit and (rule.rate_limit != limit.rate_limit or rule.pattern != limit.pattern):
        return False
    if limit.expires is not None and (rule.expires is None or rule.expires > limit.expires):
        return False
    return (
        rule.ports <= limit.ports
        and rule.addresses == limit.addresses
        and (limit.raw_tcp or not rule.raw_tcp)
        and (limit.websocket or not limit.decrypts or not rule.websocket)
        and limit.credentials in ((), rule.credentials)
    )


def _loosens(rule: Rule, limit: Rule) -> Problem:
    fix = {
        Origin.PRESET: "Drop the preset, or write your own restricted entry for this host",
        Origin.FLAG: "To mean that, add the entry to the policy file with `override: true`",
        Origin.MAY_GRANT: "Remove it from `may_grant`, or restrict it as much",
    }.get(rule.origin, "Remove it, restrict it as much, or say `override: true` to mean that")
    loose, strict = rule.label, limit.label
    if not rule.ports <= limit.ports:
        loose, strict = f"{loose} on {_ports(rule)}", f"{strict} on {_ports(limit)}"
    return Problem(rule.place, f"{loose} would loosen the restricted entry {strict} at {limit.place}", fix)


def _ports(rule: Rule) -> str:
    listed = ", ".join(map(str, sorted(rule.ports)[:8]))
    more = ", ..." if len(rule.ports) > 8 else ""
    return f"port {listed}" if len(rule.ports) == 1 else f"ports {listed}{more}"
