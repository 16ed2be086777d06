"""The gate's yes, and a yes in use."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from egressguard.config.settings import Parent
from egressguard.core.policy.decision import Request, Verdict
from egressguard.core.policy.hosts import Address
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.rules import Rule
from egressguard.core.wire.attempt import Attempt, RecordedRefusal
from egressguard.core.wire.opening import Content
from egressguard.limits.budgets import Budget, Renewal


class Grant(NamedTuple):
    """The only thing that can be dialled. Only the gate makes one, and a test holds that."""

    attempt: Attempt
    identity: Identity
    request: Request
    verdict: Verdict
    # The entry that allows it. None for a destination that only report mode lets through.
    rule: Rule | None
    # All that may be dialled. Empty only where the parent proxy resolves the name.
    addresses: tuple[Address, ...]
    parent: Parent | None
    budget: Budget | None

    @property
    def client(self) -> str:
        return self.identity.client

    @property
    def account(self) -> str:
        return self.identity.account

    @property
    def limits_upload(self) -> bool:
        return bool(self.budget and self.budget.uploads)

    @property
    def expires(self) -> float:
        """When its entry or its token ends."""
        entry = self.rule.expires if self.rule and self.rule.expires is not None else math.inf
        return min(entry, self.identity.expires)

    @property
    def allows_raw_bytes(self) -> bool:
        """If so, the origin may speak first, and the client need not speak at all."""
        return self.rule.raw_tcp if self.rule else True

    @property
    def parent_takes_request(self) -> bool:
        """Plain HTTP goes to such a parent as a proxy request, since most allow CONNECT only to port 443."""
        request = self.request
        plain = request.path is not None and not (request.secure or request.upgrade or self.attempt.in_tunnel)
        return plain and self.parent is not None and self.parent.resolves

    @property
    def sends_parent_login(self) -> bool:
        """Whether the parent's login goes with the request itself, so that a response could repeat it."""
        return self.parent is not None and self.parent.login is not None and self.parent_takes_request


class Transfer:
    """A tunnel or a request that is under way. The gate may replace the grant, or revoke it."""

    __slots__ = (
        "addresses",
        "bytes_down",
        "bytes_up",
        "connected",
        "content",
        "grant",
        "on_revoke",
        "revoked",
        "started",
        "status",
    )

    def __init__(self, grant: Grant, on_revoke: Callable[[RecordedRefusal], None]) -> None:
        self.grant = grant
        self.on_revoke = on_revoke
        self.revoked: RecordedRefusal | None = None
        # Those that a dial may still reach or, once it is connected, the one that it did.
        self.addresses: Sequence[Address] = grant.addresses
        self.connected = False
        self.content = Content.UNKNOWN
        self.started = time.monotonic()
        self.bytes_up = 0
        self.bytes_down = 0
        # Of the origin's response, if this is a request.
        self.status: int | None = None

    def mark_connected(self, addresses: Sequence[Address]) -> None:
        self.addresses, self.connected = addresses, True

    def charge(self, size: int, *, whole: bool = False) -> int | Renewal:
        """How many of `size` bytes may go to the origin. Every byte from a client is charged here first.

        At the upload limit the part that fits is sent, unless it is of no use in part, and the next call
        raises Refusal. So does any call after a revocation.
        """
        if self.revoked:
            raise self.revoked
        return self.grant.budget.charge(size, whole=whole) if self.grant.budget else size

    async def spend(self, size: int, *, whole: bool = False) -> int:
        """`charge`, for a caller that can wait."""
        while not isinstance(fits := self.charge(size, whole=whole), int):
            await fits
        return fits

    def pay_for_first(self, request: Attempt) -> None:
        """Against a rate limit, a tunnel and the first request in it count as one."""
        request.counted += self.grant.attempt.counted
        self.grant.attempt.counted = ()
