"""Recording a decision: first in the log, then in the metrics, and then with each watcher."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Protocol

from egressguard.core.grant import Transfer
from egressguard.core.policy.identity import Source
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.verdict import Verdict
from egressguard.core.wire.attempt import Attempt, ParentFailed, RawBytes, Refusal, Sandbox
from egressguard.core.wire.refusals import NEVER_METADATA, UNLISTED
from egressguard.log.concern import METADATA
from egressguard.log.floods import PASSED, QUESTION, SECRET, Allowance, Allowances, topic_of
from egressguard.log.metrics import UPSTREAM_PROXY, Metrics
from egressguard.log.record import Record, close_record, decision_record, event_record
from egressguard.log.writer import DecisionLog

logger = logging.getLogger(__name__)

_MOST_SANDBOXES = 256
_MOST_RECENT = 50
# What a sandbox may learn of its own refusals: no resolved address and no rule.
_OWN_FIELDS = ("time", "id", "decision", "reason", "method", "host", "port", "path", "detail")

# Tells sandboxes apart when their refusals are listed: the client, the source and the sandbox's name.
type RefusalKey = tuple[str | None, Source, str | None]


class Redactor(Protocol):
    def redact(self, record: Record, attempt: Attempt | None = None) -> None:
        """Take each field that holds one of the policy's secrets out of the record."""


class Recorder:
    def __init__(self, log: DecisionLog, metrics: Metrics, run: str | None, workers: int = 1) -> None:
        log.run = run
        self.log = log
        self.metrics = metrics
        self.allowances = Allowances(log, workers)
        # Called with each decision that is not a plain `allow`.
        self.watchers: list[Callable[[Record], None]] = []
        # Called with every decision, even one that the log only counts, or cannot take.
        self.copy_to: Callable[[Record], None] | None = None
        self.redactor: Redactor | None = None
        # Whether the guard serves one sandbox, which has passed `run --verify`.
        self.all_verified = False
        self._recent: dict[RefusalKey, deque[Record]] = {}

    @property
    def writable(self) -> bool:
        return self.log.writable

    def write(self, record: Record) -> bool:
        """Whether the record is now in the log."""
        return self.log.write(record)

    def question(self, record: Record, sandbox: Sandbox) -> bool:
        """Whether the record is now in the log. A sandbox that floods the log with questions may ask none."""
        allowance = self.allowances.of(sandbox.client, sandbox.source, sandbox.name, QUESTION)
        return allowance.left > 0 and allowance.write(record)

    def tick(self) -> None:
        """Called every half second or so."""
        self.allowances.tick()
        self.log.probe()

    def decision(
        self,
        attempt: Attempt,
        client: str | None,
        verdict: Verdict,
        policy: str,
        cause: Refusal | None = None,
    ) -> bool:
        """Records a decision. Returns whether the log has the record or, in a flood, the first of its kind.

        If the log does not, the metrics count the decision as `log_unavailable` instead.
        """
        record = attempt.record = decision_record(
            verdict,
            attempt.request,
            record_id=attempt.id,
            policy=policy,
            client=client,
            peer=attempt.caller.peer,
            method=attempt.method,
            asked=attempt.asked,
            detail=cause.detail if cause else verdict.detail,
            http_version=attempt.http_version,
            stream=attempt.stream,
            protocol="tcp" if isinstance(cause, RawBytes) else None,
            sandbox=attempt.sandbox,
        )
        if attempt.needed_by:
            record["needed_by"] = attempt.needed_by
        if attempt.is_probe:
            record["probe"] = True
        elif self.all_verified or (attempt.verified and not attempt.verified.failed):
            # A sandbox's name can be used again, so a `verify` record alone cannot say which requests it
            # covers.
            record["verified"] = True
        if self.redactor:
            self.redactor.redact(record, attempt)
        redacted = self.redactor and record["reason"] and _was_redacted(attempt, record)
        topic = SECRET if redacted else topic_of(record)
        allowance = self.allowances.of(client, attempt.caller.source, attempt.sandbox, topic)
        counted = allowance.count_if_repeat(record)
        if verdict.decision is Decision.ALLOW or verdict.decision is Decision.WOULD_DENY:
            attempt.is_repeat = counted
        written = counted or allowance.write(record)
        if not written:
            record.update(
                decision=Decision.DENY, reason=Reason.LOG_UNAVAILABLE, address_class=None, rule=None
            )
        if topic == METADATA and cause and cause.reason in UNLISTED:
            cause.advice = NEVER_METADATA
        # A probe is meant to be refused. It stays in the log, but must raise no alert.
        if attempt.is_probe and record["decision"] == Decision.DENY:
            return written
        if self.copy_to:
            self.copy_to(record)
        self.metrics.count_decision(record)
        if record["reason"]:
            if isinstance(cause, ParentFailed):
                self.metrics.count_failure(UPSTREAM_PROXY)
            self.remember((client, attempt.caller.source, attempt.sandbox), record)
            for watcher in self.watchers:
                watcher(record)
        return written

    def response(self, transfer: Transfer, status: int) -> None:
        """A request in a tunnel has no `close` record to carry its status, so it gets a record for that."""
        attempt = transfer.grant.attempt
        if not attempt.in_tunnel:
            transfer.status = status
        elif not attempt.is_repeat:
            record = event_record("response", id=attempt.id, stream=attempt.stream, status=status)
            self._allowance_of(transfer).write(record)

    def _allowance_of(self, transfer: Transfer) -> Allowance:
        attempt = transfer.grant.attempt
        return self.allowances.of(transfer.grant.client, attempt.caller.source, attempt.sandbox, PASSED)

    def close(self, transfer: Transfer) -> None:
        """Records the end of a transfer. It never raises, because sockets must still be closed afterwards."""
        grant, up, down = transfer.grant, transfer.bytes_up, transfer.bytes_down
        try:
            self.metrics.count_bytes(grant.client, up, down)
            address = transfer.addresses[0] if transfer.addresses else None
            seconds, host = time.monotonic() - transfer.started, str(grant.request.host)
            record = close_record(
                grant.attempt.id,
                address,
                up,
                down,
                seconds,
                grant.client,
                host,
                transfer.status,
                grant.attempt.sandbox,
            )
            if self.redactor:
                self.redactor.redact(record)
            if grant.attempt.is_repeat:
                self._allowance_of(transfer).count_close(record)
            else:
                self._allowance_of(transfer).write(record)
        except Exception:
            logger.exception("a connection's end could not be recorded")

    def remember(self, key: RefusalKey, record: Record) -> None:
        """Keeps a refusal for `why`.

        When too many sandboxes are remembered, the client that has the most of them loses the one that was
        refused longest ago. One client therefore cannot push out another's refusals.
        """
        recent = self._recent.pop(key) if key in self._recent else deque(maxlen=_MOST_RECENT)
        recent.append(record)
        self._recent[key] = recent
        if len(self._recent) > _MOST_SANDBOXES:
            client = Counter([each[0] for each in self._recent]).most_common(1)[0][0]
            del self._recent[next(each for each in self._recent if each[0] == client)]

    def take_recent(self) -> list[tuple[RefusalKey, list[Record]]]:
        """Hands over the recent refusals and forgets them. The supervisor keeps those of all its workers."""
        recent, self._recent = self._recent, {}
        return [(key, [_own_fields(record) for record in records]) for key, records in recent.items()]

    def recent_refusals(self, client: str | None, source: Source, sandbox: str | None = None) -> list[Record]:
        """A sandbox's recent refusals, oldest first."""
        recent = self._recent.get((client, source, sandbox), ())
        return sorted([_own_fields(record) for record in recent], key=lambda record: record["time"])


def _was_redacted(attempt: Attempt, record: Record) -> bool:
    """Whether a field was removed for holding a secret.

    That can happen whatever the reason for the refusal.
    """
    request = attempt.request
    sent = {
        "asked": attempt.asked,
        "method": attempt.method,
        "host": request,
        "path": request and request.path,
    }
    return any(value and record[name] is None for name, value in sent.items())


def _own_fields(record: Record) -> Record:
    return {name: record[name] for name in _OWN_FIELDS}
