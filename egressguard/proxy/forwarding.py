"""The heads that we pass on: written afresh from what was judged, without the headers meant for one hop."""

from egressguard.policy.decision import METHOD_OVERRIDES, PATH_OVERRIDES
from egressguard.policy.rules import Rule
from egressguard.proxy.head import (
    CHUNKED,
    UNTIL_CLOSE,
    Head,
    Headers,
    RequestHead,
    ResponseHead,
    assemble,
    folded,
)
from egressguard.proxy.requests import Forward

_ONE_HOP = frozenset(
    b"""connection keep-alive upgrade http2-settings
    proxy-connection proxy-authorization proxy-authenticate""".split()
)
_FRAMING = frozenset({b"host", b"content-length", b"transfer-encoding"})
# A front end that trusts these could route a judged request, and its credential, to another site.
_HOST_OVERRIDES = frozenset(
    b"forwarded x-forwarded-host x-forwarded-server x-host x-http-host-override".split()
)
_OTHER_OVERRIDES = frozenset(name.encode() for name in METHOD_OVERRIDES | PATH_OVERRIDES)


def _withheld(rule: Rule | None) -> frozenset[bytes]:
    names = _ONE_HOP | _FRAMING
    if rule and rule.decrypts:
        names |= _HOST_OVERRIDES
    if rule and rule.credential:
        names |= {folded(name.encode()) for name in (rule.credential.header, *rule.credential.strip)}
    return names


def withheld_trailers(rule: Rule | None) -> frozenset[bytes]:
    """Some servers merge trailers into the headers, after we have judged those."""
    return _withheld(rule) | _OTHER_OVERRIDES


def wants_websocket(head: Head) -> bool:
    return head.tokens(b"upgrade") == [b"websocket"]


def request_head(head: RequestHead, forward: Forward, rule: Rule | None, secret: bytes | None) -> bytes:
    withheld = _withheld(rule).union(map(folded, head.tokens(b"connection")))
    headers: Headers = [(b"Host", forward.host_header)]
    headers += (header for header in head.headers if folded(header[0]) not in withheld)
    if forward.body == CHUNKED:
        headers.append((b"Transfer-Encoding", b"chunked"))
    elif b"content-length" in head.fields:
        headers.append((b"Content-Length", b"%d" % forward.body))
    # After any other upgrade, requests would pass unjudged.
    if wants_websocket(head):
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    elif not head.keeps_alive:
        headers.append((b"Connection", b"close"))
    if rule and rule.credential and secret:
        headers.append((rule.credential.header.encode(), secret))
    return assemble(b"%b %b HTTP/1.%d" % (head.method.encode(), forward.target, head.http11), headers)


def response_size(response: ResponseHead, method: str) -> int:
    """A size, CHUNKED or UNTIL_CLOSE. Raises Objection."""
    size = response.declared_length()
    if method == "HEAD" or response.status < 200 or response.status in (204, 304):
        return 0
    return UNTIL_CLOSE if size is None else size


def response_head(response: ResponseHead, *, closing: bool) -> bytes:
    withheld = _ONE_HOP.union(response.tokens(b"connection")) - _FRAMING
    headers = [header for header in response.headers if header[0].lower() not in withheld]
    if response.status == 101:
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    elif closing:
        headers.append((b"Connection", b"close"))
    return assemble(b"HTTP/1.1 %d %b" % (response.status, response.phrase), headers)
