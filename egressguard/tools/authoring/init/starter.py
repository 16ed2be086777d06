"""A first policy from the registries that the user's tools name."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from egressguard.core.policy.addresses import AddressClass, classify, needs_exact_entry
from egressguard.core.policy.hosts import Host, authority
from egressguard.core.policy.rules import WEB_PORTS
from egressguard.tools.authoring.editing.spelling import Fields
from egressguard.tools.authoring.init.draft import Draft, Entry
from egressguard.tools.authoring.registries.survey import Registry, Survey

_INTERNAL_ENDINGS = (".internal", ".local", ".lan", ".corp", ".intranet", ".home.arpa")
_UNLOCKING = "{host: NAME, addresses: [10.1.2.0/24]}"


@dataclass(slots=True)
class _Uses:
    trusted: list[Registry] = field(default_factory=list)
    doubted: list[Registry] = field(default_factory=list)


def starter(surveys: Iterable[Survey]) -> Draft:
    draft = Draft("An egressguard policy, written by `egressguard init` from your package tools' settings.")
    targets: dict[tuple[Host, int | None], _Uses] = {}
    for survey in surveys:
        for message in survey.gaps:
            draft.remark("note", survey.tool, message)
        for found in survey.registries:
            uses = targets.setdefault((found.host, None if found.port in WEB_PORTS else found.port), _Uses())
            (uses.doubted if found.doubt else uses.trusted).append(found)
    draft.top.allow = [_entry(host, port, uses) for (host, port), uses in targets.items()]

    mirrors = {
        found.tool: None
        for uses in targets.values()
        for found in uses.trusted
        if not found.built_in and isinstance(found.host, str)
    }
    if mirrors:
        draft.remark(
            "note",
            ", ".join(mirrors),
            f"a mirror on a private address is refused until its entry names the network: {_UNLOCKING}. "
            "A registry may also send downloads to a second host, which `egressguard learn` will show.",
        )
    return draft


def _entry(host: Host, port: int | None, uses: _Uses) -> Entry:
    found = uses.trusted or uses.doubted
    fields: Fields = {"host": authority(host, port) if port else str(host)}
    if found[0].raw_tcp:
        fields = {"host": authority(host, found[0].port), "protocol": "tcp"}
    comment = ", ".join(dict.fromkeys(f"{each.tool} {each.role}".strip() for each in found))
    held = not uses.trusted
    if held:
        comment += f": {found[0].doubt}"

    if host == "localhost":
        fields["addresses"] = ["127.0.0.1", "::1"]
    if host == "localhost" or (not isinstance(host, str) and needs_exact_entry(host)):
        kind = AddressClass.LOOPBACK if isinstance(host, str) else classify(host)
        comment, held = f"{comment}; this would open a {kind} address of the guard's machine", True
    elif isinstance(host, str) and ("." not in host or host.endswith(_INTERNAL_ENDINGS)):
        comment += "; looks internal, so it will need `addresses` (see below)"
    return Entry(fields, comment, held)
