"""Reading the refs in one reftable file, which git wrote outside the jail.

No git command lists a symbolic ref that leads nowhere, and one can come to lead somewhere later.
The format is in git's `Documentation/technical/reftable`.
"""

import os
from collections.abc import Iterator
from io import BytesIO

# A record of a lower kind holds that many hashes: none, its own, and that of what a tag leads to.
_SYMBOLIC = 3


def algorithm(table: bytes) -> str:
    return "sha256" if table[4:5] == b"\2" and table[24:28] == b"s256" else "sha1"


def block_size(table: bytes) -> int:
    return int.from_bytes(table[5:8])


def _number(stream: BytesIO) -> int:
    number = -1
    while True:
        (byte,) = stream.read(1)
        number = (number + 1) << 7 | byte & 0x7F
        if byte < 0x80:
            return number


def records(table: bytes) -> Iterator[tuple[str, str | None]]:
    """Each name and its value, as a loose ref would hold it. None for a deletion."""
    width = 32 if algorithm(table) == "sha256" else 20
    # The first block begins with the file's header.
    start, at = 0, 24 if table[4:5] == b"\1" else 28
    while table[at : at + 1] == b"r":
        end = start + int.from_bytes(table[at + 1 : at + 4])
        size_of_restarts = 2 + 3 * int.from_bytes(table[end - 2 : end])
        body = table[at + 4 : end - size_of_restarts]
        stream, name = BytesIO(body), b""
        while stream.tell() < len(body):
            shared = _number(stream)
            length, kind = divmod(_number(stream), 8)
            name = name[:shared] + stream.read(length)
            # The number of the update that wrote it.
            _number(stream)
            if kind == _SYMBOLIC:
                yield os.fsdecode(name), "ref: " + os.fsdecode(stream.read(_number(stream)))
            else:
                yield os.fsdecode(name), stream.read(width * kind)[:width].hex() or None
        # A block is padded, unless the reflogs or the footer follow.
        start = at = start + block_size(table) if table[end] == 0 else end
