"""A whole policy, ready to decide."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from egressguard.core.policy.addresses import Network
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.logins import Login, Service
from egressguard.core.policy.patterns import Pattern, Wildcard
from egressguard.core.policy.problems import Place, Problem
from egressguard.core.policy.rules import DenyRule, Limit, Origin, Rule
from egressguard.core.policy.secrets import Secret
from egressguard.core.policy.signers import Signer

DEFAULT_CLIENT = "default"

type _Denied = dict[Pattern, list[DenyRule]]
# Counts the comparisons that an entry causes, and raises PolicyError if a policy needs too many.
type _CountWork = Callable[[int, Place], None]


class Mode(StrEnum):
    ENFORCE = "enforce"
    REPORT = "report"


class Group(NamedTuple):
    """The `allow` entries for one pattern. `policy_file/overlaps.py` combines them."""

    # Those in force, in the order in which they are tried.
    rules: tuple[Rule, ...]
    # It holds a restricted rule, so the entries of wider patterns do not apply to its hosts.
    closed: bool
    # All of them, with those that others replace.
    written: Sequence[Rule]


def _by_pattern(rules: list[DenyRule], shared: _Denied | None, count_work: _CountWork) -> _Denied:
    denied: _Denied = {}
    for rule in rules:
        denied.setdefault(rule.pattern, []).append(rule)
        if isinstance(rule.pattern, Hostname):
            denied.setdefault(Wildcard(f"*.{rule.pattern}"), []).append(rule)
    if shared is not None:
        for pattern, own in denied.items():
            own[:0] = shared.get(pattern, ())
            count_work(sum(1 + len(rule.ports or ()) // 4 for rule in own), own[-1].place)
    return denied


class Scope:
    """All that applies to one client.

    A client's scope holds only what the client adds, and refers to the `shared` top level for the rest.
    So `written`, `allow` and `deny` build their lists anew: to visit every client, use what each adds.
    """

    def __init__(
        self,
        mode: Mode,
        allow: Iterable[Rule],
        groups: dict[Pattern, Group],
        deny: Iterable[DenyRule],
        treat_as_public: tuple[Network, ...],
        count_work: _CountWork,
        shared: "Scope | None" = None,
        login_services: frozenset[Service] = frozenset(),
    ) -> None:
        self.mode = mode
        self.treat_as_public = treat_as_public
        self.shared = shared
        # The hosts and ports that the policy's `logins` name.
        self.login_services = login_services
        self.own_allow = tuple(allow)
        self.own_deny = tuple(deny)
        self.own_groups = groups
        self.allow_index: HostIndex[Group] = HostIndex(groups, shared.allow_index if shared else None)
        self.denies: bool = bool(self.own_deny or (shared and shared.denies))
        # The entries that refuse whole hosts are kept apart from those with `methods` or `paths`.
        whole = [rule for rule in self.own_deny if not rule.decrypts]
        self._denied: _Denied = _by_pattern(whole, shared._denied if shared else None, count_work)
        self.deny_index: HostIndex[list[DenyRule]] = HostIndex(
            self._denied, shared.deny_index if shared else None
        )
        partial = [rule for rule in self.own_deny if rule.decrypts]
        self.denies_requests: bool = bool(partial or (shared and shared.denies_requests))
        self._partly_denied: _Denied = _by_pattern(
            partial, shared._partly_denied if shared else None, count_work
        )
        self.request_deny_index: HostIndex[list[DenyRule]] = HostIndex(
            self._partly_denied, shared.request_deny_index if shared else None
        )

    @property
    def groups(self) -> Mapping[Pattern, Group]:
        return ChainMap(self.own_groups, self.shared.own_groups) if self.shared else self.own_groups

    @property
    def written(self) -> tuple[Rule, ...]:
        """The presets' entries, then the others as written, with any that others replace or repeat."""
        if not self.shared:
            return self.own_allow
        rules = self.shared.own_allow + self.own_allow
        return tuple(sorted(rules, key=lambda rule: rule.origin is not Origin.PRESET))

    @property
    def allow(self) -> list[Rule]:
        """The entries in force."""
        groups = self.groups
        patterns = dict.fromkeys(rule.pattern for rule in self.written)
        return [rule for pattern in patterns for rule in groups[pattern].rules]

    @property
    def own_in_force(self) -> list[Rule]:
        """The entries in force for the patterns that this scope adds or changes."""
        return [rule for group in self.own_groups.values() for rule in group.rules]

    @property
    def deny(self) -> tuple[DenyRule, ...]:
        return self.shared.own_deny + self.own_deny if self.shared else self.own_deny


@dataclass(frozen=True, slots=True)
class Client:
    name: str
    place: Place
    scope: Scope
    networks: tuple[Network, ...] = ()
    listeners: frozenset[str] = frozenset()
    token_sha256: bytes | None = None
    signer: Signer | None = None
    # Its entries and all of `may_grant`: what decides for a host that a token names.
    widest_scope: Scope | None = None
    upload_limit: Limit | None = None
    rate_limit: Limit | None = None

    @property
    def needs_token(self) -> bool:
        return self.token_sha256 is not None or self.signer is not None


class Callers:
    """The clients, by what a caller is known by. Under each source, those without a token come first."""

    def __init__(self, clients: Iterable[Client]) -> None:
        self.by_token: dict[bytes, Client] = {}
        self.by_listener: dict[str, list[Client]] = {}
        self.by_network: dict[Pattern, list[Client]] = {}
        # Every client's `signed_by`.
        self.key_files: set[str] = set()
        for client in sorted(clients, key=lambda client: client.needs_token):
            if client.signer:
                self.key_files.add(client.signer.key_file)
            if client.token_sha256:
                self.by_token.setdefault(client.token_sha256, client)
            for listener in client.listeners:
                self.by_listener.setdefault(listener, []).append(client)
            for network in set(client.networks):
                self.by_network.setdefault(network, []).append(client)
        self.by_address = HostIndex(self.by_network)


@dataclass(frozen=True, slots=True)
class Policy:
    top: Scope
    # Empty when the file has no `clients`: then every caller is `default`.
    clients: Mapping[str, Client]
    callers: Callers
    sha256: str
    # The rules in force for any client, and facts about them that the guard needs at once.
    rules: tuple[Rule, ...]
    has_expiries: bool
    decrypts: bool
    tests_run: int = 0
    # Failed `allow` tests. They fail `check` but must not keep a removed host open in the guard.
    failed_tests: tuple[Problem, ...] = ()
    # What must not leave. Credentials are among them only if the file has a `secrets` key.
    secrets: tuple[Secret, ...] = ()
    # Whether some entry has a rule for operations.
    reads_requests: bool = False
    # Whether the file has a `secrets` key. With an empty one, the parent proxy's login is searched for.
    searches_requests: bool = False
    logins: tuple[Login, ...] = ()
    # The file's plain entries for hosts that a profile restricts.
    without_effect: tuple[Rule, ...] = ()
    # Its entries that list methods or paths which a profile refuses.
    held_back: tuple[Rule, ...] = ()

    @property
    def mode(self) -> Mode:
        return self.top.mode

    @property
    def has_tokens(self) -> bool:
        """Whether some client is known by a token."""
        return bool(self.callers.by_token or self.callers.key_files)

    @property
    def scopes(self) -> list[Scope]:
        """The top level's scope, then that of each client that adds to it."""
        return list(dict.fromkeys([self.top, *(client.scope for client in self.clients.values())]))

    @property
    def written(self) -> list[Rule]:
        """Every client's `allow` and `may_grant` entries, in force or not."""
        grantable = (rule for each in self.clients.values() if each.signer for rule in each.signer.may_grant)
        return [*(rule for scope in self.scopes for rule in scope.own_allow), *grantable]

    def scope(self, client: str = DEFAULT_CLIENT) -> Scope:
        """Raises KeyError for an undeclared client, except `default`, which then means the top level."""
        if client == DEFAULT_CLIENT and client not in self.clients:
            return self.top
        return self.clients[client].scope
