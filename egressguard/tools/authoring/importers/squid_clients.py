"""Writing what Squid allows: what all sources share goes at the top level, and the rest under clients."""

from collections.abc import Iterable
from dataclasses import dataclass

from egressguard.core.policy.model import DEFAULT_CLIENT
from egressguard.core.policy.patterns import Pattern, show
from egressguard.core.policy.problems import Place
from egressguard.tools.authoring.editing.spelling import target_fields
from egressguard.tools.authoring.importers.common import CHANGED, ClientNames, allow_entry
from egressguard.tools.authoring.importers.squid_config import Config, set_bits
from egressguard.tools.authoring.importers.squid_hosts import Hosts
from egressguard.tools.authoring.importers.squid_sources import UNNAMED, Sources
from egressguard.tools.authoring.init.draft import Draft, Section

# The listener of a jail, which has no address.
_JAIL = "run"


@dataclass(frozen=True, slots=True)
class HostsOnPorts:
    """What one `http_access allow` line grants."""

    hosts: Hosts
    ports: tuple[int, ...]


def write_entries(
    draft: Draft, config: Config, section: Section, grants: Iterable[HostsOnPorts], objection: str = ""
) -> None:
    """One entry for each host, with the ports of all its grants."""
    found: dict[Pattern, tuple[Place, set[int]]] = {}
    for grant in grants:
        config.count_work(4 * len(grant.hosts.places), Place(config.file))
        for pattern, place in grant.hosts.places.items():
            found.setdefault(pattern, (place, set()))[1].update(grant.ports)
    for pattern, (place, ports) in found.items():
        fields = target_fields(pattern) | ({"ports": sorted(ports)} if ports and ports != {80, 443} else {})
        allow_entry(draft, section, place, pattern, fields, objection)


def write_grants(
    draft: Draft, config: Config, sources: Sources, source_bits_of: dict[HostsOnPorts, int]
) -> None:
    """Sources that get the same entries become one client, so that no source matches two clients."""
    grants_of: dict[int, list[HostsOnPorts]] = {span: [] for span in set_bits(sources.everyone)}
    for grant, source_bits in source_bits_of.items():
        config.count_work(source_bits.bit_count() // 4, Place(config.file))
        for span in set_bits(source_bits):
            grants_of[span].append(grant)
    clients: dict[tuple[HostsOnPorts, ...], list[int]] = {}
    for span, granted in grants_of.items():
        clients.setdefault(tuple(granted), []).append(span)
    # Sources that get nothing need no client, unless they would otherwise match `default`.
    if not grants_of[UNNAMED]:
        del clients[()]
    shared = set(source_bits_of).intersection(*clients)
    write_entries(draft, config, draft.top, (grant for grant in source_bits_of if grant in shared))
    if not clients or (len(clients) == 1 and grants_of[UNNAMED]):
        return

    names = ClientNames(_JAIL)
    # A jail is on the guard's own machine. If Squid gave that nothing, the jail gets what all clients share.
    jail = tuple(grants_of[sources.loopback()])
    for grants, spans in clients.items():
        name, section = DEFAULT_CLIENT, Section()
        if UNNAMED not in spans:
            name = names.take(sources.name(spans))
            section.sources = [show(network) for network in sources.networks(spans)]
            message = f"the source {name} is now a client."
            if grants == jail and not grants_of[UNNAMED]:
                section.sources.append(f"listener:{_JAIL}")
                message += f" A jail has no address: it is this client by `listener:{_JAIL}`."
            draft.remark(CHANGED, config.file, message)
        write_entries(draft, config, section, (grant for grant in grants if grant not in shared))
        draft.clients[name] = section
    if not jail and not grants_of[UNNAMED]:
        draft.clients[_JAIL] = Section(sources=[f"listener:{_JAIL}"])
        message = (
            f"a jail has no address, so it is the client {_JAIL}, with the hosts that all sources share."
        )
        draft.remark(CHANGED, config.file, message)
