"""Figures as Markdown tables, and their places in the docs."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from bench.builds import says
from bench.proxies import GUARD, NGINX, NO_PROXY, PROGRAMS
from bench.results import WORST, Row, Series, Target
from bench.stage import Build, CannotRun, need

# With less room than this above the fastest proxy, the load generator may have been the limit.
_HEADROOM = 1.25
_HEADLINE = ("throughput", "tunnels", "decrypted-requests", "idle", "pip")


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1 else f"{value:.2f}"


def _cell(series: Series, unit: str = "") -> str:
    text = f"{number(series.median)} {unit}".strip()
    if len(series.samples) > 1:
        text += f" ±{series.spread:.0%}"
    return text + (f", **{series.failed:,} failed**" if series.failed else "")


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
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
    rows = [row for row in rows if row.compares and GUARD in row.columns]
    names = [name for name in _names(rows) if name != GUARD]

    def ratio(row: Row, name: str) -> str:
        figure = row.figure(Target(GUARD, "at least", 0, name))
        return "" if figure is None else f"{figure:.2f}"

    lines = [[row.title, *(ratio(row, name) for name in names)] for row in rows]
    return _table([[f"{GUARD} divided by", *names], *lines]) if names else ""


def _title(row: Row, target: Target) -> str:
    return row.title if len(row.targets) == 1 else f"{row.title}, {target.column}"


def targets(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        for target in row.targets:
            unit = f"times {target.against}" if target.against else row.unit
            goal = f"{target.comparison} {target.bound:,g} {unit}".strip()
            lines.append([_title(row, target), _measured(row, target), goal, row.verdict(target)])
    return _table([["", "Measured", "Target", "Verdict"], *lines]) if lines else ""


def _measured(row: Row, target: Target) -> str:
    if (series := row.judged(target)) is None:
        return ""
    own, other = (row.column_of(name, target) for name in (target.column, target.against))
    if target.every_round:
        return f"{number(row.figure(target))} {row.unit} in the worst round"
    if target.column == WORST:
        return f"{_cell(series, row.unit)}, the worst of {len(row.columns)} ({own})"
    if not other:
        return _cell(series, row.unit)
    if row.compares:
        return _cell(series, f"times {other}")
    ours, theirs = (number(row.columns[name].median) for name in (own, other))
    return f"{_cell(series, 'times')}: {ours} against {theirs} {row.unit}"


def headline(rows: Sequence[Row]) -> str:
    """A few figures for the README, each beside what a user would otherwise have."""
    lines = [["", GUARD, "Beside it"]]
    for row in (row for row in rows if row.key in _HEADLINE):
        target = row.targets[0]
        other = row.column_of(target.against, target) or NGINX
        ours, theirs = (f"{number(row.columns[name].median)} {row.unit}" for name in (target.column, other))
        lines.append([row.title, ours, f"{other}: {theirs}"])
    return _table(lines)


def cautions(rows: Sequence[Row]) -> str:
    notes = []
    for row in rows:
        if NO_PROXY in row.columns and row.unit != "µs":
            ceiling = row.columns[NO_PROXY].median
            notes += [
                f"- {row.title}: {name} comes close to no proxy at all, so the load may have limited it."
                for name, series in row.columns.items()
                if name != NO_PROXY and series.median * _HEADROOM > ceiling
            ]
    return "\n".join(notes)


def setting(build: Build, peers: Iterable[str], rounds: int, seconds: float) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1024**3
    software = [says(build.program.with_name("python"), "-V"), f"mitmproxy {version('mitmproxy')}"]
    for name in filter(PROGRAMS.__contains__, peers):
        output = says(need(*PROGRAMS[name]), "-v")
        software += [f"{name} {found}" for found in re.findall(r"[0-9]+(?:\.[0-9]+)+", output)[:1]]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release().partition('-')[0]}; {', '.join(software)}. "
        f"{says(build.program, '--version').replace(', version', '')}. "
        f"Workers, of the guard, nginx and Squid: {build.workers}. Rounds: {rounds}, of {seconds:g} s a turn."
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
