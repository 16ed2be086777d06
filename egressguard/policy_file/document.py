"""A policy file's bytes as a tree of text, with line numbers.

YAML's own typing is not used: it would turn `0443` into 291, `no` into false and `22:22` into 1342, and
keep only the last of two equal keys.
"""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.core.policy.text import MASKED, printable, quoted
from egressguard.policy_file.encoding import decode_text

LARGEST_FILE = 8 * 1024 * 1024
MOST_ENTRIES = 200_000
DEEPEST = 16
_MOST_VALUES = 1_500_000
_MOST_ALIASED_VALUES = 500_000
# Towards the limits above, a long text counts as one value for every this many characters.
_VALUE_LENGTH = 64
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_LINE_END = re.compile(r"\r\n?")
# YAML ends a line at these and most editors do not, so an entry could hide in what looks like a comment.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# How JSON escapes an emoji. libyaml refuses it.
_SURROGATE_PAIR = re.compile(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")


@dataclass(slots=True)
class Node:
    line: int
    # Text, a list, a mapping's pairs in order, or None for no value.
    value: "str | list[Node] | Pairs | None"
    # The number of values in this node and how deeply they nest, with aliases expanded.
    size: int = 1
    depth: int = 0


class Pairs(tuple[tuple[Node, Node], ...]):
    __slots__ = ()


def decode(data: bytes, file: str) -> str:
    if len(data) > LARGEST_FILE:
        raise PolicyError([Problem(Place(file), "the file is larger than 8 MiB", "Use wildcards or ranges")])
    try:
        return _LINE_END.sub("\n", decode_text(data))
    except UnicodeDecodeError as error:
        place = Place(file, error.object[: error.start].count(b"\n") + 1)
        raise PolicyError([Problem(place, "the text is not UTF-8", "Save the file as UTF-8")]) from None


def _as_one_escape(pair: re.Match[str]) -> str:
    return f"\\U{0x10000 + (int(pair[1], 16) - 0xD800 << 10) + int(pair[2], 16) - 0xDC00:08X}"


def parse(data: bytes, file: str) -> Node:
    text = decode(data, file)
    if unseen := _UNSEEN.search(text):
        place = Place(file, text.count("\n", 0, unseen.start()) + 1)
        raise PolicyError([Problem(place, f"the control character {quoted(unseen[0])} is here", "Remove it")])
    builder = _Builder(file)
    text = _SURROGATE_PAIR.sub(_as_one_escape, text)
    try:
        for event in yaml.parse(text, Loader=_LOADER):
            builder.take(event)
    except yaml.YAMLError as error:
        raise PolicyError(_syntax_problems(error, text, file)) from None
    documents = [node for node in builder.documents if node.value is not None]
    if not documents:
        fix = "To refuse everything on purpose, write `allow: []`"
        raise PolicyError([Problem(Place(file, 1), "the policy is empty", fix)])
    if len(documents) > 1:
        builder.fail(
            documents[1].line, "a second YAML document starts here", "Remove the `---` and merge them"
        )
    return documents[0]


class _Builder:
    """Builds from events, because libyaml's own composer recurses without a limit."""

    def __init__(self, file: str) -> None:
        self.documents: list[Node] = []
        self._file = file
        self._anchors: dict[str, Node] = {}
        self._open: list[tuple[Any, list[Node]]] = []
        self._values = 0
        self._aliased_values = 0

    def fail(self, line: int, message: str, fix: str) -> NoReturn:
        raise PolicyError([Problem(Place(self._file, line), message, fix)])

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            self.fail(line, f"the YAML tag {self._shown(event.tag)} has no meaning here", "Remove it")
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
            self._add(Node(line, value, 1 + len(event.value) // _VALUE_LENGTH), event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open.append((event, []))
            self._check_depth(0, line)
        elif isinstance(event, yaml.CollectionEndEvent):
            start, children = self._open.pop()
            node = Node(start.start_mark.line + 1, children, 1 + sum(child.size for child in children))
            node.depth = 1 + max((child.depth for child in children), default=0)
            if isinstance(event, yaml.MappingEndEvent):
                node.value = Pairs(zip(children[::2], children[1::2], strict=True))
            self._add(node, start.anchor)
        elif isinstance(event, yaml.AliasEvent):
            anchor = event.anchor or ""
            if anchor not in self._anchors:
                fix = "Define it earlier with &name, or if it is a host, quote it"
                self.fail(line, f"the alias {self._shown('*' + anchor)} is not defined", fix)
            self._check_depth(self._anchors[anchor].depth, line)
            self._aliased_values += self._anchors[anchor].size
            if self._aliased_values > _MOST_ALIASED_VALUES:
                message = f"the policy is too large: its aliases repeat over {_MOST_ALIASED_VALUES:,} values"
                self.fail(line, message, "Use fewer aliases: what all clients share belongs at the top level")
            self._add(self._anchors[anchor], None)

    def _shown(self, text: str) -> str:
        """Quotes a tag or an alias for a message.

        Under `credential` it is masked, because it may be a password.
        """
        latest = (children[-1].value for _, children in self._open if children)
        secret = any(isinstance(key, str) and key.strip().lower() == "credential" for key in latest)
        return MASKED if secret else quoted(text)

    def _check_depth(self, more: int, line: int) -> None:
        if len(self._open) + more > DEEPEST:
            self.fail(line, f"the policy is nested more than {DEEPEST} deep", "Flatten it")

    def _add(self, node: Node, anchor: str | None) -> None:
        self._values += 1
        if self._values > _MOST_VALUES:
            message = f"the policy is too large: it has over {_MOST_VALUES:,} values"
            self.fail(node.line, message, "Use wildcards or ranges")
        if anchor:
            self._anchors[anchor] = node
        (self._open[-1][1] if self._open else self.documents).append(node)


_SYNTAX_HINTS = (
    (re.compile(r"(?:^\s*-|[\[,:])\s*\*(?:[.*]|\s*$)"), "a value starts with *", 'Quote it: "*.example.org"'),
    (
        re.compile(r"(?:^\s*-|[\[,:])\s*\[[0-9A-Fa-f:.]+\]:[0-9]"),
        "a value starts with a bracket",
        'Quote it: "[2001:db8::1]:443"',
    ),
    (re.compile(r"^ *\t"), "the line is indented with a tab", "Indent with spaces"),
    (re.compile(r"^ *\xa0|[:-]\xa0"), "the line has a no-break space", "Use ordinary spaces"),
    (re.compile(r"^```"), "this is a Markdown fence", "Remove the line"),
    (re.compile(r"^\s*(?://|/\*)"), "this is not how a comment starts", "Start it with #, or remove it"),
    (re.compile(r"[\u2018\u2019\u201c\u201d]"), "the line has typographic quotes", "Use straight quotes"),
)


def _syntax_problems(error: yaml.YAMLError, text: str, file: str) -> list[Problem]:
    """Explains a syntax error.

    The parser stops at its first error, so later lines with the same mistake are reported too.
    """
    mark = getattr(error, "problem_mark", None)
    lines = [f" {line}".partition(" #")[0][1:] for line in text.split("\n")]
    failed = min(mark.line, len(lines) - 1) if mark else 0
    # The parser may notice a mistake only a line or two further on.
    for start in range(failed, max(failed - 3, -1), -1):
        for mistake, message, fix in _SYNTAX_HINTS:
            if mistake.search(lines[start]):
                return [
                    Problem(Place(file, number), message, fix)
                    for number, line in enumerate(lines[start:], start + 1)
                    if mistake.search(line)
                ]
    cause = printable(str(getattr(error, "problem", None) or error))
    fix = "Check the indentation, quotes and brackets here and on the lines before"
    return [Problem(Place(file, failed + 1), f"this is not valid YAML ({cause})", fix)]
