"""Which limits a request counts against: its entry's and its client's, for each sandbox on its own."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from egressguard.core.grant import Renewal
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.model import Client, Policy
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.rules import DenyRule, Limit, Rule
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.limits.meters import Meter
from egressguard.limits.store.claims import StoreClient
from egressguard.limits.store.leases import LeasedMeter, Leases

_TIDIED_AT_ONCE = 2000


class _RateLimited(Refusal):
    def __init__(self, seconds: int) -> None:
        super().__init__(Reason.RATE_LIMIT_EXCEEDED, f"try again in {seconds} s")
        self.retry_after = seconds


@dataclass(slots=True)
class Budget:
    """Its methods raise Refusal."""

    uploads: list[Meter]
    rates: list[Meter]
    _keep: Callable[[Meter], None]

    @property
    def limits_upload(self) -> bool:
        return bool(self.uploads)

    def admit(self, attempt: Attempt) -> Renewal | None:
        """Counts the request once, however often it is judged, and checks that its body would fit."""
        owed = [meter for meter in self.rates if meter.key not in attempt.counted]
        size = max(1, attempt.body_size)
        if renewal := _renewal(owed, 1, 1) or _renewal(self.uploads, size, size):
            return renewal
        if spent := [meter for meter in owed if not meter.left()]:
            raise _RateLimited(max(1, *(math.ceil(meter.seconds_until_more()) for meter in spent)))
        if any(meter.left() < size for meter in self.uploads):
            raise Refusal(Reason.UPLOAD_LIMIT_EXCEEDED)
        self._spend(owed, 1)
        attempt.counted += tuple(meter.key for meter in owed)
        return None

    def charge(self, size: int, *, whole: bool) -> int | Renewal:
        """Spends and returns as many of `size` bytes as fit. With `whole`, all of them must fit."""
        if not (size and self.uploads):
            return size
        least = size if whole else 1
        if renewal := _renewal(self.uploads, least, size):
            return renewal
        fits = min(size, *(meter.left() for meter in self.uploads))
        if fits < least:
            raise Refusal(Reason.UPLOAD_LIMIT_EXCEEDED)
        self._spend(self.uploads, fits)
        return fits

    async def admit_lookup(self, attempt: Attempt, name: str) -> None:
        """`admit`, and charge for a name that is about to be looked up."""
        while renewal := self.admit(attempt):
            await renewal
        while not isinstance(charged := self.charge(len(name), whole=True), int):
            await charged

    def _spend(self, meters: list[Meter], amount: int) -> None:
        for meter in meters:
            meter.spend(amount)
            self._keep(meter)


def _renewal(meters: list[Meter], least: int, most: int) -> Renewal | None:
    for meter in meters:
        if renewal := meter.renewal(least, most):
            return renewal
    return None


def _name(owner: Rule | Client, limit: Limit) -> str:
    """An entry's meter is named after its host pattern, so that other edits do not reset it."""
    if isinstance(owner, Client):
        return "*"
    # Overrides for one host may have different windows. If they shared a meter, the short window would forget
    # what the long one must still count.
    return f"{owner.label} override {limit.seconds}" if owner.override else owner.label


class Budgets:
    """A meter outlives connections and reloads. It goes when its window is empty and nothing uses it."""

    def __init__(self, store: StoreClient | None) -> None:
        self.leases = Leases(store) if store else None
        self._meters: WeakValueDictionary[str, Meter] = WeakValueDictionary()
        self._in_window: OrderedDict[str, Meter] = OrderedDict()

    def of(self, policy: Policy, identity: Identity, rule: Rule | DenyRule | None) -> Budget | None:
        """`rule` is the verdict's entry. In report mode its limits hold even for a port that it lacks."""
        uploads, rates = [], []
        for owner in (rule, policy.clients.get(identity.client)):
            if owner is None or isinstance(owner, DenyRule) or not (owner.upload_limit or owner.rate_limit):
                continue
            if limit := owner.upload_limit:
                uploads.append(self._meter(f"upload {identity.account} {_name(owner, limit)}", limit))
            if limit := owner.rate_limit:
                rates.append(self._meter(f"rate {identity.account} {_name(owner, limit)}", limit))
        return Budget(uploads, rates, self._keep) if uploads or rates else None

    def tidy(self) -> None:
        """Looks at a part of the meters in each call, so that many sandboxes cannot stall the loop."""
        for _ in range(min(_TIDIED_AT_ONCE, len(self._in_window))):
            _, meter = self._in_window.popitem(last=False)
            if meter.used:
                self._keep(meter)

    def _keep(self, meter: Meter) -> None:
        self._in_window[meter.key] = meter

    def _meter(self, key: str, limit: Limit) -> Meter:
        if (meter := self._meters.get(key)) is None:
            meter = LeasedMeter(key, limit, self.leases) if self.leases else Meter(key, limit)
            self._meters[key] = meter
        elif meter.limit != limit:
            meter.change(limit)
        return meter
