"""What the gate asks of the packages outside `core`.

A feature can refuse a request, delay it, or tell the gate a fact, such as who is calling or what a person has
approved. It cannot make a grant or choose an address to dial.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from egressguard.core.grant import Budget, Transfer
from egressguard.core.policy.hosts import Address, Host, Hostname
from egressguard.core.policy.identity import Identity, Source
from egressguard.core.policy.model import Policy
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.verdict import Verdict
from egressguard.core.wire.attempt import Attempt, Caller, Refusal


class Names(Protocol):
    """What the gate and the dialer use of `core/resolver`."""

    def known(self, name: Hostname) -> Sequence[Address] | None:
        """The addresses, if that needs no query. They are empty for a name that is known to have none."""

    def look_up(self, name: Hostname, entry: str, client: str) -> asyncio.Future[Sequence[Address]]:
        """Raises LookupFailed. All who ask for the name share the future, so never cancel it."""


class Identities(Protocol):
    """From `tokens`."""

    def of(self, policy: Policy, source: Source, token: bytes | None) -> Identity:
        """Which client and sandbox the caller is. Raises Refusal."""


class Log(Protocol):
    """From `log`."""

    @property
    def writable(self) -> bool: ...

    def decision(
        self, attempt: Attempt, client: str | None, verdict: Verdict, policy: str, cause: Refusal | None
    ) -> bool:
        """Whether the decision is now in the log."""

    def response(self, transfer: Transfer, status: int) -> None: ...

    def close(self, transfer: Transfer) -> None: ...


class Connections(Protocol):
    """From `limits`. It counts connections, and `open` and `assign` raise Refusal past a limit."""

    def open(self, caller: Caller, policy: Policy, evict: Callable[[Refusal], None]) -> None: ...

    def assign(self, caller: Caller, identity: Identity) -> None: ...

    def close(self, caller: Caller) -> None: ...

    def is_identified(self, caller: Caller) -> bool: ...

    def identity(self, caller: Caller, policy: Policy) -> Identity | None: ...


class Budgets(Protocol):
    """From `limits`."""

    def of(self, policy: Policy, identity: Identity, rule: Rule | DenyRule | None) -> Budget | None:
        """The rate and upload limits that a request counts against, if there are any."""


@dataclass(frozen=True, slots=True, eq=False)
class HeldRequest:
    """A request as a person is shown it. All its text is printable. The fields are public, in JSON."""

    method: str
    url: str
    headers: list[str]
    # Its refs, mutations or tools.
    operations: list[str]
    body: str
    # Whether the end of the body is left out. A body that holds refs, mutations or tools is always whole.
    truncated: bool


class Questions(Protocol):
    """From `asking`."""

    def approval_of(self, attempt: Attempt, identity: Identity) -> Rule | None: ...

    async def ask(self, attempt: Attempt, identity: Identity) -> None:
        """Wait for a person's answer. However the wait ends, only `approval_of` says what was approved."""

    async def ask_about(self, request: HeldRequest, attempt: Attempt, identity: Identity) -> bool:
        """Wait for a person's answer about this one request. True only for a yes that is in the log."""


class Tripwire(Protocol):
    """From `decrypt`."""

    async def check_name(self, host: Host) -> None:
        """Raises Refusal if the name holds one of the policy's secrets."""


class Inspection(Protocol):
    """From `decrypt`. It looks into one HTTP request."""

    async def search_head(self, identity: Identity) -> None:
        """Raises Refusal if the head holds a secret. Nobody is asked to approve such a request."""

    def prepare(self, identity: Identity, verdict: Verdict) -> None:
        """Choose how the request will be read, which also decides how a refusal is worded."""

    async def read(self) -> None:
        """Search the request for secrets and fill in its operations. Raises Refusal or Disconnected."""

    async def find_date(self, identity: Identity, verdict: Verdict) -> float:
        """When the release that the request asks for was made, by the registry's index. Raises Refusal."""

    async def show(self, refusal: Verdict) -> HeldRequest:
        """Take in the rest of a request that has been read, so that it cannot change. Raises as `read`."""

    async def search_again(self) -> None:
        """Search a request that has been shown, for the secrets that the policy has now. Raises as `read`."""


@dataclass(slots=True)
class Features:
    identities: Identities
    log: Log
    connections: Connections
    budgets: Budgets
    # Only under --ask.
    questions: Questions | None = None
    # Only while the policy has a `secrets` key.
    tripwire: Tripwire | None = None
