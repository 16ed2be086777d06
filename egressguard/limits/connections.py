"""Counting connections against the limits, in all and for each client or sandbox."""

import resource
from collections.abc import Callable
from contextlib import suppress

from egressguard.core import resolver
from egressguard.core.dial import RACING_DIALS
from egressguard.core.net.quota import share_of
from egressguard.core.policy.identity import Identity, Source, identify, whole_client
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.reasons import Reason
from egressguard.core.proxy.context import REFUSED_CONNECTIONS
from egressguard.core.settings import Limits
from egressguard.core.wire.attempt import Caller, Refusal
from egressguard.limits.counts import Row

# File descriptors beside the two of each connection. Each use has its own, so none can starve another.
_ADMIN_CONNECTIONS = 64
# The log, the policy and its watch, secrets, listeners and the event loop.
_OWN_FILES = 48
RESERVED_FILES = RACING_DIALS + REFUSED_CONNECTIONS + resolver.MOST_SOCKETS + _ADMIN_CONNECTIONS + _OWN_FILES
# However many workers divide a source's share, each has room for a burst of honest connections.
_FEWEST_UNIDENTIFIED = 16
# Connections whose client is not known yet are counted under this name, which no account has.
_UNIDENTIFIED = "/"


class ConnectionLimits:
    def __init__(self, limits: Limits, row: Row | None = None, workers: int = 1) -> None:
        """A worker has a `row`, through which the limits hold for all workers together."""
        self.capacity = connections_that_fit(limits.connections)
        self._limits = limits
        self._row = row
        self._workers = workers
        self._for_unidentified = limits.client_connections
        self._several_clients = False
        self._identified: dict[Caller, Identity] = {}
        # By account. A client's sandboxes are also counted together, under `_group`.
        self._counts: dict[str, int] = {}
        # Connections whose client is not known yet, oldest first, each with the call that ends it.
        self._unidentified: dict[Source, dict[Caller, Callable[[Refusal], None]]] = {}
        self.taken = 0

    def share_between(self, policy: Policy) -> None:
        """Whatever the limits say, each client leaves room for other clients, and each sandbox for others."""
        self._several_clients = len(policy.clients) > 1
        most = share_of(self.capacity) if self._several_clients else self.capacity + 1
        if policy.callers.key_files:
            most = share_of(min(most, self.capacity))
        share = max(1, min(self._limits.client_connections, most))
        # A worker can end only its own connections, so these are divided between the workers.
        self._for_unidentified = max(share // self._workers, min(share, _FEWEST_UNIDENTIFIED))

    def open(self, caller: Caller, policy: Policy, evict: Callable[[Refusal], None]) -> None:
        """Count a new connection. Raises Refusal.

        A connection whose identity is not known yet is closed to make room for a newer one. Otherwise one
        sandbox could lock out the others by opening connections and staying silent.
        """
        client = identify(policy, caller.source, None)
        self._add_total(1)
        try:
            # Until its head is read, a caller that looks like `default` may still show a token.
            if not isinstance(client, Reason) and not (client == DEFAULT_CLIENT and policy.has_tokens):
                self._count_as(caller, whole_client(client))
            elif len(self._unidentified.get(caller.source, ())) >= self._for_unidentified:
                self._evict(caller.source, _share_is_full(self._for_unidentified))
            if self._total() > self.capacity:
                self._make_room()
        except Refusal:
            self._uncount(caller)
            self._add_total(-1)
            raise
        if caller not in self._identified:
            self._unidentified.setdefault(caller.source, {})[caller] = evict
            self._add(_UNIDENTIFIED, 1)

    def assign(self, caller: Caller, identity: Identity) -> None:
        """Count a connection as that client's or sandbox's. Raises Refusal."""
        earlier = self._identified.get(caller)
        if earlier and earlier.account == identity.account:
            return
        # Two kinds of caller are not in the total yet: a replay under mitmproxy, and a connection that was
        # just evicted.
        new = 0 if earlier or caller in self._unidentified.get(caller.source, ()) else 1
        self._add_total(new)
        try:
            self._count_as(caller, identity)
        except Refusal:
            self._add_total(-new)
            raise

    def close(self, caller: Caller) -> None:
        if self._uncount(caller):
            self._add_total(-1)

    def is_identified(self, caller: Caller) -> bool:
        return caller in self._identified

    def identity(self, caller: Caller, policy: Policy) -> Identity | None:
        """The identity to use for a request that has a wrong token or none."""
        if caller in self._identified:
            return self._identified[caller]
        client = identify(policy, caller.source, None)
        return None if isinstance(client, Reason) else whole_client(client)

    def _count_as(self, caller: Caller, identity: Identity) -> None:
        """If this raises Refusal, the connection still counts as it did before."""
        earlier = self._identified.get(caller)
        self._count_for(identity, 1)
        try:
            self._check_share(identity, caller in self._unidentified.get(caller.source, ()), earlier)
        except Refusal:
            self._count_for(identity, -1)
            raise
        self._uncount(caller)
        self._identified[caller] = identity

    def _check_share(self, identity: Identity, was_unidentified: bool, earlier: Identity | None) -> None:
        """The shares are those of a `Quota`. The new connection is counted already. Raises Refusal."""
        total, limit = self._total(), self._limits.client_connections
        # With so few connections, no account can be past its share, so the other counts need not be read.
        if total <= min(limit, share_of(share_of(self.capacity))):
            return
        own = self._in_all_workers(identity.account)
        if own > limit:
            raise _share_is_full(limit)
        # Unidentified connections give way to others, so they leave each share as it is.
        room = self.capacity - total + self._in_all_workers(_UNIDENTIFIED) - was_unidentified
        if self._several_clients:
            of_client = self._in_all_workers(identity.client) + self._in_all_workers(_group(identity))
            of_client -= bool(earlier and earlier.client == identity.client)
            # An operator who lowers client_connections has divided the connections already.
            promised = limit if limit < share_of(self.capacity) else 1
            room = min(room, max(promised, share_of(room + of_client)) - of_client)
            if room < 0:
                raise self._leave_room("the client")
        if identity.sandbox and own > max(1, share_of(room + own)):
            raise self._leave_room("the sandbox")

    def _leave_room(self, whose: str) -> Refusal:
        detail = f"{whose} has its share of the limit connections={self.capacity}"
        return Refusal(Reason.TOO_MANY_CONNECTIONS, detail)

    def _uncount(self, caller: Caller) -> bool:
        """Takes a connection out of its account. Returns whether it was in one."""
        if earlier := self._identified.pop(caller, None):
            self._count_for(earlier, -1)
            return True
        waiting = self._unidentified.get(caller.source)
        if not waiting or caller not in waiting:
            return False
        del waiting[caller]
        self._add(_UNIDENTIFIED, -1)
        if not waiting:
            del self._unidentified[caller.source]
        return True

    def _total(self) -> int:
        return self.taken + (self._row.others_total() if self._row else 0)

    def _in_all_workers(self, account: str) -> int:
        return self._counts.get(account, 0) + (self._row.others_count(account) if self._row else 0)

    def _count_for(self, identity: Identity, change: int) -> None:
        self._add(identity.account, change)
        if identity.sandbox:
            self._add(_group(identity), change)

    def _add(self, account: str, change: int) -> None:
        if count := self._counts.pop(account, 0) + change:
            self._counts[account] = count
        if self._row:
            self._row.set_count(account, count)

    def _add_total(self, change: int) -> None:
        self.taken += change
        if self._row:
            self._row.set_total(self.taken)

    def _make_room(self) -> None:
        full = Refusal(Reason.TOO_MANY_CONNECTIONS, f"the limit connections={self.capacity} is reached")
        if not self._unidentified:
            raise full
        self._evict(max(self._unidentified, key=lambda source: len(self._unidentified[source])), full)

    def _evict(self, source: Source, refusal: Refusal) -> None:
        caller, evict = next(iter(self._unidentified[source].items()))
        self.close(caller)
        evict(refusal)


def _share_is_full(limit: int) -> Refusal:
    return Refusal(Reason.TOO_MANY_CONNECTIONS, f"the limit client_connections={limit} is reached")


def _group(identity: Identity) -> str:
    """Where a client's sandboxes are counted together. No account has this name, as it names no sandbox."""
    return f"{identity.client}/"


def connections_that_fit(wanted: int) -> int:
    """How many of `wanted` connections fit, once the limit on open files is as high as it can be set."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + RESERVED_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, min(wanted, (soft - RESERVED_FILES) // 2))
