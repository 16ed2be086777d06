"""What the converters share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NoReturn

from egressguard.core.policy.addresses import AddressClass, classify, needs_exact_entry
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.model import DEFAULT_CLIENT
from egressguard.core.policy.patterns import Pattern, read_pattern, show
from egressguard.core.policy.problems import BadValue, Place, PolicyError, Problem
from egressguard.core.policy.text import quoted
from egressguard.policy_file.clients import NAME
from egressguard.policy_file.document import MOST_ENTRIES, Node, Pairs
from egressguard.tools.authoring.editing.spelling import Fields, target_fields
from egressguard.tools.authoring.init.draft import Draft, Entry, Section
from egressguard.tools.authoring.lint.as_written import oddly_spelled

# The kinds of change. WIDER is only for what no policy can express; a host is never added.
WIDER = "wider"
NARROWER = "narrower"
DROPPED = "dropped"
CHANGED = "changed"

PRIVATE_NAMES = "names that resolve to private addresses were let through. Here they need `addresses`."
ANY_PORT = (
    "a host without a port was open on every port, for any protocol. Here it has HTTP and TLS on 80 and 443. "
    "Add `ports`, and `protocol: tcp` for SSH or a database."
)
# Some registries take their token in the path. A range's prefix length is no path.
_PATH_OR_QUERY = re.compile(r"(?:(?<=[^:/]/)(?![0-9]{0,3}$)|(?<=[?#])).*", re.S)


def shown(text: str) -> str:
    """Quotes an entry for a message, without the parts of a URL that may hold secrets."""
    return quoted(_PATH_OR_QUERY.sub("...", text.rpartition("@")[2]))


def refuse(place: Place, message: str, fix: str) -> NoReturn:
    raise PolicyError([Problem(place, message, fix)])


def allow_entry(
    draft: Draft, section: Section, place: Place, pattern: Pattern, fields: Fields, objection: str = ""
) -> None:
    """With an objection, the entry is written as a comment, for a person to decide."""
    if not objection and not isinstance(pattern, str) and needs_exact_entry(pattern[0]):
        objection = f"it is a {classify(pattern[0])} address, as seen from the guard"
    if objection:
        draft.remark(DROPPED, place, f"{show(pattern)} is commented out: {objection}.")
    section.allow.append(Entry(fields, objection, bool(objection)))
    check_size(len(section.allow), place)


def check_size(entries: int, place: Place) -> None:
    if entries > MOST_ENTRIES:
        refuse(place, f"the policy would have more than {MOST_ENTRIES:,} entries", "Use wildcards or ranges")


class ClientNames:
    """Turns another tool's names into valid ones, each different from the rest."""

    def __init__(self, *reserved: str) -> None:
        self._taken = {DEFAULT_CLIENT, *reserved}
        self._tries: Counter[str] = Counter()

    def take(self, written: str) -> str:
        unaccented = unicodedata.normalize("NFKD", written).encode("ascii", "ignore").decode()
        name = stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", unaccented).strip("-_.")[:50] or "service"
        while name.lower() in self._taken or not NAME.fullmatch(name):
            self._tries[stem.lower()] += 1
            name = f"{stem}-{self._tries[stem.lower()] + 1}"
        self._taken.add(name.lower())
        return name


def deny_entry(draft: Draft, place: Place, pattern: Pattern, port: int | None, note: str = "") -> None:
    if isinstance(pattern, Hostname):
        draft.remark(NARROWER, place, f"denying {pattern} here also denies every name below it.")
    draft.top.deny.append(Entry(target_fields(pattern, port) | ({"note": note} if note else {})))


def is_private(pattern: Pattern) -> bool:
    return not isinstance(pattern, str) and classify(pattern[0]) is not AddressClass.PUBLIC


def read_simple(text: str) -> tuple[Pattern, int | None]:
    """A name, `*.name` or an address, perhaps with a port: all that Smokescreen and sandbox-runtime take."""
    try:
        if "/" not in text and not oddly_spelled(text):
            return read_pattern(text)
    except BadValue:
        pass
    raise BadValue(f"{shown(text)} is not a host or a wildcard that this format allows", "Fix it there")


class Tree:
    """Reads another tool's YAML or JSON. Its keys are case-sensitive, and a key may have no value."""

    def __init__(self, file: str, draft: Draft) -> None:
        self.file = file
        self.draft = draft

    def place(self, node: Node) -> Place:
        return Place(self.file, node.line)

    def mapping(self, node: Node | None) -> dict[str, Node]:
        if node is None or node.value is None:
            return {}
        if not isinstance(node.value, Pairs):
            refuse(self.place(node), "a mapping is expected here", "Write it as `key: value` lines")
        inherited: dict[str, Node] = {}
        found: dict[str, Node] = {}
        for key, value in node.value:
            name = self.text(key)
            if name in found:
                refuse(self.place(key), f"the key {quoted(name)} is repeated", "Merge the two")
            if name == "<<":
                for base in self.items(value):
                    inherited = self.mapping(base) | inherited
            else:
                found[name] = value
        return inherited | found

    def items(self, node: Node | None) -> Iterator[Node]:
        if node is not None and isinstance(node.value, list):
            for child in node.value:
                yield from self.items(child)
        elif node is not None and node.value is not None:
            yield node

    def text(self, node: Node | None) -> str:
        if node is not None and not isinstance(node.value, str | None):
            refuse(self.place(node), "one value is expected here", "Remove the list or mapping")
        return str(node.value or "").strip() if node else ""

    def report_others(self, fields: dict[str, Node], known: Collection[str]) -> None:
        for key, node in fields.items():
            if key in known:
                continue
            if meant := next((each for each in known if _bare(each) == _bare(key)), None):
                # Accepting this key could allow what the other tool ignored, and dropping it could lose a
                # denial.
                refuse(
                    self.place(node), f"{quoted(key)} is not spelled as that tool reads it", f"Write {meant}"
                )
            self.draft.remark(DROPPED, self.place(node), f"{quoted(key)} has no counterpart in a policy.")

    def allowed(self, node: Node | None) -> Iterator[tuple[Place, Pattern, int | None]]:
        for item in self.items(node):
            try:
                yield self.place(item), *read_simple(self.text(item))
            except BadValue as error:
                self.draft.remark(DROPPED, self.place(item), f"{error.message}.")

    def denied(self, item: Node, text: str) -> tuple[Pattern, int | None]:
        """A denial that cannot be read stops the conversion: without it, the list could be wider."""
        try:
            return read_simple(text)
        except BadValue as error:
            refuse(self.place(item), f"{error.message}, and a denial is never left out", error.fix)


def _bare(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())
