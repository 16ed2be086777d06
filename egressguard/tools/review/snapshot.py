"""A summary as the review page takes it. Its size has a bound, and text from the log is made printable."""

import time
from pathlib import Path
from typing import Any

from egressguard.core.policy.text import printable
from egressguard.log.concern import concern
from egressguard.log.parsing import DecisionRecord, stamp
from egressguard.log.reader import LogReader
from egressguard.policy_file.modes import mode_text
from egressguard.tools.review.advice import Advice, advise
from egressguard.tools.review.display import listed, safe, shortened, target
from egressguard.tools.review.grouping import OVERFLOW_NOTE, reading_notes, verify_notes
from egressguard.tools.review.policy_panel import policy_file_facts
from egressguard.tools.review.replay import Judge, is_raw
from egressguard.tools.review.summary import Summary
from egressguard.tools.review.table import MOST_SENDERS, Row

type Snapshot = dict[str, Any]

_SPANS = {"hour": 3600, "day": 86400, "week": 7 * 86400, "all": None}
_MOST_UPLOADS = 300
_MANY_SENDERS = (
    f"A row names only its latest {MOST_SENDERS} runs and sandboxes. "
    "For any other, give `egressguard log` its name with `--run` or `--sandbox`."
)


def snapshot(summary: Summary, judge: Judge | None, now: float, notes: list[str]) -> Snapshot:
    """The page's data.

    With a judge, the advice follows the policy now in force, and not the one that refused the request.
    """
    sections = {
        "metadata": (summary.metadata, 200),
        "internal": (summary.internal, 200),
        "refused": (summary.refused, 1000),
        "failed": (summary.failed, 200),
    }
    chosen = [(name, row) for name, (table, limit) in sections.items() for row in table.top_rows(limit)]
    # Report mode logs a raw tunnel twice. Both rows need the command that has `--protocol tcp`.
    raw = {_destination(row): row.record for _, row in chosen if is_raw(row.record)}
    rows = [_row(name, row, judge, raw.get(_destination(row))) for name, row in chosen]
    notes = [*notes, *verify_notes(summary), *([OVERFLOW_NOTE] if summary.overflowed else [])]
    if left_out := sum(1 for table, _ in sections.values() for _ in table) - len(rows):
        notes.append(f"{left_out:,} rarer and older rows are left out. `egressguard log` lists them.")
    if any(len(row.senders) >= MOST_SENDERS for _, row in chosen):
        notes.append(_MANY_SENDERS)
    charts = {name: summary.timeline.chart(now, span) for name, span in _SPANS.items()}
    for chart in charts.values():
        chart["points"] = [[bar, *map(_text, series), count] for bar, *series, count in chart["points"]]
    return {
        "now": now,
        "totals": summary.totals() | {"bytesUp": sum(row.bytes_up for row in summary.uploads)},
        "attempts": sum(row.count for table in (summary.metadata, summary.internal) for row in table),
        "rows": rows,
        "uploads": [_upload(row) for row in summary.uploads.top_rows(_MOST_UPLOADS)],
        "charts": charts,
        "notes": notes,
    }


def _text(value: object) -> str | None:
    return None if value is None else safe(value)


def _destination(row: Row) -> tuple[object, ...]:
    return row.host, row.port, row.record.client, row.record.decision == "would_deny"


def _row(section: str, row: Row, judge: Judge | None, raw: DecisionRecord | None) -> dict[str, Any]:
    record = row.record
    cause = raw if raw and record.decision == "would_deny" else record
    verdict = judge.verdict(cause) if judge and not row.folded else None
    allowed_now = bool(verdict and verdict.passes)
    if row.folded:
        advice = Advice(
            note="Too many distinct names or ports to list. That may be a scan, or data in names."
        )
    else:
        advice = Advice() if allowed_now else advise(cause, verdict, judge)
    facts = (
        record.path and f"{record.method} {record.path}",
        record.asked and record.asked != record.host and f"asked as {record.asked}",
        record.addresses not in (None, (record.host,))
        and concern(record)
        and f"at {listed(record.addresses or ())}",
        record.detail,
    )
    return {
        "section": section,
        "host": target(row.host),
        "port": row.port,
        "decision": safe(record.decision),
        "reason": _text(record.reason),
        "client": _text(record.client),
        "kind": concern(record),
        "count": row.count,
        "senders": [
            {"run": _text(run), "sandbox": _text(sandbox), "count": count}
            for (run, sandbox), count in row.senders.items()
        ],
        "first": stamp(row.first),
        "last": stamp(row.last),
        "sample": "\n".join(shortened(safe(fact), 160) for fact in facts if fact),
        "command": advice.command,
        "note": _text(advice.note),
        "allowedNow": allowed_now,
    }


def _upload(row: Row) -> dict[str, Any]:
    return {
        "host": safe(row.host or "(opened before the log begins)"),
        "client": _text(row.key[2]),
        "up": float(row.bytes_up),
        "down": float(row.bytes_down),
        "connections": row.count,
        "last": stamp(row.last),
    }


def saved_snapshot(summary: Summary, reader: LogReader) -> Snapshot:
    """The data for a page that is saved to a file.

    It ends where the log does, and knows the policy only from the log.
    """
    period, wanted = summary.period(), summary.wanted
    notes = reading_notes(reader)
    if wanted:
        chosen = [
            f"since {stamp(wanted.since)}" if wanted.since else "",
            *wanted.clients,
            *wanted.reasons,
            *wanted.hosts,
            *wanted.runs,
            *wanted.sandboxes,
        ]
        notes.insert(0, f"Only part of the log is here: {safe(', '.join(filter(None, chosen)))}.")
    if summary.has_several_policies:
        notes.append("The log has several policies. Commands name the last, unless `--run` picks one.")
    end = period[1].timestamp() if period else time.time()
    policy = None
    if load := summary.last_good_load or summary.last_load:
        errors = summary.last_load.errors if summary.last_load else None
        policy = policy_file_facts(Path(load.file) if load.file else None, load.shown_as) | {
            "mode": load.mode and safe(mode_text(load.mode, load.reporting, load.report_clients)),
            "sha256": _text(load.policy),
            "entries": load.entries,
            "loaded": load.time.timestamp(),
            "errors": [printable(error) for error in errors or ()],
            "rules": [],
        }
    return {"log": snapshot(summary, None, end, notes), "policy": policy, "saved": time.time()}
