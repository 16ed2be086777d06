"""Header blocks as hpack's decoder reads them."""

import hpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressguard.decrypt.http2.encoder import LiteralEncoder

HEADERS = st.lists(st.tuples(st.binary(), st.binary()))


@given(st.lists(HEADERS))
def test_every_header_arrives_as_it_was_and_may_enter_no_table(blocks):
    encoder, decoder = LiteralEncoder(), hpack.Decoder()
    for headers in blocks:
        decoded = decoder.decode(encoder.encode(headers), raw=True)
        assert decoded == headers
        assert not any(header.indexable for header in decoded)
    assert not decoder.header_table.dynamic_entries


@pytest.mark.parametrize("length", [0, 126, 127, 128, 254, 255, 256, 16_510, 16_511, 30_000])
def test_a_length_of_any_number_of_bytes(length):
    headers = [(b"n" * length, b"\xff" * length), (b"next", b"one")]
    assert hpack.Decoder().decode(LiteralEncoder().encode(headers), raw=True) == headers


@pytest.mark.parametrize("size", [0, 100, 65_536])
def test_a_new_table_size_is_answered_once(size):
    encoder, decoder, headers = LiteralEncoder(), hpack.Decoder(), [(b"a", b"b")]
    encoder.header_table_size = decoder.max_allowed_table_size = size
    assert decoder.decode(encoder.encode(headers), raw=True) == headers
    assert decoder.header_table_size == 0
    assert encoder.encode(headers) == LiteralEncoder().encode(headers)
