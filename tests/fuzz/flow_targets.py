"""Properties of the addon's flows: what other addons are shown, and what is read back from them."""

from contextlib import suppress

from mitmproxy import http

from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.http1 import HeadBuffer, read_request_head
from egressguard.core.wire.messages import UNKNOWN_SIZE
from egressguard.core.wire.requests import read_connect, read_request
from egressguard.mitm import messages
from tests.fuzz import http_targets
from tests.fuzz.http_targets import LIMIT, RULE, in_tunnel, new_attempt

EDITS = [
    b"GET\xffhttp\xffa.test\xff80\xff\xff/x?y\xffHost\xffa.test",
    b"POST\xffhttps\xffa.test\xff443\xffa.test\xff/\xffContent-Length\xff9\xffX-Api-Key\xffmine",
    b"CONNECT\xff\xff::1\xff22\xff\xff",
    b"OPTIONS\xffhttps\xffa.test\xff443\xff\xff*\xffHost\xffa.test",
    b"200\xffOK\xffContent-Length\xff9\xffTransfer-Encoding\xffchunked\xffX\xffa\r\n b",
]


def flow(data):
    """`data` is a client's request. An addon that edits something else does not change where it goes."""
    for attempt in (new_attempt(), in_tunnel()):
        head = None
        try:
            if not (raw := HeadBuffer(LIMIT).feed(data)):
                return
            head = read_request_head(raw)
            forward = (read_connect if head.method == "CONNECT" else read_request)(attempt, head)
        except Refusal:
            _assert_showable(messages.to_request(attempt, head))
            continue
        _assert_showable(shown := messages.to_request(attempt, forward))
        if attempt.deferred_refusal:
            continue
        judged, size = attempt.request, attempt.body_size if forward else 0
        (read_request if forward else read_connect)(attempt, messages.from_request(shown, head.version, size))
        # Headers for the proxy and for framing are left out.
        judged.header_names = attempt.request.header_names
        assert attempt.request == judged and not attempt.deferred_refusal, (attempt.request, judged)
        assert not forward or attempt.body_size == size


def _assert_showable(request):
    assert "proxy-authorization" not in request.headers
    assert http.Request.from_state(request.get_state()).url == request.url


def edited_flow(data):
    """`data` is what an addon left in a flow: the first line's parts, then headers, with 0xff between."""
    parts = data.split(b"\xff")
    if len(parts) >= 6 and parts[3].isdigit():
        method, scheme, host, port, authority, path, *fields = parts
        line = (
            host.decode(errors="surrogateescape"),
            int(port),
            method,
            scheme,
            authority,
            path,
            b"HTTP/1.1",
        )
        _edited_request(http.Request(*line, _headers(fields), b"", None, 0, 0))
    elif len(parts) >= 2 and parts[0].isdigit():
        status, phrase, *fields = parts
        _edited_response(http.Response(b"HTTP/1.1", int(status), phrase, _headers(fields), b"", None, 0, 0))


def _headers(fields):
    return http.Headers(zip(fields[::2], fields[1::2], strict=False))


def _edited_request(request):
    for size in (0, 2, UNKNOWN_SIZE):
        try:
            head = messages.from_request(request, "1.1", size)
        except Refusal:
            return
        for attempt, rule in ((new_attempt(), None), (in_tunnel(), RULE)):
            if http_targets.judge(attempt, head, rule):
                # The body that follows is the addon's, whatever its headers claim.
                assert attempt.body_size == size


def _edited_response(response):
    for method in ("GET", "HEAD"):
        for size in (0, 2, UNKNOWN_SIZE):
            with suppress(Refusal):
                http_targets.assert_one_response(messages.from_response(response), size, method)
