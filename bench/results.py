"""Measured figures, the targets that they are held against, and the file that keeps them."""

import json
import operator
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import cycle
from pathlib import Path
from random import Random

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# It stands for a column that is known only after the run.
WORST = "the worst"


def turns[T](players: Iterable[T], rounds: int) -> Iterator[T]:
    """Each plays once a round. The order is shuffled, so that none always follows the same one."""
    order, chance = list(players), Random(0)
    for number in range(rounds):
        # Going back in every other round cancels a steady drift.
        order = order[::-1] if number % 2 else chance.sample(order, len(order))
        yield from order


@dataclass
class Series:
    """One figure, once for each round."""

    samples: list[float] = field(default_factory=list)
    failed: int = 0
    # The cores that the proxy kept busy in each round.
    cores: list[float] = field(default_factory=list)

    def add(self, sample: float, failed: int = 0) -> None:
        self.samples.append(float(f"{sample:.5g}"))
        self.failed += failed

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        if len(self.samples) < 2 or not self.median:
            return 0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / abs(self.median)


@dataclass(frozen=True)
class Target:
    """A bound on a column's figure or, with `against`, on its ratio to another column's."""

    column: str
    comparison: str
    bound: float
    against: str | None = None
    # A promise about every round is not kept by a good median.
    every_round: bool = False


@dataclass
class Row:
    key: str
    title: str
    unit: str
    targets: list[Target] = field(default_factory=list)
    # Whether the columns are proxies, side by side.
    compares: bool = False
    columns: dict[str, Series] = field(default_factory=dict)

    def series(self, column: str) -> Series:
        return self.columns.setdefault(column, Series())

    def column_of(self, name: str | None, target: Target) -> str | None:
        """The measured column that one of the target's two names stands for."""
        ranked = sorted(self.columns, key=lambda column: self.columns[column].median)
        best_first = ranked[::-1] if target.comparison == "at least" else ranked
        return best_first[-1] if name == WORST else name if name in self.columns else None

    def judged(self, target: Target) -> Series | None:
        """The samples that the target is about. None if a column that it needs was not measured."""
        own, other = (self.columns.get(self.column_of(n, target)) for n in (target.column, target.against))
        if own is None or target.against is None:
            return own
        # Within a round, whatever slowed the machine slowed both.
        pairs = zip(own.samples, cycle(other.samples if other else []))
        ratios = [ours / theirs for ours, theirs in pairs if theirs]
        return Series(ratios, own.failed) if ratios else None

    def figure(self, target: Target) -> float | None:
        if (series := self.judged(target)) is None:
            return None
        worst = min if target.comparison == "at least" else max
        return worst(series.samples) if target.every_round else series.median

    def verdict(self, target: Target) -> str:
        ours = (
            self.columns.values() if target.column == WORST else [self.columns.get(target.column, Series())]
        )
        if any(series.failed for series in ours):
            return "missed: failures"
        figure = self.figure(target)
        if figure is not None and not _COMPARISONS[target.comparison](figure, target.bound):
            return "missed"
        # Beating a peer that was failing shows nothing.
        if (other := self.column_of(target.against, target)) and self.columns[other].failed:
            return f"unclear: {other} had failures"
        return "not measured" if figure is None else "met"


@dataclass
class Figures:
    setting: str
    # The rows that each name of --rows gave.
    groups: dict[str, list[Row]] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.groups.values() for row in rows]

    def over(self, older: "Figures", order: Sequence[str]) -> "Figures":
        groups = older.groups | self.groups
        return Figures(self.setting, {name: groups[name] for name in order if name in groups})

    def save(self, path: Path) -> None:
        """JSON lines: the setting, and then one row a line."""
        rows = [{"group": name} | asdict(row) for name, rows in self.groups.items() for row in rows]
        lines = [{"version": 1, "setting": self.setting}, *rows]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))

    @staticmethod
    def load(path: Path) -> "Figures":
        first, *rows = map(json.loads, path.read_text().splitlines())
        figures = Figures(first["setting"])
        for row in rows:
            row["targets"] = [Target(**target) for target in row["targets"]]
            row["columns"] = {name: Series(**series) for name, series in row["columns"].items()}
            figures.groups.setdefault(row.pop("group"), []).append(Row(**row))
        return figures
