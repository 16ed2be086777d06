"""What a check found, and the two ways of printing it."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

PASS, WARN, FAIL = "pass", "warn", "fail"
_COLOURS = {PASS: 32, WARN: 33, FAIL: 31}
_COLUMN = 24


class Finding(NamedTuple):
    name: str
    status: str
    evidence: str
    fix: str | None = None


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = list(dict.fromkeys(map(str, items)))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def count(report: Mapping[str, Sequence[Finding]], status: str) -> int:
    return sum(finding.status == status for findings in report.values() for finding in findings)


def as_json(report: Mapping[str, Sequence[Finding]]) -> str:
    rows = [
        {"check": check, "name": name, "status": status, "evidence": evidence, "mend": fix}
        for check, findings in report.items()
        for name, status, evidence, fix in findings
    ]
    return json.dumps({"passed": not count(report, FAIL), "findings": rows})


def _printable(text: str) -> str:
    """Escapes what a terminal would act on, since evidence quotes file names and a proxy's answers."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_table(report: Mapping[str, Sequence[Finding]], width: int, colour: bool) -> str:
    def wrapped(text: str) -> list[str]:
        room = max(width - _COLUMN, 40)
        return textwrap.wrap(_printable(text), room, break_long_words=False, break_on_hyphens=False)

    lines = []
    for check, findings in report.items():
        lines.append(check.replace("_", " ").capitalize())
        for name, status, evidence, fix in findings:
            first, *rest = wrapped(evidence) + (wrapped(f"Fix: {fix}") if fix else [])
            mark = f"\x1b[{_COLOURS[status]}m{status}\x1b[0m" if colour else status
            lines.append(f"  {mark}  {name:<{_COLUMN - 8}}{first}")
            lines += [" " * _COLUMN + line for line in rest]
    totals = ", ".join(f"{count(report, status)} {status}" for status in (PASS, WARN, FAIL))
    return "\n".join([*lines, "", f"{'FAILED' if count(report, FAIL) else 'Passed'}: {totals}."])
