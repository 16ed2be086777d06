"""The log as lines of text: a summary by host, or one line a record."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
from msgspec.structs import asdict

from egressguard.config.places import command_line
from egressguard.core.policy.text import printable
from egressguard.log.concern import concern, from_verify
from egressguard.log.parsing import DecisionRecord, LogRecord, stamp
from egressguard.log.record import FORMAT_VERSION
from egressguard.tools.review.display import (
    columns,
    counted,
    csv_line,
    listed,
    moment,
    safe,
    shortened,
    size,
    target,
)
from egressguard.tools.review.grouping import Group, groups, sandbox_list, uploads, verify_notes
from egressguard.tools.review.summary import Filter, Summary

RECORD_FIELDS = DecisionRecord.__struct_fields__
_COLOURS = {"allow": "green", "deny": "red", "would_deny": "yellow", "error": "magenta"}
# A record in JSON has these only where they are set.
_OPTIONAL = ("run", "protocol", "probe", "verified", "package", "package_version", "download", "needed_by")
_WIDEST_HOST = 48


@dataclass(frozen=True, slots=True)
class Records:
    wanted: Filter
    with_allowed: bool
    form: Callable[[DecisionRecord], str]

    def chosen(self, records: Iterable[LogRecord]) -> Iterator[DecisionRecord]:
        for record in records:
            if not isinstance(record, DecisionRecord) or not self.wanted.passes(record):
                continue
            if self.with_allowed or record.decision != "allow":
                yield record

    def lines(self, records: Iterable[LogRecord]) -> Iterator[str]:
        return map(self.form, self.chosen(records))


def _fields(record: DecisionRecord) -> dict[str, object]:
    times = {"time": stamp(record.time), "first_time": record.first_time and stamp(record.first_time)}
    return asdict(record) | times


def as_json(record: DecisionRecord) -> str:
    fields = {name: value for name, value in _fields(record).items() if value or name not in _OPTIONAL}
    if not record.first_time:
        del fields["count"], fields["first_time"]
    return json.dumps({"v": FORMAT_VERSION, "event": "decision"} | fields, separators=(",", ":"))


def as_csv(record: DecisionRecord) -> str:
    return csv_line(_fields(record).values())


def as_text(record: DecisionRecord) -> str:
    where = target(record.host, record.port) + (record.path or "") if record.host else record.asked
    kind = concern(record)
    facts = (
        record.reason,
        record.method,
        where,
        "[a check by verify]" if from_verify(record) else kind and f"[{kind} address]",
        record.needed_by and "[asked by the guard, for a release's date]",
        record.client not in (None, "default") and f"from {record.client}",
        record.sandbox and f"in sandbox {record.sandbox}",
        record.run and f"in run {record.run}",
        record.detail and f"({record.detail})",
        record.first_time and f"[{counted(record.count, 'time')} since {stamp(record.first_time)}]",
    )
    decision = click.style(f"{safe(record.decision):<10}", fg=_COLOURS.get(record.decision))
    return f"{stamp(record.time)} {decision} {safe(' '.join(str(fact) for fact in facts if fact))}"


def summary_lines(summary: Summary, with_allowed: bool, limit: int | None, learn: str) -> Iterator[str]:
    """`learn` is the command that reads the same records."""
    refused = groups(summary.refused)
    reported = [group for group in refused if group["decision"] == "would_deny"]
    denied = [group for group in refused if group["decision"] != "would_deny"]
    sections = [
        ("Attempts on cloud metadata", "red", groups(summary.metadata)),
        ("Attempts on private and other non-public addresses", "red", groups(summary.internal)),
        ("Refused", None, denied),
        ("Let through by report mode (would_deny)", "yellow", reported),
        ("Allowed, but the connection failed", None, groups(summary.failed)),
        (
            "Tried by `egressguard verify`, and refused",
            None,
            groups(summary.verified) if with_allowed else [],
        ),
        ("Allowed", None, groups(summary.allowed) if with_allowed else []),
    ]
    with_sandboxes = any(group["sandboxes"] for _, _, found in sections for group in found)
    who = ("CLIENT", "SANDBOX") if with_sandboxes else ("CLIENT",)
    head = ("COUNT", "HOST", "PORT", "REASON", *who, "FIRST SEEN (UTC)", "LAST SEEN")
    cells = partial(_host_cells, with_sandboxes=with_sandboxes)
    for title, colour, found in sections:
        yield from _section(click.style(title, fg=colour, bold=True), head, found, cells, limit)
    if with_allowed:
        head_of_uploads = ("SENT", "RECEIVED", "CONNECTIONS", "HOST")
        title = click.style("Bytes by host, of connections that have ended", bold=True)
        yield from _section(title, head_of_uploads, uploads(summary), _upload_cells, limit, 3)
    yield from _conclusion(summary, learn)


def _section(
    title: str,
    head: Sequence[str],
    found: list[Group],
    cells: Callable[[Group], Sequence[str]],
    limit: int | None,
    numeric: int = 1,
) -> Iterator[str]:
    if not found:
        return
    yield title
    yield from columns([head, *map(cells, found[:limit])], numeric)
    if limit and len(found) > limit:
        yield f"  ... and {len(found) - limit:,} more: pipe the output to see them all"
    yield ""


def _host_cells(group: Group, with_sandboxes: bool) -> Sequence[str]:
    return (
        f"{group['count']:,}",
        shortened(target(group["host"]), _WIDEST_HOST),
        listed(group["ports"]),
        listed(group["reasons"], 2)
        + (f" ({shortened(safe(group['detail']), 60)})" if group.get("detail") else ""),
        listed(group["clients"], 2),
        *([sandbox_list(group["sandboxes"])] if with_sandboxes else []),
        moment(group["first_seen"])[:16],
        moment(group["last_seen"])[:16],
    )


def _upload_cells(group: Group) -> Sequence[str]:
    host = shortened(safe(group["host"] or "(opened before the log begins)"), _WIDEST_HOST)
    return size(group["bytes_up"]), size(group["bytes_down"]), f"{group['connections']:,}", host


def _conclusion(summary: Summary, learn: str) -> Iterator[str]:
    totals = summary.totals()
    if period := summary.period():
        first, last = (moment(stamp(time)) for time in period)
        counts = ", ".join(
            f"{count:,} {safe(name)}" for name, count in totals.items() if count or name == "deny"
        )
        yield f"{counted(sum(totals.values()), 'decision')} from {first} to {last} UTC: {counts}."
    else:
        yield "No decision matches." if summary.wanted else "The log holds no decisions yet."
    yield from verify_notes(summary)
    if summary.last_load and summary.last_load.result == "failed":
        check = command_line("check", policy=Path(file) if (file := summary.last_load.file) else None)
        yield f"The last change to the policy was not loaded: run `{printable(check)}`."
    if any(True for _ in summary.refused):
        yield f"`{learn}` proposes entries for what was refused."
