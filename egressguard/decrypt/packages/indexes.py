"""The interface of the readers of indexes, and the document that they read."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from egressguard.core.policy.ecosystems import Ecosystem, Package
from egressguard.core.policy.packages import UNDATED
from egressguard.decrypt.checkpoints import with_checkpoints
from egressguard.decrypt.operations.reader import Unreadable
from egressguard.decrypt.packages.dates import Dates
from egressguard.decrypt.packages.json_stream import LONGEST_VALUE, JsonStream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Why a release that was made at this time may not be fetched. None if it may.
type Objection = Callable[[Package, float], str | None]

MOST_RELEASES = 100_000
LONGEST_KEY = 255
_BYTES_FOR_A_RELEASE = 600
# Once it is parsed, for each bracket and comma of a value.
_BYTES_FOR_A_MEMBER = 64
_PIECE = 128 * 1024
# A later date is a mistake, and could not be written in a refusal.
_LAST_YEAR = 3000


class Document:
    """An index, kept compressed. It is read twice, since npm's dates come after the releases."""

    def __init__(self, charge: Callable[[int], None]) -> None:
        """`charge` is told of each change in the memory that is held, and may raise."""
        self.charge = charge
        self._packed: list[bytes] = []
        self._last = bytearray()
        self._in_parser = 0
        self._most_members = 0

    def add(self, data: bytes) -> None:
        self.charge(len(data))
        self._last += data
        if len(self._last) >= _PIECE:
            self._packed.append(zstd.compress(self._last, 1))
            self.charge(len(self._packed[-1]) - len(self._last))
            self._last.clear()

    def json(self) -> JsonStream:
        return JsonStream(self._pieces(), self._parser_holds, self.parsed)

    def parsed(self, value: bytes) -> None:
        """A parsed value can take forty times the size of its text, and stays while a slow client reads."""
        members = value.count(b"{") + value.count(b"[") + value.count(b",")
        if members > self._most_members:
            self.charge((members - self._most_members) * _BYTES_FOR_A_MEMBER)
            self._most_members = members

    def split(self, mark: bytes) -> Iterator[bytes]:
        """The parts between the matches of a pattern. Raises Unreadable."""
        rest = b""
        for piece in self._pieces():
            if len(rest) > LONGEST_VALUE:
                raise Unreadable(f"the index has an entry of over {LONGEST_VALUE:,} bytes")
            self._parser_holds(len(rest) + len(piece))
            *parts, rest = re.split(mark, rest + piece)
            yield from with_checkpoints(parts)
        yield rest

    def _pieces(self) -> Iterator[bytes]:
        yield from map(zstd.decompress, with_checkpoints(self._packed))
        yield bytes(self._last)

    def _parser_holds(self, size: int) -> None:
        self.charge(size - self._in_parser)
        self._in_parser = size


class Index(ABC):
    """One package's index. Call `read`, and then `written`. Both raise Unreadable."""

    ecosystem: Ecosystem
    # What the registry is asked for: the form that has the dates.
    accept = b"application/json"

    def __init__(self, name: str, document: Document, media_type: bytes, accepted: bytes) -> None:
        """`media_type` is the document's, and `accepted` is the client's Accept header."""
        self.name = name
        self.dates: Dates = {}
        # That of the rewritten index, if it differs.
        self.media_type: bytes | None = None
        self._document = document
        self._releases = 0

    @abstractmethod
    def read(self) -> None:
        """Fill in `dates`."""

    @abstractmethod
    def written(self, objection: Objection) -> Iterator[bytes]:
        """The index as the client is to see it."""

    def _note(self, release: Package, written_date: object) -> None:
        """Where an index lists a release twice, the later date counts."""
        self._count()
        key, date = date_key(self.ecosystem, release), _read_date(written_date)
        if 0 < len(key) <= LONGEST_KEY:
            self.dates[key] = max(date, self.dates.get(key, date))

    def _count(self) -> None:
        self._releases += 1
        if self._releases > MOST_RELEASES:
            raise Unreadable(f"the index has more than {MOST_RELEASES:,} entries")
        self._document.charge(_BYTES_FOR_A_RELEASE)

    def _date_of(self, release: Package) -> float:
        return self.dates.get(date_key(self.ecosystem, release), UNDATED)


def date_key(ecosystem: Ecosystem, release: Package) -> str:
    return release.file or ecosystem.plain_version(release.version) or ""


def _read_date(written: object) -> float:
    try:
        moment = datetime.fromisoformat(written) if isinstance(written, str) else None
    except ValueError:
        return UNDATED
    # Some mirrors write the start of 1970, or of the year 1, for a date that they do not know.
    if moment is None or not 1970 < moment.year <= _LAST_YEAR:
        return UNDATED
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
