"""What all the connections that are looked into share."""

from collections.abc import Callable

from egressguard.core.net.pacing import pacer_of
from egressguard.core.net.quota import Quota
from egressguard.core.settings import Limits
from egressguard.decrypt.logins.store import LoginStore
from egressguard.decrypt.packages.dates import KnownDates
from egressguard.decrypt.secrets.store import SecretStore
from egressguard.decrypt.secrets.tripwire import Tripwire
from egressguard.decrypt.work import ParserSlots, Work

_MIB = 1024 * 1024


class Resources:
    def __init__(self, limits: Limits, secrets: SecretStore, logins: LoginStore) -> None:
        self.limits = limits
        self.secrets = secrets
        self.logins = logins
        # Only while the policy has a `secrets` key.
        self.tripwire: Tripwire | None = None
        # HTTP/2 streams, and what their windows have grown by.
        self.streams = Quota(2048)
        self.windows = Quota(64 * _MIB)
        # Bodies that are held to be judged. Each counts twice: as it was sent, and decoded.
        self.bodies = Quota(max(4 * limits.body_size, 16 * _MIB))
        self.dates = KnownDates()
        self._parser_slots = ParserSlots()

    def work_for(
        self, account: str, too_much: Callable[[], Exception], check: Callable[[Work], None] | None = None
    ) -> Work:
        return Work(self.limits.work_time, pacer_of(account), self._parser_slots, too_much, check)
