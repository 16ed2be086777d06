"""Writing a decision down: the log first, then the metrics and whoever watches."""

from collections import deque
from collections.abc import Callable

from egressguard.audit.metrics import NONE, Metrics
from egressguard.audit.record import Record, close_record, decision_record, timestamp
from egressguard.audit.writer import DecisionLog
from egressguard.gate.passage import Passage
from egressguard.policy.decision import Verdict
from egressguard.policy.identity import Source
from egressguard.policy.reasons import Decision, Reason

_MOST_CALLERS = 256
_MOST_RECENT = 50
# What a sandbox may learn of its own refusals: no resolved address and no rule.
_OWN_FIELDS = ("time", "id", "decision", "reason", "method", "host", "port", "path", "detail")


class Recorder:
    def __init__(self, log: DecisionLog, metrics: Metrics) -> None:
        self.log = log
        self.metrics = metrics
        # Called with each decision that is not a plain `allow`.
        self.watchers: list[Callable[[Record], None]] = []
        self._recent: dict[tuple[str | None, Source], deque[Record]] = {}

    def decision(self, passage: Passage, verdict: Verdict, policy: str, detail: str | None = None) -> bool:
        """Whether the record is in the log. If not, it is counted as `log_unavailable` instead."""
        ruling = (
            passage.ruling if passage.ruling and passage.ruling.verdict is verdict and not detail else None
        )
        if ruling and ruling.record:
            record = ruling.record.copy()
            record["time"], record["id"], record["peer"] = timestamp(), passage.id, passage.caller.peer
        else:
            record = decision_record(
                verdict,
                passage.request,
                record_id=passage.id,
                policy=policy,
                client=passage.client,
                peer=passage.caller.peer,
                method=passage.method,
                asked=passage.asked,
                detail=detail,
            )
            if ruling:
                ruling.record = record.copy()
        written = self.log.write(record)
        if not written:
            record.update(
                decision=Decision.DENY, reason=Reason.LOG_UNAVAILABLE, address_class=None, rule=None
            )
        self.metrics.count_decision(record)
        if record["reason"]:
            self._remember((passage.client, passage.caller.source), record)
            for watcher in self.watchers:
                watcher(record)
        return written

    def close(self, passage: Passage, seconds: float) -> None:
        self.metrics.count_bytes(passage.client or NONE, passage.bytes_up, passage.bytes_down)
        self.log.write(
            close_record(passage.id, passage.address, passage.bytes_up, passage.bytes_down, seconds)
        )

    def _remember(self, caller: tuple[str | None, Source], record: Record) -> None:
        recent = self._recent.get(caller)
        if recent is None:
            if len(self._recent) >= _MOST_CALLERS:
                del self._recent[next(iter(self._recent))]
            recent = self._recent[caller] = deque(maxlen=_MOST_RECENT)
        recent.append(record)

    def recent_refusals(self, client: str | None, source: Source) -> list[Record]:
        """Oldest first."""
        recent = self._recent.get((client, source), ())
        return [{name: record[name] for name in _OWN_FIELDS} for record in recent]
