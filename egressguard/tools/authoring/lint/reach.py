"""Entries that allow more than they seem to."""

import re
from collections.abc import Iterator
from ipaddress import ip_network

from egressguard.config.services import SERVICES, SHARED_STORES, lineage
from egressguard.core.policy.addresses import AddressClass, Network, classify
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.model import Policy, Scope
from egressguard.core.policy.patterns import Pattern, Wildcard, show
from egressguard.core.policy.problems import Problem
from egressguard.core.policy.rules import Origin, Rule
from egressguard.tools.authoring.lint import services
from egressguard.tools.authoring.lint.coverage import Denials, ending

# By IP version: a prefix this short, or shorter, is broad.
_BROAD = {4: 16, 6: 48}
_RESOLVERS = [ip_network(text) for text in services.RESOLVER_ADDRESSES.split()]
_REGIONAL_S3 = re.compile(r"s3[.-](?:dualstack\.)?[a-z0-9-]+\.amazonaws\.com")
# A warning names at most this many of the shared entries that undo one client's restriction.
_MOST_SHARED_SIBLINGS = 10
_WAY_OUT = "Remove it, or restrict it with `methods` and `paths`"


def is_broad(network: Network) -> bool:
    return network.prefixlen <= _BROAD[network.version]


def reach(denials: Denials, rule: Rule) -> Iterator[Problem]:
    pattern = rule.pattern
    for network in (rule.addresses or ()) if isinstance(pattern, str) else (pattern,):
        if is_broad(network):
            message = f"{network} is a broad range, of {network.num_addresses:,} addresses"
            yield Problem(rule.place, message, "List the subnets or addresses that are needed")
        elif network.num_addresses == 1 and classify(network[0]) is AddressClass.METADATA:
            message = f"{show(network)} is a cloud metadata address, which hands out credentials"
            yield Problem(rule.place, message, "Remove it, and give the agent only the secret it needs")

    if isinstance(pattern, Wildcard) and (shared := services.shared_domain(pattern.suffix)):
        what = "is over" if shared == pattern.suffix else f"takes in {shared},"
        message = f"{pattern} {what} a public suffix or shared-tenant domain, where anyone can get a name"
        yield Problem(rule.place, message, "List the exact hosts")
    elif rule.paths is None and not rule.protocols and (service := _service(denials, rule)):
        message = f"{rule.label} reaches {service}, through which an agent can send data to anyone"
        yield Problem(rule.place, message, _WAY_OUT)


def _service(denials: Denials, rule: Rule) -> str | None:
    def is_open(pattern: Pattern) -> bool:
        return not denials.of_all(pattern, rule.ports)

    pattern = rule.pattern
    if not isinstance(pattern, str):
        inside = (each for each in _RESOLVERS if each.network_address in pattern and is_open(each))
        return next((f"a DNS-over-HTTPS service ({show(each)})" for each in inside), None)
    name = pattern.removeprefix("*.")
    if pattern in SHARED_STORES or _REGIONAL_S3.fullmatch(pattern):
        return "every customer's storage" if is_open(pattern) else None
    for domain in lineage(name):
        if domain in SERVICES and is_open(pattern):
            return SERVICES[domain]
    for domain in services.services_under().get(name, ()) if isinstance(pattern, Wildcard) else ():
        if is_open(Hostname(domain)):
            return f"{SERVICES[domain]} ({domain})"
    return None


class Sites:
    """Finds restrictions that another host of the same site undoes.

    Such hosts often share logins and servers, so one may accept what the other refuses.
    """

    def __init__(self, policy: Policy, now: float) -> None:
        self._now = now
        self._restricts = any(rule.restricted for rule in policy.rules)
        self._shared_limits, self._shared_open = self._by_site(policy.top)

    def undone_restrictions(self, scope: Scope, denials: Denials) -> Iterator[Problem]:
        limits, unrestricted = self._by_site(scope) if scope.shared else ({}, self._shared_open)
        for site in dict.fromkeys([*limits, *unrestricted]):
            candidates = [each[site] for each in (self._shared_limits, limits) if site in each]
            if not candidates:
                continue
            limit = max(candidates, key=lambda rule: rule.origin)
            siblings = unrestricted.get(site, [])
            if limit is not self._shared_limits.get(site):
                shared = self._shared_open.get(site, [])[:_MOST_SHARED_SIBLINGS]
                siblings = siblings + [rule for rule in shared if rule.pattern not in scope.own_groups]
            for rule in siblings:
                both_presets = limit.origin == rule.origin == Origin.PRESET
                if not both_presets and not denials.of_all(rule.pattern, rule.ports):
                    yield _undone(limit, rule)

    def _by_site(self, scope: Scope) -> tuple[dict[str, Rule], dict[str, list[Rule]]]:
        """Groups the scope's own entries by site: each site's restricted entry, and its unrestricted ones."""
        limits: dict[str, Rule] = {}
        unrestricted: dict[str, list[Rule]] = {}
        # Where both a preset and the user restrict a site, the user's entry is the one to name.
        for rule in sorted(scope.own_in_force, key=lambda rule: -rule.origin) if self._restricts else ():
            if not isinstance(rule.pattern, str) or ending(rule) <= self._now:
                continue
            if rule.restricted:
                limits.setdefault(_site(rule), rule)
            elif not rule.override or rule.origin == Origin.PRESET:
                unrestricted.setdefault(_site(rule), []).append(rule)
        return limits, unrestricted


def _undone(limit: Rule, rule: Rule) -> Problem:
    if rule.origin == Origin.PRESET:
        message = f"the restriction on {limit.label} may be undone by its unrestricted sibling"
        fix = "Write a restricted entry for that host too, or deny it"
        return Problem(limit.place, f"{message} {rule.label} at {rule.place}", fix)
    message = f"{rule.label} is unrestricted, and may undo the restriction on its sibling"
    fix = "Restrict it too, or say `override: true` to mean that"
    return Problem(rule.place, f"{message} {limit.label} at {limit.place}", fix)


def _site(rule: Rule) -> str:
    return services.site_of(rule.label.removeprefix("*."))
