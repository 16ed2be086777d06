"""What a client asked for, and the exception that says no to it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from egressguard.policy.decision import Request
from egressguard.policy.identity import Source
from egressguard.policy.reasons import Reason


class Refusal(Exception):
    """Any no. `detail` is shown to the client and logged; `advice` replaces the reason's usual advice."""

    # In seconds, where that is known.
    retry_after: int | None = None

    def __init__(
        self, reason: Reason, detail: str | None = None, status: int | None = None, advice: str | None = None
    ) -> None:
        self.reason = reason
        self.detail = detail
        self.status = status or reason.status
        self.advice = advice


class RawBytes(Refusal):
    """A tunnel holds what only `protocol: tcp` allows. Its record says so in the field `protocol`."""

    def __init__(self) -> None:
        super().__init__(Reason.PROTOCOL_NOT_ALLOWED, "the tunnel holds neither TLS nor HTTP/1")


class RateLimited(Refusal):
    def __init__(self, seconds: int) -> None:
        super().__init__(Reason.RATE_LIMIT_EXCEEDED, f"try again in {seconds} s")
        self.retry_after = seconds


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


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """One connection from a sandbox."""

    source: Source
    peer: str
    # Its socket, under --ask, where a request that is held must notice that the client has left.
    fd: int | None = None


class Sandbox(NamedTuple):
    """The callers that we cannot tell apart. They share their questions and approvals."""

    client: str
    source: Source
    # From its signed token.
    name: str | None = None


def _new_id() -> str:
    return random.randbytes(8).hex()


@dataclass(slots=True, eq=False)
class Attempt:
    """One tunnel or HTTP request that a client asks for. None of it is trusted.

    The readers in this package fill it in as they go, so that the record of a malformed request still has
    whatever could be read.
    """

    caller: Caller
    id: str = field(default_factory=_new_id)
    token: bytes | None = field(default=None, repr=False)
    method: str | None = None
    # The host as the client spelled it.
    asked: str | None = None
    request: Request | None = None
    http_version: str | None = None
    # The number of its HTTP/2 stream.
    stream: int | None = None
    in_tunnel: bool = False
    # It came inside TLS that the guard ended.
    decrypted: bool = False
    wants_json: bool = False
    # A size, or UNKNOWN_SIZE.
    body_size: int = 0
    # Raised only once the host is known to be allowed, so that a forged Host header cannot keep the real
    # destination out of the log.
    flaw: Refusal | None = None
    # Words a refusal for the client of git, GraphQL, MCP or a model API, given its message and JSON fields.
    word_refusal: Callable[[str, dict[str, object]], Reply | None] | None = None
    # Set by the gate: the sandbox that a verified token names, and the rate limits that have counted this.
    sandbox: str | None = None
    counted: tuple[str, ...] = ()
    # Set by the recorder: the latest decision record.
    record: dict[str, Any] | None = None

    def sandbox_as(self, client: str) -> Sandbox:
        return Sandbox(client, self.caller.source, self.sandbox)

    def nested(self, *, decrypted: bool) -> "Attempt":
        """A request inside this tunnel. It has the tunnel's id, token and destination."""
        return Attempt(
            self.caller,
            self.id,
            self.token,
            asked=self.asked,
            request=self.request,
            in_tunnel=True,
            decrypted=decrypted,
        )


class RecordedRefusal(Refusal):
    """A refusal that is in the log. Only now may the client be told."""

    def __init__(self, attempt: Attempt, refusal: Refusal) -> None:
        super().__init__(refusal.reason, refusal.detail, refusal.status, refusal.advice)
        self.attempt = attempt
        self.retry_after = refusal.retry_after
