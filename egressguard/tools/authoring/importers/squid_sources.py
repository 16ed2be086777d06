"""Turning Squid's `src` ACLs, which may overlap, into clients, which must not."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_network, summarize_address_range

from egressguard.core.policy.addresses import Network
from egressguard.tools.authoring.importers.squid_config import Acl, Config, Term, set_bits

# All addresses are numbered in one sequence: first IPv4, then IPv6.
_IPV6_START = 2**32
_END = _IPV6_START + 2**128
_FAMILIES = {"ipv4": (0, _IPV6_START), "ipv6": (_IPV6_START, _END)}
# This span holds no address. It stands for the sources that no ACL names.
UNNAMED = 0


def read_span(value: str) -> tuple[int, int]:
    """The start and end of an address, `address/mask` or `first-last/mask`. Raises ValueError."""
    if value.lower() in _FAMILIES:
        return _FAMILIES[value.lower()]
    addresses, slash, mask = value.partition("/")
    first, _, last = addresses.partition("-")
    low, high = (ip_network(f"{each}{slash}{mask}", strict=False) for each in (first, last or first))
    if low.version != high.version or int(low[0]) > int(high[0]):
        raise ValueError(value)
    offset = _IPV6_START if low.version == 6 else 0
    return offset + int(low[0]), offset + int(high[-1]) + 1


def _read_source(value: str) -> tuple[int, int]:
    """Reads one value of a `src` ACL.

    Squid's default `localnet` starts at 0.0.0.1, which takes 24 ranges to write. No connection comes from
    0.0.0.0, so we include it and need only one range.
    """
    start, end = read_span(value)
    return (0 if start == 1 else start), end


def networks_in(start: int, end: int) -> Iterator[Network]:
    found: list[Network] = []
    if start < _IPV6_START:
        found += summarize_address_range(IPv4Address(start), IPv4Address(min(end, _IPV6_START) - 1))
    if end > _IPV6_START:
        first, last = max(start - _IPV6_START, 0), end - _IPV6_START - 1
        found += summarize_address_range(IPv6Address(first), IPv6Address(last))
    for network in found:
        # A policy takes no /0.
        yield from network.subnets() if network.prefixlen == 0 else (network,)


class Sources:
    """Cuts the addresses into spans that no ACL divides.

    A set of sources is a number with one bit for each span.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        spans: dict[str, list[tuple[int, int]]] = {}
        for name, acl in config.acls.items():
            if acl.kind == "src" and acl in config.used:
                # An ACL with a host name in it stays unknown.
                with suppress(ValueError):
                    spans[name] = [_read_source(value) for _, value in acl.values]
        edges = {edge for each in spans.values() for span in each for edge in span}
        self._edges = sorted({-1, 0, _END, *edges})
        self.everyone = (1 << len(self._edges) - 1) - 1
        self._source_bits: dict[Acl, int] = {}
        # For each span, the narrowest ACL that holds it.
        self._names: dict[int, str] = {}
        for name in sorted(spans, key=lambda name: sum(start - end for start, end in spans[name])):
            acl, source_bits = config.acls[name], 0
            config.count_work(len(spans[name]) * len(self._edges) // 10_000, acl.place)
            for start, end in spans[name]:
                source_bits |= (1 << bisect_left(self._edges, end)) - (1 << bisect_left(self._edges, start))
            self._source_bits[acl] = source_bits
            config.count_work(source_bits.bit_count() + len(self._edges) // 200, acl.place)
            self._names |= dict.fromkeys(set_bits(source_bits), name)

    def knows(self, term: Term) -> bool:
        return term.acl in self._source_bits

    def matching(self, terms: Iterable[Term]) -> int:
        """The sources for which all of these terms hold."""
        source_bits = self.everyone
        for term in terms:
            source_bits &= ~self._source_bits[term.acl] if term.negated else self._source_bits[term.acl]
        return source_bits

    def loopback(self) -> int:
        """The span of 127.0.0.1."""
        return bisect_left(self._edges, int(IPv4Address("127.0.0.1")) + 1) - 1

    def name(self, spans: list[int]) -> str:
        widest = max(spans, key=lambda span: self._edges[span + 1] - self._edges[span])
        return self._names.get(widest, "others")

    def networks(self, spans: list[int]) -> list[Network]:
        inside = set(spans)
        starts = (self._edges[span] for span in spans if span - 1 not in inside)
        ends = (self._edges[span + 1] for span in spans if span + 1 not in inside)
        return [
            network for start, end in zip(starts, ends, strict=True) for network in networks_in(start, end)
        ]
