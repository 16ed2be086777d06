"""Counting connections against the limits, in all and for each client."""

from collections import Counter

from egressguard.gate.limits import Limits, connections_that_fit
from egressguard.gate.passage import Caller, Objection
from egressguard.policy.reasons import Reason


class Seats:
    def __init__(self, limits: Limits) -> None:
        self.capacity = connections_that_fit(limits.connections)
        self.taken = 0
        self._limits = limits
        self._for_one_client = limits.client_connections
        self._by_client: Counter[str | None] = Counter()

    def share_between(self, clients: int) -> None:
        """Where the file limit leaves fewer seats than asked for, one client still cannot take them all."""
        limits = self._limits
        shrink = self.capacity / limits.connections if clients > 1 else 1
        self._for_one_client = max(1, int(limits.client_connections * shrink))

    def take(self, caller: Caller, client: str | None) -> None:
        """Seat a caller, or move it once its token has told who it is. Raises Objection."""
        if caller.counted and caller.client == client:
            return
        if not caller.counted and self.taken >= self.capacity:
            raise Objection(Reason.TOO_MANY_CONNECTIONS, f"the limit connections={self.capacity} is reached")
        if self._by_client[client] >= self._for_one_client:
            detail = f"the limit client_connections={self._for_one_client} is reached"
            raise Objection(Reason.TOO_MANY_CONNECTIONS, detail)
        self.leave(caller)
        caller.client, caller.counted = client, True
        self._by_client[client] += 1
        self.taken += 1

    def leave(self, caller: Caller) -> None:
        if caller.counted:
            caller.counted = False
            self._by_client[caller.client] -= 1
            self.taken -= 1
