"""`egressguard check --against LOG`: what a policy would change about past traffic."""

import json
import time
from pathlib import Path
from typing import Any

import click

from egressguard.cli.options import fail
from egressguard.cli.reading import open_log, read_all, warn_of_damage
from egressguard.core.policy.model import Policy
from egressguard.log.concern import concern
from egressguard.log.parsing import stamp
from egressguard.tools.review.display import columns, counted, listed, moment, safe, shortened, target
from egressguard.tools.review.grouping import OVERFLOW_NOTE
from egressguard.tools.review.replay import Replay
from egressguard.tools.review.table import Table

_TITLES = {
    "newly_refused": "Newly refused",
    "newly_allowed": "Newly allowed",
    "unknown": "Not known: the log has only the tunnels to these hosts, or only the count of a flood",
}


def report_against(policy: Policy, log: Path, as_json: bool) -> bool:
    """Prints the differences. Returns whether something would be newly refused."""
    reader, replay = open_log(log), Replay(policy, time.time())
    read_all(reader, replay.add)
    warn_of_damage(reader)
    if not replay.replayed and (reader.bad_lines or reader.damaged):
        fail(f"{safe(log)} holds no decision that can be replayed. Is it a decision log?")
    changes = {
        "newly_refused": _changes(replay.refused),
        "newly_allowed": _changes(replay.allowed_inside) + _changes(replay.allowed),
        "unknown": _changes(replay.unknown),
    }
    if replay.unknown_clients:
        names = listed(sorted(replay.unknown_clients), 10)
        click.echo(f"warning: the log has clients that the policy does not declare: {names}.", err=True)
    if replay.refused.overflowed or replay.allowed.overflowed:
        click.echo(f"warning: {OVERFLOW_NOTE}", err=True)
    if as_json:
        click.echo(json.dumps({"replayed": replay.replayed, "bad_lines": reader.bad_lines, **changes}))
    else:
        _print(changes, replay.replayed)
    return bool(changes["newly_refused"])


def _changes(table: Table) -> list[dict[str, Any]]:
    return [
        dict(zip(("host", "port", "client", "before", "after", "reason"), row.key, strict=True))
        | {
            "address_class": concern(row.record) or row.record.address_class,
            "method": row.record.method,
            "path": row.record.path,
            "count": row.count,
            "first_seen": stamp(row.first),
            "last_seen": stamp(row.last),
        }
        for row in table.by_count()
    ]


def _print(changes: dict[str, list[dict[str, Any]]], replayed: int) -> None:
    for kind, found in changes.items():
        if found:
            click.secho(_TITLES[kind], bold=True)
            head = ("COUNT", "HOST", "CLIENT", "CHANGE", "REASON", "LAST SEEN (UTC)", "")
            click.echo("\n".join(columns([head, *map(_line, found)])) + "\n")
    refused, allowed, _ = (sum(change["count"] for change in found) for found in changes.values())
    click.echo(
        f"Replayed {counted(replayed, 'decision')}: {refused:,} newly refused, {allowed:,} newly allowed."
    )


def _line(change: dict[str, Any]) -> tuple[str, ...]:
    remarks = [f"such as {change['method']} {change['path']}"] if change["path"] else []
    if change["address_class"] not in (None, "public"):
        remarks.insert(0, f"[{change['address_class']} address]")
    return (
        f"{change['count']:,}",
        shortened(target(change["host"], change["port"]), 60),
        listed([change["client"]]),
        f"{change['before']} -> {change['after'] or '?'}",
        listed([change["reason"]]),
        moment(change["last_seen"]),
        shortened(safe(" ".join(remarks)), 80),
    )
