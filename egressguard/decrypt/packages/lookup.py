"""Finding the date of a release that a client wants to download, as from a lock file.

If the date is not known, the guard asks the index. That request is an ordinary exchange in the client's name:
the gate judges and records it, and it gets the entry's credential.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from egressguard.core.net.stream import Disconnected
from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.ecosystems import Package
from egressguard.core.policy.hosts import authority
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.model import Policy
from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.packages import UNDATED, PackageRule
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Request
from egressguard.core.proxy.channel import Body
from egressguard.core.proxy.context import Context
from egressguard.core.proxy.exchange import Exchange
from egressguard.core.proxy.origins import OriginPool
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.core.wire.messages import RequestHead, ResponseHead
from egressguard.decrypt.packages.dates import Dates, IndexKey, KnownDates
from egressguard.decrypt.packages.indexes import date_key

_NO_SUCH_PACKAGE = (404, 410, 451)


class DateLookup:
    """Stands in the client's place in the guard's own request."""

    def __init__(self) -> None:
        self.status = 0
        # Set by the filter that reads the response.
        self.dates: Dates = {}

    def body(self, size: int) -> Body:
        return Body()

    async def send(self, head: ResponseHead, body: Body) -> None:
        self.status = head.status

    def when_closed(self, callback: Callable[[bool], None]) -> None:
        """It ends with the download that waits for it."""


async def release_date(
    context: Context,
    known: KnownDates,
    identity: Identity,
    download: Attempt,
    head: RequestHead,
    rules: Sequence[PackageRule],
) -> float:
    """UNDATED if no index gives one. Raises Refusal if an index cannot be read."""
    request = download.request
    # The guard's own request never leads to another.
    if download.needed_by or not (request and (package := request.package)):
        return UNDATED
    key, found = date_key(rules[0].ecosystem, package), []
    urls = {index_url(rule, request, package) for rule in rules if rule.needs_date(package.name)}
    # A login that the client has for the files may be shown only to the host that it was sent to.
    logins = [] if any(rule.index_at for rule in rules) else head.fields.get(b"authorization", [])
    for index in (IndexKey(identity.account, url) for url in sorted(urls)):
        async with known.lock(index):
            if (dates := known.of(index)).get(key, UNDATED) == UNDATED:
                try:
                    async with known.slots(identity.account):
                        dates = await _ask(context, download, index.url, logins)
                except Refusal:
                    if only_reports(context.gate.policy, identity, request):
                        return UNDATED
                    raise
        if key in dates:
            found.append(dates[key])
    # The file could be that of any registry which lists its name.
    return max(found, default=UNDATED)


def index_url(rule: PackageRule, request: Request, package: Package) -> str:
    host, port = rule.index_at or (request.host, request.port)
    secure = {80: False, 443: True}.get(port, request.secure) if rule.index_at else request.secure
    site = authority(host, None if port == (443 if secure else 80) else port)
    return f"{'https' if secure else 'http'}://{site}{rule.ecosystem.index_path(package.name, rule.path)}"


def only_reports(policy: Policy, identity: Identity, request: Request) -> bool:
    """Whether report mode would let the request pass, whatever it asked for."""
    refused = replace(request, operations=(Operation(Action.UNREADABLE, "anything"),))
    return decide(identity.scope(policy, request), refused, time.time(), Known()).passes


async def _ask(context: Context, download: Attempt, url: str, logins: list[bytes]) -> Dates:
    attempt, lookup = Attempt(download.caller), DateLookup()
    attempt.token, attempt.needed_by = download.token, download.id
    headers = [(b"Host", url.split("/")[2].encode()), (b"User-Agent", b"egressguard")]
    head = RequestHead("1.1", headers + [(b"Authorization", each) for each in logins], "GET", url.encode())
    try:
        with closing(OriginPool(context, None)) as pool:
            await Exchange(context, attempt, lookup, pool.origin_for, None, None).run(head)
    except Refusal as failure:
        # The download needs a record of its own.
        refusal = Refusal(
            failure.reason, _no_date(failure.detail or failure.reason), failure.status, failure.advice
        )
        refusal.retry_after = failure.retry_after
        raise refusal from None
    except Disconnected:
        raise Refusal(Reason.CONNECT_FAILURE, _no_date("it stopped answering")) from None
    if lookup.status >= 300 and lookup.status not in _NO_SUCH_PACKAGE:
        passing = lookup.status >= 500 or lookup.status == 429
        reason = Reason.CONNECT_FAILURE if passing else Reason.OPERATION_NOT_ALLOWED
        raise Refusal(reason, _no_date(f"it answered {lookup.status}"))
    return lookup.dates


def _no_date(cause: str) -> str:
    return f"the index gave no date for this release: {cause}"
