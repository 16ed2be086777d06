"""A Grant permits a connection. A Transfer is a connection that uses one."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Final, Protocol, final

from egressguard.core.policy.hosts import Address
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.request import Content, Request
from egressguard.core.policy.rules import Rule
from egressguard.core.policy.verdict import Verdict
from egressguard.core.settings import Parent
from egressguard.core.wire.attempt import Attempt, RecordedRefusal

# Completes when more of a budget has come from the shared store. Nothing was spent, so then repeat the call.
type Renewal = asyncio.Future[None]


class Budget(Protocol):
    """The rate and upload limits that a request counts against. Past one, these methods raise Refusal."""

    @property
    def limits_upload(self) -> bool: ...

    def admit(self, attempt: Attempt) -> Renewal | None: ...

    async def admit_lookup(self, attempt: Attempt, name: str) -> None: ...

    def charge(self, size: int, *, whole: bool) -> int | Renewal: ...


@final
class Grant:
    """The only thing that can be dialled. Only the gate makes one, and nothing changes one.

    It is no named tuple or dataclass, since those can be copied with other addresses.
    """

    __slots__ = (
        "addresses",
        "attempt",
        "budget",
        "host",
        "identity",
        "parent",
        "port",
        "request",
        "rule",
        "verdict",
    )

    def __init__(
        self,
        attempt: Attempt,
        identity: Identity,
        request: Request,
        verdict: Verdict,
        parent: Parent | None,
        budget: Budget | None,
    ) -> None:
        self.attempt: Final = attempt
        self.identity: Final = identity
        self.request: Final = request
        # Copied, so that what is dialled cannot change with the request.
        self.host: Final = request.host
        self.port: Final = request.port
        self.verdict: Final = verdict
        # The entry that allows it. None for a destination that only report mode lets through.
        self.rule: Final[Rule | None] = verdict.allowing_rule
        # All that may be dialled. Empty only where the parent proxy resolves the name.
        self.addresses: Final[tuple[Address, ...]] = tuple(verdict.addresses)
        self.parent: Final = parent
        self.budget: Final = budget

    @property
    def client(self) -> str:
        return self.identity.client

    @property
    def account(self) -> str:
        return self.identity.account

    @property
    def limits_upload(self) -> bool:
        return self.budget is not None and self.budget.limits_upload

    @property
    def expires(self) -> float:
        """When the grant's entry or its token expires, whichever is sooner."""
        entry = self.rule.expires if self.rule and self.rule.expires is not None else math.inf
        return min(entry, self.identity.expires)

    @property
    def allows_raw_bytes(self) -> bool:
        """Whether any protocol may pass. Then the origin may send first, and the client need not send."""
        return self.rule.raw_tcp if self.rule else True

    @property
    def sends_credential(self) -> bool:
        """A tunnel gets no credential. Each request inside it has a grant of its own."""
        return self.rule is not None and bool(self.rule.credentials) and self.request.path is not None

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
    """A tunnel or a request that is under way. After a reload, the gate replaces its grant or revokes it."""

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
        # The addresses that the dial may still reach. Once it is connected, only the one that it reached.
        self.addresses: Sequence[Address] = grant.addresses
        self.connected = False
        self.content = Content.UNKNOWN
        self.started = time.monotonic()
        self.bytes_up = 0
        self.bytes_down = 0
        # The status of the origin's response, if this is a request.
        self.status: int | None = None

    def mark_connected(self, addresses: Sequence[Address]) -> None:
        self.addresses, self.connected = addresses, True

    def charge(self, size: int, *, whole: bool = False) -> int | Renewal:
        """How many of `size` bytes may go to the origin. Each byte that a limit counts is charged here.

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

    def count_with_first(self, request: Attempt) -> None:
        """A tunnel and the first request inside it count as one request against a rate limit."""
        request.counted += self.grant.attempt.counted
        self.grant.attempt.counted = ()
