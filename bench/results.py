"""Measured figures, and the targets that they are held against."""

import operator
import statistics
from dataclasses import dataclass, field

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass
class Series:
    """One figure, once for each round."""

    samples: list[float] = field(default_factory=list)
    failed: int = 0
    # The cores that the proxy kept busy in each round. Near 1, it and not the load was the limit.
    cores: list[float] = field(default_factory=list)

    def add(self, sample: float, failed: int = 0) -> None:
        self.samples.append(sample)
        self.failed += failed

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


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

    def figure(self, target: Target) -> float | None:
        """None if a column that it needs was not measured."""
        if target.column not in self.columns:
            return None
        own = self.columns[target.column]
        if target.against is None:
            worst = min if target.comparison == "at least" else max
            return worst(own.samples) if target.every_round else own.median
        other = self.columns.get(target.against)
        return own.median / other.median if other and other.median else None

    def verdict(self, target: Target) -> str:
        figure = self.figure(target)
        if figure is None:
            return "not measured"
        if self.columns[target.column].failed:
            return "missed: failures"
        if not _COMPARISONS[target.comparison](figure, target.bound):
            return "missed"
        # Beating a peer that was failing shows nothing.
        if target.against and self.columns[target.against].failed:
            return f"unclear: {target.against} had failures"
        return "met"
