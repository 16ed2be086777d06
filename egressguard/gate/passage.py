"""One tunnel or HTTP request on its way through the gate, and the gate's answers."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from egressguard.audit.record import Record
from egressguard.gate.meters import Meter
from egressguard.gate.poller import Socket
from egressguard.policy.decision import Request, Verdict
from egressguard.policy.hosts import Address
from egressguard.policy.identity import Source
from egressguard.policy.reasons import Decision, Reason
from egressguard.policy.rules import Rule

ID_LENGTH = 16


class Objection(Exception):
    """Raised wherever a client's bytes will not do. `detail` is shown to the client and logged."""

    def __init__(self, reason: Reason, detail: str | None = None, status: int | None = None) -> None:
        self.reason = reason
        self.detail = detail
        self.status = status or reason.status


# What a connection is counted against: a client, or its source until we know which client it is.
type Share = str | Source


@dataclass(slots=True, eq=False)
class Caller:
    """One connection from a sandbox."""

    source: Source
    peer: str
    # The client that it is without a token.
    client: str | None = None
    share: Share | None = None


class Content(Enum):
    """What a tunnel turned out to hold."""

    UNKNOWN = auto()
    HTTP = auto()
    DECRYPTED = auto()
    TLS = auto()
    RAW = auto()


@dataclass(slots=True, eq=False)
class Ruling:
    """The verdict on a CONNECT, kept so that the same question need not be worked out again."""

    verdict: Verdict
    # The look-up's answer that it was reached with. None if the name itself was refused.
    answer: Sequence[Address] | None
    record: Record | None = None


class Passage:
    # What the reader made of the client's bytes, as far as it got.
    method: str | None = None
    asked: str | None = None
    request: Request | None = None
    token: bytes | None = None
    wants_json = False
    # Holds only if the host is allowed, so that a forged Host cannot hide where a client tried to go.
    objection: Objection | None = None
    # The least that this request will send.
    declared_size = 0

    client: str | None = None
    verdict: Verdict | None = None
    # The entry that carries it. None for a destination that only report mode lets through.
    rule: Rule | None = None
    ruling: Ruling | None = None
    meter: Meter | None = None
    carrier: "Carrier | None" = None
    looking_up = False
    cancel: Callable[[], object] | None = None
    content = Content.UNKNOWN
    address: Address | None = None
    connected = False
    started = 0.0
    refusal: "Refusal | None" = None

    def __init__(self, caller: Caller, tunnel: "Passage | None" = None) -> None:
        """`tunnel` is the one that this request came in."""
        self.caller = caller
        self.tunnel = tunnel
        self.id: str = (
            tunnel.id if tunnel else random.getrandbits(4 * ID_LENGTH).to_bytes(ID_LENGTH // 2).hex()
        )
        self.bytes_up = 0
        self.bytes_down = 0

    @property
    def reported(self) -> bool:
        return self.verdict is not None and self.verdict.decision is Decision.WOULD_DENY


@dataclass(slots=True)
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
