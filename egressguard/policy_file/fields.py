"""Reading typed values from a document's nodes, and collecting every problem on the way."""

from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from egressguard.core.policy.problems import BadValue, Place, PolicyError, Problem
from egressguard.core.policy.text import MASKED, quoted
from egressguard.policy_file.document import Node, Pairs

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def did_you_mean(word: str, known: Collection[str]) -> str:
    return _did_you_mean(word[:80], tuple(known))


@lru_cache(maxsize=1024)
def _did_you_mean(word: str, known: tuple[str, ...]) -> str:
    close = get_close_matches(word, known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}"


def read_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise BadValue(f"{quoted(text)} is neither true nor false", "Write true or false")
    return _BOOLEANS[text.lower()]


def one_of(what: str, *choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise BadValue(f"{quoted(text)} is not a {what}", f"Write {' or '.join(choices)}")
        return text.lower()

    return read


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


class Reader:
    """Reads one file. A value that cannot be read comes back as None, and the problem is kept."""

    def __init__(self, file: str, findings: Findings | None = None) -> None:
        self.file = file
        self.findings = findings or Findings()
        self.complaints = 0
        # Aliases can repeat a list of paths or ranges many times. Each text in it is read once.
        self._remembering: Callable[[Any], Any] = cache(cache)

    def place(self, node: Node) -> Place:
        return Place(self.file, node.line)

    def complain(self, node: Node, message: str, fix: str) -> None:
        self.complaints += 1
        self.findings.add(Problem(self.place(node), message, fix))

    def mapping(
        self, node: Node, what: str, known: Collection[str] | None, *, secret: bool = False
    ) -> dict[str, Node]:
        """A mapping's values by their keys, in lower case. Without `known`, any key is accepted as written.

        With `secret`, an unknown key is not repeated in a message: it may be a secret pasted there.
        """
        if not isinstance(node.value, Pairs):
            self.complain(node, f"{what} must be a mapping", "Write it as `key: value` lines")
            return {}
        inherited: dict[str, Node] = {}
        found: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            written = key.value.strip() if isinstance(key.value, str) else ""
            name = written.lower()
            unknown = known is not None and name not in known
            shown = MASKED if secret and unknown else quoted(written)
            if name in lines:
                self.complain(key, f"the key {shown} is repeated from line {lines[name]}", "Merge the two")
            elif name == "<<":
                for base in value.value if isinstance(value.value, list) else [value]:
                    inherited = self.mapping(base, what, known, secret=secret) | inherited
            elif known is not None and unknown:
                self.complain(key, f"{shown} is not a key of {what}", did_you_mean(name, known))
            elif value.value is None:
                fix = "Give it one (`[]` is an empty list, `{}` an empty mapping), or remove the key"
                self.complain(key, f"the key {shown} has no value", fix)
            else:
                found[written if known is None else name] = value
            lines.setdefault(name, key.line)
        return inherited | found

    def items(self, node: Node | None) -> Iterator[Node]:
        """A list's items. A single value counts as a list of one, and a list inside a list is flattened."""
        if node is None:
            return
        if isinstance(node.value, list):
            for child in node.value:
                yield from self.items(child)
        elif node.value is None:
            self.complain(node, "a list item has no value", "Fill it in, or remove the dash")
        else:
            yield node

    def value[T](self, node: Node | None, read: Callable[[str], T]) -> T | None:
        if node is None:
            return None
        if not isinstance(node.value, str):
            self.complain(
                node, "one value is expected here, not a list or a mapping", "If it is one, quote it"
            )
            return None
        try:
            return read(node.value.strip())
        except BadValue as error:
            self.complain(node, error.message, error.fix)
            return None

    def values[T](self, node: Node | None, read: Callable[[str], T]) -> list[T]:
        return [value for item in self.items(node) if (value := self.value(item, read)) is not None]

    def some[T](self, fields: dict[str, Node], key: str, read: Callable[[str], T]) -> list[T] | None:
        """Reads a list that may be absent but not empty.

        An empty list could be taken to mean either "anything" or "nothing".
        """
        if key not in fields:
            return None
        if fields[key].value == []:
            self.complain(fields[key], f"`{key}` is empty", "List at least one, or remove the key")
        return self.values(fields[key], self._remembering(read))
