"""The messages between the supervisor and its workers.

After a restart the supervisor runs new code while its old workers finish. So VERSION goes up with any change
that the release before could not read: here, in link.py, in saved.py or to the table in limits/counts.py.
A supervisor refuses to take over from one of another version.
"""

from ipaddress import ip_address
from typing import Any, Self

from egressguard.asking import approvals
from egressguard.core.features import HeldRequest
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.identity import Source
from egressguard.core.wire.attempt import Sandbox
from egressguard.limits.store import claims
from egressguard.log.record import Record
from egressguard.log.recorder import Recorder, RefusalKey
from egressguard.serve.encoding import Message

VERSION = 2


# The parts of messages.


class SandboxKey(Message, frozen=True):
    """What tells one sandbox from another. A source that matches no client has none."""

    client: str | None
    listener: str
    address: str | None
    name: str | None

    @classmethod
    def of(cls, sandbox: RefusalKey) -> Self:
        client, source, name = sandbox
        return cls(client, source.listener, None if source.address is None else str(source.address), name)

    def read(self) -> RefusalKey:
        address = None if self.address is None else ip_address(self.address)
        return self.client, Source(self.listener, address), self.name


class Subject(Message, frozen=True):
    """What a question is about."""

    sandbox: SandboxKey
    host: str
    port: int

    @classmethod
    def of(cls, subject: approvals.Subject) -> Self:
        return cls(SandboxKey.of(subject.sandbox), subject.host, subject.port)

    def read(self) -> approvals.Subject:
        client, source, name = self.sandbox.read()
        if client is None:
            raise ValueError("a question needs a client")
        return approvals.Subject(Sandbox(client, source, name), Hostname(self.host), self.port)


class SandboxRefusals(Message, frozen=True):
    sandbox: SandboxKey
    records: list[Record]


class Tally(Message, frozen=True):
    """What a process has counted and refused since its last tally."""

    # As `Metrics.take` gives them.
    counts: dict[str, Any]
    # For `why`.
    refusals: list[SandboxRefusals]
    # For the review page, if the log cannot be read back.
    kept: list[Record]

    @classmethod
    def take(cls, recorder: Recorder, open_bytes: dict[tuple[str, str], int], kept: list[Record]) -> Self:
        refusals = [SandboxRefusals(SandboxKey.of(key), records) for key, records in recorder.take_recent()]
        return cls(recorder.metrics.take(open_bytes), refusals, kept)


# From the supervisor to a worker.


class SendReport(Message, frozen=True):
    # Whether to count the bytes of connections that are still open.
    with_open_bytes: bool


class AdoptPolicy(Message, frozen=True):
    content: bytes
    presets: dict[str, bytes]


class ApplyAnswer(Message, frozen=True):
    """A person has answered a question, or has taken an answer back. See `approvals.Change`."""

    subject: Subject
    answer: approvals.Answer | None
    waiting: list[str]

    @classmethod
    def of(cls, change: approvals.Change) -> Self:
        return cls(Subject.of(change.subject), change.answer, change.waiting)

    def read(self) -> approvals.Change:
        return approvals.Change(self.subject.read(), self.answer, self.waiting)


class Retire(Message, frozen=True):
    """New workers have taken over after a restart."""


class Drain(Message, frozen=True):
    """The guard is stopping, and open connections get this long to finish."""

    seconds: float


# From a worker to the supervisor.


class Serving(Message, frozen=True):
    """The worker has begun to accept connections."""


class CatchUp(Message, frozen=True):
    """The worker was stopped for a while. The reply comes once it has the policy in force."""


class Report(Message, frozen=True):
    tally: Tally
    log_writable: bool
    transfers: int


class Settle(Message, frozen=True):
    """The reply is Settled or StoreFailed."""

    worker: str
    claims: list[claims.Claim]


class Hold(Message, frozen=True):
    """A request waits for a person's answer. The reply comes when it need wait no longer.

    The reply is Released if the person has approved `request`.
    """

    subject: Subject
    attempt_id: str
    peer: str
    is_tunnel: bool
    request: HeldRequest | None = None


class ListRefusals(Message, frozen=True):
    """The reply is SandboxRefusals, with those of all workers."""

    sandbox: SandboxKey


# Replies.


class Settled(Message, frozen=True):
    answers: list[claims.Answer]


class StoreFailed(Message, frozen=True):
    reason: str


class Released(Message, frozen=True):
    pass


type ToWorker = SendReport | AdoptPolicy | ApplyAnswer | Retire | Drain
type ToSupervisor = Serving | CatchUp | Report | Settle | Hold | ListRefusals
type Request = ToWorker | ToSupervisor
type Result = Settled | StoreFailed | SandboxRefusals | Released | None
