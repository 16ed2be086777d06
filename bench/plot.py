"""The picture in the docs: one panel for each target that compares proxies."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.proxies import GUARD, NO_PROXY
from bench.report import number
from bench.results import Row

_ACROSS = 3


def _panel(axes: Axes, row: Row) -> None:
    columns = {name: series for name, series in row.columns.items() if name != NO_PROXY}
    longest = max(max(series.samples) for series in columns.values()) or 1
    for place, (name, series) in enumerate(columns.items()):
        low, high = min(series.samples), max(series.samples)
        axes.barh(place, series.median, 0.66, color="#1a6fb5" if name == GUARD else "#b9c0c7")
        axes.hlines(place, low, high, color="#30363d", linewidth=1)
        label = number(series.median) + (" (failures)" if series.failed else "")
        axes.text(high + longest * 0.02, place, label, va="center", fontsize=9)
    better = "more" if row.targets[0].comparison == "at least" else "less"
    axes.set_title(f"{row.title}\n{row.unit}; {better} is better", loc="left", fontsize=10)
    axes.set_yticks(range(len(columns)), list(columns))
    axes.set(xlim=(0, longest * 1.3), ylim=(max(len(columns), 4) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_bounds(-0.5, len(columns) - 0.5)


def draw(rows: Sequence[Row], path: Path) -> None:
    rows = [row for row in rows if row.compares and row.targets]
    down = math.ceil(len(rows) / _ACROSS)
    figure = Figure(figsize=(11, 2.1 * down), layout="constrained")
    figure.get_layout_engine().set(hspace=0.1)
    for place, row in enumerate(rows, 1):
        _panel(figure.add_subplot(down, _ACROSS, place), row)
    figure.savefig(path, dpi=120, metadata={"Software": None})
