"""Which client a caller is."""

import hashlib
import math
from functools import lru_cache
from typing import Final

from egressguard.core.policy.hosts import Address
from egressguard.core.policy.model import DEFAULT_CLIENT, Client, Policy, Scope
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Request
from egressguard.core.policy.signers import TokenHosts, Verified


class Source:
    """Where a connection came from. A Unix socket's callers have no address."""

    __slots__ = ("_hash", "address", "listener")

    def __init__(self, listener: str, address: Address | None) -> None:
        self.listener: Final = listener
        self.address: Final = address
        # An address is slow to hash, and each connection looks its source up several times.
        self._hash: Final = hash((listener, address))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and (self.listener, self.address) == (other.listener, other.address)


class Identity:
    """A caller that is known: a client or, with a signed token, one of a client's sandboxes."""

    __slots__ = ("account", "client", "expires", "hosts", "probes", "sandbox", "verified")

    def __init__(
        self,
        client: str,
        account: str,
        sandbox: str | None = None,
        expires: float = math.inf,
        hosts: TokenHosts | None = None,
        probes: bool = False,
        verified: Verified | None = None,
    ) -> None:
        self.client: Final = client
        # The name that limits and shares count under: the client's name, or CLIENT/SANDBOX.
        self.account: Final = account
        self.sandbox: Final = sandbox
        self.expires: Final = expires
        self.hosts: Final = hosts
        # Whether the caller is `run --verify`, whose requests are meant to be refused.
        self.probes: Final = probes
        self.verified: Final = verified

    def scope(self, policy: Policy, request: Request) -> Scope:
        """The entries that decide this request."""
        if self.hosts and self.hosts.cover(request.host, request.port):
            client = policy.clients[self.client]
            return client.widest_scope or client.scope
        return policy.scope(self.client)


@lru_cache(maxsize=4096)
def whole_client(name: str) -> Identity:
    """The identity of a caller that has no signed token. All such callers of a client share it."""
    return Identity(name, name)


def identify(policy: Policy, source: Source, token: bytes | None) -> str | Reason:
    """The client's name, or why the caller is refused. Signed tokens are checked in `tokens`."""
    if not policy.clients:
        return DEFAULT_CLIENT
    callers = policy.callers
    if token:
        # The time of this look-up can tell something about a hash, but nothing about a token.
        holder = callers.by_token.get(hashlib.sha256(token).digest())
        if holder and comes_from(holder, source):
            return holder.name
        return Reason.CLIENT_NOT_ALLOWED

    sharing = [] if source.address is None else callers.by_address.covering(source.address)
    if source.listener in callers.by_listener:
        sharing.append(callers.by_listener[source.listener])
    # Only clients with tokens may share a source, so it is enough to look at the first of each.
    at_source = {clients[0].name: clients[0] for clients in sharing}
    for client in at_source.values():
        if not client.needs_token:
            # If one client matches by listener and another by address, we cannot tell which is meant.
            return client.name if len(at_source) == 1 else Reason.CLIENT_NOT_ALLOWED
    # A caller from a token client's own source must not become `default` by keeping its token back.
    if DEFAULT_CLIENT in policy.clients and not at_source:
        return DEFAULT_CLIENT
    return Reason.AUTHENTICATION_REQUIRED if policy.has_tokens else Reason.CLIENT_NOT_ALLOWED


def comes_from(client: Client, source: Source) -> bool:
    """Whether the client's token counts from there. Without `from`, it counts from anywhere."""
    if not (client.networks or client.listeners) or source.listener in client.listeners:
        return True
    return source.address is not None and any(source.address in network for network in client.networks)
