"""The entries of a policy, once read."""

from dataclasses import dataclass, field
from enum import IntEnum

from egressguard.core.policy.addresses import Network
from egressguard.core.policy.operations import ModelApiRule, OperationRule, ProtocolRule
from egressguard.core.policy.paths import PathSet
from egressguard.core.policy.patterns import Pattern, show
from egressguard.core.policy.problems import Place
from egressguard.core.policy.secrets import DEFAULT_TTL, Source

WEB_PORTS = frozenset({80, 443})


class Origin(IntEnum):
    """Where an entry came from. A later origin may not loosen an earlier one unless it says `override`."""

    PRESET = 0
    FILE = 1
    CLIENT = 2
    FLAG = 3
    MAY_GRANT = 4


@dataclass(frozen=True, slots=True)
class Limit:
    """So many bytes, or requests, in a sliding window."""

    size: int
    seconds: int


@dataclass(frozen=True, slots=True)
class AwsScope:
    service: str
    region: str


@dataclass(frozen=True, slots=True)
class Credential:
    """Where a secret is kept and how it is sent. Never the secret itself."""

    # Empty if it goes in the query.
    header: str
    format: str
    from_env: str | None = None
    from_file: str | None = None
    # With a user name, the secret is sent as the password of HTTP Basic.
    username: str | None = None
    strip: frozenset[str] = frozenset()
    from_command: tuple[str, ...] | None = None
    ttl: float = DEFAULT_TTL
    placeholder_env: str | None = None
    query: str | None = None
    # With this, the request is signed with AWS Signature Version 4.
    aws: AwsScope | None = None

    @property
    def source(self) -> Source:
        return Source(self.from_env, self.from_file, self.from_command, self.ttl, self.aws is not None)

    @property
    def variables(self) -> list[str]:
        """Those that hold a placeholder in the sandbox."""
        if self.aws:
            return ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        return [name] if (name := self.placeholder_env or self.from_env) else []

    @property
    def secret_variables(self) -> list[str]:
        """Those of the guard that may hold the secret."""
        if self.aws:
            return ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
        return [self.from_env] if self.from_env else []

    @property
    def withheld_headers(self) -> list[str]:
        """Those of the client that never reach the origin."""
        replaced = ["x-amz-date", "x-amz-security-token"] if self.aws else []
        return [self.header, *replaced, *self.strip]


@dataclass(frozen=True, slots=True)
class Rule:
    """An `allow` entry. Two rules are equal if they grant the same."""

    pattern: Pattern
    place: Place = field(compare=False)
    origin: Origin = field(default=Origin.FILE, compare=False)
    ports: frozenset[int] = WEB_PORTS
    raw_tcp: bool = False
    addresses: tuple[Network, ...] | None = None
    expires: float | None = None
    methods: frozenset[str] | None = None
    paths: PathSet | None = None
    websocket: bool = False
    inspect: bool = False
    credentials: tuple[Credential, ...] = ()
    upload_limit: Limit | None = None
    override: bool = False
    note: str | None = field(default=None, compare=False)
    # Its `git`, `graphql` and `mcp`. An entry with any allows only their requests.
    protocols: tuple[ProtocolRule, ...] = ()
    model_api: ModelApiRule | None = None
    rate_limit: Limit | None = None
    # Under --ask, a method, path or operation that it would refuse is held for a person's answer.
    ask: bool = False
    # A profile's entry that a temporary one replaces comes into force when that one expires.
    starts: float | None = None
    # Set by the decision, for a request to a host that one of the policy's `logins` names.
    for_login: bool = False

    def is_in_force(self, now: float) -> bool:
        return (self.expires is None or now < self.expires) and (self.starts is None or self.starts <= now)

    @property
    def label(self) -> str:
        """The entry's name in the log and the metrics."""
        return show(self.pattern)

    @property
    def operation_rules(self) -> tuple[OperationRule, ...]:
        return (self.model_api,) if self.model_api else self.protocols

    @property
    def limits_requests(self) -> bool:
        return bool(self.methods or self.paths or self.protocols or self.model_api)

    @property
    def filters_requests(self) -> bool:
        return self.limits_requests or bool(self.credentials)

    @property
    def restricted(self) -> bool:
        return self.filters_requests or self.upload_limit is not None or self.rate_limit is not None

    @property
    def decrypts(self) -> bool:
        return self.inspect or self.for_login or self.filters_requests


class ApprovedRule(Rule):
    """A person's approval under --ask, which counts like an entry."""

    __slots__ = ()

    @property
    def label(self) -> str:
        return "approval"


@dataclass(frozen=True, slots=True)
class DenyRule:
    """A `deny` entry. A name covers its subdomains too; no ports means every port."""

    pattern: Pattern
    place: Place = field(compare=False)
    ports: frozenset[int] | None = None
    note: str | None = field(default=None, compare=False)
    # With either, it refuses only the requests that match, and the host is decrypted.
    methods: frozenset[str] | None = None
    paths: PathSet | None = None

    @property
    def decrypts(self) -> bool:
        return bool(self.methods or self.paths)

    @property
    def label(self) -> str:
        return f"deny {show(self.pattern)}"
