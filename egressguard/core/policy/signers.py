"""A client with `signed_by`: which sandboxes its tokens may name, and what they may add."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import translate

from egressguard.core.policy.hosts import Host
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.patterns import Pattern, read_pattern
from egressguard.core.policy.rules import Rule


@dataclass(frozen=True, slots=True)
class Verified:
    """What `run --verify` found: the names of the checks that failed, and of those that warned."""

    failed: tuple[str, ...]
    warned: tuple[str, ...]

    def fields(self) -> dict[str, object]:
        """As a token's claim `verify` has it, and the log's `verify` record."""
        result = "failed" if self.failed else "passed"
        return {"result": result, "failed": list(self.failed), "warned": list(self.warned)}


def read_token_host(text: str) -> tuple[Pattern, int | None]:
    return read_pattern(text.removeprefix("tcp://"))


class SandboxNames:
    """Names of sandboxes, in which `*` stands for any text."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = frozenset(patterns)
        starred = [translate(re.sub(r"[?[]", r"[\g<0>]", each)) for each in self.patterns if "*" in each]
        self._starred = re.compile("|".join(starred)) if starred else None

    def __contains__(self, sandbox: str) -> bool:
        return sandbox in self.patterns or bool(self._starred and self._starred.match(sandbox))


@dataclass(frozen=True, slots=True)
class Signer:
    key_file: str
    # None: any sandbox.
    subjects: SandboxNames | None
    revoked: SandboxNames
    may_grant: tuple[Rule, ...]


class TokenHosts:
    """The hosts that a token names. They allow nothing by themselves: they select from `may_grant`."""

    __slots__ = ("_ports",)

    def __init__(self, hosts: Iterable[str]) -> None:
        """Raises BadValue."""
        # None stands for every port that `may_grant` lists.
        ports: dict[Pattern, set[int | None]] = {}
        for pattern, port in map(read_token_host, hosts):
            ports.setdefault(pattern, set()).add(port)
        self._ports = HostIndex(ports)

    def cover(self, host: Host, port: int) -> bool:
        return any(None in ports or port in ports for ports in self._ports.covering(host))
