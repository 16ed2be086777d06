"""Path patterns.

We cannot know how an origin decodes and normalises a path, so a path passes only if every reading of it
stays inside the patterns.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from urllib.parse import quote, unquote

from egressguard.policy.problems import BadValue
from egressguard.policy.text import quoted

_MOST_READINGS = 32
_LONGEST_PATH = 8192
_ESCAPE = re.compile(r"%[0-9a-fA-F]{2}")
_BROKEN_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
# Control characters, bytes that were not UTF-8 (overlong dots), and IIS's %uXXXX.
_NEVER = re.compile(r"[\x00-\x1f\x7f\ufffd]|%[uU][0-9a-fA-F]{4}")
# Windows drops trailing dots and spaces, so ".. " and "..." count too.
_DOT_SEGMENT = re.compile(r"/[ +]*\.[. +]*(?:/|$)")
_PLAIN = re.compile(r"(?:/[A-Za-z0-9_~@,:=+.-]*[A-Za-z0-9_~@,:=-])*/?")

# What some server does to a path before it routes it.
_REWRITES: tuple[Callable[[str], str], ...] = (
    unquote,
    # A character at a time: over a run of combining marks, NFKC takes quadratic time.
    lambda path: path if path.isascii() else "".join(map(partial(unicodedata.normalize, "NFKC"), path)),
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: re.split(r"[?#]", path, maxsplit=1)[0],
    lambda path: re.sub(r"//+", "/", path),
)


def _upper_escapes(path: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].upper(), path)


def readings(path: str) -> set[str] | None:
    """Every path that a server might take this one for, or None if one of them could climb out."""
    if not path.startswith("/") or len(path) > _LONGEST_PATH:
        return None
    if _PLAIN.fullmatch(path):
        return {path}
    if _BROKEN_ESCAPE.search(path) or "#" in path:
        return None
    found: set[str] = set()
    waiting = {path}
    while waiting:
        reading = waiting.pop()
        found.add(reading)
        # A leading // is a host name to a URL parser.
        if _NEVER.search(reading) or _DOT_SEGMENT.search(reading) or reading.startswith("//"):
            return None
        if len(found) > _MOST_READINGS or len(reading) > _LONGEST_PATH:
            return None
        waiting |= {rewrite(reading) for rewrite in _REWRITES} - found
    return {_upper_escapes(reading) for reading in found}


@dataclass(frozen=True, slots=True)
class PathPattern:
    text: str
    # The segments of the pattern as it would be sent, and decoded.
    spellings: frozenset[tuple[str, ...]]

    def matches(self, segments: Sequence[str]) -> bool:
        return any(_match(spelling, segments) for spelling in self.spellings)

    def contains(self, other: "PathPattern") -> bool:
        """Whether this surely matches all that `other` does. False when in doubt."""
        prefix = self.text.removesuffix("**")
        if self.text == other.text:
            return True
        return "*" not in prefix and prefix != self.text and f"{other.text}/".startswith(prefix)


def read_path_pattern(text: str) -> PathPattern:
    if not text.startswith("/"):
        raise BadValue(f"the path {quoted(text)} does not start with /", "Write it like /acme/**")
    if "?" in text or "#" in text:
        raise BadValue(f"the path {quoted(text)} has a query", "Remove it: queries are not matched")
    if any("**" in segment and segment != "**" for segment in text.split("/")):
        raise BadValue(f"the path {quoted(text)} has ** inside a segment", "Write ** between slashes")
    sent = _upper_escapes(quote(text, safe="/%*!$&'()+,;=:@[]"))
    if "%2A" in sent or readings(sent) is None:
        raise BadValue(
            f"the path {quoted(text)} could never match",
            "Remove dot segments, doubled slashes, control characters and broken % escapes",
        )
    return PathPattern(text, frozenset(tuple(form.split("/")[1:]) for form in (sent, unquote(sent))))


def path_allowed(patterns: Iterable[PathPattern], path: str) -> bool:
    """`path` is as sent, without its query."""
    forms = readings(path)
    return forms is not None and all(
        any(pattern.matches(form.split("/")[1:]) for pattern in patterns) for form in forms
    )


def _match(pattern: Sequence[str], segments: Sequence[str]) -> bool:
    """Goes back only to the last `**`, so no path can make it take exponential time."""
    wanted = given = 0
    resume: tuple[int, int] | None = None
    while given < len(segments):
        if wanted < len(pattern) and pattern[wanted] == "**":
            wanted += 1
            resume = (wanted, given)
        elif wanted < len(pattern) and _match_segment(pattern[wanted], segments[given]):
            wanted += 1
            given += 1
        elif resume is not None:
            resume = (resume[0], resume[1] + 1)
            wanted, given = resume
        else:
            return False
    return all(rest == "**" for rest in pattern[wanted:])


def _match_segment(pattern: str, segment: str) -> bool:
    if "*" not in pattern:
        return pattern == segment
    return bool(segment) and fnmatchcase(segment, _stars_only(pattern))


@lru_cache(maxsize=1024)
def _stars_only(pattern: str) -> str:
    return re.sub(r"[\[?]", r"[\g<0>]", pattern)
