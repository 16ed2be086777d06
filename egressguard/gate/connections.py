"""Counting connections against the limits, in all and for each client or sandbox."""

import resource
from collections.abc import Callable
from contextlib import suppress

from egressguard.config.limits import Limits
from egressguard.gate import resolver
from egressguard.policy.identity import Identity, Source, identify
from egressguard.policy.model import DEFAULT_CLIENT, Policy
from egressguard.policy.reasons import Reason
from egressguard.protocols.attempt import Caller, Refusal

# File descriptors beside the two of each connection. Each use has its own, so none can starve another.
RACING_DIALS = 24
REFUSED_CONNECTIONS = 16
_ADMIN_CONNECTIONS = 64
# The log, the policy and its watch, secrets, listeners and the event loop.
_OWN_FILES = 48
RESERVED_FILES = RACING_DIALS + REFUSED_CONNECTIONS + resolver.MOST_SOCKETS + _ADMIN_CONNECTIONS + _OWN_FILES


class ConnectionLimits:
    def __init__(self, limits: Limits) -> None:
        self.capacity = _connections_that_fit(limits.connections)
        self._limits = limits
        self._for_one_client = limits.client_connections
        self._holders: dict[Caller, Identity] = {}
        # By account.
        self._counts: dict[str, int] = {}
        # Connections whose client is not known yet, oldest first, each with the call that ends it.
        self._unidentified: dict[Source, dict[Caller, Callable[[Refusal], None]]] = {}
        self.taken = 0

    def share_between(self, policy: Policy) -> None:
        """Whatever the limits say, one client of several cannot take every connection."""
        several = len(policy.clients) > 1 or policy.callers.key_files
        most = max(1, self.capacity * 3 // 4) if several else self.capacity + 1
        self._for_one_client = min(self._limits.client_connections, most)

    def open(self, caller: Caller, policy: Policy, evict: Callable[[Refusal], None]) -> None:
        """Count a new connection. Raises Refusal.

        A connection that has not said who it is gives way to a newer one. Otherwise one sandbox could lock
        out the others by opening connections and staying silent.
        """
        client = identify(policy, caller.source, None)
        # Until its head is read, a caller that looks like `default` may still show a token.
        known = not isinstance(client, Reason) and not (client == DEFAULT_CLIENT and policy.has_tokens)
        if known:
            self._check_share(client)
        elif len(self._unidentified.get(caller.source, ())) >= self._for_one_client:
            self._evict(caller.source, self._share_is_full())
        if self.taken >= self.capacity:
            full = Refusal(Reason.TOO_MANY_CONNECTIONS, f"the limit connections={self.capacity} is reached")
            if not self._unidentified:
                raise full
            self._evict(max(self._unidentified, key=lambda source: len(self._unidentified[source])), full)
        if known:
            self._count(caller, Identity(client, client))
        else:
            self._unidentified.setdefault(caller.source, {})[caller] = evict
            self.taken += 1

    def assign(self, caller: Caller, who: Identity) -> None:
        """Count a connection as that client's or sandbox's. Raises Refusal."""
        holder = self._holders.get(caller)
        if not holder or holder.account != who.account:
            self._check_share(who.account)
            self.close(caller)
            self._count(caller, who)

    def close(self, caller: Caller) -> None:
        if holder := self._holders.pop(caller, None):
            self.taken -= 1
            if left := self._counts.pop(holder.account) - 1:
                self._counts[holder.account] = left
        elif caller in (waiting := self._unidentified.get(caller.source, {})):
            self.taken -= 1
            del waiting[caller]
            if not waiting:
                del self._unidentified[caller.source]

    def is_identified(self, caller: Caller) -> bool:
        return caller in self._holders

    def holder(self, caller: Caller, policy: Policy) -> Identity | None:
        """Whose connection it is, when its request has a wrong token or none."""
        if caller in self._holders:
            return self._holders[caller]
        client = identify(policy, caller.source, None)
        return None if isinstance(client, Reason) else Identity(client, client)

    def _check_share(self, account: str) -> None:
        if self._counts.get(account, 0) >= self._for_one_client:
            raise self._share_is_full()

    def _share_is_full(self) -> Refusal:
        detail = f"the limit client_connections={self._for_one_client} is reached"
        return Refusal(Reason.TOO_MANY_CONNECTIONS, detail)

    def _count(self, caller: Caller, who: Identity) -> None:
        self._holders[caller] = who
        self._counts[who.account] = self._counts.get(who.account, 0) + 1
        self.taken += 1

    def _evict(self, source: Source, refusal: Refusal) -> None:
        caller, evict = next(iter(self._unidentified[source].items()))
        self.close(caller)
        evict(refusal)


def _connections_that_fit(wanted: int) -> int:
    """Raises the limit on open files as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + RESERVED_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, min(wanted, (soft - RESERVED_FILES) // 2))
