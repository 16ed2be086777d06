"""Entries that allow more than they seem to."""

import re
from collections.abc import Iterator
from ipaddress import ip_network

from egressguard.authoring.lint import services
from egressguard.authoring.lint.coverage import Denials, ending
from egressguard.policy.addresses import AddressClass, Network, classify
from egressguard.policy.hosts import Hostname
from egressguard.policy.model import Scope
from egressguard.policy.patterns import Pattern, Wildcard, show
from egressguard.policy.problems import Problem
from egressguard.policy.rules import Origin, Rule

# By IP version: a prefix this short, or shorter, is broad.
_BROAD = {4: 16, 6: 48}
_RESOLVERS = [ip_network(text) for text in services.RESOLVER_ADDRESSES.split()]
_REGIONAL_S3 = re.compile(r"s3[.-](?:dualstack\.)?[a-z0-9-]+\.amazonaws\.com")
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
    elif rule.paths is None and (service := _service(denials, rule)):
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
    if pattern in services.SHARED_STORES or _REGIONAL_S3.fullmatch(pattern):
        return "every customer's storage" if is_open(pattern) else None
    for domain in services.lineage(name):
        if domain in services.SERVICES and is_open(pattern):
            return services.SERVICES[domain]
    for domain in services.services_under().get(name, ()) if isinstance(pattern, Wildcard) else ():
        if is_open(Hostname(domain)):
            return f"{services.SERVICES[domain]} ({domain})"
    return None


def undone_restrictions(scope: Scope, denials: Denials, now: float) -> Iterator[Problem]:
    """Hosts of one site tend to share accounts and servers, so what one refuses another may take."""
    named = [rule for rule in scope.allow if isinstance(rule.pattern, str) and now < ending(rule)]
    limits: dict[str, Rule] = {}
    # Where both a preset and the user restrict a site, the user's entry is the one to name.
    for rule in sorted((rule for rule in named if rule.restricted), key=lambda rule: -rule.origin):
        limits.setdefault(_site(rule), rule)
    for rule in named if limits else ():
        if rule.restricted or (rule.override and rule.origin != Origin.PRESET):
            continue
        limit = limits.get(_site(rule))
        if limit is None or limit.origin == rule.origin == Origin.PRESET:
            continue
        if rule.origin == Origin.PRESET:
            message = f"the restriction on {limit.label} may be undone by its unrestricted sibling"
            mend = "Write a restricted entry for that host too, or deny it"
            problem = Problem(limit.place, f"{message} {rule.label} at {rule.place}", mend)
        else:
            message = f"{rule.label} is unrestricted, and may undo the restriction on its sibling"
            mend = "Restrict it too, or say `override: true` to mean that"
            problem = Problem(rule.place, f"{message} {limit.label} at {limit.place}", mend)
        if not denials.of_all(rule.pattern, rule.ports):
            yield problem


def _site(rule: Rule) -> str:
    return services.site_of(rule.label.removeprefix("*."))
