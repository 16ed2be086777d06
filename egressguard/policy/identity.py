"""Which client a caller is."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

from egressguard.policy.hosts import Address
from egressguard.policy.model import DEFAULT_CLIENT, Client, Policy
from egressguard.policy.problems import Problem
from egressguard.policy.reasons import Reason


@dataclass(frozen=True, slots=True)
class Source:
    """Where a connection came from. A Unix socket's callers have no address."""

    listener: str
    address: Address | None


def identify(policy: Policy, source: Source, token: bytes | None) -> str | Reason:
    """The client's name, or why the caller is refused."""
    if not policy.clients:
        return DEFAULT_CLIENT
    clients = policy.clients.values()
    if token:
        digest = hashlib.sha256(token).digest()
        holders = [c for c in clients if c.token_sha256 and hmac.compare_digest(c.token_sha256, digest)]
        if holders and (not _has_sources(holders[0]) or _comes_from(holders[0], source)):
            return holders[0].name
        return Reason.CLIENT_NOT_ALLOWED
    at_source = [client for client in clients if _comes_from(client, source)]
    matches = [client for client in at_source if client.token_sha256 is None]
    if matches:
        # One client by its listener and another by its range: we cannot tell which is meant.
        return matches[0].name if len(at_source) == 1 else Reason.CLIENT_NOT_ALLOWED
    # A caller from a token client's own source must not become `default` by keeping its token back.
    if DEFAULT_CLIENT in policy.clients and not at_source:
        return DEFAULT_CLIENT
    if any(client.token_sha256 for client in clients):
        return Reason.AUTHENTICATION_REQUIRED
    return Reason.CLIENT_NOT_ALLOWED


def _has_sources(client: Client) -> bool:
    return bool(client.networks or client.listeners)


def _comes_from(client: Client, source: Source) -> bool:
    if source.listener in client.listeners:
        return True
    return source.address is not None and any(source.address in network for network in client.networks)


def clashes(clients: Iterable[Client]) -> list[Problem]:
    """Pairs of clients that one caller could match."""
    problems = []
    for first, second in combinations(clients, 2):
        if first.token_sha256 and second.token_sha256:
            shared = "a token" if first.token_sha256 == second.token_sha256 else None
        elif first.listeners & second.listeners:
            shared = "a listener"
        else:
            overlap = any(
                one.version == other.version and one.overlaps(other)
                for one in first.networks
                for other in second.networks
            )
            shared = "an address" if overlap else None
        if shared:
            message = (
                f"the clients {first.name} and {second.name} share {shared}, so one caller could match both"
            )
            problems.append(Problem(second.place, message, "Give each its own"))
    return problems
