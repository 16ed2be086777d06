"""This package's part in an exchange: inspect the request, add a credential and filter the response."""

import logging
from functools import partial
from typing import Protocol

from egressguard.core.grant import Transfer
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.rules import Credential
from egressguard.core.proxy.channel import Body, Client, Origin
from egressguard.core.proxy.context import Context
from egressguard.core.wire.attempt import Attempt, Refusal, invalid
from egressguard.core.wire.messages import RequestHead, ResponseHead
from egressguard.decrypt.bodies import Allowance, HeldBody
from egressguard.decrypt.filtering import ResponseFiltering, filtering_for
from egressguard.decrypt.inspection import RequestInspection
from egressguard.decrypt.logins.exchange import LoginExchange, logins_at
from egressguard.decrypt.resources import Resources
from egressguard.decrypt.secrets.reading import MissingSecret
from egressguard.decrypt.secrets.sending import add_credentials, secrets_sent

logger = logging.getLogger(__name__)


class IndexFilter(Protocol):
    """From `decrypt/packages`, which only a policy with `packages` loads."""

    async def apply(
        self, request: RequestHead, head: ResponseHead, body: Body
    ) -> tuple[ResponseHead, Body]: ...

    def close(self) -> None: ...


class ExchangeHooks:
    def __init__(
        self,
        context: Context,
        resources: Resources,
        client: Client,
        attempt: Attempt,
        tunnel: Transfer | None,
    ) -> None:
        self._context = context
        self._gate = context.gate
        self._resources = resources
        self._client = client
        self._attempt = attempt
        self._tunnel = tunnel
        # The request's, and one more if an addon changes the request.
        self._inspections: list[RequestInspection] = []
        self._filtering: ResponseFiltering | None = None
        self._index: IndexFilter | None = None
        self._login: LoginExchange | None = None
        self._allowance: Allowance | None = None

    def inspection(self, head: RequestHead, body: Body) -> RequestInspection | None:
        gate = self._gate
        # Under --ask, a reload may add `secrets` while the request waits.
        if not (self._resources.tripwire or gate.policy.reads_requests or gate.features.questions):
            return None
        self._inspections.append(
            RequestInspection(
                self._context, self._resources, self._client, self._attempt, self._tunnel, head, body
            )
        )
        return self._inspections[-1]

    async def outgoing(self, transfer: Transfer, origin: Origin, head: RequestHead, body: Body) -> Body:
        sent: set[bytes] = set()
        if self._gate.policy.logins and (
            logins := logins_at(self._gate.policy.logins, transfer.grant.request)
        ):
            self._login = LoginExchange(self._resources, logins, transfer.grant, origin.verified)
            body = await self._login.outgoing(head, body, partial(self._read_body, transfer, head, body))
            sent |= self._login.secrets
        if transfer.grant.rule and (credentials := transfer.grant.rule.credentials):
            secrets = await self._secrets(credentials, transfer, origin)
            read_body = partial(self._read_body, transfer, head, body, self._resources.limits.body_size)
            body = await add_credentials(secrets, head, body, read_body)
            sent |= secrets_sent(secrets, head)
        if transfer.grant.request.package:
            from egressguard.decrypt.packages.filtering import index_filtering

            self._index = index_filtering(
                self._resources, self._gate.policy, transfer.grant, self._client, head
            )
        lists_tools = bool(self._inspections) and self._inspections[-1].may_list_tools
        asks = self._gate.features.questions is not None
        self._filtering = filtering_for(
            self._resources, self._gate.policy, transfer.grant, head, sent, lists_tools, asks
        )
        return body

    @property
    def outlives_client(self) -> bool:
        return self._login is not None and self._login.is_refresh

    async def _read_body(self, transfer: Transfer, head: RequestHead, body: Body, most: int) -> bytes:
        """All of a request's body, for a credential that depends on it."""
        if head.tokens(b"expect") == [b"100-continue"] and body.size and head.version != "1.0":
            await self._client.send(ResponseHead(head.version, [], 100, b"Continue"), Body())
        head.drop(b"expect")
        self._allowance = self._allowance or Allowance(self._resources.bodies.share(transfer.grant.account))
        held = HeldBody(body, self._allowance)
        while await held.hold():
            if len(held.held) > most:
                raise invalid(f"its body must be read whole, and is longer than {most:,} bytes", 413)
        return bytes(held.held)

    async def _secrets(
        self, credentials: tuple[Credential, ...], transfer: Transfer, origin: Origin
    ) -> dict[Credential, bytes]:
        # The decision has already checked this. For a secret, we check it again.
        if not (transfer.grant.request.secure and origin.verified):
            raise Refusal(Reason.INTERNAL_ERROR, "a credential goes only over verified TLS")
        try:
            secrets = {each: await self._resources.secrets.current(each.source) for each in credentials}
        except MissingSecret as error:
            logger.error("the secret for %s is missing: %s", transfer.grant.request.host, error)
            raise Refusal(Reason.INTERNAL_ERROR, "the secret for this host is missing") from None
        # A command takes time, in which a reload can take the credential away and leave the entry.
        rule = transfer.grant.rule
        if not rule or rule.credentials != credentials:
            raise Refusal(Reason.INTERNAL_ERROR, "the policy's credential for this host has just changed")
        return secrets

    async def response(
        self, request: RequestHead, head: ResponseHead, body: Body
    ) -> tuple[ResponseHead, Body]:
        if self._login:
            body = await self._login.response(head, body)
            if self._filtering:
                self._filtering.mask_too(self._login.secrets)
        if self._filtering:
            head, body = await self._filtering.apply(request, head, body)
        return await self._index.apply(request, head, body) if self._index else (head, body)

    async def refused(self, refusal: Refusal) -> None:
        if self._inspections:
            await self._inspections[-1].refused(refusal)

    def close(self) -> None:
        for inspection in self._inspections:
            inspection.close()
        if self._filtering:
            self._filtering.close()
        if self._index:
            self._index.close()
        if self._login:
            self._login.close()
        if self._allowance:
            self._allowance.resize(0)
