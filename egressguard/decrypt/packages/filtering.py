"""Reading a package's index on its way to the client: its dates are kept, and refused releases are hidden.

All of it runs through the response's `Work`, and what is held counts against the client's share of memory.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from egressguard.core.grant import Grant
from egressguard.core.policy.ecosystems import Package
from egressguard.core.policy.model import Policy
from egressguard.core.policy.packages import UNDATED, PackageRule, objection, package_rules
from egressguard.core.policy.reasons import Reason
from egressguard.core.proxy.channel import Body, Client
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.messages import UNKNOWN_SIZE, UNTIL_CLOSE, RequestHead, ResponseHead, folded
from egressguard.core.wire.refusals import costly_response, lasting
from egressguard.decrypt.bodies import Allowance, GeneratedBody
from egressguard.decrypt.codings import BadCoding, Decoder, decoder_for_all
from egressguard.decrypt.operations.reader import Unreadable
from egressguard.decrypt.packages.cargo import CargoIndex
from egressguard.decrypt.packages.dates import IndexKey
from egressguard.decrypt.packages.indexes import Document, Index
from egressguard.decrypt.packages.lookup import DateLookup, index_url, only_reports
from egressguard.decrypt.packages.npm import NpmIndex
from egressguard.decrypt.packages.pypi import PythonIndex
from egressguard.decrypt.resources import Resources

INDEXES: dict[str, type[Index]] = {each.ecosystem.kind: each for each in (PythonIndex, NpmIndex, CargoIndex)}
# A release comes of age while the registry's document stays the same. So the whole of it is always fetched,
# and the client gets nothing with which to ask whether it has changed.
_NOT_ASKED = frozenset(b"accept accept-encoding if-none-match if-modified-since if-range range".split())
_NOT_PASSED_ON = frozenset(
    b"""content-length content-encoding etag last-modified accept-ranges
    digest content-digest repr-digest content-md5""".split()
)


def index_filtering(
    resources: Resources, policy: Policy, grant: Grant, client: Client, outgoing: RequestHead
) -> "IndexFiltering | None":
    """None unless the request is for an index that may have something to hide."""
    request, rules = grant.request, package_rules(grant.verdict.read_for)
    package = request.package
    if not (package and package.name) or package.version or request.method not in ("GET", "HEAD"):
        return None
    lookup = client if isinstance(client, DateLookup) else None
    hides = any(rule.needs_date(package.name) or rule.denied_versions(package.name) for rule in rules)
    if not (rules and (lookup or (hides and not only_reports(policy, grant.identity, request)))):
        return None
    index = IndexKey(grant.account, index_url(rules[0], request, package))
    return IndexFiltering(resources, rules, package.name, index, lookup, outgoing)


class IndexFiltering:
    def __init__(
        self,
        resources: Resources,
        rules: Sequence[PackageRule],
        name: str,
        key: IndexKey,
        lookup: DateLookup | None,
        outgoing: RequestHead,
    ) -> None:
        """It makes `outgoing` ask for the form of the index that has the dates."""
        self._known = resources.dates
        self._rules = rules
        self._name = name
        self._key = key
        self._lookup = lookup
        self._kind = INDEXES[rules[0].ecosystem.kind]
        self._accepted = b",".join(outgoing.tokens(b"accept"))
        self._work = resources.work_for(key.account, costly_response)
        self._held = Allowance(resources.bodies.share(key.account))
        kept = [header for header in outgoing.headers if folded(header[0]) not in _NOT_ASKED]
        outgoing.set_headers([*kept, (b"Accept", self._kind.accept), (b"Accept-Encoding", b"gzip")])

    async def apply(self, request: RequestHead, head: ResponseHead, body: Body) -> tuple[ResponseHead, Body]:
        """Raises Refusal."""
        if not 200 <= head.status < 300:
            return head, body
        kept = [header for header in head.headers if folded(header[0]) not in _NOT_PASSED_ON]
        shown = ResponseHead(head.version, kept, head.status, head.phrase)
        if head.has_no_body(request.method):
            return shown, body
        try:
            index = self._kind(self._name, await self._receive(head, body), head.media_type, self._accepted)
            await self._work.run(index.read)
        except (BadCoding, Unreadable) as error:
            advice = lasting("Ask your operator to check `kind` and `path` under `packages`.")
            raise Refusal(Reason.CONNECT_FAILURE, str(error), advice=advice) from None
        self._known.keep(self._key, index.dates)
        if self._lookup:
            self._lookup.dates = index.dates
            return shown, Body()

        # With every release hidden, a client would say only that it found none.
        if set(index.dates.values()) == {UNDATED} and any(
            each.needs_date(self._name) for each in self._rules
        ):
            detail = f"the index has no release dates for {self._name}, which min_age and as_of need"
            raise Refusal(Reason.OPERATION_NOT_ALLOWED, detail)
        if index.media_type:
            shown.drop(b"content-type")
            shown.set_headers([*shown.headers, (b"Content-Type", index.media_type)])
        size = UNTIL_CLOSE if request.version == "1.0" else UNKNOWN_SIZE
        return shown, GeneratedBody(self._written(index), size, self._work)

    async def _receive(self, head: ResponseHead, body: Body) -> Document:
        document = Document(self._held.add)
        decoder = decoder_for_all(head.codings, self._held.add) if head.codings else Decoder()

        def add(chunk: bytes) -> None:
            for piece in decoder.feed(chunk):
                document.add(piece)

        while chunk := await body.read():
            self._work.earn(len(chunk))
            await self._work.run(partial(add, chunk))
        if not decoder.finished:
            raise BadCoding("the compressed index is cut short")
        return document

    def _written(self, index: Index) -> Iterator[bytes]:
        now = time.time()

        def why_hidden(release: Package, released: float) -> str | None:
            return objection(self._rules, release, released, now)

        yield from index.written(why_hidden)

    def close(self) -> None:
        self._work.close()
        self._held.resize(0)
