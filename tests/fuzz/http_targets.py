"""Properties of the HTTP readers, with h11 as the second opinion."""

import json
import re

import h11
from h2.utilities import HeaderValidationFlags, validate_outbound_headers

from egressguard.core.policy.hosts import read_authority, read_host
from egressguard.core.policy.identity import Source
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import Request
from egressguard.core.wire import forwarding
from egressguard.core.wire.attempt import Attempt, Caller, RecordedRefusal, Refusal
from egressguard.core.wire.chunked import ChunkDecoder, chunk, last_chunk
from egressguard.core.wire.http1 import (
    HeadBuffer,
    read_request_head,
    read_response_head,
    write_request_head,
    write_response_head,
)
from egressguard.core.wire.messages import UNKNOWN_SIZE, UNTIL_CLOSE
from egressguard.core.wire.refusals import http1_response
from egressguard.core.wire.requests import read_connect, read_request
from egressguard.decrypt.http2 import heads as http2
from egressguard.policy_file.loading import policy_from
from tests.fuzz.cutting import WAITING, one_verdict

# Small, so that the fuzzer gets past it often.
LIMIT = 256
LINE_LIMIT = 64
SECRET = b"Bearer the-secret"
_POLICY = b"allow: [{host: a.test, methods: [GET], credential: {from_env: KEY, strip: [x-api-key]}}]"
(RULE,) = policy_from(_POLICY, "fuzz").rules
_REFUSAL_HEADERS = {
    *(b"x-deny-reason", b"x-egressguard-id", b"proxy-status", b"proxy-authenticate"),
    *(b"content-type", b"content-length", b"connection"),
}


def new_attempt(request=None):
    attempt = Attempt(Caller(Source("default", None), "fuzz"))
    attempt.request = request
    return attempt


def in_tunnel():
    return new_attempt(request=Request(read_host("a.test"), 443)).nested(decrypted=True)


def _events(connection, data):
    connection.receive_data(data)
    events = []
    while isinstance(event := connection.next_event(), h11.Event):
        events.append(event)
    return events


def _client_that_asked(method):
    client = h11.Connection(h11.CLIENT)
    client.send(
        h11.Request(method=method, target="/", headers=[("Host", "a.test"), ("Upgrade", "websocket")])
    )
    client.send(h11.EndOfMessage())
    return client


def _framing(headers, otherwise):
    headers = dict(headers)
    return UNKNOWN_SIZE if b"transfer-encoding" in headers else int(headers.get(b"content-length", otherwise))


def _assert_only_crlf(head):
    assert not re.search(rb"\r(?!\n)|(?<!\r)\n|\n[ \t]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", head), head
    assert head.index(b"\r\n\r\n") == len(head) - 4, head


def assert_clean_refusal(attempt, refusal):
    """One well-formed response, with no line that the client's text added."""
    sent = http1_response(RecordedRefusal(attempt, refusal))
    method = "HEAD" if attempt.method == "HEAD" else "GET"
    client = _client_that_asked(method)
    response, *body, end = _events(client, sent)
    assert isinstance(end, h11.EndOfMessage) and not client.trailing_data[0], sent
    assert response.status_code == refusal.status and response.reason.decode().isprintable(), sent
    names = [name for name, _ in response.headers]
    assert len(names) == len(set(names)) and set(names) <= _REFUSAL_HEADERS, sent
    _assert_only_crlf(b"".join(sent.partition(b"\r\n\r\n")[:2]))
    if text := b"".join(piece.data for piece in body):
        assert text.count(b"\n") == (1 if attempt.wants_json else 3), sent
        assert not attempt.wants_json or json.loads(text)["reason"] == refusal.reason


def _read_head(parse, data, **options):
    """A head and what follows it, a Refusal, or WAITING."""

    def read(pieces):
        buffer = HeadBuffer(LIMIT, **options)
        for piece in pieces:
            if head := buffer.feed(piece):
                assert len(head) <= LIMIT
                # It may refuse. The cuts are compared by the head's bytes, as heads have no equality.
                parse(head)
                return head, buffer.rest + b"".join(pieces)
        return WAITING

    verdict = one_verdict(read, data)
    return (parse(verdict[0]), verdict[1]) if isinstance(verdict, tuple) else verdict


def request(data):
    verdict = _read_head(read_request_head, data)
    if isinstance(verdict, Refusal):
        assert_clean_refusal(new_attempt(), verdict)
    elif verdict != WAITING:
        head, rest = verdict
        assert data.endswith(rest)
        judge(new_attempt(), head, None)
        judge(in_tunnel(), head, RULE)


def judge(attempt, head, rule):
    """Returns whether it is a request that could be sent on."""
    try:
        forward = (read_connect if head.method == "CONNECT" else read_request)(attempt, head)
    except Refusal as refusal:
        assert_clean_refusal(attempt, refusal)
        return False
    # The gate may yet refuse, and then the client's host and method are quoted.
    assert_clean_refusal(attempt, attempt.deferred_refusal or Refusal(Reason.METHOD_NOT_ALLOWED))
    if not forward or attempt.deferred_refusal:
        return False
    _assert_one_request(attempt.request, forward, attempt.body_size, rule)
    return True


def _escaped(line):
    """h11 takes no raw UTF-8 in a target. Clients send it and we pass it on, and it can end nothing."""
    return re.sub(rb"[\x80-\xff]", lambda byte: b"%%%02X" % byte[0][0], line)


def _assert_one_request(judged, forward, size, rule):
    head = forwarding.request_head(forward, size, rule)
    head.secret_headers = [(b"Authorization", SECRET)] if rule else []
    sent = write_request_head(head, size == UNKNOWN_SIZE)
    _assert_only_crlf(sent)
    line, end, fields = sent.partition(b"\r\n")
    origin = h11.Connection(h11.SERVER)
    seen, *after = _events(origin, _escaped(line) + end + fields)
    assert not origin.trailing_data[0]
    assert [type(event) for event in after] == ([] if size else [h11.EndOfMessage]), sent
    assert (seen.method.decode(), seen.target) == (judged.method, _escaped(forward.target)), sent
    assert _framing(seen.headers, 0) == size and judged.has_body == bool(size), sent
    assert line.split(b" ")[1].partition(b"?")[0].decode(errors="replace") == judged.path, sent

    headers = [(name.replace(b"_", b"-"), value) for name, value in seen.headers]
    (named,) = (value for name, value in headers if name == b"host")
    assert read_authority(named.decode()) in ((judged.host, None), (judged.host, judged.port)), sent
    assert b"proxy-authorization" not in dict(headers), sent
    if rule:
        logins = [value for name, value in headers if name in (b"authorization", b"x-api-key")]
        assert logins == [SECRET], sent


def http2_request(data):
    """`data` is a header block: names and values, with 0xff between them."""
    parts = data.split(b"\xff")
    attempt, fields = in_tunnel(), list(zip(parts[::2], parts[1::2], strict=False))
    try:
        head = read_request(attempt, http2.read_request_head(fields, len(parts) % 2 == 0))
    except Refusal as refusal:
        assert_clean_refusal(attempt, refusal)
        return
    if attempt.deferred_refusal:
        return
    # An origin's front end may pass it on as HTTP/1, so it must be one request there too.
    _assert_one_request(attempt.request, head, attempt.body_size, RULE)
    sent = http2.write_head(forwarding.request_head(head, attempt.body_size, RULE))
    assert [name for name, _ in sent if name.startswith(b":")] == [
        b":method",
        b":scheme",
        b":authority",
        b":path",
    ]
    flags = HeaderValidationFlags(True, False, False, False)
    assert list(validate_outbound_headers(sent, flags)) == sent


def response(data):
    verdict = _read_head(read_response_head, data, request=False)
    if isinstance(verdict, Refusal) or verdict == WAITING:
        return
    head, _ = verdict
    for method in ("GET", "HEAD"):
        try:
            size = head.declared_size()
        except Refusal:
            continue
        assert_one_response(head, UNTIL_CLOSE if size is None else size, method)


def assert_one_response(head, size, method):
    size = 0 if head.has_no_body(method) else size
    passed_on = forwarding.response_head(head, size, method)
    sent = write_response_head(passed_on, chunked=size == UNKNOWN_SIZE, closing=size == UNTIL_CLOSE)
    _assert_only_crlf(sent)
    client = _client_that_asked(method)
    seen, *after = _events(client, sent)
    assert seen.status_code == head.status and not client.trailing_data[0], sent
    if head.status >= 200:
        assert [type(event) for event in after] == ([] if size else [h11.EndOfMessage]), sent
        assert not size or _framing(seen.headers, UNTIL_CLOSE) == size, sent


def _plainly_decoded(body):
    """The payload and trailers of what we send on, in which no leniency may be needed."""
    payload = b""
    while not body.startswith(b"0\r\n"):
        line = re.match(rb"([1-9a-f][0-9a-f]*)\r\n", body)
        end = line.end() + int(line[1], 16)
        assert body[end : end + 2] == b"\r\n", body
        payload, body = payload + body[line.end() : end], body[end + 2 :]
    _assert_only_crlf(body)
    return payload, body


def chunked(data):
    dropped = {b"host", b"authorization", b"x-api-key", b"content-length", b"x-http-method-override"}

    def read(pieces):
        reader, sent = ChunkDecoder(LINE_LIMIT), b""
        for piece in pieces:
            if payload := reader.feed(piece):
                sent += chunk(payload)
            if reader.done:
                sent += last_chunk(forwarding.request_trailers(reader.trailers, RULE))
                return *_plainly_decoded(sent), reader.rest + b"".join(pieces)
        return WAITING

    verdict = one_verdict(read, data)
    if isinstance(verdict, Refusal):
        assert_clean_refusal(new_attempt(), verdict)
    elif verdict != WAITING:
        payload, ending, rest = verdict
        assert data.endswith(rest) and len(payload) + len(rest) < len(data)
        names = {line.partition(b":")[0].lower().replace(b"_", b"-") for line in ending.split(b"\r\n")}
        assert not names & dropped, ending
