"""The report for an auditor: one page with no script, in which whatever a client chose stays text."""

from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files

import jinja2

from egressguard.log.concern import concern
from egressguard.log.parsing import LoadRecord, stamp
from egressguard.policy_file.modes import mode_text
from egressguard.tools.evidence.archive import Manifest
from egressguard.tools.evidence.collecting import Activity, Collector, Event, Name
from egressguard.tools.evidence.in_force import Term
from egressguard.tools.evidence.integrity import VERDICTS
from egressguard.tools.review.display import moment, safe, shortened, size, target
from egressguard.tools.review.table import Table


@dataclass(frozen=True, slots=True)
class _Sandbox:
    name: Name
    activity: Activity
    verifications: list[Event]
    restrictions: list[Event]

    @property
    def title(self) -> str:
        client = f"Callers of the client {self.name.client}" if self.name.client else "Unidentified callers"
        return self.name.sandbox or self.name.run or client

    @property
    def verify(self) -> str:
        if any(each.result != "passed" for each in self.verifications):
            return "failed"
        if not (self.verifications or self.activity.verified):
            return "not run"
        return "only in part" if self.activity.unverified else "passed"

    @property
    def attempts(self) -> int:
        return sum(row.count for row in self.activity.attempts)

    @property
    def hosts(self) -> int:
        passed = {row.host for row in self.activity.passed if row.record.decision != "error"}
        return len(passed | self.activity.carried_over)

    @property
    def urgency(self) -> tuple[int, ...]:
        decisions = self.activity.decisions
        return self.verify == "failed", self.attempts, decisions["would_deny"], decisions["deny"]


def render_report(
    manifest: Manifest, collector: Collector, terms: list[Term], texts: dict[str, str]
) -> bytes:
    """`texts` has the name in the archive of each text, by its digest."""
    sandboxes = [
        _Sandbox(name, activity, collector.verifications_of(name), collector.restrictions[name.run])
        for name, activity in collector.sandboxes.items()
    ]
    sandboxes.sort(key=lambda each: each.title)
    sandboxes.sort(key=lambda each: each.urgency, reverse=True)
    # Every value is made printable ASCII, and then escaped as HTML.
    environment = jinja2.Environment(
        autoescape=True, finalize=safe, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "concern": concern,
        "mode": _mode,
        "number": "{:,}".format,
        "rows": Table.by_count,
        "shortened": shortened,
        "size": size,
        "target": lambda row: target(row.host, row.port),
        "when": _when,
    }
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return template.render(
        manifest=manifest,
        verdict=VERDICTS[manifest.log.status],
        first=collector.first,
        last=collector.last,
        sandboxes=sandboxes,
        terms=terms,
        texts=texts,
    ).encode()


def _mode(load: LoadRecord) -> str:
    return mode_text(load.mode or "unknown", load.reporting, load.report_clients)


def _when(time: datetime | str) -> str:
    return moment(time if isinstance(time, str) else stamp(time))
