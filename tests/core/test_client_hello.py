import random

import pytest

from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.client_hello import HelloReader
from tests.lab import wire

NAME = wire.server_names(b"api.example.com")
HELLOS = [
    wire.real_hello("api.example.com"),
    wire.built_hello(wire.extension(21, bytes(300)), NAME, record_size=100),
    wire.built_hello(NAME, record_size=1),
]


def verdict(data, cuts=(), limit=4096):
    reader = HelloReader(limit)
    try:
        for end in (*sorted(cuts), len(data)):
            if (names := reader.read(data[:end])) is not None:
                return names
    except Refusal as refusal:
        return refusal.reason
    return None


@pytest.mark.parametrize("hello", HELLOS, ids=len)
def test_the_name_is_found_whole_or_a_byte_at_a_time_and_never_early(hello):
    assert (
        verdict(hello)
        == verdict(hello, range(len(hello)))
        == verdict(hello + b"\x17more")
        == [b"api.example.com"]
    )
    assert {verdict(hello[:end]) for end in range(len(hello))} == {None}


def test_mutated_hellos_never_crash_and_have_one_verdict_however_they_are_cut():
    chance = random.Random(2)
    seen = set()
    for _ in range(8000):
        data = bytearray(chance.choice(HELLOS))
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(data))
            data[start : start + chance.choice([0, 1, 1, 1, 2])] = chance.randbytes(
                chance.choice([0, 1, 1, 1, 2])
            )
        whole = verdict(bytes(data))
        assert verdict(data, chance.sample(range(len(data)), 4)) == whole
        seen.add(whole if isinstance(whole, str) else type(whole))
    assert seen == {list, type(None), "protocol_not_allowed", "invalid_request"}


def test_a_second_message_in_the_hellos_record_is_refused():
    message = wire.built_hello(NAME)[5:] * 2
    assert verdict(b"\x16\x03\x01" + len(message).to_bytes(2) + message) == "protocol_not_allowed"
