"""Lines of the decision log as records whose fields are all there, and of the right types."""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from operator import itemgetter
from types import NoneType
from typing import Any

import orjson

from egressguard.audit.record import Record

_TEXT, _NUMBER, _LIST = (str, NoneType), (int, NoneType), (list, NoneType)
_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "decision": {
        "decision": (str,),
        "port": _NUMBER,
        "addresses": _LIST,
        **dict.fromkeys(("id", "reason", "client", "peer", "method", "asked", "host", "path"), _TEXT),
        **dict.fromkeys(("address_class", "rule", "policy", "detail"), _TEXT),
    },
    "close": {"id": (str,), "bytes_up": (int,), "bytes_down": (int,)},
    "policy": {
        "result": _TEXT,
        "policy": _TEXT,
        "file": _TEXT,
        "mode": _TEXT,
        "entries": _NUMBER,
        "errors": _LIST,
    },
}
_GETTERS: dict[str, Callable[[Record], tuple[Any, ...]]] = {
    event: itemgetter(*fields) for event, fields in _FIELDS.items()
}
# A quote inside a JSON string is escaped, so no text from a client can hold this.
_RECORD_START = b'{"v":'
_LONGEST_TEXT = 2048
_MOST_BYTES = 2**63
_STAMP_LENGTH = len("2027-01-31T12:00:00.000Z")


def stamp(moment: datetime) -> str:
    """A time as the guard writes it. Such times compare as text."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Parser:
    def __init__(self) -> None:
        self.bad_lines = 0
        # The combinations of types that have passed. Looking one up costs far less than checking each field.
        self._shapes: set[tuple[type, ...]] = set()

    def parse(self, lines: Iterable[bytes]) -> list[Record]:
        """Events that this release does not know are passed over."""
        records = []
        shapes, loads, read_time = self._shapes, orjson.loads, datetime.fromisoformat
        for line in lines:
            try:
                record = loads(line)
                event, time = record["event"], record["time"]
                read_time(time)
                if (
                    tuple(map(type, _GETTERS[event](record))) in shapes
                    and len(time) == _STAMP_LENGTH
                    and time[10::13] == "TZ"
                    and len(line) < _LONGEST_TEXT
                    and _values_fit(event, record)
                ):
                    records.append(record)
                    continue
            except (ValueError, TypeError, KeyError):
                pass
            records += self._salvage(line)
        return records

    def _salvage(self, line: bytes) -> list[Record]:
        """A line that is torn, from another release, or only the first of its shape."""
        if not line.strip():
            return []
        try:
            return self._checked(line)
        except ValueError:
            label, *pieces = line.split(_RECORD_START)
        # Text before the record is the label of `docker compose logs` or the like, unless it is a torn start.
        damaged = not pieces or b"{" in label or b"\0" in label
        records = []
        for piece in pieces:
            try:
                records += self._checked(_RECORD_START + piece)
            except ValueError:
                damaged = True
        self.bad_lines += damaged
        return records

    def _checked(self, line: bytes) -> list[Record]:
        """Raises ValueError."""
        try:
            # Unlike orjson, this takes a lone surrogate, which must not make a record vanish.
            record = json.loads(line.decode("utf-8-sig", "replace"))
            event = record["event"]
            if not isinstance(event, str):
                raise TypeError
            if event not in _FIELDS:
                return []
            moment = datetime.fromisoformat(record["time"].upper())
            record["time"] = stamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
            for name, kinds in _FIELDS[event].items():
                if type(record.setdefault(name, None)) not in kinds:
                    raise TypeError
            if not _values_fit(event, record):
                raise TypeError
        except (TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise ValueError("not a record") from None
        self._shapes.add(tuple(map(type, _GETTERS[event](record))))
        # Summaries keep some records, so their size must have a bound.
        known = ("v", "time", "event", *_FIELDS[event]) if len(line) >= _LONGEST_TEXT else record
        return [{name: _clipped(record.get(name)) for name in known}]


def _values_fit(event: str, record: Record) -> bool:
    """Raises TypeError for a list that holds anything but text."""
    if event == "close":
        return bool(0 <= record["bytes_up"] < _MOST_BYTES and 0 <= record["bytes_down"] < _MOST_BYTES)
    if event == "decision":
        "".join(record["addresses"] or ())
        return 0 <= (record["port"] or 0) < 65536
    "".join(record["errors"] or ())
    return 0 <= (record["entries"] or 0) < _MOST_BYTES


def _clipped(value: object) -> object:
    if isinstance(value, list):
        return [each[:_LONGEST_TEXT] if isinstance(each, str) else each for each in value[:64]]
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value
