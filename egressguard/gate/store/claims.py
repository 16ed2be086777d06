"""What a guard asks of a store. Times are in milliseconds and relative, so clocks need not agree."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# A lease may be spent for this long, so the store counts it as if it were spent at its end.
LEASE_MS = 3000
TIMEOUT_SECONDS = 2


class StoreError(Exception):
    """The store failed. The message holds no password."""


class Claim(NamedTuple):
    """Replace this guard's account of a budget, and lease it from `least` to `most` more, or nothing."""

    key: str
    size: int
    window: int
    # How long ago, and how much.
    spent: list[tuple[int, int]]
    held: int
    least: int
    most: int


class Answer(NamedTuple):
    granted: int
    # What no guard has spent or leased.
    free: int
    # Until the oldest spending leaves the window.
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
