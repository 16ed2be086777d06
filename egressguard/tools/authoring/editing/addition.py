"""Working out the edit that allows one host, and proving that it does nothing else."""

import math
from dataclasses import dataclass, replace

from egressguard.core.policy.hosts import read_port
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy, Scope
from egressguard.core.policy.patterns import Pattern, read_pattern, show
from egressguard.core.policy.problems import BadValue, Place, PolicyError
from egressguard.core.policy.rules import WEB_PORTS, Origin, Rule
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import parse
from egressguard.policy_file.entries import read_time
from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.editing.source import Source, Span, Uneditable
from egressguard.tools.authoring.editing.spelling import (
    Fields,
    entry_text,
    shortest,
    target_fields,
    time_text,
)
from egressguard.tools.authoring.lint.coverage import Denials, ending, groups_over
from egressguard.tools.authoring.presets import restricting_presets


class Impossible(Exception):
    """The entry cannot be added. The message says why, and what to do."""


class Denied(Impossible):
    """A `deny` entry would override the new entry."""


@dataclass(frozen=True, slots=True)
class NewEntry:
    pattern: Pattern
    port: int | None = None
    raw_tcp: bool = False
    expires: int | None = None
    client: str | None = None
    note: str | None = None
    override: bool = False

    @property
    def ports(self) -> frozenset[int]:
        return frozenset({self.port}) if self.port else WEB_PORTS

    @property
    def fields(self) -> Fields:
        more = {
            "protocol": self.raw_tcp and "tcp",
            "expires": self.expires and time_text(self.expires),
            "override": self.override,
            "note": self.note,
        }
        return target_fields(self.pattern, self.port) | {key: value for key, value in more.items() if value}


@dataclass(frozen=True, slots=True)
class Outcome:
    # "added", "renewed" or "unchanged".
    action: str
    # The entry that allows the host now, in the policy that `data` holds.
    rule: Rule
    data: bytes
    policy: Policy
    # Warnings about whatever keeps a part of the new entry from applying.
    cautions: tuple[str, ...] = ()


def plan(data: bytes, file: str, addition: NewEntry) -> Outcome:
    """Works out the edit.

    Raises PolicyError if the policy is already invalid, and Impossible if it cannot be edited.
    """
    policy = policy_from(data, file)
    addition = with_known_client(policy, addition)
    scope = scope_of(policy, addition)
    cautions = _check_denials(policy, addition)
    earlier = _earlier_entry(scope, addition)
    # A profile's presets are not in the file, so the file alone does not show that `override` is needed.
    lifts_profile = addition.override and bool(restricting_presets(addition.pattern))
    if standing := _sufficient_entry(scope, addition, earlier, lifts_profile):
        return Outcome("unchanged", standing, data, policy, cautions)
    if earlier and earlier.addresses and ending(earlier) < (addition.expires or math.inf):
        raise Impossible(
            f"renewing the entry at {earlier.place} would also open its `addresses` for longer. "
            "To mean that, change its `expires` by hand."
        )

    # `override` is written only where it is needed, or it would also loosen restrictions added later.
    try:
        outcome = _edit(data, file, policy, replace(addition, override=lifts_profile), earlier)
    except PolicyError as objection:
        try:
            outcome = _edit(data, file, policy, replace(addition, override=True), earlier)
        except PolicyError as error:
            raise Impossible(f"with that entry the policy would be invalid:\n{error}") from None
        if not addition.override:
            raise Impossible(f"{objection.problems[0].message}. To mean that, add --override.") from None
    return replace(outcome, cautions=cautions)


def with_known_client(policy: Policy, addition: NewEntry) -> NewEntry:
    if addition.client == DEFAULT_CLIENT and not policy.clients:
        addition = replace(addition, client=None)
    if addition.client is not None and addition.client not in policy.clients:
        names = ", ".join(policy.clients) or "none"
        raise Impossible(f"the policy has no client {quoted(addition.client)}. It has: {names}.")
    return addition


def scope_of(policy: Policy, addition: NewEntry) -> Scope:
    return policy.top if addition.client is None else policy.clients[addition.client].scope


def _check_denials(policy: Policy, addition: NewEntry) -> tuple[str, ...]:
    blocking = Denials(scope_of(policy, addition)).by_port(addition.pattern, addition.ports)
    if len(blocking) == len(addition.ports):
        denial = next(iter(blocking.values()))
        raise Denied(
            f"{show(addition.pattern)} is refused by `{denial.label}` at {denial.place}, which always wins."
            " Remove or narrow that entry first."
        )
    cautions = [f"port {port} stays refused by `{by.label}` at {by.place}" for port, by in blocking.items()]
    for client in policy.clients.values() if addition.client is None else ():
        for port, by in Denials(client.scope).by_port(addition.pattern, addition.ports).items():
            if port not in blocking:
                cautions.append(f"for {client.name} it stays refused by `{by.label}` at {by.place}")
    return tuple(dict.fromkeys(cautions))


def _earlier_entry(scope: Scope, addition: NewEntry) -> Rule | None:
    """An existing temporary entry for exactly the same access, whether or not it has expired."""
    origin = Origin.FILE if addition.client is None else Origin.CLIENT
    wanted = (addition.pattern, addition.ports, addition.raw_tcp, origin)
    same = (
        rule
        for rule in scope.written
        if (rule.pattern, rule.ports, rule.raw_tcp, rule.origin) == wanted
        and rule.expires is not None
        and not rule.restricted
    )
    return max(same, key=ending, default=None)


def _sufficient_entry(
    scope: Scope, addition: NewEntry, earlier: Rule | None, overriding: bool
) -> Rule | None:
    """An entry other than `earlier` that already allows as much for as long, alone or with others."""
    enough = [
        rule
        for group in groups_over(scope, addition.pattern)
        for rule in group.rules
        if rule is not earlier
        and not rule.restricted
        and (not overriding or (rule.override and rule.pattern == addition.pattern))
        and rule.ports & addition.ports
        and (rule.raw_tcp or not addition.raw_tcp)
        # A wider entry with `addresses` does not count, because this host may resolve outside them.
        and (rule.addresses is None or rule.pattern == addition.pattern)
        and ending(rule) >= (addition.expires or math.inf)
    ]
    return enough[0] if addition.ports <= {port for rule in enough for port in rule.ports} else None


def _edit(data: bytes, file: str, before: Policy, addition: NewEntry, earlier: Rule | None) -> Outcome:
    try:
        source = Source(data)
        section = section_of(source.root, addition.client)
        if earlier:
            # Renewing an override would loosen a restriction again, so the user must ask for it again.
            wanted = replace(earlier, expires=addition.expires, override=addition.override)
            _renew(source, _find(section.get("allow"), earlier), earlier, addition)
        else:
            wanted = Rule(
                addition.pattern,
                Place(file),
                ports=addition.ports,
                raw_tcp=addition.raw_tcp,
                expires=addition.expires,
                override=addition.override,
            )
            source.append(section, "allow", shortest(addition.fields))
        _check_syntax(changed := source.changed(), file)
        after = policy_from(changed, file)
        _verify(before, after, addition, wanted, earlier)
    except Uneditable:
        raise Impossible(
            "that `allow` list is shared through a YAML alias or laid out in a way that cannot be edited "
            f"safely. Add this entry by hand: {entry_text(addition.fields)}"
        ) from None
    rule = next((rule for rule in scope_of(after, addition).allow if rule == wanted), None)
    if rule is None:
        raise Impossible(
            f"a restricted entry for {show(addition.pattern)} would replace it. Edit that entry."
        )
    return Outcome("renewed" if earlier else "added", rule, changed, after)


def _check_syntax(data: bytes, file: str) -> None:
    """Raises Uneditable if the edit broke the YAML.

    That is our fault, and must not be reported as an error in the policy.
    """
    try:
        parse(data, file)
    except PolicyError:
        raise Uneditable from None


def section_of(root: Span, client: str | None) -> Span:
    if client is None:
        return root
    clients = root.get("clients")
    if not clients or not (section := clients.get(client, any_case=client == DEFAULT_CLIENT)):
        raise Uneditable
    return section


def _find(listed: Span | None, rule: Rule) -> Span:
    """The mapping that `rule` was read from. In JSON, many share a line."""
    waiting = [listed] if listed else []
    while waiting:
        span = waiting.pop()
        if span.kind == "list":
            waiting += span.children
        elif span.kind == "mapping" and span.line == rule.place.line and _reads_as(span, rule):
            return span
    raise Uneditable


def _reads_as(entry: Span, rule: Rule) -> bool:
    host, ports, expires = entry.get("host"), entry.get("ports"), entry.get("expires")
    if not host or not expires:
        return False
    try:
        pattern, port = read_pattern(host.text)
        listed = {read_port(each.text.strip()) for each in ports.children or [ports]} if ports else None
        found = (pattern, {port} if port else listed or WEB_PORTS, read_time(expires.text.strip()))
    except BadValue:
        return False
    return found == (rule.pattern, rule.ports, rule.expires)


def _renew(source: Source, entry: Span, earlier: Rule, addition: NewEntry) -> None:
    if addition.expires:
        source.put(entry, "expires", time_text(addition.expires))
    else:
        source.remove(entry, "expires")
    if addition.override != earlier.override:
        source.put(entry, "override", addition.override)
    if addition.note:
        source.put(entry, "note", addition.note)


def _verify(before: Policy, after: Policy, addition: NewEntry, wanted: Rule, earlier: Rule | None) -> None:
    """Raises Uneditable if the edit changed anything else.

    With anchors and merge keys, one line can apply to several clients.
    """
    if before.clients.keys() != after.clients.keys():
        raise Uneditable
    for name in (None, *before.clients):
        (old, old_rest), (new, new_rest) = own_part(before, name), own_part(after, name)
        intended = {wanted, earlier} if addition.client == name else set()
        if not set(old) ^ set(new) <= intended or old_rest != new_rest:
            raise Uneditable


def own_part(policy: Policy, client: str | None) -> tuple[tuple[Rule, ...], object]:
    """The `allow` entries of the top level or of one client, and the parts that no edit may change."""
    scope = policy.top if client is None else policy.clients[client].scope
    if client is not None and scope is policy.top:
        return (), (scope.mode, ())
    return scope.own_allow, (scope.mode, scope.own_deny)
