"""The policy's `secrets`: which of them may not go to a host, and keeping them out of the log."""

import asyncio
from collections.abc import Iterator

from egressguard.core.policy.hosts import Host
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.patterns import Pattern
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.secrets import SHORTEST, Secret, Source
from egressguard.core.policy.text import MASKED, SHORTENED
from egressguard.core.settings import Parent
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.decrypt.secrets.search import SecretSet
from egressguard.decrypt.secrets.store import SecretStore
from egressguard.log.record import LONGEST_PATH, Record

# The fields of a record that a client chooses.
_NAMES = ("asked", "host")
_TEXTS = ("method", "path", "detail")
# For this long after a policy loads, requests wait for the first output of its commands. A slower command
# holds up only the requests that need its credential, and its secret is watched for once it is known.
_COMMAND_PATIENCE_SECONDS = 0.5


class Tripwire:
    """For one policy. It must be made inside the running loop."""

    def __init__(self, secrets: tuple[Secret, ...], store: SecretStore, parent: Parent | None) -> None:
        self._store = store
        # Each source, with whether it may be missing. A missing credential refuses only its own host.
        self._sources: dict[Source, bool] = {}
        exempt: dict[Pattern, list[Source]] = {}
        for secret in secrets:
            self._sources[secret.source] = secret.of_credential and self._sources.get(secret.source, True)
            for pattern in secret.exceptions:
                exempt.setdefault(pattern, []).append(secret.source)
        self._exempt = HostIndex(exempt)
        self._login = [("the upstream proxy's login", each) for each in (parent.secrets if parent else ())]
        self._values: list[tuple[bytes, ...]] | None = None
        self._all = SecretSet(())
        self._unreadable = False
        runs = [asyncio.create_task(store.run_once(each)) for each in self._sources if each.is_slow]
        self._commands = (
            asyncio.create_task(asyncio.wait(runs, timeout=_COMMAND_PATIENCE_SECONDS)) if runs else None
        )

    async def check_name(self, host: Host) -> None:
        """Each request begins here, so this also reads the secrets afresh. Raises Refusal."""
        if self._commands and not self._commands.done():
            await asyncio.wait([self._commands])
        self._refresh()
        if source := self.watched_at(host).find_in_name(str(host)):
            raise Refusal(Reason.SECRET_IN_REQUEST, source)

    def watched_at(self, host: Host) -> SecretSet:
        """The secrets that may not go to `host`. Raises Refusal if one cannot be read."""
        if self._values is None:
            self._refresh()
        if self._unreadable:
            raise Refusal(Reason.INTERNAL_ERROR, "one of the policy's secrets cannot be read")
        # By value, because one token is often the credential of several hosts.
        allowed = {
            value
            for sources in self._exempt.covering(host)
            for source in sources
            for value in self._store.known(source, for_header=self._sources[source])
        }
        return self._all.without(allowed) if allowed else self._all

    def all_secrets(self) -> SecretSet:
        """For what is shown or saved, which leaves out a secret even at a host that it may go to."""
        self._refresh()
        return self._all

    def redact(self, record: Record, attempt: Attempt | None = None) -> None:
        """Whatever the decision, and also at a host that the secret may go to."""
        if self._values is None:
            self._refresh()
        for field in (*_NAMES, *_TEXTS):
            if record.get(field) and self._holds_secret(field, record[field]):
                record[field] = None
        for field, whole in self._uncut(attempt) if attempt else ():
            if record[field] and self._holds_secret(field, whole):
                record[field] = None
        if "package" in record and not record["path"]:
            # These come from the path, perhaps in another spelling, in which its secret would not be found.
            record.update(package=None, package_version=None, detail=None)
        if SHORTENED in (detail := record.get("detail") or ""):
            # The end of the quotation is gone, so we cannot tell whether it was cut inside a secret.
            record["detail"] = detail.partition("'")[0] + MASKED

    def _uncut(self, attempt: Attempt) -> Iterator[tuple[str, str]]:
        """What fields were cut from. A secret that straddles a cut is not found in the part that is left."""
        request, most = attempt.request, LONGEST_PATH + self._all.reach
        if attempt.asked and not (request and attempt.asked == request.host):
            yield "asked", attempt.asked[:most]
        if request and request.path:
            path, mark, query = attempt.target[:most].decode(errors="replace").partition("?")
            # A secret may hold a question mark. One that is wholly in the query leaves the path as it is.
            whole = path + mark + query if query and not self._holds_secret("path", query) else path
            yield "path", whole
            if not self._holds_secret("path", whole):
                # With a slash in it, a secret can be written as a host and a path.
                yield from ((field, f"{attempt.asked}{whole}") for field in (*_NAMES, "path"))

    def _holds_secret(self, field: str, text: str) -> bool:
        found = self._all.find(text.encode(errors="replace"))
        return bool(found or (field in _NAMES and self._all.find_in_name(text)))

    def _refresh(self) -> None:
        values = [self._store.known(each, for_header=optional) for each, optional in self._sources.items()]
        if values != self._values:
            known = dict(zip(self._sources, values, strict=True))
            named = [(str(source), value) for source in known for value in known[source]]
            self._all = SecretSet(each for each in named + self._login if len(each[1]) >= SHORTEST)
            self._unreadable = not all(known[each] or optional for each, optional in self._sources.items())
            self._values = values
