"""What `--allow` adds to the file's entries: hosts, and the presets and API keys of a profile."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.paths import PathSet
from egressguard.core.policy.patterns import Pattern
from egressguard.core.policy.problems import Problem
from egressguard.core.policy.rules import Credential, Origin, Rule
from egressguard.policy_file.document import Node, Pairs
from egressguard.policy_file.entries import read_allow
from egressguard.policy_file.fields import Reader
from egressguard.policy_file.narrowing import lists_more, paths_in_both, within_limits

# preset:NAME
PRESET = "preset:"
# credential:HOST:HEADER:VARIABLE, or with a gateway's URL in place of HOST
CREDENTIAL = "credential:"
_KEY = re.compile(
    rf"{CREDENTIAL}(?P<host>(?P<url>(?i:https)://[^/]+)|[^:]*)(?(url)(?P<path>/.*)?)"
    r":(?P<header>[^:]*):(?P<variable>[^:]*)"
)


def with_flags(
    rules: list[Rule], flags: Sequence[str], reader: Reader, preset: Callable[[str], list[Rule]]
) -> tuple[list[Rule], set[Pattern], list[Rule]]:
    """The file's entries together with those of the flags.

    Also the hosts that the flags' presets restrict, and the entries that list more than those presets allow.
    `preset` returns a preset's entries, or raises BadValue.
    """
    hosts: list[Rule] = []
    from_presets: list[Rule] = []
    keys: list[Rule] = []
    gateways: list[Rule] = []
    for number, text in enumerate(flags, 1):
        if text.startswith(PRESET):
            from_presets += reader.value(Node(number, text.removeprefix(PRESET)), preset) or []
        elif written := _KEY.fullmatch(text):
            if key := read_allow(reader, _key_entry(number, written), Origin.FLAG):
                keys.append(key)
                gateways += [key] if written["url"] else []
        else:
            hosts += filter(None, [read_allow(reader, Node(number, text), Origin.FLAG)])
    rules, held_back = _with_request_rules(rules, from_presets, reader)
    from_presets = list(_not_replaced(from_presets, rules))
    strict = {rule.pattern for rule in from_presets if rule.restricted}
    # A key restricts its host too. With it, a plain entry for another port would take the key there.
    in_presets = {rule.pattern for rule in (*rules, *from_presets) if rule.origin is Origin.PRESET}
    strict |= {key.pattern for key in keys} & in_presets
    rules = [*without_loosening(rules, strict), *from_presets, *hosts]
    for pattern in {key.pattern for key in gateways}:
        rules = _narrowed(rules, [key for key in gateways if key.pattern == pattern])
    # An API key is only added to a host that is already allowed. If the file gives that host a credential,
    # the file's is used.
    taken = {rule.pattern for rule in rules if rule.credentials}
    # A host gets each of its keys, and the later of two for the same header.
    wanted: dict[Pattern, dict[str, Credential]] = {}
    for key in keys:
        wanted.setdefault(key.pattern, {}).update(
            (str(each.header).lower(), each) for each in key.credentials
        )
    rules = [
        replace(rule, credentials=tuple(wanted[rule.pattern].values()))
        if rule.pattern in wanted and not rule.raw_tcp and (rule.starts or rule.pattern not in taken)
        else rule
        for rule in rules
    ]
    return rules, strict, held_back


def _key_entry(line: int, written: re.Match[str]) -> Node:
    credential = _mapping(
        line, header=Node(line, written["header"]), from_env=Node(line, written["variable"])
    )
    path = (written["path"] or "").rstrip("/")
    paths = {"paths": Node(line, f"{path}/**")} if path else {}
    return _mapping(line, host=Node(line, written["host"]), credential=credential, **paths)


def _narrowed(rules: list[Rule], keys: list[Rule]) -> list[Rule]:
    """Narrows a gateway's host to the port and paths of its URL. Another customer may have the rest."""
    host, ports = keys[0].pattern, keys[0].ports
    own = [rule for rule in rules if rule.pattern == host]
    if any(rule.credentials for rule in own):
        return rules
    wider = HostIndex({rule.pattern: rule.pattern for rule in rules}).wider_than(host)
    covering = [*own, *(rule for rule in rules if rule.pattern in wider)]
    paths = None
    if all(key.paths for key in keys):
        paths = PathSet([path for key in keys for path in key.paths or ()])
    narrowed = [
        replace(rule, pattern=host, ports=ports, paths=paths_in_both(rule.paths, paths))
        # A wildcard's entry does not apply to a host that a narrower entry restricts.
        for rule in (own if any(each.restricted for each in covering) else covering)
        if ports <= rule.ports and not rule.raw_tcp
    ]
    # An entry with no paths would allow them all.
    narrowed = [rule for rule in narrowed if rule.paths is None or len(rule.paths)]
    return [rule for rule in rules if rule.pattern != host] + narrowed


def _with_request_rules(
    own: list[Rule], from_presets: list[Rule], reader: Reader
) -> tuple[list[Rule], list[Rule]]:
    """The file's entries, held to the profile's rules for requests, and those that lost something by it."""
    lifted = {rule.pattern for rule in own if rule.origin is Origin.PRESET}
    limits: dict[Pattern, list[Rule]] = {}
    for rule in from_presets:
        if rule.limits_requests and rule.pattern not in lifted:
            limits.setdefault(rule.pattern, []).append(rule)
    rivals = [rule for rule in own if rule.pattern in limits and rule.protocols]
    rules: list[Rule] = []
    held_back: list[Rule] = []
    for rule in own:
        # An entry for a protocol allows only the operations that it names.
        if rule.pattern not in limits or rule.protocols or rule.override or not _has_own_terms(rule):
            rules.append(rule)
            continue
        beside = [each for each in rivals if each.pattern == rule.pattern]
        parts = list(within_limits(rule, limits[rule.pattern], beside))
        rules += parts
        held_back += [rule] if lists_more(rule, parts) else []
    # With no entry left, the profile's would come back and allow what the file meant to forbid.
    left = {(rule.pattern, rule.expires) for rule in rules if rule.pattern in limits and _has_own_terms(rule)}
    for rule in held_back:
        if left.isdisjoint({(rule.pattern, None), (rule.pattern, rule.expires)}):
            message = f"{rule.label} allows no request that {limits[rule.pattern][0].place.file} allows too"
            reader.findings.add(
                Problem(rule.place, message, "Say `override: true` to lift that preset's rules")
            )
    return rules, held_back


def _not_replaced(from_presets: list[Rule], own: list[Rule]) -> Iterator[Rule]:
    """A host's own terms in the policy file replace a profile's entries for it, but only while they last."""
    patterns = {rule.pattern for rule in from_presets}
    rivals = [rule for rule in own if rule.pattern in patterns]
    for rule in from_presets:
        ends = [
            math.inf if each.expires is None else each.expires
            for each in rivals
            if each.pattern == rule.pattern
            and (_has_own_terms(each) or (each.override and rule.ports <= each.ports))
        ]
        if math.inf not in ends:
            yield replace(rule, starts=max(ends)) if ends else rule


def _has_own_terms(rule: Rule) -> bool:
    """False for every entry that `allow` and `approve` write."""
    return rule.origin is Origin.PRESET or rule.restricted or rule.inspect or rule.addresses is not None


def without_effect(rules: list[Rule], strict: set[Pattern]) -> list[Rule]:
    """The plain entries for hosts that a profile restricts.

    They are no error, because the same file also serves runs without that profile.
    """
    if not strict:
        return []
    index = HostIndex(dict.fromkeys(strict, True))
    plain = (rule for rule in rules if not (rule.override or _has_own_terms(rule)))
    return [rule for rule in plain if rule.pattern in strict or index.wider_than(rule.pattern)]


def without_loosening(rules: list[Rule], strict: set[Pattern]) -> list[Rule]:
    left_out = set(map(id, without_effect(rules, strict)))
    return [rule for rule in rules if id(rule) not in left_out]


def _mapping(line: int, **fields: Node) -> Node:
    return Node(line, Pairs((Node(line, key), value) for key, value in fields.items()))
