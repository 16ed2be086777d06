"""Figures as Markdown tables, and their places in the docs."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from bench.proxies import GUARD, NO_PROXY, PROGRAMS
from bench.results import Row, Series, Target
from bench.stage import CannotRun, need

# With less room than this above the fastest proxy, the load generator may have been the limit.
_HEADROOM = 1.25


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1 else f"{value:.2f}"


def _cell(series: Series) -> str:
    text = number(series.median)
    if len(series.samples) > 1:
        text += f" ({number(min(series.samples))} to {number(max(series.samples))})"
    return text + (f", **{series.failed:,} failed**" if series.failed else "")


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in ruled)


def _label(row: Row) -> str:
    return f"{row.title} ({row.unit})" if row.unit else row.title


def _names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.columns))


def comparison(rows: Sequence[Row]) -> str:
    rows = [row for row in rows if row.compares]
    names = _names(rows)
    lines = [
        [_label(row), *(_cell(row.columns[n]) if n in row.columns else "" for n in names)] for row in rows
    ]
    return _table([["", *names], *lines]) if rows else ""


def ratios(rows: Sequence[Row]) -> str:
    rows = [row for row in rows if row.compares and GUARD in row.columns and row.unit]
    names = [name for name in _names(rows) if name != GUARD]

    def ratio(row: Row, name: str) -> str:
        figure = row.figure(Target(GUARD, "at least", 0, name))
        return "" if figure is None else f"{figure:.2f}"

    lines = [[row.title, *(ratio(row, name) for name in names)] for row in rows]
    return _table([[f"{GUARD} divided by", *names], *lines]) if names else ""


def targets(rows: Sequence[Row]) -> str:
    lines = [["", "Measured", "Target", "Verdict"]]
    for row in rows:
        for target in row.targets:
            title = row.title if len(row.targets) == 1 else f"{row.title}: {target.column}"
            unit = f"times {target.against}" if target.against else row.unit
            goal = f"{target.comparison} {target.bound:,g} {unit}".strip()
            lines.append([title, _measured(row, target), goal, row.verdict(target)])
    return _table(lines)


def _measured(row: Row, target: Target) -> str:
    figure = row.figure(target)
    if figure is None:
        return ""
    own = f"{_cell(row.columns[target.column])} {row.unit}".strip()
    if not target.against:
        return own
    if row.compares:
        return f"{figure:.2f} times"
    return f"{figure:.2f} times: {own} against {_cell(row.columns[target.against])}"


def cautions(rows: Sequence[Row]) -> str:
    notes = []
    for row in rows:
        if NO_PROXY in row.columns and row.targets[0].comparison == "at least":
            ceiling = row.columns[NO_PROXY].median
            notes += [
                f"- {row.title}: {name} comes close to no proxy at all, so the load may have limited it."
                for name, series in row.columns.items()
                if name != NO_PROXY and series.median * _HEADROOM > ceiling
            ]
    return "\n".join(notes)


def machine(peers: Iterable[str]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1024**3
    software = [f"Python {platform.python_version()}", f"mitmproxy {version('mitmproxy')}"]
    for name in filter(PROGRAMS.__contains__, peers):
        output = subprocess.run([need(*PROGRAMS[name]), "-v"], capture_output=True, text=True).stdout
        software += [f"{name} {found}" for found in re.findall(r"[0-9]+(?:\.[0-9]+)+", output)[:1]]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release().partition('-')[0]}; {', '.join(software)}."
    )


def rewrite(page: str, sections: dict[str, str]) -> str:
    """Put each text between its `<!-- bench:NAME -->` and `<!-- /bench:NAME -->`."""
    for name, text in sections.items():
        opening, closing = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
        before, _, rest = page.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise CannotRun(f"the page lacks {opening} or {closing}")
        page = f"{before}{opening}\n\n{text.strip()}\n\n{closing}{after}"
    return page
