"""Reading a Squid configuration into its ACLs and its `http_access` lines."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from egressguard.authoring.importers.common import refuse
from egressguard.config.loading import read_file
from egressguard.policy.file.document import decode
from egressguard.policy.problems import Place, PolicyError
from egressguard.policy.text import quoted

_DEEPEST_INCLUDE = 16
_WORD = re.compile(r'"[^"]*"|\S+')


@dataclass(slots=True)
class Acl:
    kind: str
    place: Place
    values: list[tuple[Place, str]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Term:
    name: str
    acl: Acl
    negated: bool

    def opposite(self) -> "Term":
        return Term(self.name, self.acl, not self.negated)

    def __str__(self) -> str:
        return quoted(f"{'!' * self.negated}{self.name}")


@dataclass(frozen=True, slots=True)
class Access:
    """Applies if all of its terms hold. The first line that applies decides."""

    place: Place
    allows: bool
    terms: tuple[Term, ...]


class Config:
    def __init__(self, text: str, path: Path) -> None:
        here = Place(str(path))
        self.acls = {
            "all": Acl("all", here),
            "localhost": Acl("src", here, [(here, "127.0.0.1"), (here, "::1")]),
            "connect": Acl("method", here, [(here, "CONNECT")]),
            # The guard refuses these by itself.
            **{name: Acl("guarded", here) for name in ("manager", "to_localhost", "to_linklocal")},
        }
        self.access: list[Access] = []
        self.others: dict[str, Place] = {}
        self._folder = path.parent
        self._read(text, str(path), 0)

    def _read(self, text: str, file: str, depth: int) -> None:
        for place, (directive, *words) in _lines(text, file):
            directive = directive.lower()
            if directive == "acl":
                self._acl(place, words)
            elif directive == "http_access":
                self._access(place, words)
            elif directive == "include":
                for path in (path for word in words for path in self._included(place, word, depth)):
                    self._read(_text_of(path, place), str(path), depth + 1)
            elif directive == "if":
                refuse(
                    place, "`if` makes the rules depend on how Squid is run", "Keep the branch that applies"
                )
            else:
                self.others.setdefault(directive, place)

    def _included(self, place: Place, word: str, depth: int) -> list[Path]:
        pattern = self._folder / word.strip('"')
        found = sorted(glob.glob(str(pattern)))
        if depth >= _DEEPEST_INCLUDE:
            refuse(place, "the includes go round in a circle", "Remove one")
        if not found and not ("*" in pattern.name and pattern.parent.is_dir()):
            mend = "Put it there, or remove the line if it holds no rules"
            refuse(place, f"the included {quoted(word, 200)} is missing, and may hold denials", mend)
        return [Path(each) for each in found]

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
            if value.startswith('"') and acl.kind in ("dstdomain", "dst", "src", "port", "method"):
                path = self._folder / value.strip('"')
                lines = _lines(_text_of(path, place), str(path))
                acl.values += [(where, word) for where, listed in lines for word in listed]
            else:
                acl.values.append((place, value))
        if acl.kind == "src" and any(value in ("all", "0.0.0.0/0", "0.0.0.0/0.0.0.0") for value in values):
            acl.kind = "all"

    def _access(self, place: Place, words: list[str]) -> None:
        if len(words) < 2 or words[0].lower() not in ("allow", "deny"):
            refuse(place, "this `http_access` cannot be read", "Write http_access allow|deny ACL...")
        terms = []
        for word in words[1:]:
            name = word.removeprefix("!")
            if name.lower() not in self.acls:
                refuse(place, f"the acl {quoted(name)} is not defined above", "Give the whole configuration")
            terms.append(Term(name, self.acls[name.lower()], name != word))
        self.access.append(Access(place, words[0].lower() == "allow", tuple(terms)))


def _is_guarded(value: str) -> bool:
    """Whether this is among what Squid means by `to_localhost` and `to_linklocal`."""
    return value.lower().startswith(("127.", "0.0.0.0/32", "::1", "::/128", "169.254.", "fe80:", "-"))


def _text_of(path: Path, named_at: Place) -> str:
    try:
        return decode(read_file(path), str(path))
    except PolicyError:
        refuse(
            named_at, f"the file {quoted(str(path), 200)} cannot be read", "Put it there, or mend the path"
        )


def _lines(text: str, file: str) -> Iterator[tuple[Place, list[str]]]:
    begun, start = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line, start = line.strip(), start or number
        if line.startswith("#") and begun:
            continue
        if line.endswith("\\") and not line.startswith("#"):
            begun += line[:-1]
            continue
        if words := _WORD.findall(re.sub(r"(?:^|\s)#.*", "", begun + line)):
            yield Place(file, start), words
        begun, start = "", 0
