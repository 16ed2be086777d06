"""Finding the patterns that cover a host, at a cost that does not grow with the policy."""

from collections.abc import Mapping

from egressguard.core.policy.hosts import Host
from egressguard.core.policy.patterns import Pattern, Wildcard

# A name; a wildcard without its star; or a range as its IP version, number of host bits and prefix.
type _Key = str | tuple[int, int, int]


class HostIndex[T]:
    """With a `base`, it also finds that index's values, without a copy. Its own values win."""

    def __init__(self, values: Mapping[Pattern, T], base: "HostIndex[T] | None" = None) -> None:
        self._own: dict[_Key, T] = {}
        self._base: dict[_Key, T] = base._own if base else {}
        self._has_wildcards: bool = base is not None and base._has_wildcards
        sizes = set(base._range_sizes if base else ())
        for pattern, value in values.items():
            if isinstance(pattern, str):
                self._own[pattern.removeprefix("*")] = value
                self._has_wildcards |= isinstance(pattern, Wildcard)
            else:
                host_bits = pattern.max_prefixlen - pattern.prefixlen
                self._own[pattern.version, host_bits, int(pattern.network_address) >> host_bits] = value
                sizes.add((pattern.version, host_bits))
        self._range_sizes: list[tuple[int, int]] = sorted(sizes)

    def covering(self, host: Host) -> list[T]:
        """The values of every pattern that matches `host`, the most specific first."""
        if isinstance(host, str):
            return self._values([host, *self._wildcards_over(host)])
        return self._values(self._ranges_over(host.version, int(host), 0))

    def wider_than(self, pattern: Pattern) -> list[T]:
        """The values of every other pattern that matches all that `pattern` does, the most specific first."""
        if isinstance(pattern, str):
            return self._values(self._wildcards_over(pattern.removeprefix("*.")))
        host_bits = pattern.max_prefixlen - pattern.prefixlen
        return self._values(self._ranges_over(pattern.version, int(pattern.network_address), host_bits + 1))

    def _values(self, keys: list[_Key]) -> list[T]:
        own, base = self._own, self._base
        return [own[key] if key in own else base[key] for key in keys if key in own or key in base]

    def _wildcards_over(self, name: str) -> list[_Key]:
        keys: list[_Key] = []
        dot = 0
        while self._has_wildcards and (dot := name.find(".", dot + 1)) > 0:
            keys.append(name[dot:])
        return keys

    def _ranges_over(self, version: int, number: int, least_host_bits: int) -> list[_Key]:
        return [
            (version, host_bits, number >> host_bits)
            for range_version, host_bits in self._range_sizes
            if range_version == version and host_bits >= least_host_bits
        ]
