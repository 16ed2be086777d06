"""Working out the edit that takes back what `allow` added, and proving that it does nothing else."""

from collections import Counter
from dataclasses import dataclass

from egressguard.core.policy.model import Policy
from egressguard.core.policy.patterns import read_pattern, show
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.policy.rules import Origin, Rule
from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.editing.addition import (
    Impossible,
    NewEntry,
    own_part,
    scope_of,
    section_of,
    with_known_client,
)
from egressguard.tools.authoring.editing.source import Source, Span, Uneditable


@dataclass(frozen=True, slots=True)
class Removal:
    rules: tuple[Rule, ...]
    data: bytes
    policy: Policy


def plan_removal(data: bytes, file: str, unwanted: NewEntry) -> Removal:
    """Works out the edit.

    Without a port, it removes every unrestricted entry for the host. Raises PolicyError and Impossible.
    """
    policy = policy_from(data, file)
    unwanted = with_known_client(policy, unwanted)
    origin = Origin.FILE if unwanted.client is None else Origin.CLIENT
    found = [
        rule
        for rule in scope_of(policy, unwanted).written
        if (rule.pattern, rule.origin) == (unwanted.pattern, origin)
        and (not unwanted.port or unwanted.port in rule.ports)
    ]
    # A restricted entry is never removed. A wider entry could then apply, and allow more.
    plain = tuple(rule for rule in found if not rule.restricted)
    if not plain:
        raise Impossible(
            f"the entry at {found[0].place} is restricted. Edit it by hand."
            if found
            else f"that `allow` list has no entry for {show(unwanted.pattern)}."
        )
    for rule in plain:
        try:
            data, policy = _without(data, file, policy, unwanted, rule)
        except Uneditable:
            raise Impossible(f"the entry at {rule.place} cannot be removed safely. Do it by hand.") from None
    return Removal(plain, data, policy)


def _without(data: bytes, file: str, before: Policy, unwanted: NewEntry, rule: Rule) -> tuple[bytes, Policy]:
    """Tries each item that names the host, until the policy is the old one less that entry."""
    listed = section_of(Source(data).root, unwanted.client).get("allow")
    if not listed or listed.kind != "list":
        raise Uneditable
    for position, item in enumerate(listed.children):
        if not _names(item, rule):
            continue
        source = Source(data)
        source.remove_item(listed, position)
        try:
            after = policy_from(source.changed(), file)
        except PolicyError:
            continue
        if _removed_only(before, after, unwanted, rule):
            return source.changed(), after
    raise Uneditable


def _names(item: Span, rule: Rule) -> bool:
    host = item.get("host") if item.kind == "mapping" else item
    try:
        return bool(host and read_pattern(host.text.removeprefix("tcp://"))[0] == rule.pattern)
    except BadValue:
        return False


def _removed_only(before: Policy, after: Policy, unwanted: NewEntry, rule: Rule) -> bool:
    """Whether the edit removed that entry and nothing else.

    With anchors and merge keys, one line can apply to several clients.
    """
    if before.clients.keys() != after.clients.keys():
        return False
    for name in (None, *before.clients):
        (old, old_rest), (new, new_rest) = own_part(before, name), own_part(after, name)
        if Counter(old) != Counter([*new, *[rule] * (unwanted.client == name)]) or old_rest != new_rest:
            return False
    return True
