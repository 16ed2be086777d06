"""What is wrong with a policy, where, and how to mend it."""

from collections.abc import Iterable
from dataclasses import dataclass


def sentences(message: str, mend: str) -> str:
    return f"{message}. {mend}{'' if mend.endswith('?') else '.'}"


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
    mend: str

    def __str__(self) -> str:
        return f"{self.place}: {sentences(self.message, self.mend)}"


class PolicyError(Exception):
    """Every error of one policy."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda p: (p.place.file, p.place.line or 0))
        super().__init__("\n".join(map(str, self.problems)))


class BadValue(ValueError):
    """One value that cannot be read. The caller knows where it stood."""

    def __init__(self, message: str, mend: str) -> None:
        super().__init__(sentences(message, mend))
        self.message = message
        self.mend = mend
