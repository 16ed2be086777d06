"""The hosts that Squid's ACLs name, and what `ssl_bump` lets through of them."""

from collections.abc import Iterator
from functools import cached_property

from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.patterns import Pattern, Wildcard
from egressguard.core.policy.problems import BadValue, Place
from egressguard.policy_file.sorted_patterns import SortedPatterns
from egressguard.tools.authoring.importers.common import DROPPED, read_simple, refuse, shown
from egressguard.tools.authoring.importers.squid_config import NAMES, Acl, BumpRule, Config, Term
from egressguard.tools.authoring.importers.squid_sources import networks_in, read_span
from egressguard.tools.authoring.init.draft import Draft

_LEAVE_ENCRYPTED = ("peek", "splice", "none", "terminate")


class Hosts:
    """Patterns, each with the place that names it."""

    def __init__(self, places: dict[Pattern, Place]) -> None:
        self.places = places

    @cached_property
    def _index(self) -> HostIndex[Pattern]:
        return HostIndex({pattern: pattern for pattern in self.places})

    @cached_property
    def _sorted(self) -> SortedPatterns:
        return SortedPatterns(self.places)

    @cached_property
    def names(self) -> "Hosts":
        """The patterns that are names, and not addresses."""
        return Hosts({pattern: place for pattern, place in self.places.items() if isinstance(pattern, str)})

    def over(self, pattern: Pattern) -> list[Pattern]:
        """The patterns that match every host that `pattern` matches."""
        return ([pattern] if pattern in self.places else []) + self._index.wider_than(pattern)

    def under(self, pattern: Pattern) -> list[Pattern]:
        return self._sorted.under(pattern)


class HostLists:
    """Reads each ACL once, and compares each pair of lists once."""

    def __init__(self, config: Config, draft: Draft) -> None:
        self._config = config
        self._draft = draft
        self._read: dict[tuple[Acl, bool], Hosts] = {}
        self._common: dict[tuple[Hosts, Hosts], Hosts] = {}

    def of(self, acl: Acl, *, denying: bool = False) -> Hosts:
        if (acl, denying) not in self._read:
            self._read[acl, denying] = Hosts(dict(self._patterns(acl, denying)))
        return self._read[acl, denying]

    def common(self, first: Hosts, second: Hosts | None) -> Hosts:
        """The patterns that match what both match."""
        if second is None:
            return first
        if (first, second) not in self._common:
            short, long = sorted((first, second), key=lambda hosts: len(hosts.places))
            found: dict[Pattern, Place] = {}
            for pattern, place in short.places.items():
                inside = [pattern] if long.over(pattern) else long.under(pattern)
                self._config.count_work(1 + len(inside), place)
                found |= {each: long.places.get(each, place) for each in inside}
            self._common[first, second] = Hosts(found)
        return self._common[first, second]

    def _patterns(self, acl: Acl, denying: bool) -> Iterator[tuple[Pattern, Place]]:
        if acl.unreadable:
            raise acl.unreadable
        for place, value in acl.values:
            try:
                yield from ((pattern, place) for pattern in _patterns(acl.kind, value))
            except ValueError:
                if denying and not (acl.kind in NAMES and "*" in value):
                    message = f"{shown(value)} cannot be carried over, and a denial is never left out"
                    refuse(place, message, "Write a domain, an address or a CIDR range")
                hint = " Squid has no * wildcard; it writes .example.org." if "*" in value else ""
                self._draft.remark(DROPPED, place, f"{shown(value)} matched no host in Squid.{hint}")


def _patterns(kind: str, value: str) -> Iterator[Pattern]:
    if kind == "dst":
        yield from networks_in(*read_span(value))
        return
    # Squid's word for a handshake without a name.
    if kind == "ssl::server_name" and value == "none":
        return
    pattern, port = read_simple(value.removeprefix("."))
    if port or isinstance(pattern, Wildcard):
        raise BadValue("not a domain", "Write a domain")
    yield pattern
    if value.startswith(".") and isinstance(pattern, str):
        yield Wildcard(f"*.{pattern}")


class TlsFilter:
    """What `ssl_bump terminate` does to each host that the `ssl_bump` lines name, and to all others."""

    def __init__(self, config: Config, lists: HostLists) -> None:
        self._lists = lists
        # None if a host that no line names passes.
        self.only: Hosts | None = None
        self.denied = Hosts({})
        # Whether Squid decrypts some tunnels. `http_access` then also judges the requests inside them.
        self.decrypts = any(rule.action not in _LEAVE_ENCRYPTED for rule in config.bump)
        # A line that we cannot judge may be left out only if it terminates no connection.
        self._rules = [rule for rule in config.bump if all(map(_can_judge, rule.terms))]
        ending = [rule for rule in config.bump if rule.action == "terminate"]
        if not ending or not all(_can_judge(term) for rule in ending for term in rule.terms):
            return
        named: dict[Pattern, Place] = {}
        for rule in self._rules:
            for term in rule.terms:
                if term.acl.kind in NAMES:
                    hosts = lists.of(term.acl, denying=rule.action == "terminate" and not term.negated)
                    config.count_work(len(hosts.places), rule.place)
                    named |= hosts.places
        config.count_work(len(named) * sum(len(rule.terms) for rule in self._rules), ending[0].place)
        passing = Hosts({pattern: place for pattern, place in named.items() if self._passes(pattern)})
        self.only = None if self._passes(None) else passing
        self.denied = Hosts(
            {
                pattern: place
                for pattern, place in named.items()
                if pattern not in passing.places and (self.only is None or passing.over(pattern))
            }
        )

    def _passes(self, pattern: Pattern | None) -> bool:
        """At each of three steps the first line that applies decides. `peek` and `stare` go on."""
        for step in ("sslbump1", "sslbump2", "sslbump3"):
            action = next(
                (rule.action for rule in self._rules if self._applies(rule, step, pattern)), "splice"
            )
            if action not in ("peek", "stare"):
                return action != "terminate"
        return False

    def _applies(self, rule: BumpRule, step: str, pattern: Pattern | None) -> bool:
        if step == "sslbump3" and rule.action in ("peek", "stare"):
            return False
        return all(self._holds(term.acl, step, pattern) != term.negated for term in rule.terms)

    def _holds(self, acl: Acl, step: str, pattern: Pattern | None) -> bool:
        if acl.kind in NAMES:
            return pattern is not None and bool(self._lists.of(acl).over(pattern))
        return acl.kind == "all" or any(value.lower() == step for _, value in acl.values[:3])


def _can_judge(term: Term) -> bool:
    return term.acl.kind in (*NAMES, "all", "at_step")
