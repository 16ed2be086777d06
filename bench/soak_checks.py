"""What must hold at the end of a soak, and running one to its verdict."""

import gzip
import json
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

from bench.soak_traffic import FICKLE_HOST
from bench.stage import CannotRun, seal
from egressguard.log.rotation import rotated_files

# The first spells fill the allocator's pools.
_SETTLING_SPELLS = 3
_ALLOWED_GROWTH = 3_000_000
_DECISION_LABELS = ("decision", "reason", "client", "address_class")


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    found: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.passed else 'FAIL'}  {self.name}: {self.found}"


def run_sealed(soak: Callable[[Path], Iterable[Check]]) -> None:
    """Gives `soak` a folder, in the lab's network. Exits 1 if a check fails, and 2 if it cannot run."""
    try:
        seal()
        folder = Path(tempfile.mkdtemp(prefix="soak-"))
        checks = list(soak(folder))
    except CannotRun as error:
        click.echo(f"soak: {error}", err=True)
        sys.exit(2)
    click.echo("\n".join(map(str, checks)))
    if not all(check.passed for check in checks):
        click.echo(f"The guard's log and output are kept in {folder}")
        sys.exit(1)
    shutil.rmtree(folder)


def flat_memory(before: float, after: float) -> Check:
    found = f"{before / 1e6:.1f} MB, then {after / 1e6:.1f} MB"
    return Check("memory is flat", after - before <= _ALLOWED_GROWTH, found)


@dataclass(frozen=True)
class Rest:
    """The guard between two spells of traffic."""

    resident_bytes: int
    descriptors: int


def flatness(rests: Sequence[Rest]) -> Iterator[Check]:
    early, late = rests[_SETTLING_SPELLS:][:3], rests[-3:]
    before, after = (statistics.median(rest.resident_bytes for rest in part) for part in (early, late))
    yield flat_memory(before, after)
    # A leak raises the floor. A file that is open for a moment does not.
    before, after = (min(rest.descriptors for rest in part) for part in (rests[:3], late))
    yield Check("descriptors are flat", after <= before, f"{before}, then {after}")


def log_records(log: Path) -> Iterator[dict]:
    rotated = rotated_files(log)
    for path in (*rotated, log):
        if path.with_name(f"{path.name}.gz") not in rotated:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
                yield from map(json.loads, lines)


def _counters(metrics: str) -> Counter[tuple[str, ...]]:
    counted: Counter[tuple[str, ...]] = Counter()
    for family in text_string_to_metric_families(metrics):
        for name, labels, value, *_ in family.samples:
            if name == "egressguard_decisions_total":
                counted[tuple(labels[label] for label in _DECISION_LABELS)] += int(value)
            elif name == "egressguard_rule_matches_total" and labels["rule"] != FICKLE_HOST:
                counted["rule", labels["rule"]] += int(value)
            elif name == "egressguard_bytes_total":
                counted["bytes", labels["direction"]] += int(value)
    return counted


def bookkeeping(
    records: Iterable[dict], metrics: str, refusal_ids: Iterable[str], reloads: bool = True
) -> Iterator[Check]:
    logged: Counter[tuple[str, ...]] = Counter()
    events: Counter[str] = Counter()
    unlogged = set(refusal_ids)
    seen = len(unlogged)
    for record in records:
        count = record.get("count", 1)
        events[record.get("result") or record["event"]] += count
        if record["event"] == "decision":
            logged[tuple(record[label] or "none" for label in _DECISION_LABELS)] += count
            # An entry's series goes when a reload removes the entry.
            if record["rule"] not in (None, FICKLE_HOST):
                logged["rule", record["rule"]] += count
            events["internal_error"] += record["reason"] == "internal_error"
            unlogged.discard(record["id"])
            # A record that counts a flood has the id of only its last request.
            events["without id"] += count - 1 if record["reason"] else 0
        elif record["event"] == "close":
            logged["bytes", "up"] += record["bytes_up"]
            logged["bytes", "down"] += record["bytes_down"]
    counted = _counters(metrics)
    unequal = [
        f"{' '.join(key)}: {counted[key]} counted, {logged[key]} logged"
        for key in counted | logged
        if counted[key] != logged[key]
    ]
    agreed = f"{events['decision']:,} decisions, with their rules and bytes"
    yield Check("the counters equal the log", bool(logged) and not unequal, "; ".join(unequal) or agreed)
    missing = max(0, len(unlogged) - events["without id"])
    yield Check("every refusal has its record", not missing, f"{seen - missing:,} of {seen:,}")
    yield Check("no internal error", not events["internal_error"], str(events["internal_error"]))
    if reloads:
        loads = f"{events['loaded'] - 1} good, {events['failed']} bad"
        yield Check("policies were reloaded", events["loaded"] > 1 and events["failed"] > 0, loads)
