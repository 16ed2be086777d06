"""What fuzzing has found, and the seeds that it starts from. These need no atheris."""

import pytest

from egressguard.core.wire import forwarding
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.chunked import ChunkDecoder
from egressguard.core.wire.http1 import read_response_head
from tests.fuzz import http_targets
from tests.fuzz.catalogue import TARGETS
from tests.fuzz.cutting import one_verdict
from tests.lab import wire


@pytest.mark.parametrize("name", TARGETS)
def test_the_properties_hold_for_each_seed_and_its_beginnings(name):
    for seed in TARGETS[name].seeds:
        for length in {len(seed), len(seed) - 1, len(seed) // 2, 1, 0}:
            TARGETS[name].check(seed[:length])


def test_a_verdict_that_depends_on_the_cut_is_noticed():
    with pytest.raises(AssertionError, match="depends on the cut"):
        one_verdict(next, b"first piece")


def test_a_smuggled_request_is_noticed(monkeypatch):
    honest = forwarding.request_head
    monkeypatch.setattr(forwarding, "request_head", lambda head, _size, rule: honest(head, 0, rule))
    with pytest.raises(AssertionError):
        http_targets.request(b"PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\n\r\n")


@pytest.mark.parametrize("status", [b"103", b"200", b"204", b"304"])
@pytest.mark.parametrize(
    "framing",
    [b"Content-Length:", b"Content-Length: 1\r\nContent-Length: 9", b"Transfer-Encoding: gzip"],
)
def test_a_response_without_a_body_passes_on_no_ambiguous_framing(status, framing):
    """It may be refused, or passed on without those headers."""
    http_targets.response(b"HTTP/1.1 %b X\r\n%b\r\n\r\n" % (status, framing))


@pytest.mark.parametrize("status", [b"0", b"20", b"1000"])
def test_a_status_that_an_addon_made_up_is_not_passed_on(status):
    TARGETS["edited_flow"].check(status + b"\xffOK")


def test_the_answer_to_head_keeps_its_length():
    response = read_response_head(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
    assert forwarding.response_head(response, 0, "HEAD").headers == [(b"Content-Length", b"9")]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"1;" + b"x" * 300 + b"\r\na\r\n0\r\n\r\n", id="long chunk line"),
        pytest.param(b"0\r\nX:" + b" " * 300 + b"a\r\n\r\n", id="long trailer that shrinks"),
        pytest.param(b"0\r\nX: a\x01b\r\n\r\n", id="control character in a trailer"),
    ],
)
@pytest.mark.parametrize("piece", [1, 1000])
def test_a_bad_chunked_body_is_refused_however_it_is_cut(body, piece):
    reader = ChunkDecoder(256)
    with pytest.raises(Refusal):
        for start in range(0, len(body), piece):
            reader.feed(body[start : start + piece])


def test_what_follows_a_hello_gets_one_verdict_however_it_is_cut():
    hello = wire.built_hello(wire.server_names(b"a.test"))
    for more in (b"\x16\x03\x01\x08\x16", b"\x17\x03\x03\x00\x01x" + hello, wire.built_hello(), b"junk"):
        TARGETS["opening"].check(hello + more)


def test_a_release_with_an_empty_version_is_not_taken_for_the_index():
    TARGETS["npm_index"].check(b'{"versions": {"": 1}}')
    TARGETS["cargo_index"].check(b'{"vers": ""}')


def test_malformed_tags_are_noticed_before_the_response_begins():
    TARGETS["npm_index"].check(b'{"dist-tags": 1}')
