"""Which entries cover every host that a pattern matches."""

import math
from collections.abc import Collection, Iterator

from egressguard.core.policy.addresses import embedded, needs_exact_entry
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.model import Group, Policy, Scope
from egressguard.core.policy.patterns import Pattern
from egressguard.core.policy.rules import DenyRule, Origin, Rule


def ending(rule: Rule) -> float:
    return math.inf if rule.expires is None else rule.expires


def scopes_with_origin(policy: Policy) -> Iterator[tuple[Scope, Origin]]:
    """Every scope that can decide, also for a token, with where the entries that it adds were written."""
    for scope in policy.scopes:
        yield scope, Origin.FILE if scope is policy.top else Origin.CLIENT
    for client in policy.clients.values():
        if client.widest_scope:
            yield client.widest_scope, Origin.MAY_GRANT


def groups_over(scope: Scope, pattern: Pattern) -> Iterator[Group]:
    """The pattern's own group, then wider ones, as far as the guard would look."""
    groups = [scope.groups[pattern]] if pattern in scope.groups else []
    exact_only = not isinstance(pattern, str) and pattern.num_addresses == 1 and needs_exact_entry(pattern[0])
    for group in groups if exact_only else groups + scope.allow_index.wider_than(pattern):
        yield group
        if group.closed:
            return


class Denials:
    """A scope's `deny` entries, by pattern and port."""

    def __init__(self, scope: Scope, shared: "Denials | None" = None) -> None:
        self._scope = scope
        # For each list in the scope's index, the first entry for each port. None stands for every port.
        # Clients share most lists with the top level, and so share these tables.
        self._tables: dict[int, dict[int | None, DenyRule]] = shared._tables if shared else {}

    def by_port(
        self, pattern: Pattern, ports: Collection[int | None], besides: DenyRule | None = None
    ) -> dict[int | None, DenyRule]:
        """Those of `ports` on which all of the pattern is denied, each with the entry that does it."""
        found: dict[int | None, DenyRule] = {}
        for rules in self._over(pattern):
            if (table := self._tables.get(id(rules))) is None:
                table = {port: rule for rule in reversed(rules) for port in rule.ports or (None,)}
                self._tables[id(rules)] = table
            for port in ports:
                if (rule := table.get(None) or table.get(port)) and rule is not besides:
                    found.setdefault(port, rule)
        return found

    def of_all(
        self, pattern: Pattern, ports: Collection[int | None], besides: DenyRule | None = None
    ) -> DenyRule | None:
        """One of the entries that leave none of `ports` open."""
        found = self.by_port(pattern, ports, besides)
        return next(iter(found.values())) if len(found) == len(ports) else None

    def _over(self, pattern: Pattern) -> list[list[DenyRule]]:
        index = self._scope.deny_index
        if not self._scope.denies:
            return []
        if isinstance(pattern, str):
            # Look the wildcard up as if it were a name. Only patterns that cover all of its subdomains match
            # it then.
            return index.covering(Hostname(pattern))
        found = [
            rules
            for rules in index.covering(pattern[0])
            if not isinstance(wide := rules[0].pattern, str) and wide.prefixlen <= pattern.prefixlen
        ]
        if pattern.num_addresses == 1 and (inner := embedded(pattern[0])) is not None:
            found += index.covering(inner)
        return found
