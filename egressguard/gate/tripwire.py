"""The policy's `secrets`: which of them may not go to a host, and keeping them out of the log."""

import asyncio
from functools import lru_cache

from egressguard.audit.record import Record
from egressguard.config.secret_store import SecretStore
from egressguard.policy.hosts import Host
from egressguard.policy.index import HostIndex
from egressguard.policy.patterns import Pattern
from egressguard.policy.reasons import Reason
from egressguard.policy.secrets import SHORTEST, Secret
from egressguard.protocols.attempt import Refusal
from egressguard.protocols.secrets import SecretSet

# The fields of a record that a client chooses.
_NAMES = ("asked", "host")
_TEXTS = ("method", "path", "detail")


class Tripwire:
    """For one policy."""

    def __init__(self, secrets: tuple[Secret, ...], store: SecretStore) -> None:
        self._secrets = secrets
        self._store = store
        self._commands = {secret.source for secret in secrets if secret.source.from_command}
        exempt: dict[Pattern, list[int]] = {}
        for number, secret in enumerate(secrets):
            for pattern in secret.exceptions:
                exempt.setdefault(pattern, []).append(number)
        self._exempt = HostIndex(exempt)
        self._values: list[tuple[bytes, ...]] = []
        self._without = lru_cache(maxsize=64)(self._build)

    async def watched_at(self, host: Host) -> SecretSet:
        """The secrets that may not go to `host`, as they are now. Raises Refusal if one cannot be read."""
        if self._commands:
            await asyncio.gather(*map(self._store.run_once, self._commands))
            self._commands = set()
        self._refresh()
        for secret, values in zip(self._secrets, self._values, strict=True):
            if not (values or secret.of_credential):
                raise Refusal(Reason.INTERNAL_ERROR, "one of the policy's secrets cannot be read")
        return self._without(frozenset(number for each in self._exempt.covering(host) for number in each))

    async def check_name(self, host: Host) -> None:
        """Raises Refusal."""
        if source := (await self.watched_at(host)).find_in_name(str(host)):
            raise Refusal(Reason.SECRET_IN_REQUEST, source)

    def redact(self, record: Record) -> None:
        """Whatever the decision, and also at a host that the secret may go to."""
        if not self._values:
            self._refresh()
        secrets = self._without(frozenset())
        for field in (*_NAMES, *_TEXTS):
            text = record.get(field)
            if text and (
                secrets.find(text.encode(errors="replace"))
                or (field in _NAMES and secrets.find_in_name(text))
            ):
                record[field] = None

    def _refresh(self) -> None:
        values = [self._store.known(each.source, for_header=each.of_credential) for each in self._secrets]
        if values != self._values:
            self._values = values
            self._without.cache_clear()

    def _build(self, exempt: frozenset[int]) -> SecretSet:
        # By value, because one token is often the credential of several hosts.
        allowed = {value for number in exempt for value in self._values[number]}
        return SecretSet(
            (str(secret.source), value)
            for secret, values in zip(self._secrets, self._values, strict=True)
            for value in values
            if len(value) >= SHORTEST and value not in allowed
        )
