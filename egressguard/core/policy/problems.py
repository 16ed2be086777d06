"""What is wrong with a policy, where, and how to fix it."""

from collections.abc import Iterable
from dataclasses import dataclass


def sentences(message: str, fix: str) -> str:
    return f"{message}. {fix}{'' if fix.endswith('?') else '.'}"


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class Problem:
    place: Place
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.place}: {sentences(self.message, self.fix)}"


class PolicyError(Exception):
    """Every error of one policy."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda p: (p.place.file, p.place.line or 0))
        super().__init__("\n".join(map(str, self.problems)))


class Findings:
    """The problems found while one policy is read, and a bound on the work of finding them."""

    MOST_PROBLEMS = 1000
    MOST_COMPARISONS = 1_000_000

    def __init__(self) -> None:
        self.problems: dict[Problem, None] = {}
        self._comparisons = 0

    def add(self, problem: Problem) -> None:
        self.problems[problem] = None
        if len(self.problems) >= self.MOST_PROBLEMS:
            message = f"reading stopped after {self.MOST_PROBLEMS:,} errors"
            raise PolicyError([*self.problems, Problem(problem.place, message, "Fix these first")])

    def count_comparisons(self, number: int, place: Place) -> None:
        """For work that can grow faster than the file: entries for one host, checked against each other."""
        self._comparisons += number
        if self._comparisons > self.MOST_COMPARISONS:
            message = (
                f"entries overlap so much that checking takes over {self.MOST_COMPARISONS:,} comparisons"
            )
            fix = "Merge the entries for one host, and move what many clients repeat to the top level"
            raise PolicyError([*self.problems, Problem(place, message, fix)])


class BadValue(ValueError):
    """One value that cannot be read. The code that catches this adds its place in the file."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(sentences(message, fix))
        self.message = message
        self.fix = fix
