"""The settings of Anthropic's sandbox-runtime, alone or inside Claude Code's."""

import re
from collections.abc import Iterator

from egressguard.core.policy.hosts import read_port
from egressguard.core.policy.patterns import Pattern, Wildcard, read_network, show
from egressguard.core.policy.problems import BadValue, Place
from egressguard.core.policy.rules import WEB_PORTS
from egressguard.policy_file.document import Node
from egressguard.tools.authoring.editing.spelling import target_fields
from egressguard.tools.authoring.importers.common import (
    ANY_PORT,
    CHANGED,
    DROPPED,
    NARROWER,
    PRIVATE_NAMES,
    WIDER,
    Tree,
    allow_entry,
    deny_entry,
    refuse,
)
from egressguard.tools.authoring.init.draft import Draft, Entry

_SSH = 22
# Each hands traffic to another proxy, which may have refused some of it.
_OTHER_PROXIES = ("mitmProxy", "parentProxy", "httpProxyPort", "socksProxyPort")
_NETWORK_KEYS = (
    *("allowedDomains", "deniedDomains", "deniedDomainReasons", "deniedResolvedAddresses", "strictAllowlist"),
    *_OTHER_PROXIES,
)
_WEB_FETCH = re.compile(r"WebFetch\(domain:(.*)\)")


def convert(root: Node, file: str) -> Draft:
    return _Converter(file, Draft(f"Converted from the sandbox-runtime settings {file}.")).convert(root)


class _Converter(Tree):
    def convert(self, root: Node) -> Draft:
        draft, top = self.draft, self.mapping(root)
        self.report_others(top, ("network", "sandbox", "permissions", "$schema"))
        sandbox = self.mapping(top.get("sandbox"))
        self.report_others(sandbox, ("network",))
        if "network" in top and "network" in sandbox:
            refuse(self.place(top["network"]), "there are two `network` sections", "Merge them")
        network = self.mapping(sandbox.get("network") or top.get("network"))
        self.report_others(network, _NETWORK_KEYS)
        permissions = self.mapping(top.get("permissions"))

        shut = self._deny(network, list(self._web_fetch(permissions.get("deny"))))
        fetched = Node(0, list(self._web_fetch(permissions.get("allow"))))
        for place, pattern, port in (*self.allowed(network.get("allowedDomains")), *self.allowed(fetched)):
            self._allow(place, pattern, port, shut)
        for key in _OTHER_PROXIES:
            if key in network and network[key].value:
                message = f"`{key}` sent traffic through another proxy. What that refused now passes"
                draft.remark(WIDER, self.place(network[key]), f"{message}. See `serve --upstream-proxy`.")
        if self.text(network.get("strictAllowlist")).lower() != "true":
            draft.remark(
                NARROWER, self.file, "an unlisted host could be put to the user. Here it is refused."
            )
        draft.remark(NARROWER, self.file, PRIVATE_NAMES)
        return draft

    def _web_fetch(self, node: Node | None) -> Iterator[Node]:
        for item in self.items(node):
            if rule := _WEB_FETCH.fullmatch(self.text(item)):
                message = "this WebFetch rule is now an entry, and applies to every program."
                self.draft.remark(CHANGED, self.place(item), message)
                yield Node(item.line, rule[1])
            else:
                self.draft.remark(
                    DROPPED, self.file, "`permissions` that name no domain have no counterpart."
                )

    def _deny(self, network: dict[str, Node], more: list[Node]) -> set[int | None]:
        """Returns the ports that are denied on every host. None stands for all."""
        reasons = self.mapping(network.get("deniedDomainReasons"))
        shut: set[int | None] = set()
        try:
            for item in (*self.items(network.get("deniedDomains")), *more):
                text = self.text(item)
                if text == "*" or text.startswith("*:"):
                    shut.add(read_port(text[2:]) if text != "*" else None)
                    message = f"`{text}` cannot be a deny entry. It is applied to the allow list instead."
                    self.draft.remark(CHANGED, self.place(item), message)
                else:
                    note = self.text(reasons.get(text))
                    deny_entry(self.draft, self.place(item), *self.denied(item, text), note)
            for item in self.items(network.get("deniedResolvedAddresses")):
                self.draft.top.deny.append(Entry({"host": show(read_network(self.text(item)))}))
        except BadValue as error:
            refuse(self.place(item), f"{error.message}, and a denial is never left out", error.fix)
        return shut

    def _allow(self, place: Place, pattern: Pattern, port: int | None, shut: set[int | None]) -> None:
        ports = ({port} if port else WEB_PORTS) - shut
        fields = target_fields(pattern, min(ports) if len(ports) == 1 else port)
        objection = ""
        if None in shut or not ports:
            objection = "`deniedDomains` denied it for every host"
        elif pattern == "localhost":
            fields["addresses"] = ["127.0.0.1", "::1"]
            objection = "here it would be the guard's own machine"
        elif isinstance(pattern, str) and "." not in (
            pattern.suffix if isinstance(pattern, Wildcard) else pattern
        ):
            objection = "sandbox-runtime does not take so short a name"
        if port == _SSH:
            fields["protocol"] = "tcp"
        elif port is None:
            self.draft.remark(NARROWER, self.file, ANY_PORT)
        elif port not in WEB_PORTS:
            message = f"port {port} carries only HTTP and TLS here. For anything else add `protocol: tcp`."
            self.draft.remark(NARROWER, place, message)
        allow_entry(self.draft, self.draft.top, place, pattern, fields, objection)
