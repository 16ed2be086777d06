"""The store that a supervisor keeps for its workers when there is no --store."""

import time

from egressguard.limits.store.claims import Answer, Claim, Ledger, settle

# By budget and worker: when the ledger has left the window, and the ledger.
type Ledgers = dict[str, dict[str, tuple[int, Ledger]]]


class MemoryStore:
    """Its times are on the monotonic clock, which a restart in place does not reset."""

    def __init__(self, ledgers: Ledgers) -> None:
        self.ledgers = ledgers

    def settle(self, worker: str, claim: Claim) -> Answer:
        budget = self.ledgers.setdefault(claim.key, {})
        budget.pop(worker, None)
        own, answer = settle(claim, [each for _, ledger in budget.values() for each in ledger], _now())
        if own:
            budget[worker] = (own[-1][0] + claim.window, own)
        return answer

    def tidy(self) -> None:
        now = _now()
        for key, budget in list(self.ledgers.items()):
            for worker in [worker for worker, (expires, _) in budget.items() if expires <= now]:
                del budget[worker]
            if not budget:
                del self.ledgers[key]


def _now() -> int:
    return int(time.monotonic() * 1000)
