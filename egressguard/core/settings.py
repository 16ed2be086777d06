"""The settings that the gate and the proxy obey. `config/settings.py` reads them from flags and variables."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from egressguard.core.policy.hosts import Address, Host, authority
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.patterns import Pattern


@dataclass(frozen=True, slots=True)
class Limits:
    head_size: int = 64 * 1024
    head_timeout: float = 10
    body_size: int = 32 * 1024 * 1024
    work_time: float = 1
    connections: int = 16_384
    client_connections: int = 12_288
    dns_timeout: float = 10
    connect_timeout: float = 10
    idle_timeout: float = 1800
    drain_timeout: float = 5
    handover_timeout: float = 3600
    ask_timeout: float = 60


@dataclass(frozen=True, slots=True)
class Parent:
    """The upstream proxy."""

    host: Host
    port: int
    # user:password
    login: bytes | None = field(repr=False)
    resolves: bool = False

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + b64encode(self.login))] if self.login else []

    @property
    def secrets(self) -> list[bytes]:
        """The forms in which its password can turn up: alone, in the login, and as it is sent."""
        if not self.login:
            return []
        password = self.login.partition(b":")[2]
        return list(filter(None, (password, self.login, b64encode(self.login), self.headers[0][1])))

    def __str__(self) -> str:
        return authority(self.host, self.port)


class Upstream:
    """Which connections go through the parent proxy."""

    def __init__(self, parent: Parent | None = None, direct: Iterable[Pattern] = ()) -> None:
        self._parent = parent
        self._direct = HostIndex(dict.fromkeys(direct, True))

    def parent_resolves(self, name: Host) -> bool:
        return self._parent is not None and self._parent.resolves and not self._direct.covering(name)

    def parent_for(self, host: Host, addresses: Sequence[Address]) -> Parent | None:
        """None if the host, or every one of its addresses, is to be reached directly."""
        if not self._parent or self._direct.covering(host):
            return None
        return None if addresses and all(map(self._direct.covering, addresses)) else self._parent
