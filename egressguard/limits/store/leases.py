"""Spending a shared budget in leased blocks, so that a chunk seldom waits and the loop never does.

A guard spends only what the store has leased to it. It asks for the next block while half of this one is
left, and gives back what it has not used after a few seconds.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from weakref import WeakSet

from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.rules import Limit
from egressguard.core.wire.attempt import Refusal
from egressguard.limits.meters import Meter
from egressguard.limits.store.claims import LEASE_MS, Answer, Claim, StoreClient

logger = logging.getLogger(__name__)

_LEASE_SECONDS = LEASE_MS / 1000
# Other guards cannot spend what this one has leased, so a block is only a small part of the limit.
_BLOCKS = 32
# How often an idle guard calls the store, and how long it believes that a budget is spent.
_HEARTBEAT_SECONDS = 0.5
_CLAIMS_AT_ONCE = 256
# Lua's numbers are exact up to here.
_LARGEST = 2**53


class LeasedMeter(Meter):
    __slots__ = (
        "_answer",
        "_answered_at",
        "_claimed_for",
        "_lease",
        "_lease_ends",
        "_leases",
        "_waiting",
        "_wants_block",
    )

    def __init__(self, key: str, limit: Limit, leases: "Leases") -> None:
        super().__init__(key, limit)
        self._leases = leases
        self._lease = 0
        self._lease_ends = 0.0
        self._answer: Answer | None = None
        self._answered_at = 0.0
        # For each waiter, the least and the most that it could use.
        self._waiting: dict[asyncio.Future[None], tuple[int, int]] = {}
        self._claimed_for: list[asyncio.Future[None]] = []
        self._wants_block = False
        leases.meters.add(self)

    def change(self, limit: Limit) -> None:
        self.limit, self._lease, self._answer = limit, 0, None

    def left(self) -> int:
        return min(self._lease, super().left())

    def renewal(self, least: int, most: int) -> asyncio.Future[None] | None:
        if self._leases.failure:
            raise Refusal(Reason.STORE_UNAVAILABLE)
        self.lapse()
        if self._lease >= least or super().left() < least or self._store_lacks(least - self._lease):
            return None
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = (least, most)
        self._leases.ask(self)
        return waiter

    def spend(self, amount: int) -> None:
        super().spend(amount)
        self._lease -= amount
        block = self.limit.size // _BLOCKS
        running_out = self._lease <= block // 2 or self._lease_ends - time.monotonic() < _LEASE_SECONDS / 2
        if block and running_out and not self._wants_block and not self._store_lacks(1):
            self._wants_block = True
            self._leases.ask(self)

    def seconds_until_more(self) -> float:
        if not self._answer or not super().left():
            return super().seconds_until_more()
        return self._answered_at + self._answer.wait / 1000 - time.monotonic()

    def lapse(self) -> bool:
        """Drops the lease if its time is over, and returns whether it is."""
        if ended := time.monotonic() >= self._lease_ends:
            self._lease = 0
        return ended

    def _store_lacks(self, amount: int) -> bool:
        recent = time.monotonic() - self._answered_at < _HEARTBEAT_SECONDS
        return recent and self._answer is not None and self._answer.free < amount

    def claim(self) -> Claim:
        self.lapse()
        now, size, held = time.monotonic(), min(self.limit.size, _LARGEST), self._lease
        spent = [(int((now - at) * 1000), amount) for _, at, amount in self._slices] if self.used else []
        needs = [need for waiter, need in self._waiting.items() if not waiter.done()]
        least = min((least for least, _ in needs), default=0)
        most = max(sum(most for _, most in needs), size // _BLOCKS) if needs or self._wants_block else 0
        self._claimed_for, self._wants_block = list(self._waiting), False
        window = self.limit.seconds * 1000
        return Claim(self.key, size, window, spent, held, max(1, least - held), max(0, most - held))

    def receive(self, claim: Claim, answer: Answer, sent_at: float) -> None:
        # An answer about a limit that a reload has changed meanwhile is worth nothing.
        if (claim.size, claim.window) == (min(self.limit.size, _LARGEST), self.limit.seconds * 1000):
            self._lease += answer.granted
            self._answer, self._answered_at = answer, time.monotonic()
        self._lease_ends = sent_at + _LEASE_SECONDS
        # Wake only the waiters in this claim. A later one would queue again and starve.
        self._wake(self._claimed_for)

    def give_up(self) -> None:
        self._wake(list(self._waiting))

    def _wake(self, waiters: list[asyncio.Future[None]]) -> None:
        self._claimed_for = []
        for waiter in waiters:
            del self._waiting[waiter]
            if not waiter.done():
                waiter.set_result(None)


class Leases:
    """The one task that talks to the store."""

    def __init__(self, store: StoreClient) -> None:
        self._store = store
        # Why the last call failed.
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.meters: WeakSet[LeasedMeter] = WeakSet()
        self._epoch: int | None = None
        # The meters whose ledgers wait to be sent, and the meters for which the store counts a lease.
        self._due: dict[LeasedMeter, None] = {}
        self._leasing: set[LeasedMeter] = set()
        self._asked = asyncio.Event()

    def ask(self, meter: LeasedMeter) -> None:
        self._due[meter] = None
        self._asked.set()

    async def run(self) -> None:
        swept_at = 0.0
        while True:
            if time.monotonic() - swept_at >= _HEARTBEAT_SECONDS:
                swept_at = time.monotonic()
                self._due |= dict.fromkeys(meter for meter in self._leasing if meter.lapse())
            self._asked.clear()
            try:
                await self._settle()
            except Exception as error:
                self._fail(str(error) or "it did not answer in time")
                await asyncio.sleep(_HEARTBEAT_SECONDS)
            if not self._due:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._asked.wait(), _HEARTBEAT_SECONDS)

    async def _settle(self) -> None:
        meters = list(islice(self._due, _CLAIMS_AT_ONCE))
        for meter in meters:
            del self._due[meter]
        # Whether or not an answer comes, the store may count a lease from now on.
        self._leasing.update(meters)
        sent_at, claims = time.monotonic(), [meter.claim() for meter in meters]
        try:
            answers = await self._store.settle(claims)
        except BaseException:
            self._due |= dict.fromkeys(meters)
            raise
        if self.failure:
            logger.warning("the store %s is back", self._store.name)
        self.failure = None
        if answers.epoch != self._epoch:
            self._epoch = answers.epoch
            self._due |= dict.fromkeys(meter for meter in self.meters if meter.used or meter.left())
        if not answers.granting:
            self._due |= dict.fromkeys(meters)
            await asyncio.sleep(0.02)
            return
        for meter, claim, answer in zip(meters, claims, answers.each, strict=True):
            meter.receive(claim, answer, sent_at)
            if not (claim.held or answer.granted):
                self._leasing.discard(meter)

    def _fail(self, cause: str) -> None:
        if not self.failure:
            logger.error("the store %s failed, so what has a limit is refused: %s", self._store.name, cause)
        self.failure = cause
        self.on_failure()
        for meter in self._due:
            meter.give_up()

    def close(self) -> None:
        """Gives the leases back, or they would count as spent for a whole window. Stop all traffic first."""
        claims = [meter.claim()._replace(held=0, most=0) for meter in self._leasing]
        self._store.close([] if self.failure else claims)
