"""What a refused client is told. It learns no resolved address and no rule."""

import json
from functools import lru_cache

from egressguard.gate.passage import ID_LENGTH, Refusal
from egressguard.policy.hosts import Host, authority
from egressguard.policy.reasons import Decision, Reason
from egressguard.policy.text import printable

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"

_ID = "\0" * ID_LENGTH
_POLICY = "This is the sandbox's egress policy, not a network fault: retrying will not help."
_FAULT = "This is a failure to reach the host, not a refusal by the egress policy. A retry may help."
_CLOSED = "The guard refuses what it cannot judge and record. Try again later."
_ASK = f"{_POLICY} If you need it, ask your operator to"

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
    Reason.UPLOAD_LIMIT_EXCEEDED: (
        "this would pass the egress policy's upload limit for {}",
        "http_request_denied",
        "This is the sandbox's egress policy: retrying now will not help. The budget comes back over time. "
        "If you need more, ask your operator to raise `upload_limit` for {}.",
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
        "Send a valid HTTP/1 request.",
    ),
    Reason.TOO_MANY_CONNECTIONS: (
        "the guard has too many connections",
        "connection_limit_reached",
        "Close some connections and try again.",
    ),
    Reason.LOG_UNAVAILABLE: ("the guard cannot write its log", "proxy_internal_error", _CLOSED),
    Reason.INTERNAL_ERROR: ("the guard failed", "proxy_internal_error", _CLOSED),
    Reason.DNS_FAILURE: ("{} could not be looked up", "dns_error", _FAULT),
    Reason.CONNECT_FAILURE: ("{} could not be reached", "destination_unavailable", _FAULT),
    Reason.UPSTREAM_TLS_FAILURE: ("TLS to {} could not be verified", "tls_certificate_error", _FAULT),
    Reason.CLIENT_TLS_FAILURE: ("TLS with the client failed", "tls_protocol_error", _FAULT),
}


def http_refusal(refusal: Refusal) -> bytes:
    request = refusal.request
    host, port, push = (
        (request.host, request.port, request.opens_git_push) if request else (None, None, False)
    )
    parts = _around_the_id(
        refusal.reason, refusal.status, refusal.detail, refusal.method, refusal.wants_json, host, port, push
    )
    return refusal.id.encode().join(parts)


@lru_cache(maxsize=256)
def _around_the_id(
    reason: Reason,
    status: int,
    detail: str | None,
    method: str | None,
    wants_json: bool,
    host: Host | None,
    port: int | None,
    git_push: bool,
) -> list[bytes]:
    """Most clients print only the status line of a refused CONNECT, so the reason and host stand there."""
    # Only text that the host and method readers have passed goes in, so nothing here can split a header.
    target = "the host" if host is None else authority(host, port)
    template, error, advice = _TEXTS[reason]
    if git_push and reason in (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED):
        template, advice = "the egress policy does not allow this git push to {}", f"{_ASK} allow it."
    summary = template.format(target, method=method)
    advice = advice.format(target, method=method)
    if detail:
        summary += f" ({printable(detail).encode('ascii', 'backslashreplace').decode()})"

    if wants_json:
        fields = {
            "reason": reason,
            "host": host and str(host),
            "port": port,
            "message": summary,
            "advice": advice,
        }
        kind, body = "application/json", f'{json.dumps(fields)[:-1]}, "id": "{_ID}"}}\n'
    else:
        kind, body = "text/plain; charset=utf-8", f"{reason}: {summary}\n{advice}\nRecord: {_ID}\n"
    denial = f"X-Deny-Reason: {reason}\r\n" if reason.decision is Decision.DENY else ""
    challenge = 'Proxy-Authenticate: Basic realm="egressguard"\r\n' if status == 407 else ""
    text = (
        f"HTTP/1.1 {status} {reason}: {summary}\r\n"
        f"{denial}{challenge}"
        f"X-Egressguard-Id: {_ID}\r\n"
        f"Proxy-Status: egressguard; error={error}\r\n"
        f"Content-Type: {kind}\r\n"
        f"Content-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
        f"{'' if method == 'HEAD' else body}"
    )
    return text.encode("ascii").split(_ID.encode())
