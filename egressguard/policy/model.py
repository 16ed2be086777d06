"""A whole policy, ready to decide."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from egressguard.policy.addresses import Network
from egressguard.policy.hosts import Hostname
from egressguard.policy.index import HostIndex
from egressguard.policy.overlaps import Group, combine
from egressguard.policy.patterns import Pattern, Wildcard
from egressguard.policy.problems import Place, Problem
from egressguard.policy.rules import DenyRule, Rule

DEFAULT_CLIENT = "default"


class Mode(StrEnum):
    ENFORCE = "enforce"
    REPORT = "report"


class Scope:
    """All that applies to one client."""

    def __init__(
        self,
        mode: Mode,
        allow: Iterable[Rule],
        deny: Iterable[DenyRule],
        treat_as_public: Iterable[Network],
        problems: list[Problem],
    ) -> None:
        self.mode = mode
        # As written, with any entries that others replace or repeat.
        self.written = tuple(allow)
        self.groups: Mapping[Pattern, Group] = combine(self.written, problems)
        self.deny = tuple(deny)
        self.treat_as_public = tuple(treat_as_public)
        self.allow_index = HostIndex(self.groups)
        denied: dict[Pattern, list[DenyRule]] = {}
        for rule in self.deny:
            denied.setdefault(rule.pattern, []).append(rule)
            if isinstance(rule.pattern, Hostname):
                denied.setdefault(Wildcard(f"*.{rule.pattern}"), []).append(rule)
        self.deny_index = HostIndex(denied)

    @property
    def allow(self) -> list[Rule]:
        """The entries in force."""
        return [rule for group in self.groups.values() for rule in group.rules]


@dataclass(frozen=True, slots=True)
class Client:
    name: str
    place: Place
    scope: Scope
    networks: tuple[Network, ...] = ()
    listeners: frozenset[str] = frozenset()
    token_sha256: bytes | None = None


@dataclass(frozen=True, slots=True)
class Policy:
    top: Scope
    # Empty when the file has no `clients`: then every caller is `default`.
    clients: Mapping[str, Client]
    presets: tuple[str, ...]
    sha256: str
    # The rules in force for any client, and facts about them that the guard needs at once.
    rules: tuple[Rule, ...]
    expiries: tuple[float, ...]
    decrypts: bool
    tests_run: int = 0
    # Failed `allow` tests. They fail `check` but must not keep a removed host open in the guard.
    failed_tests: tuple[Problem, ...] = ()

    @property
    def mode(self) -> Mode:
        return self.top.mode

    def scope(self, client: str = DEFAULT_CLIENT) -> Scope:
        """Raises KeyError for an undeclared client, except `default`, which then means the top level."""
        if client == DEFAULT_CLIENT and client not in self.clients:
            return self.top
        return self.clients[client].scope
