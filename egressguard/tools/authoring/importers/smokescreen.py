"""A Smokescreen ACL."""

from collections.abc import Callable
from functools import cache

from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.model import DEFAULT_CLIENT
from egressguard.core.policy.patterns import Pattern, Wildcard, show
from egressguard.core.policy.problems import Place
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node
from egressguard.policy_file.sorted_patterns import SortedPatterns
from egressguard.tools.authoring.editing.spelling import target_fields
from egressguard.tools.authoring.importers.common import (
    ANY_PORT,
    CHANGED,
    DROPPED,
    NARROWER,
    ClientNames,
    Tree,
    allow_entry,
    deny_entry,
    is_private,
    refuse,
)
from egressguard.tools.authoring.init.draft import Draft, Section

_TOP_KEYS = ("version", "services", "default", "global_allow_list", "global_deny_list")
_RULE_KEYS = ("name", "project", "action", "allowed_domains")
_FLAGS = (
    "--allow-range, --deny-range and their like are not in this file. Add denied ranges to `deny`, and "
    "allowed ones to the `addresses` of the entries that need them."
)


def convert(root: Node, file: str) -> Draft:
    return _Converter(file, Draft(f"Converted from the Smokescreen ACL {file}.")).convert(root)


class _Converter(Tree):
    _denied: HostIndex[Pattern]
    _first_under: Callable[[Pattern], list[Pattern]]

    def convert(self, root: Node) -> Draft:
        draft, top = self.draft, self.mapping(root)
        self.report_others(top, _TOP_KEYS)
        if self.text(top.get("version")).lower() not in ("", "v1"):
            refuse(self.place(top["version"]), "only version v1 of this format is known", "Check the file")
        self._deny(top.get("global_deny_list"))
        services = list(self.items(top.get("services")))
        default = top["default"] if self.mapping(top.get("default")) else None
        unused = "" if services or default else "with no service and no default, every caller was refused"
        self._allow(draft.top, top.get("global_allow_list"), unused)

        names: dict[str, str] = {}
        client_names = ClientNames()
        for node in services:
            written = self.text(self.mapping(node).get("name"))
            if not written or written in names:
                refuse(self.place(node), "this service's name is missing or repeated", "Give it its own")
            name = names[written] = client_names.take(written)
            draft.clients[name] = self._rule(node, Section(sources=[f"listener:{name}"]))
            draft.remark(
                CHANGED,
                self.place(node),
                f"the service {quoted(written)} was known by its certificate or role. Here it is whoever "
                f"reaches `serve --listen {name}=ADDRESS`, or a jail with `run --client {name}`. "
                "Or name its address in `from`.",
            )
        if default and services:
            draft.clients[DEFAULT_CLIENT] = self._rule(default, Section())
        elif default:
            self._rule(default, draft.top)
        draft.remark(NARROWER, self.file, ANY_PORT)
        draft.remark(DROPPED, self.file, _FLAGS)
        return draft

    def _deny(self, node: Node | None) -> None:
        covered: dict[Pattern, Pattern] = {}
        for item in self.items(node):
            pattern, port = self.denied(item, self.text(item))
            deny_entry(self.draft, self.place(item), pattern, port)
            covered[pattern] = pattern
            if isinstance(pattern, Hostname):
                covered[Wildcard(f"*.{pattern}")] = pattern
        self._denied = HostIndex(covered)
        denied = SortedPatterns(set(covered.values()))
        self._first_under = cache(lambda pattern: denied.under(pattern)[:1])

    def _rule(self, node: Node, section: Section) -> Section:
        fields = self.mapping(node)
        self.report_others(fields, _RULE_KEYS)
        action, place = self.text(fields.get("action")), self.place(fields.get("action", node))
        if action.lower() == "report":
            section.mode = "report"
            self.draft.remark(
                CHANGED, place, "`report` is kept, so unlisted public hosts pass and are logged."
            )
        elif action.lower() != "enforce":
            self.draft.remark(
                NARROWER,
                place,
                f"the action {quoted(action)} has no counterpart, so only the listed hosts pass. "
                "`mode: report` would let the others through, and log them.",
            )
        for place, pattern in self._allow(section, fields.get("allowed_domains")):
            self._report_lost_precedence(place, pattern)
        return section

    def _allow(self, section: Section, node: Node | None, unused: str = "") -> list[tuple[Place, Pattern]]:
        listed = []
        for place, pattern, port in self.allowed(node):
            objection = unused
            if port:
                objection = "Smokescreen has no ports, so this never matched"
            elif is_private(pattern):
                objection = "Smokescreen refused this address without a flag, and here an entry unlocks it"
            allow_entry(self.draft, section, place, pattern, target_fields(pattern, port), objection)
            listed.append((place, pattern))
        return listed

    def _report_lost_precedence(self, place: Place, pattern: Pattern) -> None:
        over = self._denied.covering(Hostname(pattern) if isinstance(pattern, str) else pattern[0])
        if isinstance(pattern, Wildcard) and not over:
            over = self._first_under(pattern)
        if over:
            self.draft.remark(
                NARROWER,
                place,
                f"{show(pattern)} won over the global deny list. Here denying {show(over[0])} wins.",
            )
