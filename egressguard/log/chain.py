"""The format of a chained line, shared by the writer and by `log --verify`.

A line ends in `writer`, `seq` and `prev`, the SHA-256 of that writer's line before. A signed line has
`signature` after those, over all of its bytes up to there, and so vouches for the writer's lines before it.
"""

import os
import re
from collections.abc import Callable
from hashlib import sha256

# A quote inside a JSON string is escaped, so no text from a client can hold this.
RECORD_START = b'{"v":'
LINK = re.compile(
    rb',"writer":"(?P<writer>[0-9a-f]{16})","seq":(?P<seq>[0-9]{1,18}),"prev":"(?P<prev>[0-9a-f]{64})"'
    rb'(?:,"signature":"(?P<signature>[0-9a-f]{128})")?\}'
)
# What a terminal, an editor or a power cut may leave after a record.
PADDING = b"\0\t\r\n "
# How many bytes of a file's first line identify the file.
FIRST_BYTES = 1024
EMPTY = sha256().hexdigest()


def digest(line: bytes) -> str:
    return sha256(line).hexdigest()


def file_digest(start: bytes) -> str:
    """Identifies a file by its first line. Rotation changes its name, and compression changes its inode."""
    return digest(start[:FIRST_BYTES].partition(b"\n")[0])


def last_digest(end: bytes) -> str | None:
    """The digest of the last complete record in `end`.

    It is EMPTY for an empty file, and None if there is no such record.
    """
    if not end:
        return EMPTY
    _, found, rest = end.rpartition(b"\n")[0].rpartition(RECORD_START)
    return digest((found + rest.partition(b"\n")[0]).rstrip(PADDING)) if found else None


def signed_part(line: bytes, link: re.Match[bytes]) -> bytes:
    return line[: link.end("prev") + 1]


class Chain:
    """One writer's place in its chain."""

    def __init__(self) -> None:
        self.seq = 0
        self.prev = b"0" * 64
        self._format = b'%%b,"writer":"%b","seq":%%d,"prev":"%%b"}' % os.urandom(8).hex().encode()

    def link(self, encoded: bytes, sign: Callable[[bytes], bytes] | None = None) -> bytes:
        """Adds the chain's fields to an encoded record. The result has no line end."""
        line = self._format % (encoded[:-2], self.seq, self.prev)
        return b'%b,"signature":"%b"}' % (line[:-1], sign(line[:-1]).hex().encode()) if sign else line

    def advance(self, line: bytes) -> None:
        self.seq += 1
        self.prev = sha256(line).hexdigest().encode()
