"""Passing headers on. Those meant for one hop are dropped, and the framing is written afresh."""

from typing import Final

from egressguard.core.policy.request import BODILESS_METHODS, METHOD_OVERRIDES, PATH_OVERRIDES
from egressguard.core.policy.rules import Rule
from egressguard.core.wire.messages import LOWER_CASE, Headers, RequestHead, ResponseHead, folded

_ONE_HOP: Final = frozenset(
    b"""connection keep-alive te upgrade http2-settings
    proxy-connection proxy-authorization proxy-authenticate""".split()
)
_FRAMING: Final = frozenset({b"content-length", b"transfer-encoding"})
_REWRITTEN: Final = _ONE_HOP | _FRAMING | {b"host"}
# A front end that trusts these could route a judged request, and its credential, to another site.
_HOST_OVERRIDES: Final = frozenset(
    b"forwarded x-forwarded-host x-forwarded-server x-host x-http-host-override".split()
)
_WITHHELD_IF_DECRYPTED: Final = _REWRITTEN | _HOST_OVERRIDES
_OTHER_OVERRIDES: Final = frozenset(name.encode() for name in METHOD_OVERRIDES | PATH_OVERRIDES)
_WEBSOCKET: Final = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def _withheld(rule: Rule | None) -> frozenset[bytes]:
    names = _WITHHELD_IF_DECRYPTED if rule and rule.decrypts else _REWRITTEN
    if rule and rule.credentials:
        names |= {folded(name.encode()) for each in rule.credentials for name in each.withheld_headers}
    return names


def _plus(names: frozenset[bytes], more: list[bytes]) -> frozenset[bytes]:
    return names if all(name in names for name in more) else names.union(more)


def request_head(head: RequestHead, size: int, rule: Rule | None) -> RequestHead:
    """The head for the origin, without its credential. `size` is that of the body that will follow."""
    withheld = _plus(_withheld(rule), [folded(name) for name in head.tokens(b"connection")])
    headers = [(b"Host", head.fields[b"host"][0])]
    headers += [header for header in head.headers if folded(header[0]) not in withheld]
    if size > 0 or (size == 0 and b"content-length" in head.fields):
        headers.append((b"Content-Length", b"%d" % size))
    if head.version == "2":
        # gRPC servers insist on it.
        headers += [(b"te", b"trailers")] if b"trailers" in head.tokens(b"te") else []
    elif size and rule and (rule.credentials or rule.for_login) and head.method.upper() in BODILESS_METHODS:
        # A server that ignores this body would read it as the start of another request. Our next request
        # would complete that one, and so put the credential where the sandbox can read it.
        headers.append((b"Connection", b"close"))
    elif head.is_websocket:
        # Only this upgrade is offered. After any other, such as h2c, requests would pass unjudged.
        headers += _WEBSOCKET
    elif not head.keeps_alive:
        headers.append((b"Connection", b"close"))
    return RequestHead(head.version, headers, head.method, head.target)


def request_trailers(trailers: Headers, rule: Rule | None) -> Headers:
    """Some servers merge trailers into the headers, after we have judged those."""
    if rule and rule.operation_rules:
        return []
    withheld = _withheld(rule) | _OTHER_OVERRIDES
    return [trailer for trailer in trailers if folded(trailer[0]) not in withheld]


def response_head(head: ResponseHead, size: int, method: str) -> ResponseHead:
    """The head for the client. `size` is that of the body that will follow. Raises Refusal."""
    withheld = _plus(_REWRITTEN, head.tokens(b"connection"))
    headers = [header for header in head.headers if header[0].translate(LOWER_CASE) not in withheld]
    # The answer to a HEAD has the length of the body that a GET would get.
    length = head.declared_size() if head.has_no_body(method) else size
    if head.status == 101:
        headers += _WEBSOCKET
    elif length is not None and length >= 0 and head.status >= 200:
        headers.append((b"Content-Length", b"%d" % length))
    return ResponseHead(head.version, headers, head.status, head.phrase)
