"""Counts of open connections, which a guard's workers share through memory.

Each worker writes only its own row, so there is no lock for a dead worker to hold, and its counts go when the
supervisor clears the row. A worker first counts a connection and then reads the other rows. So two that race
for the last place may both refuse, but never both accept.
"""

import mmap
import os
import threading
from functools import lru_cache
from hashlib import blake2b

# The most workers at once, with those that a restart has left to finish.
ROWS = 1024
# The table is 64-bit words: how many rows to read, each row's total, the words in use in each row, and then
# the rows. A row is pairs of an account's digest and its count.
_TOTALS = 1
_LENGTHS = _TOTALS + ROWS
_FIRST_ROW = _LENGTHS + ROWS


def size_table(fd: int, capacity: int) -> None:
    """A connection counts under at most two names. Only the pages that are written take memory."""
    os.ftruncate(fd, 8 * (_FIRST_ROW + ROWS * 4 * (capacity + 2)))


class Table:
    def __init__(self, fd: int) -> None:
        self.memory = mmap.mmap(fd, 0)
        self.words = memoryview(self.memory).cast("Q")
        self.row_size = (len(self.words) - _FIRST_ROW) // ROWS

    def use_rows(self, count: int) -> None:
        self.words[0] = count

    def clear(self, row: int) -> None:
        self.words[_TOTALS + row] = self.words[_LENGTHS + row] = 0

    def total(self) -> int:
        return sum(self.words[_TOTALS : _TOTALS + self.words[0]])

    def count(self, row: int, digest: bytes) -> int:
        start = _FIRST_ROW + row * self.row_size
        found = self.memory.find(digest, 8 * start, 8 * (start + self.words[_LENGTHS + row]))
        return self.words[found // 8 + 1] if found >= 0 else 0


class Row:
    """One worker's view of the table."""

    def __init__(self, table: Table, number: int) -> None:
        self._table = table
        self._number = number
        start = _FIRST_ROW + number * table.row_size
        self._words = table.words[start : start + table.row_size]
        self._bytes = self._words.cast("B")
        self._total = 0
        # An account keeps its place while it has a connection, so that no reader can miss it.
        self._places: dict[str, int] = {}
        self._free: list[int] = []
        self._barrier = threading.Lock()
        self._barrier.acquire()

    def set_total(self, total: int) -> None:
        self._total = self._table.words[_TOTALS + self._number] = total

    def set_count(self, account: str, count: int) -> None:
        place = self._places.get(account, -1)
        if place < 0:
            if self._free:
                place = self._free.pop()
            else:
                place = 2 * len(self._places)
                self._table.words[_LENGTHS + self._number] = place + 2
            self._bytes[8 * place : 8 * place + 8] = _digest(account)
            self._places[account] = place
        self._words[place + 1] = count
        if not count:
            self._words[place] = 0
            self._free.append(self._places.pop(account))

    def others_total(self) -> int:
        # Without a memory barrier, the processor could read their counts before it has published ours.
        self._barrier.release()
        self._barrier.acquire()
        return self._table.total() - self._total

    def others_count(self, account: str) -> int:
        """Call `others_total` first, for its memory barrier."""
        table, digest = self._table, _digest(account)
        return sum([table.count(row, digest) for row in range(table.words[0]) if row != self._number])


@lru_cache(maxsize=1024)
def _digest(account: str) -> bytes:
    return blake2b(account.encode(), digest_size=8).digest()
