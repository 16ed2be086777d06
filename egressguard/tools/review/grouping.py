"""A summary's rows gathered by host, as `log` prints them."""

from collections.abc import Iterable, Sequence
from typing import Any

from egressguard.log.concern import concern
from egressguard.log.parsing import stamp
from egressguard.log.reader import LogReader
from egressguard.tools.review.display import counted, listed, safe, shortened
from egressguard.tools.review.summary import Summary
from egressguard.tools.review.table import MOST_SENDERS, Row, Table, sandboxes_of

type Group = dict[str, Any]

GROUP_FIELDS = (
    *("host", "decision", "count", "ports", "reasons", "clients"),
    *("address_class", "first_seen", "last_seen", "sandboxes"),
)
# The record's detail names the ref, mutation, tool or secret.
_NAMED = ("operation_not_allowed", "secret_in_request")
_WIDEST_SANDBOX = 40
OVERFLOW_NOTE = (
    "There were too many distinct hosts to list. The rest are counted under *.DOMAIN or *, "
    "so the totals are exact but a single host's count may be too low."
)


def groups(table: Table) -> list[Group]:
    """One group for each host and decision, the most frequent first."""
    gathered: dict[tuple[str | None, str], list[Row]] = {}
    for row in table:
        gathered.setdefault((row.host, row.record.decision), []).append(row)
    found = [_group(host, decision, rows) for (host, decision), rows in gathered.items()]
    return sorted(found, key=lambda group: (group["count"], group["last_seen"]), reverse=True)


def _group(host: str | None, decision: str, rows: list[Row]) -> Group:
    latest = max(rows, key=lambda row: row.last)
    return {
        "host": host,
        "decision": decision,
        "count": sum(row.count for row in rows),
        "ports": _distinct(row.port for row in rows),
        "reasons": _distinct(row.record.reason for row in rows),
        "clients": _distinct(row.record.client for row in rows),
        "address_class": concern(latest.record) or latest.record.address_class,
        "first_seen": stamp(min(row.first for row in rows)),
        "last_seen": stamp(latest.last),
        "sandboxes": sandboxes_of(rows),
        **({"detail": latest.record.detail} if latest.record.reason in _NAMED else {}),
    }


def _distinct(values: Iterable[Any]) -> list[Any]:
    return sorted({value for value in values if value is not None})


def sandbox_list(sandboxes: Sequence[str]) -> str:
    """The first two, and how many more there are. A row that is full may have dropped some."""
    text = listed([shortened(sandbox, _WIDEST_SANDBOX) for sandbox in sandboxes], 2)
    return f"{text} or more" if len(sandboxes) >= MOST_SENDERS else text


def uploads(summary: Summary) -> list[Group]:
    """Uploads by host, the largest first. The host is None if a connection began before the log does."""
    by_host: dict[str | None, Group] = {}
    for row in summary.uploads:
        group = by_host.setdefault(
            row.host, {"host": row.host, "connections": 0, "bytes_up": 0, "bytes_down": 0}
        )
        group["connections"] += row.count
        group["bytes_up"] += row.bytes_up
        group["bytes_down"] += row.bytes_down
    return sorted(by_host.values(), key=lambda group: -group["bytes_up"])


def verify_notes(summary: Summary) -> list[str]:
    count = sum(row.count for row in summary.verified)
    note = (
        f"Set apart: {counted(count, 'refusal')} that `egressguard verify` asked for. `log --all` lists them."
    )
    return [note] if count else []


def reading_notes(reader: LogReader) -> list[str]:
    """Warnings about the lines and files that could not be read."""
    notes = [
        f"{safe(name)} could not be read to its end ({safe(why)})." for name, why in reader.damaged.items()
    ]
    if reader.bad_lines:
        notes.append(f"Skipped {counted(reader.bad_lines, 'bad line')}: torn, or not from a decision log.")
    return notes
