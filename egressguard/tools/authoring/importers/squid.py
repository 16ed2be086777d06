"""A Squid configuration built on `dstdomain` or `ssl::server_name`.

Squid takes the first line that applies, and a policy has no order. So each `deny` line becomes a condition on
the `allow` lines below it. Where a condition cannot be expressed, what depends on it is commented out.
"""

import re
from pathlib import Path

from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.patterns import Pattern, Wildcard, show
from egressguard.core.policy.problems import Place
from egressguard.core.policy.text import quoted
from egressguard.tools.authoring.editing.spelling import target_fields
from egressguard.tools.authoring.importers import squid_ports
from egressguard.tools.authoring.importers.common import (
    CHANGED,
    DROPPED,
    NARROWER,
    PRIVATE_NAMES,
    WIDER,
    deny_entry,
)
from egressguard.tools.authoring.importers.squid_clients import HostsOnPorts, write_entries, write_grants
from egressguard.tools.authoring.importers.squid_config import NAMES, Access, Config, Term
from egressguard.tools.authoring.importers.squid_hosts import HostLists, Hosts, TlsFilter
from egressguard.tools.authoring.importers.squid_sources import Sources
from egressguard.tools.authoring.init.draft import Draft, Entry

_DESTINATIONS = (*NAMES, "dst")
# Directives that can refuse what `http_access` lets through.
_FILTERS = re.compile(
    r"(?:http_reply|adapted_http|adaptation|miss)_access|url_rewrite_program|ssl_bump|cache_peer"
    r"|(?:request|reply)_body_max_size|request_header_access"
)


def convert(text: str, path: Path) -> Draft:
    draft = Draft(f"Converted from the Squid configuration {path}.")
    return _Converter(Config(text, path, draft), draft).convert()


class _Converter:
    def __init__(self, config: Config, draft: Draft) -> None:
        self._config = config
        self._draft = draft
        self._lists = HostLists(config, draft)
        self._tls = TlsFilter(config, self._lists)
        self._sources = Sources(config)
        # The ports, sources and hosts that the deny lines so far leave open for the allow lines below.
        self._ports = squid_ports.Ports(config, draft)
        self._source_bits = self._sources.everyone
        self._hosts: Hosts | None = None
        self._names_only = False
        # Why the allow lines below are commented out, if they are.
        self._obstacle = ""
        # Each entry with the sources that get it, and the entries that are commented out, each with the
        # reason.
        self._grants: dict[HostsOnPorts, int] = {}
        self._held: dict[HostsOnPorts, str] = {}
        # The number of the `http_access` line at hand, and the first and last that allow each list.
        self._number = 0
        self._allowed: dict[Hosts, tuple[int, int]] = {}
        # The hosts of each deny line, with the line's place and number.
        self._denied: list[tuple[Hosts, Place, int]] = []

    def convert(self) -> Draft:
        draft, lines = self._draft, self._config.access
        if lines and not lines[-1].allows:
            # When no line applies, Squid does the opposite of the last one.
            lines = [*lines, Access(lines[-1].place, True, ())]
        ended = None
        for line in lines:
            self._number += 1
            terms = [term for term in line.terms if term.acl.kind != "all" or term.negated]
            if ended or any(term.acl.kind == "all" for term in terms):
                if line.terms:
                    draft.remark(DROPPED, line.place, "this line is never reached, or never applies.")
                continue
            if line.allows:
                self._allow(line.place, terms)
            else:
                self._deny(line.place, terms)
            ended = None if terms else line.place
        write_grants(draft, self._config, self._sources, self._grants)
        for grant, objection in self._held.items():
            write_entries(draft, self._config, draft.top, [grant], objection)
        self._write_denials()
        self._report_the_rest()
        return draft

    def _report_the_rest(self) -> None:
        draft, config = self._draft, self._config
        filters_tls = bool(self._tls.only or self._tls.denied.places)
        used = config.used | {term.acl for rule in config.bump for term in rule.terms if filters_tls}
        for name, acl in config.acls.items():
            if acl.kind in NAMES and acl not in used and not acl.unreadable:
                objection = f"no `http_access` line uses {quoted(name)}, so it granted nothing"
                write_entries(draft, config, draft.top, [HostsOnPorts(self._lists.of(acl), ())], objection)
        for directive, place in config.others.items():
            if directive == "ssl_bump" and filters_tls and not self._tls.decrypts:
                draft.remark(CHANGED, place, "the hosts that `ssl_bump` lets through are now entries.")
            elif _FILTERS.fullmatch(directive):
                draft.remark(WIDER, place, f"`{directive}` is not carried over. What it refused now passes.")
        if others := [name for name in config.others if not _FILTERS.fullmatch(name)]:
            draft.remark(DROPPED, config.file, f"settings that are not access rules: {', '.join(others)}.")
        draft.remark(NARROWER, config.file, PRIVATE_NAMES)
        message = "a bare address could match by its reverse DNS name, and a tunnel could carry any protocol."
        draft.remark(
            NARROWER, config.file, f"{message} Here it must be listed, and SSH needs `protocol: tcp`."
        )

    def _deny(self, place: Place, terms: list[Term]) -> None:
        if not terms or any(term.acl.kind == "guarded" and not term.negated for term in terms):
            return
        hosts = [term for term in terms if term.acl.kind in _DESTINATIONS]
        sources = [term for term in terms if self._sources.knows(term)]
        ports = [term for term in terms if term.acl.kind in squid_ports.KINDS]
        # If a line mixes kinds of ACL, we deny by one kind alone. That can refuse more than Squid did, but
        # never less.
        if named := [term for term in hosts if not term.negated]:
            self._deny_hosts(place, named[0])
            carried = 1
        elif hosts and hosts[0].acl.kind in NAMES:
            self._hosts = self._lists.common(self._lists.of(hosts[0].acl), self._hosts)
            carried = 1
        elif any(term.acl.matches_only_addresses and not term.negated for term in terms):
            message = "this refused bare addresses. So none that the lines below it list is carried over."
            self._draft.remark(CHANGED, place, message)
            self._names_only = True
            return
        elif len(sources) + len(ports) < len(terms):
            self._obstacle = self._obstacle or f"the deny line at {place} cannot be carried over"
            self._draft.remark(DROPPED, place, "this line cannot be carried over.")
            return
        elif ports and not any(term.negated for term in sources):
            self._ports.deny(place, ports)
            carried = len(ports)
        else:
            self._source_bits &= ~self._sources.matching(sources)
            carried = len(sources)
        if carried < len(terms):
            self._draft.remark(NARROWER, place, "this now denies whatever its other conditions say.")

    def _deny_hosts(self, line: Place, term: Term) -> None:
        self._denied.append((self._lists.of(term.acl, denying=True), line, self._number))

    def _allow(self, place: Place, terms: list[Term]) -> None:
        if any(term.acl.kind == "guarded" and not term.negated for term in terms):
            self._draft.remark(DROPPED, place, "Squid's own pages and loopback are not carried over.")
            return
        hosts = self._hosts
        for term in terms:
            if term.acl.kind in NAMES and not term.negated:
                hosts = self._lists.common(self._lists.of(term.acl), hosts)
        if hosts is None:
            what = "this line allows" if terms else "with this as the last line to apply, Squid allows"
            unlisted = "hosts that it does not list" + (", over plain HTTP" if self._tls.only else "")
            message = f"{what} {unlisted}. A policy cannot: find them with `mode: report`."
            self._draft.remark(NARROWER, place, message)
            if self._tls.only is None:
                return

        objection = self._objection(place, terms)
        ports = self._ports.allowed(place, [term for term in terms if term.acl.kind in squid_ports.KINDS])
        source_bits = self._source_bits & self._sources.matching(filter(self._sources.knows, terms))
        if not ports:
            objection = objection or "its methods or ports cannot be carried over"
        elif hosts is None and self._tls.decrypts and any(term.acl.kind == "method" for term in terms):
            objection = objection or "Squid decrypted the tunnel, and other lines judged its requests"
        elif not source_bits:
            objection = objection or "the deny lines above it leave it no source"
        for grant in self._limited_by_tls(hosts, ports):
            if self._names_only:
                grant = HostsOnPorts(grant.hosts.names, grant.ports)
            if objection:
                self._held.setdefault(grant, objection)
            else:
                self._grants[grant] = self._grants.get(grant, 0) | source_bits
                first, _ = self._allowed.get(grant.hosts, (self._number, 0))
                self._allowed[grant.hosts] = (first, self._number)

    def _objection(self, place: Place, terms: list[Term]) -> str:
        """Why the line's hosts are commented out, if they are. Its exceptions become denials."""
        objection = self._obstacle
        for term in terms:
            kind = term.acl.kind
            if kind in _DESTINATIONS and term.negated:
                self._deny_hosts(place, term)
                self._draft.remark(NARROWER, place, f"the exception {term} now denies for every line.")
            elif kind not in (*NAMES, *squid_ports.KINDS, "guarded") and not self._sources.knows(term):
                objection = objection or f"the condition {term} ({kind}) at {place} cannot be carried over"
        return objection

    def _limited_by_tls(self, hosts: Hosts | None, ports: list[int]) -> list[HostsOnPorts]:
        """`ssl_bump` judges tunnels, so plain HTTP on port 80 is left to `http_access` alone."""
        if self._tls.only is None:
            return [HostsOnPorts(hosts, tuple(ports))] if hosts else []
        grants = [HostsOnPorts(hosts, (80,))] if hosts and 80 in ports else []
        if ports != [80]:
            tunnels = tuple(port for port in ports if port != 80)
            grants.append(HostsOnPorts(self._lists.common(self._tls.only, hosts), tunnels))
        return grants

    def _write_denials(self) -> None:
        # For each allowed pattern, the numbers of the first and the last line that allow it.
        first: dict[Pattern, int] = {}
        last: dict[Pattern, int] = {}
        for hosts, (start, end) in self._allowed.items():
            for pattern in hosts.places:
                first[pattern] = min(first.get(pattern, start), start)
                last[pattern] = max(last.get(pattern, end), end)
        allowed = Hosts(dict.fromkeys(first, Place(self._config.file)))

        for denied, line, position in self._denied:
            earlier, later = [], False
            for pattern in denied.places:
                over, under = allowed.over(pattern), allowed.under(pattern)
                self._config.count_work(4 + len(under), line)
                later = later or any(last[each] >= position for each in (*over, *under))
                earlier += [each for each in under if first[each] < position]
                if any(first[each] < position for each in over):
                    earlier.append(pattern)
            # Any allowed name could resolve into a denied range, so a range is always kept.
            if earlier and not later and all(isinstance(pattern, str) for pattern in denied.places):
                message = "left out: no line below allows its hosts, and here it would defeat a line above."
                self._draft.remark(CHANGED, line, message)
                continue
            for pattern in earlier:
                message = f"an earlier line allowed {show(pattern)}. Here `deny` wins whatever the order."
                self._draft.remark(NARROWER, line, message)
            self._write_denial(denied)
        self._write_denial(self._tls.denied)

    def _write_denial(self, denied: Hosts) -> None:
        for pattern, place in denied.places.items():
            if isinstance(pattern, Hostname) and Wildcard(f"*.{pattern}") in denied.places:
                self._draft.top.deny.append(Entry(target_fields(pattern)))
            elif not (isinstance(pattern, Wildcard) and pattern.suffix in denied.places):
                deny_entry(self._draft, place, pattern, None)
