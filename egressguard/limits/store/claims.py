"""What a guard asks of a store. Times are in milliseconds and relative, so clocks need not agree."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# A lease may be spent for this long, so the store counts it as if it were spent at its end.
LEASE_MS = 3000
TIMEOUT_SECONDS = 2


class StoreError(Exception):
    """The store failed. The message holds no password."""


class Claim(NamedTuple):
    """Replaces this guard's ledger for a budget, and asks to lease between `least` and `most` more."""

    key: str
    size: int
    window: int
    # Pairs of an age and an amount.
    spent: list[tuple[int, int]]
    held: int
    least: int
    most: int


class Answer(NamedTuple):
    granted: int
    # What no guard has spent or leased.
    free: int
    # The time until the oldest spending leaves the window.
    wait: int


class Answers(NamedTuple):
    # It changes when the store may have lost something.
    epoch: int
    # A store that may have lost something grants nothing until the guards have had time to fill it again.
    granting: bool
    each: list[Answer]


class Store(Protocol):
    """Its calls block, and come from one thread at a time."""

    def settle(self, claims: Sequence[Claim]) -> Answers:
        """All in one transaction. Raises StoreError."""

    def close(self) -> None: ...


class StoreClient(Protocol):
    """A store as the serving loop calls it."""

    name: str

    async def settle(self, claims: Sequence[Claim]) -> Answers: ...

    def close(self, last: Sequence[Claim]) -> None:
        """`last` is settled first."""


# What one guard has spent of a budget, as times and amounts. Its lease comes last, with a time in the future.
type Ledger = list[tuple[int, int]]


def settle(claim: Claim, others: Ledger, now: int) -> tuple[Ledger, Answer]:
    """The claimant's new ledger, given what the others hold. redis.py does the same in Lua."""
    own = [(now - age, amount) for age, amount in claim.spent]
    live = [(at, amount) for at, amount in (*own, *others) if at > now - claim.window]
    free = max(0, claim.size - claim.held - sum(amount for _, amount in live))
    granted = min(claim.most, free) if free >= claim.least else 0
    if claim.held + granted:
        own.append((now + LEASE_MS, claim.held + granted))
    return own, Answer(granted, free - granted, min((at for at, _ in live), default=now) + claim.window - now)
