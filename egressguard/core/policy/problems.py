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


class BadValue(ValueError):
    """One value that cannot be read. The code that catches this adds its place in the file."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(sentences(message, fix))
        self.message = message
        self.fix = fix
