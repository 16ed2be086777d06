"""Writing header blocks without compression, so that a head is about as large as in HTTP/1.

With a table, a client could test guesses at a secret by how well its own headers compress. And the time of
hpack's Huffman coder grows with the square of a header's length: one of 60 KB would stop a worker for most
of a second.
"""

from typing import Final

from hpack.hpack import encode_integer

from egressguard.core.wire.messages import Headers

# A literal name and value that no later hop may put in its table either (RFC 7541, 6.2.3).
_NEVER_INDEXED: Final = b"\x10"
_TABLE_SIZE_ZERO: Final = b"\x20"
_LENGTH_BITS: Final = 7
_SHORT_LENGTHS: Final = [bytes(encode_integer(length, _LENGTH_BITS)) for length in range(256)]


class LiteralEncoder:
    """What h2 uses of `hpack.Encoder`."""

    def __init__(self) -> None:
        # h2 sets this to what the peer allows.
        self.header_table_size: int | None = None

    def encode(self, headers: Headers) -> bytes:
        # A peer that has changed the size waits for the next block to say how much of it we use.
        parts = [] if self.header_table_size is None else [_TABLE_SIZE_ZERO]
        self.header_table_size = None
        for name, value in headers:
            parts += [_NEVER_INDEXED, _length_of(name), name, _length_of(value), value]
        return b"".join(parts)


def _length_of(text: bytes) -> bytes:
    if len(text) < len(_SHORT_LENGTHS):
        return _SHORT_LENGTHS[len(text)]
    return bytes(encode_integer(len(text), _LENGTH_BITS))
