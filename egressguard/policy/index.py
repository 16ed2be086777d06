"""Finding the patterns that cover a host, at a cost that does not grow with the policy."""

from collections.abc import Mapping

from egressguard.policy.hosts import Host
from egressguard.policy.patterns import Pattern, Wildcard


class HostIndex[T]:
    def __init__(self, values: Mapping[Pattern, T]) -> None:
        self._names: dict[str, T] = {}
        self._wildcards: dict[str, T] = {}
        ranges: dict[int, dict[int, dict[int, T]]] = {4: {}, 6: {}}
        for pattern, value in values.items():
            if isinstance(pattern, Wildcard):
                self._wildcards[pattern[2:]] = value
            elif isinstance(pattern, str):
                self._names[pattern] = value
            else:
                host_bits = pattern.max_prefixlen - pattern.prefixlen
                same_size = ranges[pattern.version].setdefault(host_bits, {})
                same_size[int(pattern.network_address) >> host_bits] = value
        self._ranges = {version: sorted(sizes.items()) for version, sizes in ranges.items()}

    def covering(self, host: Host) -> list[T]:
        """The values of every pattern that matches `host`, the most specific first."""
        if not isinstance(host, str):
            return self._ranges_over(host.version, int(host), 0)
        found = self._wildcards_over(host)
        if host in self._names:
            found.insert(0, self._names[host])
        return found

    def wider_than(self, pattern: Pattern) -> list[T]:
        """The values of every other pattern that matches all that `pattern` does, the most specific first."""
        if isinstance(pattern, str):
            return self._wildcards_over(pattern.removeprefix("*."))
        host_bits = pattern.max_prefixlen - pattern.prefixlen
        return self._ranges_over(pattern.version, int(pattern.network_address), host_bits + 1)

    def _wildcards_over(self, name: str) -> list[T]:
        found = []
        if self._wildcards:
            while name := name.partition(".")[2]:
                if name in self._wildcards:
                    found.append(self._wildcards[name])
        return found

    def _ranges_over(self, version: int, number: int, least_host_bits: int) -> list[T]:
        return [
            networks[number >> host_bits]
            for host_bits, networks in self._ranges[version]
            if host_bits >= least_host_bits and number >> host_bits in networks
        ]
