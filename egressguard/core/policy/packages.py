"""The `packages` key of an entry: which releases may be fetched from a registry."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import unquote

from egressguard.core.policy.ecosystems import Ecosystem, Package
from egressguard.core.policy.hosts import Host, authority
from egressguard.core.policy.paths import (
    LoosePath,
    PathSet,
    RequestPath,
    path_allowed,
    read_path_pattern,
    readings,
)
from egressguard.core.policy.text import quoted

if TYPE_CHECKING:
    from egressguard.core.policy.operations import Operation

# These stand for a release's date: UNDATED if the index gives none, and ANY_AGE where no index is asked.
UNDATED = math.inf
ANY_AGE = -math.inf
_LONGEST_PATH = 1024
# A lax server could stop reading the path there, and serve another file than the one that was judged.
_INNER_DOWNLOAD = re.compile(
    r"/(?=[^/]*[0-9])[^/]*\.(?:whl|egg|zip|tar|gz|bz2|xz|tgz|crate)/|/[0-9]++\.[^/]*+/download/", re.I
)
# A registry keeps its files beside an index of such a name, and otherwise under the index.
_INDEX_FOLDER = re.compile(r"/(?:\+?simple|index)$")
_UNITS = {"d": 86400, "h": 3600, "m": 60}


@dataclass(frozen=True, slots=True)
class PackageRule:
    key: ClassVar[str] = "packages"
    ecosystem: Ecosystem
    # Where the index is, with no final slash.
    path: str = ""
    # In seconds.
    min_age: float | None = None
    # The last moment at which a release may have been made.
    as_of: float | None = None
    # Patterns for plain names. Those of `deny` come with a plain version, or an empty one for all.
    exceptions: tuple[str, ...] = ()
    deny: tuple[tuple[str, str], ...] = ()
    # The hosts of `files`. Each has an entry of its own, whose rule has the host and port of the index.
    files: tuple[str, ...] = ()
    index_at: tuple[Host, int] | None = None
    # Where the files lie, on any of its hosts.
    downloads: PathSet | None = None

    def read(self, path: str) -> Package | None:
        """What a request's path asks for. None unless every reading of the path asks for the same."""
        return _read(self.ecosystem, self.path, self.index_at is not None, path)[0]

    def covers(self, path: str) -> bool:
        return _read(self.ecosystem, self.path, self.index_at is not None, path)[1]

    def owns(self, path: str) -> bool:
        return self.read(path) is not None

    def keeps_files_at(self, path: str, with_credential: bool) -> bool:
        """Files may lie anywhere, unless a credential could open the host's other repositories too."""
        places = self.downloads
        if places is None and with_credential and not self.index_at:
            places = PathSet([read_path_pattern(f"{_INDEX_FOLDER.sub('', self.path)}/**")])
        return places is None or path_allowed(places, RequestPath(path))

    def nearness(self, path: str) -> int:
        """For a host with several registries: how much of a path leads to this index, or to its folder."""
        return next((len(folder) for folder in self._folders if f"{path}/".startswith(f"{folder}/")), 0)

    def could_be_as_near(self, path: str, nearness: int) -> bool:
        """In any spelling, or one escaped letter would move a download to a laxer registry above this one."""
        if self.nearness(path) >= nearness:
            return True
        inside = [read_path_pattern(f"{folder}/**") for folder in self._folders if len(folder) >= nearness]
        return bool(inside) and LoosePath(path).might_match(PathSet(inside))

    @property
    def _folders(self) -> tuple[str, ...]:
        return () if self.index_at else (self.path, self.path.rpartition("/")[0])

    @property
    def registry(self) -> tuple[Ecosystem, str, tuple[Host, int] | None]:
        """Equal for the rules of one host that are about the same registry."""
        return self.ecosystem, self.path, self.index_at

    def permits(self, operation: Operation) -> bool:
        """Which package it is for is judged by `objection`."""
        return operation.package is not None

    def needs_date(self, name: str) -> bool:
        if self.min_age is None and self.as_of is None:
            return False
        plain = self.ecosystem.plain_name
        return not (self.exceptions and any(fnmatchcase(plain(name), each) for each in self.exceptions))

    def denied_versions(self, name: str) -> list[str]:
        plain = self.ecosystem.plain_name(name)
        return [version for pattern, version in self.deny if fnmatchcase(plain, pattern)]

    def denies(self, package: Package) -> bool:
        if not (self.deny and package.name and (denied := self.denied_versions(package.name))):
            return False
        plain = self.ecosystem.plain_version(package.version) or ""
        # In Python, ==1.0 also matches a local version such as 1.0+cpu.
        return any(each in denied for each in ("", plain, plain.partition("+")[0]))

    def objection(self, package: Package, released: float, now: float) -> str | None:
        """Why the package may not be fetched, if it was released at that time."""
        if self.denies(package):
            return "is denied"
        if not package.version or released == ANY_AGE or not self.needs_date(package.name):
            return None
        if released == UNDATED:
            return "has no release date in the index, so its age is not known"
        if self.as_of is not None and released > self.as_of:
            return f"was released at {_time_text(released)}, after as_of, so it will never pass"
        if self.min_age is not None and released + self.min_age > now:
            return (
                f"is younger than min_age, and will pass at {_time_text(math.ceil(released + self.min_age))}"
            )
        return None

    def within(self, other: object) -> bool:
        if not isinstance(other, PackageRule) or self.registry != other.registry:
            return False
        if other.min_age is not None and (self.min_age is None or self.min_age < other.min_age):
            return False
        if other.as_of is not None and (self.as_of is None or self.as_of > other.as_of):
            return False
        if other.downloads and not (self.downloads and all(map(other.downloads.covers, self.downloads))):
            return False
        return not any(map(other.needs_date, self.exceptions)) and set(self.deny) >= set(other.deny)

    def fields(self) -> dict[str, object]:
        return {
            "kind": self.ecosystem.kind,
            "path": self.path or "/",
            "min_age": self.min_age and _duration_text(self.min_age),
            "as_of": self.as_of is not None and _time_text(self.as_of),
            "except": list(self.exceptions),
            "deny": [str(Package(*each)) for each in self.deny],
            "files": list(self.files),
            "downloads": [each.text for each in self.downloads or ()],
            "index": self.index_at and authority(*self.index_at),
        }


def package_rules(rules: Iterable[object]) -> list[PackageRule]:
    return [rule for rule in rules if isinstance(rule, PackageRule)]


def objection(rules: Sequence[PackageRule], package: Package, released: float, now: float) -> str | None:
    """Unlike other rules, these do not add up: each must let the package pass."""
    for rule in rules:
        if why := rule.objection(package, released, now):
            return f"package {quoted(str(package), 300)} {why}"
    return None


@lru_cache(maxsize=256)
def _read(ecosystem: Ecosystem, index: str, only_files: bool, path: str) -> tuple[Package | None, bool]:
    """What the path surely asks for, and whether some server might take it for a part of the registry."""
    if len(path) > _LONGEST_PATH or not (forms := readings(path)):
        return None, True

    def read(form: str) -> Package | None:
        package = ecosystem.read(form, index)
        return None if only_files and package and not package.version else package

    decoded = {unquote(form) for form in forms}
    found = set(map(read, decoded))
    inner = any(map(_INNER_DOWNLOAD.search, decoded))
    if found != {None}:
        return None if inner or len(found) > 1 else found.pop(), True
    return None, inner or any(read(form.lower().rstrip("/. ")) for form in decoded)


def _time_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _duration_text(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds % size == 0), None)
    return f"{seconds / _UNITS[unit]:.0f}{unit}" if unit else f"{seconds:.3f}s"
