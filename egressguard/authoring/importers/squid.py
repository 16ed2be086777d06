"""A Squid configuration built on `dstdomain`.

Squid takes the first line that applies, and a policy has no order. So each `deny` line becomes a condition on
the `allow` lines below it. Where a condition cannot be expressed, what depends on it is commented out.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from egressguard.authoring.editing.spelling import target_fields
from egressguard.authoring.importers.common import (
    CHANGED,
    DROPPED,
    NARROWER,
    PRIVATE_NAMES,
    WIDER,
    allow_entry,
    deny_entry,
    read_simple,
    refuse,
    shown,
)
from egressguard.authoring.importers.squid_config import Access, Acl, Config, Term
from egressguard.authoring.init.draft import Draft, Entry, Section
from egressguard.policy.addresses import Network
from egressguard.policy.file.schema import NAME
from egressguard.policy.hosts import Hostname
from egressguard.policy.index import HostIndex
from egressguard.policy.patterns import Pattern, Wildcard, read_network, show
from egressguard.policy.problems import BadValue, Place
from egressguard.policy.rules import WEB_PORTS
from egressguard.policy.text import quoted

type Hosts = dict[Pattern, Place]

_MOST_PORTS = 16
_PORT_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
# Directives that can refuse what `http_access` lets through.
_FILTERS = re.compile(
    r"(?:http_reply|adapted_http|adaptation|miss)_access|url_rewrite_program|ssl_bump|cache_peer"
    r"|(?:request|reply)_body_max_size|request_header_access"
)


def convert(text: str, path: Path) -> Draft:
    return _Converter(Config(text, path), str(path)).convert()


class _Converter:
    def __init__(self, config: Config, file: str) -> None:
        self._config = config
        self._file = file
        self._draft = Draft(f"Converted from the Squid configuration {file}.")
        # What the deny lines so far demand of every later allow line.
        self._conditions: list[tuple[Place, Term]] = []
        self._port_denials: list[Access] = []
        self._obstacle = ""
        self._allowed: list[Hosts] = []
        # With the line, and how many of `_allowed` came before it.
        self._denied: list[tuple[Hosts, Place, int]] = []
        self._networks: dict[str, list[Network]] = {}

    def convert(self) -> Draft:
        draft, lines = self._draft, self._config.access
        if lines and not lines[-1].allows:
            # When no line applies, Squid does the opposite of the last one.
            lines = [*lines, Access(lines[-1].place, True, ())]
        ended = None
        for line in lines:
            terms = [term for term in line.terms if term.acl.kind != "all" or term.negated]
            if ended or any(term.acl.kind == "all" for term in terms):
                if line.terms:
                    draft.remark(DROPPED, line.place, "this line is never reached, or never applies.")
                continue
            if line.allows:
                self._allow(line.place, terms)
            else:
                self._deny(line, terms)
            ended = None if terms else line.place
        self._write_denials()
        self._report_the_rest()
        if draft.clients and any(not entry.held for entry in draft.top.allow):
            draft.clients["default"] = Section()
        return draft

    def _report_the_rest(self) -> None:
        draft, config = self._draft, self._config
        used = {id(term.acl) for line in config.access for term in line.terms}
        for name, acl in config.acls.items():
            if acl.kind == "dstdomain" and id(acl) not in used:
                objection = f"no `http_access` line uses {quoted(name)}, so it granted nothing"
                for pattern, place in self._hosts(acl).items():
                    allow_entry(draft, draft.top, place, pattern, target_fields(pattern), objection)
        for directive, place in config.others.items():
            if _FILTERS.fullmatch(directive):
                draft.remark(WIDER, place, f"`{directive}` is not carried over. What it refused now passes.")
        if others := [name for name in config.others if not _FILTERS.fullmatch(name)]:
            draft.remark(DROPPED, self._file, f"settings that are not access rules: {', '.join(others)}.")
        draft.remark(NARROWER, self._file, PRIVATE_NAMES)
        message = "a bare address could match by its reverse DNS name, and a tunnel could carry any protocol."
        draft.remark(
            NARROWER, self._file, f"{message} Here it must be listed, and SSH needs `protocol: tcp`."
        )

    def _deny(self, line: Access, terms: list[Term]) -> None:
        hosts = [term for term in terms if term.acl.kind in ("dstdomain", "dst")]
        named = [term for term in hosts if not term.negated]
        if not terms or any(term.acl.kind == "guarded" and not term.negated for term in terms):
            return
        if all(term.acl.kind in ("port", "method") for term in terms):
            self._port_denials.append(line)
            return
        if named:
            self._deny_hosts(line.place, named[0].acl)
        elif hosts or len(terms) == 1:
            self._conditions.append((line.place, (hosts or terms)[0].opposite()))
        else:
            self._obstacle = f"the deny line at {line.place} cannot be carried over"
            self._draft.remark(DROPPED, line.place, "this line cannot be carried over.")
        if hosts and len(terms) > 1:
            self._draft.remark(NARROWER, line.place, "this now denies whatever its other conditions say.")

    def _deny_hosts(self, line: Place, acl: Acl) -> None:
        self._denied.append((self._hosts(acl, denying=True), line, len(self._allowed)))

    def _write_denials(self) -> None:
        for denied, line, position in self._denied:
            earlier = [each for hosts in self._allowed[:position] for each in _common(hosts, denied)]
            # Any allowed name could resolve into a denied range, so a range is always kept.
            only_names = all(isinstance(pattern, str) for pattern in denied)
            if earlier and only_names and not any(_common(each, denied) for each in self._allowed[position:]):
                message = "left out: no line below allows its hosts, and here it would defeat a line above."
                self._draft.remark(CHANGED, line, message)
                continue
            for pattern in earlier:
                message = f"an earlier line allowed {show(pattern)}. Here `deny` wins whatever the order."
                self._draft.remark(NARROWER, line, message)
            for pattern, place in denied.items():
                if isinstance(pattern, Hostname) and Wildcard(f"*.{pattern}") in denied:
                    self._draft.top.deny.append(Entry(target_fields(pattern)))
                elif not (isinstance(pattern, Wildcard) and pattern.suffix in denied):
                    deny_entry(self._draft, place, pattern, None)

    def _allow(self, place: Place, own: list[Term]) -> None:
        if any(term.acl.kind == "guarded" and not term.negated for term in own):
            self._draft.remark(DROPPED, place, "Squid's own pages and loopback are not carried over.")
            return
        terms = [(place, term) for term in own] + self._conditions
        lists = [self._hosts(t.acl) for _, t in terms if t.acl.kind == "dstdomain" and not t.negated]
        if not lists:
            what = "this line allows" if own else "with this as the last line to apply, Squid allows"
            message = f"{what} hosts that it does not list. A policy cannot: find them with `mode: report`."
            self._draft.remark(NARROWER, place, message)
            return
        hosts = lists[0]
        for other in lists[1:]:
            hosts = _common(hosts, other)

        objection, section = self._obstacle, self._draft.top
        for where, term in terms:
            kind = term.acl.kind
            if kind in ("dstdomain", "dst") and term.negated:
                self._deny_hosts(where, term.acl)
                self._draft.remark(NARROWER, where, f"the exception {term} now denies for every line.")
            elif kind == "src" and not term.negated and (client := self._client(term, section)):
                section = client
            elif kind not in ("dstdomain", "port", "method") and not (kind == "guarded" and term.negated):
                objection = objection or f"the condition {term} ({kind}) at {where} cannot be carried over"
        ports = self._ports(place, own)
        if not ports:
            objection = objection or "its methods or ports cannot be carried over"
        for pattern, where in hosts.items():
            fields = target_fields(pattern) | ({"ports": ports} if ports and ports != [80, 443] else {})
            allow_entry(self._draft, section, where, pattern, fields, objection)
        if not objection:
            self._allowed.append(hosts)

    def _client(self, term: Term, so_far: Section) -> Section | None:
        """The client for a `src` ACL. None if it cannot be one, since no two may match the same caller."""
        name, clients = term.name.lower(), self._draft.clients
        if name not in clients and so_far is self._draft.top:
            try:
                networks = [read_network(value) for _, value in term.acl.values]
            except BadValue:
                return None
            taken = (network for each in self._networks.values() for network in each)
            if name == "default" or not NAME.fullmatch(name) or not networks:
                return None
            if any(other.overlaps(network) for other in taken for network in networks):
                return None
            self._networks[name] = networks
            clients[name] = Section(sources=[show(network) for network in networks])
            self._draft.remark(CHANGED, term.acl.place, f"the source {term} is now the client {name}.")
        return clients.get(name) if so_far is self._draft.top or so_far is clients.get(name) else None

    def _ports(self, place: Place, own: list[Term]) -> list[int]:
        terms = [term for term in own if term.acl.kind in ("port", "method")]
        named = [port for t in terms if t.acl.kind == "port" and not t.negated for port in _port_set(t.acl)]
        candidates = set(named)
        if not named or len(candidates) > _MOST_PORTS:
            candidates = set(WEB_PORTS)
            message = "of the ports that a line left open, only 80 and 443 are kept. Add others with `ports`."
            self._draft.remark(NARROWER, self._file, message)

        def passes(port: int, method: str) -> bool:
            return all(_holds(term, port, method) for term in terms) and not any(
                all(_holds(term, port, method) for term in line.terms) for line in self._port_denials
            )

        lines = (terms, *(line.terms for line in self._port_denials))
        methods = {
            value.upper()
            for each in lines
            for t in each
            if t.acl.kind == "method"
            for _, value in t.acl.values
        }
        ports = []
        for port in sorted(candidates):
            plain = all(passes(port, method) for method in (methods | {"any other"}) - {"CONNECT"})
            if passes(port, "CONNECT") or (plain and port != 443):
                ports.append(port)
                if not passes(port, "CONNECT"):
                    message = (
                        f"port {port} took plain HTTP only. Here TLS to an allowed host passes there too."
                    )
                    self._draft.remark(WIDER, self._file, message)
            elif any(passes(port, method) for method in methods):
                self._draft.remark(NARROWER, place, f"port {port} is left out. Add it with `methods`.")
        return ports

    def _hosts(self, acl: Acl, *, denying: bool = False) -> Hosts:
        found: Hosts = {}
        for place, value in acl.values:
            try:
                found |= dict.fromkeys(_patterns(acl.kind, value), place)
            except BadValue:
                if denying and not (acl.kind == "dstdomain" and "*" in value):
                    message = f"{shown(value)} cannot be carried over, and a denial is never left out"
                    refuse(place, message, "Write a domain, an address or a CIDR range")
                hint = " Squid has no * wildcard; it writes .example.org." if "*" in value else ""
                self._draft.remark(DROPPED, place, f"{shown(value)} matched no host in Squid.{hint}")
        return found


def _patterns(kind: str, value: str) -> Iterator[Pattern]:
    if kind == "dst":
        yield read_network(value)
        return
    pattern, port = read_simple(value.removeprefix("."))
    if port or isinstance(pattern, Wildcard):
        raise BadValue("not a domain", "Write a domain")
    yield pattern
    if value.startswith(".") and isinstance(pattern, str):
        yield Wildcard(f"*.{pattern}")


def _common(first: Hosts, second: Hosts) -> Hosts:
    """The patterns that match what both match."""
    found: Hosts = {}
    for one, other in ((first, second), (second, first)):
        index = HostIndex(other)
        found |= {each: place for each, place in one.items() if each in other or index.wider_than(each)}
    return found


def _port_set(acl: Acl) -> set[int]:
    ports: set[int] = set()
    for place, value in acl.values:
        if not (match := _PORT_RANGE.fullmatch(value)):
            refuse(
                place, f"{quoted(value)} is not a port or a range of ports", "Write it like 443 or 8000-8100"
            )
        ports.update(range(max(int(match[1]), 1), min(int(match[2] or match[1]), 65535) + 1))
    return ports


def _holds(term: Term, port: int, method: str) -> bool:
    if term.acl.kind == "port":
        return (port in _port_set(term.acl)) != term.negated
    return (
        term.acl.kind == "all" or any(value.upper() == method for _, value in term.acl.values)
    ) != term.negated
