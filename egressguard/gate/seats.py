"""Counting connections against the limits, in all and for each client."""

from egressguard.config.limits import Limits, connections_that_fit
from egressguard.gate.passage import Caller, Objection, Share
from egressguard.policy.reasons import Reason


class Seats:
    def __init__(self, limits: Limits) -> None:
        self.capacity = connections_that_fit(limits.connections)
        self.taken = 0
        self._limits = limits
        self._for_one_client = limits.client_connections
        self._shares: dict[Share, int] = {}

    def share_between(self, clients: int) -> None:
        """Where the file limit leaves fewer seats than asked for, one client still cannot take them all."""
        self._for_one_client = self._limits.client_connections
        if clients > 1 and self.capacity < self._limits.connections:
            self._for_one_client = min(self._for_one_client, max(1, self.capacity * 3 // 4))

    def take(self, caller: Caller, share: Share) -> None:
        """Seat a caller, or move it once its token has told who it is. Raises Objection."""
        if caller.share is None and self.taken >= self.capacity:
            raise Objection(Reason.TOO_MANY_CONNECTIONS, f"the limit connections={self.capacity} is reached")
        held = self._shares.get(share, 0)
        if held >= self._for_one_client:
            detail = f"the limit client_connections={self._for_one_client} is reached"
            raise Objection(Reason.TOO_MANY_CONNECTIONS, detail)
        if caller.share is not None:
            self.leave(caller)
        caller.share = share
        self._shares[share] = held + 1
        self.taken += 1

    def leave(self, caller: Caller) -> None:
        if (share := caller.share) is not None:
            caller.share = None
            self.taken -= 1
            if held := self._shares.pop(share) - 1:
                self._shares[share] = held
