"""What a refused client is told. It learns no resolved address and no rule."""

import json
from urllib.parse import quote

from egressguard.core.policy.hosts import authority, is_this_machine
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.text import printable
from egressguard.core.wire.attempt import ParentFailed, RecordedRefusal, Refusal, Reply
from egressguard.core.wire.http1 import write_response_head
from egressguard.core.wire.messages import Headers, ResponseHead

# A fatal access_denied alert.
TLS_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"
_GRPC_PERMISSION_DENIED, _GRPC_UNAVAILABLE = b"7", b"14"

_POLICY = "This is the sandbox's egress policy, not a network fault: retrying will not help."
_FAULT = "This is a failure to reach the host, not a refusal by the egress policy. A retry may help."
_LASTING = "This is not a refusal by the egress policy, but it will happen again: retrying will not help."
_CLOSED = "The guard refuses what it cannot judge and record. Try again later."
_ASK = f"{_POLICY} If you need it, ask your operator to"
# To allow such a host would open a port of the guard's machine, which is rarely what the client meant.
_THIS_MACHINE = (
    f"{_POLICY} Through the proxy, {{}} means the guard's machine and not this sandbox. "
    "To reach a server of your own, connect without the proxy: add its host to NO_PROXY."
)
NEVER_METADATA = f"{_POLICY} This is the cloud's metadata service, which holds the machine's credentials."
UNLISTED = (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED, Reason.ADDRESS_NOT_ALLOWED)

# The summary for the status line, the Proxy-Status error (RFC 9209), and advice for an agent.
_TEXTS = {
    Reason.HOST_NOT_ALLOWED: ("{} is not in the egress policy", "http_request_denied", f"{_ASK} allow {{}}."),
    Reason.PORT_NOT_ALLOWED: (
        "{} is a port that the egress policy does not list",
        "http_request_denied",
        f"{_ASK} allow {{}}.",
    ),
    Reason.ADDRESS_NOT_ALLOWED: (
        "{} leads to no address that the egress policy permits",
        "http_request_denied",
        f"{_ASK} list the addresses of {{}}.",
    ),
    Reason.HOST_MISMATCH: (
        "the request to {} names another host",
        "http_request_denied",
        f"{_POLICY} The Host header must name the host that is connected to.",
    ),
    Reason.SNI_MISMATCH: ("the TLS server name is not {}", "http_request_denied", _POLICY),
    Reason.METHOD_NOT_ALLOWED: (
        "the egress policy does not allow this {method} request to {}",
        "http_request_denied",
        f"{_ASK} allow {{method}} on {{}}. A body on a GET, or a method-override header, is refused too.",
    ),
    Reason.PATH_NOT_ALLOWED: (
        "the egress policy does not allow this path on {}",
        "http_request_denied",
        f"{_ASK} allow this path on {{}}.",
    ),
    Reason.PROTOCOL_NOT_ALLOWED: (
        "the egress policy does not allow this protocol to {}",
        "http_request_denied",
        f"{_POLICY} Use https, or ask your operator for `protocol: tcp` or `websocket: true` on {{}}.",
    ),
    Reason.OPERATION_NOT_ALLOWED: (
        "the egress policy does not allow this operation on {}",
        "http_request_denied",
        f"{_ASK} allow it on {{}}.",
    ),
    Reason.SECRET_IN_REQUEST: (
        "the request holds a secret that may not leave",
        "http_request_denied",
        _POLICY,
    ),
    Reason.UPLOAD_LIMIT_EXCEEDED: (
        "this would pass the egress policy's upload limit for {}",
        "http_request_denied",
        "This is the sandbox's egress policy: retrying now will not help. The budget comes back over time. "
        "If you need more, ask your operator to raise `upload_limit` for {}.",
    ),
    Reason.RATE_LIMIT_EXCEEDED: (
        "this would pass the egress policy's rate limit for {}",
        "http_request_denied",
        "This is the sandbox's egress policy: wait as long as Retry-After says, and make fewer requests. "
        "If you need more, ask your operator to raise `rate_limit`.",
    ),
    Reason.CLIENT_NOT_ALLOWED: (
        "the egress policy does not know this caller",
        "http_request_denied",
        f"{_POLICY} Ask your operator for this sandbox's proxy settings.",
    ),
    Reason.AUTHENTICATION_REQUIRED: (
        "the egress policy needs a token as the proxy password",
        "http_request_denied",
        "Put the token that your operator gave this sandbox in the proxy URL: http://name:TOKEN@host:port.",
    ),
    Reason.INVALID_REQUEST: (
        "the request cannot be read",
        "http_request_error",
        "Send a valid HTTP request.",
    ),
    Reason.TOO_MANY_CONNECTIONS: (
        "the guard has too many connections",
        "connection_limit_reached",
        "Close some connections and try again.",
    ),
    Reason.LOG_UNAVAILABLE: ("the guard cannot write its log", "proxy_internal_error", _CLOSED),
    Reason.STORE_UNAVAILABLE: (
        "the guard cannot reach its store of budgets",
        "proxy_internal_error",
        _CLOSED,
    ),
    Reason.INTERNAL_ERROR: ("the guard failed", "proxy_internal_error", _CLOSED),
    Reason.DNS_FAILURE: ("{} could not be looked up", "dns_error", _FAULT),
    Reason.CONNECT_FAILURE: ("{} could not be reached", "destination_unavailable", _FAULT),
    Reason.UPSTREAM_TLS_FAILURE: ("TLS to {} could not be verified", "tls_certificate_error", _FAULT),
    Reason.CLIENT_TLS_FAILURE: (
        "TLS with the client failed",
        "tls_protocol_error",
        f"{_LASTING} Trust the guard's CA.",
    ),
}


def lasting(remedy: str) -> str:
    """The advice for a failure that no retry will cure."""
    return f"{_LASTING} {remedy}"


def not_own_user() -> Refusal:
    advice = lasting(
        "Run the client as the guard's user. Or ask your operator to share the credential with all who can "
        "connect, by naming the guard's address: --listen for serve, `listen` for egressguard.Guard, or "
        "--listen-host for mitmproxy."
    )
    detail = "this host has a credential, and the caller is not known to be the guard's own user"
    return Refusal(Reason.CLIENT_NOT_ALLOWED, detail, advice=advice)


def unreadable_response(cause: str | None) -> Refusal:
    advice = lasting("If this port does not speak HTTP, ask your operator for `protocol: tcp` on it.")
    return Refusal(Reason.CONNECT_FAILURE, f"its response cannot be read: {cause}", advice=advice)


def costly_response() -> Refusal:
    advice = lasting("If the response is as it should be, ask your operator to raise `work_time`.")
    detail = "its response takes more processor time to read than the limit work_time"
    return Refusal(Reason.CONNECT_FAILURE, detail, advice=advice)


def costly_request() -> Refusal:
    advice = "Retrying will not help. Send it in smaller parts, or without compression."
    return Refusal(
        Reason.INVALID_REQUEST, "it takes more processor time than the limit work_time", 413, advice
    )


def unsearchable(cause: str) -> Refusal:
    advice = "The guard must search each body for secrets. Send it plain, or in gzip, deflate, br or zstd."
    return Refusal(Reason.INVALID_REQUEST, cause, advice=advice)


def parent_refusal(status: int | None) -> Refusal:
    """For a parent proxy that refuses. Retrying can help only after a 408, a 429 or a 5xx."""
    if status is None:
        advice = lasting("Check that --upstream-proxy names an HTTP proxy.")
    elif status == 407:
        advice = lasting("Ask your operator to check the login in --upstream-proxy.")
    elif status < 500 and status not in (408, 429):
        advice = lasting(
            "Ask your operator to allow it in the upstream proxy, to pass it names with --upstream-resolves, "
            "or to go round it with --upstream-direct."
        )
    else:
        advice = None
    # With any other status, the parent works and has only refused or failed to reach this origin.
    kind = ParentFailed if status in (None, 407) else Refusal
    return kind(Reason.CONNECT_FAILURE, f"the upstream proxy answered {status or 'nonsense'}", advice=advice)


def _explain(refusal: RecordedRefusal) -> tuple[str, str]:
    """A summary and advice, in printable ASCII, so that nothing in them can split a header."""
    request, method, reason = refusal.attempt.request, refusal.attempt.method, refusal.reason
    template, _, advice = _TEXTS[reason]
    if request and request.opens_git_push and reason in (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED):
        template, advice = "the egress policy does not allow this git push to {}", f"{_ASK} allow it."
    if request and reason in UNLISTED and is_this_machine(request.host):
        advice = _THIS_MACHINE
    target = authority(request.host, request.port) if request else "the host"
    summary = template.format(target, method=method)
    if refusal.detail:
        summary += f" ({printable(refusal.detail).encode('ascii', 'backslashreplace').decode()})"
    return summary, refusal.advice or advice.format(target, method=method)


def _headers(refusal: RecordedRefusal) -> Headers:
    reason = refusal.reason
    headers = [(b"X-Deny-Reason", reason.encode())] if reason.decision is Decision.DENY else []
    if refusal.status == 407:
        headers.append((b"Proxy-Authenticate", b'Basic realm="egressguard"'))
    if refusal.retry_after:
        headers.append((b"Retry-After", b"%d" % refusal.retry_after))
    headers.append((b"X-Egressguard-Id", refusal.attempt.id.encode()))
    headers.append((b"Proxy-Status", b"egressguard; error=" + _TEXTS[reason][1].encode()))
    return headers


def response(refusal: RecordedRefusal) -> tuple[ResponseHead, bytes]:
    """Most clients print only the status line of a refused CONNECT, so the reason and host stand there."""
    attempt, request, reason = refusal.attempt, refusal.attempt.request, refusal.reason
    summary, advice = _explain(refusal)
    fields: dict[str, object] = {
        "reason": reason,
        "host": str(request.host) if request else None,
        "port": request.port if request else None,
        "message": summary,
        "advice": advice,
        "id": attempt.id,
    }
    text = f"{reason}: {summary}\n{advice}\nRecord: {attempt.id}"
    if attempt.format_refusal and refusal.status == 403 and (worded := attempt.format_refusal(text, fields)):
        reply = worded
    elif attempt.wants_json:
        reply = Reply(refusal.status, "application/json", f"{json.dumps(fields)}\n".encode())
    else:
        reply = Reply(refusal.status, "text/plain; charset=utf-8", f"{text}\n".encode())
    content = [(b"Content-Type", reply.content_type.encode()), (b"Content-Length", b"%d" % len(reply.body))]
    head = ResponseHead("1.1", _headers(refusal) + content, reply.status, f"{reason}: {summary}".encode())
    return head, b"" if attempt.method == "HEAD" else reply.body


def http1_response(refusal: RecordedRefusal) -> bytes:
    head, body = response(refusal)
    return write_response_head(head, closing=True) + body


def grpc_trailers(refusal: RecordedRefusal) -> Headers:
    """gRPC clients ignore a response's status and body, and report these."""
    summary, advice = _explain(refusal)
    status = _GRPC_UNAVAILABLE if refusal.status >= 500 else _GRPC_PERMISSION_DENIED
    message = quote(f"{refusal.reason}: {summary}. {advice}", safe=" :,()'`/")
    return [(b"grpc-status", status), (b"grpc-message", message.encode()), *_headers(refusal)]
