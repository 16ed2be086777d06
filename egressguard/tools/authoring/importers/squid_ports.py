"""The ports that a Squid line leaves open, given its `port` and `method` ACLs and the denials above it."""

import re
from collections.abc import Sequence
from functools import cache

from egressguard.core.policy.problems import Place
from egressguard.core.policy.rules import WEB_PORTS
from egressguard.core.policy.text import quoted
from egressguard.tools.authoring.importers.common import NARROWER, WIDER, refuse
from egressguard.tools.authoring.importers.squid_config import Acl, Config, Term, set_bits
from egressguard.tools.authoring.init.draft import Draft

KINDS = ("port", "method")
_MOST_PORTS = 16
_PORT_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
# A set of ports is a number with a bit for each.
_EVERY_PORT = (1 << 65536) - 2
_OTHER_METHOD = "any other"


class Ports:
    def __init__(self, config: Config, draft: Draft) -> None:
        self._config = config
        self._draft = draft
        self._ports_of = cache(_read_ports)
        self._methods_of = cache(lambda acl: {value.upper() for _, value in acl.values})
        # For each method, the ports that the deny lines so far leave open.
        self._open = dict.fromkeys(("CONNECT", _OTHER_METHOD), _EVERY_PORT)

    def deny(self, place: Place, terms: Sequence[Term]) -> None:
        self._open = self._with_methods_of(place, terms)
        for method in self._open:
            self._open[method] &= ~self._matching(terms, method)

    def allowed(self, place: Place, terms: Sequence[Term]) -> list[int]:
        draft, file = self._draft, self._config.file
        named = 0
        for term in terms:
            if term.acl.kind == "port" and not term.negated:
                named |= self._ports_of(term.acl)
        if 0 < named.bit_count() <= _MOST_PORTS:
            candidates = set_bits(named)
        else:
            candidates = sorted(WEB_PORTS)
            message = "of the ports that a line left open, only 80 and 443 are kept. Add others with `ports`."
            draft.remark(NARROWER, file, message)

        left = self._with_methods_of(place, terms)
        left = {method: ports & self._matching(terms, method) for method, ports in left.items()}
        ports = []
        for port in candidates:
            passing = {method for method in left if left[method] & 1 << port}
            if "CONNECT" in passing:
                ports.append(port)
            elif port != 443 and len(passing) == len(left) - 1:
                ports.append(port)
                message = f"port {port} took plain HTTP only. Here TLS to an allowed host passes there too."
                draft.remark(WIDER, file, message)
            elif passing - {_OTHER_METHOD}:
                draft.remark(NARROWER, place, f"port {port} is left out. Add it with `methods`.")
        return ports

    def _with_methods_of(self, place: Place, terms: Sequence[Term]) -> dict[str, int]:
        named = [
            method for term in terms if term.acl.kind == "method" for method in self._methods_of(term.acl)
        ]
        self._config.count_work(4 * (len(named) + len(self._open)) * (1 + len(terms)), place)
        return dict.fromkeys(named, self._open[_OTHER_METHOD]) | self._open

    def _matching(self, terms: Sequence[Term], method: str) -> int:
        ports = _EVERY_PORT
        for term in terms:
            if term.acl.kind == "port":
                ports &= ~self._ports_of(term.acl) if term.negated else self._ports_of(term.acl)
            elif (method in self._methods_of(term.acl)) == term.negated:
                return 0
        return ports


def _read_ports(acl: Acl) -> int:
    ports = 0
    for place, value in acl.values:
        if not (match := _PORT_RANGE.fullmatch(value)):
            message = f"{quoted(value)} is not a port or a range of ports"
            refuse(place, message, "Write it like 443 or 8000-8100")
        ports |= max((2 << int(match[2] or match[1])) - (1 << int(match[1])), 0)
    return ports & _EVERY_PORT
