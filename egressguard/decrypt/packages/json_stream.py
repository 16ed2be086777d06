"""Reading a large JSON document one value at a time, so that little of it is ever in memory."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from egressguard.decrypt.checkpoints import checkpoint
from egressguard.decrypt.operations.reader import Unreadable

# A value is parsed in one call, which cannot be paused.
LONGEST_VALUE = 2 * 1024 * 1024
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
# What may follow a whole value. Without it, the 1 of 1.5 could pass for a number.
_ENDS = frozenset(" \t\r\n,:]}")


class JsonStream:
    """Its methods raise Unreadable. Bytes are read as Latin-1, so a value's text is exactly what was sent."""

    def __init__(
        self, pieces: Iterator[bytes], on_growth: Callable[[int], None], on_value: Callable[[bytes], None]
    ) -> None:
        self._pieces = pieces
        self._on_growth = on_growth
        self._on_value = on_value
        self._text = ""
        self._at = 0

    def each_key(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller must read each key's value."""
        for _ in self._members("{", "}"):
            key, _text = self.value()
            if not isinstance(key, str):
                raise _malformed()
            self._expect(":")
            yield key

    def items(self) -> Iterator[tuple[Any, bytes]]:
        """The values of the array that comes next."""
        for _ in self._members("[", "]"):
            yield self.value()

    def value(self) -> tuple[Any, bytes]:
        """The next value, and its text."""
        checkpoint()
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if self._text[end : end + 1] in _ENDS:
                    text, self._at = self._text[self._at : end].encode("latin-1"), end
                    if isinstance(value, dict | list):
                        self._on_value(text)
                    return value, text
            except (ValueError, RecursionError):
                pass
            if (left := len(self._text) - self._at) > LONGEST_VALUE:
                raise Unreadable(f"the index has a value that is malformed or over {LONGEST_VALUE:,} bytes")
            # Doubled, so that a long value is not parsed again for each piece.
            if not self._read(min(2 * left, LONGEST_VALUE) + 1):
                raise _malformed()

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self._peek() != closing:
            yield
            while self._peek() == ",":
                self._at += 1
                yield
        self._expect(closing)

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise _malformed()
        self._at += 1

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read(1):
                return self._text[self._at : self._at + 1]

    def _read(self, wanted: int) -> bool:
        """Read until `wanted` characters are at hand, or to the end. Returns whether there were any more."""
        parts = [self._text[self._at :]]
        size = len(parts[0])
        while size < wanted and (piece := next(self._pieces, None)) is not None:
            parts.append(piece.decode("latin-1"))
            size += len(piece)
            self._on_growth(size)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _malformed() -> Unreadable:
    return Unreadable("the index is not JSON of the expected form")
