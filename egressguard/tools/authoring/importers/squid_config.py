"""Reading a Squid configuration into its ACLs, and its `http_access` and `ssl_bump` lines."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from egressguard.core.policy.problems import Place, PolicyError
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import LARGEST_FILE, decode
from egressguard.policy_file.loading import read_file
from egressguard.tools.authoring.importers.common import CHANGED, refuse
from egressguard.tools.authoring.init.draft import Draft

# The types of ACL that list host names.
NAMES = ("dstdomain", "ssl::server_name")

_DEEPEST_INCLUDE = 16
_MOST_FILES = 10_000
_MOST_WORK = 1_500_000
_WORD = re.compile(r'"[^"]*"|\S+')
# The usual ways to write "the host is an address": digits and dots, or hexadecimal digits and colons.
_ADDRESS_REGEX = re.compile(
    r"\^(?:https?\??://)?(?:"
    r"(?=.*\\\.)(?:\[0-9\]|\\d|\\\.|\{[0-9,]+\}|[()+])++\$?"
    r"|(?:\\\[\??)?\[0-9a-f(?:A-F)?:\]\+(?:\\\]\??)?\$)"
)


@dataclass(slots=True, eq=False)
class Acl:
    kind: str
    place: Place
    values: list[tuple[Place, str]] = field(default_factory=list)
    # The error, if one of its files is missing. It is raised only if the ACL matters.
    unreadable: PolicyError | None = None

    @property
    def matches_only_addresses(self) -> bool:
        return (
            self.kind in ("dstdom_regex", "url_regex")
            and len(self.values) <= 8
            and all(len(value) < 200 and _ADDRESS_REGEX.fullmatch(value) for _, value in self.values)
        )


@dataclass(frozen=True, slots=True)
class Term:
    name: str
    acl: Acl
    negated: bool

    def __str__(self) -> str:
        return quoted(f"{'!' * self.negated}{self.name}")


@dataclass(frozen=True, slots=True)
class Access:
    """Applies if all of its terms hold. The first line that applies decides."""

    place: Place
    allows: bool
    terms: tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class BumpRule:
    place: Place
    action: str
    terms: tuple[Term, ...]


class Config:
    def __init__(self, text: str, path: Path, draft: Draft) -> None:
        here = Place(str(path))
        self.acls = {
            "all": Acl("all", here),
            "localhost": Acl("src", here, [(here, "127.0.0.1"), (here, "::1")]),
            "connect": Acl("method", here, [(here, "CONNECT")]),
            # The guard refuses these by itself.
            **{name: Acl("guarded", here) for name in ("manager", "to_localhost", "to_linklocal")},
        }
        self.access: list[Access] = []
        self.bump: list[BumpRule] = []
        self.others: dict[str, Place] = {}
        self.file = str(path)
        self._draft = draft
        self._folder = path.parent
        self._files, self._size, self._work = 0, len(text), 0
        self._read(text, self.file, 0)
        self.used = {term.acl for line in self.access for term in line.terms}

    def count_work(self, steps: int, place: Place) -> None:
        """Limits the work of a conversion.

        It grows with the number of lines times the size of their lists.
        """
        self._work += steps
        if self._work > _MOST_WORK:
            message = f"the lines and their lists multiply to over {_MOST_WORK:,} comparisons"
            refuse(place, message, "Convert a part at a time, or merge lines that name the same list")

    def _read(self, text: str, file: str, depth: int) -> None:
        for place, (directive, *words) in _lines(text, file):
            self.count_work(1 + len(words), place)
            directive = directive.lower()
            if directive == "acl":
                self._acl(place, words)
            elif directive == "http_access":
                self._access(place, words)
            elif directive == "include":
                for path in (path for word in words for path in self._included(place, word, depth)):
                    self._read(self._text_of(path, place), str(path), depth + 1)
            elif directive == "if":
                refuse(
                    place, "`if` makes the rules depend on how Squid is run", "Keep the branch that applies"
                )
            else:
                self.others.setdefault(directive, place)
                if directive == "ssl_bump" and words:
                    # Squid has more ACLs of its own than we know.
                    terms = (
                        self._term(word) or Term(word, Acl("unknown", place), False) for word in words[1:]
                    )
                    self.bump.append(BumpRule(place, words[0].lower(), tuple(terms)))

    def _included(self, place: Place, word: str, depth: int) -> list[Path]:
        if depth >= _DEEPEST_INCLUDE:
            refuse(place, "the includes go round in a circle", "Remove one")
        found = self._find(place, word, lambda path: [Path(each) for each in sorted(glob.glob(str(path)))])
        if not found and not any("*" in path.name and path.parent.is_dir() for path in self._places(word)):
            fix = "Put it there or beside this file, or remove the line if it holds no rules"
            refuse(place, f"the included {quoted(word, 200)} is missing, and may hold denials", fix)
        return found

    def _places(self, word: str) -> list[Path]:
        """Where to look for an included file: at its own path, and then beside the configuration.

        For /etc/squid/a/list, that is also a/list and list.
        """
        named = Path(word.strip('"'))
        parts = named.parts if named.is_absolute() and len(named.parts) <= _DEEPEST_INCLUDE else ()
        # Without its folder, conf.d/*.conf would take in the configuration itself.
        kept = 2 if "*" in named.name else 1
        tails = (Path(*parts[start:]) for start in range(1, len(parts) - kept + 1))
        return list(dict.fromkeys(self._folder / each for each in (named, *tails)))

    def _find(self, place: Place, word: str, files_at: Callable[[Path], list[Path]]) -> list[Path]:
        places = self._places(word)
        self.count_work(10 * len(places), place)
        found = [(path, files) for path in places if (files := files_at(path))]
        if not found:
            return []
        path, files = found[0]
        if path != places[0]:
            self._draft.remark(CHANGED, place, f"{places[0]} is not here, so {path} was read in its place.")
        elif len(found) > 1:
            self._draft.remark(CHANGED, place, f"{path} was read, and not {found[1][0]} beside this file.")
        return files

    def _text_of(self, path: Path, named_at: Place) -> str:
        try:
            text = decode(read_file(path), str(path))
        except PolicyError:
            fix = "Put it there or beside this file, or fix the path"
            refuse(named_at, f"the file {quoted(str(path), 200)} cannot be read", fix)
        self._files += 1
        self._size += len(text)
        if self._files > _MOST_FILES or self._size > LARGEST_FILE:
            message = f"the includes and lists add up to over {_MOST_FILES:,} files or 8 MiB"
            refuse(named_at, message, "Include each file once")
        return text

    def _listed(self, place: Place, word: str, acl: Acl) -> list[tuple[Place, str]]:
        found = self._find(place, word, lambda path: [path] if os.path.lexists(path) else [])
        path = found[0] if found else self._places(word)[0]
        try:
            text = self._text_of(path, place)
        except PolicyError as error:
            # Such a list often says only which hosts not to decrypt.
            if found or acl.kind != "ssl::server_name":
                raise
            acl.unreadable = error
            return []
        values = [(where, value) for where, listed in _lines(text, str(path)) for value in listed]
        self.count_work(len(values), place)
        return values

    def _acl(self, place: Place, words: list[str]) -> None:
        if len(words) < 2:
            refuse(place, "this `acl` has no type", "Write acl NAME TYPE VALUE...")
        name, kind, *values = words
        acl = self.acls.setdefault(name.lower(), Acl(kind.lower(), place))
        if acl.kind == "guarded" and kind.lower() == "dst" and not all(map(_is_guarded, values)):
            message = f"this adds to Squid's own acl {quoted(name)}, and a denial is never left out"
            refuse(place, message, "Give the added addresses an acl of their own")
        if acl.kind in ("all", "guarded"):
            return
        if acl.kind != kind.lower():
            refuse(place, f"the acl {quoted(name)} has another type at {acl.place}", "Rename one")
        while values and values[0].startswith(("-", "+")):
            if values.pop(0) == "--":
                break
        for value in values:
            if value.startswith('"') and acl.kind in (*NAMES, "dst", "src", "port", "method"):
                acl.values += self._listed(place, value, acl)
            else:
                acl.values.append((place, value))
        if acl.kind == "src" and any(value in ("all", "0.0.0.0/0", "0.0.0.0/0.0.0.0") for value in values):
            acl.kind = "all"

    def _access(self, place: Place, words: list[str]) -> None:
        if len(words) < 2 or words[0].lower() not in ("allow", "deny"):
            refuse(place, "this `http_access` cannot be read", "Write http_access allow|deny ACL...")
        terms = []
        for word in words[1:]:
            if (term := self._term(word)) is None:
                message = f"the acl {quoted(word.removeprefix('!'))} is not defined above"
                refuse(place, message, "Give the whole configuration")
            terms.append(term)
        self.access.append(Access(place, words[0].lower() == "allow", tuple(terms)))

    def _term(self, word: str) -> Term | None:
        name = word.removeprefix("!")
        return Term(name, self.acls[name.lower()], name != word) if name.lower() in self.acls else None


def set_bits(number: int) -> list[int]:
    """The members of a set of ports or of sources, which is kept as a number with one bit for each."""
    return [bit.start() for bit in re.finditer("1", f"{number:b}"[::-1])]


def _is_guarded(value: str) -> bool:
    """Whether this is among what Squid means by `to_localhost` and `to_linklocal`."""
    return value.lower().startswith(("127.", "0.0.0.0/32", "::1", "::/128", "169.254.", "fe80:", "-"))


def _lines(text: str, file: str) -> Iterator[tuple[Place, list[str]]]:
    begun: list[str] = []
    start = 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line, start = line.strip(), start or number
        if line.startswith("#") and begun:
            continue
        if line.endswith("\\") and not line.startswith("#"):
            begun.append(line[:-1])
            continue
        if words := _WORD.findall(re.sub(r"(?:^|\s)#.*", "", "".join(begun) + line)):
            yield Place(file, start), words
        begun, start = [], 0
