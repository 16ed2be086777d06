"""The store that a supervisor keeps for its workers when there is no --store."""

import time

from egressguard.limits.store.claims import Account, Answer, Claim, settle

# By budget and worker: when the account has left the window, and the account.
type Accounts = dict[str, dict[str, tuple[int, Account]]]


class MemoryStore:
    """Its times are on the monotonic clock, which a restart in place does not reset."""

    def __init__(self, accounts: Accounts) -> None:
        self.accounts = accounts

    def settle(self, worker: str, claim: Claim) -> Answer:
        budget = self.accounts.setdefault(claim.key, {})
        budget.pop(worker, None)
        own, answer = settle(claim, [each for _, account in budget.values() for each in account], _now())
        if own:
            budget[worker] = (own[-1][0] + claim.window, own)
        return answer

    def tidy(self) -> None:
        now = _now()
        for key, budget in list(self.accounts.items()):
            for worker in [worker for worker, (expires, _) in budget.items() if expires <= now]:
                del budget[worker]
            if not budget:
                del self.accounts[key]


def _now() -> int:
    return int(time.monotonic() * 1000)
