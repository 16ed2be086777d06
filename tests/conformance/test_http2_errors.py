"""An error on one HTTP/2 stream costs only that stream, and an empty DATA frame is no body."""

from contextlib import suppress
from itertools import pairwise

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import ContinuationFrame, DataFrame, HeadersFrame, PriorityFrame, WindowUpdateFrame

from tests.lab import http2, wire
from tests.lab.lab import HELLO

HOST, PORT = "h2.example.com", 7010
TARGET = f"{HOST}:{PORT}"
POLICY = f"allow: [{{host: {HOST}, ports: [{PORT}], methods: [GET, HEAD, POST]}}]"
END = {"end": True}
OK = [(":status", "200")]
LARGE = [("cookie", "a" * 70_000)]


@pytest.fixture
def origin(lab):
    return http2.Origin(lab, HOST, PORT)


@pytest.fixture
def client(guard, origin):
    """Another stream is open throughout, and must still get its answer at the end."""
    client = http2.connect(guard, TARGET)
    sibling = client.request(TARGET, "/sibling", "POST", end=False)
    wire.wait_for(lambda: origin.requests)
    origin.requests.clear()
    yield client
    client.h2.send_data(sibling, b"whole", end_stream=True)
    client.flush()
    assert client.finished(sibling).body == HELLO
    assert client.fetch(TARGET, "/next").body == HELLO
    assert (client.goaway, len(origin.server.connections)) == (None, 1)


def send_unchecked(peer, number, parts):
    """Each part is a list of headers or a piece of the body. END after a part makes it end the stream."""
    for part, following in pairwise([*parts, None]):
        if part is END:
            continue
        if isinstance(part, bytes):
            frames = [DataFrame(number, part)]
        else:
            block = peer.h2.encoder.encode(part, huffman=False)
            frames = [HeadersFrame(number, block[:16384])]
            frames += [
                ContinuationFrame(number, block[at : at + 16384]) for at in range(16384, len(block), 16384)
            ]
            frames[-1].flags.add("END_HEADERS")
        if following is END:
            frames[0].flags.add("END_STREAM")
        peer.sock.sendall(b"".join(frame.serialize() for frame in frames))


def length(text):
    return [("content-length", text)]


def whole_requests(origin):
    return [seen for seen in origin.requests if seen.ended]


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("more", [[], length("0")])
def test_a_request_that_ends_with_an_empty_data_frame_has_no_body(origin, client, method, more):
    origin.routes["/a"] = lambda peer, number: peer.h2.send_headers(number, OK, end_stream=True)
    number = client.request(TARGET, "/a", method, more, end=False)
    # The guard has read the head before the rest is sent.
    assert client.fetch(TARGET, "/between").body == HELLO
    send_unchecked(client, number, [b"", b"", END])
    assert client.finished(number).outcome == (200, None)


def test_a_get_whose_body_follows_an_empty_frame_is_still_refused(origin, client):
    number = client.request(TARGET, "/a", end=False)
    send_unchecked(client, number, [b"", b"DELETE / HTTP/1.1\r\n\r\n", END])
    assert client.finished(number).outcome == (403, "method_not_allowed")
    assert origin.requests == []


@pytest.mark.parametrize(
    ("more", "rest"),
    [
        (length("5"), [b"abc", END]),
        (length("5"), [b"abcdefg", END]),
        (length("5"), [b"abcde", b"f", END]),
        (length("0"), [b"a", END]),
        (length("five"), [b"abcde", END]),
        (length("-5"), [b"abcde", END]),
        (length("5") + length("6"), [b"abcde", END]),
    ],
)
def test_a_request_of_the_wrong_length_gets_a_400(origin, client, more, rest):
    number = client.request(TARGET, "/a", "POST", more, end=False)
    send_unchecked(client, number, rest)
    assert client.finished(number).outcome == (400, "invalid_request")
    assert whole_requests(origin) == []


@pytest.mark.parametrize(
    ("more", "rest"),
    [
        ([], [b"a", [("trailer", "that does not end the stream")]]),
        ([], [[(":status", "100")]]),
        ([], [b"a", LARGE, END]),
        (LARGE, []),
        ([], [b"a", [("a", "b")], b"after the trailers", END]),
    ],
    ids=["open trailers", "status", "large trailers", "large head", "data after trailers"],
)
def test_a_request_that_breaks_the_protocol_is_reset_and_recorded(guard, origin, client, more, rest):
    before = len(guard.records())
    number = client.request(TARGET, "/a", "POST", more, end=False)
    send_unchecked(client, number, rest)
    assert client.finished(number).reset == ErrorCodes.PROTOCOL_ERROR
    refusals = wire.wait_for(lambda: [each for each in guard.records()[before:] if each["reason"]])
    assert [(each["stream"], each["reason"]) for each in refusals] == [(number, "invalid_request")]
    assert whole_requests(origin) == []


def test_a_request_with_no_headers_at_all_gets_a_400(client):
    number = client.h2.get_next_available_stream_id()
    client.h2.send_headers(number, [(":method", "GET")])
    # The client's h2 now expects an answer, but its own frame is thrown away.
    client.h2.data_to_send()
    send_unchecked(client, number, [[], END])
    assert client.finished(number).outcome == (400, "invalid_request")


def test_frames_after_the_end_of_a_stream_cost_nothing(client):
    number = client.request(TARGET, "/a")
    assert client.finished(number).body == HELLO
    send_unchecked(client, number, [b"late", [("late", "too")], END])


def test_a_wrong_priority_or_an_empty_window_update_costs_nothing(client):
    number = client.request(TARGET, "/a", "POST", end=False)
    client.sock.sendall(PriorityFrame(number, number).serialize() + WindowUpdateFrame(number, 0).serialize())
    send_unchecked(client, number, [b"", END])
    assert client.finished(number).body == HELLO


def test_streams_past_the_limit_are_refused_so_that_they_can_be_sent_again(guard, origin):
    client = http2.connect(guard, TARGET)
    numbers = [client.request(TARGET, "/a", "POST", [("n", str(n))], end=False) for n in range(120)]
    assert {client.finished(number).reset for number in numbers[100:]} == {ErrorCodes.REFUSED_STREAM}
    for number in numbers[:100]:
        client.h2.end_stream(number)
    client.flush()
    assert {bytes(client.finished(number).body) for number in numbers[:100]} == {HELLO}
    assert client.fetch(TARGET, "/a", more=[("n", "119")]).body == HELLO
    assert [seen.headers["n"] for seen in origin.requests] == [*map(str, range(100)), "119"]


def test_a_client_cannot_make_the_guard_reset_streams_without_end(guard, origin):
    client, before = http2.connect(guard, TARGET), len(guard.records())
    head = [(":method", "POST"), (":scheme", "https"), (":authority", TARGET), (":path", "/a")]
    with suppress(OSError):
        for number in range(1, 10_000, 2):
            send_unchecked(client, number, [head, [("trailer", "that does not end the stream")]])
    wire.read_to_end(client.sock)
    assert any("flood" in (record["detail"] or "") for record in guard.records()[before:])


@pytest.mark.parametrize(
    "answer",
    [
        [OK + length("5"), b"abc", END],
        [OK + length("5"), b"abcdefg", END],
        [OK + length("5"), END],
        [OK + length("five"), b"abcde", END],
        [OK + length("5") + length("6"), b"abcde", END],
        [OK + LARGE, END],
        [OK, b"a", LARGE, END],
        [OK, b"a", [("trailer", "that does not end the stream")]],
        [OK, [(":status", "103")]],
        [[(":status", "103")], END],
        [[("a", "b"), (":status", "103")], [("a", "b")], END],
        [[(":status", "103")]] * 150,
        [b"data before the head", END],
    ],
    ids=lambda answer: str(answer)[:70],
)
def test_a_faulty_response_never_passes_as_whole(guard, origin, client, answer):
    before = len(guard.records())
    origin.routes["/a"] = lambda peer, number: send_unchecked(peer, number, answer)
    received = client.fetch(TARGET, "/a")
    assert received.reset == ErrorCodes.INTERNAL_ERROR or received.outcome == (502, None)
    assert [each["reason"] for each in guard.records()[before:]] == [None, "connect_failure"]


@pytest.mark.parametrize(
    "answer", [[OK + length("2, 2"), b"ab", END], [OK, b"ab", END, b"late", [("late", "too")], END]]
)
def test_a_response_with_a_harmless_fault_passes(origin, client, answer):
    origin.routes["/a"] = lambda peer, number: send_unchecked(peer, number, answer)
    received = client.fetch(TARGET, "/a")
    assert (received.body, received.ended) == (b"ab", True)


def answer_at_once(head, trailers=None):
    """In one TLS record, so the guard knows of the end before it passes on the body."""

    def answer(peer, number):
        peer.h2.send_headers(number, head)
        peer.h2.send_data(number, b"ab", end_stream=not trailers)
        if trailers:
            peer.h2.send_headers(number, trailers, end_stream=True)

    return answer


def test_a_short_body_that_arrives_with_its_end_never_passes_as_whole(origin, client):
    origin.routes["/a"] = answer_at_once(OK + length("3"))
    received = client.fetch(TARGET, "/a")
    assert received.reset == ErrorCodes.INTERNAL_ERROR or received.outcome == (502, None)


def test_trailers_that_arrive_with_the_body_are_kept(origin, client):
    origin.routes["/a"] = answer_at_once(OK, [("grpc-status", "0")])
    received = client.fetch(TARGET, "/a")
    assert (received.body, received.trailers) == (b"ab", {"grpc-status": "0"})


def test_a_body_that_arrives_with_its_end_is_whole_through_a_small_window(origin, client):
    origin.routes["/a"] = answer_at_once(OK + length("2"))
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1})
    number = client.request(TARGET, "/a")
    client.stalled.add(number)
    while not client.streams[number].body:
        client.step()
    assert not client.streams[number].ended
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 65535})
    client.flush()
    assert client.finished(number).body == b"ab"
