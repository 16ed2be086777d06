"""What a client asked for, and the exceptions that refuse it."""

from collections.abc import Callable
from random import getrandbits
from typing import Any, Final, NamedTuple

from egressguard.core.policy.identity import Identity, Source
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Request
from egressguard.core.policy.signers import Verified


class Refusal(Exception):
    """Any refusal. `detail` is shown to the client and logged. `advice` replaces the usual advice."""

    def __init__(
        self, reason: Reason, detail: str | None = None, status: int | None = None, advice: str | None = None
    ) -> None:
        self.reason = reason
        self.detail = detail
        self.status = status or reason.status
        self.advice = advice
        # In seconds, where that is known.
        self.retry_after: int | None = None


class RawBytes(Refusal):
    """A tunnel holds what only `protocol: tcp` allows. Its record says so in the field `protocol`."""

    def __init__(self) -> None:
        super().__init__(Reason.PROTOCOL_NOT_ALLOWED, "the tunnel holds neither TLS nor HTTP/1")


class ParentFailed(Refusal):
    """The parent proxy gave no usable answer. The metrics count these apart from origins that are down."""


class TokenRefused(Refusal):
    """A signed token that does not count."""

    def __init__(self, detail: str, identity: Identity | None = None) -> None:
        super().__init__(Reason.CLIENT_NOT_ALLOWED, detail)
        # Whose token it is. That is known only if the signature is good.
        self.identity = identity


class Unused(Refusal):
    """The client closed a decrypted connection before its first request, and gave no reason."""

    def __init__(self) -> None:
        detail = "the client closed without a request; it may not trust the guard's CA"
        super().__init__(Reason.CLIENT_TLS_FAILURE, detail)


def invalid(detail: str, status: int = 400) -> Refusal:
    return Refusal(Reason.INVALID_REQUEST, detail, status)


def too_slow() -> Refusal:
    return invalid("it was not complete within head_timeout", 408)


def too_large() -> Refusal:
    return invalid("it is larger than head_size", 431)


class Reply(NamedTuple):
    """A refusal in the form of the protocol that the client speaks over HTTP."""

    status: int
    content_type: str
    body: bytes


class Caller:
    """One connection from a sandbox."""

    __slots__ = ("fd", "may_use_credentials", "peer", "source")

    def __init__(self, source: Source, peer: str) -> None:
        self.source: Final = source
        self.peer: Final = peer
        # Its socket. Under --ask, a request that is held must notice that the client has left.
        self.fd: int | None = None
        # Set on the default listener, which other users of the machine can reach.
        self.may_use_credentials: Callable[[], bool] | None = None


class Sandbox(NamedTuple):
    """The callers that we cannot tell apart. They share their questions and approvals."""

    client: str
    source: Source
    # From its signed token.
    name: str | None = None


class Attempt:
    """One tunnel or HTTP request that a client asks for. None of it is trusted.

    The readers in this package fill it in as they go, so that the record of a malformed request still has
    whatever could be read.
    """

    def __init__(self, caller: Caller, record_id: str | None = None) -> None:
        self.caller = caller
        self.id: str = record_id or getrandbits(64).to_bytes(8).hex()
        self.token: bytes | None = None
        self.method: str | None = None
        # The host as the client spelled it.
        self.asked: str | None = None
        # The path with its query. The query is never logged.
        self.target = b""
        self.request: Request | None = None
        self.http_version: str | None = None
        # The number of its HTTP/2 stream.
        self.stream: int | None = None
        self.in_tunnel = False
        # It came inside TLS that the guard ended.
        self.decrypted = False
        self.wants_json = False
        # A size, or UNKNOWN_SIZE.
        self.body_size = 0
        # A refusal that the gate raises only if the host itself is allowed. Otherwise a forged Host header
        # could keep the real destination's refusal out of the log.
        self.deferred_refusal: Refusal | None = None
        # Formats a refusal for a client of git, GraphQL, MCP or a model API, given its message and fields.
        self.format_refusal: Callable[[str, dict[str, object]], Reply | None] | None = None
        # On a request that the guard makes itself, the id of the download whose date it asks for.
        self.needed_by: str | None = None
        # Set by the gate: the sandbox that a verified token names, and the rate limits that counted this.
        self.sandbox: str | None = None
        self.counted: tuple[str, ...] = ()
        # Also set by the gate: whether it comes from `run --verify`, and what that found in its sandbox.
        self.is_probe = False
        self.verified: Verified | None = None
        # Set by the recorder: the latest decision record.
        self.record: dict[str, Any] | None = None
        # Also set by the recorder: it was let through in a flood, and counted in a record with others.
        self.is_repeat = False

    def sandbox_as(self, client: str) -> Sandbox:
        return Sandbox(client, self.caller.source, self.sandbox)

    def nested(self, *, decrypted: bool) -> "Attempt":
        """A request inside this tunnel. It has the tunnel's id, token and destination."""
        inner = Attempt(self.caller, self.id)
        inner.token, inner.asked, inner.request = self.token, self.asked, self.request
        inner.in_tunnel, inner.decrypted = True, decrypted
        return inner


class RecordedRefusal(Refusal):
    """A refusal that is in the log. A client is told of no other kind."""

    def __init__(self, attempt: Attempt, refusal: Refusal) -> None:
        super().__init__(refusal.reason, refusal.detail, refusal.status, refusal.advice)
        self.attempt = attempt
        self.retry_after = refusal.retry_after
