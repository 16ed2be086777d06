"""Path patterns.

We cannot know how an origin decodes and normalises a path, so a path passes only if every reading of it
stays inside the patterns.

The sandbox chooses the path, and all clients share one processor. So a pattern is tried only on a path that
holds its rarest word, matching never goes back, and a path that still needs too many steps is refused.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted

_MOST_READINGS = 32
_LONGEST_PATH = 8192
# A step is about the work of comparing one segment, or of scanning 16 characters.
_MOST_STEPS = 12_000
_STEPS_FOR_A_PATTERN = 16
_ESCAPE = re.compile(r"%[0-9a-fA-F]{2}")
_BROKEN_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
# Control characters, and bytes that were not UTF-8 (overlong dots).
_NEVER = re.compile(r"[\x00-\x1f\x7f\ufffd]")
_IIS_ESCAPE = re.compile(r"%[uU][0-9a-fA-F]{4}")
# Windows drops trailing dots and spaces, so ".. " and "..." count too.
_DOT_SEGMENT = re.compile(r"/[ +]*\.[. +]*(?:/|$)")
_PLAIN = re.compile(r"(?:/[A-Za-z0-9_~@,:=+.-]++(?<![+.]))*+/?")
_ESCAPED_SLASH = re.compile(r"%2[fF]")
# Not after a *, or a pattern for every repository would match every path.
_GIT_SUFFIX = re.compile(r"(?<![/*])\.git(?![^/])")
_BEFORE_GIT_SERVICE = re.compile(r"(?<!\.git)(?=/(?:info/refs$|git-(?:upload|receive)-pack$|info/lfs/))")

type _Rewrites = tuple[Callable[[str], str], ...]


def _normalised(form: Literal["NFKC", "NFKD"], path: str) -> str:
    """Normalises each character alone, because a run of combining marks would take quadratic time."""
    return path if path.isascii() else "".join([unicodedata.normalize(form, char) for char in path])


def _unquote_segments(path: str) -> str:
    """Many routers split a path first, so that a %2F stays inside its segment while the rest is decoded."""
    return "%2F".join(map(unquote, _ESCAPED_SLASH.split(path)))


# What some server does to a path before it routes it.
_REWRITES: _Rewrites = (
    unquote,
    partial(_normalised, "NFKC"),
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: path.partition("?")[0].partition("#")[0],
    lambda path: re.sub(r"//+", "/", path) if "//" in path else path,
)


def _upper_escapes(path: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].upper(), path)


class _TooManySteps(Exception):
    pass


class _Steps:
    """The work that one path may still cause."""

    def __init__(self) -> None:
        self.left = _MOST_STEPS

    def take(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise _TooManySteps


def readings(path: str, steps: _Steps | None = None, rewrites: _Rewrites = _REWRITES) -> set[str] | None:
    """Every path that a server might take this one for, or None if one of them could climb out."""
    if not path.startswith("/") or len(path) > _LONGEST_PATH:
        return None
    if _PLAIN.fullmatch(path):
        return {path}
    if _BROKEN_ESCAPE.search(path) or "#" in path:
        return None
    steps = steps or _Steps()
    found: set[str] = set()
    waiting = {path}
    while waiting:
        reading = waiting.pop()
        found.add(reading)
        steps.left -= len(reading) // (16 if reading.isascii() else 2) + 2 * reading.count("%")
        if len(found) > _MOST_READINGS or len(reading) > _LONGEST_PATH or steps.left < 0:
            return None
        if _NEVER.search(reading) or _IIS_ESCAPE.search(reading) or _DOT_SEGMENT.search(reading):
            return None
        # A leading // is a host name to a URL parser.
        if reading.startswith("//"):
            return None
        waiting |= {rewrite(reading) for rewrite in rewrites} - found
    return {_upper_escapes(reading) for reading in found}


def _words(path: str) -> list[str]:
    return path.replace("-", "/").replace(".", "/").split("/")


class RequestPath:
    """A request's path as sent, without its query. It is read once, however many entries judge it."""

    def __init__(self, path: str) -> None:
        self.steps = _Steps()
        # Each reading's segments and words. Sorted, so that one path always takes the same steps.
        self.readings = [
            (reading.split("/")[1:], set(_words(reading)))
            for reading in sorted(readings(path, self.steps) or ())
        ]


class _Spelling(NamedTuple):
    # The segments before, between and after the `**`.
    runs: tuple[tuple[str, ...], ...]
    # Any path that matches holds each of these.
    words: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class PathPattern:
    text: str
    # As it would be sent, and decoded.
    spellings: tuple[_Spelling, ...] = field(compare=False)


class PathSet:
    """The `paths` of one entry."""

    __slots__ = ("_folded", "_hash", "_patterns", "_texts", "by_word", "extra_steps")

    def __init__(self, patterns: Iterable[PathPattern]) -> None:
        self._patterns = tuple(patterns)
        self._texts = {pattern.text: pattern for pattern in self._patterns}
        self._hash = hash(tuple(self._texts))
        self._folded: PathSet | None = None
        spellings = [spelling for pattern in self._texts.values() for spelling in pattern.spellings]
        uses = Counter(word for spelling in spellings for word in spelling.words)
        self.by_word: dict[str, list[_Spelling]] = {}
        for spelling in spellings:
            # Every path holds the empty word, before its first slash.
            rarest = min(spelling.words, key=uses.__getitem__, default="")
            self.by_word.setdefault(rarest, []).append(spelling)
        # An ordinary path must not be refused just because the list is long.
        self.extra_steps = _STEPS_FOR_A_PATTERN * max(map(len, self.by_word.values()), default=0)

    def __iter__(self) -> Iterator[PathPattern]:
        return iter(self._patterns)

    def __len__(self) -> int:
        return len(self._patterns)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, PathSet) and self._patterns == other._patterns)

    def __hash__(self) -> int:
        return self._hash

    @property
    def folded(self) -> "PathSet":
        """The same patterns, in the form that a `LoosePath` is compared with."""
        if self._folded is None:
            self._folded = PathSet(
                PathPattern(each.text, tuple(map(_spelling, _folded_forms(_forms(each.text)))))
                for each in self._patterns
            )
        return self._folded

    def covers(self, other: PathPattern) -> bool:
        """Whether one of these surely matches all that `other` does. False when in doubt."""
        literal = f"{other.text}/".partition("*")[0]
        return other.text in self._texts or any(
            f"{literal[: slash.end()]}**" in self._texts for slash in re.finditer("/", literal)
        )


def read_path_pattern(text: str) -> PathPattern:
    if not text.startswith("/"):
        raise BadValue(f"the path {quoted(text)} does not start with /", "Write it like /acme/**")
    if "?" in text or "#" in text:
        raise BadValue(f"the path {quoted(text)} has a query", "Remove it: queries are not matched")
    if any("**" in segment and segment != "**" for segment in text.split("/")):
        raise BadValue(f"the path {quoted(text)} has ** inside a segment", "Write ** between slashes")
    forms = _forms(text)
    if "%2A" in forms[0] or readings(forms[0]) is None:
        raise BadValue(
            f"the path {quoted(text)} could never match",
            "Remove dot segments, doubled slashes, control characters and broken % escapes",
        )
    return PathPattern(text, tuple(map(_spelling, forms)))


def _forms(pattern: str) -> list[str]:
    """As it would be sent, and decoded."""
    sent = _upper_escapes(quote(pattern, safe="/%*!$&'()+,;=:@[]"))
    return list(dict.fromkeys((sent, unquote(sent))))


def _spelling(form: str) -> _Spelling:
    runs = tuple(tuple(run.split("/")[1:]) for run in form.split("/**"))
    return _Spelling(runs, tuple(word for word in _words(form) if word and "*" not in word))


def path_allowed(paths: PathSet, path: RequestPath) -> bool:
    path.steps.left += paths.extra_steps
    try:
        return bool(path.readings) and all(_matches(paths, *each, path.steps) for each in path.readings)
    except _TooManySteps:
        return False


class LoosePath:
    """A request's path, for rules that must catch every spelling.

    Beyond the usual readings, some servers ignore letter case, a final slash, spaces round a segment, or dots
    that end one. A git host serves a repository both with and without its `.git`.
    """

    def __init__(self, path: str) -> None:
        self._steps = _Steps()
        found = readings(path, self._steps, (*_REWRITES, _unquote_segments)) or set()
        found |= {"/".join(segment.strip().rstrip(". ") for segment in each.split("/")) for each in found}
        forms = set(_folded_forms(found))
        forms |= {
            _BEFORE_GIT_SERVICE.sub(".git", form, 1) for form in forms if "/info/" in form or "/git-" in form
        }
        self._readings = [(form.split("/")[1:], set(_words(form))) for form in sorted(forms)]

    def might_match(self, paths: PathSet) -> bool:
        """Whether some server could take this for one of `paths`. True when in doubt."""
        folded, steps = paths.folded, self._steps
        steps.left += folded.extra_steps * len(self._readings)
        try:
            return not self._readings or any(_matches(folded, *each, steps) for each in self._readings)
        except _TooManySteps:
            return True


def _folded_forms(paths: Iterable[str]) -> list[str]:
    """Each with and without a repository's `.git`."""
    forms = set(map(_fold, paths))
    return sorted(forms | {_GIT_SUFFIX.sub("", form) for form in forms if ".git" in form})


def _fold(path: str) -> str:
    """Through upper case, since a server that compares in it takes a dotless i for an i."""
    return _normalised("NFKD", path).upper().casefold().rstrip("/") or "/"


def _matches(paths: PathSet, segments: Sequence[str], words: set[str], steps: _Steps) -> bool:
    return any(
        _match(spelling.runs, segments, steps)
        for word in sorted(paths.by_word.keys() & words)
        for spelling in paths.by_word[word]
    )


def _match(runs: Sequence[Sequence[str]], segments: Sequence[str], steps: _Steps) -> bool:
    """The first run starts the path and the last ends it. Each other takes the first place where it fits."""
    steps.take(1)
    first, last = runs[0], runs[-1]
    if len(runs) == 1:
        return len(first) == len(segments) and _fits(first, segments, 0, steps)
    at, end = len(first), len(segments) - len(last)
    if at > end or not _fits(first, segments, 0, steps) or not _fits(last, segments, end, steps):
        return False
    for run in runs[1:-1]:
        while at + len(run) <= end and not _fits(run, segments, at, steps):
            at += 1
        at += len(run)
        if at > end:
            return False
    return True


def _fits(run: Sequence[str], segments: Sequence[str], start: int, steps: _Steps) -> bool:
    steps.take(1)
    for position, pattern in enumerate(run, start):
        segment = segments[position]
        steps.take(1 + pattern.count("*") + (len(pattern) + len(segment)) // 64)
        if not _match_segment(pattern, segment):
            return False
    return True


def _match_segment(pattern: str, segment: str) -> bool:
    if "*" not in pattern:
        return pattern == segment
    first, *middle, last = pattern.split("*")
    at, end = len(first), len(segment) - len(last)
    if not segment or at > end or not segment.startswith(first) or not segment.endswith(last):
        return False
    for part in middle:
        if (found := segment.find(part, at, end)) < 0:
            return False
        at = found + len(part)
    return True
