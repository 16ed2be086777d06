"""The policy's `logins`: where OAuth tokens are handed out, and where they may be used."""

from dataclasses import dataclass, field
from typing import NamedTuple

from egressguard.core.policy.hosts import Host, authority
from egressguard.core.policy.problems import Place

type Service = tuple[Host, int]


class Url(NamedTuple):
    """An https URL without a query."""

    host: Host
    port: int
    path: str

    def __str__(self) -> str:
        return f"https://{authority(self.host, None if self.port == 443 else self.port)}{self.path}"


@dataclass(frozen=True, slots=True)
class Login:
    name: str
    place: Place = field(compare=False)
    token_url: Url
    revoke_url: Url | None
    # Where the access token may be sent.
    hosts: tuple[Service, ...]

    @property
    def services(self) -> set[Service]:
        """All that the guard must decrypt for this login."""
        return {*self.hosts, *((url.host, url.port) for url in (self.token_url, self.revoke_url) if url)}
