"""The dates that indexes have given, so that a download seldom makes the guard read its index again."""

import asyncio
import time
from typing import NamedTuple
from weakref import WeakValueDictionary

# When each release was made, by its `date_key`.
type Dates = dict[str, float]

# A private registry may let a release be replaced, which gives it a new date.
_KEPT_SECONDS = 600
_MOST_DATES = 100_000
_DATES_FOR_AN_INDEX = 8
# Each is a connection that the limits on a client's connections do not count.
_REQUESTS_AT_ONCE = 8


class IndexKey(NamedTuple):
    # Sandboxes share no dates, since each may see another index with its own credential.
    account: str
    url: str


class KnownDates:
    def __init__(self) -> None:
        # Oldest first, each with the time when it was read.
        self._indexes: dict[IndexKey, tuple[float, Dates]] = {}
        self._size = 0
        self._locks: WeakValueDictionary[IndexKey, asyncio.Lock] = WeakValueDictionary()
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, index: IndexKey) -> Dates:
        read_at, dates = self._indexes.get(index, (0.0, {}))
        return dates if time.monotonic() < read_at + _KEPT_SECONDS else {}

    def keep(self, index: IndexKey, dates: Dates) -> None:
        if index in self._indexes:
            self._forget(index)
        self._indexes[index] = time.monotonic(), dates
        self._size += len(dates) + _DATES_FOR_AN_INDEX
        while self._size > _MOST_DATES:
            self._forget(next(iter(self._indexes)))

    def _forget(self, index: IndexKey) -> None:
        self._size -= len(self._indexes.pop(index)[1]) + _DATES_FOR_AN_INDEX

    def lock(self, index: IndexKey) -> asyncio.Lock:
        """Held while the guard asks for an index, so that downloads which wait for it share the answer."""
        return self._locks.setdefault(index, asyncio.Lock())

    def slots(self, account: str) -> asyncio.Semaphore:
        return self._slots.setdefault(account, asyncio.Semaphore(_REQUESTS_AT_ONCE))
