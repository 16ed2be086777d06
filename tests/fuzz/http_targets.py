"""Properties of the HTTP readers, with h11 as the second opinion."""

import json
import re

import h11

from egressguard.config.loading import policy_from
from egressguard.gate.passage import Caller, Content, Objection, Passage, Refusal
from egressguard.policy.decision import Request
from egressguard.policy.hosts import read_authority, read_host
from egressguard.policy.identity import Source
from egressguard.policy.reasons import Reason
from egressguard.proxy import forwarding
from egressguard.proxy.bodies import body_reader
from egressguard.proxy.head import CHUNKED, UNTIL_CLOSE, HeadBuffer, read_request_head, read_response_head
from egressguard.proxy.refusals import http_refusal
from egressguard.proxy.requests import read_connect, read_http
from tests.fuzz.cutting import WAITING, one_verdict

# Small, so that the fuzzer gets past it often.
LIMIT = 256
LINE_LIMIT = 64
SECRET = b"Bearer the-secret"
_POLICY = b"allow: [{host: a.test, methods: [GET], credential: {from_env: KEY, strip: [x-api-key]}}]"
(_RULE,) = policy_from(_POLICY, "fuzz").rules
_REFUSAL_HEADERS = {
    *(b"x-deny-reason", b"x-egressguard-id", b"proxy-status", b"proxy-authenticate"),
    *(b"content-type", b"content-length", b"connection"),
}


def new_passage(**fields):
    passage = Passage(Caller(Source("default", None), "fuzz"), fields.pop("tunnel", None))
    vars(passage).update(fields)
    return passage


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
    return CHUNKED if b"transfer-encoding" in headers else int(headers.get(b"content-length", otherwise))


def _assert_only_crlf(head):
    assert not re.search(rb"\r(?!\n)|(?<!\r)\n|\n[ \t]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", head), head
    assert head.index(b"\r\n\r\n") == len(head) - 4, head


def refusal_of(passage, objection):
    details = (objection.reason, objection.status, objection.detail)
    return Refusal(passage.id, *details, passage.request, passage.method, passage.wants_json)


def assert_clean_refusal(passage, objection):
    """One well-formed response, with no line that the client's text added."""
    sent = http_refusal(refusal_of(passage, objection))
    method = "HEAD" if passage.method == "HEAD" else "GET"
    client = _client_that_asked(method)
    response, *body, end = _events(client, sent)
    assert isinstance(end, h11.EndOfMessage) and not client.trailing_data[0], sent
    assert response.status_code == objection.status and response.reason.decode().isprintable(), sent
    names = [name for name, _ in response.headers]
    assert len(names) == len(set(names)) and set(names) <= _REFUSAL_HEADERS, sent
    _assert_only_crlf(b"".join(sent.partition(b"\r\n\r\n")[:2]))
    if text := b"".join(piece.data for piece in body):
        assert text.count(b"\n") == (1 if passage.wants_json else 3), sent
        assert not passage.wants_json or json.loads(text)["reason"] == objection.reason


def _head_reader(parse, **options):
    def read(pieces):
        buffer = HeadBuffer(LIMIT, **options)
        for piece in pieces:
            if head := buffer.feed(piece):
                assert len(head) <= LIMIT
                return parse(head), buffer.rest + b"".join(pieces)
        return WAITING

    return read


def request(data):
    verdict = one_verdict(_head_reader(read_request_head), data)
    if isinstance(verdict, Objection):
        assert_clean_refusal(new_passage(), verdict)
    elif verdict != WAITING:
        head, rest = verdict
        assert data.endswith(rest)
        tunnel = new_passage(request=Request(read_host("a.test"), 443), content=Content.DECRYPTED)
        _judge(new_passage(), head, None)
        _judge(new_passage(tunnel=tunnel), head, _RULE)


def _judge(passage, head, rule):
    try:
        forward = (read_connect if head.method == "CONNECT" else read_http)(passage, head)
    except Objection as objection:
        assert_clean_refusal(passage, objection)
        return
    # The gate may yet refuse, and then the client's host and method are quoted.
    assert_clean_refusal(passage, passage.objection or Objection(Reason.METHOD_NOT_ALLOWED))
    if forward and not passage.objection:
        _assert_one_request(passage.request, head, forward, rule)


def _escaped(line):
    """h11 takes no raw UTF-8 in a target. Clients send it and we pass it on, and it can end nothing."""
    return re.sub(rb"[\x80-\xff]", lambda byte: b"%%%02X" % byte[0][0], line)


def _assert_one_request(judged, head, forward, rule):
    sent = forwarding.request_head(head, forward, rule, SECRET)
    _assert_only_crlf(sent)
    line, end, fields = sent.partition(b"\r\n")
    origin = h11.Connection(h11.SERVER)
    seen, *after = _events(origin, _escaped(line) + end + fields)
    assert not origin.trailing_data[0]
    assert [type(event) for event in after] == ([] if forward.body else [h11.EndOfMessage]), sent
    assert (seen.method.decode(), seen.target) == (judged.method, _escaped(forward.target)), sent
    assert _framing(seen.headers, 0) == forward.body and judged.has_body == bool(forward.body), sent
    assert line.split(b" ")[1].partition(b"?")[0].decode(errors="replace") == judged.path, sent

    headers = [(name.replace(b"_", b"-"), value) for name, value in seen.headers]
    (named,) = (value for name, value in headers if name == b"host")
    assert read_authority(named.decode()) in ((judged.host, None), (judged.host, judged.port)), sent
    assert b"proxy-authorization" not in dict(headers), sent
    if rule:
        logins = [value for name, value in headers if name in (b"authorization", b"x-api-key")]
        assert logins == [SECRET], sent


def response(data):
    verdict = one_verdict(_head_reader(read_response_head, request=False), data)
    if isinstance(verdict, Objection) or verdict == WAITING:
        return
    head, _ = verdict
    for method in ("GET", "HEAD"):
        try:
            size = forwarding.response_size(head, method)
        except Objection:
            continue
        sent = forwarding.response_head(head, closing=size == UNTIL_CLOSE)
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
    dropped = forwarding.withheld_trailers(_RULE)

    def read(pieces):
        reader, sent = body_reader(CHUNKED, LINE_LIMIT, dropped), b""
        for piece in pieces:
            sent += reader.feed(piece)
            if reader.done:
                return *_plainly_decoded(sent), reader.rest + b"".join(pieces)
        return WAITING

    verdict = one_verdict(read, data)
    if isinstance(verdict, Objection):
        assert_clean_refusal(new_passage(), verdict)
    elif verdict != WAITING:
        payload, last_chunk, rest = verdict
        assert data.endswith(rest) and len(payload) + len(rest) < len(data)
        names = {line.partition(b":")[0].lower().replace(b"_", b"-") for line in last_chunk.split(b"\r\n")}
        assert not names & dropped, last_chunk
