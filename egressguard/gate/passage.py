"""One tunnel or HTTP request on its way through the gate, and the gate's answers."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from egressguard.gate.meters import Meter
from egressguard.gate.poller import Socket
from egressguard.policy.decision import Request, Verdict
from egressguard.policy.hosts import Address
from egressguard.policy.identity import Source
from egressguard.policy.reasons import Decision, Reason
from egressguard.policy.rules import Rule


class Objection(Exception):
    """Raised wherever a client's bytes will not do. `detail` is shown to the client and logged."""

    def __init__(self, reason: Reason, detail: str | None = None, status: int | None = None) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.status = status or reason.status


@dataclass(slots=True, eq=False)
class Caller:
    """One connection from a sandbox."""

    source: Source
    peer: str
    # The client whose share of connections this one is counted against.
    client: str | None = None
    counted: bool = False


class Content(Enum):
    """What a tunnel turned out to hold."""

    UNKNOWN = auto()
    HTTP = auto()
    DECRYPTED = auto()
    TLS = auto()
    RAW = auto()


@dataclass(slots=True, eq=False)
class Passage:
    caller: Caller
    # The tunnel that this request came in.
    tunnel: "Passage | None" = None
    # What the reader made of the client's bytes, as far as it got.
    method: str | None = None
    asked: str | None = None
    request: Request | None = None
    token: bytes | None = field(default=None, repr=False)
    wants_json: bool = False
    # Holds only if the host is allowed, so that a forged Host cannot hide where a client tried to go.
    objection: Objection | None = None
    # The least that this request will send.
    declared_size: int = 0

    id: str = field(default_factory=lambda: random.randbytes(8).hex())
    client: str | None = None
    verdict: Verdict | None = None
    meter: Meter | None = None
    carrier: "Carrier | None" = None
    cancel: Callable[[], object] | None = None
    content: Content = Content.UNKNOWN
    address: Address | None = None
    connected: bool = False
    started: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    refusal: "Refusal | None" = None

    @property
    def rule(self) -> Rule | None:
        """The entry that carries it. None for a destination that only report mode lets through."""
        return self.verdict.carriers[0] if self.verdict and self.verdict.carriers else None

    @property
    def reported(self) -> bool:
        return self.verdict is not None and self.verdict.decision is Decision.WOULD_DENY


@dataclass(frozen=True, slots=True)
class Refusal:
    """A no, already recorded. It holds only what the client may be told."""

    id: str
    reason: Reason
    status: int
    detail: str | None
    request: Request | None
    method: str | None
    wants_json: bool


class Carrier(Protocol):
    """Whoever moves a passage's bytes. Either call may come before `Gate.admit` returns."""

    def opened(self, passage: Passage, origin: Socket | None) -> None:
        """The gate's yes. With no socket, the connection that the carrier offered may be used."""

    def refused(self, passage: Passage, refusal: Refusal) -> None:
        """The gate's no, which may also follow a yes when the policy changes."""
